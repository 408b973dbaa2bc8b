"""Runs every point of a sweep with every seed."""

import gc
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from joblib import Parallel, delayed
from rich.console import Console
from rich.progress import track

from cellsched.cellstate.words import count_of
from cellsched.lab.architectures import ARCHITECTURES
from cellsched.lab.experiment import Experiment
from cellsched.lab.inputs import Inputs
from cellsched.lab.measurement import Measurement
from cellsched.lab.repeating import changes
from cellsched.lab.results import Results
from cellsched.lab.scenario import Scenario
from cellsched.lab.sweep import Policy, Source, Sweep, load_sweep

Run = tuple[Experiment, Inputs, int]


def compare(
    experiment: Source = None,
    policies: Sequence[Policy] = (),
    duration: str | None = None,
    seeds: int | None = None,
    workers: int | None = None,
) -> Results:
    """Simulate an experiment, given as a file or a dict; by default, the built-in comparison.

    `policies` are names or classes. Runs go through joblib, by default on every core; inside
    `joblib.parallel_config(backend="dask")` they go to the Dask cluster.
    """
    return run_sweep(load_sweep(experiment, policies, duration, seeds), in_parallel(workers))


def in_parallel(
    workers: int | None, run_one: Callable[..., list[Measurement]] | None = None
) -> Callable[[list[Run]], Iterable[list[Measurement]]]:
    def execute(runs: list[Run]) -> Iterable[list[Measurement]]:
        parallel = Parallel(n_jobs=1 if len(runs) == 1 else workers or -1, return_as="generator")
        return parallel(delayed(run_one or simulate)(*run) for run in runs)  # type: ignore[no-any-return]

    return execute


def run_sweep(
    sweep: Sweep, execute: Callable[[list[Run]], Iterable[list[Measurement]]], is_live: bool = False
) -> Results:
    inputs = Inputs()
    for point in sweep.points:
        inputs.add(point.experiment)
    files = {str(path): _sha256(path) for path in inputs.paths()}
    keys = [
        (n, seed) for n, point in enumerate(sweep.points) for seed in range(point.experiment.seeds)
    ]
    outcomes = execute([(sweep.points[n].experiment, inputs, seed) for n, seed in keys])
    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter
    progress = track(
        outcomes, "Runs", len(keys), console=console, transient=True, disable=not shown
    )
    runs = [(*key, measurements) for key, measurements in zip(keys, progress, strict=True)]
    notes = [*inputs.notes(), *_misfit_notes(runs), *changes(sweep.saved_hashes, files)]
    return Results(sweep, runs, files, notes, is_live)


def _misfit_notes(runs: list[tuple[int, int, list[Measurement]]]) -> Iterator[str]:
    most = Counter[str]()
    for *_, measurements in runs:
        most |= Counter({each.stats.scheduler: each.misfits for each in measurements})
    for scheduler, jobs in most.items():
        yield (
            f'Warning: in a run, scheduler "{scheduler}" got {count_of(jobs, "job")} that not even '
            "the empty cell could hold. Check their sizes and constraints."
        )


def simulate(experiment: Experiment, inputs: Inputs, seed: int) -> list[Measurement]:
    # A run keeps a great many small objects, which the collector would walk again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        scenario = Scenario.draw(experiment, inputs, seed)
        measurements = ARCHITECTURES[experiment.architecture](scenario).run()
    finally:
        gc.set_threshold(*thresholds)
    misfits = scenario.misfits() if any(m.stats.unplaced for m in measurements) else Counter()
    return [replace(each, misfits=misfits[each.stats.scheduler]) for each in measurements]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
