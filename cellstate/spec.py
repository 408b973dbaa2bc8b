"""A job as its owner describes it."""

import json
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    computed_field,
    model_validator,
)

from cellsched.cellstate.attempts import DEFAULT_UMASK
from cellsched.cellstate.bands import PRIORITIES, PRIORITY_MAX
from cellsched.cellstate.errors import InputError, suggestion
from cellsched.cellstate.resources import Ports, ResourceSpec
from cellsched.cellstate.shape import DYNAMIC_PORTS, WHOLE_JOB, Shape
from cellsched.cellstate.spec_parts import (
    ARGUMENT_BYTES_MAX,
    Command,
    Directory,
    HealthSpec,
    ImageSpec,
    Rlimits,
    Text,
    Umask,
    UpdateSpec,
    Volume,
    limit_bytes,
)
from cellsched.cellstate.units import format_bytes
from cellsched.cellstate.validation import (
    WORD_LENGTH_MAX,
    Label,
    Model,
    Name,
    Seconds,
    SpecError,
    explain,
    limit_entries,
    matching,
)
lazy from cellsched.cellstate.cron import next_time

TASKS_MAX = 1_000_000
JOBS_PER_REQUEST_MAX = 100_000
HINTS_BYTES_MAX = 1 << 20
LAUNCH_BYTES_MAX = 1 << 18
GANG_TASKS_MAX = 1000
LABEL_VALUES_MAX = 1000


def _priority(value: object) -> object:
    if not isinstance(value, str) or value.lstrip("-").isdigit():
        return value
    if value not in PRIORITIES:
        value = value[:WORD_LENGTH_MAX]
        raise ValueError(f'"{value}" is not a priority. {suggestion(value, PRIORITIES)}')
    return PRIORITIES[value]


def _storable(hints: dict[str, Any]) -> dict[str, Any]:
    try:
        stored = json.dumps(hints, allow_nan=False, ensure_ascii=False).encode()
    except TypeError, ValueError:
        raise ValueError("use only text, finite numbers, booleans, lists and maps.") from None
    if b"\\u0000" in stored.replace(b"\\\\", b""):
        raise ValueError("remove the NUL character.")
    if len(stored) > HINTS_BYTES_MAX:
        raise ValueError(f"they pass {format_bytes(HINTS_BYTES_MAX)}. Load such data in refresh().")
    return hints


Variable = Annotated[
    str,
    limit_bytes(1024),
    matching(r"[A-Za-z_][A-Za-z0-9_]*", "Use letters, digits and underscores."),
]
_ONE_OR_MORE = BeforeValidator(
    lambda value: value if isinstance(value, list | tuple) else [value],
    json_schema_input_type=str | list[str],
)
Choices = Annotated[list[Label], Field(min_length=1), limit_entries(LABEL_VALUES_MAX), _ONE_OR_MORE]
Selector = Annotated[dict[Label, Choices], limit_entries(32)]
Priority = Annotated[
    int, Field(ge=0, le=PRIORITY_MAX), BeforeValidator(_priority, json_schema_input_type=str | int)
]
MaxPer = Annotated[dict[Label, Annotated[int, Field(ge=1, le=TASKS_MAX)]], limit_entries(8)]
Hints = Annotated[dict[str, Any], AfterValidator(_storable)]


_NOT_FOR_ALLOCS = (
    *("command", "env", "workdir", "timeout_seconds", "ports"),
    *("gang", "at_most_once", "within", "secrets", "image", "health"),
    *("kill_mode", "umask", "rlimits"),
)
_NOT_FOR_GUESTS = "constraints", "prefer", "spread", "max_per", "max_running", "gang"
# What other schedulers call these keys.
_ELSEWHERE = {
    **dict.fromkeys(("depends_on", "dependencies", "needs"), "after"),
    **dict.fromkeys(("replicas", "tasks", "array"), "count"),
    **dict.fromkeys(("cwd", "working_dir"), "workdir"),
    "environment": "env",
    "schedule": "cron",
    "type": "kind",
}
_ONLY_FOR_BATCH = "max_running", "after", "cron"
_FURTHER = frozenset(
    {*_ONLY_FOR_BATCH, "timezone", "overlap", "secrets", "image", "volumes", "health", "update"}
)


