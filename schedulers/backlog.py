"""What a scheduler does for jobs that find no room: it wakes them, and lets none starve."""

import math
from collections.abc import Callable, Container, Iterator
from itertools import islice
from time import monotonic

from cellsched.cellstate.delta import EVERY_PLACEMENT, Delta
from cellsched.cellstate.machine_table import Ints
from cellsched.cellstate.machines import Machines
from cellsched.cellstate.records import Job
from cellsched.cellstate.snapshot import Snapshot
from cellsched.schedulers.parking import Family
from cellsched.schedulers.queue import Queue
from cellsched.schedulers.reserving import StarvationGuard
from cellsched.schedulers.shares import Shares
from cellsched.schedulers.waking import Waker, has_quota

_REVIEW_SECONDS = 0.5
_REVIEW_TIME_SHARE = 0.02
_WATCHED_PER_FAMILY = 32


class Backlog:
    def __init__(self, cell: Snapshot, shares: Shares, reserve_after_seconds: float | None) -> None:
        self._cell, self._shares = cell, shares
        self._guard = (
            None if reserve_after_seconds is None else StarvationGuard(reserve_after_seconds)
        )
        self._review_at = 0.0
        self._is_reviewing = False
        self.clear()

    def clear(self) -> None:
        self.queue = Queue()
        self._waker = Waker(self.queue, self._cell)
        self.left_out: list[Job] = []
        """Of a policy that sees the whole queue: the jobs that found no room in the last round."""

    def ready(self, now: float) -> Iterator[Job]:
        return self._waker.in_turn(self.queue.ready(now, self._shares.of))

    def block(self, job: Job) -> None:
        self.queue.block(job, lacks_quota=not has_quota(job, self._cell))

    def note_progress(self, job: Job) -> None:
        if self._guard:
            self._guard.note_progress(job)

    def wake(self, changed: Machines, delta: Delta | None = None) -> None:
        """Put back in line the jobs that could now be placed."""
        if delta is None or delta.reservations is not None:
            self._waker.wake(changed if delta is None else self._cell.machines, True, True)
        else:
            self._waker.wake(changed, delta.quotas is not None, delta.placements is not None)

    def placements_below(self, now: float) -> int:
        """Placements are worth reading if any job has a priority under this."""
        if self._guard and (began := monotonic()) >= self._review_at:
            self._is_reviewing = bool(self._guard.starving(self._stuck(), now) or self._own())
            if self._is_reviewing:
                return EVERY_PLACEMENT
            self._review_later(began)
        stuck = self.left_out or (each.example for each in self.queue.parking.families.values())
        return max((job.victim_priority_limit for job in stuck), default=0)

    def _stuck(self) -> list[Job]:
        families = self.queue.parking.families.values()
        return self.left_out or [job for family in families for job in self._watched(family)]

    def _watched(self, family: Family) -> list[Job]:
        """Only one job gets a reservation, so of many, the oldest that one could help will do."""
        if len(family.jobs) <= _WATCHED_PER_FAMILY:
            return family.jobs
        if family.lacks_quota:
            return []
        table, tenants, job = self._cell.machines.table, self._cell.placements, family.example
        lasting = tenants[tenants.lasting & ~tenants.are_evictable(job)]
        rows = table.eligible(job.shape).nonzero()[0]

        def at_best(name: str) -> Ints:
            return (table.capacity(name) - lasting.by_machine(name, table.id))[rows]

        room = family.room(at_best, table.devices)
        return list(islice(family.fitting(room, lambda: room), _WATCHED_PER_FAMILY))

    def review(self, find_declined: Callable[[], Container[int]]) -> None:
        """Make, move or release this scheduler's reservation, if placements were read for it."""
        if not (self._guard and self._is_reviewing):
            return
        began, share, declined = monotonic(), self._shares.of, find_declined()
        self._is_reviewing, self._review_at = False, math.inf
        try:
            # A holder may have been woken and not yet reached. It has not ceased to starve.
            own, starving = self._own(), self._guard.starving(self._stuck(), self._cell.now)
            jobs = {job.likeness: job for job in (*starving, *own) if job.id not in declined}
            urgent = sorted(
                jobs.values(),
                key=lambda j: (-j.priority, share(j.team, j.priority), -j.priority_boost, j.id),
            )
            self._guard.protect(urgent, own, self._cell)
        finally:
            self._review_later(began)

    def _review_later(self, began: float) -> None:
        self._review_at = began + max(_REVIEW_SECONDS, (monotonic() - began) / _REVIEW_TIME_SHARE)

    def _own(self) -> list[Job]:
        return [self._cell.jobs[id] for id in self._cell.reservations if id in self.queue]
