"""A job avoids the machines on which its tasks fail."""

import random

import pytest

from cellsched.cellstate.store.cell import list_machines
from cellsched.cellstate.store.exclusions import list_exclusions
from cellsched.transactions import upkeep
from tests.commands import cellsched
from tests.waiting import until


async def list_feasible(cell, job_id, scheduler="batch"):
    """As every policy sees them."""
    await cell.db.execute("UPDATE machine_failure SET review_at = now()")
    await cell.db.execute("UPDATE task SET ready_at = least(ready_at, now())")
    await upkeep.advance(cell.db)
    snapshot = await cell.load(scheduler)
    return "".join(snapshot.feasible(snapshot.jobs[job_id]).name)


async def run_task(cell, job_id, index, machine_id, exit_code):
    await cell.place(job_id, (index, machine_id))
    await cell.end(job_id, index, exit_code)


async def test_retry_avoids_every_machine_where_it_failed_until_none_is_left(cell):
    machine_ids = [await cell.machine(name) for name in "abc"]
    job_id, other_job_id = await cell.job(retries=9), await cell.job("other")
    for machine_id, expected in zip(machine_ids, ("bc", "c", "abc"), strict=True):
        await run_task(cell, job_id, 0, machine_id, 1)
        assert await list_feasible(cell, job_id) == expected
        assert await list_feasible(cell, other_job_id) == "abc"


async def test_commit_enforces_an_exclusion_until_it_expires(cell):
    bad_id, _ = await cell.machine("a"), await cell.machine("b")
    await run_task(cell, job_id := await cell.job(retries=1), 0, bad_id, 1)
    assert await list_feasible(cell, job_id) == "b"
    assert await cell.claim(job_id, (0, bad_id)) == ["invalid"]
    assert [machine.excluded_by for machine in await list_machines(cell.db)] == [1, 0]
    await cell.db.execute("UPDATE task SET ready_at = now() - interval '61s'")
    assert await list_feasible(cell, job_id) == "ab"


@pytest.mark.parametrize(
    "keys",
    [{"cpu": 3}, {"asks": {"gpu": 1}}, {"constraints": {"zone": "x"}}, {"gang": True, "count": 3}],
    ids=str,
)
async def test_retry_returns_to_the_only_machine_that_could_hold_it(cell, keys):
    only_id, _ = await cell.machine("a", gpus=1, zone="x"), await cell.machine("b", cpu=2)
    job_id, indices = await cell.job(retries=1, **keys), range(keys.get("count", 1))
    await cell.place(job_id, *((index, only_id) for index in indices), gpus=[1] * ("asks" in keys))
    for index in indices:
        await cell.end(job_id, index, 1)
    assert "a" in await list_feasible(cell, job_id)


async def test_service_with_one_task_per_machine_restarts_in_place(cell):
    machine_ids = [await cell.machine(name) for name in "ab"]
    job_id = await cell.job(kind="service", count=2, max_per={"machine": 1})
    await cell.place(job_id, *enumerate(machine_ids))
    await cell.end(job_id, 0, 1)
    assert await list_feasible(cell, job_id, "service") == "a"


async def test_job_without_retries_leaves_a_machine_that_fails_what_others_pass(cell):
    bad_id, good_id = await cell.machine("a"), await cell.machine("b")
    job_id = await cell.job(count=9)
    for index in range(3):
        await run_task(cell, job_id, index, bad_id, 1)
    assert await list_feasible(cell, job_id) == "ab", "so far it fails everywhere"
    await run_task(cell, job_id, 3, good_id, 0)
    assert await list_feasible(cell, job_id) == "b"
    [exclusion] = await list_exclusions(cell.db, await cell.row())
    assert (exclusion.machine, exclusion.failure_count) == ("a", 3)

    await cell.lose(good_id)
    assert await list_feasible(cell, job_id) == "a"
    await cell.machine("b")
    assert await list_feasible(cell, job_id) == "b"
    await cell.db.execute("UPDATE machine_failure SET failed_at = now() - interval '10m'")
    assert await list_feasible(cell, job_id) == "ab"


