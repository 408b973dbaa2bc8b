"""`scheduler test`: what any policy should do, tried on random cells."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Any, NamedTuple

from cellsched.cellstate.records import Job
from cellsched.schedulers import testing
from cellsched.schedulers.loader import describe
from cellsched.schedulers.policy import Scheduler
from cellsched.schedulers.time_limit import TimeLimitExceeded, time_limit

CASES = 200
_RULES: list[dict[str, Any]] = [
    {"gang": True},
    {"gpu": 0.5},
    {"gpu": 2},
    {"max_per": {"machine": 1}},
    {"max_per": {"zone": 2}},
    {"prefer": {"zone": "a"}},
    {"spread": "zone"},
    {"counters": {"disk": 2}},
]
_SMALL_CELL_SECONDS = 10.0
_BUDGET_SECONDS, _BUDGET_LIMIT_SECONDS = 0.2, 3.0

Build = Callable[[], Scheduler]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    property: str
    failure: str | None = None
    cell: str | None = None
    """The smallest cell found on which it fails, as code for `schedulers.testing`."""


class _Case(NamedTuple):
    machines: list[Arguments]
    jobs: list[Arguments]
    running: list[Arguments]
    """One for each running task: the arguments of its job, and its "machine"."""

    def parts(self) -> tuple[list[testing.Host], list[Job]]:
        hosts = [
            testing.machine(**m, running=[testing.job(**j) for j in self._list_running_jobs(m)])
            for m in self.machines
        ]
        return hosts, [testing.job(**j) for j in self.jobs]

    def _list_running_jobs(self, machine: Arguments) -> list[Arguments]:
        return [
            {key: value for key, value in task.items() if key != "machine"}
            for task in self.running
            if task.get("machine") == machine["name"]
        ]

    def is_within_capacity(self) -> bool:
        cell = testing.cell(*self.parts())
        free, placements = cell.machines.free, cell.placements
        has_resources = (
            cell.jobs[job_id].shape.gpu_count
            == sum(name.startswith("gpu:") for name in counters or ())
            for job_id, counters in zip(placements.job_id, placements.holds, strict=True)
        )
        amounts = free.cpu_millis, free.memory_bytes, free["disk"]
        return all((each >= 0).all() for each in amounts) and all(has_resources)

    def run(self, build: Build) -> testing.Decision:
        with time_limit(_SMALL_CELL_SECONDS):
            return testing.decide(build(), *self.parts())

    def simpler(self) -> Iterator[_Case]:
        """Each way of dropping an item, dropping an argument, or lowering a number."""
        for side, items in self._asdict().items():
            for at, item in enumerate(items):
                variants: list[list[Arguments]] = [[]]
                for key, value in list(item.items())[1:]:
                    variants.append([{k: v for k, v in item.items() if k != key}])
                    variants += (
                        [[item | {key: value - 1}]] if type(value) is int and value > 1 else []
                    )
                for variant in variants:
                    case = self._replace(**{side: [*items[:at], *variant, *items[at + 1 :]]})
                    if case.is_within_capacity():
                        yield case

    def as_code(self) -> str:
        def format_call(function: str, arguments: Arguments, *extra: str) -> str:
            keywords = ", ".join([*(f"{k}={v!r}" for k, v in arguments.items()), *extra])
            return f"{function}({keywords.removeprefix('name=')})"

        def format_jobs(jobs: list[Arguments]) -> str:
            return f"[{', '.join(format_call('job', each) for each in jobs)}]"

        machines = (
            format_call("machine", each, *([f"running={format_jobs(jobs)}"] if jobs else []))
            for each in self.machines
            for jobs in [self._list_running_jobs(each)]
        )
        return f"run(policy, [{', '.join(machines)}], {format_jobs(self.jobs)})"


def _random_case(rng: random.Random) -> _Case:
    def sometimes(**arguments: Any) -> Arguments:
        return arguments if rng.random() < 0.4 else {}

    def generate_job(name: str, task_count: int) -> Arguments:
        return (
            {"name": name, "count": task_count, "cpu": rng.randint(1, 6)}
            | sometimes(memory=f"{rng.randint(1, 12)}Gi")
            | sometimes(priority=rng.choice([0, 150]))
            | sometimes(timeout_seconds=rng.choice([60.0, 3600.0]))
            | sometimes(kind="service", priority=200)
            | sometimes(team="other")
        )

    machines = [
        {"name": f"m{n}", "cpu": (cpu := rng.randint(1, 16)), "memory": f"{rng.randint(1, 32)}Gi"}
        | sometimes(used_cpu=rng.randint(0, cpu))
        | sometimes(labels={"zone": rng.choice("ab")})
        | sometimes(gpus=rng.randint(1, 4))
        | sometimes(counters={"disk": rng.randint(1, 8)})
        for n in range(rng.randint(0, 8))
    ]
    jobs = [
        generate_job(f"j{n}", rng.randint(1, 12))
        | sometimes(constraints={"zone": rng.choice("ab")})
        | sometimes(**rng.choice(_RULES))
        for n in range(rng.randint(1, 5))
    ]
    case = _Case(machines, jobs, [])
    for n in range(rng.randint(0, 8) if machines else 0):
        job = generate_job(f"r{n}", 1) | sometimes(gpu=0.5) | sometimes(gang=True, count=2)
        task_count, waiting_job = job["count"], rng.choice(jobs)
        if rng.random() < 0.3 and not waiting_job.keys() & {"gang", "max_per", "constraints"}:
            job, task_count = waiting_job, 1
        tasks = [job | {"machine": rng.choice(machines)["name"]} for _ in range(task_count)]
        if (larger := case._replace(running=case.running + tasks)).is_within_capacity():
            case = larger
    return case


def _fits(build: Build, case: _Case) -> str | None:
    try:
        case.run(build)
    except Exception as error:
        return describe(error)
    return None


def _repeats(build: Build, case: _Case) -> str | None:
    first, second = case.run(build), case.run(build)
    return None if first == second else f"One seed gave {first} and then {second}. Use context.rng."


def _progresses(build: Build, case: _Case) -> str | None:
    cell = testing.cell(*case.parts())
    if not any(cell.feasible(job) for job in cell.jobs.values() if job.tasks):
        return None
    # A reservation is progress: a backfilling policy may hold every other job behind it.
    decision = case.run(build)
    if any(decision.placed.values()) or decision.reserved:
        return None
    return "It placed nothing, though a task fits."


def _search(
    name: str, check: Callable[[Build, _Case], str | None], build: Build, cases: Iterable[_Case]
) -> Finding:
    for case in cases:
        try:
            if failure := check(build, case):
                while smaller := next(
                    ((c, f) for c in case.simpler() if (f := check(build, c))), None
                ):
                    case, failure = smaller
                return Finding(name, failure, case.as_code())
        except TimeLimitExceeded:  # too slow to shrink
            return Finding(name, f"No answer in {_SMALL_CELL_SECONDS:g} s.", case.as_code())
        except Exception as error:
            return Finding(name, describe(error), case.as_code())
    return Finding(name)


def _keeps_budget(build: Build) -> Finding:
    name, policy = "respects its budget", build()
    machines = [testing.machine(f"m{n}", 64, "256Gi") for n in range(10_000)]
    jobs = [testing.job(f"j{n}", count=100) for n in range(5000)]
    cell = f"{len(machines):,} empty machines and {len(jobs):,} jobs of 100 tasks"
    try:
        with time_limit(_BUDGET_LIMIT_SECONDS):
            testing.run(policy, machines, jobs, budget_seconds=_BUDGET_SECONDS)
    except TimeLimitExceeded:
        failure = (
            f"Given {_BUDGET_SECONDS} s, it was still going after {_BUDGET_LIMIT_SECONDS:g} s. "
            "Return once context.seconds_left() <= 0."
        )
        return Finding(name, failure, cell)
    except Exception as error:
        return Finding(name, describe(error), cell)
    return Finding(name)


def check_policy(build: Build, seed: int = 0) -> list[Finding]:
    """If the first property fails, the others would only fail the same way, and are left out."""
    rng = random.Random(seed)
    cases = tee((_random_case(rng) for _ in range(CASES)), 3)
    sound = _search("raises nothing, and proposes only what fits", _fits, build, cases[0])
    if sound.failure:
        return [sound]
    return [
        sound,
        _search("is repeatable", _repeats, build, cases[1]),
        _search("makes progress", _progresses, build, cases[2]),
        _keeps_budget(build),
    ]
