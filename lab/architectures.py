"""The alternatives to shared state, each as its difference from it."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from cellsched.cellstate.errors import InputError
from cellsched.lab.actors import SimulatedJob, SimulatedScheduler, Worker
from cellsched.lab.cell import SimulatedCell
from cellsched.lab.measurement import Measurement
from cellsched.lab.scenario import Scenario, stream
from cellsched.lab.simulator import Arrangement, Simulation
from cellsched.lab.task_failures import TaskFailure

OFFER_SECONDS = 1.0


class Monolithic(Simulation):
    """One queue and one thinker. Each workload keeps its policy and its times, as a path."""

    plans_on_live_cell = True

    @cached_property
    def _worker(self) -> Worker:
        return Worker()

    def workers(self, replicas: int) -> list[Worker]:
        return [self._worker]

    def measure(self, end: float) -> list[Measurement]:
        paths = super().measure(end)
        shares = [path.stats.busyness for path in paths if path.stats.busyness is not None]
        busyness = sum(shares) if shares else None
        return [replace(path, stats=replace(path.stats, busyness=busyness)) for path in paths]


class Partitioned(Simulation):
    """Each scheduler has its `share` of the machines, drawn at random, and may use no others."""

    def arrange(self) -> Arrangement:
        machines, seed, specs = (
            self.scenario.machines,
            self.scenario.seed,
            self.experiment.schedulers,
        )
        shares = np.cumsum([spec.share for spec in specs.values()])
        cuts = np.round(shares[:-1] / shares[-1] * len(machines)).astype(int)
        parts = np.split(stream(seed, "partitions").permutation(len(machines)), cuts)
        quotas = self.scenario.quotas()
        schedulers, homes = {}, dict[int, tuple[SimulatedCell, int]]()
        for (name, spec), part in zip(specs.items(), parts, strict=True):
            if not len(part):
                raise InputError(f'Scheduler "{name}" would get no machine. Raise its share.')
            ids = sorted(part.tolist())
            own = [machines[id]._replace(id=row) for row, id in enumerate(ids)]
            cell = SimulatedCell(own, quotas)
            homes |= {id: (cell, row) for row, id in enumerate(ids)}
            schedulers[name] = SimulatedScheduler(
                name, self.scenario, cell, self.workers(spec.replicas)
            )
        return schedulers, homes.__getitem__


class TwoLevel(Simulation):
    """Mesos: all free room is locked and offered to one scheduler, for the jobs in its queue."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self._holder: Worker | None = None
        self._offered_for: set[tuple[int, int]] = set()
        self._is_offer_due = False
        self._last_offer = -math.inf
        self._outside_offer: list[tuple[SimulatedJob, dict[int, int], TaskFailure | None]] = []

    def wake(self, worker: Worker) -> None:
        if worker is self._holder:
            if worker.is_busy:
                return None
            # Only the jobs that waited for this offer, or one that never fits would keep the lock.
            if (
                worker.queue
                and ((job := worker.queue.first()).id, job.attempts) in self._offered_for
            ):
                return self.begin(worker)
            self._holder = None
            freed, self._outside_offer = self._outside_offer, []
            for job, tasks, failure in freed:
                super().finish(job, tasks, failure)
        if not self._holder and not self._is_offer_due:
            self._is_offer_due = True
            self.at(max(self.now, self._last_offer + OFFER_SECONDS), self._offer)
        return None

    def _offer(self) -> None:
        self._is_offer_due = False
        waiting = [r for s in self.schedulers.values() for r in s.replicas if r.worker.queue]
        if waiting:
            chosen = min(
                waiting,
                key=lambda r: (self._dominant_share(r.scheduler), r.worker.queue.first().id),
            )
            self._holder, self._last_offer = chosen.worker, self.now
            self._offered_for = {(job.id, job.attempts) for job in chosen.worker.queue}
            self.begin(chosen.worker)

    def _dominant_share(self, scheduler: SimulatedScheduler) -> float:
        cell = self.meter
        return max(
            scheduler.cpu_millis / cell.cpu_millis, scheduler.memory_bytes / cell.memory_bytes
        )

    def finish(self, job: SimulatedJob, tasks: dict[int, int], failure: TaskFailure | None) -> None:
        """Room that is freed during an offer is not part of it."""
        if self._holder:
            self._outside_offer.append((job, tasks, failure))
        else:
            super().finish(job, tasks, failure)


ARCHITECTURES: dict[str, type[Simulation]] = {
    "omega": Simulation,
    "monolithic": Monolithic,
    "partitioned": Partitioned,
    "two-level": TwoLevel,
}
