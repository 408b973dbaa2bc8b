"""Sampling and home machines: the few machines that a replica tries before the whole cell.

Sampling shares one scan of the cell between many decisions. Homes keep replicas that all want the
fullest machine from wanting the same one. Neither is a limit: what finds no room here goes on to
the whole cell.
"""

import sys
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from cellsched.cellstate.cell_view import CellView
from cellsched.cellstate.machine_table import Ints, MachineTable, Mask
from cellsched.cellstate.machines import Machines
from cellsched.cellstate.records import Job

_MACHINES_PER_TASK = 4
"""A draw serves few tasks, or they would open its empty machines and leave gaps elsewhere."""
_TIE = 1e-9


def replica_of[Ids: (int, Ints)](ids: Ids, replicas: int) -> Ids:
    """Fibonacci hashing: even for ids at any stride, and neighbours seldom share a replica."""
    return (ids * 2654435769 % 2**32) * replicas >> 32


class Shortlist:
    def __init__(
        self, rng: np.random.Generator, sample: int = 0, home_bias: float = 0, fallbacks: int = 0
    ) -> None:
        """A `sample` of 0 takes every machine. One at home counts as `home_bias` fuller."""
        self._rng, self._sample, self._home_bias = rng, sample, home_bias
        self._rank, self._replicas = 0, 1
        self._fallbacks, self.has_fallbacks = fallbacks, False
        self._least_cpu_millis = self._least_memory_bytes = sys.maxsize
        self._use(MachineTable())

    def take_share(self, rank: int, replicas: int) -> None:
        self.has_fallbacks = replicas > 1 and self._fallbacks > 0
        if self._home_bias:
            self._rank, self._replicas = rank, replicas
            self._use(self._table)

    def expire(self) -> None:
        """The cell has changed, so the next job gets a fresh draw."""
        self._tasks_left = 0

    def machines(self, job: Job, cell: CellView) -> Machines:
        """Fullest first: those listed that have room for a task, and all that the job prefers.

        With both techniques off there are none.
        """
        self._prepare(job, cell)
        machines = self._listed and cell.feasible(job, self._listed)
        if job.prefer:
            machines = machines[machines.preference(job) == len(job.prefer)]
        return machines[machines.has_image(job)] if job.image_key else machines

    def first(self, job: Job, cell: CellView) -> Machines:
        """As `machines(job, cell)[:1]`, but quicker."""
        if job.prefer or job.image_key or job.gang or job.max_per or cell.reservations:
            return self.machines(job, cell)[:1]
        self._prepare(job, cell)
        # No machine before `start` had room even at the draw.
        shape, (cpu, memory) = job.shape, self._most_free_so_far
        start = max(bisect_left(cpu, shape.cpu_millis), bisect_left(memory, shape.memory_bytes))
        return Machines(self._table, self._table.first_fit(shape, self._listed.rows[start:]))

    def fallbacks(self, job: Job, cell: CellView) -> Machines:
        """Listed machines with room left: some of the fuller half, and last a roomy one."""
        machines = self.machines(job, cell)
        if len(machines) <= self._fallbacks:
            return machines
        fuller = self._rng.integers(len(machines) // 2, size=self._fallbacks - 1)
        roomy = self._rng.integers(len(machines) * 9 // 10, len(machines))
        return machines[[*sorted(fuller), roomy]]

    def penalty(self, machines: Machines) -> NDArray[np.float64]:
        """For each machine: the home bias if it is another replica's, and otherwise 0."""
        if self._table is not machines.table:
            self._use(machines.table)
        return np.where(self._is_away[machines.rows], self._home_bias, 0.0)

    def at_home(self, machines: Machines, ties: Ints) -> Ints:
        """Of the positions of equally good machines: this replica's own, or if none is, all."""
        if self._replicas == 1:
            return ties
        return own if len(own := ties[self.penalty(machines[ties]) == 0]) else ties

    def _use(self, table: MachineTable) -> None:
        self._table, self._listed, self._tasks_left = table, Machines(table, table.rows[:0]), 0
        self._most_free_so_far: list[list[int]] = [[], []]
        self._is_away = replica_of(table.id, self._replicas) != self._rank

    def _prepare(self, job: Job, cell: CellView) -> None:
        if self._table is not cell.machines.table:
            self._use(cell.machines.table)
        shape, tasks = job.shape, len(job.tasks)
        if shape.cpu_millis < self._least_cpu_millis:
            self._least_cpu_millis, self._tasks_left = shape.cpu_millis, 0
        if shape.memory_bytes < self._least_memory_bytes:
            self._least_memory_bytes, self._tasks_left = shape.memory_bytes, 0
        if self._tasks_left < tasks and (self._sample or self._replicas > 1):
            self._draw(max(self._sample, _MACHINES_PER_TASK * tasks))
        self._tasks_left -= tasks

    def _draw(self, size: int) -> None:
        """Gaps may be rare, and so may empty machines, so each kind is sampled by itself."""
        table = self._table
        has_room = table.free_cpu_millis >= self._least_cpu_millis
        has_room &= table.free_memory_bytes >= self._least_memory_bytes
        is_empty = table.free_cpu_millis == table.cpu_millis
        kinds = [has_room & is_empty, has_room & ~is_empty]
        if self._replicas > 1:
            kinds = [kind & side for kind in kinds for side in (self._is_away, ~self._is_away)]
        drawn = Machines(table, np.concatenate([self._pick(kind, size) for kind in kinds]))
        order = drawn.free_share + self.penalty(drawn) + self._rng.random(len(drawn)) * _TIE
        self._listed, self._tasks_left = drawn[order.argsort()], size // _MACHINES_PER_TASK
        free = self._listed.free.cpu_millis, self._listed.free.memory_bytes
        self._most_free_so_far = np.maximum.accumulate(free, axis=1).tolist()

    def _pick(self, kind: Mask, size: int) -> Ints:
        rows = kind.nonzero()[0]
        if not self._sample or len(rows) <= size:
            return rows
        return self._rng.choice(rows, size, replace=False, shuffle=False)
