"""What the timed cases share: a fresh cell, the clock, and the printing."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from cellsched.cellstate.settings import LocalAddress
from cellsched.client import Client
from cellsched.local.control import Options, throwaway_cell

MACHINES = 5000
CLIENTS = 16
RUNS = 3

Job = dict[str, Any]
Cases = dict[str, tuple[str, Callable[[], float]]]


@contextmanager
def cell(options: Options) -> Iterator[tuple[Client, LocalAddress]]:
    with throwaway_cell(options) as (_, address), Client(address.url, address.token) as client:
        settle()
        yield client, address
        if broken := [each for each in client.check() if each.violations]:
            sys.exit(f"The run broke the cell: {broken}")


def uniform(
    jobs: int, tasks: int, kind: str = "batch", name: str = "job", **more: Any
) -> list[Job]:
    job = {"kind": kind, "count": tasks, "simulate": "1h", "resources": {"cpu": 0.5}} | more
    return [job | {"name": f"{name}-{number}"} for number in range(jobs)]


def until(condition: Callable[[], object], seconds: float = 300, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"The case was not done after {seconds} s.")
        time.sleep(pause)


def part(word: str) -> psutil.Process:
    """Of the cell that this process has started."""
    return next(each for each in _parts() if word in each.cmdline())


def _parts() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def cpu_seconds() -> float:
    """Of all the cell's processes, with those that have ended."""
    total = 0.0
    for each in _parts():
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def settle() -> None:
    """Until the cell's processes have loaded what there is, and are mostly idle."""

    def is_quiet() -> bool:
        before = cpu_seconds()
        time.sleep(0.5)
        return cpu_seconds() - before < 0.25

    until(is_quiet)


def memory_mebibytes(without: Sequence[str]) -> float:
    """Proportional set sizes, so that shared pages count once."""
    total = 0
    for each in _parts():
        with suppress(psutil.NoSuchProcess):
            if not any(word in " ".join(each.cmdline()[:5]) for word in without):
                total += each.memory_full_info().pss
    return total / 2**20


def placement_rate(clients: Sequence[Client], jobs: Sequence[Job], per_request: int = 1) -> float:
    """Tasks a second, from the first submission until the last placement is committed."""
    requests = [jobs[at : at + per_request] for at in range(0, len(jobs), per_request)]
    client, tasks = clients[0], sum(job["count"] for job in jobs)

    def send(share: int) -> None:
        for request in requests[share::CLIENTS]:
            clients[share % len(clients)].submit_many(request)

    def placed() -> int:
        return sum(each.tasks_placed for each in client.stats())

    def waiting() -> int:
        return sum(each.waiting_jobs for each in client.schedulers() if each.name in schedulers)

    schedulers = {job.get("scheduler", job["kind"]) for job in jobs}
    placed_before, waiting_before, began = placed(), waiting(), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(send, range(CLIENTS)))
    owner = clients[(len(requests) - 1) % CLIENTS % len(clients)]
    until(lambda: owner.tasks(jobs[-1]["name"]), pause=0.01)  # cheaper to ask than the next
    until(lambda: waiting() <= waiting_before)
    seconds = time.perf_counter() - began
    if (count := placed() - placed_before) != tasks:
        sys.exit(f"{count} tasks of {tasks} were placed.")
    return float(tasks / seconds)


def run_cases(cases: Cases) -> None:
    print(f"Median (range) of {RUNS} runs. Words given as arguments select cases.")
    for name, (unit, measure) in cases.items():
        if all(word in name for word in sys.argv[1:]):
            low, *_, high = results = sorted(measure() for _ in range(RUNS))
            median, form = statistics.median(results), ",.2f" if high < 10 else ",.0f"
            figures = f"{median:9{form}} {unit:9} ({low:{form}} to {high:{form}})"
            print(f"{name:36}{figures}", flush=True)
