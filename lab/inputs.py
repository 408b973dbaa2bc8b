"""The files that an experiment names, read once and handed to every run."""

import inspect
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cellsched.cellstate.errors import InputError, suggestion
from cellsched.cellstate.jobfile import read_jobs
from cellsched.cellstate.records import Machine
from cellsched.cellstate.snapshot_file import SavedCell
from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.words import count_of
from cellsched.lab.experiment import Experiment, FromFile, Traced
from cellsched.lab.traces import Trace, read_machines, read_trace
from cellsched.lab.traces.items import TraceJob
from cellsched.schedulers.loader import load_policy


@dataclass
class Inputs:
    traces: dict[tuple[Path, str], Trace] = field(default_factory=dict)
    machines: dict[Path, list[Machine]] = field(default_factory=dict)
    snapshots: dict[Path, SavedCell] = field(default_factory=dict)
    jobs: dict[Path, list[JobSpec]] = field(default_factory=dict)
    policy_files: set[Path] = field(default_factory=set)
    replays: dict[str, Traced] = field(default_factory=dict)
    """By the name of the workload, as the first point has it."""

    def add(self, experiment: Experiment) -> None:
        """Also builds each policy, so that a mistake shows before any run starts."""
        cell = experiment.cell
        if cell.trace and cell.format and cell.trace not in self.machines:
            self.machines[cell.trace] = read_machines(cell.trace, cell.format)
        if cell.snapshot and cell.snapshot not in self.snapshots:
            self.snapshots[cell.snapshot] = SavedCell.read(cell.snapshot)
        for name, workload in experiment.workloads.items():
            if isinstance(workload, Traced):
                self.replays.setdefault(name, workload)
                if (key := (workload.trace, workload.format)) not in self.traces:
                    self.traces[key] = read_trace(*key)
            elif isinstance(workload, FromFile) and workload.jobs not in self.jobs:
                self.jobs[workload.jobs] = read_jobs([workload.jobs])[1]
        if experiment.teams and not cell.snapshot:
            self._check_teams(experiment)
        for scheduler in experiment.schedulers.values():
            policy = load_policy(scheduler.policy, scheduler.options)
            with suppress(TypeError, OSError):  # a notebook's class has no file
                self.policy_files.add(Path(inspect.getfile(type(policy))))

    def _check_teams(self, experiment: Experiment) -> None:
        teams = set()
        for workload in experiment.workloads.values():
            teams.add(workload.team)
            if isinstance(workload, Traced):
                jobs = self.traces[workload.trace, workload.format].jobs
                teams.update(job.team for job in jobs if job.team)
        if team := min(experiment.teams.keys() - teams, default=None):
            raise InputError(f'No workload has team "{team}". {suggestion(team, teams)}')

    def selected(self, workload: Traced) -> list[TraceJob]:
        end = math.inf if workload.end is None else workload.end
        return [
            job
            for job in self.traces[workload.trace, workload.format].jobs
            if workload.start <= job.submitted < end and workload.only in (None, job.kind)
        ]

    def paths(self) -> list[Path]:
        traces = (path for path, _ in self.traces)
        found = {*traces, *self.machines, *self.snapshots, *self.jobs, *self.policy_files}
        return sorted(path for path in found if path.is_file())

    def notes(self) -> Iterable[str]:
        for (path, _), trace in self.traces.items():
            skipped = "".join(f"; skipped {n:,} ({reason})" for reason, n in trace.skipped.items())
            unused = "".join(
                f"; unused {kind}: {', '.join(sorted(names))}"
                for kind, names in vars(trace.unused).items()
                if names
            )
            yield f"{path.name}: {count_of(len(trace.jobs), 'job')}{skipped}{unused}."
        for name, workload in self.replays.items():
            if workload.model_fields_set & {"start", "end", "only"}:
                taken = count_of(len(self.selected(workload)), "job")
                yield f'Workload "{name}" takes {taken} of {workload.trace.name}.'
