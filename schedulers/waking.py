"""Which of the blocked jobs to try again.

Room for one task may suit thousands of them. So only the oldest is woken, and once it has been
tried, twice as many if any still fit, and so on.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, islice

import numpy as np

from cellsched.cellstate.bands import band_of
from cellsched.cellstate.machine_table import Ints
from cellsched.cellstate.machines import Machines
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.records import Job
from cellsched.cellstate.snapshot import Snapshot
from cellsched.schedulers.parking import Family, Floats
from cellsched.schedulers.queue import Queue

_AT_ONCE_MAX = 1024


def has_quota(job: Job, cell: Snapshot) -> bool:
    return cell.quotas.allows(job.team, job.priority, job.shape) >= (job.count if job.gang else 1)


class Waker:
    def __init__(self, queue: Queue, cell: Snapshot) -> None:
        self._queue, self._cell = queue, cell
        self._unfinished: dict[int, tuple[Family, Ints, int]] = {}
        """By the last job woken: its family, the machines with room, and how many to wake next."""

    def wake(self, changed: Machines, quotas_changed: bool, may_evict: bool) -> None:
        cell, unfinished = self._cell, {each[0]: each[1:] for each in self._unfinished.values()}
        self._unfinished = {}
        if not self._queue.parking.families:
            return
        cpu, memory = (int(changed.free[name].max(initial=0)) for name in ("cpu", "memory"))

        @cache
        def victims_below(priority: int) -> Placements | None:
            tenants = cell.placements if may_evict else None
            return tenants and tenants[tenants.priority < priority]

        def find_victims(job: Job) -> Placements | None:
            victims = victims_below(job.victim_priority_limit)
            return (
                victims[victims.are_evictable(job)] if victims and job.priority_boost else victims
            )

        for family in list(self._queue.parking.families.values()):
            if family.lacks_quota:
                is_due = quotas_changed
            elif victims := find_victims(family.example):
                # All at once, since a policy that does not evict would hand the first one back.
                self._queue.unblock(list(self._placeable(family, cell.machines, victims)))
                continue
            else:
                is_due = family.least_cpu_millis <= cpu and family.least_memory_bytes <= memory
            if family in unfinished:
                ids, count = unfinished[family]
                self._wake_some(family, np.union1d(ids, changed.id), count)
            elif is_due:
                self._wake_some(family, changed.id, 1)

    def in_turn(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """Passes the jobs on. After one that was woken has been tried, more may be."""
        for job in jobs:
            yield job
            if job.id in self._unfinished:
                self._wake_some(*self._unfinished.pop(job.id))

    def _wake_some(self, family: Family, ids: Ints, count: int) -> None:
        if not family.jobs:
            return
        if family.lacks_quota:
            placeable = self._within_quota(family)
        else:
            placeable = self._placeable(family, self._cell.with_ids(ids))
        self._queue.unblock(woken := list(islice(placeable, count)))
        if len(woken) == count:
            self._unfinished[woken[-1].id] = family, ids, min(2 * count, _AT_ONCE_MAX)

    def _within_quota(self, family: Family) -> Iterator[Job]:
        quotas, job = self._cell.quotas, family.example
        if band_of(job.priority) not in quotas.team(job.team).bands:
            return iter(())
        left = dict.fromkeys(family.names, math.inf)
        for key, name, _ in quotas.limiting(job.team, job.priority, job.shape):
            left[name] = min(left[name], quotas.free[key][name])
        room = np.array(list(left.values()), float)[:, None]
        return family.fitting(room, lambda: room)

    def _placeable(
        self, family: Family, machines: Machines, victims: Placements | None = None
    ) -> Iterator[Job]:
        cell, table = self._cell, machines.table
        # Any reservation that binds this job binds the whole family, but for those that hold one.
        freest = replace(family.briefest(), id=-1) if cell.reservations else family.example
        holders = [cell.jobs[id] for id in cell.reservations if id in family]
        is_eligible = table.eligible(family.example.shape)

        def room(rows: Ints) -> Floats:
            change = cell.adjustment(freest, rows, victims) or (lambda _: 0)
            return family.room(lambda name: table.free(name)[rows] + change(name), table.devices)

        def fits(job: Job) -> bool:
            if job.gang and not victims:
                return bool(cell.feasible(job))
            return bool(cell.room_for(job, machines, victims).any())

        changed = room(machines.rows[is_eligible[machines.rows]])
        others = family.fitting(changed, lambda: room(is_eligible.nonzero()[0]))
        return filter(fits, chain(holders, (j for j in others if j.id not in cell.reservations)))