async def test_job_that_fails_at_random_keeps_its_machines(cell):
    machine_ids = [await cell.machine(name) for name in "abcd"]
    job_id, generator = await cell.job(count=101), random.Random(0)
    for index in range(100):
        await run_task(cell, job_id, index, machine_ids[index % 4], int(generator.random() < 0.3))
    assert await list_feasible(cell, job_id) == "abcd"


async def place_alloc(cell, *machine_names):
    """With an instance of 2 CPU on each of those machines, and none on machine "c"."""
    machine_ids = {name: await cell.machine(name) for name in "abc"}
    alloc_id = await cell.job("pod", cpu=2, memory=2, kind="alloc", count=len(machine_names))
    await cell.place(alloc_id, *enumerate(map(machine_ids.get, machine_names)))


async def list_task_machines(cell, job_id):
    await cell.db.execute("UPDATE machine_failure SET review_at = now()")
    await cell.skip_backoff()
    query = "SELECT index, name FROM placement JOIN machine ON machine.id = machine_id"
    return dict(map(tuple, await cell.db.fetch(f"{query} WHERE job_id = $1", job_id)))


@pytest.mark.parametrize(("machine_names", "expected"), [("ab", "aba"), ("aa", "aaa")])
async def test_retry_in_an_alloc_uses_an_instance_on_another_machine(cell, machine_names, expected):
    await place_alloc(cell, *machine_names)
    job_id = await cell.job(within="pod", retries=9)
    for machine_name in expected:
        assert await list_task_machines(cell, job_id) == {0: machine_name}
        await cell.end(job_id, 0, 1)


async def test_sweep_in_an_alloc_succeeds_beside_a_machine_that_fails_every_task(cell):
    await place_alloc(cell, "a", "b")
    job_id = await cell.job(within="pod", count=20, retries=1)
    while task_machines := await list_task_machines(cell, job_id):
        for index, machine_name in task_machines.items():
            await cell.end(job_id, index, int(machine_name == "a"))
    assert (await cell.status()).tasks.succeeded == 20


@pytest.mark.parametrize(("cpu", "expected"), [(1, "b"), (2, "a")])
async def test_service_in_an_alloc_moves_after_repeated_failures_if_it_fits(cell, cpu, expected):
    await place_alloc(cell, "a", "b")
    job_id = await cell.job(within="pod", kind="service", count=2, cpu=cpu)
    await list_task_machines(cell, job_id)
    await cell.db.execute("UPDATE placement SET healthy_at = now() - interval '1h' WHERE index = 1")
    await cell.end(job_id, 0, 1)
    assert await list_task_machines(cell, job_id) == {0: "a", 1: "b"}
    for _ in range(2):
        await cell.end(job_id, 0, 1)
        task_machines = await list_task_machines(cell, job_id)
    assert task_machines == {0: expected, 1: "b"}


def test_sweep_succeeds_in_full_beside_a_machine_that_fails_every_task(cluster):
    cluster.server(), cluster.scheduler(), cluster.agent("good"), cluster.agent("bad")
    until(lambda: len(cluster.client.machines()) == 2)
    gate_path = cluster.directory / "gate"
    command = (
        f"test $CELLSCHED_MACHINE = good || exit 1; until [ -e {gate_path} ]; do sleep 0.2; done"
    )
    job = {"name": "sweep", "command": command, "count": 40, "retries": 2}
    cluster.client.submit(job | {"resources": {"cpu": 1, "memory": "32Mi"}})
    until(lambda: cluster.client.status("sweep").exclusions)
    for command in ("status", "why"):
        assert 'avoids machine "bad"' in cellsched(command, "sweep", env=cluster.env()).stdout
    gate_path.touch()
    assert cluster.client.wait("sweep").tasks.succeeded == 40
