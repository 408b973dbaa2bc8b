"""The runtime on a real database, turn by turn: what must wake a job that found no room."""

import asyncio
import time
from datetime import timedelta

import pytest

from cellsched.cellstate.store.cell import scheduler_stats
from cellsched.cellstate.store.database import TASKS_CHANNEL, WORK_CHANNEL
from cellsched.cellstate.store.deltas import DeltaReader
from cellsched.schedulers import reserve
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.runtime import Runtime, Settings
from cellsched.schedulers.service import Service
from cellsched.transactions import jobs
from cellsched.transactions.commit import commit
from tests.cells import execute


class Impatient(Batch):
    reserve_after_seconds = 0.1


class Turns:
    def __init__(self, connection, policy, name):
        self.connection, self.reader = connection, DeltaReader(connection, name)
        self.runtime = Runtime(policy, Settings(name, name))

    async def settle(self):
        while await self.runtime.take_turn(self.connection, self.reader):
            pass

    async def until(self, query):
        async with asyncio.timeout(20):
            while not (found := await self.connection.fetch(query)):
                await self.settle()
                await asyncio.sleep(0.01)
        return [row[0] for row in found]


@pytest.fixture
def turns(cell):
    async def start(policy, name="batch"):
        return Turns(await cell.connect(), policy, name)

    return start


def placed(name):
    return f"SELECT machine_id FROM placement JOIN job ON job.id = job_id WHERE name = '{name}'"


RESERVED = "SELECT job_id FROM reservation"


async def test_a_second_preemptor_also_takes_the_lowest_victims(cell, turns):
    a, b = await cell.machine("a"), await cell.machine("b")
    await cell.place(await cell.job("precious", cpu=4, priority=199), (0, a))
    await cell.place(await cell.job("junk", count=4, priority=0), *((n, b) for n in range(4)))
    scheduler = await turns(Service(), "service")
    for name in ("one", "two"):
        await cell.job(name, kind="service")
        assert await scheduler.until(placed(name)) == [b]


async def test_the_end_of_a_reservation_wakes_a_job_that_can_evict(cell, turns):
    machine = await cell.machine()
    await cell.place(await cell.job("top", cpu=2, priority=190), (0, machine))
    await cell.place(await cell.job("junk", cpu=2, priority=0), (0, machine))
    holder = await cell.job("holder", cpu=4, priority=150, scheduler="other")
    assert await cell.reserve(holder, machine, scheduler="other")
    await cell.job("middle", cpu=2, priority=120)
    await (scheduler := await turns(Batch())).settle()
    assert not await cell.stopping()
    await jobs.stop(cell.db, holder)
    await scheduler.until(placed("middle"))


async def test_a_failed_commit_wakes_the_jobs_that_its_plan_crowded_out(cell, turns):
    await cell.place(await cell.job("junk", cpu=4, priority=0), (0, await cell.machine()))
    first = await cell.job("first", cpu=4, kind="service")
    await cell.job("second", cpu=3, kind="service")
    scheduler = await turns(Service(), "service")
    await scheduler.runtime.take_turn(scheduler.connection, scheduler.reader)  # finds no free room
    planner = scheduler.runtime.planner
    planner.sync(await scheduler.reader.read(planner.placements_below()))
    plan = planner.plan()
    await jobs.stop(cell.db, first)
    planner.learn(plan, outcomes := await commit(cell.db, "service", plan))
    assert outcomes[0] == ["job_changed"]
    await scheduler.until(placed("second"))


