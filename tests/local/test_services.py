"""Services that roll, drain and are found, on real agents."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from cellsched.cellstate.access import Role
from cellsched.client import AccessError, Client
from tests.cells import execute
from tests.clusters import free_port, kill
from tests.commands import PROGRAM, ROOT, cellsched, cellsched_json
from tests.waiting import until

SERVER = """
import http.server, os

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if os.environ["VERSION"] == "bad" else 200)
        self.end_headers()
        self.wfile.write(os.environ["VERSION"].encode())

    def log_message(*_):
        pass

address = "127.0.0.1", int(os.environ["PORT_HTTP"])
http.server.ThreadingHTTPServer(address, Handler).serve_forever()
"""
BRISK = {"settle": "200ms", "linger": "1s"}
BLOCKED_ROLLBACKS = """SELECT pid FROM pg_stat_activity
WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE '%roll_back%'"""


def web(version, **more):
    return {
        "name": "web",
        "kind": "service",
        "count": 3,
        "command": [sys.executable, "-S", "-c", SERVER],
        "env": {"VERSION": version},
        "resources": {"cpu": 1, "memory": "64Mi"},
        "ports": ["http"],
        "labels": {"tier": "front"},
        "health": {"http": "/", "interval": "200ms"},
        "update": BRISK,
    } | more


def sleeper(version="1", **more):
    job = {"name": "sleeper", "kind": "service", "command": "sleep 600", "env": {"V": version}}
    return job | {"update": BRISK} | more


def start(cluster, *machines, server_options=()):
    server = cluster.server(*server_options)
    cluster.scheduler("service")
    for name in machines:
        cluster.agent(name)
    until(lambda: len(cluster.client.machines()) == len(machines))
    return server


def submit(cluster, job, *options, code=0):
    arguments = "submit", "-", *options
    return cellsched(*arguments, input=json.dumps(job), env=cluster.env(), code=code)


def admin(cluster):
    return cluster.enter_context(Client(cluster.url, cluster.token("admin", role=Role.ADMIN)))


def live(cluster, name):
    return [each for each in cluster.client.tasks(name) if not each.ended_at]


def is_rolling(job):
    return job.rollout and job.rollout.state in ("rolling", "rolling_back")


def dig(port, name, kind="A", *options):
    argv = ["dig", "@127.0.0.1", "-p", str(port), "+short", *options, name, kind]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()


needs_dig = pytest.mark.skipif(not shutil.which("dig"), reason="dig is not installed")


@contextmanager
def steady_load(port):
    """Counts each answer, or error, of two clients."""
    answers, done = Counter(), threading.Event()

    def ask():
        while not done.wait(0.005):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
            try:
                connection.request("GET", "/")
                answers.update([connection.getresponse().read().decode()])
            except (OSError, http.client.HTTPException) as error:
                answers.update([repr(error)])
            connection.close()

    threads = [threading.Thread(target=ask) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_a_port_that_another_program_has_is_passed_over_without_spending_a_retry(cluster):
    cluster.server(), cluster.scheduler()
    agent = cluster.agent()
    until(cluster.client.machines)
    os.kill(agent.pid, signal.SIGSTOP)
    try:
        cluster.client.submit({"name": "web", "ports": ["http"], "command": "echo $PORT_HTTP"})
        [first] = until(lambda: cluster.client.tasks("web"))
        cluster.enter_context(socket.create_server(("127.0.0.1", first.ports["http"])))
    finally:
        os.kill(agent.pid, signal.SIGCONT)
    cluster.client.wait("web")
    assert [each.state for each in cluster.client.tasks("web")] == ["lost", "succeeded"]
    assert int(next(cluster.client.logs("web")).data) != first.ports["http"]


def test_no_request_fails_through_an_update_a_bad_update_and_a_drain(cluster):
    start(cluster, "a", "b", "c")
    submit(cluster, web("1"), "--wait")
    port = free_port()
    proxy = cluster.start("proxy", PROGRAM, "proxy", "web", "--listen", str(port))
    until(lambda: "Healthy tasks: 3" in proxy.log_path.read_text())

    with steady_load(port) as answers:
        until(lambda: answers["1"])
        submit(cluster, web("2"), "--wait")
        assert [each.attempt for each in live(cluster, "web")] == [2, 2, 2]

        bad = web("bad", update=BRISK | {"deadline": "3s"})
        assert "was rolled back" in submit(cluster, bad, "--wait", code=1).stderr
        assert cluster.client.status("web").healthy == 3

        victim = live(cluster, "web")[0].machine
        cellsched("drain", victim, env=cluster.env(cluster.token("ops", role=Role.ADMIN)))
        assert victim not in [each.machine for each in live(cluster, "web")]
        assert cluster.client.status("web").healthy == 3
        seen = answers["2"]
        until(lambda: answers["2"] > seen + 10)
    assert answers.keys() == {"1", "2"}


@needs_dig
def test_healthy_tasks_are_found_by_name_and_by_label(cluster):
    port = free_port()
    start(cluster, "a", server_options=["--dns", f"127.0.0.1:{port}"])
    cluster.client.submit(web("bad", name="sick", count=1))
    submit(cluster, web("1", count=2), "--wait")
    found = cluster.client.endpoints("web")
    assert found == cluster.client.endpoints(labels={"tier": "front"})
    assert len(cellsched_json("endpoints", env=cluster.env())) == len(found) == 2
    until(lambda: "answered 500" in (cluster.client.status("sick").waiting or ""))
    ports = [str(each.ports["http"]) for each in found]

    def ports_of(name, *options):
        return sorted(line.split()[2] for line in dig(port, name, "SRV", *options))

    assert dig(port, "web.default.cell") == dig(port, "1.WEB.default.cell") == ["127.0.0.1"]
    assert ports_of("web.default.cell") == ports_of("_http._tcp.web.default.cell", "+tcp")
    assert ports_of("web.default.cell") == ports_of("front.tier._label.default.cell")
    assert ports_of("web.default.cell") == sorted(ports)
    assert ports_of("1.web.default.cell") == ports[1:]
    assert dig(port, dig(port, "web.default.cell", "SRV")[0].split()[3]) == ["127.0.0.1"]
    for name in ("sick.default.cell", "2.web.default.cell", "web.other.cell", "example.org"):
        assert dig(port, name) == []


def test_a_change_of_count_restarts_nothing_and_a_dry_run_shows_the_difference(cluster):
    start(cluster, "a")
    submit(cluster, sleeper(), "--wait")
    submit(cluster, sleeper(count=2), "--wait")
    assert [each.attempt for each in cluster.client.tasks("sleeper")] == [1, 1]

    shown = submit(cluster, sleeper("2", count=2, resources={"memory": "2Gi"}), "--dry-run").stdout
    for line in ('env.V: "1" -> "2"', "resources.memory: 1Gi -> 2Gi", "2 present tasks"):
        assert line in shown
    assert cluster.client.status("sleeper").rollout is None


def test_rollback_returns_to_the_spec_before(cluster):
    start(cluster, "a")
    for version in "12":
        submit(cluster, sleeper(version, command="echo $V; sleep 600"), "--wait")
    cellsched("rollback", "sleeper", "--wait", env=cluster.env())
    assert cellsched("logs", "sleeper", env=cluster.env()).stdout == "1\n"


def test_concurrent_rollbacks_go_back_one_spec(cluster):
    cluster.server(), cluster.scheduler("service"), cluster.fake_machines(1)
    client = cluster.client
    service = {"name": "web", "kind": "service", "simulate": "1h", "update": BRISK}
    revisions = []
    for version in "123":
        client.submit(service | {"env": {"V": version}})
        job = until(lambda: (job := client.status("web")).healthy and not is_rolling(job) and job)
        revisions.append(job.revision)

    # Both requests have read the service before either changes it.
    with ThreadPoolExecutor() as executor, psycopg.connect(cluster.database_url) as blocker:
        blocker.execute("SELECT FROM cellsched.job FOR UPDATE")
        futures = [executor.submit(client.rollback, "web") for _ in range(2)]
        until(lambda: len(execute(cluster.database_url, BLOCKED_ROLLBACKS)) == 2)
    assert [future.result().revision for future in futures] == [revisions[1]] * 2
    until(lambda: not is_rolling(client.status("web")))
    assert client.status("web").revision == revisions[1]


def test_tutorials_service_is_healthy_on_an_agent_with_another_address(cluster):
    cluster.server(), cluster.scheduler("service"), cluster.agent("host", "--address=127.0.0.2")
    tutorial = (ROOT / "docs/tutorials/engineer.md").read_text()
    job_file = re.search("# hello.yaml\n(.*?)```", tutorial, re.DOTALL)[1]
    job_file = re.sub("secrets: .*\n", "", job_file).replace("python3", sys.executable)
    cellsched("submit", "-", input=job_file, env=cluster.env())
    until(lambda: cluster.client.status("hello").healthy == 2)
    assert cellsched("endpoints", "hello", env=cluster.env()).stdout.count("127.0.0.2") == 2


def test_an_update_that_cannot_be_placed_fails_at_its_deadline_across_a_restart(cluster):
    server, client = start(cluster, "a"), cluster.client
    submit(cluster, sleeper(count=3), "--wait")
    before = live(cluster, "sleeper")
    huge = sleeper("2", count=3, resources={"cpu": 50}, update=BRISK | {"deadline": "5s"})
    assert "50 CPU" in client.submit(huge).warning
    deadline = client.status("sleeper").rollout.deadline
    kill(server)
    cluster.server()
    assert client.status("sleeper").rollout.deadline in (deadline, None)

    until(lambda: client.status("sleeper").rollout.state == "rolled_back")
    assert "deadline" in client.status("sleeper").rollout.note
    assert [(each.attempt, each.started_at) for each in live(cluster, "sleeper")] == [
        (each.attempt, each.started_at) for each in before
    ]
    huge["update"]["deadline"] = "1s"
    assert "50 CPU" in submit(cluster, huge, "--wait", code=1).stderr

    submit(cluster, sleeper("3", count=3), "--wait")
    assert [each.attempt for each in live(cluster, "sleeper")] == [2, 2, 2]


def test_an_update_that_keeps_crashing_can_pause_and_be_mended(cluster):
    start(cluster, "a")
    submit(cluster, sleeper(count=2), "--wait")
    update = {"on_failure": "pause", "settle": "2s"}
    crashing = sleeper(count=2, command="exit 7", update=update)
    assert "code 7" in submit(cluster, crashing, "--wait", code=1).stderr
    assert cluster.client.status("sleeper").rollout.state == "paused"
    assert cluster.client.tasks("sleeper", index=1)[-1].attempt == 1
    submit(cluster, sleeper("2", count=2), "--wait")


def test_a_drain_starts_the_new_copy_before_it_stops_the_old(cluster):
    start(cluster, "a", "b")
    submit(cluster, sleeper(), "--wait")
    [old], operator = live(cluster, "sleeper"), admin(cluster)
    with pytest.raises(AccessError, match="admin"):
        cluster.client.drain(old.machine)

    assert operator.drain(old.machine).blockers == []
    until(lambda: not operator.drain_status(old.machine).tasks)
    old, new = cluster.client.tasks("sleeper")
    assert (old.reason, new.state) == ("drained", "running")
    assert new.started_at < old.ended_at


def test_a_drain_without_a_spare_names_its_blocker_at_once_and_keeps_its_deadline(cluster):
    start(cluster, "a")
    submit(cluster, sleeper(), "--wait")
    operator = admin(cluster)
    [blocker] = operator.drain("a").blockers
    assert 'Job "sleeper"' in blocker

    operator.undrain("a")
    until(lambda: not cluster.client.status("sleeper").retiring)
    assert [each.attempt for each in cluster.client.tasks("sleeper")] == [1]

    deadline = operator.drain("a", 1).deadline
    until(lambda: not operator.drain_status("a").tasks)
    [old] = cluster.client.tasks("sleeper")
    assert (old.reason, old.ended_at >= deadline) == ("drained", True)
    operator.undrain("a")
    cluster.running("sleeper")


def test_a_batch_task_that_exits_0_when_drained_has_not_succeeded(cluster):
    start(cluster, "a")
    cluster.scheduler("batch")
    client, ready = cluster.client, cluster.directory / "ready"
    command = f"trap 'exit 0' TERM; [ $CELLSCHED_ATTEMPT = 2 ] || {{ touch {ready}; sleep 600; }}"
    jobs = {"name": "first", "command": command}, {"name": "next", "command": ":", "after": "first"}
    client.submit_many(jobs)
    until(ready.exists)
    assert "batch work" in admin(cluster).drain("a", 0.5).blockers[0]

    until(lambda: client.status("first").state == "pending")
    [attempt] = client.tasks("first")
    assert (attempt.state, attempt.reason, attempt.exit_code) == ("stopped", "drained", 0)
    assert '"first"' in client.status("next").waiting
    cluster.agent("b")
    assert client.wait("next").state == "succeeded"
    assert [each.state for each in client.tasks("first")] == ["stopped", "succeeded"]
