"""Draws which task attempts fail in a simulation, and when."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from cellsched.cellstate.errors import InputError
from cellsched.lab.actors import SimulatedJob
from cellsched.lab.cell import SimulatedCell
from cellsched.lab.experiment import TaskFailureSpec
from cellsched.lab.scenario import Scenario, stream

LocateMachine = Callable[[int], tuple[SimulatedCell, int]]
"""From the id of a scenario's machine to its cell and its id there."""


class TaskFailure(NamedTuple):
    indexes: Collection[int]
    run_seconds: float


class FailureInjector:
    def __init__(self, scenario: Scenario, locate_machine: LocateMachine) -> None:
        experiment = scenario.experiment
        self._rng = stream(scenario.seed, "task failures")
        self._machine_specs = {locate_machine(id): s for id, s in scenario.faulty_machines.items()}
        if (
            experiment.duration is None
            and any(spec.task_failure_probability == 1 for spec in experiment.list_failure_specs())
            and any(each.traits.get("kind", "batch") != "batch" for each in scenario.arrivals)
        ):
            raise InputError(
                'With "task_failure_probability: 1" a service may restart for ever. '
                'Add a "duration", such as: duration: 1h'
            )

    def draw_outcomes(
        self, job: SimulatedJob, machine_ids: dict[int, int]
    ) -> Iterator[tuple[dict[int, int], TaskFailure | None]]:
        """Splits newly placed tasks into groups that end together. A gang is one group."""
        groups = defaultdict[float, dict[int, int]](dict)
        for index, machine_id in machine_ids.items():
            groups[self._draw_time_to_failure(job, machine_id)][index] = machine_id
        for seconds in [min(groups)] if job.model.gang else groups:
            failure = TaskFailure(set(groups[seconds]), seconds) if seconds < math.inf else None
            yield machine_ids if job.model.gang else groups[seconds], failure

    def _draw_time_to_failure(self, job: SimulatedJob, machine_id: int) -> float:
        """Infinite if the attempt succeeds, and otherwise at most the task's duration."""
        specs: tuple[TaskFailureSpec | None, ...] = (
            job.arrival.failure_settings.spec,
            self._machine_specs.get((job.replica.scheduler.cell, machine_id)),
        )
        seconds = math.inf
        for spec in specs:
            if spec and self._rng.random() < spec.task_failure_probability:
                drawn_seconds = spec.time_to_failure.sample_around(self._rng, 1).item()
                seconds = min(seconds, drawn_seconds, job.arrival.seconds)
        return seconds
