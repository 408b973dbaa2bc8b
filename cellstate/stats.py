"""From a ledger to statistics. The formulas stand here once, wherever the ledger came from."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cellsched.cellstate.views import SchedulerStats


class LedgerEntry(NamedTuple):
    """A scheduler's attempt at a job, or `repeats` attempts with the same outcome."""

    claims: int
    placed: int
    conflicts: int
    decide_seconds: float
    wait_seconds: float | None
    """Only on a job's first attempt."""
    placed_seconds: float | None
    """Only on the attempt that placed a job's last task."""
    evicted: int = 0
    repaired: int = 0
    repair_seconds: float = 0.0
    repeats: int = 1
    """The times above, `evicted` and `repaired` are sums over all the repeats."""


class Room(NamedTuple):
    """`machines` machines with the same capacity and free room; or columns of such."""

    cpu_millis: Any
    memory_bytes: Any
    free_cpu_millis: Any
    free_memory_bytes: Any
    machines: Any = 1


def summarize(
    scheduler: str,
    ledger: Sequence[LedgerEntry],
    *,
    replica_seconds: float,
    unplaced: int,
    utilization: float | None,
    packing: float | None,
) -> SchedulerStats:
    """`replica_seconds` is the time that the ledger covers, times the number of replicas."""
    # An attempt that found no room sent no transaction, but it did take time.
    transactions = sum(entry.repeats for entry in ledger if entry.claims)
    conflicted = sum(entry.repeats for entry in ledger if entry.conflicts)
    claims = sum(entry.claims * entry.repeats for entry in ledger)
    placed = sum(entry.placed * entry.repeats for entry in ledger)
    deciding = sum(entry.decide_seconds for entry in ledger)
    repairing = sum(entry.repair_seconds for entry in ledger)
    return SchedulerStats(
        scheduler=scheduler,
        tasks_placed=placed,
        tasks_evicted=sum(entry.evicted for entry in ledger),
        transactions=transactions,
        conflicted=conflicted,
        conflict_fraction=_ratio(conflicted, transactions - conflicted),
        conflict_rate=_ratio(conflicted, transactions),
        claims_rejected=_ratio(claims - placed, claims),
        claims_repaired=_ratio(sum(entry.repaired for entry in ledger), claims),
        repair_seconds=_ratio(repairing, transactions),
        busyness=_ratio(deciding + repairing, replica_seconds),
        wait_seconds=_mean((entry.wait_seconds, entry.repeats) for entry in ledger),
        placed_seconds=_mean((entry.placed_seconds, entry.repeats) for entry in ledger),
        decide_seconds=_mean((entry.decide_seconds, entry.repeats) for entry in ledger),
        unplaced=unplaced,
        utilization=utilization,
        packing=packing,
    )


def bounded_slowdown(elapsed_seconds: float, run_seconds: float) -> float:
    """A job's time in the cell over its run time, which counts as at least 10 s."""
    return max(elapsed_seconds / max(run_seconds, 10.0), 1.0)


def utilization(cell: Room) -> float | None:
    """The share of the cell's CPU that tasks have reserved."""
    capacity = float(np.sum(cell.cpu_millis * cell.machines))
    return _ratio(capacity - float(np.sum(cell.free_cpu_millis * cell.machines)), capacity)


def packing(cell: Room) -> float | None:
    """The share of free CPU that could go to tasks half the size of their machine."""
    cpu, memory, free_cpu, free_memory, machines = cell
    one_fits = (2 * free_cpu >= cpu) & (2 * free_memory >= memory)
    two_fit = (free_cpu >= cpu) & (free_memory >= memory)
    usable = float(np.sum(cpu * machines * one_fits) + np.sum(cpu * machines * two_fit)) / 2
    return _ratio(usable, float(np.sum(np.maximum(free_cpu, 0) * machines)))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _mean(sums: Iterable[tuple[float | None, int]]) -> float | None:
    known = [(total, count) for total, count in sums if total is not None]
    return _ratio(sum(total for total, _ in known), sum(count for _, count in known))
