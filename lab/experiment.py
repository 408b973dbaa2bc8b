"""One point of an experiment, as its file describes it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from cellsched.cellstate.errors import suggestion
from cellsched.cellstate.records import Commit, Conflicts
from cellsched.cellstate.resources import CounterAmounts, Limits
from cellsched.cellstate.shape import GPUS_MAX
from cellsched.cellstate.spec import TASKS_MAX, Choices, Hints, MaxPer, Priority
from cellsched.cellstate.validation import (
    CpuMillis,
    GpuMillis,
    Label,
    MemoryBytes,
    Model,
    Name,
    Seconds,
)
from cellsched.schedulers import Scheduler

MACHINES_MAX = 1_000_000

TraceFormat = Literal["swf", "google-2011", "openb", "sacct", "csv"]


def anchor(path: Path, directory: Path) -> Path:
    return (directory / path.expanduser()).resolve()


def anchor_policy(policy: Any, directory: Path) -> Any:
    file, _, name = policy.rpartition(":") if isinstance(policy, str) else ("", "", "")
    return f"{anchor(Path(file), directory)}:{name}" if file.endswith(".py") else policy


def _policy(policy: Any, info: ValidationInfo) -> Any:
    if not isinstance(policy, str) and not (
        isinstance(policy, type) and issubclass(policy, Scheduler)
    ):
        raise ValueError("give a policy's name, file.py:Class, or a subclass of Scheduler.")
    return anchor_policy(policy, Path(info.context or ""))


# The context of a validation is the experiment's directory.
File = Annotated[Path, AfterValidator(lambda path, info: anchor(path, info.context))]
Policy = Annotated[str | type[Scheduler], PlainValidator(_policy)]
Count = Annotated[float, Field(gt=0, le=TASKS_MAX)]


class Draw[Value](Model):
    """`{choice: [...], weights: [...]}`, or a bare value."""

    choice: list[Value] = Field(min_length=1)
    weights: list[Annotated[float, Field(ge=0)]] | None = None
    _is_bare: bool = PrivateAttr(False)

    @model_validator(mode="wrap")
    @classmethod
    def _from_bare(cls, data: Any, validate: Any) -> Any:
        if isinstance(data, list):
            raise ValueError("write a mix as {choice: [...], weights: [...]}.")
        draw = validate(data if isinstance(data, dict) else {"choice": [data]})
        draw._is_bare = not isinstance(data, dict)
        if draw.weights is not None and (
            len(draw.weights) != len(draw.choice) or not any(draw.weights)
        ):
            raise ValueError("give one weight for each choice, not all of them 0.")
        return draw

    @property
    def _odds(self) -> NDArray[np.float64]:
        weights = np.array(self.weights or [1.0] * len(self.choice))
        return np.divide(weights, weights.sum())

    @property
    def mean(self) -> float:
        return float(np.dot(self._odds, np.array(self.choice)))

    def sample(self, rng: np.random.Generator, size: int) -> NDArray[Any]:
        """A bare value is a constant."""
        return rng.choice(np.array(self.choice), size, p=self._odds)

    def sample_around(self, rng: np.random.Generator, size: int) -> NDArray[Any]:
        """A bare value is the mean of an exponential distribution."""
        return rng.exponential(self.mean, size) if self._is_bare else self.sample(rng, size)


def _default(value: str) -> Any:
    return Field(default=value, validate_default=True)


class TaskFailureSpec(Model):
    """How the task attempts on a machine, or those of a workload, fail."""

    task_failure_probability: float = Field(0.0, ge=0, le=1)
    time_to_failure: Draw[Seconds] = _default("1s")


class MachineKind(TaskFailureSpec):
    cpu: Draw[CpuMillis] = _default("4")
    memory: Draw[MemoryBytes] = _default("16Gi")
    gpus: int = Field(0, ge=0, le=GPUS_MAX)
    counters: CounterAmounts = Field(default_factory=dict)
    labels: dict[Label, Draw[Label]] = Field(default_factory=dict)


class MachineGroup(MachineKind):
    count: int = Field(ge=1, le=MACHINES_MAX)


class Prefill(Model):
    count: int = Field(ge=0, le=10 * TASKS_MAX)
    cpu: Draw[CpuMillis] = _default("1")
    memory: Draw[MemoryBytes] = _default("1Gi")


class Process(Model):
    """Something that happens again and again, and lasts a while."""

    interarrival: Draw[Seconds]
    duration: Draw[Seconds]

    @model_validator(mode="after")
    def _takes_time(self) -> Self:
        if not self.interarrival.mean:
            raise ValueError('"interarrival" must be more than 0s on average.')
        return self


class CellSpec(MachineKind):
    machines: int | None = Field(None, ge=1, le=MACHINES_MAX)
    groups: list[MachineGroup] | None = Field(None, min_length=1)
    trace: File | None = None
    format: Literal["swf", "google-2011", "openb"] | None = None
    snapshot: File | None = None
    duration: Draw[Seconds] | None = None
    """Of a snapshot's batch tasks, which it cannot know."""
    prefill: Prefill | None = None
    failures: Process | None = None
    pool: CounterAmounts = Field(default_factory=dict)
    """Counters that the whole cell shares."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        companions = {
            "machines": set(MachineKind.model_fields),
            "groups": set(),
            "trace": {"format"},
            "snapshot": {"duration"},
        }
        sources = [key for key in companions if getattr(self, key)]
        if len(sources) != 1:
            raise ValueError(f"give exactly one of: {', '.join(companions)}.")
        if self.trace and not self.format:
            raise ValueError('a "trace" needs its "format": swf, google-2011 or openb.')
        for source, keys in companions.items():
            if source != sources[0] and (strays := keys & self.model_fields_set):
                raise ValueError(f'"{min(strays)}" goes with "{source}". Remove it.')
        return self


class Workload(TaskFailureSpec):
    scheduler: Name | None = None
    team: Name = "default"
    retries: int | None = Field(None, ge=0, le=1000)
    """None means what a job file says, or else 0."""


class Synthetic(Workload, Process):
    tasks: Draw[Count] = Field(default={"choice": [1]}, validate_default=True)
    cpu: Draw[CpuMillis] = _default("1")
    memory: Draw[MemoryBytes] = _default("1Gi")
    gpu: Draw[GpuMillis] = _default("0")
    counters: CounterAmounts = Field(default_factory=dict)
    usage: float = Field(1.0, gt=0, le=1)
    """The share of its CPU and memory that a task really uses."""
    kind: Literal["batch", "service"] = "batch"
    gang: bool = False
    timeout_seconds: Seconds | None = Field(None, validation_alias="timeout")
    priority: Priority = 100
    constraints: dict[Label, Choices] = Field(default_factory=dict)
    prefer: dict[Label, Choices] = Field(default_factory=dict)
    spread: Label | None = None
    max_per: MaxPer = Field(default_factory=dict)
    hints: Hints = Field(default_factory=dict)


class Traced(Workload):
    trace: File
    format: TraceFormat
    start: Seconds = 0.0
    end: Seconds | None = None
    speedup: float = Field(1.0, gt=0)
    scale: float = Field(1.0, gt=0, le=1000)
    only: Literal["batch", "service"] | None = None


class FromFile(Workload):
    jobs: File
    duration: Draw[Seconds] | None = None


def _workload(data: object, info: ValidationInfo) -> object:
    keys = data if isinstance(data, dict) else ()
    kind = (
        Traced if "trace" in keys or "format" in keys else FromFile if "jobs" in keys else Synthetic
    )
    return kind.model_validate(data, context=info.context)


class SchedulerSpec(Model):
    policy: Policy = "random-fit"
    options: dict[str, Any] = Field(default_factory=dict)
    replicas: int = Field(1, ge=1, le=1024)
    job_time: Annotated[
        Seconds | None, BeforeValidator(lambda t: None if t == "measured" else t)
    ] = 0.1
    """None charges the policy's real time."""
    task_time: Seconds = 0.005
    repair_time: Seconds = 0.005
    """From looking at the cell again until the commit, if no claim has to be moved."""
    share: float = Field(1.0, gt=0)

    sections = ("options", "job_time")

    @model_validator(mode="after")
    def _measured_means_only_that(self) -> Self:
        if self.job_time is None and "task_time" not in self.model_fields_set:
            self.task_time = 0
        return self


