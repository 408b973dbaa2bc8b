"""The discrete-event simulation of a shared-state cell. docs/lab.md states its model."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.estimates import RECLAIM_AFTER_SECONDS, estimate
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.records import Transaction, Verdict
from cellsched.cellstate.shape import CPU
from cellsched.cellstate.stats import LedgerEntry, bounded_slowdown
from cellsched.cellstate.units import format_seconds
from cellsched.lab.actors import Line, Replica, SimulatedJob, SimulatedScheduler, Worker
from cellsched.lab.cell import SimulatedCell
from cellsched.lab.measurement import Measurement
from cellsched.lab.meter import Meter
from cellsched.lab.retries import RetryController
from cellsched.lab.scenario import Arrival, Failure, Resident, Scenario
from cellsched.lab.task_failures import FailureInjector, LocateMachine, TaskFailure
from cellsched.lab.waiting import EndlessPatience, PaperPatience
from cellsched.schedulers.repair import LOOKS_MAX, STALE_SECONDS
from cellsched.schedulers.reserving import StarvationGuard

STALL_SECONDS = 3600.0
"""A run without a duration ends when nothing is due and nothing has been placed for this long."""

_AT_ONCE = 1 << 60

Plan = tuple[list[Transaction], float]
Arrangement = tuple[dict[str, SimulatedScheduler], LocateMachine]


class Simulation:
    plans_on_live_cell = False

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.experiment = scenario, scenario.experiment
        self.now = self._last_progress = self._stall_checked = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._due = 0
        """How many groups of tasks have yet to end."""
        self._jobs: dict[int, SimulatedJob] = {}
        self.schedulers, self.locate_machine = self.arrange()
        self._watchers = [s for s in self.schedulers.values() if s.replicas[0].policy.sees_all_jobs]
        self._patience = PaperPatience()
        if self.experiment.patience == "endless":
            self._patience = EndlessPatience(self.schedulers.values(), self._enqueue)
        cells = list(dict.fromkeys(each.cell for each in self.schedulers.values()))
        self.meter = Meter(scenario, cells)
        self._retries, self._injector = RetryController(self), None
        if any(spec.task_failure_probability for spec in self.experiment.list_failure_specs()):
            self._injector = FailureInjector(scenario, self.locate_machine)

        traits = {id(arrival.traits): arrival.traits for arrival in scenario.arrivals}.values()
        for cell in cells:
            cell.has_teams = len({each.get("team") for each in traits}) > 1
            cell.snapshot.lowest_priority = min((each["priority"] for each in traits), default=0)
            cell.snapshot.list_placements = partial(self._list_placements, cell)
        for scheduler in self.schedulers.values() if self.experiment.reservations else ():
            if (seconds := scheduler.replicas[0].policy.reserve_after_seconds) is not None:
                scheduler.guard = StarvationGuard(seconds)

    def arrange(self) -> Arrangement:
        """The schedulers, and for each of the scenario's machines its cell and its id there."""
        cell = SimulatedCell(self.scenario.machines, self.scenario.quotas())
        schedulers = {
            name: SimulatedScheduler(name, self.scenario, cell, self.workers(spec.replicas))
            for name, spec in self.experiment.schedulers.items()
        }
        return schedulers, lambda id: (cell, id)

    def workers(self, replicas: int) -> list[Worker]:
        return [Worker() for _ in range(replicas)]

    def at(self, time: float, action: Callable[..., object], *arguments: Any) -> None:
        """At one instant, what was begun then concludes first; then jobs arrive; then tasks end."""
        order = next(self._order) - (_AT_ONCE if time == self.now else 0)
        heapq.heappush(self._events, (time, order, action, arguments))

    def run(self) -> list[Measurement]:
        for resident in self.scenario.residents:
            self._reside(resident, 1)
        for failure in self.scenario.failures:
            self.at(failure.at, self._fail, failure)
        self.at(self.meter.first_sample, self._sample)
        arrivals, events, duration = self.scenario.arrivals, self._events, self.experiment.duration
        end = math.inf if duration is None else duration

        # Arrivals are already in order, so they stay out of the heap.
        for id, arrival in enumerate([*arrivals, None]):
            until = (arrival.at, 0) if arrival and arrival.at < end else (end, math.inf)
            while events and events[0] < until:
                if until[0] == math.inf and self._has_stalled():
                    break
                self.now, _, action, arguments = heapq.heappop(events)
                action(*arguments)
            if arrival is None or arrival.at >= end:
                break
            self.now = self._last_progress = arrival.at
            self._arrive(id, arrival)
        if (end := duration or self._last_progress) <= self.experiment.warmup != 0:
            raise InputError(f'The run ended after {format_seconds(end)}. Shorten "warmup".')
        return self.measure(end)

    def _has_stalled(self) -> bool:
        """Nothing is due to end, and every queued job has been tried on the cell as it now is."""
        if self._due or self.now < max(self._last_progress, self._stall_checked) + STALL_SECONDS:
            return False
        self._stall_checked = self.now
        jobs = self._jobs.values()
        return not any(job.is_queued and job.tried_at <= self._last_progress for job in jobs)

    def measure(self, end: float) -> list[Measurement]:
        # Without a duration, a job is unfinished only if the run stalled after `end`.
        cutoff = end if self.experiment.duration else end + STALL_SECONDS
        return [
            self.meter.read(each, end, self._jobs.values(), cutoff)
            for each in self.schedulers.values()
        ]

    def _sample(self) -> None:
        self.at(self.meter.sample(self.now), self._sample)

    # A job's way to its scheduler.

    def _arrive(self, id: int, arrival: Arrival) -> None:
        scheduler = self.schedulers[arrival.scheduler]
        job = self._jobs[id] = SimulatedJob(
            id, arrival, next(scheduler.dealer), range(arrival.tasks)
        )
        scheduler.cell.model.jobs[id], scheduler.jobs[id] = job.model, job.seen
        if self._watchers:
            self._publish(job)
        if arrival.failure_settings.excluded_machine_ids:
            self._retries.restore_exclusions(job)
        self._enqueue(job, job.ticket)

    def _publish(self, job: SimulatedJob) -> None:
        """Bring what policies see of a job up to date, and forget one that is over."""
        scheduler = job.replica.scheduler
        is_over = not (job.waiting or job.running or job.backoff_count)
        if job.waiting:
            scheduler.jobs[job.id] = job.seen = job.as_seen()
        else:
            scheduler.jobs.pop(job.id, None)
        for watcher in self._watchers:
            if is_over:
                watcher.jobs.pop(job.id, None)
            elif watcher.cell is scheduler.cell and not (watcher is scheduler and job.waiting):
                watcher.jobs[job.id] = replace(job.as_seen(), tasks=())
        if is_over:
            del self._jobs[job.id], scheduler.cell.model.jobs[job.id]

    def _enqueue(self, job: SimulatedJob, ticket: int) -> bool:
        if ticket != job.ticket or job.is_queued or not job.waiting:
            return False
        job.ticket, job.is_queued = ticket + 1, True
        job.replica.worker.queue.append(job)
        self.wake(job.replica.worker)
        return True

    def requeue_tasks(self, job: SimulatedJob, indexes: Collection[int]) -> None:
        job.waiting = sorted([*job.waiting, *indexes])
        self._publish(job)
        self.at(self.now, self._enqueue, job, job.ticket)

    def set_exclusions(self, job: SimulatedJob, machine_ids: tuple[int, ...]) -> None:
        cell = job.replica.scheduler.cell
        had_reservation = job.id in cell.model.reservations
        cell.model.set_exclusions(job.id, machine_ids)
        self._patience.remove_job(job)
        self.requeue_tasks(job, ())
        if had_reservation:
            self._offer_room(cell, None)

    def wake(self, worker: Worker) -> None:
        if not worker.is_busy and worker.queue:
            self.begin(worker)

    # An attempt.

    def begin(self, worker: Worker) -> None:
        worker.is_busy = True
        jobs = [first := worker.queue.pop()]
        replica, spec = first.replica, first.replica.scheduler.spec
        if replica.wants_whole_queue:
            jobs = self._whole_queue(replica)
        for job in jobs:
            if job.first_attempt_at is None:
                job.first_attempt_at = self.now
        waits = self.plans_on_live_cell and spec.job_time is not None
        plan = None if waits else replica.plan(jobs, self.now)
        job_time = plan[1] / len(jobs) if plan and spec.job_time is None else spec.job_time or 0
        times = {job: job_time + spec.task_time * len(job.waiting) for job in jobs}
        replica.scheduler.thinking += self.now, (end := self.now + sum(times.values()))
        attempt = jobs, times, plan, self.now
        claims = plan[0] if plan and self.experiment.repair else []
        if end - self.now > STALE_SECONDS and any(each.tasks for each in claims):
            self.at(end, self._repair, replica, claims, attempt, LOOKS_MAX)
        else:
            self.at(end, self._conclude, *attempt)

    def _repair(
        self, replica: Replica, plan: list[Transaction], attempt: tuple[Any, ...], looks: int
    ) -> None:
        seconds, moved = replica.repair(plan, self.now, self.experiment.conflicts)
        replica.scheduler.thinking += self.now, (end := self.now + seconds)
        if moved and looks > 1 and seconds > STALE_SECONDS:
            self.at(end, self._repair, replica, plan, attempt, looks - 1)
        else:
            self.at(end, self._conclude, *attempt)

    def _whole_queue(self, replica: Replica) -> list[SimulatedJob]:
        """With the jobs that are resting, or waiting for room."""
        scheduler, others = replica.scheduler, Line()
        for job in replica.worker.queue:
            if job.replica is not replica:
                others.append(job)
        replica.worker.queue = others
        waiting = sorted(
            (job for job in scheduler.jobs.values() if job.tasks), key=scheduler.cell.urgency
        )
        jobs = [job for seen in waiting if (job := self._jobs[seen.id]).replica is replica]
        for job in jobs:
            job.ticket, job.is_queued = job.ticket + 1, True
        return jobs

    def _conclude(
        self,
        jobs: list[SimulatedJob],
        times: dict[SimulatedJob, float],
        plan: Plan | None,
        began: float,
    ) -> None:
        replica, experiment = jobs[0].replica, self.experiment
        scheduler, counts = replica.scheduler, began >= experiment.warmup
        transactions, real_seconds = plan or replica.plan(jobs, self.now)
        outcomes, evicted = self._commit(scheduler, transactions, counts)
        scheduler.real_seconds += real_seconds * counts
        for job, seconds in times.items():
            claims, placed, conflicts, *repairs = outcomes.get(job.id, (0, 0, 0))
            job.attempts += 1
            completes = not (
                job.waiting or job.backoff_count or job.was_placed or job.id in scheduler.abandoned
            )
            job.was_placed |= completes
            if counts:
                submitted, is_measured = job.arrival.at, job.arrival.at >= experiment.warmup
                wait = began - submitted if is_measured and job.attempts == 1 else None
                whole = self.now - submitted if is_measured and completes else None
                rest = seconds, wait, whole, evicted
                scheduler.ledger.append(LedgerEntry(claims, placed, conflicts, *rest, *repairs))
            job.is_queued, job.tried_at, evicted = False, began, 0
            if not job.waiting:
                self._patience.follow(job)
            elif (pause := self._patience.pause(job, placed < claims, placed > 0)) is not None:
                self.at(self.now + pause, self._enqueue, job, job.ticket)
            elif not job.waiting:
                scheduler.cell.model.reservations.pop(job.id, None)
                self._publish(job)
        if scheduler.guard:
            self._plan_review(scheduler)
        replica.worker.is_busy = False
        self.wake(replica.worker)

    def _commit(
        self, scheduler: SimulatedScheduler, plan: list[Transaction], counts: bool
    ) -> tuple[dict[int, tuple[Any, ...]], int]:
        """What `record` makes of each job's transaction, and how many tasks were evicted."""
        cell, experiment, outcomes = scheduler.cell, self.experiment, {}
        model, reservations = cell.model, [*cell.model.reservations.values()]
        model.now = self.now
        verdicts = model.commit(scheduler.name, plan, experiment.conflicts, experiment.commit)
        for transaction, outcome in zip(plan, verdicts, strict=True):
            if not transaction.reservation:
                outcomes[transaction.job_id] = self.record(scheduler, transaction, outcome, counts)
        evicted = model.evicted
        for job_id, index in evicted:  # simulated tasks need no grace
            self._interrupt(self._jobs[job_id], [index])
        if evicted or (
            reservations
            and any(model.reservations.get(each.job_id) != each for each in reservations)
        ):
            self._patience.offer_room(cell)
        return outcomes, len(evicted)

    def record(
        self,
        scheduler: SimulatedScheduler,
        transaction: Transaction,
        verdicts: list[Verdict],
        counts: bool,
    ) -> tuple[int, int, int, int, float]:
        """Start the tasks that were placed. Returns the claims, placed, lost, and the repairs."""
        cell, job, conflicts = scheduler.cell, self._jobs[transaction.job_id], 0
        placed = dict(zip(transaction.tasks, transaction.machine_ids, strict=True))
        if verdicts.count(Verdict.PLACED) < len(verdicts):
            for index, verdict in zip(transaction.tasks, verdicts, strict=True):
                if verdict is Verdict.CONFLICT:
                    conflicts += 1
                    scheduler.lost_to[cell.last_winner[placed[index]] or "a failure"] += counts
                if verdict is not Verdict.PLACED:
                    del placed[index]
        if placed:
            cell.mirror_commit(scheduler.name, transaction, placed.values())
            self._account(job, placed, 1)
            everything = len(placed) == len(job.waiting)
            job.waiting = () if everything else [i for i in job.waiting if i not in placed]
            injector, arrival = self._injector, job.arrival
            outcomes = injector.draw_outcomes(job, placed) if injector else ((placed, None),)
            for tasks, failure in outcomes:
                job.running.append((self.now, tasks))
                if (seconds := failure.run_seconds if failure else arrival.seconds) < math.inf:
                    self._due += 1
                    self.at(self.now + seconds, self.finish, job, tasks, failure)
                if arrival.usage < 1:
                    self.at(self.now + RECLAIM_AFTER_SECONDS, self._reclaim, job, tasks)
            self._publish(job)
            if scheduler.guard:
                scheduler.guard.note_progress(job.seen)
        repairs = transaction.repaired, transaction.repair_seconds
        return len(verdicts), len(placed), conflicts, *repairs

    def _account(self, job: SimulatedJob, indexes: Collection[int], sign: int) -> None:
        """Shares count requests, and utilization counts charges. `sign` is -1 for a release."""
        scheduler, shape, tasks = job.replica.scheduler, job.arrival.shape, sign * len(indexes)
        scheduler.cpu_millis += tasks * shape.cpu_millis
        scheduler.memory_bytes += tasks * shape.memory_bytes
        if scheduler.cell.has_teams:
            scheduler.cell.shares.add(job.seen, tasks)
        change_millis = tasks * shape.cpu_millis
        if job.reclaimed_millis:
            change_millis += sum(job.reclaimed_millis.pop(index, 0) for index in indexes)
        self.meter.use(self.now, change_millis)
        self._last_progress = self.now

    def _plan_review(self, scheduler: SimulatedScheduler) -> None:
        if scheduler.guard and scheduler.jobs and not scheduler.is_review_due:
            scheduler.is_review_due = True
            self.at(self.now + max(scheduler.guard.after_seconds / 2, 1), self._review, scheduler)

    def _review(self, scheduler: SimulatedScheduler) -> None:
        plan, may_starve = scheduler.review(self.now)
        self._commit(scheduler, plan, counts=False)
        scheduler.is_review_due = False
        if may_starve:
            self._plan_review(scheduler)

    # Room coming and going.

    def finish(self, job: SimulatedJob, tasks: dict[int, int], failure: TaskFailure | None) -> None:
        self._due -= 1
        if not tasks:  # failures and evictions have taken them all
            return
        scheduler, arrival = job.replica.scheduler, job.arrival
        scheduler.cell.release(job.id, tasks, finished=not failure)
        self._account(job, tasks, -1)
        job.running = [each for each in job.running if each[1] is not tasks]
        if failure:
            self._retries.handle_failure(job, tasks, failure)
        elif job.failure_history:
            job.failure_history.record_successes(tasks)
        self._publish(job)
        is_done = job.id not in self._jobs and job.id not in scheduler.abandoned
        if is_done and arrival.at >= self.experiment.warmup and not job.has_failed:
            scheduler.slowdowns.append(bounded_slowdown(self.now - arrival.at, arrival.seconds))
        if self.experiment.patience == "endless":
            self._offer_room(scheduler.cell, tasks.values())
            self._enqueue(job, job.ticket)
        tasks.clear()

    def _offer_room(self, cell: SimulatedCell, machine_ids: Collection[int] | None) -> None:
        cell.model.now = self.now
        self._patience.offer_room(cell, machine_ids)
        for scheduler in self.schedulers.values() if self.experiment.reservations else ():
            self._plan_review(scheduler)

    def _reclaim(self, job: SimulatedJob, tasks: dict[int, int]) -> None:
        cell, sizes = job.replica.scheduler.cell, job.arrival.shape[:2]
        reclaimed = job.reclaimed_millis = job.reclaimed_millis or {}
        for index in tasks:
            cell.model.estimate(
                (job.id, index), *(estimate(job.arrival.usage * n, n) for n in sizes)
            )
            reclaimed[index] = sizes[0] - job.model.charge_of(index)[CPU]
            self.meter.use(self.now, -reclaimed[index])
        cell.mirror(tasks.values())
        self._offer_room(cell, tasks.values())

    def _list_placements(self, cell: SimulatedCell) -> Placements:
        return Placements.from_rows(
            Placements.row(job.seen, index, machine_id, began, job.model.charges.get(index))
            for job in self._jobs.values()
            if job.replica.scheduler.cell is cell
            for began, tasks in job.running
            for index, machine_id in tasks.items()
        )

    def _reside(self, resident: Resident, tasks: int) -> None:
        cell, machine_id = self.locate_machine(resident.machine)
        cell.model.machines[machine_id].charge(resident.needs, tasks)
        self.meter.use(self.now, tasks * resident.shape.cpu_millis)
        self._last_progress = self.now
        cell.mirror([machine_id])
        self._offer_room(cell, [machine_id])
        if resident.seconds < math.inf:
            self._due += tasks
            if tasks > 0:
                self.at(resident.seconds, self._reside, resident, -1)

    def _interrupt(self, job: SimulatedJob, indexes: Collection[int]) -> None:
        """Those of the tasks that still run, or the whole gang, go back to the queue."""
        hosts = job.model.placements
        lost = dict(hosts) if job.model.gang else {i: hosts[i] for i in indexes if i in hosts}
        if not lost:
            return
        job.replica.scheduler.cell.release(job.id, lost, finished=False)
        for (_, tasks), index in itertools.product(job.running, lost):
            tasks.pop(index, None)
        self._account(job, lost, -1)
        job.running = [each for each in job.running if each[1]]
        if job.failure_history:
            job.failure_history.record_interruptions(lost, self.now)
        self.requeue_tasks(job, lost)

    def _fail(self, failure: Failure) -> None:
        cell, machine_id = self.locate_machine(failure.machine)
        if not cell.model.machines[machine_id].ready:
            return
        cell.set_ready(machine_id, False)
        for job in [job for job in self._jobs.values() if job.replica.scheduler.cell is cell]:
            if lost := [i for i, host in job.model.placements.items() if host == machine_id]:
                hosts = [*job.model.placements.values()] if job.model.gang else []
                self._interrupt(job, lost)
                self._offer_room(cell, hosts)
        self.at(self.now + failure.seconds, self._recover, cell, machine_id)

    def _recover(self, cell: SimulatedCell, machine_id: int) -> None:
        cell.set_ready(machine_id, True)
        self._offer_room(cell, [machine_id])
