"""Sharing a cell, with real processes throughout."""

import sys
from collections import Counter

import pytest

from cellsched.client import Client, InputError
from tests.clusters import free_port
from tests.commands import cellsched, cellsched_json
from tests.waiting import until

IMPATIENT = """
from cellsched.schedulers.batch import Batch

class Impatient(Batch):
    reserve_after_seconds = 0.5
"""
SLOW = """
import time
from cellsched.schedulers.service import Service

class Slow(Service):
    def place(self, job, cell, context):
        super().place(job, cell, context)
        time.sleep(0.5)
"""
GREEDY = """
from cellsched.cellstate.records import Reservation, Transaction
from cellsched.schedulers import Scheduler

class Greedy(Scheduler):
    '''Writes its own transactions, so that the snapshot cannot refuse them.'''

    sees_placements = True

    def schedule(self, jobs, cell, context):
        everyone = list(zip(cell.placements.job_id.tolist(), cell.placements.index.tolist()))
        machines = cell.machines.id.tolist()
        for job in jobs:
            tasks = list(job.tasks)[: len(job.tasks) - (job.name == "part-of-a-gang")]
            hosts = context.rng.choice(machines, len(tasks)).tolist()
            gpus = [int(job.gpu_millis > 0)] * len(tasks)
            claims = Transaction(job.id, 1, tasks, hosts, [0] * len(tasks), 0, gpus, everyone)
            kept = Reservation(job.id, 399, job.shape, tuple(machines) * 2)
            cell._plan |= {job.id: claims, -job.id: Transaction(job.id, 1, reservation=kept)}
            job.gang = False
"""


def policy(cluster, source):
    name = source.split("class ")[1].partition("(")[0]
    (path := cluster.directory / f"{name}.py").write_text(source)
    return f"{path}:{name}"


def start(cluster, *agent_options, schedulers=("batch", "service")):
    for name in schedulers:
        cluster.scheduler(name)
    cluster.agent("host", *agent_options)
    cluster.server()
    until(lambda: cluster.client.machines() and len(cluster.client.schedulers()) >= len(schedulers))
    return cluster.client


def small(name, command, cpu=1, **spec):
    resources = {"cpu": cpu, "memory": "32Mi"} | spec.pop("resources", {})
    return {"name": name, "command": command, "resources": resources} | spec


def test_a_service_evicts_batch_work_after_its_grace_and_the_batch_job_still_completes(cluster):
    client, done = start(cluster), cluster.directory / "done"
    stubborn = f'trap "" TERM; echo up; until [ -e {done} ]; do sleep 0.05; done'
    client.submit(small("work", stubborn, count=4, grace="1s"))
    until(lambda: len(list(client.logs("work"))) == 4)

    client.submit(small("web", "sleep 1000", cpu=2, kind="service"))
    until(
        lambda: 'job "work" on machine "host", now evicted' in (client.status("web").waiting or "")
    )
    [web] = cluster.running("web")
    victims = [each for each in client.tasks("work") if each.ended_at]
    assert [(each.state, each.reason) for each in victims] == [("stopped", "preempted")] * 2
    assert all((each.ended_at - web.placed_at).total_seconds() > 0.95 for each in victims)
    assert (web.started_at - max(each.ended_at for each in victims)).total_seconds() > -0.05

    done.touch()
    assert client.wait("work", timeout=30).tasks.succeeded == 4
    assert sum(each.tasks_evicted for each in client.stats()) == 2


def test_a_slow_preemptor_evicts_once_however_fast_its_victims_scheduler(cluster):
    cluster.scheduler(policy(cluster, SLOW), "--name", "service")
    client = start(cluster, schedulers=["batch"])
    client.submit(small("work", "sleep 1000", cpu=4))
    cluster.running("work")
    client.submit_many([small("equal", "true"), small("web", "sleep 1000", cpu=4, kind="service")])
    cluster.running("web")
    client.wait(client.stop("web").name)
    until(lambda: len(client.tasks("work")) == 2)
    assert [each.reason for each in client.tasks("work")] == ["preempted", None]
    assert not client.tasks("equal")


