"""Times large, crowded and idle cells. `python -m benchmarks.scale churn` takes half an hour."""

import sys
import time

import psycopg

from benchmarks.harness import (
    MACHINES,
    Cases,
    cell,
    cpu_seconds,
    memory_mebibytes,
    part,
    placement_rate,
    run_cases,
    settle,
    uniform,
    until,
)
from cellsched.client import Client
from cellsched.client.patience import patiently
from cellsched.local.control import Options

BRIEF = {"simulate": "0s"}


def on_machines(count: int, kind: str) -> float:
    with cell(Options(fake_machines=count, passive=True)) as (client, _):
        return placement_rate([client], uniform(200, 100, kind))


def finish(client: Client, jobs: int, name: str = "job") -> float:
    began = time.perf_counter()
    for job in client.submit_many(uniform(jobs, 1000, name=name, **BRIEF)):
        if client.wait(job.name).state != "succeeded":
            sys.exit(f"{job.name} did not succeed.")
    return 1000 * jobs / (time.perf_counter() - began)


def whole_lives() -> float:
    with cell(Options(fake_machines=1000)) as (client, _):
        return finish(client, 100)


def cpu_per_cent() -> float:
    before, began = cpu_seconds(), time.perf_counter()
    time.sleep(20)
    return 100 * (cpu_seconds() - before) / (time.perf_counter() - began)


def idle() -> float:
    with cell(Options()):
        time.sleep(15)  # past the first vacuum
        return cpu_per_cent()


def hopeless_queue() -> None:
    with cell(Options(fake_machines=MACHINES, passive=True)) as (client, _):
        jobs = uniform(100_000, 1, name="large")
        for number, job in enumerate(jobs):
            job["resources"] = {"cpu": 33, "memory": f"{1000 + number}Mi"}
        for start in range(0, len(jobs), 10_000):
            client.submit_many(jobs[start : start + 10_000])
        settle()
        time.sleep(30)  # past the first reservations, and a vacuum
        share, rate = cpu_per_cent(), placement_rate([client], uniform(200, 100))
        print(f"Behind 100,000 jobs that cannot fit: {rate:,.0f} tasks/s; idle at {share:.1f}%")


def large_cell(agents: int = 10_000, tasks: int = 1_000_000) -> None:
    def count(query: str) -> int:
        return int(next(database.execute(f"SELECT {query}"))[0] or 0)

    with (
        cell(Options(fake_machines=agents)) as (client, address),
        psycopg.connect(address.database_url, autocommit=True) as database,
    ):
        began = time.perf_counter()
        client.submit_many(uniform(tasks // 1000, 1000, resources={"cpu": 0.32}, simulate="1d"))
        until(lambda: count("sum(running) FROM cellsched.job") == tasks, 900, pause=1)
        print(f"{tasks:,} tasks run on {agents:,} agents after {time.perf_counter() - began:.0f} s")

        began, restart = time.perf_counter(), count("extract(epoch FROM now())") + 1
        part("server").kill()
        beats = f"host_usage IS NULL AND seen_at > to_timestamp({restart})"
        until(lambda: count(f"count(*) FROM cellsched.heartbeat WHERE {beats}") == agents, pause=1)
        seconds = time.perf_counter() - began
        time.sleep(60)  # two leases
        absent = sum(each.state != "ready" for each in patiently(client.machines))
        ended = count("count(*) FROM cellsched.history")
        print(f"Their server is killed: all are back in {seconds:.0f} s; then {absent} machines")
        print(f"are not ready, and {ended} tasks have been lost")


def churn(minutes: int = 30) -> None:
    hot = "ARRAY['placement', 'machine', 'task', 'change']"
    sizes = f"SELECT sum(pg_total_relation_size('cellsched.' || t)) FROM unnest({hot}) AS t"
    print("minute  tasks/s  our processes (MiB)  hot tables (MiB)")
    with (
        cell(Options(fake_machines=1000)) as (client, address),
        psycopg.connect(address.database_url, autocommit=True) as database,
    ):
        began = time.monotonic()
        for minute in range(5, minutes + 1, 5):
            rates = []
            while time.monotonic() < began + 60 * minute:
                rates.append(finish(client, 20))
            rate, size = len(rates) / sum(1 / each for each in rates), next(database.execute(sizes))
            memory = memory_mebibytes(without=("postgres", "fake"))
            print(f"{minute:6}{rate:9,.0f}{memory:21,.0f}{size[0] / 2**20:18,.0f}", flush=True)


CASES: Cases = {
    "batch jobs on 100,000 machines": ("tasks/s", lambda: on_machines(100_000, "batch")),
    "services on 100,000 machines": ("tasks/s", lambda: on_machines(100_000, "service")),
    "whole lives, on 1,000 fake agents": ("tasks/s", whole_lives),
    "an idle cell": ("% of core", idle),
}
SINGLE_RUNS = {"hopeless": hopeless_queue, "large": large_cell}

if __name__ == "__main__":
    if single := (SINGLE_RUNS | {"churn": churn}).get(" ".join(sys.argv[1:])):
        sys.exit(single())
    run_cases(CASES)
    for single in () if sys.argv[1:] else SINGLE_RUNS.values():
        single()
