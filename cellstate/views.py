"""What the API answers with, the client returns and `--json` prints.

These records change by the rule in `wire`. Each enumeration admits any `str`, so that a client
can decode a value that a later server added.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from cellsched.cellstate.words import count_of

REQUEST_BYTES_MAX = 64 << 20
SECRET_BYTES_MAX = 32 << 10
WEB_PATH = "/ui"

Action = Literal["created", "replaced", "updated", "unchanged", "scheduled"] | str


@dataclass(frozen=True)
class Resources:
    cpu_millis: int
    memory_bytes: int


@dataclass(frozen=True)
class Peak:
    cpu_millis: int | None
    """Unknown for tasks that ran for less than two seconds."""
    memory_bytes: int | None


@dataclass(frozen=True)
class Submitted:
    name: str
    run: int
    """0 for a job with a schedule that has yet to run."""
    action: Action
    warning: str | None = None


@dataclass(frozen=True)
class TaskCounts:
    pending: int
    starting: int
    running: int
    succeeded: int
    failed: int


@dataclass(frozen=True)
class Rollout:
    state: Literal["rolling", "done", "paused", "rolling_back", "rolled_back"] | str
    note: str | None
    """Why the update failed."""
    deadline: datetime | None


@dataclass(frozen=True)
class Schedule:
    follows: str
    """The job with the `cron`: this one, or one that it comes after."""
    next_at: datetime | None
    skipped_at: datetime | None
    """If its last time came while a run was still active."""


@dataclass(frozen=True)
class Exclusion:
    """A machine that a job avoids, since its tasks failed there."""

    machine: str
    failure_count: int
    expires_at: datetime

    def describe(self) -> str:
        failures = count_of(self.failure_count, "failure")
        return (
            f'It avoids machine "{self.machine}" after {failures} there, '
            f"until {self.expires_at:%H:%M:%S} UTC at the latest."
        )


@dataclass(frozen=True)
class JobStatus:
    name: str
    run: int
    kind: str
    scheduler: str
    priority: int
    state: Literal["pending", "running", "succeeded", "failed", "stopped"] | str
    count: int
    tasks: TaskCounts
    resources: Resources
    labels: dict[str, str]
    submitted_at: datetime
    ended_at: datetime | None
    """Set once nothing of the job runs any more, or ever will."""
    exit_code: int | None = None
    """Once ended: 0, or the code of the lowest failed index, or 1 where that was 0."""
    stopping: int = 0
    """Of the starting and running tasks, how many have been told to stop."""
    failure: str | None = None
    """What happened to the lowest task that failed for good or waits to restart."""
    failed_task: int | None = None
    """Its index."""
    waiting: str | None = None
    """What holds its pending tasks back."""
    asks: dict[str, int] = field(default_factory=dict)
    """Per task, beyond `resources`: GPU thousandths, disk bytes, counters and ports."""
    peak: Peak | None = None
    """The most that any one of its tasks has used."""
    within: str | None = None
    reason: Literal["dependency"] | str | None = None
    healthy: int | None = None
    """Of a service: its tasks that can be found."""
    retiring: int = 0
    """Old copies of tasks that run on until their successors are healthy."""
    rollout: Rollout | None = None
    revision: str | None = None
    """Of a service: changes whenever its spec does in a way that restarts tasks."""
    schedule: Schedule | None = None
    affected: list[str] = field(default_factory=list)
    """After `stop`: the jobs taken off their schedule. After `retry`: those that will run again."""
    overlaps: int = 0
    """Tasks that were placed again although they had succeeded on a machine that was lost."""
    exclusions: list[Exclusion] = field(default_factory=list)
    """Up to 100, and only in the status of one job."""


@dataclass(frozen=True)
class Why:
    name: str
    run: int
    reasons: list[str]
    """All that holds it back, the most fundamental first. Empty if nothing does."""
    machines: int = 0
    ruled_out: dict[str, int] = field(default_factory=dict)
    """How many of the ready machines each constraint or resource would rule out by itself."""
    nearest_miss: str | None = None
    advice: str | None = None
    jobs_ahead: int = 0
    expected_start: datetime | None = None
    """By when it will have room, as the timeouts in its way tell. Jobs ahead may take it."""


@dataclass(frozen=True)
class Rehearsal:
    """What submitting a job would do just now."""

    name: str
    action: Action
    machines: dict[str, int]
    """How many of its tasks each would take."""
    evicts: list[str]
    waiting: int
    note: str | None
    stops: int = 0
    """How many of its present tasks would be stopped or replaced."""
    changes: list[str] = field(default_factory=list)
    """How its spec differs from the present one."""


@dataclass(frozen=True)
class Endpoint:
    job: str
    index: int
    host: str
    ports: dict[str, int]


@dataclass(frozen=True)
class Drain:
    machine: str
    deadline: datetime | None
    """None if it is not being drained."""
    tasks: int
    """How many are still there."""
    blockers: list[str]


@dataclass(frozen=True)
class Secret:
    name: str
    set_at: datetime


@dataclass(frozen=True)
class QuotaStatus:
    team: str
    """ "*" for the counters that the whole cell shares."""
    band: str
    weight: float | None
    granted: bool
    limits: dict[str, int]
    used: dict[str, int]


@dataclass(frozen=True)
class TaskAttempt:
    index: int
    attempt: int
    machine: str
    state: (
        Literal["starting", "running", "stopping", "succeeded", "failed", "stopped", "lost"] | str
    )
    exit_code: int | None
    reason: str | None
    message: str | None
    placed_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    usage: Resources | None
    """While it runs: the latest sample."""
    cpu_seconds: float | None
    memory_peak_bytes: int | None
    gpus: list[int]
    """While it is live, as are `ports`."""
    ports: dict[str, int]


@dataclass(frozen=True)
class LogPart:
    offset: int
    """Past the offset asked for, if the cap has dropped what lay between."""
    base64: str
    missing: str | None = None
    """Set when this is the copy in the cell, and that is not all."""


@dataclass(frozen=True)
class MachineStatus:
    name: str
    state: Literal["ready", "away", "lost"] | str
    """Away: its agent has hung up. It keeps its tasks, and takes no more, until its lease ends."""
    kind: Literal["real", "fake", "passive"] | str
    capacity: Resources
    used: Resources
    """What its tasks are charged: their requests, less what has been reclaimed."""
    usage: Resources | None
    """The latest sample of the whole host."""
    labels: dict[str, str]
    seen_at: datetime | None
    counters: dict[str, int]
    """Its disk in bytes, its GPUs in thousandths, and the counters that it declared."""
    counters_used: dict[str, int]
    reserved_for: int
    """How many waiting tasks it keeps room for."""
    drain_deadline: datetime | None
    excluded_by: int = 0
    """How many jobs avoid it, and until when at the latest."""
    excluded_until: datetime | None = None
    problem: str | None = None
    """Why it is away although its agent is connected."""


@dataclass(frozen=True)
class SchedulerStatus:
    name: str
    policy: str | None
    replicas: int
    """Those heard from in the last seconds. One that is deep in thought is not."""
    waiting_jobs: int
    errors: int
    last_error: str | None


@dataclass(frozen=True)
class Event:
    at: datetime
    event: str
    job: str | None
    run: int | None
    index: int | None
    attempt: int | None
    machine: str | None
    detail: str | None
    by: str | None = None
    """Who asked for it: a token's name, or else an OS user and a database role."""


@dataclass(frozen=True)
class SchedulerStats:
    """Defined in docs/metrics.md. What is undefined is None, never 0."""

    scheduler: str
    tasks_placed: int
    tasks_evicted: int
    transactions: int
    conflicted: int
    conflict_fraction: float | None
    conflict_rate: float | None
    claims_rejected: float | None
    busyness: float | None
    wait_seconds: float | None
    placed_seconds: float | None
    decide_seconds: float | None
    unplaced: int
    utilization: float | None
    packing: float | None
    claims_repaired: float | None = None
    repair_seconds: float | None = None
    bounded_slowdown: float | None = None


@dataclass(frozen=True)
class Finding:
    check: str
    problem: str | None = None
    remedy: str | None = None

    @classmethod
    def of(cls, check: str, problem: object, remedy: str) -> Finding:
        return cls(check, str(problem), remedy) if problem else cls(check)


@dataclass(frozen=True)
class Invariant:
    name: str
    violations: list[str]
