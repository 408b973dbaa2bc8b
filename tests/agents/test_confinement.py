"""What a task of an ordinary token cannot do on its machine."""

import os
import shutil
import signal

import psutil
import pytest

from cellsched.client import Client
from tests.lease_clock import expire_lease
from tests.waiting import is_alive, pid_in, until

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run tasks as other users")


def output_of(client, command):
    client.wait(client.submit({"name": "prober", "command": command}).name)
    return b"".join(each.data for each in client.logs("prober") if each.stream == "stdout").decode()


@as_root
def test_a_task_reaches_neither_the_agent_nor_other_teams_tasks(cluster):
    cluster.server(), cluster.scheduler()
    agent, state = cluster.agent(), cluster.directory / "host"
    tokens = {"default": "nobody", "red": "nobody", "blue": "nobody", "green": "daemon"}
    clients = {
        team: Client(cluster.url, cluster.token(team, team=team, run_as=user))
        for team, user in tokens.items()
    }
    places, pids = {}, {}
    for team, client in clients.items():
        command = "echo private > file; echo $$ $PWD; exec sleep 600"
        client.submit({"name": "owner", "command": command, "resources": {"cpu": 0.1}})
        pid, directory = until(lambda: list(client.logs("owner")))[0].data.decode().split()  # noqa: B023
        pids[team] = pid
        places[team] = [f"{directory}/file", f"/proc/{pid}/environ", f"/proc/{pid}/cwd/file"]
    agents = [f"/proc/{agent.pid}/environ", *map(str, (state / "private").iterdir())]
    agents += map(str, (state / "logs").glob("*/*"))
    paths = " ".join([*agents, *(path for each in places.values() for path in each)])

    for team, client in clients.items():
        command = f"for path in {paths}; do cat $path > /dev/null && echo $path; done"
        assert output_of(client, command).split() == places[team]
        command = f"for pid in {' '.join(pids.values())}; do kill -0 $pid && echo $pid; done"
        assert output_of(client, command).split() == [pids[team]]


@as_root
def test_a_task_gains_no_privilege_and_cannot_leave_its_cgroup(cluster):
    cluster.server(), cluster.scheduler(), cluster.agent()
    shutil.copy(shutil.which("id"), set_uid := cluster.directory / "id")
    set_uid.chmod(0o4755)
    command = f"""
        {set_uid} -un; grep NoNewPrivs /proc/self/status
        for file in $(find /sys/fs/cgroup -writable -type f ! -name cgroup.event_control); do
            echo can write $file
        done
    """
    client = Client(cluster.url, cluster.token("ordinary"))
    assert output_of(client, command).split() == ["nobody", "NoNewPrivs:", "1"]


def test_only_at_most_once_tasks_die_with_the_lease_though_agent_and_supervisor_are_frozen(
    cluster, lease_clock
):
    cluster.server("--lease=3s"), cluster.scheduler()
    agent, pids = cluster.agent("first"), {}
    for name, once in {"once": True, "ordinary": False}.items():
        mark = cluster.directory / name
        command = f"trap '' TERM; echo $$ > {mark}.$CELLSCHED_MACHINE; exec sleep 600"
        job = {"name": name, "command": command, "at_most_once": once, "grace": "100ms"}
        cluster.client.submit(job)
        pids[name] = pid_in(mark.with_suffix(".first"))

    frozen = [agent.pid, psutil.Process(pids["once"]).ppid()]
    try:
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        assert is_alive(pids["once"])
        lease_clock.advance(2.8)
        until(lambda: not is_alive(pids["once"]))  # before the lease of 3 s has ended
        cluster.agent("second")
        expire_lease(cluster.database_url, "first")
        pid_in(cluster.directory / "once.second")
        assert (is_alive(pids["once"]), is_alive(pids["ordinary"])) == (False, True)
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    until(lambda: not is_alive(pids["ordinary"]))
    for name in pids:
        assert [each.state for each in cluster.client.tasks(name)] == ["lost", "running"]
