import pytest

from cellsched.transactions import quotas, upkeep


@pytest.mark.parametrize(
    ("damage", "broken"),
    [
        ("UPDATE machine SET cpu_used_millis = 0", "sum of its placements"),
        ("UPDATE machine SET cpu_ceiling_millis = 9000", "overcommitted"),
        ("DELETE FROM machine", "has a machine"),
        ("DELETE FROM job_spec", "its spec"),
        ("UPDATE job SET next_index = 3", "No task is lost"),
        ("INSERT INTO task (job_id, index) SELECT job_id, index FROM placement", "placed twice"),
        ("UPDATE history SET index = 1", "placed twice"),
        (
            "INSERT INTO history SELECT job_id, index, 2, id, machine_id, state, placed_at,"
            " started_at, ended_at FROM history",
            "succeeded twice",
        ),
        ("UPDATE job SET ended_at = now()", "has ended exactly"),
    ],
)
async def test_check_notices_damage(cell, damage, broken):
    machine, job = await cell.machine(), await cell.job(count=3)
    await cell.place(job, (0, machine), (1, machine))
    await cell.end(job, 0)
    await cell.db.execute(f"BEGIN; {damage}")
    found = await cell.violations()
    await cell.db.execute("ROLLBACK")
    assert any(broken in name for name in found), found


@pytest.mark.parametrize(
    ("damage", "broken"),
    [
        ("ALTER TABLE machine DROP CONSTRAINT production_never_oversold;"
         "UPDATE machine SET cpu_production_millis = 9000", "never oversold"),
        ("UPDATE placement SET cpu_used_millis = 1 WHERE job_id = 1", "charged at most"),
        ("""UPDATE placement SET holds = '{"gpu:0": 600}' WHERE job_id = 1""", "No GPU, port"),
        ("UPDATE placement SET holds = '{}' WHERE job_id = 1", "holds the GPUs"),
        ("UPDATE quota SET free = limits", "quota's use"),
        ("DELETE FROM team", "bands that it was granted"),
        ("UPDATE placement SET evicted_by = 250, stop_reason = '' WHERE job_id = 1", "A victim"),
        ("UPDATE placement SET attempt = index + 1", "A gang"),
        ("UPDATE placement SET stop_reason = 'preempted' WHERE index = 1", "A gang"),
        ("UPDATE machine SET labels = '{}'", "meets its constraints"),
        ("""UPDATE job SET max_per = '{"zone": 1}'""", "max_per"),
        ("UPDATE reservation SET machine_ids = machine_ids || machine_ids", "A reservation is"),
        ("UPDATE placement SET placed_at = now() + '1m'", "taken reserved room"),
        ("UPDATE placement SET cpu_millis = 2000 WHERE alloc_id > 0", "holds its guests"),
    ],
)  # fmt: skip
async def test_check_notices_a_broken_rule_of_sharing(cell, damage, broken):
    cell.administer(quotas.grant, "default", "production", {"cpu": 8000})
    machine = await cell.machine(gpus=1, zone="a")
    gang = await cell.job(
        count=2, gang=True, priority=200, asks={"gpu": 0.5}, constraints={"zone": "a"}
    )
    await cell.place(gang, (0, machine), (1, machine), gpus=[1, 1])
    await cell.place(await cell.job("pod", kind="alloc"), (0, machine))
    await cell.job("guest", within="pod")
    await upkeep.advance(cell.db)
    assert await cell.reserve(await cell.job("wide", cpu=4, priority=201), machine)
    await cell.db.execute(f"BEGIN; {damage}")
    found = await cell.violations()
    await cell.db.execute("ROLLBACK")
    assert any(broken in name for name in found), found
