"""`cellsched pack`: how much of a workload a policy fits into a cell that nothing leaves."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.records import Job
from cellsched.cellstate.snapshot import Snapshot
from cellsched.lab.actors import load_refreshed, policy_failed
from cellsched.lab.estimators import interval
from cellsched.lab.experiment import Experiment
from cellsched.lab.inputs import Inputs
from cellsched.lab.scenario import Arrival, Scenario, stream
from cellsched.lab.sweep import Policy, Source, load_sweep
from cellsched.schedulers import Context
from cellsched.schedulers.policy import ask

JOBS_MAX = 2_000_000
METRICS = "cpu", "memory", "gpu", "tasks_placed"


def pack(
    experiment: Source = None,
    policies: Sequence[Policy] = (),
    demand: float = 1.3,
    seeds: int | None = None,
    workers: int | None = None,
) -> list[dict[str, Any]]:
    """For each point of the sweep: the shares of the cell allocated, and of the tasks placed."""
    if not 0 < demand <= 100:
        raise InputError("Give a demand above 0 and up to 100, such as 1.3.")
    points, inputs = load_sweep(experiment, policies, None, seeds).points, Inputs()
    for point in points:
        inputs.add(point.experiment)
    runs = [
        (p.experiment, inputs, seed, demand) for p in points for seed in range(p.experiment.seeds)
    ]
    parallel = Parallel(n_jobs=1 if len(runs) == 1 else workers or -1)
    outcomes = iter(parallel(delayed(_pack_once)(*run) for run in runs))
    return [
        {"point": point.values}
        | dict(zip(METRICS, map(interval, zip(*own, strict=True)), strict=True))
        for point in points
        for own in [[next(outcomes) for _ in range(point.experiment.seeds)]]
    ]


def _pack_once(
    experiment: Experiment, inputs: Inputs, seed: int, demand: float
) -> list[float | None]:
    scenario, cell = Scenario.draw(experiment, inputs, seed), Snapshot()
    cell.apply(Delta.of(scenario.machines))
    for resident in scenario.residents:
        cell.machines.table.adjust([resident.machine], resident.needs, -1)
    policies = {name: load_refreshed(name, spec) for name, spec in experiment.schedulers.items()}
    capacity, context = _totals(cell.machines.capacity), Context(0.0, stream(seed, "packing"))

    asked = placed = 0
    for id, arrival in enumerate(_offers(scenario, demand * capacity, stream(seed, "offers"))):
        size = arrival.tasks
        job = Job(
            id, shape=arrival.shape, tasks=range(size), count=size, pending=size, **arrival.traits
        )
        cell.jobs = {id: job}
        try:
            ask(policies[arrival.scheduler], [job], cell, context)
        except Exception as error:
            raise policy_failed(arrival.scheduler, error) from error
        claim_count = sum(len(each.tasks) for each in cell.take_plan())
        asked, placed = asked + size, placed + claim_count
        # What does not fit is dropped, with its reservation and the claims of an incomplete gang.
        cell.keep_claims() if claim_count else cell.roll_back()
        cell.reservations = {}
    taken = zip(capacity - _totals(cell.machines.free), capacity, strict=True)
    return [*(float(part / whole) if whole else None for part, whole in taken), placed / asked]


def _totals(amounts: Any) -> np.ndarray:
    columns = amounts.cpu_millis, amounts.memory_bytes, amounts.gpu_millis
    return np.array([column.sum(dtype=float) for column in columns])


def _offers(scenario: Scenario, limits: np.ndarray, rng: np.random.Generator) -> Iterator[Arrival]:
    """The jobs shuffled, and then random copies, until they have asked for `limits`.

    GPUs decide that where they are asked for, and otherwise whichever resource runs out first.
    """
    arrivals = scenario.arrivals
    sizes = np.array(
        [[a.tasks * float(n) for n in (*a.shape[:2], a.shape.gpu_millis)] for a in arrivals]
    )
    if not len(sizes):
        raise InputError("The workloads have no job to pack. Lengthen the experiment's duration.")
    deciding = [2] if sizes[:, 2].any() and limits[2] else [0, 1]
    shares = sizes[:, deciding] / limits[deciding]
    if (expected := 1 / shares.mean(0).max()) > JOBS_MAX:
        raise InputError(f"That would take over {JOBS_MAX:,} jobs. Use a smaller cell or demand.")
    order = rng.permutation(len(arrivals))
    while (totals := shares[order].cumsum(0).max(1))[-1] < 1:
        order = np.append(order, rng.integers(len(arrivals), size=int(expected) + 1))
    return (arrivals[n] for n in order[: totals.searchsorted(1) + 1].tolist())
