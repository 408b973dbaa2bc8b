"""The retry and machine exclusion rules in memory, for the lab.

`sql/reports.sql`, `sql/gangs.sql` and `sql/exclusions.sql` are the same logic for a live cell. A
property test feeds both the same histories and requires the same backoffs and exclusions.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from cellsched.cellstate.shape import (
    CPU,
    DYNAMIC_PORTS,
    GPU,
    MEMORY,
    PRODUCTION_CPU,
    PRODUCTION_MEMORY,
)
from cellsched.transactions.model import ModelJob, ModelMachine

EXCLUSION_SECONDS = 600.0
"""How long a machine's failures are kept after the last one."""
RETRY_WAIT_SECONDS = 60.0
"""How long a task that is ready for its retry avoids the machines on which it failed."""
_STABLE_SERVICE_SECONDS = 60.0
_MACHINES_PER_TASK_MAX = 10
_WAITING_RETRIES_MAX = 1000

LiveTasks = Iterable[tuple[int, float]]
"""The machine id and start time of each of a job's running tasks."""


def compute_backoff_seconds(failure_count: int) -> float:
    return min(2.0 ** min(failure_count - 1, 9), 300.0)


@dataclass(slots=True)
class TaskRetry:
    failure_count: int = 0
    failed_machine_ids: tuple[int, ...] = ()
    ready_at: float = 0.0


@dataclass(slots=True)
class MachineFailure:
    streak: int = 0
    """Failures since the job's last success on the machine."""
    longest_run_seconds: float = 0.0
    failed_at: float = 0.0


