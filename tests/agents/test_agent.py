"""Real agents in a real cell, with parts of it dying."""

import os
import signal

import psutil
import pytest

from tests.clusters import kill
from tests.commands import cellsched
from tests.lease_clock import expire_lease
from tests.waiting import is_alive, pid_in, until


@pytest.fixture
def submit(cluster):
    cluster.scheduler()

    def submit(name, command, **spec):
        job = {"name": name, "command": command, "workdir": cluster.directory, "grace": "200ms"}
        cluster.client.submit(job | {"scheduler": "batch"} | spec)

    return submit


def endings(cluster, name):
    return [(each.state, each.reason, each.exit_code) for each in cluster.client.tasks(name)]


def test_tasks_outlive_the_agent_and_the_server(cluster, submit):
    client, files, agent, server = (
        cluster.client,
        cluster.directory,
        cluster.agent(),
        cluster.server(),
    )
    submit("tree", "(setsid sleep 1000 & echo $! > child); echo $$ > parent; exec sleep 1000")
    submit("exits", "echo $$ > exits; until [ -e go ]; do sleep 0.05; done; echo bye; exit 7")
    pids, exits = [pid_in(files / name) for name in ("child", "parent")], pid_in(files / "exits")

    kill(agent)
    kill(server)
    (files / "go").touch()
    until(lambda: not is_alive(exits))
    cluster.agent()
    cluster.server()

    assert client.wait("exits", timeout=30).exit_code == 7
    assert endings(cluster, "exits") == [("failed", "error", 7)]
    assert [output.data for output in client.logs("exits")] == [b"bye\n"]
    assert all(map(is_alive, pids))
    client.wait(client.stop("tree").name, timeout=30)
    assert endings(cluster, "tree") == [("stopped", "stopped", 143)]
    assert not any(map(is_alive, pids))


def test_a_lost_machines_task_runs_elsewhere_and_its_old_copy_ends(cluster, submit, lease_clock):
    client, files, agent = cluster.client, cluster.directory, cluster.agent("first")
    cluster.server("--lease", "3s")
    submit("job", "echo $$ > pid$CELLSCHED_ATTEMPT; exec sleep 1000")
    old = pid_in(files / "pid1")
    cluster.agent("second")
    until(lambda: len(client.machines()) == 2)
    os.kill(agent.pid, signal.SIGSTOP)
    expire_lease(cluster.database_url, "first")

    new = pid_in(files / "pid2")
    assert [(each.machine, each.reason) for each in client.tasks("job")] == [
        ("first", "lost"),
        ("second", None),
    ]
    until(lambda: [each.state for each in client.machines()] == ["lost", "ready"])
    assert is_alive(old), "out of contact, an agent keeps its tasks"

    os.kill(agent.pid, signal.SIGCONT)
    until(lambda: not is_alive(old) and client.machines()[0].state == "ready")
    assert is_alive(new)
    assert client.status("job").tasks.failed == 0


def test_the_agent_replaces_a_killed_supervisor(cluster, submit):
    agent, _ = cluster.agent(), cluster.server()
    submit("job", "[ $CELLSCHED_ATTEMPT = 2 ] || { echo $$ > pid; exec sleep 1000; }")
    task = pid_in(cluster.directory / "pid")
    cluster.running("job")
    (supervisor,) = psutil.Process(agent.pid).children()
    supervisor.kill()
    assert cluster.client.wait("job", timeout=30).state == "succeeded"
    assert [state for state, *_ in endings(cluster, "job")] == ["lost", "succeeded"]
    assert not is_alive(task)


