"""The commit rules in memory, and their specification.

`sql/judge.sql` is the same logic for a live cell. A property test feeds both the same histories
and requires the same verdicts and the same state.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from cellsched.cellstate.bands import evicts_below
from cellsched.cellstate.quotas import Quotas
from cellsched.cellstate.records import Commit, Conflicts, Job, Reservation, Transaction, Verdict
from cellsched.cellstate.shape import (
    CPU,
    GPU,
    MEMORY,
    PRODUCTION_CPU,
    PRODUCTION_MEMORY,
    WHOLE_GPU,
    Counters,
    Shape,
    devices_among,
    devices_in,
    implied_amount,
    satisfies,
)

RESERVATIONS_PER_SCHEDULER_MAX = 16

Task = tuple[int, int]
"""A job's id and an index."""


@dataclass(slots=True)
class ModelMachine:
    cpu_millis: int
    memory_bytes: int
    labels: Mapping[str, str]
    counters: Mapping[str, int]
    fake: bool = False
    ready: bool = True
    version: int = 1
    cpu_used_millis: int = 0
    memory_used_bytes: int = 0
    others_used: dict[str, int] | None = None
    capabilities: Sequence[str] = ()

    def capacity(self, name: str) -> int:
        if name in (CPU, PRODUCTION_CPU):
            return self.cpu_millis
        if name in (MEMORY, PRODUCTION_MEMORY):
            return self.memory_bytes
        if name == GPU:
            return WHOLE_GPU * len(devices_among(self.counters))
        return self.counters.get(name, implied_amount(name))

    def free(self, name: str) -> int:
        used = {CPU: self.cpu_used_millis, MEMORY: self.memory_used_bytes}
        return self.capacity(name) - used.get(name, (self.others_used or {}).get(name, 0))

    def charge(self, amounts: Mapping[str, int], times: int = 1) -> None:
        self.cpu_used_millis += times * amounts.get(CPU, 0)
        self.memory_used_bytes += times * amounts.get(MEMORY, 0)
        for name in amounts.keys() - {CPU, MEMORY}:
            used = self.others_used = self.others_used or {}
            used[name] = used.get(name, 0) + times * amounts[name]

    def may_run(self, shape: Shape) -> bool:
        return (
            self.fake == shape.simulated
            and satisfies(self.labels, shape.constraints)
            and all(name in self.capabilities for name in shape.capabilities)
        )


@dataclass(slots=True)
class ModelJob:
    scheduler: str
    shape: Shape
    count: int
    priority: int = 100
    team: str = "default"
    gang: bool = False
    max_per: Counters = ()
    longest_seconds: float = math.inf
    version: int = 1
    stopped: bool = False
    placements: dict[int, int] = field(default_factory=dict)
    """The machine of each live task."""
    charges: dict[int, dict[str, int]] = field(default_factory=dict)
    """What a live task holds there, if not just its CPU and memory; nothing, once evicted."""
    finished: set[int] = field(default_factory=set)
    priority_boost: int = 0

    def may_evict(self, victim: ModelJob) -> bool:
        if (victim.team, victim.priority) == (self.team, self.priority):
            return victim.priority_boost < self.priority_boost
        return victim.priority < evicts_below(self.priority)

    @classmethod
    def of(cls, job: Job) -> ModelJob:
        return cls(
            job.scheduler, job.shape, job.count, job.priority, job.team, job.gang, job.max_per,
            job.longest_seconds, job.version, priority_boost=job.priority_boost,
        )  # fmt: skip

    def charge_of(self, index: int) -> dict[str, int]:
        return self.charges[index] if index in self.charges else self.shape.needs()