@pytest.mark.parametrize("priority", ["production", "monitoring"])
def test_a_successor_gets_a_port_only_when_its_holder_has_exited(cluster, priority):
    client, port = start(cluster), free_port()
    listen = (
        "import os, signal, socket, time; signal.signal(15, signal.SIG_IGN);"
        "s = socket.create_server(('127.0.0.1', int(os.environ['PORT_HTTP'])));"
        "print('up'); time.sleep(1000)"
    )
    spec = {"kind": "service", "ports": {"http": port}, "grace": "1s"}
    spec |= small("old", [sys.executable, "-c", listen], resources={"memory": "64Mi"})
    client.submit(spec)
    until(lambda: list(client.logs("old")))
    if priority == "production":
        client.stop("old")
    client.submit(spec | {"name": "new", "priority": priority})
    until(lambda: 'task 0 of job "old"' in (client.status("new").waiting or ""))
    until(lambda: list(client.logs("new")))
    assert [(each.attempt, each.state) for each in client.tasks("new")] == [(1, "running")]


def test_a_wide_job_is_not_starved_by_another_schedulers_stream_of_small_ones(cluster):
    cluster.scheduler(policy(cluster, IMPATIENT), "--name", "wide")
    client = start(cluster, schedulers=["batch"])
    stagger = "sleep 0.$((CELLSCHED_TASK_INDEX % 4 + 4))"
    client.submit(small("stream", stagger, count=100_000))
    cluster.running("stream", 4)
    client.submit(small("too-wide", "true", cpu=5, scheduler="wide"))
    client.submit(small("wide", "true", cpu=4, scheduler="wide"))
    assert client.wait("wide", timeout=30).state == "succeeded"
    finished = client.status("stream").tasks.succeeded
    until(lambda: client.status("stream").tasks.succeeded > finished + 8)
    assert not client.machines()[0].reserved_for


def test_short_jobs_backfill_around_a_reservation_and_why_tells_when_it_starts(cluster):
    cluster.scheduler("easy", "--name", "batch")
    client = start(cluster, schedulers=[])
    client.submit(small("running", "sleep 1000", cpu=2, timeout="1h"))
    [running] = cluster.running("running")
    client.submit(small("wide", "true", cpu=4))
    client.submit_many([small("long", "true", timeout="2h"), small("short", "true", timeout="1m")])
    assert client.wait("short", timeout=30).state == "succeeded"

    wide, long = client.why("wide"), client.why("long")
    assert wide.reasons == [
        'No machine has 4 CPU free yet. Room on machine "host" is reserved for it.'
    ]
    assert (wide.expected_start - running.started_at).total_seconds() == pytest.approx(3610, abs=5)
    assert (wide.ruled_out, wide.nearest_miss) == ({"4 CPU free": 1}, 'Machine "host" lacks 2 CPU.')
    assert "reserved for a job" in long.reasons[0]
    assert (long.jobs_ahead, "had a timeout under 35" in long.advice) == (1, True)
    assert "Nearest miss" in cellsched("why", "wide", env=cluster.env()).stdout


def test_one_teams_million_tasks_do_not_bury_anothers_one(cluster):
    client = start(cluster, schedulers=["batch"])
    client.submit(small("million", "sleep 0.2", count=1_000_000))
    cluster.running("million", 4)
    with Client(cluster.url, cluster.token("other", team="other", run_as="nobody")) as other:
        other.submit(small("one", "true"))
        assert other.wait("one", timeout=30).tasks.pending == 0


