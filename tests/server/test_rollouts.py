"""What the cell remembers across updates that fail, with the steps taken by hand."""

import pytest

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.store.obstacles import find_sick
from cellsched.cellstate.wire import Heartbeat
from cellsched.server.rollouts import _conclude, _fail, _steer
from cellsched.transactions import jobs, machines


async def update(cell, version, **more):
    await cell.job(kind="service", env={"V": version}, **{"count": 0} | more)
    return await cell.row()


async def version(cell):
    return await cell.db.fetchval("SELECT spec -> 'env' ->> 'V' FROM job_spec")


async def steer(cell):
    await _steer(cell.db, {**await cell.row(), "is_overdue": False}, [], None)
    return (await cell.row())["rollout"]


async def test_a_failed_update_leaves_the_history_as_it_was(cell):
    for each in "12":
        await update(cell, each)
        await steer(cell)
    await _fail(cell.db, await update(cell, "3"), "bad")
    assert (await steer(cell), await version(cell)) == ("rolled_back", "2")
    service = await cell.row()
    assert await jobs.roll_back(cell.db, service["id"], service["revision"])
    assert await version(cell) == "1"


async def test_a_paused_rollback_keeps_the_last_good_spec(cell):
    await update(cell, "1")
    await _fail(cell.db, await update(cell, "2"), "bad")
    await _conclude(cell.db, await cell.row(), "paused")
    await _fail(cell.db, await update(cell, "3"), "bad")
    assert await version(cell) == "1"


async def test_an_update_back_to_the_first_spec_can_fail_too(cell):
    for each in "121":
        job = await update(cell, each)
    await _fail(cell.db, job, "late")
    assert await steer(cell) == "rolled_back"


async def test_growing_in_an_update_takes_down_no_more_than_before(cell):
    job = (await update(cell, "1", count=3))["id"]
    await cell.place(job, *[(index, await cell.machine()) for index in range(3)])
    for index in range(3):
        await cell.report(job, index)
    await update(cell, "2", count=30)
    await steer(cell)
    assert (await cell.status()).healthy == 2


@pytest.mark.parametrize("change", [{"gang": True, "count": 1}, {"within": "alloc"}])
async def test_some_changes_need_a_new_run(cell, change):
    await _conclude(cell.db, await update(cell, "1"), "paused")
    outcome = await cell.submit({"name": "job", "kind": "service", "command": ":"} | change)
    assert isinstance(outcome, InputError)


async def test_a_failed_check_is_old_news_once_the_task_is_healthy(cell):
    machine = await cell.machine()
    job = (await update(cell, "1", count=1, health={"command": "true"}))["id"]
    await cell.place(job, (0, machine))
    await cell.report(job, 0)
    attempt = await cell.db.fetchval("SELECT id FROM placement")
    await machines.record_heartbeats(cell.db, {machine: Heartbeat(problems={attempt: "refused"})})
    assert tuple(await find_sick(cell.db, job)) == (0, "refused")
    await cell.report(job, 0, is_healthy=True)
    assert await find_sick(cell.db, job) is None