def test_a_second_agent_cannot_take_a_live_name_or_state(cluster, submit):
    cluster.agent("host", "--label", "zone=a")
    cluster.server()
    until(cluster.client.machines)
    twin = cluster.agent("host", "--label", "zone=b", state="twin")
    until(lambda: "is taken" in twin.log_path.read_text())
    submit("job", "echo ran >> marks", constraints={"zone": "a"})
    assert cluster.client.wait("job", timeout=30).state == "succeeded"
    assert (cluster.directory / "marks").read_text() == "ran\n"

    arguments, env = ("agent", "--watchdog", "--state-dir"), cluster.env(cluster.agent_token)
    taken = cellsched(*arguments, cluster.directory / "host", env=env, code=1)
    assert "Another agent is using" in taken.stderr
    refused = cellsched(*arguments, cluster.directory / "third", env=cluster.env(), code=1)
    assert "--role agent" in refused.stderr


def test_a_machine_whose_agent_has_hung_up_keeps_its_tasks_and_takes_no_more(cluster, submit):
    client, agent = cluster.client, cluster.agent("first")
    cluster.server("--lease", "1h")
    submit("old", "sleep 1000")
    cluster.running("old")
    cluster.agent("second")
    agent.stop()
    until(lambda: [each.state for each in client.machines()] == ["away", "ready"])
    submit("new", "sleep 1000", count=4)
    assert {each.machine for each in cluster.running("new", 4)} == {"second"}
    assert endings(cluster, "old") == [("running", None, None)]


def test_the_end_of_a_log_outlives_its_machine(cluster):
    cluster.server()
    cluster.scheduler()
    agent, client = cluster.agent(), cluster.client
    commands = {"short": "echo out; echo err >&2", "long": "seq 100000"}
    for name, command in commands.items():
        client.wait(client.submit({"name": name, "command": command}).name)
    agent.stop()
    until(lambda: client.machines()[0].state == "away")

    short = cellsched("logs", "short", env=cluster.env())
    long = cellsched("logs", "long", env=cluster.env(), code=1)
    assert (short.stdout, short.stderr) == ("out\n", "err\n")
    assert (len(long.stdout), long.stdout[-7:]) == (16 << 10, "100000\n")
    assert "only the part of stdout that the cell keeps" in long.stderr


def test_as_a_unit_tasks_outlive_a_reload_and_a_crash_but_not_a_stop(cluster):
    if not cluster.has_cgroups:
        pytest.skip("needs cgroups")
    cluster.server(), cluster.scheduler()
    unit, mark = cluster.agent("host", "--as-unit"), cluster.directory / "pid"
    cluster.client.submit({"name": "task", "command": f"echo $$ > {mark}; exec sleep 600"})
    pid = pid_in(mark)
    os.kill(unit.pid, signal.SIGHUP)
    until(lambda: unit.log_path.read_text().count('"connected"') == 2)
    psutil.Process(unit.pid).children()[0].kill()
    until(lambda: unit.log_path.read_text().count('"connected"') == 3)
    assert is_alive(pid)
    unit.stop()
    assert not is_alive(pid)


def test_success_on_a_frozen_agent_supersedes_the_replacement(cluster, lease_clock):
    client, directory, agent = cluster.client, cluster.directory, cluster.agent("first")
    cluster.server(), cluster.scheduler()
    command = """
        echo $$ > pid$CELLSCHED_ATTEMPT
        until [ -e gate$CELLSCHED_ATTEMPT ]; do sleep 0.05; done
        echo attempt $CELLSCHED_ATTEMPT
    """
    client.submit({"name": "job", "command": command, "workdir": directory})
    first_pid = pid_in(directory / "pid1")
    cluster.agent("second")
    until(lambda: len(client.machines()) == 2)
    os.kill(agent.pid, signal.SIGSTOP)
    try:
        expire_lease(cluster.database_url, "first")
        second_pid = pid_in(directory / "pid2")
        (directory / "gate1").touch()
        until(lambda: not is_alive(first_pid))
    finally:
        os.kill(agent.pid, signal.SIGCONT)

    until(lambda: not is_alive(second_pid))
    assert client.wait("job").state == "succeeded"
    assert [attempt.reason for attempt in client.tasks("job")] == ["late", "superseded"]
    assert "Ran twice  1 task" in cellsched("status", "job", env=cluster.env()).stdout
    assert cellsched("logs", "job", env=cluster.env()).stdout == "attempt 1\n"
