"""A cell saved for the lab: JSON, with what schedulers can see and nothing else."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.shape import GPU, devices_among
from cellsched.cellstate.validation import explain

FORMAT = "cellsched-snapshot"
VERSION = 1


class SavedMachine(BaseModel):
    name: str
    cpu_millis: int = Field(gt=0)
    memory_bytes: int = Field(gt=0)
    labels: dict[str, str]
    fake: bool
    counters: dict[str, int]


class SavedTask(BaseModel):
    machine: str
    cpu_millis: int = Field(gt=0)
    """What the machine is charged, which reclamation may have lowered."""
    memory_bytes: int = Field(gt=0)
    gpus: list[Annotated[int, Field(ge=0)]]


class SavedJob(BaseModel):
    name: str
    team: str
    kind: Literal["batch", "service", "alloc"]
    scheduler: str
    priority: int = Field(ge=0, le=399)
    cpu_millis: int = Field(gt=0)
    memory_bytes: int = Field(gt=0)
    asks: dict[str, Annotated[int, Field(ge=0)]]
    """GPUs and the machine's counters."""
    constraints: dict[str, list[str]]
    prefer: dict[str, list[str]]
    max_per: dict[str, int]
    gang: bool
    simulated: bool
    spread: str | None
    timeout_seconds: float | None
    labels: dict[str, str]
    hints: dict[str, Any]
    pending: int = Field(ge=0)
    tasks: list[SavedTask]
    """The live ones."""
    excluded_machines: list[str] = []
    """The names of the machines that it avoids, because its tasks failed there."""


class SavedCell(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    machines: list[SavedMachine]
    jobs: list[SavedJob]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = {machine.name for machine in self.machines}
        if unknown := {task.machine for job in self.jobs for task in job.tasks} - names:
            raise ValueError(f'a task is on machine "{min(unknown)}", which is not listed.')
        return self

    @classmethod
    def of(cls, cell: Delta) -> Self:
        names = {machine.id: machine.name for machine in cell.machines}
        live, tasks = cell.placements or Placements.from_columns(), defaultdict(list)
        for job_id, id, cpu, memory, holds in zip(
            live.job_id,
            live.machine_id,
            live.cpu_millis,
            live.memory_bytes,
            live.holds,
            strict=True,
        ):
            sizes = {"cpu_millis": int(cpu), "memory_bytes": int(memory)}
            tasks[job_id].append(
                {"machine": names[id], **sizes, "gpus": devices_among(holds or ())}
            )
        plain = ("name", "team", "kind", "scheduler", "priority", "spread", "timeout_seconds")
        jobs = [
            {key: getattr(job, key) for key in (*plain, "gang", "labels", "hints", "pending")}
            | job.shape._asdict()
            | {"constraints": dict(job.shape.constraints), "prefer": dict(job.prefer)}
            | {"asks": {GPU: job.gpu_millis, **dict(job.shape.counters)}}
            | {"max_per": dict(job.max_per), "tasks": tasks[job.id]}
            | {"excluded_machines": [names[id] for id in excluded_ids if id in names]}
            for job in cell.jobs
            for excluded_ids in [job.shape.excluded_machine_ids]
        ]
        machines = [machine._asdict() for machine in sorted(cell.machines, key=lambda m: m.id)]
        return cls.model_validate({"machines": machines, "jobs": jobs})

    def write(self, path: Path) -> None:
        """Replaces an earlier snapshot, whole or not at all, and no other kind of file."""
        unfinished = path.with_name(f".{path.name}.new")
        try:
            if (
                path.exists()
                and path.stat().st_size
                and FORMAT.encode() not in path.read_bytes()[:99]
            ):
                raise InputError(f"{path} exists and is not a snapshot. Choose another name.")
            unfinished.write_text(self.model_dump_json() + "\n", "utf-8")
            unfinished.replace(path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Check the path.") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except ValueError, RecursionError:
            content = None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise InputError(f"{path} is not a whole snapshot. Make one: cellsched snapshot FILE")
        if content.get("version") != VERSION:
            raise InputError(
                f"{path} has format version {content.get('version')}, and this cellsched reads "
                f"{VERSION}. Upgrade cellsched."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as invalid:
            raise InputError(f"{path}: {explain(invalid)[1]}") from None
