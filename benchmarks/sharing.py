"""Times each rule of sharing a cell, through the API. See docs/performance.md."""

import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    MACHINES,
    Cases,
    Job,
    cell,
    placement_rate,
    run_cases,
    uniform,
    until,
)
from cellsched.cellstate.access import Identity
from cellsched.cellstate.shape import gpu_counters
from cellsched.cellstate.store.admin import admin_transaction
from cellsched.cellstate.store.database import connect
from cellsched.client import Client
from cellsched.local.control import Options
from cellsched.local.fake import fake_machines
from cellsched.transactions import machines, quotas, tokens

FLEET = Options(fake_machines=MACHINES, passive=True)


def with_counters(jobs: Sequence[Job], counters: dict[str, int] | None = None) -> float:
    async def declare(url: str) -> None:
        connection = await connect(url)
        fleet = [replace(each, counters=counters or {}) for each in fake_machines(MACHINES)]
        await machines.register(connection, fleet, passive=True)
        await connection.close()

    with cell(FLEET) as (client, address):
        asyncio.run(declare(address.database_url))
        return placement_rate([client], jobs)


def teams_with_quota() -> float:
    with cell(FLEET) as (_, address):
        with admin_transaction(address.database_url) as connection:
            secrets = [tokens.create(connection, Identity(team, team=team)) for team in "abcd"]
            for team in "abcd":
                quotas.grant(connection, team, "batch", {"cpu": 10**7, "memory": 1 << 50})
        return placement_rate([Client(address.url, each) for each in secrets], uniform(200, 100))


@contextmanager
def filled(cpu: int) -> Iterator[Client]:
    """Every machine runs four tasks of this size, for an hour at most."""
    with cell(FLEET) as (client, _):
        fill: Job = {"resources": {"cpu": cpu}, "max_per": {"machine": 4}, "timeout": "1h"}
        placement_rate([client], uniform(1, 4 * MACHINES, name="fill", **fill))
        yield client


def preempting() -> float:
    with filled(cpu=8) as client:
        return placement_rate([client], uniform(50, 100, "service", resources={"cpu": 8}))


def backfilling() -> float:
    with filled(cpu=7) as client:
        client.submit(uniform(1, 1000, name="wide", gang=True, resources={"cpu": 32})[0])
        until(lambda: "reserved for it" in (client.status("wide-0").waiting or ""))
        return placement_rate([client], uniform(200, 100, timeout="10m"))


def guests() -> float:
    with cell(FLEET) as (client, _):
        client.submit(uniform(1, 1000, "alloc", "pod", resources={"cpu": 10, "memory": "20Gi"})[0])
        until(lambda: not client.status("pod-0").tasks.pending)
        began = time.perf_counter()
        client.submit_many(uniform(20, 1000, within="pod-0"))
        until(lambda: not any(job.tasks.pending for job in client.jobs()))
        return 20_000 / (time.perf_counter() - began)


def question_milliseconds(ask: Callable[[Client], object]) -> float:
    with filled(cpu=8) as client:
        client.submit(uniform(1, 100, name="waits")[0])
        times = []
        for _ in range(9):
            began = time.perf_counter()
            ask(client)
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def milliseconds_past_grace() -> float:
    """From submitting a service to a full host until it runs, less the grace of 1 s."""
    with cell(Options(cpu_millis=4000)) as (client, _), tempfile.TemporaryDirectory() as directory:
        stamp, small = Path(directory, "stamp"), {"resources": {"memory": "32Mi"}}
        stubborn = 'trap "" TERM; echo up; sleep 1000'
        client.submit({"name": "work", "count": 4, "command": stubborn, "grace": "1s"} | small)
        until(lambda: len(list(client.logs("work"))) == 4)
        began, command = time.time(), f"date +%s.%N > {stamp}; sleep 1000"
        client.submit({"name": "web", "kind": "service", "command": command} | small)
        until(lambda: stamp.exists() and stamp.read_text())
        return (float(stamp.read_text()) - began - 1) * 1000


def reclamation_gain() -> float:
    """Tasks at once with reclamation over tasks without, each using a third of its memory."""

    def tasks_at_once(reclaim_after: str) -> int:
        options = Options(6000, 900 << 20, agent_arguments=[f"--reclaim-after={reclaim_after}"])
        job = {
            "command": "{ head -c 49M /dev/zero; sleep 1000; } | tail -n 1",
            "resources": {"cpu": 0.1, "memory": "150Mi"},
        }
        with cell(options) as (client, _):
            client.submit(job | {"name": "web", "kind": "service", "count": 3})
            until(lambda: client.status("web").tasks.running == 3)  # or it would have to evict
            client.submit(job | {"name": "work", "count": 100})
            time.sleep(15)
            if any(each.ended_at for name in ("web", "work") for each in client.tasks(name)):
                sys.exit("A task was killed.")
            return sum(job.tasks.running for job in client.jobs())

    return tasks_at_once("1s") / tasks_at_once("never")


def rate(jobs: Sequence[Job], counters: dict[str, int] | None = None) -> Callable[[], float]:
    return partial(with_counters, jobs, counters)


SHARES = [
    job | {"resources": {"cpu": 2, "gpu": (0.25, 0.3, 0.5, 0.7, 1, 2)[n % 6]}}
    for n, job in enumerate(uniform(200, 25))
]
CASES: Cases = {
    "4 teams with quota": ("tasks/s", teams_with_quota),
    "gangs of 100": ("tasks/s", rate(uniform(200, 100, gang=True))),
    "prefer and max_per": (
        "tasks/s",
        rate(uniform(200, 100, prefer={"zone": "a"}, max_per={"rack": 2})),
    ),
    "disk and a counter": (
        "tasks/s",
        rate(
            uniform(200, 100, resources={"cpu": 0.5, "disk": "1Gi", "fpga": 1}),
            {"disk": 1 << 40, "fpga": 64},
        ),
    ),
    "dynamic ports": ("tasks/s", rate(uniform(100, 100, "service", ports=["http"]))),
    "GPUs, shared and whole": ("tasks/s", rate(SHARES, gpu_counters(range(8)))),
    "each evicting a task": ("tasks/s", preempting),
    "backfilling a reservation": ("tasks/s", backfilling),
    "within an alloc": ("tasks/s", guests),
    "why": ("ms", partial(question_milliseconds, lambda client: client.why("waits-0"))),
    "a dry run that evicts 100": (
        "ms",
        partial(
            question_milliseconds,
            lambda client: client.dry_run(uniform(1, 100, "service", resources={"cpu": 8})),
        ),
    ),
    "a real preemption, past the grace": ("ms", milliseconds_past_grace),
    "real tasks at once, reclaiming": ("times", reclamation_gain),
}

if __name__ == "__main__":
    run_cases(CASES)