class JobSpec(Model):
    """A job: `count` identical tasks. Give `command`, or `simulate` for fake machines."""

    name: Name
    kind: Literal["batch", "service", "alloc"] = "batch"
    command: Command | None = None
    simulate_seconds: Seconds | None = Field(None, validation_alias="simulate")
    count: int = Field(1, ge=0, le=TASKS_MAX)
    resources: ResourceSpec = Field(default_factory=ResourceSpec)
    priority: Priority = PRIORITIES["batch"]
    scheduler: Name = "batch"
    env: Annotated[dict[Variable, Text], limit_entries(4096)] = Field(default_factory=dict)
    workdir: Directory | None = None
    labels: Annotated[dict[Label, Label], limit_entries(100)] = Field(default_factory=dict)
    constraints: Selector = Field(default_factory=dict)
    prefer: Selector = Field(default_factory=dict)
    spread: Label | None = None
    max_per: MaxPer = Field(default_factory=dict)
    gang: bool = False
    at_most_once: bool = False
    within: Name | None = None
    ports: Ports = Field(default_factory=dict)
    retries: int = Field(0, ge=0, le=1000)
    timeout_seconds: Seconds | None = Field(None, validation_alias="timeout")
    grace_seconds: Seconds = Field(10.0, validation_alias="grace")
    max_processes: int = Field(4096, ge=1, le=1 << 22)
    kill_mode: Literal["all", "main"] = "all"
    umask: Umask = f"{DEFAULT_UMASK:04o}"
    rlimits: Rlimits = Field(default_factory=dict)
    hints: Hints = Field(default_factory=dict)
    secrets: Annotated[dict[Variable, Name], limit_entries(100)] | None = None
    image: ImageSpec | None = None
    volumes: Annotated[list[Volume], limit_entries(100), _ONE_OR_MORE] | None = None
    health: HealthSpec | None = None
    update: UpdateSpec | None = None
    max_running: int | None = Field(None, ge=1, le=TASKS_MAX)
    after: Annotated[list[Name], limit_entries(10_000), _ONE_OR_MORE] | None = None
    cron: Label | None = None
    timezone: Label = "UTC"
    overlap: Literal["skip", "replace"] = "skip"

    sections = (
        *("resources", "env", "labels", "constraints", "prefer", "max_per", "ports", "hints"),
        "rlimits",
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def asks(self) -> dict[str, int] | None:
        """All that a task needs beyond CPU and memory, by name."""
        asks = self.resources.asks()
        for port in self.ports.values():
            name = f"port:{port}" if port else DYNAMIC_PORTS
            asks[name] = asks.get(name, 0) + 1
        return asks or None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def image_key(self) -> str | None:
        return self.image.key if self.image else None

    def shape(self, pooled: Collection[str] = ()) -> Shape:
        size = self.resources.cpu_millis, self.resources.memory_bytes
        simulated = self.simulate_seconds is not None
        return Shape.of(*size, self.constraints, simulated, self.priority, self.asks, pooled)

    @classmethod
    def advice_for(cls, unknown_key: str) -> str:
        if unknown_key in ResourceSpec.spellings():
            return 'It belongs under "resources": indent it there.'
        if unknown_key in _ELSEWHERE:
            return f'Did you mean "{_ELSEWHERE[unknown_key]}"?'
        return super().advice_for(unknown_key)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.kind == "alloc":
            self._refuse(_NOT_FOR_ALLOCS, "an alloc only holds room", "the jobs `within` it")
        elif self.command is None and self.simulate_seconds is None:
            raise ValueError('"command" is missing. Add one, such as: command: echo hello')
        if self.command is not None and self.simulate_seconds is not None:
            raise ValueError('"command" and "simulate" exclude each other. Remove one.')
        if self.timeout_seconds == 0:
            raise ValueError('a "timeout" of 0 lets nothing run. Remove it for no limit.')
        if self.kind == "batch" and self.count == 0:
            raise ValueError('a batch job needs a "count" of at least 1.')
        selectors = (*self.constraints.values(), *self.prefer.values())
        if sum(map(len, selectors)) > LABEL_VALUES_MAX:
            raise ValueError(
                f'the limit for "constraints" and "prefer" is {LABEL_VALUES_MAX:,} values in all.'
            )
        launch = [*(self.command or ()), *self.env, *self.env.values(), self.workdir or ""]
        if len("".join(launch).encode()) > LAUNCH_BYTES_MAX:
            raise ValueError(
                f'"command" and "env" pass {format_bytes(LAUNCH_BYTES_MAX)}. Move data to a file.'
            )
        for name, value in self.env.items():
            if len(f"{name}={value}".encode()) > ARGUMENT_BYTES_MAX:
                raise ValueError(
                    f"env.{name}: the limit for NAME=value is {ARGUMENT_BYTES_MAX:,} bytes."
                )
            if name.endswith("PATH") and {f"${name}", f"${{{name}}}"} & set(value.split(":")):
                raise ValueError(
                    f'"env" does not expand ${name}. Write it out, or set {name} in the command.'
                )
        if self.gang and not 1 <= self.count <= GANG_TASKS_MAX:
            raise ValueError(f'a gang needs a "count" from 1 to {GANG_TASKS_MAX:,}.')
        if self.within:
            self._refuse(_NOT_FOR_GUESTS, "a task goes where its alloc is", "the alloc")
            if self.resources.asks():
                raise ValueError("tasks share their alloc's GPUs, disk and counters. Ask there.")
        if not _FURTHER.isdisjoint(self.model_fields_set):
            self._complete_further()
        if self.kind != "batch":
            self.update = self.update or UpdateSpec.model_validate({})
        if self.kind != "batch" and "scheduler" not in self.model_fields_set:
            self.scheduler = "service"
        if self.kind != "batch" and "priority" not in self.model_fields_set:
            self.priority = PRIORITIES["production"]
        return self

    def _complete_further(self) -> None:
        self.after = self.after or None
        if self.kind != "batch":
            self._refuse(_ONLY_FOR_BATCH, f'its "kind" is {self.kind}', "a batch job")
        else:
            self._refuse(("health", "update"), 'its "kind" is batch', "a service")
        if self.cron and self.after:
            raise ValueError('a job "after" a cron job repeats with it. Remove its own "cron".')
        if self.cron:
            next_time(self.cron, self.timezone, datetime.now(UTC))
        elif strays := {"timezone", "overlap"} & self.model_fields_set:
            raise ValueError(f'"{min(strays)}" goes with "cron". Add that, or remove this.')
        if self.volumes and not self.image:
            raise ValueError('"volumes" go with an "image"; other tasks see the whole host.')
        if both := self.env.keys() & (self.secrets or {}).keys():
            raise ValueError(f'"{min(both)}" is in both "env" and "secrets". Remove one.')
        if self.health and not self.health.command:
            if len(self.ports) == 1:
                self.health.port = self.health.port or min(self.ports)
            if self.health.port not in self.ports:
                raise ValueError('"health" needs a "port" that is one of the names under "ports".')
        if self.at_most_once and self.update and self.update.max_unavailable == 0:
            raise ValueError('"at_most_once" needs a "max_unavailable" of 1 or more.')
        if self.max_running and self.gang:
            raise ValueError('a gang runs all at once. Remove "max_running".')
        if self.max_running:
            self.max_per = self.max_per | {WHOLE_JOB: self.max_running}
        if self.image and self.command:
            self.constraints = self.constraints | {"bubblewrap": ["yes"]}

    def _refuse(self, fields: Collection[str], why: str, where: str) -> None:
        if name := next((f for f in fields if f in self.model_fields_set and getattr(self, f)), ""):
            key = type(self).model_fields[name].validation_alias or name
            raise ValueError(f'{why}. Move "{key}" to {where}.')


def parse_jobs(documents: Sequence[object]) -> list[JobSpec]:
    """Check jobs that are submitted together. Raises `SpecError` for the first mistake."""
    if len(documents) > JOBS_PER_REQUEST_MAX:
        raise InputError(f"Submit at most {JOBS_PER_REQUEST_MAX:,} jobs at a time.")
    jobs: dict[str, JobSpec] = {}
    for position, document in enumerate(documents):
        try:
            job = JobSpec.model_validate(document)
        except ValidationError as invalid:
            location, message = explain(invalid)
            name = document.get("name") if isinstance(document, dict) else None
            subject = f'Job "{name[:63]}"' if isinstance(name, str) else f"Job {position + 1}"
            raise SpecError((position, *location), f"{subject}: {message}") from None
        except UnicodeEncodeError:  # pydantic cannot build an error that quotes such text
            message = f"Job {position + 1} has text that is not valid Unicode. Remove it."
            raise SpecError((position,), message) from None
        if jobs.setdefault(job.name, job) is not job:
            raise SpecError((position, "name"), f'Two jobs are named "{job.name}". Rename one.')
    try:
        TopologicalSorter({job.name: job.after for job in jobs.values() if job.after}).prepare()
    except CycleError as error:
        names = error.args[1]
        problem = (
            f'Jobs wait for each other in a circle: {" > ".join(names[:20])}. Change an "after".'
        )
        raise SpecError((list(jobs).index(names[0]), "after"), problem) from None
    return list(jobs.values())
