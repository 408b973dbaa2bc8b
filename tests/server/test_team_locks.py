"""A team's submissions wait only for that team's."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from cellsched.cellstate.spec import parse_jobs
from cellsched.cellstate.store.database import create_pool
from cellsched.cellstate.store.feed import Feed
from cellsched.server.submitter import Submitter
from cellsched.transactions import jobs, pipelines, quotas
from tests.clusters import Cluster
from tests.server.test_request_isolation import LOCK_WAITERS, make_jobs


def make_submission(team, name="job", **keys):
    return jobs.Submission(parse_jobs([{"name": name, "simulate": "1h", **keys}]), team)


async def begin_submission(cell, team):
    """Returns its uncommitted transaction, which stands in for a long write."""
    connection = await cell.connect()
    await (transaction := connection.transaction()).start()
    await connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    await jobs.submit(connection, [make_submission(team, "large")])
    return transaction


async def wait_for_lock_waiter(cell):
    async with asyncio.timeout(30):
        while not await cell.db.fetch(LOCK_WAITERS):
            await asyncio.sleep(0.01)


@pytest.fixture
async def pool(cell):
    yield (pool := await create_pool(cell.url))
    pool.terminate()


@pytest.mark.parametrize("are_teams_new", [True, False])
async def test_submission_does_not_wait_for_another_team_in_its_batch(cell, pool, are_teams_new):
    for team in "" if are_teams_new else "ab":
        await cell.job("first", team=team)
    submit = Submitter(pool).submit
    transaction = await begin_submission(cell, "a")
    blocked = asyncio.ensure_future(submit(make_submission("a", "large")))
    [result] = await asyncio.wait_for(submit(make_submission("b")), 10)
    assert (result.action, blocked.done()) == ("created", False)

    # The later job id commits first, and the feed still reports the earlier one.
    await (feed := Feed(await cell.connect())).read()
    await transaction.commit()
    assert "still active (run 1)" in str(await blocked)
    assert (await feed.read()).job_ids == {(await cell.row("large", "a"))["id"]}


async def test_small_submissions_of_many_teams_share_one_write(cell, pool):
    for team in "abc":
        await cell.job("first", team=team)
    submit = Submitter(pool).submit
    bulk = jobs.Submission(parse_jobs(make_jobs(101)), "c")
    await asyncio.gather(*map(submit, (make_submission("a"), bulk, make_submission("b"))))
    query = "SELECT array_agg(DISTINCT team) FROM job WHERE name <> 'first' GROUP BY xmin::text"
    assert sorted(row[0] for row in await cell.db.fetch(query)) == [["a", "b"], ["c"]]


async def test_a_locked_team_occupies_one_connection_and_delays_no_other(cell, request):
    request.addfinalizer((cluster := Cluster(cell.url)).close)
    cluster.server()
    client_a, client_b = (cluster.connect(cluster.token(team, team=team)) for team in "ab")
    client_a.submit_many(make_jobs(10), replace=True)
    for index in range(10):
        client_a.stop(f"job-{index}")
    scheduled_job = {"name": "hourly", "simulate": "1h", "cron": "0 * * * *"}
    transaction = await begin_submission(cell, "a")
    with ThreadPoolExecutor(12) as executor:
        try:
            futures = [executor.submit(client_a.retry, f"job-{index}") for index in range(10)]
            futures.append(executor.submit(client_a.submit, scheduled_job))
            await wait_for_lock_waiter(cell)
            for job, action in (scheduled_job, "scheduled"), (make_jobs(1)[0], "created"):
                assert executor.submit(client_b.submit, job).result(10).action == action
            assert len(await cell.db.fetch(LOCK_WAITERS)) == 1
        finally:
            await transaction.commit()
        assert all(future.result() for future in futures)


async def test_a_locked_team_does_not_delay_another_teams_schedule(cell, pool):
    for team in "ab":
        async with cell.db.transaction():
            await pipelines.submit_linked(cell.db, make_submission(team, cron="0 0 1 1 *"))
    await cell.db.execute("UPDATE recurrence SET next_at = now()")
    transaction = await begin_submission(cell, "a")
    await asyncio.wait_for(pipelines.fire_due(pool), 10)
    assert [(await cell.row(team=team))["run"] for team in "ab"] == [0, 1]
    await transaction.commit()
    await pipelines.fire_due(pool)
    assert [(await cell.row(team=team))["run"] for team in "ab"] == [1, 1]


@pytest.mark.parametrize("is_team_new", [True, False])
@pytest.mark.parametrize("change", [(quotas.grant, "a", "batch"), (quotas.set_pool,)])
async def test_a_quota_change_waits_for_the_submissions_that_it_concerns(cell, change, is_team_new):
    if not is_team_new:
        await cell.job("first", team="a")
    transaction = await begin_submission(cell, "a")
    task = asyncio.create_task(asyncio.to_thread(cell.administer, *change, {"licence": 1}))
    await wait_for_lock_waiter(cell)
    assert not task.done()
    await transaction.commit()
    await task
