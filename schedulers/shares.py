"""Weighted dominant-resource fair shares, between the teams at one priority."""

import math
from collections import defaultdict

from cellsched.cellstate.cell_view import CellView
from cellsched.cellstate.delta import TeamUse
from cellsched.cellstate.machine_table import MachineTable
from cellsched.cellstate.quotas import UNLIMITED
from cellsched.cellstate.records import Job

_TURN_SHARE = 0.01
"""How far a team may pull ahead in one turn. Smaller turns would be fairer and slower."""


class Shares:
    def __init__(self, cell: CellView) -> None:
        self._cell, self._table = cell, MachineTable()
        self._capacity = 0.0, 0.0, 0.0
        self.reset({})

    def reset(self, use: TeamUse) -> None:
        self._use = defaultdict(lambda: [0.0] * 3, {key: [*map(float, use[key])] for key in use})

    def add(self, job: Job, tasks: int) -> None:
        use, shape = self._use[job.team, job.priority], job.shape
        use[0] += tasks * shape.cpu_millis
        use[1] += tasks * shape.memory_bytes
        use[2] += tasks * shape.gpu_millis

    def of(self, team: str, priority: int) -> float:
        """Its largest share of the cell's CPU, memory or GPUs, over its weight."""
        weight, use = self._cell.quotas.team(team).weight, self._use[team, priority]
        shares = (used / total for used, total in zip(use, self._totals(), strict=True) if total)
        return max(shares, default=0) / weight if weight else math.inf

    def turn(self, job: Job, rival_share: float) -> int:
        """How many tasks take the job's team a little past the share of the next team."""
        if rival_share == math.inf:
            return UNLIMITED
        share = rival_share * self._cell.quotas.team(job.team).weight + _TURN_SHARE
        needs = job.cpu_millis, job.memory_bytes, job.gpu_millis
        columns = zip(self._totals(), self._use[job.team, job.priority], needs, strict=True)
        return max(int(min((share * total - used) / n for total, used, n in columns if n)), 1)

    def _totals(self) -> tuple[float, float, float]:
        if self._table is not self._cell.machines.table:
            self._table, capacity = self._cell.machines.table, self._cell.machines.capacity
            cpu, memory, gpu = capacity.cpu_millis, capacity.memory_bytes, capacity.gpu_millis
            self._capacity = cpu.sum(dtype=float), memory.sum(dtype=float), gpu.sum(dtype=float)
        return self._capacity
