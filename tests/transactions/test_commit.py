import asyncio

import asyncpg
import pytest

from cellsched.cellstate.records import Commit, Conflicts
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.store.deltas import DeltaReader
from cellsched.transactions.commit import CLAIMS_PER_CALL, commit


async def race(cell, *plans, **modes):
    """Commits the plans at once: all are waiting for their machines when those are unlocked."""
    connections = [await cell.connect() for _ in plans]
    async with cell.db.transaction():
        await cell.db.execute("SELECT FROM machine FOR UPDATE")
        calls = asyncio.gather(
            *(commit(c, "batch", [p], **modes) for c, p in zip(connections, plans, strict=True))
        )
        waiting = "SELECT count(DISTINCT pid) FROM pg_locks WHERE NOT granted"
        while await cell.db.fetchval(waiting) < len(plans):
            await asyncio.sleep(0.005)
    return sorted(verdict for (outcome,) in await calls for verdict in outcome)


@pytest.mark.parametrize(
    ("cpu", "conflicts", "expected"),
    [
        (3, Conflicts.FIT, ["conflict", "placed"]),
        (2, Conflicts.FIT, ["placed", "placed"]),
        (2, Conflicts.VERSION, ["conflict", "placed"]),
    ],
)
async def test_two_schedulers_want_one_machine(cell, cpu, conflicts, expected):
    machine = await cell.machine(cpu=4)
    plans = [await cell.plan(await cell.job(name, cpu=cpu), (0, machine)) for name in "ab"]
    assert await race(cell, *plans, conflicts=conflicts) == expected

    lost = expected.count("conflict")
    assert await cell.db.fetchval("SELECT sum(pending) FROM job") == lost
    assert not await cell.db.fetchval("SELECT count(*) FROM task"), "no retry was spent"
    recorded = await cell.db.fetch("SELECT rejections FROM ledger WHERE rejections IS NOT NULL")
    assert [row[0] for row in recorded] == [{"conflict": 1}] * lost


async def test_two_replicas_cannot_place_one_task_twice(cell):
    job = await cell.job()
    plans = [await cell.plan(job, (0, await cell.machine(name))) for name in "ab"]
    assert await race(cell, *plans) == ["already_placed", "placed"]
    assert await cell.db.fetchval("SELECT sum(cpu_used_millis) FROM machine") == 1000


async def test_atomic_jobs_that_list_machines_in_opposite_order_do_not_deadlock(cell):
    a, b = await cell.machine("a", cpu=1), await cell.machine("b", cpu=1)
    forward = await cell.plan(await cell.job("f", count=2), (0, a), (1, b))
    backward = await cell.plan(await cell.job("b", count=2), (0, b), (1, a))
    verdicts = await race(cell, forward, backward, mode=Commit.ATOMIC)
    assert verdicts == ["conflict", "conflict", "placed", "placed"]


@pytest.mark.parametrize(
    ("mode", "expected", "waiting"),
    [
        (Commit.INCREMENTAL, ["placed", "conflict", "placed"], [1]),
        (Commit.ATOMIC, ["aborted", "conflict", "aborted"], [0, 1, 2]),
    ],
)
async def test_what_is_kept_of_a_partly_lost_transaction(cell, mode, expected, waiting):
    free, contested, job = await cell.machine("a"), await cell.machine("b"), await cell.job(count=3)
    plan = await cell.plan(job, (0, free), (1, contested), (2, free))
    await cell.place(await cell.job("rival", cpu=4), (0, contested))
    assert await cell.commit(plan, mode=mode) == expected
    assert await cell.waiting_tasks(job) == waiting


async def test_a_claim_that_never_fitted_is_invalid_and_not_a_conflict(cell):
    small, fake = await cell.machine("small", cpu=1, zone="a"), await cell.machine("f", fake=True)
    elsewhere = await cell.job("elsewhere", constraints={"zone": "b"})
    for job, machine in (
        (await cell.job("large", cpu=2), small),
        (elsewhere, small),
        (await cell.job("real"), fake),
        (await cell.job("simulated", simulate="1s"), small),
        (await cell.job("not-mine", scheduler="other"), small),
    ):
        assert await cell.commit(await cell.plan(job, (0, machine))) == ["invalid"]


