"""A team that floods the API queues behind its own requests, and delays no other team."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from cellsched.cellstate.store.jobs import is_other_team_active
from cellsched.server.team_slots import (
    SLOTS_PER_TEAM,
    UNTHROTTLED_QUEUE_LENGTH_MAX,
    RequestQueue,
)
from cellsched.transactions import jobs
from tests.cells import execute
from tests.requests import request
from tests.server.test_request_isolation import LOCK_WAITERS, lock_table, make_jobs
from tests.waiting import until

REQUEST_COUNT = 10 * SLOTS_PER_TEAM


def test_blocked_requests_of_one_team_leave_connections_for_another(cluster):
    cluster.server()
    flood_clients = [cluster.connect(cluster.token(name, team="flood")) for name in "ab"]
    with ThreadPoolExecutor(REQUEST_COUNT) as executor:
        with lock_table(cluster, "secret"):
            clients = flood_clients * (REQUEST_COUNT // 2)
            responses = [executor.submit(client.secrets) for client in clients]
            until(lambda: len(execute(cluster.database_url, LOCK_WAITERS)) >= SLOTS_PER_TEAM)
            assert cluster.client.submit_many(make_jobs(1))[0].action == "created"
            assert cluster.client.status("job-0").state == "pending"
            assert len(execute(cluster.database_url, LOCK_WAITERS)) == SLOTS_PER_TEAM
        assert [response.result() for response in responses] == [[]] * REQUEST_COUNT


def test_long_polls_hold_no_slot(cluster, monkeypatch):
    cluster.server()
    monkeypatch.setenv("CELLSCHED_URL", cluster.url)
    monkeypatch.setenv("CELLSCHED_TOKEN", cluster.user_token)
    client = cluster.client
    client.submit_many(make_jobs(1))
    with ThreadPoolExecutor(REQUEST_COUNT) as executor:
        waits = [executor.submit(request, "/v1/jobs/job-0?wait=60") for _ in range(REQUEST_COUNT)]
        for _ in range(REQUEST_COUNT):
            assert client.status("job-0").state == "pending"
        client.stop("job-0")
        assert {wait.result()[1]["state"] for wait in waits} == {"stopped"}


@pytest.mark.parametrize(
    ("queue_length", "is_contended", "expected_delays"),
    [
        (UNTHROTTLED_QUEUE_LENGTH_MAX + 1, True, [pytest.approx(1.0)]),
        (UNTHROTTLED_QUEUE_LENGTH_MAX + 1, False, []),
        (UNTHROTTLED_QUEUE_LENGTH_MAX, True, []),
    ],
)
async def test_only_a_long_contended_queue_is_throttled(
    monkeypatch, queue_length, is_contended, expected_delays
):
    async def check_contention():
        return is_contended

    queue, delays = RequestQueue(1, check_contention), []
    acquire_time = await queue.acquire()
    waiters = [asyncio.create_task(queue.acquire()) for _ in range(queue_length)]
    await asyncio.sleep(0)
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: acquire_time + 0.25)
        patch.setattr(
            asyncio.get_running_loop(),
            "call_later",
            lambda seconds, release: (delays.append(seconds), release()),
        )
        queue.release(acquire_time)
    for waiter in waiters:
        queue.release(await waiter)
    assert delays == expected_delays


async def test_team_counts_as_active_until_a_minute_after_its_last_job(cell):
    job_id = await cell.job()
    assert not await is_other_team_active(cell.db, "default")
    assert [await is_other_team_active(cell.db, team) for team in "az"] == [True, True]
    await jobs.stop(cell.db, job_id)
    for seconds, is_active in (50, True), (70, False):
        await cell.db.execute("UPDATE job SET ended_at = now() - $1 * interval '1s'", seconds)
        assert await is_other_team_active(cell.db, "a") == is_active
