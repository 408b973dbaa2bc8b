"""Times the product as shipped, through its API. `make bench` runs this; see docs/performance.md.

Every run gets a fresh local cell under TMPDIR, which must be on a real disk for fsync to count.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    MACHINES,
    Cases,
    Job,
    cell,
    memory_mebibytes,
    placement_rate,
    run_cases,
    uniform,
)
from cellsched.local.control import Options


def mixed(jobs: int) -> list[Job]:
    return [
        job
        | {"resources": {"cpu": f"{100 + n * 37 % 3900}m", "memory": f"{256 + n * 101 % 8000}Mi"}}
        | ({"constraints": {"zone": "abc"[n % 3]}} if n % 2 else {})
        for n, job in enumerate(uniform(jobs, 1))
    ]


def placements_per_second(jobs: Sequence[Job], per_request: int = 1) -> float:
    with cell(Options(fake_machines=MACHINES, passive=True)) as (client, _):
        return placement_rate([client], jobs, per_request)


def peak_memory() -> float:
    """Of the server, both schedulers and PostgreSQL."""
    samples: list[float] = []
    with cell(Options(fake_machines=MACHINES, passive=True)) as (client, _):
        work = ThreadPoolExecutor().submit(placement_rate, [client], uniform(200, 100))
        for _ in iter(work.done, True):
            samples.append(memory_mebibytes(without=("agent", "keeper")))
        return max(*samples, memory_mebibytes(without=("agent", "keeper")))


def status_milliseconds() -> float:
    with cell(Options()) as (client, address):
        client.wait(client.submit({"name": "job", "command": "true"}).name)
        argv = Path(sys.executable).with_name("cellsched"), "status", "job"
        env = {"CELLSCHED_URL": address.url, "CELLSCHED_TOKEN": address.token}
        call = partial(subprocess.run, argv, env=env, check=True, capture_output=True)
        return 1000 * statistics.median(timeit.repeat(call, repeat=11, number=1))


def start_milliseconds(percentile: int, samples: int = 100) -> float:
    """The time from submission to a clock reading taken by the task, on an idle cell."""
    delays = []
    with cell(Options()) as (client, _), tempfile.TemporaryDirectory() as directory:
        stamp = Path(directory, "stamp")
        for sample in range(samples):
            began = time.time()
            client.submit({"name": "stamp", "command": f"date +%s.%N > {stamp}"})
            time.sleep(0.1 + sample * 0.618 % 0.1)  # uneven, so as not to lock on to a timer
            client.wait("stamp")
            delays.append(float(stamp.read_text()) - began)
    return sorted(delays)[samples * percentile // 100 - 1] * 1000


def real_tasks_per_second(tasks: int = 2000, slots: int = 64) -> float:
    with cell(Options(cpu_millis=slots * 1000)) as (client, _):
        began = time.perf_counter()
        resources = {"memory": "32Mi"}
        client.submit({"name": "true", "count": tasks, "command": ["true"], "resources": resources})
        if (job := client.wait("true")).tasks.succeeded != tasks:
            sys.exit(f"Not every task succeeded: {job}")
        return tasks / (time.perf_counter() - began)


CASES: Cases = {
    "200 batch jobs of 100": ("tasks/s", partial(placements_per_second, uniform(200, 100))),
    "2,000 batch jobs of 100": ("tasks/s", partial(placements_per_second, uniform(2000, 100))),
    "200 services of 100": (
        "tasks/s",
        partial(placements_per_second, uniform(200, 100, "service")),
    ),
    "3,000 single-task jobs": ("tasks/s", partial(placements_per_second, uniform(3000, 1))),
    "20,000 mixed jobs in bulk": ("tasks/s", partial(placements_per_second, mixed(20_000), 1000)),
    "submission to running, median": ("ms", partial(start_milliseconds, 50)),
    "submission to running, p99": ("ms", partial(start_milliseconds, 99)),
    "2,000 real tasks": ("tasks/s", real_tasks_per_second),
    "control plane's peak memory": ("MiB", peak_memory),
    "cellsched status": ("ms", status_milliseconds),
}

if __name__ == "__main__":
    run_cases(CASES)
