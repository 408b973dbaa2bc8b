"""What passes between a scheduler and the cell: jobs, transactions, reservations and verdicts."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from cellsched.cellstate.bands import evicts_below
from cellsched.cellstate.shape import Constraints, Counters, Shape, gpu_counters

SAMPLE_MACHINES, HOME_BIAS, FALLBACKS = 256, 0.1, 4
"""What a live scheduler's shortlist is made with, unless it is told otherwise."""


@dataclass(slots=True)  # frozen, it would take three times as long to build
class Job:
    """A job as schedulers see it, without its command and environment. Do not change it."""

    id: int
    name: str
    shape: Shape
    tasks: Sequence[int]
    """The indices that wait for this scheduler, lowest first; of a large job, the first 1,000."""
    count: int = 1
    pending: int = 1
    """How many tasks wait in all."""
    version: int = 1
    team: str = "default"
    kind: str = "batch"
    scheduler: str = "batch"
    priority: int = 100
    submitted_at: float = 0.0
    timeout_seconds: float | None = None
    grace_seconds: float = 0.0
    gang: bool = False
    """All of its tasks are placed in one transaction, or none."""
    prefer: Constraints = ()
    spread: str | None = None
    max_per: Counters = ()
    """The most tasks that may share a value of a label, or a "machine"."""
    image_key: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    hints: Mapping[str, Any] = field(default_factory=dict)
    machine_ids: Sequence[int] = ()
    """Where its live tasks are, one entry each. See `Scheduler.sees_all_jobs`."""
    priority_boost: int = 0
    """What its owner asked for beyond `priority`, which counts only within its team."""

    @property
    def cpu_millis(self) -> int:
        return self.shape.cpu_millis

    @property
    def memory_bytes(self) -> int:
        return self.shape.memory_bytes

    @property
    def gpu_millis(self) -> int:
        return self.shape.gpu_millis

    @property
    def longest_seconds(self) -> float:
        """How long one of its tasks can hold a machine's room."""
        if self.timeout_seconds is None or self.kind != "batch":
            return math.inf
        return self.timeout_seconds + self.grace_seconds

    @property
    def victim_priority_limit(self) -> int:
        """It can evict no task of this priority or above."""
        return evicts_below(self.priority) + (self.priority_boost > 0)

    @property
    def likeness(self) -> Hashable:
        """Equal for jobs of which, if one finds no room, none does."""
        unlike = self.id if self.gang or self.max_per else None
        return (
            self.priority,
            self.priority_boost,
            self.team,
            self.shape,
            self.longest_seconds,
            unlike,
        )


class Machine(NamedTuple):
    """The part of a machine that changes only when it registers."""

    id: int
    name: str
    cpu_millis: int
    memory_bytes: int
    labels: Mapping[str, str]
    fake: bool = False
    counters: Mapping[str, int] = {}
    capabilities: Sequence[str] = ()


class Reservation(NamedTuple):
    """Room kept for a waiting job, until it places a task."""

    job_id: int
    priority: int
    shape: Shape
    machine_ids: tuple[int, ...]
    """One entry for its next task, or one for each member of a gang."""
    start: float | None = None
    """By when the tasks in its way will have ended, if their timeouts tell."""
    serial: float = 2.0**62

    def binds(self, priority: int, ends_by: float, own: Reservation | None) -> bool:
        """Whether a task must leave this room alone. `own` is its job's reservation."""
        outranks = (self.priority, -self.serial) > (priority, -own.serial if own else -math.inf)
        return outranks and (self.start is None or ends_by > self.start)

    def keeps(self, devices: Iterable[int]) -> dict[str, int]:
        """For each of its tasks. Which devices it will take is not known, so all are kept."""
        return self.shape.needs() | gpu_counters(devices if self.shape.gpu_millis else ())


class Conflicts(StrEnum):
    FIT = "fit"
    VERSION = "version"


class Commit(StrEnum):
    INCREMENTAL = "incremental"
    ATOMIC = "atomic"


class Verdict(StrEnum):
    """What the cell made of one claim."""

    PLACED = "placed"
    CONFLICT = "conflict"
    """Lost a race: the machine changed after the scheduler saw it."""
    INVALID = "invalid"
    """Wrong even on the snapshot that it was made from."""
    JOB_CHANGED = "job_changed"
    ALREADY_PLACED = "already_placed"
    MACHINE_NOT_READY = "machine_not_ready"
    QUOTA = "quota"
    """Past the team's quota or a counter of the whole cell, or in a band that was not granted."""
    MAX_PER = "max_per"
    RESERVED = "reserved"
    """It fits, but only in room that is kept for another job."""
    ABORTED = "aborted"
    """Sound, but part of an atomic transaction that failed."""


@dataclass(slots=True)
class Transaction:
    """One job's claims, as parallel lists: each task, its machine, and the version seen."""

    job_id: int
    job_version: int
    tasks: list[int] = field(default_factory=list)
    machine_ids: list[int] = field(default_factory=list)
    machine_versions: list[int] = field(default_factory=list)
    decide_seconds: float = 0.0
    gpus: Sequence[int] = ()
    """For a job that asks for GPUs: each claim's devices, a bit for each."""
    victims: Sequence[tuple[int, int]] = ()
    """Job ids and indices. Each is evicted, in this order, only if a claim needs its room."""
    reservation: Reservation | None = None
    """In place of claims: replaces the job's reservation, or without machines releases it."""
    fallbacks: Sequence[int] = ()
    """Machines, in order, for any claim that loses a race. Not for gangs, GPUs or strict modes."""
    repaired: int = 0
    """How many of the claims were moved, having lost their room while the policy thought."""
    repair_seconds: float = 0.0