async def test_a_reservation_lasts_through_a_busy_round(cell, turns):
    a, b = await cell.machine("a", zone="x"), await cell.machine("b", zone="x")
    await cell.machine("c", cpu=1000, memory=1000, zone="y")
    low = await cell.job("low", count=8, scheduler="other")
    await cell.place(low, *((n, [a, b][n // 4]) for n in range(8)))
    await cell.job("gang", cpu=4, count=2, gang=True, constraints={"zone": "x"})
    await (scheduler := await turns(Impatient())).until(RESERVED)
    for index in range(4):
        await cell.end(low, index)
    await cell.job("burst", count=600, priority=101, constraints={"zone": "y"})
    await scheduler.settle()
    assert await cell.claim(await cell.job("small", scheduler="other"), (0, a)) == ["reserved"]


async def test_room_is_reserved_beside_a_service_that_can_be_evicted(cell, turns):
    machine = await cell.machine(cpu=2)
    await cell.place(await cell.job("idle", kind="service", priority=0), (0, machine))
    await cell.place(await cell.job("peer", scheduler="other"), (0, machine))
    large = await cell.job("large", cpu=2)
    assert await (await turns(Impatient())).until(RESERVED) == [large]


async def test_a_starving_job_gets_its_reservation_behind_many_that_can_never_fit(cell, turns):
    await cell.place(await cell.job("peer", scheduler="other"), (0, await cell.machine()))
    for cpu in range(5, 45):
        await cell.job(f"huge-{cpu}", cpu=cpu)
    large = await cell.job("large", cpu=4)
    assert await (await turns(Impatient())).until(RESERVED) == [large]


async def test_a_policy_may_reserve_from_place(cell, turns):
    class Reserves(Batch):
        sees_placements, reserve_after_seconds = True, None

        def place(self, job, cell, context):
            reserve(job, cell)

    await cell.place(await cell.job("low", cpu=4), (0, await cell.machine()))
    gang = await cell.job("gang", gang=True, count=2)
    assert await (await turns(Reserves())).until(RESERVED) == [gang]


async def test_a_start_that_is_no_number_is_the_policys_error(cell, turns):
    class Careless(Batch):
        def place(self, job, cell, context):
            cell.reserve(job, cell.machines[0], float("nan"))

    await cell.machine(), await cell.job()
    await (scheduler := await turns(Careless())).settle()
    assert scheduler.runtime.planner.errors
    assert not await cell.db.fetch(RESERVED)


async def test_a_long_grace_does_not_keep_a_like_job_from_backfilling(cell, turns):
    await cell.place(await cell.job("low", cpu=2), (0, machine := await cell.machine()))
    holder = await cell.job("holder", cpu=4, scheduler="other")
    await cell.reserve(holder, machine, start=time.time() + 100, scheduler="other")
    await cell.job("slow", timeout="30s", grace="600s")
    await cell.job("quick", timeout="30s", grace="1s")
    await (await turns(Batch())).until(placed("quick"))
    assert not await cell.db.fetch(placed("slow"))


async def test_no_transaction_is_open_while_a_policy_thinks(cell, turns):
    class Watchful(Batch):
        def place(self, job, snapshot, context):
            query = "SELECT state, backend_xmin FROM pg_stat_activity WHERE pid = {}"
            seen.extend(execute(cell.url, query.format(scheduler.connection.get_server_pid())))

    seen, scheduler = [], await turns(Watchful())
    await cell.machine(), await cell.job()
    await scheduler.settle()
    assert set(seen) == {("idle", None)}


async def test_the_transaction_that_commits_claims_notifies_nobody(cell):
    """A notifying transaction holds one lock, for the whole cluster, while it is flushed."""
    machine, heard = await cell.machine(), asyncio.Queue()
    await cell.place(low := await cell.job("low", cpu=4, priority=0), (0, machine))
    high, listener = await cell.job("high"), await cell.connect()
    for channel in (TASKS_CHANNEL, WORK_CHANNEL):
        await listener.add_listener(channel, lambda *news: heard.put_nowait(news[-1]))
    call = (
        "SELECT * FROM commit_claims('batch', false, false, 0, $1, '{1}', '{1}', '{0}', '{0}', $2,"
    )
    call += " '{0}', '{}', '{1}', $3, '{0}')"
    assert await cell.db.fetchval(call, [high], [machine], [low]) == ["placed"]
    await cell.db.execute(f"NOTIFY {TASKS_CHANNEL}, 'afterwards'")
    assert await heard.get() == "afterwards"


@pytest.mark.parametrize(("repair", "outcome"), [(True, (0, 1.0)), (False, (1, 0.0))])
async def test_room_lost_while_thinking_is_repaired_and_reported(
    cell, monkeypatch, repair, outcome
):
    monkeypatch.setattr("cellsched.schedulers.runtime.STALE_SECONDS", -1)
    tight, _ = await cell.machine("tight"), await cell.machine("roomy")
    rival = await cell.job("rival", count=2, cpu=2, scheduler="other")
    await cell.place(rival, (0, tight))
    await cell.job("mine")
    connection = await cell.connect()

    class Overtaken(DeltaReader):
        async def read(self, placements_below=0):
            delta = await super().read(placements_below)
            if delta.complete:
                await cell.place(rival, (1, tight))
            return delta

    runtime = Runtime(Batch(), Settings("batch", "batch", repair=repair))
    await runtime.take_turn(connection, Overtaken(connection, "batch"))
    stats = {each.scheduler: each for each in await scheduler_stats(cell.db, timedelta(hours=1))}
    assert (stats["batch"].conflicted, stats["batch"].claims_repaired) == outcome
    assert (stats["batch"].repair_seconds > 0) == repair
