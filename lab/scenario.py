"""All that happens to a cell in one run, drawn in advance from the seed.

Each random quantity has a stream of its own. So every point of a sweep sees the same arrivals, and
changing one setting disturbs nothing else.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from cellsched.cellstate.bands import PRIORITIES, PRODUCTION
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.machine_table import MachineTable
from cellsched.cellstate.quotas import POOL, Quotas, Team
from cellsched.cellstate.records import Machine
from cellsched.cellstate.shape import GPU, Shape, as_constraints, gpu_counters
from cellsched.cellstate.snapshot_file import SavedCell, SavedJob
from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.validation import CPU_MILLIS_MIN, MEMORY_BYTES_MIN
from cellsched.lab.experiment import (
    Draw,
    Experiment,
    FromFile,
    MachineKind,
    Prefill,
    Process,
    Synthetic,
    TaskFailureSpec,
    Traced,
    Workload,
)
from cellsched.lab.inputs import Inputs

EVENTS_MAX = 20_000_000

_FAKE_LABEL = "cellsched.fake"
_PRIORITY_BY_KIND = {"batch": PRIORITIES["batch"], "service": PRODUCTION}
_TRAITS = {
    "name",
    "team",
    "kind",
    "priority",
    "gang",
    "spread",
    "timeout_seconds",
    "labels",
    "hints",
}


class FailureSettings(NamedTuple):
    """How a job's own tasks fail, and what the cell does then."""

    spec: TaskFailureSpec | None = None
    retries: int = 0
    excluded_machine_ids: Sequence[int] = ()
    """Those that it had in a snapshot."""

    @classmethod
    def from_workload(cls, workload: Workload, default_retries: int = 0) -> FailureSettings:
        retries = default_retries if workload.retries is None else workload.retries
        return cls(workload if workload.task_failure_probability else None, retries)


class Arrival(NamedTuple):
    at: float
    scheduler: str
    tasks: int
    seconds: float
    """How long each task runs, from its own commit."""
    shape: Shape
    traits: Mapping[str, Any]
    """Further fields of its `Job`."""
    usage: float = 1.0
    failure_settings: FailureSettings = FailureSettings()


class Resident(NamedTuple):
    """A task that is on a machine from the start, and that no scheduler answers for."""

    machine: int
    shape: Shape
    seconds: float = math.inf
    devices: Sequence[int] = ()

    @property
    def needs(self) -> dict[str, int]:
        return self.shape.needs(self.devices)


class Failure(NamedTuple):
    at: float
    machine: int
    seconds: float


def stream(seed: int, *names: object) -> np.random.Generator:
    return np.random.default_rng([seed, *(zlib.crc32(str(name).encode()) for name in names)])


