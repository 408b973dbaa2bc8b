"""Sets the lab beside Google's Omega simulator. `make validate` runs this; see docs/validation.md.

omega.csv holds the mean and standard deviation of 10 seeds of google/cluster-scheduler-simulator
(commit b882f26), its core unmodified, on the experiment in examples/experiments/omega.yaml.
"""

import csv
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from cellsched.cellstate.records import Transaction, Verdict
from cellsched.lab.actors import SimulatedScheduler
from cellsched.lab.experiment import Experiment
from cellsched.lab.inputs import Inputs
from cellsched.lab.measurement import Measurement
from cellsched.lab.runner import in_parallel, run_sweep
from cellsched.lab.scenario import Scenario
from cellsched.lab.simulator import Simulation
from cellsched.lab.summary import plus_minus
from cellsched.lab.sweep import load_sweep

HERE = Path(__file__).parent
METRICS = ("conflict_fraction", "busyness", "wait_seconds")
THEIR_SEEDS = 10
RARE_EVENT_SEEDS = 40
"""The row that differs counts about three conflicts a day, which ten seeds measure poorly."""
SATURATED_BUSYNESS = 0.95


class Setting(NamedTuple):
    architecture: str
    conflicts: str
    commit: str
    service_job_time: str
    batch_job_time: str
    batch_replicas: str


class Comparison(NamedTuple):
    setting: Setting
    workload: str
    ours: list[float]
    theirs: list[float]
    disagreements: list[str]


class WithGooglesRollback(Simulation):
    """The original applies an atomic transaction claim by claim. At the first conflict it gives
    the room back, but leaves those machines' versions raised, so that others then conflict."""

    def record(
        self,
        scheduler: SimulatedScheduler,
        transaction: Transaction,
        verdicts: list[Verdict],
        counts: bool,
    ) -> tuple[int, int, int, int, float]:
        undone = len(list(takewhile(lambda verdict: verdict is Verdict.ABORTED, verdicts)))
        for machine_id in transaction.machine_ids[:undone]:
            scheduler.cell.model.machines[machine_id].version += 1
            scheduler.cell.mirror([machine_id])
        return super().record(scheduler, transaction, verdicts, counts)


def _with_their_rollback(experiment: Experiment, inputs: Inputs, seed: int) -> list[Measurement]:
    return WithGooglesRollback(Scenario.draw(experiment, inputs, seed)).run()


def references() -> dict[Setting, list[dict[str, str]]]:
    rows = defaultdict(list)
    with (HERE / "omega.csv").open() as file:
        for row in csv.DictReader(file):
            rows[Setting(*(row[key] for key in Setting._fields))].append(row)
    return rows


def experiment(setting: Setting) -> dict[str, Any]:
    settings = load_sweep(HERE.parent / "examples/experiments/omega.yaml").settings
    batch, service = settings["schedulers"]["batch"], settings["schedulers"]["service"]
    batch |= {"job_time": f"{setting.batch_job_time}s", "replicas": setting.batch_replicas}
    service["job_time"] = f"{setting.service_job_time}s"
    modes = {key: value for key in Setting._fields[:3] if (value := getattr(setting, key))}
    return settings | modes | {"sweep": {}}


def check(
    setting: Setting, seeds: int = THEIR_SEEDS, their_rollback: bool = False
) -> Iterator[Comparison]:
    """A mean agrees within three standard errors of the difference, or within 10%."""

    sweep, rows = load_sweep(experiment(setting), seeds=seeds), references()[setting]
    results = run_sweep(sweep, in_parallel(None, _with_their_rollback if their_rollback else None))
    # As in omega.csv: unpooled means over seeds, and waits of only the jobs that were attempted.
    runs: list[dict[str, Any]] = [
        vars(each.stats) | {"wait_seconds": each.observed_wait_seconds}
        for *_, measurements in results.runs
        for each in measurements
    ]
    saturates = max(
        fmean(r["busyness"] for r in runs if r["scheduler"] == row["workload"]) for row in rows
    )
    for row in rows:
        ours, theirs, disagreements = [], [], []
        for metric in METRICS:
            values = [run[metric] for run in runs if run["scheduler"] == row["workload"]]
            ours.append(fmean(values))
            theirs.append(float(row[metric]))
            error = math.hypot(
                stdev(values) / seeds**0.5, float(row[f"{metric}_sd"]) / THEIR_SEEDS**0.5
            )
            if abs(ours[-1] - theirs[-1]) > max(3 * error, 0.1 * theirs[-1]):
                disagreements.append(metric)
        if setting.architecture == "two-level":  # only its trend is comparable
            disagreements = ["has conflicts"] if ours[0] else []
        if row["saturated"] == "true" and saturates < SATURATED_BUSYNESS:
            disagreements.append("does not saturate")
        yield Comparison(setting, row["workload"], ours, theirs, disagreements)


def tabulate(settings: Iterable[Setting], their_rollback: bool = False) -> list[Comparison]:
    headings = [
        "Architecture",
        "Job times (s)",
        "Workload",
        "Conflict fraction",
        "Busyness",
        "Wait (s)",
    ]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    results = []
    seeds = RARE_EVENT_SEEDS if their_rollback else THEIR_SEEDS
    for setting in settings:
        for each in check(setting, seeds, their_rollback):
            results.append(each)
            replicas = (
                f" ({setting.batch_replicas} replicas)" if setting.batch_replicas != "1" else ""
            )
            cells = [
                " ".join(filter(None, setting[:3])),
                f"{float(setting.service_job_time):g}, {float(setting.batch_job_time):g}{replicas}",
                each.workload + "".join(f" **differs: {word}**" for word in each.disagreements),
                *(
                    f"{_plain(a)} / {_plain(b)}"
                    for a, b in zip(each.ours, each.theirs, strict=True)
                ),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    agreeing = sum(not each.disagreements for each in results)
    print(f"\n{agreeing} of {len(results)} rows agree.\n")
    return results


def _plain(value: float) -> str:
    return plus_minus(value, None)


def main() -> None:
    results = tabulate(references())
    offers = [
        r.ours[2] for r in results if (r.setting.architecture, r.workload) == ("two-level", "batch")
    ]
    if not all(earlier < later for earlier, later in pairwise(offers)):
        sys.exit("Under two-level offers, batch waits do not grow with the service job time.")

    # Only these modes are touched by the one known difference between the two simulators.
    differing = list(dict.fromkeys(each.setting for each in results if each.disagreements))
    if any((each.conflicts, each.commit) != ("version", "atomic") for each in differing):
        sys.exit("A disagreement is unexplained.")
    if differing:
        print(f"Again with the original's rollback, and {RARE_EVENT_SEEDS} seeds:\n")
        if any(each.disagreements for each in tabulate(differing, their_rollback=True)):
            sys.exit("The original's rollback does not explain the disagreement.")


if __name__ == "__main__":
    main()
