"""Reserving room for a job that smaller ones would otherwise keep waiting for ever."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from cellsched.cellstate.machines import Machines
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.records import Job
from cellsched.cellstate.snapshot import Snapshot

_FIRST_RETHINK_SECONDS = 600.0
_LOYALTY = 4
"""How much sooner another machine must promise to empty before a reservation moves there."""


def earliest_room(job: Job, cell: Snapshot) -> tuple[Machines, float | None]:
    """Where the job's next task, or its whole gang, should first have room; and by when, if known.

    No machines means never, as long as the services there keep running. A task without a timeout
    is guessed to run as long again as it has so far.
    """
    leaving, own = _leaving(job, cell), cell.reservations.get(job.id)
    ages = cell.now - leaving.placed_at
    if own:
        ages = np.where(np.isin(leaving.machine_id, own.machine_ids), ages / _LOYALTY, ages)
    guesses = np.where(leaving.ends_by < math.inf, leaving.ends_by, cell.now + ages)

    now = cell.room_for(job)

    def machines_without(gone: Placements) -> Machines:
        room = cell.room_for(job, without=gone)
        if room.sum() < (size := _size(job)):
            return cell.machines[:0]
        # Room that is free already comes last, which leaves the most of it to other jobs.
        slots = np.tile(np.arange(len(room)), 2).repeat(
            np.minimum(np.append(room - now, now), size)
        )
        chosen = cell.within_max_per(job, cell.machines[slots], size)
        return chosen if len(chosen) == size else chosen[:0]

    if not machines_without(leaving):
        return cell.machines[:0], None
    times = _moments(guesses)
    first = bisect_left(
        times, True, hi=len(times) - 1, key=lambda t: bool(machines_without(leaving[guesses <= t]))
    )
    machines = machines_without(leaving[guesses <= times[first]])
    is_certain = not np.any((guesses <= times[first]) & (leaving.ends_by == math.inf))
    start = _or_now(times[first], cell) if is_certain else _start_on(machines, job, cell)
    return machines, start if start != math.inf else None


def _leaving(job: Job, cell: Snapshot) -> Placements:
    """With those that it can evict once the rest have gone; unless that would do even now, since
    then its policy does not evict.
    """
    planned, victims = cell.planned(), cell.evictable(job)
    if not victims or cell.total_room(job, cell.room_for(job, without=victims)) >= _size(job):
        return planned[~planned.lasting]
    evictable = planned.are_evictable(job)
    planned = replace(planned, ends_by=np.where(evictable, -math.inf, planned.ends_by))
    return planned[evictable | ~planned.lasting]


def _size(job: Job) -> int:
    return job.count if job.gang else 1


def _moments(ends: NDArray[np.float64]) -> list[float]:
    return [-math.inf, *np.unique(ends).tolist()]


def _or_now(moment: float, cell: Snapshot) -> float:
    return cell.now if moment == -math.inf else moment


def _start_on(machines: Machines, job: Job, cell: Snapshot) -> float | None:
    """By when these machines will have room: infinite if no timeout tells, and None if never."""
    rows, tasks = np.unique(machines.rows, return_counts=True)
    leaving = _leaving(job, cell)
    leaving = leaving[np.isin(leaving.machine_id, machines.id)]

    def has_room(time: float) -> bool:
        room = cell.room_for(job, cell.machines[rows], leaving[leaving.ends_by <= time])
        return bool((room >= tasks).all())

    times = _moments(leaving.ends_by)
    first = bisect_left(times, True, key=has_room)
    return _or_now(times[first], cell) if first < len(times) else None


def reserve(
    job: Job, cell: Snapshot, instead_of: Iterable[Job] = (), rethink: bool = False
) -> bool:
    """Reserve the earliest room for the job and release other jobs', if there will ever be any.

    Moving a reservation wastes the wait so far, so on a mere guess it moves only with `rethink`.
    """
    if cell.quotas.allows(job.team, job.priority, job.shape) < _size(job):
        return False
    savepoint = cell.savepoint()
    release([each for each in instead_of if each is not job], cell)
    machines, start = earliest_room(job, cell)
    if (own := cell.reservations.get(job.id)) and start is None and not rethink:
        kept = cell.with_ids(own.machine_ids)
        if len(kept) == len(own.machine_ids) and (bound := _start_on(kept, job, cell)) is not None:
            machines, start = kept, bound if bound < math.inf else None
    if machines:
        cell.reserve(job, machines, start)
    else:
        cell.undo_to(savepoint)
    return bool(machines)


def release(jobs: Iterable[Job], cell: Snapshot) -> None:
    for job in jobs:
        cell.reserve(job, cell.machines[:0])


class StarvationGuard:
    """Keeps one reservation for a scheduler: for its first job that has long found no room."""

    def __init__(self, after_seconds: float) -> None:
        self.after_seconds = after_seconds
        self._stuck_since: dict[Hashable, float] = {}
        self._last_stuck: dict[Hashable, float] = {}
        self._rethink_at = math.inf

    def note_progress(self, job: Job) -> None:
        if self._stuck_since:
            self._stuck_since.pop(job.likeness, None)
            self._last_stuck.pop(job.likeness, None)

    def starving(self, stuck: Iterable[Job], now: float) -> list[Job]:
        """Of all the jobs that find no room just now, those that have been so for long."""
        jobs = {job.likeness: job for job in stuck}
        # A kind that is missing for a moment may only be waiting for its turn.
        self._last_stuck = {
            k: at for k, at in self._last_stuck.items() if now - at < self.after_seconds
        }
        self._last_stuck |= dict.fromkeys(jobs, now)
        since = self._stuck_since = {
            key: self._stuck_since.get(key, now) for key in self._last_stuck
        }
        return [job for key, job in jobs.items() if now >= since[key] + self.after_seconds]

    def protect(self, starving: Iterable[Job], own: Iterable[Job], cell: Snapshot) -> None:
        """`starving` is in order of urgency. `own` has this scheduler's jobs with reservations."""
        own, now = list(own), cell.now

        @cache
        def movable_below(priority: int) -> Placements:
            planned = cell.planned()
            return planned[~planned.lasting | (planned.priority < priority)]

        for job in starving:
            # Thousands of kinds may be hopeless, and this tells so cheaply.
            movable = movable_below(job.victim_priority_limit)
            if not cell.machines.table.room(
                job.shape, change=partial(movable.by_machine, ids=cell.machines.table.id)
            ).any():
                continue
            rethink = job.id not in cell.reservations or now >= self._rethink_at
            if reserve(job, cell, own, rethink):
                if rethink:  # ever more seldom, so that in the end it outlasts any task
                    waited = now - self._stuck_since.get(job.likeness, now)
                    self._rethink_at = now + max(waited, _FIRST_RETHINK_SECONDS)
                return
        release(own, cell)