@dataclass
class Scenario:
    experiment: Experiment
    seed: int
    machines: list[Machine] = field(default_factory=list)
    """Each one's id is its position."""
    residents: list[Resident] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    faulty_machines: dict[int, TaskFailureSpec] = field(default_factory=dict)
    """By id: the machines that fail tasks."""

    @classmethod
    def draw(cls, experiment: Experiment, inputs: Inputs, seed: int) -> Scenario:
        scenario, cell = cls(experiment, seed), experiment.cell
        if cell.snapshot:
            scenario._restore(inputs.snapshots[cell.snapshot])
        else:
            scenario.machines = inputs.machines[cell.trace] if cell.trace else scenario._machines()
        if cell.prefill:
            scenario._prefill(cell.prefill)
        for name, workload in experiment.workloads.items():
            if isinstance(workload, Synthetic):
                scenario.arrivals += scenario._synthetic(name, workload)
            elif isinstance(workload, Traced):
                scenario.arrivals += _traced(name, workload, inputs)
            else:
                scenario.arrivals += scenario._from_file(name, workload, inputs)
        scenario.arrivals.sort(key=lambda arrival: arrival.at)
        if cell.failures:
            at, seconds = scenario._occurrences("cell.failures", cell.failures)
            hit = stream(seed, "failing").integers(len(scenario.machines), size=len(at)).tolist()
            scenario.failures = list(map(Failure, at, hit, seconds, strict=True))
        return scenario

    @property
    def horizon(self) -> float:
        """The duration or, where there is none, the last arrival."""
        return self.experiment.duration or (self.arrivals[-1].at if self.arrivals else 0)

    def quotas(self) -> Quotas:
        """Every team may use every band."""
        teams, pool = self.experiment.teams.items(), self.experiment.cell.pool
        free = {(name, str(band)): dict(q) for name, t in teams for band, q in t.quota.items()}
        weights = {name: Team(team.weight) for name, team in teams}
        return Quotas(free | ({POOL: dict(pool)} if pool else {}), weights)

    def misfits(self) -> Counter[str]:
        """By scheduler: the jobs that not even empty machines could hold."""
        table = MachineTable(self.machines)
        room = cache(lambda shape: int(table.room(shape).sum()))
        return Counter(
            each.scheduler
            for each in self.arrivals
            if room(each.shape) < (each.tasks if each.traits.get("gang") else 1)
        )

    def _machines(self) -> list[Machine]:
        cell, machines = self.experiment.cell, list[Machine]()
        groups: list[tuple[int, MachineKind]] = [(each.count, each) for each in cell.groups or ()]
        for group, (count, kind) in enumerate(groups or [(cell.machines or 0, cell)]):
            labels, counters = kind.labels, kind.counters | gpu_counters(range(kind.gpus))
            draws: list[tuple[str, Draw[Any]]] = [
                ("", kind.cpu),
                (" ", kind.memory),
                *labels.items(),
            ]
            cpus, memories, *values = (
                draw.sample(stream(self.seed, "machines", group, key), count).tolist()
                for key, draw in draws
            )
            label_sets = [dict(zip(labels, row, strict=True)) for row in zip(*values, strict=True)]
            ids = range(len(machines), len(machines) + count)
            if kind.task_failure_probability:
                self.faulty_machines |= dict.fromkeys(ids, kind)
            columns = ids, [f"m{id}" for id in ids], cpus, memories, label_sets or [{}] * count
            rows = zip(*columns, repeat(False), repeat(counters), repeat(()))
            machines += map(tuple.__new__, repeat(Machine), rows)  # thrice as fast as _make
        return machines

    def _shapes(self, name: str, spec: Prefill | Synthetic, count: int) -> list[Shape]:
        cpus = spec.cpu.sample(stream(self.seed, name, "cpu"), count).tolist()
        memories = spec.memory.sample(stream(self.seed, name, "memory"), count).tolist()
        if isinstance(spec, Prefill):
            return list(map(Shape, cpus, memories, strict=True))
        gpus = spec.gpu.sample(stream(self.seed, name, "gpu"), count).tolist()
        sizes = list(zip(cpus, memories, gpus, strict=True))
        shapes = {
            (cpu, memory, gpu): self._shape(cpu, memory, spec, spec.counters | {GPU: gpu})
            for cpu, memory, gpu in set(sizes)
        }
        return [shapes[size] for size in sizes]

    def _prefill(self, prefill: Prefill) -> None:
        shapes = self._shapes("cell.prefill", prefill, prefill.count)
        table, rng = MachineTable(self.machines), stream(self.seed, "prefilling")
        for resident in self.residents:
            table.adjust([resident.machine], resident.needs, -1)
        placed: list[Resident] = []
        for shape, count in sorted(Counter(shapes).items(), reverse=True):
            rows = table.draw(shape, count, rng)
            table.adjust(rows, shape.needs(), -1)
            placed += [Resident(row, shape) for row in rows]
        if len(placed) < prefill.count:
            raise InputError(f"Only {len(placed):,} tasks of the prefill fit. Lower its count.")
        self.residents += placed

    def _occurrences(self, name: str, process: Process) -> tuple[list[float], list[float]]:
        """When each one comes, and how long it lasts."""
        if (expected := self.horizon / process.interarrival.mean) > EVENTS_MAX:
            raise InputError(
                f'"{name}" would come {expected:,.0f} times, and a run holds {EVENTS_MAX:,}. '
                "Shorten the duration, or lengthen the interarrival."
            )
        rng, gaps = stream(self.seed, name, "interarrival"), np.empty(0)
        while gaps.sum() <= self.horizon:
            gaps = np.append(gaps, process.interarrival.sample_around(rng, int(expected) + 100))
        at = gaps.cumsum()[gaps.cumsum() < self.horizon]
        return at.tolist(), self._durations(name, process.duration, len(at))

    def _durations(self, name: str, draw: Draw[float] | None, count: int) -> list[float]:
        if draw is None:
            return [math.inf] * count
        return list(draw.sample_around(stream(self.seed, name, "duration"), count).tolist())

    def _synthetic(self, name: str, workload: Synthetic) -> Iterator[Arrival]:
        at, seconds = self._occurrences(name, workload)
        sizes = workload.tasks.sample_around(stream(self.seed, name, "tasks"), len(at))
        tasks = np.maximum(np.ceil(sizes), 1).astype(int).tolist()
        traits = _traits(workload) | {"name": name}
        if limit := workload.timeout_seconds:
            seconds = [min(each, limit) for each in seconds]
        schedulers, shapes = (
            [str(workload.scheduler)] * len(at),
            self._shapes(name, workload, len(at)),
        )
        constants = map(repeat, (traits, workload.usage, FailureSettings.from_workload(workload)))
        return map(Arrival, at, schedulers, tasks, seconds, shapes, *constants, strict=False)

    def _from_file(self, name: str, workload: FromFile, inputs: Inputs) -> Iterator[Arrival]:
        specs = inputs.jobs[workload.jobs]
        for spec, seconds in zip(
            specs, self._durations(name, workload.duration, len(specs)), strict=True
        ):
            size = spec.resources.cpu_millis, spec.resources.memory_bytes
            shape = self._shape(*size, spec, spec.asks, spec.simulate_seconds is not None)
            seconds = seconds if spec.simulate_seconds is None else spec.simulate_seconds
            seconds = _lifetime(spec.kind, seconds, spec.timeout_seconds)
            if (
                spec.count and not spec.within
            ):  # its alloc holds the room, and no scheduler is asked
                traits = _traits(spec) | {"team": workload.team}
                scheduler = str(workload.scheduler)
                settings = FailureSettings.from_workload(workload, spec.retries)
                yield Arrival(0.0, scheduler, spec.count, seconds, shape, traits, 1.0, settings)

    def _shape(
        self,
        cpu_millis: int,
        memory_bytes: int,
        spec: Synthetic | JobSpec | SavedJob,
        asks: Mapping[str, int] | None,
        simulated: bool | None = None,
    ) -> Shape:
        """A saved cell's fake machines are told from its real ones by a label."""
        cell, wanted = self.experiment.cell, spec.constraints
        if cell.snapshot and simulated is not None:
            wanted = {**wanted, _FAKE_LABEL: [str(simulated)]}
        asks = {name: amount for name, amount in (asks or {}).items() if amount}
        return Shape.of(cpu_millis, memory_bytes, wanted, False, spec.priority, asks, cell.pool)

    def _restore(self, saved: SavedCell) -> None:
        if not saved.machines:
            raise InputError("The snapshot has no machine. Take another once agents have joined.")
        self.machines = [
            Machine(id, m.name, m.cpu_millis, m.memory_bytes, labels, counters=m.counters)
            for id, m in enumerate(saved.machines)
            for labels in [m.labels | {_FAKE_LABEL: str(m.fake)}]
        ]
        ids = {machine.name: machine.id for machine in self.machines}
        durations = self._durations("cell", self.experiment.cell.duration, len(saved.jobs))
        for job, seconds in zip(saved.jobs, durations, strict=True):
            seconds = _lifetime(job.kind, seconds, job.timeout_seconds)
            shape = self._shape(job.cpu_millis, job.memory_bytes, job, job.asks, job.simulated)
            for task in job.tasks:
                charged = shape._replace(cpu_millis=task.cpu_millis, memory_bytes=task.memory_bytes)
                self.residents.append(Resident(ids[task.machine], charged, seconds, task.gpus))
            if job.pending and job.scheduler not in self.experiment.schedulers:
                raise InputError(
                    f'In the snapshot, job "{job.name}" waits for scheduler "{job.scheduler}". '
                    "Add one of that name to the experiment."
                )
            if job.pending:
                traits = _traits(job) | {"machine_ids": [ids[task.machine] for task in job.tasks]}
                excluded_ids = [ids[name] for name in job.excluded_machines if name in ids]
                settings = FailureSettings(excluded_machine_ids=excluded_ids)
                self.arrivals.append(
                    Arrival(0.0, job.scheduler, job.pending, seconds, shape, traits, 1.0, settings)
                )


