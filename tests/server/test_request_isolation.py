"""An expensive request delays neither lease renewal nor another team."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import msgspec
import psutil
import psycopg
import pytest
from websockets.sync.client import connect

from cellsched.cellstate import wire
from cellsched.cellstate.errors import TooManyRequestsError
from cellsched.cellstate.spec import parse_jobs
from cellsched.client import CellError, Client, InputError
from cellsched.server.group_commit import GroupCommit
from cellsched.server.services import Services, Settings
from cellsched.transactions import machines, pipelines
from cellsched.transactions.jobs import Submission
from tests.cells import BareCell, execute
from tests.clusters import Cluster
from tests.requests import request
from tests.waiting import is_alive, until
from tests.web.browsers import Visitor
from tests.web.browsers import request as get

SLOW_CRON = "0 0 * 2 1#5"  # a fifth Monday in February is up to 40 years away
LOCK_WAITERS = """SELECT pid FROM pg_stat_activity
WHERE datname = current_database() AND wait_event_type = 'Lock'"""


def make_jobs(count, **keys):
    return [{"name": f"job-{index}", "simulate": "1h", **keys} for index in range(count)]


def list_workers(server):
    return [
        worker for child in psutil.Process(server.pid).children() for worker in child.children()
    ]


@contextmanager
def lock_table(cluster, table):
    with psycopg.connect(cluster.database_url) as connection:
        connection.execute(f"LOCK cellsched.{table}")
        yield


def test_expensive_requests_run_in_a_worker_and_its_failure_spares_the_server(cluster):
    server = cluster.server()
    client = cluster.client
    other_client = cluster.enter_context(Client(cluster.url, cluster.token("b", team="other")))
    client.submit_many(make_jobs(2))
    assert len(client.jobs()) == 2
    assert list_workers(server) == []

    large_jobs = make_jobs(3, hints={"padding": "x" * 100_000})
    assert [job.run for job in client.submit_many(large_jobs, replace=True)] == [2, 2, 1]
    [worker] = list_workers(server)
    with pytest.raises(InputError, match='Job "invalid": "command" is missing'):
        client.submit_many([*large_jobs, {"name": "invalid"}])
    assert client.jobs(limit=100_000) == client.jobs()
    assert list_workers(server) == [worker]

    # Under the size limit, but slow to validate.
    worker.suspend()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(client.submit_many, make_jobs(4000, cron=SLOW_CRON))
        assert other_client.submit_many(make_jobs(1))[0].action == "created"
        worker.resume()
        cpu_seconds = worker.cpu_times().user
        until(lambda: worker.cpu_times().user > cpu_seconds + 0.05)
        worker.send_signal(signal.SIGKILL)
        with pytest.raises(CellError, match="worker ran out of memory"):
            future.result()

    assert len(client.stop_many({"absent": "label"})) == 0
    descendants = psutil.Process(server.pid).children(recursive=True)
    assert len(descendants) == 2
    server.stop()
    until(lambda: not any(is_alive(process.pid) for process in descendants))


async def test_a_large_cell_is_listed_and_explained_by_a_worker(cluster):
    cell = await BareCell.open(cluster.database_url)
    await add_machines(cell)
    await cell.close()
    server = cluster.server()
    assert "largest machine" in cluster.client.submit(make_jobs(1, resources={"cpu": 2})[0]).warning
    assert len(cluster.client.machines()) == 1001
    assert cluster.client.why("job-0").ruled_out == {"2 CPU free": 1001}
    assert len(list_workers(server)) == 1


async def add_machines(cell):
    hellos = [wire.Hello(f"m{index}", "id", 1000, 1 << 30, {}, True) for index in range(1001)]
    await machines.register(cell.db, hellos, passive=True)


async def add_tasks(cell):
    job_id = await cell.job("web", kind="service", count=1001, simulate="1h", ports=["http"])
    machine_id = await cell.machine("large", cpu=1001, memory=1001, passive=True)
    await cell.place(job_id, *((index, machine_id) for index in range(1001)))
    await cell.db.execute("UPDATE placement SET healthy_at = now()")


async def add_schedules(cell):
    submission = Submission(parse_jobs(make_jobs(1001, cron="0 0 1 1 *")))
    async with cell.db.transaction():
        await pipelines.submit_linked(cell.db, submission)


@pytest.mark.parametrize(
    ("add_rows", "expected_texts"),
    [
        (add_machines, {"/ui/": "m999", "/ui/jobs/waiting": "1,002"}),
        (
            add_tasks,
            {
                "/v1/endpoints": '"index":1000',
                "/v1/jobs/waiting/why": "ruled_out",
                "/ui/machines/large": "/ui/jobs/web",
            },
        ),
        (add_schedules, {"/ui/jobs": "job-1000", "/v1/jobs": "job-1000"}),
    ],
)
async def test_a_read_moves_to_a_worker_once_it_has_many_rows(cell, add_rows, expected_texts):
    await cell.machine("large", passive=True)
    await cell.job("waiting", cpu=2000, simulate="1h")
    with Cluster(cell.url) as cluster:
        server, visitor = cluster.server(), Visitor(cluster.url, cluster.user_token)
        headers = {"Authorization": f"Bearer {cluster.user_token}"}

        def read_text(path):
            is_page = path.startswith("/ui")
            response = visitor.get(path[3:]) if is_page else get(cluster.url + path, **headers)
            assert response.status == 200
            return response.text

        for path in expected_texts:
            read_text(path)
        assert list_workers(server) == []
        await add_rows(cell)
        for path, expected_text in expected_texts.items():
            assert expected_text in read_text(path)
            [worker] = list_workers(server)
            worker.kill()
            until(lambda: not list_workers(server))


def test_a_lease_is_renewed_while_requests_hold_every_connection(cluster):
    cluster.server("--lease=3s")
    url = cluster.url.replace("http", "ws") + wire.AGENT_PATH
    headers = {"Authorization": f"Bearer {cluster.agent_token}"}
    clients = [cluster.connect(cluster.token(team, team=team)) for team in "abcde"]
    with ExitStack() as stack:
        executor = stack.enter_context(ThreadPoolExecutor(10))
        stack.enter_context(lock_table(cluster, "secret"))
        for client in clients * 2:
            executor.submit(client.secrets)
        until(lambda: len(execute(cluster.database_url, LOCK_WAITERS)) >= 8)
        agent = stack.enter_context(
            connect(url, additional_headers=headers, proxy=None, open_timeout=30)
        )
        heartbeat = wire.Heartbeat(wire.Use(0, 0), sent_at=7.0)
        for message in wire.Hello("host", "id", 1, 1, {}), wire.Images(["key"]), heartbeat:
            agent.send(msgspec.json.encode(message).decode())
        renewal = until(lambda: (frame := agent.recv(30)) and "renewal" in frame and frame)
        assert json.loads(renewal)["sent_at"] == 7.0


def test_a_blocked_dry_run_does_not_delay_another_teams_submission(cluster):
    cluster.server()
    other_client = cluster.enter_context(Client(cluster.url, cluster.token("b", team="other")))
    with ThreadPoolExecutor() as executor, psycopg.connect(cluster.database_url) as blocker:
        blocker.execute("SELECT FROM cellsched.turn WHERE name = 'submit' FOR UPDATE")
        dry_run = executor.submit(cluster.client.dry_run, make_jobs(1))
        until(lambda: execute(cluster.database_url, LOCK_WAITERS))
        # This needs the snapshot, and is refused before it would write.
        submission = executor.submit(other_client.submit_many, make_jobs(1), require_fit=True)
        with pytest.raises(InputError, match="needs a fake machine"):
            submission.result(30)
        blocker.rollback()
        assert dry_run.result()[0].waiting == 1


def test_only_a_submission_may_have_a_large_body(client):
    body = json.dumps({"count": 1, "padding": "x" * 300_000}).encode()
    assert request("/v1/secrets/name", "PUT", body)[0] == 413


async def test_concurrent_checks_share_one_audit(cell):
    statements = []
    cell.db.add_query_logger(lambda record: statements.append(record.query))
    auditor = Services(cell.db, Settings(cell.url)).auditor
    first, *others = await asyncio.gather(*(auditor.run_audit() for _ in range(20)))
    assert first
    assert others == [first] * 19
    assert sum(statement.startswith("ANALYZE") for statement in statements) == 1


async def test_advice_for_many_jobs_does_not_hold_the_snapshot_lock(cell):
    advisor = Services(cell.db, Settings(cell.url)).advisor
    await (blocker := await cell.connect()).execute("SELECT pg_advisory_lock(1)")
    is_blocked = asyncio.Event()

    async def wait_for_lock(snapshot):
        is_blocked.set()
        await cell.db.execute("SELECT pg_advisory_lock(1)")
        return snapshot

    advisor.with_away_machines = wait_for_lock
    advice = asyncio.create_task(advisor.warnings(parse_jobs(make_jobs(1)), "default"))
    await is_blocked.wait()
    await asyncio.wait_for(advisor.cell.catch_up(), 30)
    await blocker.execute("SELECT pg_advisory_unlock(1)")
    assert "needs a fake machine" in (await advice)[0]
    advisor.cell._connection.terminate()


async def test_the_event_loop_runs_between_requests_that_spend_its_budget(monkeypatch):
    monkeypatch.setattr("cellsched.server.loop_budget._ITERATION_SECONDS_MAX", -1)
    budget, events = Services(None, Settings("")).loop_budget, []

    async def handle_request():
        await budget.acquire()
        events.append("request")
        asyncio.get_running_loop().call_soon(events.append, "heartbeat")

    await asyncio.gather(*(handle_request() for _ in range(3)))
    assert events == ["request", "heartbeat"] * 3


async def test_a_full_write_queue_refuses_further_calls(monkeypatch):
    async def write(items):
        return items

    monkeypatch.setattr("cellsched.server.group_commit.QUEUE_LENGTH_MAX", 2)
    *results, error = await asyncio.gather(*map(GroupCommit(write), "abc"), return_exceptions=True)
    assert (results, type(error)) == (["a", "b"], TooManyRequestsError)
