"""Scheduler processes against a real cell."""

import json
import os
import random
import signal
from collections import Counter, defaultdict

from tests.cells import execute
from tests.clusters import kill
from tests.commands import ROOT
from tests.waiting import until

UNRULY = """
import time
from pathlib import Path
from cellsched.schedulers import Scheduler

class Unruly(Scheduler):
    def __init__(self, mark):
        self.mark = Path(mark)

    def place(self, job, cell, context):
        if job.name == "hangs":
            self.mark.touch()
            time.sleep(1000)
        cell.claim(job, cell.machines[[0] * len(job.tasks)])
"""


def simulated(name, **spec):
    return {"name": name, "simulate": "1h"} | spec


def test_a_policy_that_hangs_or_proposes_nonsense_harms_no_one(cluster):
    client, policy, mark = cluster.client, cluster.directory / "p.py", cluster.directory / "mark"
    policy.write_text(UNRULY)
    cluster.scheduler()
    unruly = cluster.scheduler(f"{policy}:Unruly", "--option", f"mark={mark}")
    cluster.fake_machines(2)
    cluster.server()

    until(lambda: len(client.machines()) == 2)
    client.submit(simulated("too-wide", scheduler="unruly", count=40))
    client.submit(simulated("behind", scheduler="unruly"))
    cluster.running("behind")
    until(lambda: 'Machine "fake-0000' in client.status("too-wide").waiting)
    assert next(each for each in client.schedulers() if each.name == "unruly").errors
    assert not any(each.conflicted for each in client.stats())

    client.submit(simulated("hangs", scheduler="unruly"))
    until(mark.exists)
    client.submit(simulated("unaffected"))
    cluster.running("unaffected")
    until(lambda: "taking long" in client.status("hangs").waiting)
    idle = (
        "SELECT pid FROM pg_stat_activity WHERE xact_start < now() - interval '1s' AND usename > ''"
    )
    assert not execute(cluster.database_url, idle), "no transaction is open while it thinks"

    kill(unruly)
    cluster.scheduler("batch", "--name", "unruly")
    assert cluster.running("hangs")
    assert cluster.running("too-wide", 40)


def test_a_policy_gets_its_options_and_outside_data(cluster):
    catalogue = cluster.directory / "datasets.json"
    catalogue.write_text(json.dumps({"genome": ["fake-00003"]}))
    policy = ROOT / "examples/team_policies/team_policies/locality.py:Locality"
    cluster.scheduler(policy, "--option", f"catalogue={catalogue}")
    cluster.fake_machines(5)
    cluster.server()
    until(lambda: len(cluster.client.machines()) == 5)
    cluster.client.submit(
        simulated("j", scheduler="locality", count=3, hints={"dataset": "genome"})
    )
    assert {each.machine for each in cluster.running("j", 3)} == {"fake-00003"}


def test_a_scheduler_catches_up_after_a_pause_a_lost_connection_and_a_new_machine(cluster):
    client, url, scheduler = cluster.client, cluster.database_url, cluster.scheduler()
    fakes = cluster.fake_machines(1)
    cluster.server()
    client.submit(simulated("fills", count=32))
    cluster.running("fills", 32)

    def pause_outside_any_transaction():
        os.kill(scheduler.pid, signal.SIGCONT)
        os.kill(scheduler.pid, signal.SIGSTOP)
        return not execute(
            url, "SELECT pid FROM pg_stat_activity WHERE state = 'idle in transaction'"
        )

    until(pause_outside_any_transaction)
    client.wait(client.stop("fills").name)
    until(lambda: execute(url, "SELECT prune_changes('0s')") and not execute(url, "TABLE change"))
    os.kill(scheduler.pid, signal.SIGCONT)
    client.submit(simulated("wide", count=40))
    cluster.running("wide", 32)

    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    execute(url, f"SELECT pg_terminate_backend(pid) FROM {others}")
    kill(fakes)
    cluster.fake_machines(2)
    until(lambda: execute(url, "SELECT running FROM job WHERE name = 'wide'") == [(40,)])
    assert scheduler.is_running()


def test_eight_schedulers_killed_at_random_lose_nothing_and_overcommit_nothing(cluster):
    rng, client = random.Random(1), cluster.client
    commands = [
        ("batch", "--name", "a"),
        ("batch", "--name", "a", "--conflicts", "version"),
        ("service", "--name", "a", "--commit", "atomic"),
        ("random-fit", "--name", "b"),
        ("batch", "--name", "b", "--conflicts", "version", "--commit", "atomic"),
        ("batch", "--name", "c"),
        ("service", "--name", "d"),
        (f"{ROOT}/examples/largest_first.py:LargestFirst", "--name", "e"),
    ]
    schedulers = [cluster.scheduler(*command) for command in commands]
    cluster.fake_machines(3)
    cluster.server()
    until(lambda: sum(each.replicas for each in client.schedulers()) == 8)

    jobs, rounds = [], 12
    for round in range(rounds):
        wave = [
            simulated(f"j{round}-{n}", simulate="20ms", count=rng.randint(1, 25), scheduler=name)
            | {"resources": {"cpu": rng.randint(1, 9), "memory": f"{rng.randint(1, 40)}Gi"}}
            for n, name in enumerate("abcde" * 3)
        ]
        jobs += wave
        client.submit_many(wave)
        until(lambda: client.status(rng.choice(wave)["name"]).tasks.succeeded)  # noqa: B023
        kill(schedulers[victim := rng.randrange(8)])
        schedulers[victim] = cluster.scheduler(*commands[victim])
        assert not [each for each in client.check() if each.violations]

    # Replay what users can see, without trusting the cell's own counters.
    load = defaultdict(list)
    for job in jobs:
        assert client.wait(job["name"], timeout=60).state == "succeeded"
        attempts = client.tasks(job["name"])
        assert [(each.index, each.attempt) for each in attempts] == [
            (n, 1) for n in range(job["count"])
        ]
        size = Counter(cpu=job["resources"]["cpu"], memory=int(job["resources"]["memory"][:-2]))
        for each in attempts:
            load[each.machine] += [(each.started_at, 1, size), (each.ended_at, -1, size)]
    for changes in load.values():
        used = Counter()
        for _, sign, size in sorted(changes, key=lambda change: change[:2]):
            used = used + size if sign > 0 else used - size
            assert used <= Counter(cpu=32, memory=128)
    stats = client.stats()
    assert sum(each.tasks_placed for each in stats) == sum(job["count"] for job in jobs)
    assert sum(each.conflicted for each in stats) > 0, "they did fight"