@dataclass
class ModelCell:
    machines: dict[int, ModelMachine] = field(default_factory=dict)
    jobs: dict[int, ModelJob] = field(default_factory=dict)
    quotas: Quotas = field(default_factory=Quotas)
    reservations: dict[int, Reservation] = field(default_factory=dict)
    now: float = 0.0
    evicted: dict[Task, dict[str, int]] = field(default_factory=dict)
    """The victims of the last commit, with what each held."""
    _serials: Iterator[int] = field(default_factory=itertools.count)

    def commit(
        self,
        scheduler: str,
        transactions: Sequence[Transaction],
        conflicts: Conflicts = Conflicts.FIT,
        mode: Commit = Commit.INCREMENTAL,
    ) -> list[list[Verdict]]:
        """Decide claim by claim, in order. Returns each transaction's verdicts."""
        outcomes, self.evicted = [], {}
        changed: set[int] = set()
        for transaction in transactions:
            job, size = self.jobs.get(transaction.job_id), len(transaction.tasks)
            if transaction.reservation:
                self._reserve(scheduler, transaction.job_version, transaction.reservation)
                verdicts = []
            elif job is None or job.version != transaction.job_version or job.stopped:
                verdicts = [Verdict.JOB_CHANGED] * size
            elif job.scheduler != scheduler or (job.gang and size != job.count):
                verdicts = [Verdict.INVALID] * size
            else:
                evicted_before = len(self.evicted)
                verdicts, placed = self._place(job, transaction, conflicts is Conflicts.VERSION)
                if self.quotas.free:
                    self.quotas.charge(job.team, job.priority, job.shape, len(placed))
                if len(placed) < size and (job.gang or mode is Commit.ATOMIC):
                    self.release(transaction.job_id, placed, finished=False)
                    while len(self.evicted) > evicted_before:
                        self._recharge(*self.evicted.popitem())
                    verdicts = [Verdict.ABORTED if v is Verdict.PLACED else v for v in verdicts]
                elif placed:
                    changed.update(placed.values())
                    self.reservations.pop(transaction.job_id, None)
            outcomes.append(verdicts)

        if conflicts is Conflicts.FIT and mode is Commit.INCREMENTAL:
            for transaction, verdicts in zip(transactions, outcomes, strict=True):
                if transaction.fallbacks and Verdict.CONFLICT in verdicts:
                    changed.update(self._fall_back(transaction, verdicts))

        # Only now, so that claims in one call never conflict with each other's versions.
        for machine_id in changed:
            self.machines[machine_id].version += 1
        return outcomes

    def _fall_back(self, claims: Transaction, verdicts: list[Verdict]) -> Collection[int]:
        """Moves the claims that lost a race, in place. Returns the machines that they went to."""
        job = self.jobs[claims.job_id]
        if job.gang or job.shape.gpu_millis:
            return ()
        lost = [at for at, verdict in enumerate(verdicts) if verdict is Verdict.CONFLICT]
        tries = list(itertools.product(lost, claims.fallbacks))
        tasks, machine_ids = [claims.tasks[at] for at, _ in tries], [id for _, id in tries]
        extra = Transaction(claims.job_id, job.version, tasks, machine_ids, [0] * len(tries))
        outcomes, placed = self._place(job, extra, check_versions=False)
        for (at, machine_id), outcome in zip(tries, outcomes, strict=True):
            if outcome is Verdict.PLACED:
                claims.machine_ids[at], verdicts[at] = machine_id, outcome
        if placed:
            claims.repaired = min(claims.repaired + len(placed), len(claims.tasks))
            self.quotas.charge(job.team, job.priority, job.shape, len(placed))
            self.reservations.pop(claims.job_id, None)
        return placed.values()

    def _place(
        self, job: ModelJob, claims: Transaction, check_versions: bool
    ) -> tuple[list[Verdict], dict[int, int]]:
        """The verdicts, and the machine of each task that was placed."""
        shape, placements, finished, machines = (
            job.shape,
            job.placements,
            job.finished,
            self.machines,
        )
        cpu_millis, memory_bytes, constraints, simulated, production, gpu, counters = shape[:7]
        excluded_ids = shape.excluded_machine_ids
        is_selective = constraints or shape.capabilities
        has_rules = (
            production or gpu or counters or job.max_per or claims.victims or self.reservations
        )
        gpus = (claims.gpus or [0] * len(claims.tasks)) if gpu or claims.gpus else None
        allowed = self.quotas.allows(job.team, job.priority, shape)
        verdicts: list[Verdict] = []
        placed: dict[int, int] = {}
        accepted = Verdict.PLACED  # an enum's members are slow to reach
        for index, machine_id, version_seen in zip(
            claims.tasks, claims.machine_ids, claims.machine_versions, strict=True
        ):
            machine, verdict = machines.get(machine_id), None
            if not 0 <= index < job.count or (
                gpus and gpus[len(verdicts)].bit_count() != shape.gpu_count
            ):
                verdict = Verdict.INVALID
            elif index in placements or index in finished:
                verdict = Verdict.ALREADY_PLACED
            elif not allowed:
                verdict = Verdict.QUOTA
            elif machine is None or not machine.ready:
                verdict = Verdict.MACHINE_NOT_READY
            elif check_versions and machine.version != version_seen:
                verdict = Verdict.CONFLICT
            elif (
                machine.fake != simulated
                or (is_selective and not machine.may_run(shape))
                or machine_id in excluded_ids
            ):
                pass
            elif has_rules:
                devices = devices_in(gpus[len(verdicts)]) if gpus else []
                verdict = self._admit(job, claims, index, machine_id, devices)
            elif (cpu := machine.cpu_used_millis + cpu_millis) <= machine.cpu_millis and (
                memory := machine.memory_used_bytes + memory_bytes
            ) <= machine.memory_bytes:
                verdict, machine.cpu_used_millis, machine.memory_used_bytes = accepted, cpu, memory

            if verdict is accepted:
                placements[index] = placed[index] = machine_id
                allowed -= 1
            elif verdict is None:
                # A machine that cannot take the task is a lost race only if it has changed.
                has_changed = self.machines[machine_id].version != version_seen
                verdict = Verdict.CONFLICT if has_changed else Verdict.INVALID
            verdicts.append(verdict)
        return verdicts, placed

    def _admit(
        self, job: ModelJob, claims: Transaction, index: int, machine_id: int, devices: list[int]
    ) -> Verdict | None:
        """Charges the machine if the verdict is `PLACED`. None if it has no room."""
        machine, needs = self.machines[machine_id], job.shape.needs(devices)
        for key, most in job.max_per:
            domains = [self._domain(key, id) for id in job.placements.values()]
            if domains.count(self._domain(key, machine_id)) >= most:
                return Verdict.MAX_PER

        kept, own = Counter[str](), self.reservations.get(claims.job_id)
        for each in self.reservations.values():
            if each.binds(job.priority, self.now + job.longest_seconds, own):
                for _ in range(each.machine_ids.count(machine_id)):
                    kept.update(each.keeps(devices))
        short = {name: amount - machine.free(name) for name, amount in needs.items()}

        # Victims go in the order named, and only as far as this claim needs.
        ousted: dict[Task, dict[str, int]] = {}
        for task in claims.victims:
            if all(amount + kept[name] <= 0 for name, amount in short.items()):
                break
            victim = self.jobs.get(task[0])
            if victim and victim.placements.get(task[1]) == machine_id and task not in ousted:
                held = victim.charge_of(task[1])
                if held and job.may_evict(victim):
                    ousted[task] = held
                    short = {name: amount - held.get(name, 0) for name, amount in short.items()}
        if max(short.values()) > 0:
            return None
        if any(amount + kept[name] > 0 for name, amount in short.items()):
            return Verdict.RESERVED

        for task in ousted:
            self._recharge(task, {})
        self.evicted |= ousted
        job.charges[index] = needs
        machine.charge(needs)
        return Verdict.PLACED

    def _domain(self, key: str, machine_id: int) -> object:
        return machine_id if key == "machine" else self.machines[machine_id].labels.get(key)

    def _recharge(self, task: Task, amounts: dict[str, int]) -> None:
        job = self.jobs[task[0]]
        machine = self.machines[job.placements[task[1]]]
        machine.charge(job.charge_of(task[1]), -1)
        machine.charge(amounts)
        job.charges[task[1]] = amounts

    def _reserve(self, scheduler: str, job_version: int, wanted: Reservation) -> None:
        job, size = self.jobs.get(wanted.job_id), len(wanted.machine_ids)
        if job is None or job.scheduler != scheduler:
            return
        before = self.reservations.get(wanted.job_id)
        peers = sum(self.jobs[id].scheduler == scheduler for id in self.reservations) - bool(before)
        if not size:
            self.reservations.pop(wanted.job_id, None)
        elif (
            job.version == job_version
            and not job.stopped
            and size == (job.count if job.gang else 1)
            and size <= job.count - sum(i < job.count for i in (*job.placements, *job.finished))
            and size <= self._quota_to_reserve(wanted.job_id)
            and peers < RESERVATIONS_PER_SCHEDULER_MAX
            and all(
                self._could_hold(job.shape, *each) for each in Counter(wanted.machine_ids).items()
            )
        ):
            serial = before.serial if before else next(self._serials)
            self.reservations[wanted.job_id] = wanted._replace(
                priority=job.priority, shape=job.shape, serial=serial
            )

    def _quota_to_reserve(self, job_id: int) -> int:
        job, quotas = self.jobs[job_id], replace(self.quotas, free=deepcopy(self.quotas.free))
        for id, other in self.reservations.items():
            if id != job_id and self.jobs[id].team == job.team:
                quotas.charge(job.team, other.priority, other.shape, len(other.machine_ids))
        return quotas.allows(job.team, job.priority, job.shape)

    def _could_hold(self, shape: Shape, machine_id: int, tasks: int) -> bool:
        machine = self.machines.get(machine_id)
        if machine is None or not machine.ready or not machine.may_run(shape):
            return False
        if machine_id in shape.excluded_machine_ids:
            return False
        needs = shape.needs() | {GPU: shape.gpu_millis}
        return all(tasks * amount <= machine.capacity(name) for name, amount in needs.items())

    def set_exclusions(self, job_id: int, machine_ids: tuple[int, ...]) -> None:
        """Plans and reservations that were made with the previous exclusions become invalid."""
        job = self.jobs[job_id]
        job.shape = job.shape._replace(excluded_machine_ids=machine_ids)
        job.version += 1
        self.reservations.pop(job_id, None)

    def estimate(self, task: Task, cpu_millis: int, memory_bytes: int) -> None:
        """Charge a task what it is thought to need. Production's own sums stay as they are."""
        job = self.jobs[task[0]]
        if before := job.charge_of(task[1]):
            estimates = {
                CPU: min(max(cpu_millis, 1), job.shape.cpu_millis),
                MEMORY: min(max(memory_bytes, 1), job.shape.memory_bytes),
            }
            self._recharge(task, before | estimates)
            grew = any(amount > before[name] for name, amount in estimates.items())
            self.machines[job.placements[task[1]]].version += grew

    def release(self, job_id: int, indexes: Collection[int], *, finished: bool) -> None:
        """End some tasks' placements. Freeing room spoils no plan, so it moves no version."""
        job = self.jobs[job_id]
        machines, placements, charges = self.machines, job.placements, job.charges
        cpu_millis, memory_bytes = job.shape[:2]
        for index in indexes:
            machine = machines[placements.pop(index)]
            if charges and index in charges:
                machine.charge(job.charges.pop(index), -1)
            else:
                machine.cpu_used_millis -= cpu_millis
                machine.memory_used_bytes -= memory_bytes
        if self.quotas.free:
            self.quotas.charge(job.team, job.priority, job.shape, -len(indexes))
        if finished:
            job.finished.update(indexes)
