"""The class that a policy extends."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from cellsched.cellstate.machine_table import Ints
from cellsched.cellstate.machines import Machines
from cellsched.cellstate.records import Job
from cellsched.cellstate.snapshot import ClaimError, Snapshot
from cellsched.schedulers.context import Context
from cellsched.schedulers.preemption import preempt

_RETURNS_NOTHING = "{}() returns nothing. Place tasks with cell.claim()."


class Scheduler:
    """A placement policy. Override one of `score`, `place` and `schedule`; each builds on the last.

    Options (`--option K=V`) arrive as constructor keywords.
    """

    sees_all_jobs: ClassVar[bool] = False
    """Whether `cell.jobs` holds every active job of every scheduler, each with its `machine_ids`.

    Otherwise it holds this scheduler's waiting jobs, and only services and jobs with `spread` or
    `max_per` come with `machine_ids`. That is much less to keep current in a busy cell.
    """
    sees_placements: ClassVar[bool] = False
    """Whether `cell.placements` is always complete, not only when a job finds no room."""
    accepts_sampling: ClassVar[bool] = False
    """Whether `score` may be shown only `context.shortlist`, as long as it takes one of those.

    That is much quicker in a large cell, but the best machine may not be among them.
    """
    repairs_gangs: ClassVar[bool] = False
    """Whether it can move some of a gang's members, given the others in `job.machine_ids`."""
    reserve_after_seconds: float | None = 10.0
    """How long a job may find no room before the runtime reserves some. None leaves it to you."""
    refresh_seconds: float = 10.0

    def score(self, job: Job, machines: Machines) -> ArrayLike:
        """Rate the feasible machines for the job's next task: one number each, the highest wins.

        -inf declines a machine. Ties are broken at random. Before tasks are evicted for the job,
        this is also asked about machines that are full, to learn which of them it declines.
        """
        raise NotImplementedError("a policy must define score(), place() or schedule()")

    def place(self, job: Job, cell: Snapshot, context: Context) -> None:
        """Claim machines for one job's waiting tasks, with `cell.claim`."""
        if self.accepts_sampling:
            self._place_by_score(job, context.shortlist.machines(job, cell), cell, context)
        if cell.unclaimed(job):
            self._place_by_score(job, cell.feasible(job), cell, context)
        if not (left := len(cell.unclaimed(job))):
            return
        if left < len(job.tasks) and context.seconds_left() <= 0 and not job.gang:
            return
        if victims := cell.evictable(job):
            full = cell.machines[cell.room_for(job, without=victims) > 0]
            with np.errstate(all="ignore"):
                scores = _checked(self.score(job, full) if full else 0, len(full))
            preempt(job, cell, context, among=full[scores != -np.inf])

    def _place_by_score(
        self, job: Job, machines: Machines, cell: Snapshot, context: Context
    ) -> None:
        for left in range(len(cell.unclaimed(job)) - 1, -1, -1):
            if not (machines and len(winners := self._winners(job, machines))):
                return
            winners = context.shortlist.at_home(machines, winners)
            cell.claim(job, chosen := machines[winners[int(context.rng.random() * len(winners))]])
            if not left or (context.seconds_left() <= 0 and not job.gang):
                return
            # Only the chosen machine has changed, unless a limit ties it to others.
            if job.max_per or cell.reservations:
                machines = cell.feasible(job, machines)
            elif not len(machines.table.first_fit(job.shape, chosen.rows)):
                machines = machines[machines.rows != chosen.rows]

    def _winners(self, job: Job, machines: Machines) -> Ints:
        scores = _checked(self.score(job, machines), len(machines))
        if np.isnan(best := scores.max()):
            name = machines.name[np.isnan(scores)][0]
            raise ClaimError(f'score() gave NaN for machine "{name}". To decline it, use -inf.')
        if best == -np.inf:
            return machines.rows[:0]
        if job.prefer:
            liking = np.where(scores > -np.inf, machines.preference(job), -1)
            best = (scores := np.where(liking == liking.max(), scores, -np.inf)).max()
        return np.flatnonzero(scores == best)

    def schedule(self, jobs: Sequence[Job], cell: Snapshot, context: Context) -> None:
        """Claim machines for the whole queue, most urgent first. Jobs left out stay pending."""
        for job in jobs:
            self.attempt(job, cell, context)
            if context.seconds_left() <= 0:
                return

    def attempt(self, job: Job, cell: Snapshot, context: Context) -> None:
        """Calls `place`, and gives the room back if that left a gang incomplete."""
        savepoint = cell.savepoint() if job.gang else 0
        if self.place(job, cell, context) is not None:  # type: ignore[func-returns-value]
            raise ClaimError(_RETURNS_NOTHING.format("place"))
        if job.gang and 0 < len(cell.unclaimed(job)) < len(job.tasks):
            cell.withdraw(job, savepoint)

    def refresh(self) -> None:
        """Load outside data. Runs first and then every `refresh_seconds`, and may do I/O."""


def wants_whole_queue(policy: Scheduler) -> bool:
    return type(policy).schedule is not Scheduler.schedule


def places_by_score(policy: Scheduler) -> bool:
    return type(policy).place is Scheduler.place and not wants_whole_queue(policy)


def ask(policy: Scheduler, jobs: Sequence[Job], cell: Snapshot, context: Context) -> None:
    cell.now = context.now
    if policy.schedule(list(jobs), cell, context) is not None:  # type: ignore[func-returns-value]
        raise ClaimError(_RETURNS_NOTHING.format("schedule"))


def _checked(result: ArrayLike, machines: int) -> np.ndarray:
    scores = np.asarray(result)
    # A constant rates them all alike. One of NumPy's numbers is a slip, such as argmax().
    shapes = [(machines,)] if isinstance(result, np.generic) else [(machines,), ()]
    if scores.dtype.kind not in "biuf" or scores.shape not in shapes:
        raise ClaimError(
            f"score() must give one number for each of {machines} machines, not {result!r:.80}."
        )
    return scores if scores.shape else np.full(machines, scores)