def _traits(spec: Synthetic | JobSpec | SavedJob) -> dict[str, Any]:
    rules = {"prefer": as_constraints(spec.prefer), "max_per": tuple(spec.max_per.items())}
    traits = spec.model_dump(include=_TRAITS) | rules
    return {key: value for key, value in traits.items() if value or key == "priority"}


def _lifetime(kind: str, seconds: float, timeout_seconds: float | None) -> float:
    return math.inf if kind != "batch" else min(seconds, timeout_seconds or math.inf)


def _traced(name: str, workload: Traced, inputs: Inputs) -> list[Arrival]:
    speedup, failure_settings = workload.speedup, FailureSettings.from_workload(workload)
    arrivals = [
        Arrival(
            (job.submitted - workload.start) / speedup,
            str(workload.scheduler),
            job.tasks,
            job.seconds / speedup,
            Shape(
                max(math.ceil(job.cpu_millis * workload.scale), CPU_MILLIS_MIN),
                max(math.ceil(job.memory_bytes * workload.scale), MEMORY_BYTES_MIN),
                job.constraints,
                production=priority >= PRODUCTION,
                gpu_millis=job.gpu_millis,
            ),
            {
                "name": name,
                "team": job.team or workload.team,
                "kind": job.kind,
                "gang": job.gang,
                "priority": priority,
                "timeout_seconds": job.timeout_seconds and job.timeout_seconds / speedup,
            },
            failure_settings=failure_settings,
        )
        for job in inputs.selected(workload)
        for priority in [_PRIORITY_BY_KIND[job.kind] if job.priority is None else job.priority]
    ]
    if not arrivals:
        raise InputError(
            f'Workload "{name}" selects no job of its trace. Check start, end and only.'
        )
    return arrivals
