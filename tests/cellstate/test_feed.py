import asyncio
from datetime import timedelta

import pytest

from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.store.deltas import DeltaReader
from cellsched.cellstate.store.feed import Feed
from cellsched.transactions.upkeep import Retention, prune
from tests.cells import contents

LOG = "SELECT log_change(ARRAY[$1::bigint], '{}')"
KEEP_NO_CHANGES = Retention(changes=timedelta(0))


@pytest.mark.parametrize(("ending", "late"), [("COMMIT", {10}), ("ROLLBACK", set())])
async def test_a_slow_transaction_is_neither_skipped_nor_waited_for(cell, ending, late):
    feed, slow = Feed(await cell.connect()), await cell.connect()
    assert (await feed.read()).gap
    await slow.execute("BEGIN")
    await slow.execute(LOG, 10)
    await cell.db.execute(LOG, 11)
    assert (await feed.read()).job_ids == {11}
    await prune(cell.db, KEEP_NO_CHANGES)
    await slow.execute(ending)
    changes = await feed.read()
    assert (changes.job_ids, changes.gap) == (late, False)
    assert not (await feed.read()).job_ids


async def test_every_change_of_concurrent_writers_is_seen_once(cell):
    feed = Feed(await cell.connect())
    await feed.read()

    async def write(connection, first):
        for number in range(first, first + 100):
            async with connection.transaction():
                await connection.execute(LOG, number)

    writers = asyncio.gather(*[write(await cell.connect(), 100 * n) for n in range(8)])
    seen = []
    while not writers.done():
        seen += (await feed.read()).job_ids
    seen += (await feed.read()).job_ids
    assert sorted(seen) == list(range(800))


async def test_a_reader_that_fell_behind_the_pruner_loads_afresh(cell):
    machine, job = await cell.machine(cpu=4), await cell.job(cpu=4)
    await cell.place(job, (0, machine))
    reader, copy = DeltaReader(await cell.connect(), "batch"), Snapshot()
    copy.apply(await reader.read())

    await cell.end(job, 0)
    while await cell.db.fetchval("SELECT count(*) FROM change"):  # autovacuum can hold it back
        await prune(cell.db, KEEP_NO_CHANGES)
    following = await cell.job("following", cpu=4)
    delta = await reader.read()
    copy.apply(delta)

    assert delta.complete
    assert contents(copy) == contents(await cell.load())
    assert len(copy.feasible(copy.jobs[following])) == 1
    assert not (await reader.read()).complete


async def test_the_pruner_clears_what_a_restore_leaves_from_the_future(cell):
    await cell.db.execute(LOG, 1)
    await cell.db.execute("UPDATE change SET xid = 1e15; UPDATE change_horizon SET xid = 1e15")
    feed = Feed(cell.db)
    assert [(await feed.read()).gap for _ in range(2)] == [True, True]
    await prune(cell.db, Retention())
    assert not (await feed.read()).gap
    assert not await cell.db.fetchval("SELECT count(*) FROM change")


async def test_a_snapshot_holds_no_command_or_environment(cell):
    await cell.job(command="run --key hunter2", env={"KEY": "hunter2"})
    assert "hunter2" not in repr((await cell.load(all_jobs=True)).jobs)
    assert "hunter2" not in await cell.db.fetchval("SELECT job::text FROM job")


async def test_a_huge_job_is_one_row_and_is_shown_in_instalments(cell):
    machine, job = await cell.machine(), await cell.job(count=1_000_000)
    await cell.place(job, (2, machine))
    assert await cell.waiting_tasks(job) == [0, 1, *range(3, 1001)]
    assert await cell.db.fetchval("SELECT count(*) FROM task") == 2