def test_quota_from_the_command_line(cluster):
    client, env = start(cluster, "--gpus=2"), cluster.env()
    with Client(cluster.url, cluster.token("lab", team="lab")) as lab:
        service = small("web", "sleep 1000", kind="service", count=3, resources={"matlab": 1})
        with pytest.raises(InputError, match="cellsched quota set lab production"):
            lab.submit(service)
        cellsched("quota", "set", "lab", "production", "--cpu", 2, env=env)
        assert '"matlab", which no machine' in lab.submit(service).warning
        for command, placed, reason in (
            (("pool", "matlab", 1), 1, "The cell has 1 matlab, and 1 of that is in use"),
            (("pool", "matlab", 9), 2, 'The production quota of team "lab" is 2 CPU'),
            (("set", "lab", "production", "--cpu", "none"), 3, None),
        ):
            cellsched("quota", *command, env=env)
            until(lambda: len({each.index for each in lab.tasks("web")}) == placed)  # noqa: B023
            assert not reason or any(reason in each for each in lab.why("web").reasons)
    rows = {(row["team"], row["band"]): row for row in cellsched_json("quota", env=env)}
    assert rows["*", "*"]["limits"] == {"matlab": 9}
    assert "prod" in cellsched("quota", "set", "lab", "prod", code=2, env=env).stderr
    assert (
        "no unit"
        in cellsched("quota", "set", "lab", "batch", "--memory", 5, code=2, env=env).stderr
    )
    client.submit(small("gpu", "echo $CUDA_VISIBLE_DEVICES", resources={"gpu": 2}))
    assert [each.data for each in client.follow("gpu")] == [b"0,1\n"]


def test_a_dry_run_names_machines_and_victims_and_changes_nothing(cluster):
    client, path = start(cluster), cluster.directory / "web.yaml"
    client.submit(small("work", "sleep 1000", count=4))
    cluster.running("work", 4)
    path.write_text("{name: web, kind: service, command: 'true', count: 3, resources: {cpu: 2}}")
    [plan] = cellsched_json("submit", path, "--dry-run", env=cluster.env())
    assert (plan["action"], plan["machines"], plan["waiting"]) == ("created", {"host": 2}, 1)
    assert len(plan["evicts"]) == 4
    assert 'of job "work"' in cellsched("submit", path, "--dry-run", env=cluster.env()).stdout
    cellsched("quota", "set", "other", "batch", env=cluster.env())
    with Client(cluster.url, cluster.token("other", team="other")) as other:
        [plan] = other.dry_run([small("nosy", "true", priority=101)])
    assert plan.evicts == ['a task of team "default" on machine "host", at priority 100']
    assert [(job.name, job.stopping) for job in client.jobs()] == [("work", 0)]


def test_a_gang_meets_on_its_leaders_port_and_restarts_as_one(cluster):
    client = start(cluster)
    member = """
import os, socket, sys, time
index, attempt = (int(os.environ[f"CELLSCHED_{key}"]) for key in ("TASK_INDEX", "ATTEMPT"))
leader = os.environ["CELLSCHED_LEADER_HOST"], int(os.environ["CELLSCHED_LEADER_PORT_MEET"])
if index == 0:
    server = socket.create_server(leader)
    print(sorted(server.accept()[0].recv(9).decode() for _ in range(2)))
elif (index, attempt) == (2, 1):
    sys.exit(1)
else:
    while (link := socket.socket()).connect_ex(leader):
        time.sleep(0.05)
    link.send(f"{index}/{attempt}".encode())
"""
    spec = {"gang": True, "count": 3, "retries": 1, "ports": ["meet"]}
    client.submit(
        small("ring", [sys.executable, "-c", member], resources={"memory": "64Mi"}, **spec)
    )
    assert client.wait("ring", timeout=30).state == "succeeded"
    assert b"".join(each.data for each in client.logs("ring", index=0)) == b"['1/2', '2/2']\n"
    assert Counter(each.attempt for each in client.tasks("ring")) == {1: 3, 2: 3}