class TeamSpec(Model):
    weight: float = Field(1.0, ge=0, le=1e6)
    quota: dict[Literal["best-effort", "batch", "production", "monitoring"], Limits] = Field(
        default_factory=dict
    )


class Experiment(Model):
    cell: CellSpec
    workloads: dict[Name, Annotated[Synthetic | Traced | FromFile, BeforeValidator(_workload)]] = (
        Field(default_factory=dict)
    )
    schedulers: dict[Name, Annotated[SchedulerSpec, BeforeValidator(lambda s: s or {})]] = Field(
        min_length=1
    )
    teams: dict[Name, TeamSpec] = Field(default_factory=dict)
    architecture: Literal["omega", "monolithic", "partitioned", "two-level"] = "omega"
    conflicts: Conflicts = Conflicts.FIT
    commit: Commit = Commit.INCREMENTAL
    sample: int = Field(0, ge=0, le=MACHINES_MAX)
    home_bias: float = Field(0, ge=0, le=1)
    fallbacks: int = Field(0, ge=0, le=16)
    repair: bool = False
    reservations: bool = False
    patience: Literal["paper", "endless"] | None = None
    duration: Seconds | None = None
    warmup: Seconds = 0.0
    seeds: int = Field(10, ge=1, le=10_000)
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)

    sections = ("workloads", "teams", "sweep")

    def list_failure_specs(self) -> list[TaskFailureSpec]:
        return [self.cell, *(self.cell.groups or ()), *self.workloads.values()]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, workload in self.workloads.items():
            workload.scheduler = workload.scheduler or name
            if workload.scheduler not in self.schedulers:
                raise ValueError(
                    f'workload "{name}" has no scheduler "{workload.scheduler}". '
                    f"{suggestion(workload.scheduler, self.schedulers)} Name it with `scheduler:`."
                )
        synthetic = [isinstance(each, Synthetic) for each in self.workloads.values()]
        if not synthetic and not self.cell.snapshot:
            raise ValueError('"workloads" is missing. Add one.')
        if self.duration is None and (any(synthetic) or self.cell.failures):
            raise ValueError('"duration" is missing. Add one, such as: duration: 1h')
        if self.duration is not None and self.warmup >= self.duration:
            raise ValueError('"duration" must be longer than "warmup".')
        replays = self.cell.snapshot or not all(synthetic)
        self.patience = self.patience or ("endless" if replays or self.reservations else "paper")
        return self
