"""Measures a simulated cell over the part of a run that follows the warm-up."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from cellsched.cellstate.stats import Room, bounded_slowdown, packing, summarize
from cellsched.lab.actors import SimulatedJob, SimulatedScheduler
from cellsched.lab.cell import SimulatedCell
from cellsched.lab.measurement import JobSamples, Measurement
from cellsched.lab.scenario import Scenario

_SAMPLES = 30


class Meter:
    """Utilization is integrated exactly. Packing looks at every machine, so it is sampled."""

    def __init__(self, scenario: Scenario, cells: Sequence[SimulatedCell]) -> None:
        self._cells, self._start, self._horizon = (
            cells,
            scenario.experiment.warmup,
            scenario.horizon,
        )
        self._interval = max(scenario.horizon - self._start, 1.0) / _SAMPLES
        self.first_sample = self._start + self._interval / 2
        self.cpu_millis = sum(cell.room().cpu_millis.sum(dtype=float).item() for cell in cells)
        self.memory_bytes = sum(cell.room().memory_bytes.sum(dtype=float).item() for cell in cells)
        self._used_millis, self._since, self._milli_seconds = 0, self._start, 0.0
        self._packings: list[tuple[float, float, float]] = []

    def use(self, now: float, change_millis: int) -> None:
        if now > self._since:
            self._milli_seconds += self._used_millis * (now - self._since)
            self._since = now
        self._used_millis += change_millis

    def sample(self, now: float) -> float:
        """Returns when to sample next. Past the last arrival that is ever more seldom."""
        rooms = [cell.room()[:4] for cell in self._cells]
        columns = rooms[0] if len(rooms) == 1 else map(np.concatenate, zip(*rooms, strict=True))
        gap = max(self._interval, (now - self._horizon) / 10)
        if (value := packing(Room(*columns))) is not None:
            self._packings.append((now, value, gap))
        return now + gap

    def read(
        self,
        scheduler: SimulatedScheduler,
        end: float,
        active_jobs: Iterable[SimulatedJob],
        cutoff: float,
    ) -> Measurement:
        """Unfinished jobs count with their time until `cutoff`."""
        self.use(end, 0)
        elapsed, ledger = end - self._start, scheduler.ledger
        replica_seconds = elapsed * len(scheduler.replicas)
        waiting = {id for id, job in scheduler.jobs.items() if job.tasks}
        jobs = [job for job in active_jobs if job.replica.scheduler is scheduler]
        waiting.update(job.id for job in jobs if job.backoff_count)
        samples = [(value, gap) for at, value, gap in self._packings if at <= end]
        stats = summarize(
            scheduler.name,
            ledger,
            replica_seconds=replica_seconds,
            unplaced=len(waiting | scheduler.abandoned.keys()),
            utilization=self._milli_seconds / elapsed / self.cpu_millis if elapsed else None,
            packing=fmean(*zip(*samples, strict=True)) if samples else None,
        )
        # An attempt may straddle the warm-up or the end, and the ledger has only whole ones.
        spans = np.clip(scheduler.thinking, self._start, end)
        busyness = math.fsum(spans[1::2] - spans[::2]) / replica_seconds if elapsed else None
        # The ledger holds the time that was charged; this one metric is the time really taken.
        real = scheduler.real_seconds / len(ledger) if ledger else None
        return Measurement.from_samples(
            replace(stats, busyness=busyness, decide_seconds=real),
            sum(entry.claims for entry in ledger),
            self._collect_job_samples(scheduler, jobs, cutoff),
            dict(+scheduler.lost_to),
            scheduler.failure_counts,
        )

    def _collect_job_samples(
        self, scheduler: SimulatedScheduler, active_jobs: Iterable[SimulatedJob], cutoff: float
    ) -> dict[str, JobSamples]:
        ledger = scheduler.ledger
        wait = JobSamples([e.wait_seconds for e in ledger if e.wait_seconds is not None])
        placed = JobSamples([e.placed_seconds for e in ledger if e.placed_seconds is not None])
        slowdown = JobSamples(scheduler.slowdowns)
        unfinished = {job.id: job for job in active_jobs}
        for job in (unfinished | scheduler.abandoned).values():
            submitted_at, run_seconds = job.arrival.at, job.arrival.seconds
            if submitted_at < self._start:
                continue
            if job.first_attempt_at is None:
                wait.censored.append(cutoff - submitted_at)
            elif not job.attempts:  # its first attempt is in progress, and not yet in the ledger
                wait.observed.append(job.first_attempt_at - submitted_at)
            if not job.was_placed:
                placed.censored.append(cutoff - submitted_at)
            if run_seconds < math.inf and not job.has_failed:
                slowdown.censored.append(bounded_slowdown(cutoff - submitted_at, run_seconds))
        return {"wait_seconds": wait, "placed_seconds": placed, "bounded_slowdown": slowdown}