def test_a_server_and_its_shipper_run_side_by_side_in_an_alloc(cluster):
    client = start(cluster)
    guest = {"kind": "service", "within": "pod"}
    pod = {"name": "pod", "kind": "alloc", "resources": {"cpu": 4, "memory": "64Mi"}}
    jobs = [
        pod,
        small("server", "sleep 1000", cpu=3, **guest),
        small("shipper", "sleep 1000", **guest),
    ]
    assert not any(each.warning for each in client.submit_many(jobs))
    cluster.running("server"), cluster.running("shipper")
    client.submit(small("outsider", "true"))
    jobs[1]["env"] = {"VERSION": "2"}
    assert [each.action for each in client.submit_many(jobs)] == [
        "unchanged",
        "updated",
        "unchanged",
    ]
    until(lambda: [each.state for each in client.tasks("server")] == ["stopped", "running"])
    assert not client.tasks("outsider")
    client.wait(client.stop("pod").name, timeout=30)
    assert client.wait("outsider", timeout=30).state == "succeeded"
    assert "no active alloc" in client.status("shipper").waiting


def test_a_greedy_plug_in_can_break_no_rule(cluster):
    cluster.scheduler(policy(cluster, GREEDY))
    client = start(cluster, "--gpus=1", "--cpu=16")
    cellsched("quota", "set", "default", "best-effort", "--cpu", 2, env=cluster.env())
    client.submit(small("web", "sleep 1000", cpu=6, kind="service"))
    cluster.running("web")
    allowed = {
        "quota": (2, {"priority": 0}),
        "gpus": (2, {"resources": {"gpu": 0.5}}),
        "port": (1, {"ports": {"http": free_port()}}),
        "crowd": (1, {"max_per": {"machine": 1}}),
        "elsewhere": (0, {"constraints": {"zone": "none"}}),
        "part-of-a-gang": (0, {"gang": True}),
        "production": (0, {"priority": 299, "resources": {"cpu": 11}}),
    }
    client.submit_many(
        small(name, "sleep 1000", count=4, scheduler="greedy", **spec)
        for name, (_, spec) in allowed.items()
    )
    until(lambda: all("were rejected" in " ".join(client.why(name).reasons) for name in allowed))
    assert {name: len(client.tasks(name)) for name in allowed} == {
        k: v[0] for k, v in allowed.items()
    }
    assert not any(job.stopping for job in client.jobs())
    assert not client.machines()[0].reserved_for


def test_reclamation_runs_more_work_and_production_never_pays(cluster):
    if not cluster.has_cgroups:
        pytest.skip("needs cgroups")
    client, grow = (
        start(cluster, "--memory=600Mi", "--reclaim-after=1s"),
        cluster.directory / "grow",
    )
    hold = f"{{ head -c 48M /dev/zero; until [ -e {grow} ]; do sleep 0.1; done; %s; }} | tail -n 1"
    growing = hold % "head -c 92M /dev/zero; echo grown >&2; sleep 1000"
    size = {"resources": {"cpu": 0.25, "memory": "150Mi"}}
    client.submit({"name": "web", "kind": "service", "count": 4, "command": growing} | size)
    cluster.running("web", 4)
    until(lambda: (peak := client.status("web").peak) and peak.memory_bytes > 48 << 20)
    client.submit({"name": "work", "count": 9, "command": hold % "sleep 1000"} | size)
    until(lambda: client.status("work").tasks.running >= 3)
    assert client.status("web").peak.memory_bytes < 64 << 20
    assert "% of request" in cellsched("status", "web", env=cluster.env()).stdout

    grow.touch()
    until(lambda: len(list(client.logs("web"))) == 4)
    until(lambda: not client.status("work").tasks.running)
    assert [(each.attempt, each.state) for each in client.tasks("web")] == [(1, "running")] * 4
    assert {each.reason for each in client.tasks("work")} <= {"preempted", None}
