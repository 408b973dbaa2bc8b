"""Try a policy on a small cell, with no database.

placed = run(Emptiest(), [machine("a", cpu=4), machine("b", cpu=8)], [job("web", count=2)])
assert placed == {"web": ["b", "b"]}
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.records import Job, Machine
from cellsched.cellstate.shape import GPU, Shape, as_constraints, gpu_counters
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.units import parse_bytes, parse_cpu_millis, parse_gpu_millis
from cellsched.schedulers.context import Context
from cellsched.schedulers.policy import Scheduler, ask

Wishes = Mapping[str, str | Sequence[str]] | None


class Host(NamedTuple):
    machine: Machine
    used: tuple[int, int]
    running: Sequence[Job]


class Decision(NamedTuple):
    placed: dict[str, list[str]]
    """For each job, the machines of its placed tasks, in task order."""
    evicted: list[str]
    """The job of each victim."""
    reserved: dict[str, tuple[list[str], float | None]]
    """By job: the machines, and the expected start."""


def machine(
    name: str,
    cpu: float | str = 4,
    memory: str = "16Gi",
    used_cpu: float | str = 0,
    used_memory: str = "0B",
    labels: Mapping[str, str] | None = None,
    gpus: int = 0,
    counters: Mapping[str, int] | None = None,
    running: Sequence[Job] = (),
) -> Host:
    """It runs one task of each job in `running`, since time 0. What is `used` cannot be evicted."""
    size, has = (parse_cpu_millis(cpu), parse_bytes(memory)), gpu_counters(range(gpus))
    described = Machine(0, name, *size, labels or {}, counters={**has, **(counters or {})})
    return Host(described, (parse_cpu_millis(used_cpu), parse_bytes(used_memory)), running)


def job(
    name: str,
    count: int = 1,
    cpu: float | str = 1,
    memory: str = "1Gi",
    constraints: Wishes = None,
    gpu: float = 0,
    counters: Mapping[str, int] | None = None,
    priority: int = 100,
    prefer: Wishes = None,
    max_per: Mapping[str, int] | None = None,
    **fields: Any,
) -> Job:
    """`fields` are those of `Job`, such as `gang`, `timeout_seconds` and `hints`."""
    hard, soft = (
        {k: [v] if isinstance(v, str) else v for k, v in (wishes or {}).items()}
        for wishes in (constraints, prefer)
    )
    asks = {GPU: parse_gpu_millis(gpu), **(counters or {})}
    shape = Shape.of(parse_cpu_millis(cpu), parse_bytes(memory), hard, False, priority, asks)
    fields |= {"prefer": as_constraints(soft), "max_per": tuple((max_per or {}).items())}
    return Job(0, name, shape, range(count), count, count, priority=priority, **fields)


def cell(machines: Sequence[Host], jobs: Sequence[Job]) -> Snapshot:
    """Machines and jobs get their positions as ids. Running jobs follow the waiting ones.

    A waiting job that is also named in a machine's `running` has that task in addition.
    """
    snapshot, jobs_by_name = Snapshot(), {t.name: t for host in machines for t in host.running}
    machine_ids = defaultdict(list)
    for id, host in enumerate(machines):
        for each in host.running:
            machine_ids[each.name].append(id)
    numbered = [replace(each, id=id) for id, each in enumerate(jobs)]
    waiting_ids = {each.name: each.id for each in numbered}
    for name, ids in machine_ids.items():
        if name in waiting_ids:
            each = numbered[waiting_ids[name]]
            numbered[each.id] = each = replace(each, count=each.count + len(ids), machine_ids=ids)
        else:
            each = replace(jobs_by_name[name], id=len(numbered), tasks=(), machine_ids=ids)
            numbered.append(each)
        jobs_by_name[name] = each
    described = [host.machine._replace(id=id) for id, host in enumerate(machines)]
    snapshot.apply(Delta.of(described, numbered, dict(enumerate(host.used for host in machines))))

    table, rows, task_counts = snapshot.machines.table, list[Any](), Counter[int]()
    for id, host in enumerate(machines):
        for tenant in (jobs_by_name[each.name] for each in host.running):
            needs = tenant.shape.needs(table.tightest_devices(id, tenant.shape))
            table.adjust([id], needs, -1)
            index = len(tenant.tasks) + task_counts[tenant.id]
            task_counts[tenant.id] += 1
            rows.append(Placements.row(tenant, index, id, 0.0, needs))
    snapshot.apply(Delta(placements=Placements.from_rows(rows)))
    return snapshot


def decide(
    policy: Scheduler,
    machines: Sequence[Host],
    jobs: Sequence[Job],
    seed: int = 0,
    budget_seconds: float = float("inf"),
) -> Decision:
    """All that the policy would do at time 0."""
    snapshot = cell(machines, jobs)
    policy.refresh()
    queue = sorted((snapshot.jobs[id] for id in range(len(jobs))), key=lambda each: -each.priority)
    context = replace(Context.live(np.random.default_rng(seed), budget_seconds), now=0.0)
    ask(policy, queue, snapshot, context)
    names, decision = [host.machine.name for host in machines], Decision({}, [], {})
    decision.placed.update({each.name: [] for each in jobs})
    for each in snapshot.take_plan():
        claims = sorted(zip(each.tasks, each.machine_ids, strict=True))
        decision.placed[snapshot.jobs[each.job_id].name] += [names[id] for _, id in claims]
        decision.evicted.extend(snapshot.jobs[id].name for id, _ in each.victims)
    for id, kept in snapshot.reservations.items():
        decision.reserved[jobs[id].name] = [names[id] for id in kept.machine_ids], kept.start
    return decision


def run(
    policy: Scheduler,
    machines: Sequence[Host],
    jobs: Sequence[Job],
    seed: int = 0,
    budget_seconds: float = float("inf"),
) -> dict[str, list[str]]:
    """For each job, the machines of its placed tasks, in task order."""
    return decide(policy, machines, jobs, seed, budget_seconds).placed
