"""The jobs and schedulers of a simulation."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle
from time import perf_counter
from typing import Any

import numpy as np

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.quotas import UNLIMITED
from cellsched.cellstate.records import Conflicts, Job, Transaction
from cellsched.cellstate.shape import Shape
from cellsched.cellstate.stats import LedgerEntry
from cellsched.lab.cell import SimulatedCell
from cellsched.lab.experiment import SchedulerSpec
from cellsched.lab.measurement import FailureCounts
from cellsched.lab.scenario import Arrival, Scenario, stream
from cellsched.schedulers import Context, Scheduler, Snapshot
from cellsched.schedulers.loader import describe, load_policy
from cellsched.schedulers.policy import ask, wants_whole_queue
from cellsched.schedulers.repair import charge_repair, repair
from cellsched.schedulers.reserving import StarvationGuard
from cellsched.schedulers.shortlist import Shortlist
from cellsched.transactions.failure_model import FailureHistory
from cellsched.transactions.model import ModelJob


@dataclass(slots=True, eq=False)
class SimulatedJob:
    id: int
    arrival: Arrival
    replica: Replica
    waiting: Sequence[int]
    model: ModelJob = field(init=False)
    seen: Job = field(init=False)
    """As its policy last saw it with tasks waiting."""
    running: list[tuple[float, dict[int, int]]] = field(default_factory=list)
    """For each commit: when it was, and the tasks of it that still run, with their machines."""
    reclaimed_millis: dict[int, int] | None = None
    """By task index: the requested CPU that the task is no longer charged."""
    attempts: int = 0
    first_attempt_at: float | None = None
    declines: int = 0
    tried_at: float = -1.0
    was_placed: bool = False
    ticket: int = 0
    """Rises each time it is queued, which voids any other call to queue it."""
    is_queued: bool = False
    failure_history: FailureHistory | None = None
    backoff_count: int = 0
    """Tasks that have failed, and are not yet ready for their retry."""
    has_failed: bool = False
    """Whether a task has failed with no retry left."""

    def __post_init__(self) -> None:
        self.seen = self._as_seen(self.arrival.traits, self.arrival.shape, 1)
        self.model = ModelJob.of(self.seen)

    def as_seen(self) -> Job:
        traits, model = self.arrival.traits, self.model
        machine_ids = [*traits.get("machine_ids", ()), *model.placements.values()]
        return self._as_seen({**traits, "machine_ids": machine_ids}, model.shape, model.version)

    def _as_seen(self, traits: Mapping[str, Any], shape: Shape, version: int) -> Job:
        arrival = self.arrival
        return Job(
            self.id,
            shape=shape,
            version=version,
            tasks=self.waiting,
            count=arrival.tasks,
            pending=len(self.waiting),
            scheduler=arrival.scheduler,
            submitted_at=arrival.at,
            **traits,
        )


class Line:
    """By priority, then by the teams' shares, and then first in, first out."""

    def __init__(self) -> None:
        self._lines: dict[tuple[int, str], deque[SimulatedJob]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[SimulatedJob]:
        return chain.from_iterable(self._lines.values())

    def append(self, job: SimulatedJob) -> None:
        self._lines.setdefault((job.seen.priority, job.seen.team), deque()).append(job)

    def first(self) -> SimulatedJob:
        heads = (line[0] for line in self._lines.values())
        return min(heads, key=lambda job: job.replica.scheduler.cell.urgency(job.seen))

    def heads(self) -> Iterator[Job]:
        return (line[0].seen for line in self._lines.values())

    def pop(self) -> SimulatedJob:
        if len(self._lines) == 1:
            [(key, line)] = self._lines.items()
        else:
            line = self._lines[key := ((job := self.first().seen).priority, job.team)]
        if len(line) == 1:
            del self._lines[key]
        return line.popleft()


@dataclass(eq=False)
class Worker:
    """Something that thinks about one attempt at a time."""

    queue: Line = field(default_factory=Line)
    is_busy: bool = False


class SimulatedScheduler:
    def __init__(
        self, name: str, scenario: Scenario, cell: SimulatedCell, workers: list[Worker]
    ) -> None:
        self.name, self.spec, self.cell = name, scenario.experiment.schedulers[name], cell
        self.replicas = []
        for rank, worker in enumerate(workers):
            rng = stream(scenario.seed, name, rank)
            wanted = scenario.experiment
            shortlist = Shortlist(rng, wanted.sample, wanted.home_bias, wanted.fallbacks)
            shortlist.take_share(rank, len(workers))
            self.replicas.append(Replica(self, worker, rng, shortlist))
        self.dealer = cycle(self.replicas)
        self.jobs: dict[int, Job] = {}
        """What its policy finds in `cell.jobs`."""
        self.parked: dict[Hashable, deque[tuple[SimulatedJob, int]]] = {}
        """Jobs that found no room, with their tickets."""
        self.guard: StarvationGuard | None = None
        self.is_review_due = False
        self.ledger: list[LedgerEntry] = []
        self.lost_to: Counter[str] = Counter()
        self.failure_counts = FailureCounts()
        self.slowdowns: list[float] = []
        self.thinking: list[float] = []
        """When each attempt began, and when it ends."""
        self.real_seconds = 0.0
        self.cpu_millis = self.memory_bytes = 0
        self.abandoned: dict[int, SimulatedJob] = {}

    def review(self, now: float) -> tuple[list[Transaction], bool]:
        """The guard's changes to its reservation, and whether any job may yet come to starve."""
        assert self.guard
        cell, snapshot = self.cell, self.cell.snapshot
        snapshot.jobs, snapshot.now = self.jobs, now
        waiting = sorted((job for job in self.jobs.values() if job.tasks), key=cell.urgency)
        stuck = [
            job for job in {j.likeness: j for j in waiting[::-1]}.values() if not cell.has_room(job)
        ]
        starving = self.guard.starving(sorted(stuck, key=cell.urgency), now)
        self.guard.protect(
            starving, [j for j in waiting if j.id in snapshot.reservations], snapshot
        )
        plan = snapshot.take_plan()
        snapshot.roll_back()
        return plan, len(starving) < len(stuck)


class Replica:
    def __init__(
        self,
        scheduler: SimulatedScheduler,
        worker: Worker,
        rng: np.random.Generator,
        shortlist: Shortlist,
    ) -> None:
        self.scheduler, self.worker, self._rng, self._shortlist = scheduler, worker, rng, shortlist
        self.policy = load_refreshed(scheduler.name, scheduler.spec)
        self.wants_whole_queue = wants_whole_queue(self.policy)
        self.has_missed_room = False
        """Whether room has come free since its last attempt began."""

    def plan(self, jobs: Sequence[SimulatedJob], now: float) -> tuple[list[Transaction], float]:
        """A transaction for each job that the policy made claims for, and the real time it took."""
        cell, self.has_missed_room = self.scheduler.cell, False
        snapshot, began = cell.snapshot, perf_counter()
        snapshot.jobs = self.scheduler.jobs
        if cell.has_teams and not self.wants_whole_queue:
            snapshot.turn_tasks = cell.shares.turn(jobs[0].seen, self._rival_share(jobs[0].seen))
        self._ask([job.seen for job in jobs], snapshot, now)
        seconds, snapshot.turn_tasks = perf_counter() - began, UNLIMITED
        return cell.take_plan(), seconds

    def repair(
        self, plan: list[Transaction], now: float, conflicts: Conflicts
    ) -> tuple[float, bool]:
        """Returns the time that it takes, and whether any claim was moved."""
        spec, snapshot, charges = self.scheduler.spec, self.scheduler.cell.snapshot, []
        snapshot.jobs, snapshot.now = self.scheduler.jobs, now

        def place_again(job: Job) -> list[Transaction]:
            began = perf_counter()
            self._ask([job], snapshot, now, is_repair=True)
            real = perf_counter() - began if spec.job_time is None else 0
            charges.append(real + spec.task_time * len(job.tasks))
            return snapshot.take_plan()

        moved = repair(plan, snapshot, place_again, conflicts, self.policy)
        charge_repair(plan, seconds := spec.repair_time + sum(charges))
        return seconds, moved > 0

    def _ask(self, jobs: list[Job], cell: Snapshot, now: float, is_repair: bool = False) -> None:
        self._shortlist.expire()
        context = Context(now, self._rng, shortlist=self._shortlist, is_repair=is_repair)
        try:
            ask(self.policy, jobs, cell, context)
        except Exception as error:
            raise policy_failed(self.scheduler.name, error) from error

    def _rival_share(self, job: Job) -> float:
        teams = {each.team for each in self.worker.queue.heads() if each.priority == job.priority}
        shares = (self.scheduler.cell.shares.of(team, job.priority) for team in teams - {job.team})
        return min(shares, default=float("inf"))


def load_refreshed(scheduler: str, spec: SchedulerSpec) -> Scheduler:
    policy = load_policy(spec.policy, spec.options)
    try:
        policy.refresh()
    except Exception as error:
        raise policy_failed(scheduler, error) from error
    return policy


def policy_failed(scheduler: str, error: Exception) -> InputError:
    return InputError(
        f'The policy of scheduler "{scheduler}" failed: {describe(error)}. '
        "Try it with `cellsched scheduler test`."
    )
