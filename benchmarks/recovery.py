"""How soon placement resumes after a part dies. `python -m benchmarks.recovery outage` also sits
through ten minutes without a database.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.harness import Cases, run_cases, uniform, until
from cellsched.client import Client
from cellsched.client.patience import patiently

# The tests' own cell of separate processes, which has no types.
clusters: Any = import_module("tests.clusters")
replicas: Any = import_module("tests.replicas")


@contextmanager
def redundant_cell() -> Iterator[tuple[Any, Any, list[Any]]]:
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        Path(directory).chmod(0o755)
        databases = replicas.Pair(stack, Path(directory))
        cluster = stack.enter_context(clusters.Cluster(databases.url))
        parts = [*cluster.servers(2), cluster.scheduler(), cluster.scheduler()]
        cluster.fake_machines(20)
        until(lambda: len(patiently(cluster.client.machines)) == 20)
        until(lambda: [each.replicas for each in cluster.client.schedulers()] == [2])
        time.sleep(1)
        yield cluster, databases, parts


def seconds_until_running(client: Client) -> float:
    """For ten new jobs, so that some are each replica's."""
    began, jobs = time.perf_counter(), uniform(10, 1)
    patiently(partial(client.submit_many, jobs))
    until(lambda: sum(job.tasks.running for job in patiently(client.jobs)) == len(jobs))
    return time.perf_counter() - began


def after(harm: Callable[[Any, list[Any]], None]) -> float:
    with redundant_cell() as (cluster, databases, parts):
        harm(databases, parts)
        return seconds_until_running(cluster.client)


def outage(seconds: float) -> None:
    with redundant_cell() as (cluster, databases, _):
        client = cluster.client
        for name in "abc":
            cluster.agent(name)
        client.submit({"name": "sleep", "command": "sleep 1d", "count": 12})
        before = cluster.running("sleep", 12)
        databases.primary.process.stop()
        time.sleep(seconds)
        databases.primary.start()
        time.sleep(75)  # over two leases
        attempts = [(each.started_at, each.state) for each in client.tasks("sleep")]
        is_same = attempts == [(each.started_at, "running") for each in before]
        print(f"After {seconds} s: {len(attempts)} attempts of 12 tasks. Undisturbed: {is_same}.")


CASES: Cases = {
    "a server is killed": ("s", partial(after, lambda _, parts: clusters.kill(parts[0]))),
    "a scheduler replica is killed": (
        "s",
        partial(after, lambda _, parts: clusters.kill(parts[2])),
    ),
    "a standby has been promoted": ("s", partial(after, lambda pair, _: pair.fail_over())),
}

if __name__ == "__main__":
    outage(600) if sys.argv[1:] == ["outage"] else run_cases(CASES)
