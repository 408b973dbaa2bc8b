"""Applies the live retry and exclusion rules to simulated jobs, in virtual time."""

from collections import defaultdict
from typing import TYPE_CHECKING

from cellsched.lab.actors import SimulatedJob
from cellsched.lab.task_failures import TaskFailure
from cellsched.transactions.failure_model import FailureHistory

if TYPE_CHECKING:
    from cellsched.lab.simulator import Simulation

# As `update_exclusions` sets `review_at`.
_REVIEW_SECONDS, _REVIEW_SECONDS_WHILE_EXCLUDING = 2.0, 0.5


class RetryController:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._review_times: dict[int, float] = {}
        """By job id. A review that was scheduled for another time has been superseded."""

    def restore_exclusions(self, job: SimulatedJob) -> None:
        """Start a snapshot's job with the exclusions that it had in the live cell."""
        saved_ids = job.arrival.failure_settings.excluded_machine_ids
        locations = map(self._simulation.locate_machine, saved_ids)
        machine_ids = [id for cell, id in locations if cell is job.replica.scheduler.cell]
        _get_or_create_history(job).restore_exclusions(machine_ids, self._simulation.now)
        self._update_exclusions(job)

    def handle_failure(
        self, job: SimulatedJob, tasks: dict[int, int], failure: TaskFailure
    ) -> None:
        """`tasks` have just been released: those that failed, and the rest of their gang."""
        simulation, history = self._simulation, _get_or_create_history(job)
        now, warmup = simulation.now, simulation.experiment.warmup
        failed = {index: id for index, id in tasks.items() if index in failure.indexes}
        backoffs = history.record_failures(failed, failure.run_seconds, now)

        counts = job.replica.scheduler.failure_counts
        if now >= warmup + failure.run_seconds:
            counts.attempts_failed += len(failed)
            counts.tasks_failed += len(tasks) - len(backoffs)
        if history.failed_task_count and not job.has_failed:
            job.has_failed = True
            counts.jobs_failed += job.arrival.at >= warmup

        indexes_by_backoff = defaultdict(list)
        for index, seconds in backoffs.items():
            indexes_by_backoff[seconds].append(index)
        for seconds, indexes in indexes_by_backoff.items():
            simulation.at(now + seconds, self._end_backoff, job, indexes)
        job.backoff_count += len(backoffs)
        self._update_exclusions(job)

    def _end_backoff(self, job: SimulatedJob, indexes: list[int]) -> None:
        job.backoff_count -= len(indexes)
        self._simulation.requeue_tasks(job, indexes)

    def _review_exclusions(self, job: SimulatedJob) -> None:
        if self._review_times.get(job.id) == self._simulation.now:
            self._update_exclusions(job)

    def _update_exclusions(self, job: SimulatedJob) -> None:
        simulation, history = self._simulation, _get_or_create_history(job)
        self._review_times.pop(job.id, None)
        if not (job.waiting or job.running or job.backoff_count):
            return
        machines = job.replica.scheduler.cell.model.machines
        live_tasks = (
            (id, start_time) for start_time, tasks in job.running for id in tasks.values()
        )
        excluded_ids = history.compute_exclusions(machines, live_tasks, simulation.now)
        if excluded_ids != job.model.shape.excluded_machine_ids:
            simulation.set_exclusions(job, excluded_ids)
        if history.machines:
            seconds = _REVIEW_SECONDS_WHILE_EXCLUDING if excluded_ids else _REVIEW_SECONDS
            self._review_times[job.id] = simulation.now + seconds
            simulation.at(simulation.now + seconds, self._review_exclusions, job)


def _get_or_create_history(job: SimulatedJob) -> FailureHistory:
    if job.failure_history is None:
        retries = job.arrival.failure_settings.retries
        job.failure_history = FailureHistory(job.model, job.seen.kind, retries)
    return job.failure_history