@dataclass
class FailureHistory:
    """One job's failed attempts. Release the tasks from the `ModelCell` before recording them."""

    job: ModelJob
    kind: str
    retries: int
    tasks: dict[int, TaskRetry] = field(default_factory=lambda: defaultdict(TaskRetry))
    machines: dict[int, MachineFailure] = field(default_factory=lambda: defaultdict(MachineFailure))
    failed_attempt_count: int = 0
    failed_task_count: int = 0

    def record_failures(
        self, machine_ids: Mapping[int, int], run_seconds: float, now: float
    ) -> dict[int, float]:
        """Takes the machine id by task index. Returns the backoff of each task that runs again.

        The other tasks have no retry left, and are finished. A gang's members share one outcome.
        """
        self.failed_attempt_count += len(machine_ids)
        is_stable = self.kind == "service" and run_seconds > _STABLE_SERVICE_SECONDS
        for index, machine_id in machine_ids.items():
            task, machine = self.tasks[index], self.machines[machine_id]
            task.failure_count = 1 if is_stable else task.failure_count + 1
            task.failed_machine_ids = (machine_id, *task.failed_machine_ids)[
                :_MACHINES_PER_TASK_MAX
            ]
            machine.streak, machine.failed_at = machine.streak + 1, now
            machine.longest_run_seconds = max(machine.longest_run_seconds, run_seconds)

        backoffs = {}
        for group in [range(self.job.count)] if self.job.gang else ([i] for i in machine_ids):
            failure_count = max(
                self.tasks[index].failure_count for index in group if index in machine_ids
            )
            seconds = compute_backoff_seconds(failure_count)
            for index in group:
                if self.kind == "batch" and failure_count > self.retries:
                    self.tasks.pop(index, None)
                    self.job.finished.add(index)
                    self.failed_task_count += 1
                else:
                    task = self.tasks[index]
                    task.failure_count, task.ready_at = failure_count, now + seconds
                    backoffs[index] = seconds
        return backoffs

    def record_successes(self, machine_ids: Mapping[int, int]) -> None:
        for index, machine_id in machine_ids.items():
            self.tasks.pop(index, None)
            if machine_id in self.machines:
                self.machines[machine_id].streak = 0

    def record_interruptions(self, indexes: Iterable[int], now: float) -> None:
        """An evicted or lost task spends no retry, and again avoids the machines it failed on."""
        for index in indexes:
            if task := self.tasks.get(index):
                task.ready_at = now + compute_backoff_seconds(task.failure_count)

    def restore_exclusions(self, machine_ids: Iterable[int], now: float) -> None:
        """Exclude machines for an unknown reason, and so for the longest time that a rule can."""
        self.tasks[-1] = task = TaskRetry(0, tuple(machine_ids), math.inf)  # is never placed
        self.machines.update((id, MachineFailure(failed_at=now)) for id in task.failed_machine_ids)

    def compute_exclusions(
        self, machines: Mapping[int, ModelMachine], live_tasks: LiveTasks, now: float
    ) -> tuple[int, ...]:
        """The sorted ids of the machines that the job must avoid. Drops expired failures first."""
        expiry = now - EXCLUSION_SECONDS
        for id in [id for id, machine in self.machines.items() if machine.failed_at <= expiry]:
            del self.machines[id]
        failing_ids = self._find_failing_machines(live_tasks, now)
        avoided_ids = self._find_avoided_machines(now)
        if not (failing_ids or avoided_ids):
            return ()

        required_slots = self.job.count if self.job.gang else 1
        row_limit = 2 * (len(failing_ids) + len(avoided_ids)) + required_slots
        candidates = list(islice(self._find_candidate_machines(machines), row_limit))
        failing_ids = failing_ids[: len(candidates) // 2]
        # The first of these sets that leaves the job somewhere to run.
        for ids in ({*failing_ids, *avoided_ids}, {*failing_ids}):
            if sum(slot_count for id, slot_count in candidates if id not in ids) >= required_slots:
                return tuple(sorted(ids))
        return ()

    def _find_avoided_machines(self, now: float) -> set[int]:
        waiting = (
            task.failed_machine_ids
            for index, task in self.tasks.items()
            if index not in self.job.placements and task.ready_at > now - RETRY_WAIT_SECONDS
        )
        retries = islice(filter(None, waiting), _WAITING_RETRIES_MAX)
        return {id for ids in retries for id in ids if id in self.machines}

    def _find_failing_machines(self, live_tasks: LiveTasks, now: float) -> list[int]:
        """Those whose streak is unlikely at the job's failure rate elsewhere, longest first."""
        streaks = {
            id: machine.streak for id, machine in self.machines.items() if machine.streak > 1
        }
        if not streaks:
            return []
        longest_seconds = max(self.machines[id].longest_run_seconds for id in streaks)
        started_before = now - max(2 * longest_seconds, 2)
        passing_ids = [id for id, started_at in live_tasks if started_at < started_before]
        pass_count = len(self.job.finished) - self.failed_task_count + len(passing_ids)
        if not pass_count:
            return []
        failure_count = self.failed_attempt_count - sum(streaks.values())
        attempt_count = pass_count + failure_count
        log_failure_rate = math.log((failure_count + 1) / (attempt_count + 2))
        # By chance, a job of this size would show such a streak less than once in 20 runs.
        failing_ids = [
            id
            for id in streaks.keys() - passing_ids
            if math.log(20 * attempt_count) + streaks[id] * log_failure_rate < 0
        ]
        return sorted(failing_ids, key=lambda id: (-streaks[id], id))

    def _find_candidate_machines(
        self, machines: Mapping[int, ModelMachine]
    ) -> Iterator[tuple[int, int]]:
        """Each machine's id and its slot count once the job's batch tasks have ended, if not 0."""
        job, shape, is_batch = self.job, self.job.shape, self.kind == "batch"
        is_exclusive = bool(job.max_per) or any(
            name.startswith("port:") and name != DYNAMIC_PORTS for name, _ in shape.counters
        )
        occupied_ids = set(job.placements.values() if is_exclusive and not is_batch else ())
        names = (PRODUCTION_CPU, PRODUCTION_MEMORY) if shape.production else (CPU, MEMORY)
        sizes = list(zip(names, shape[:2], strict=True))
        counters = [*shape.counters, *([(GPU, shape.gpu_millis)] if shape.gpu_millis else [])]
        for id, machine in machines.items():
            if machine.ready and machine.may_run(shape) and id not in occupied_ids:
                get_available = machine.capacity if is_batch else machine.free
                slot_count = min(
                    *(get_available(name) // amount for name, amount in sizes),
                    *(machine.capacity(name) // amount for name, amount in counters),
                )
                if slot_count > 0:
                    yield id, 1 if is_exclusive and job.gang else slot_count