@pytest.mark.parametrize("conflicts", Conflicts)
async def test_a_machine_that_comes_back_smaller_is_not_mistaken_for_its_old_self(cell, conflicts):
    machine, job = await cell.machine("n1", cpu=8), await cell.job(cpu=6)
    reader, copy = DeltaReader(await cell.connect(), "batch"), Snapshot()
    copy.apply(await reader.read())
    stale = await cell.plan(job, (0, machine))

    await cell.lose(machine)
    await cell.machine("n1", cpu=2)
    assert await cell.commit(stale, conflicts=conflicts) == ["conflict"]

    await cell.lose(machine)
    await cell.db.execute("SELECT prune_records('0s', '0s', 100)")
    assert await cell.machine("n1", cpu=2) != machine
    assert await cell.commit(stale, conflicts=conflicts) == ["machine_not_ready"]
    copy.apply(await reader.read())
    assert copy.machines.capacity.cpu_millis.tolist() == [2000]


async def test_a_plan_split_over_calls_does_not_conflict_with_itself(cell):
    machine = await cell.machine(cpu=2000, memory=2000)
    claims = [(task, machine) for task in range(CLAIMS_PER_CALL)]
    plans = [await cell.plan(await cell.job(n, count=len(claims)), *claims) for n in "abc"]
    outcomes = await commit(cell.db, "batch", plans, Conflicts.VERSION)
    assert {verdict for outcome in outcomes for verdict in outcome} == {"placed"}


async def test_named_constraints_stand_behind_the_commit(cell):
    await cell.place(await cell.job(), (0, await cell.machine()))
    with pytest.raises(asyncpg.CheckViolationError, match="cpu_within_capacity"):
        await cell.db.execute("UPDATE machine SET cpu_used_millis = cpu_millis + 1")
    with pytest.raises(asyncpg.UniqueViolationError, match="one_live_placement_per_task"):
        await cell.db.execute("INSERT INTO placement SELECT * FROM placement")


async def test_a_caller_cannot_sit_on_its_locks(cell):
    machine, job, idler = await cell.machine(), await cell.job(count=2), await cell.connect()
    plan = await cell.plan(job, (0, machine))
    await idler.execute("BEGIN")
    assert await commit(idler, "batch", [plan]) == [["placed"]]
    assert await cell.commit(plan) == ["placed"], "the idle transaction was ended"


async def test_malformed_calls_are_faults(cell):
    plan = await cell.plan(await cell.job(), (0, await cell.machine()))
    with pytest.raises(asyncpg.RaiseError, match="READ COMMITTED"):
        async with cell.db.transaction(isolation="repeatable_read"):
            await cell.commit(plan)
    plan.machine_versions.clear()
    with pytest.raises(asyncpg.RaiseError, match="matching lengths"):
        await cell.commit(plan)


async def test_no_function_is_open_to_every_role(cell):
    assert not await cell.db.fetch(
        "SELECT proname FROM pg_proc WHERE pronamespace = 'cellsched'::regnamespace"
        " AND has_function_privilege('public', oid, 'execute')"
    )


async def test_placement_ids_carry_the_clock_so_a_restore_cannot_repeat_one(cell):
    await cell.place(await cell.job(), (0, await cell.machine()))
    drift = "SELECT abs((id >> 30) - date_part('epoch', placed_at)) FROM placement"
    assert await cell.db.fetchval(drift) < 60


async def test_a_claim_that_loses_a_race_takes_the_first_fallback_with_room(cell):
    wanted, small, roomy = [
        await cell.machine(name, cpu) for name, cpu in zip("abc", (3, 1, 9), strict=True)
    ]
    job = await cell.job(count=3)
    plan = await cell.plan(job, *((index, wanted) for index in range(3)), fallbacks=[small, roomy])
    await cell.place(await cell.job("rival", cpu=2), (0, wanted))
    assert await cell.commit(plan) == ["placed"] * 3
    assert (await cell.load(all_jobs=True)).jobs[job].machine_ids == [wanted, small, roomy]
    assert await cell.db.fetchval("SELECT repaired FROM ledger WHERE job_id = $1", job) == 2


async def test_plans_made_on_an_empty_cell_do_not_scan_it_once_it_is_full(cell):
    async def rows_read(name):
        count = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relid = $1"
        async with cell.db.transaction():
            table = await cell.db.fetchval("SELECT 'job'::regclass::oid")
            before = await cell.db.fetchval(count, table)
            await cell.place(await cell.job(name), (0, machine))
            await cell.db.execute("SELECT chores_due()")
            return await cell.db.fetchval(count, table) - before

    machine = await cell.machine()
    await rows_read("first")
    await cell.submit(*({"name": f"job-{n}", "command": "true"} for n in range(1000)))
    assert await rows_read("last") < 100
