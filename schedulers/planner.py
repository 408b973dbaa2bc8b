"""All that a scheduler does between reading the cell and committing, with no I/O of its own.

It picks the jobs, calls the policy, and decides when to try a job again. Whatever the policy does,
a job stays in the queue, and one that the policy fails on holds up no other.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import islice
from time import monotonic, time

import numpy as np
import structlog

from cellsched.cellstate.delta import EVERY_PLACEMENT, Delta
from cellsched.cellstate.machines import Machines
from cellsched.cellstate.quotas import UNLIMITED
from cellsched.cellstate.records import (
    FALLBACKS,
    HOME_BIAS,
    SAMPLE_MACHINES,
    Conflicts,
    Job,
    Transaction,
    Verdict,
)
from cellsched.cellstate.snapshot import Snapshot
from cellsched.schedulers.backlog import Backlog
from cellsched.schedulers.context import Context
from cellsched.schedulers.loader import describe
from cellsched.schedulers.policy import Scheduler, ask, wants_whole_queue
from cellsched.schedulers.queue import Queue
from cellsched.schedulers.repair import charge_repair, repair
from cellsched.schedulers.shares import Shares
from cellsched.schedulers.shortlist import Shortlist, replica_of
from cellsched.schedulers.time_limit import TimeLimit, TimeLimitExceeded
from cellsched.schedulers.waking import has_quota

CLAIMS_PER_ROUND = 500
ROUND_SECONDS = 0.02
"""After this no further job is started, since the snapshot is growing stale."""
BUDGET_SECONDS = 1.0
"""What a policy is asked to keep to in one call."""

# The first and the longest pause before a job is tried again; it doubles in between.
_AFTER_CONFLICT = 0.002, 0.25
_AFTER_DECLINE = 0.05, 1.0
_AFTER_ERROR = 0.5, 60.0
_REJECTIONS_TOLD = 5
_TROUBLES_SHARE = 1 / 3
_TROUBLES_SHOWN_MAX = 200
_SLOW_REPAIR_SECONDS, _SLOW_REPAIRS_SHARE = 0.1, 0.01

log = structlog.get_logger()


class Planner:
    def __init__(
        self,
        policy: Scheduler,
        rng: np.random.Generator,
        time_limit_seconds: float = 120.0,
        sample: int = SAMPLE_MACHINES,
        home_bias: float = HOME_BIAS,
        fallbacks: int = FALLBACKS,
    ) -> None:
        self.cell = Snapshot()
        self._shares = Shares(self.cell)
        self._backlog = Backlog(self.cell, self._shares, policy.reserve_after_seconds)
        self._shortlist = Shortlist(rng, sample, home_bias, fallbacks)
        self.cut_short = False
        """Whether the last round ended with jobs still to try."""
        self.errors = 0
        self.last_error: str | None = None
        self._policy, self._rng, self._time_limit = policy, rng, TimeLimit(time_limit_seconds)
        self._wants_whole_queue = wants_whole_queue(policy)
        self._share = 0, 1
        self._setbacks: Counter[int] = Counter()
        self._troubles: dict[int, str] = {}
        self._suspects: set[int] = set()
        self._next_refresh = self._troubles_due = self._repairs_resume = 0.0
        self._has_refreshed = False

    @property
    def queue(self) -> Queue:
        return self._backlog.queue

    @property
    def troubles(self) -> dict[int, str]:
        """Why the policy has not placed some of the jobs that it could have."""
        return dict(islice(self._troubles.items(), _TROUBLES_SHOWN_MAX))

    def sync(self, delta: Delta) -> None:
        changed, self.cell.now = self.cell.apply(delta), time()
        if delta.team_use is not None:
            self._shares.reset(delta.team_use)
        if delta.complete:
            self._backlog.clear()
            self._setbacks, self._troubles = Counter(), {}
        self._file(self.cell.jobs if delta.complete else sorted(delta.job_ids))
        self._shortlist.expire()
        self._backlog.wake(changed, delta)

    def placements_below(self) -> int:
        """For the next sync: placements are worth reading if any job has a priority under this."""
        wanted = self._backlog.placements_below(time())
        return EVERY_PLACEMENT if self._policy.sees_placements else wanted

    def _declined(self) -> Container[int]:
        """The jobs that the policy could have placed when it was last asked, and did not."""
        if not self._wants_whole_queue:
            return {id for id in self._troubles if not self.queue.is_blocked(id)}
        return self.cell.reservations.keys() - {job.id for job in self._backlog.left_out}

    def wake(self, machines: Machines) -> None:
        """Room that a plan took on these machines is free after all."""
        self._backlog.wake(machines)

    def take_share(self, rank: int, replicas: int) -> None:
        """Split the jobs with other replicas. This only saves work: overlap is safe."""
        if self._share != (rank, replicas):
            self._share = rank, replicas
            self._shortlist.take_share(rank, replicas)
            self._file(self.cell.jobs)

    def _file(self, job_ids: Iterable[int]) -> None:
        jobs, queue, (rank, replicas) = self.cell.jobs, self.queue, self._share
        for job_id in job_ids:
            job = jobs.get(job_id)
            if job and job.tasks and (replicas == 1 or replica_of(job_id, replicas) == rank):
                queue.put(job)
            else:
                queue.discard(job_id)
                self._forgive(job_id)

    def plan(self) -> list[Transaction]:
        """One round's transactions. An attempt that found no room is one without claims."""
        self.cut_short = False
        if not self._refresh():
            return []
        jobs = self._backlog.ready(monotonic())
        try:
            plan = self._plan_all(jobs) if self._wants_whole_queue else self._plan_each(jobs)
            self._backlog.review(self._declined)
            return plan + self.cell.take_plan()
        finally:
            self.cell.roll_back()

    @property
    def repairs_pay(self) -> bool:
        """Not while the policy needs as long for a few claims as for many: the rest would wait."""
        return monotonic() >= self._repairs_resume

    def repair(self, plan: Sequence[Transaction], conflicts: Conflicts, began: float) -> int:
        """After a sync at `began`: move the claims that no longer fit, and say how many."""
        originals = {each.job_id: each for each in plan}

        def place_again(job: Job) -> list[Transaction]:
            with self._time_limit.armed():
                moves, seconds, _ = self._call_policy([job], self._context(is_repair=True))
            first = originals[job.id]
            is_small_part = len(job.tasks) <= len(first.tasks) / 2
            if is_small_part and seconds > max(0.9 * first.decide_seconds, _SLOW_REPAIR_SECONDS):
                self._repairs_resume = monotonic() + seconds / _SLOW_REPAIRS_SHARE
            return moves

        moved = repair(plan, self.cell, place_again, conflicts, self._policy)
        charge_repair(plan, monotonic() - began)
        return moved

    def _plan_all(self, ready: Iterable[Job]) -> list[Transaction]:
        # The policy sees the order all at once, so each job counts as placed for those after it.
        jobs = []
        for job in ready:
            jobs.append(job)
            self._shares.add(job, len(job.tasks))
        for job in jobs:
            self._shares.add(job, -len(job.tasks))
        self.queue.rival_share = math.inf
        trusted = [job for job in jobs if job.id not in self._suspects]
        alone = self._plan_each([job for job in jobs if job.id in self._suspects])
        plan = alone + self._plan_together(trusted)
        whole = {
            each.job_id
            for each in plan
            if len(each.tasks) == len(self.cell.jobs[each.job_id].tasks)
        }
        left = {job.likeness: job for job in reversed(jobs) if job.id not in whole}
        self._backlog.left_out = [job for job in left.values() if not self.cell.feasible(job)]
        return plan

    def _plan_each(self, jobs: Iterable[Job]) -> list[Transaction]:
        plan: list[Transaction] = []
        claims, deadline, context = 0, monotonic() + ROUND_SECONDS, self._context()
        with self._time_limit.armed():
            for job in jobs:
                if not (self._wants_whole_queue or has_quota(job, self.cell)):
                    self._backlog.block(job)
                else:
                    claims += self._plan_one(job, context, plan) or 1
                if self.cut_short or claims >= CLAIMS_PER_ROUND or monotonic() > deadline:
                    self.cut_short = True
                    break
        return plan

    def _plan_one(self, job: Job, context: Context, plan: list[Transaction]) -> int:
        """Adds the job's transactions to the plan, and returns how many tasks they claim."""
        cell = self.cell
        turn = cell.turn_tasks = self._shares.turn(job, self.queue.rival_share)
        transactions, seconds, error = self._call_policy([job], context)
        cell.turn_tasks = UNLIMITED
        for transaction in transactions:
            if not transaction.reservation:
                break
        else:
            transaction = Transaction(job.id, job.version)
            if job.id not in self._setbacks:
                plan.append(transaction)
        transaction.decide_seconds, claims = seconds, len(transaction.tasks)
        plan += transactions

        self._suspects.discard(job.id)
        if error:
            self._suspects.add(job.id)
            self._set_back(job.id, _AFTER_ERROR, f"its policy failed on this job: {error}", seconds)
        elif claims == len(job.tasks):
            pass
        elif claims >= turn:
            self.cut_short = True  # or lower priorities would pass it while it is out of line
        elif not self._wants_whole_queue and not (has_quota(job, cell) and cell.feasible(job)):
            self._backlog.block(job)
        elif not claims:
            why = "its policy has chosen no machine for it."
            self._set_back(job.id, _AFTER_DECLINE, why, seconds)
        return claims

    def _plan_together(self, jobs: list[Job]) -> list[Transaction]:
        if not jobs:
            return []
        with self._time_limit.armed():
            transactions, seconds, error = self._call_policy(jobs, self._context())
        if error:
            # Any of them may be the cause, so each is tried alone until it has passed.
            self._suspects.update(job.id for job in jobs)
            return self._plan_each(jobs)
        for transaction in transactions:
            transaction.decide_seconds = seconds / len(transactions)
        return transactions

    def _context(self, is_repair: bool = False) -> Context:
        return Context.live(
            self._rng, BUDGET_SECONDS, shortlist=self._shortlist, is_repair=is_repair
        )

    def _call_policy(
        self, jobs: list[Job], context: Context
    ) -> tuple[list[Transaction], float, str | None]:
        savepoint, began = self.cell.savepoint(), monotonic()
        error = self._guarded(ask, self._policy, jobs, self.cell, context)
        if error:
            self.cell.roll_back(savepoint)
        plan = self.cell.take_plan()
        for each in () if context.is_repair else plan:
            self._shares.add(self.cell.jobs[each.job_id], len(each.tasks))
        return plan, monotonic() - began, error

    def _refresh(self) -> bool:
        """False until a refresh has worked: a policy is never asked to decide without its data."""
        if monotonic() >= self._next_refresh:
            with self._time_limit.armed():
                self._has_refreshed |= self._guarded(self._policy.refresh) is None
            pause = self._policy.refresh_seconds if self._has_refreshed else 1.0
            self._next_refresh = monotonic() + pause
        return self._has_refreshed

    def _guarded(self, call: Callable[..., None], *arguments: object) -> str | None:
        try:
            try:
                self._time_limit.applies = True
                call(*arguments)
            finally:
                self._time_limit.applies = False
        except (Exception, SystemExit, TimeLimitExceeded) as error:
            self._time_limit.applies = False  # the interruption may have cut the line above short
            self.errors += 1
            if (text := describe(error)) != self.last_error:
                log.exception("policy failed")
            self.last_error = text
            return text
        return None

    def learn(self, plan: Sequence[Transaction], outcomes: Sequence[Sequence[Verdict]]) -> None:
        """Take in what the cell made of a plan."""
        for transaction, verdicts in zip(plan, outcomes, strict=True):
            placed = verdicts.count(Verdict.PLACED)
            if placed:
                self._forgive(transaction.job_id)
                if job := self.cell.jobs.get(transaction.job_id):
                    self._backlog.note_progress(job)
            elif verdicts and transaction.job_id in self.queue:
                self._set_back(transaction.job_id, _AFTER_CONFLICT)
                if (times := self._setbacks[transaction.job_id]) >= _REJECTIONS_TOLD:
                    verdict = next(each for each in verdicts if each is not Verdict.ABORTED)
                    trouble = f"the cell has rejected its claims {times} times running: {verdict}."
                    self._troubles[transaction.job_id] = trouble
            if placed < len(verdicts):
                # Other jobs may have been blocked by room that these claims did not take after all.
                self.wake(self.cell.with_ids(transaction.machine_ids))

    def _set_back(
        self,
        job_id: int,
        pauses: tuple[float, float],
        why: str | None = None,
        wasted_seconds: float = 0,
    ) -> None:
        first, longest = pauses
        pause = min(first * 2 ** min(self._setbacks[job_id], 20), longest)
        self._setbacks[job_id] += 1
        until = monotonic() + pause * self._rng.uniform(0.5, 1)
        if why:
            # Such jobs take turns, spaced so that together they leave most of the time to others.
            self._troubles_due = (
                max(self._troubles_due, monotonic()) + wasted_seconds / _TROUBLES_SHARE
            )
            until = max(until, self._troubles_due)
            self._troubles[job_id] = why
        self.queue.rest(job_id, until)

    def _forgive(self, job_id: int) -> None:
        if self._setbacks or self._suspects:
            self._setbacks.pop(job_id, None)
            self._troubles.pop(job_id, None)
            self._suspects.discard(job_id)
