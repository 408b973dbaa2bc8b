"""Making room by eviction: of priorities as low as possible, and then of as few tasks."""

import heapq
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cellsched.cellstate.machines import Machines
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.records import Job
from cellsched.cellstate.shape import CPU, GPU, MEMORY
from cellsched.cellstate.snapshot import Snapshot
from cellsched.schedulers.context import Context


class _Tenant(NamedTuple):
    position: int
    job_id: int
    stops: int
    rank: tuple[float, ...]
    """Among equally useful victims the highest goes: the lowest priority, smallest, youngest."""
    holds: dict[str, int]


def preempt(job: Job, cell: Snapshot, context: Context, among: Machines | None = None) -> None:
    """Claim machines for the job's remaining tasks by evicting others, if its priority allows."""
    if not cell.unclaimed(job) or not (victims := cell.evictable(job)):
        return
    if job.gang and cell.total_room(job, cell.room_for(job, without=victims)) < job.count:
        return
    savepoint = cell.savepoint()

    def should_continue() -> bool:
        """The budget applies only after a first claim, since the policy may have spent it all."""
        is_exempt = job.gang or cell.savepoint() == savepoint
        return bool(cell.unclaimed(job)) and (is_exempt or context.seconds_left() > 0)

    machines = cell.machines if among is None else among
    for priority in np.unique(victims.priority):
        victims = cell.evictable(job)
        pool = victims[victims.priority <= priority]
        _evict_from(pool, job, machines, cell, context, should_continue)
        if not should_continue():
            return


def _evict_from(
    pool: Placements,
    job: Job,
    machines: Machines,
    cell: Snapshot,
    context: Context,
    should_continue: Callable[[], bool],
) -> None:
    """Machines wait in a heap under a lower bound of their cost, and only the best are examined."""
    machines = machines[cell.room_for(job, machines, without=pool) > 0]
    pool = pool[np.argsort(pool.machine_id, kind="stable")]
    starts, ends = (pool.machine_id.searchsorted(machines.id, side) for side in ("left", "right"))
    crowd = np.zeros(len(machines), np.int64)
    if spreads := job.kind != "batch" or bool(job.spread):
        crowd = np.bincount(cell.hosts(job).rows, minlength=len(cell.machines))[machines.rows]
    keys = _fewest_stops(pool, job, machines, cell), crowd, -machines.preference(job)
    ties = context.rng.permutation(len(machines)), np.arange(len(machines))
    heap = list(zip(*(column.tolist() for column in (*keys, *ties)), strict=True))
    heapq.heapify(heap)

    tenants_of: dict[int, list[_Tenant]] = {}
    broken_gangs: set[int] = set()
    while heap and should_continue():
        bound, own_tasks, *rest, at = heapq.heappop(heap)
        machine = machines[at]
        if at not in tenants_of:
            tenants_of[at] = _tenants(pool, int(starts[at]), int(ends[at]))
        tenants = [t._replace(stops=0) if t.job_id in broken_gangs else t for t in tenants_of[at]]
        choice = cell.within_max_per(job, machine, 1) and _choose(job, machine, tenants, cell)
        if not choice:
            continue
        chosen, devices = choice
        gangs = {each.job_id: each.stops for each in chosen if each.stops > 1}
        stops = sum(gangs.values()) + sum(each.stops == 1 for each in chosen)
        if stops <= bound:
            victims = pool[[each.position for each in chosen]] if chosen else None
            cell.claim(job, machine, gpus=[devices] if devices else None, victims=victims)
            tenants_of[at] = [each for each in tenants if each not in chosen]
            broken_gangs.update(gangs)
            stops, own_tasks = 0, own_tasks + spreads
        heapq.heappush(heap, (stops, own_tasks, *rest, at))


def _fewest_stops(pool: Placements, job: Job, machines: Machines, cell: Snapshot) -> np.ndarray:
    rows, size = cell.with_ids(pool.machine_id).rows, len(cell.machines)
    victims = (cell.room_for(job, machines) == 0).astype(np.int64)
    for name, amount in ((CPU, job.cpu_millis), (MEMORY, job.memory_bytes)):
        largest = np.ones(size, np.int64)
        np.maximum.at(largest, rows, pool.amount(name))
        victims = np.maximum(victims, -((machines.free[name] - amount) // largest[machines.rows]))
    cheapest = np.full(size, pool.stops.max(initial=0))
    np.minimum.at(cheapest, rows, pool.stops)
    cheapest = cheapest[machines.rows]
    return cheapest * np.where(cheapest > 1, victims > 0, victims)  # type: ignore[no-any-return]


def _tenants(pool: Placements, start: int, end: int) -> list[_Tenant]:
    here = pool[start:end]
    ranks = zip(
        *(c.tolist() for c in (-here.priority, -here.cpu_millis, here.placed_at)), strict=True
    )
    columns = range(start, end), here.job_id.tolist(), here.stops.tolist(), ranks, here.amounts()
    return list(map(_Tenant, *columns, strict=True))


def _choose(
    job: Job, machine: Machines, tenants: list[_Tenant], cell: Snapshot
) -> tuple[list[_Tenant], list[int]] | None:
    """The victims that make room for one task on one machine, and the GPUs that it would get."""
    shape, devices = job.shape, []
    available = cell.available(job, machine)
    if shape.gpu_millis:
        free = {device: available(f"{GPU}:{device}") for device in machine.table.devices}
        lacks = {device: shape.gpu_share - amount for device, amount in free.items()}
        devices = [
            device
            for device in sorted(lacks, key=lambda d: (lacks[d] > 0, abs(lacks[d])))
            if lacks[device] <= sum(each.holds.get(f"{GPU}:{device}", 0) for each in tenants)
        ][: shape.gpu_count]
        if len(devices) < shape.gpu_count:
            return None
    short = Counter({name: need - available(name) for name, need in shape.needs(devices).items()})

    def usefulness(tenant: _Tenant) -> tuple[float, tuple[float, ...]]:
        covered = sum(
            min(tenant.holds.get(name, 0) / amount, 1) for name, amount in lacking.items()
        )
        return covered / max(tenant.stops, 0.01), tenant.rank

    chosen, candidates = [], list(tenants)
    while lacking := +short:
        best = max(candidates, key=usefulness, default=None)
        if best is None or not usefulness(best)[0]:
            return None
        candidates.remove(best)
        chosen.append(best)
        short.subtract(best.holds)
    # A later victim may have made an earlier one needless.
    for tenant in sorted(chosen, key=lambda each: each.rank):
        if all(short[name] + amount <= 0 for name, amount in tenant.holds.items()):
            chosen.remove(tenant)
            short.update(tenant.holds)
    return chosen, devices
