"""Conflicts and packing with many schedulers, and what a slow one costs the rest.

It runs examples/experiments/conflicts.yaml: `lab` in virtual time, `live` on a real cell, or with
no argument both. docs/schedulers.md has the figures.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from cellsched.cellstate.records import FALLBACKS, HOME_BIAS, SAMPLE_MACHINES
from cellsched.lab.measurement import Measurement
from cellsched.lab.results import estimate_metric
from cellsched.lab.runner import in_parallel, run_sweep
from cellsched.lab.sweep import load_sweep
from cellsched.local.live import run_live

EXPERIMENT = Path(__file__).parents[1] / "examples/experiments/conflicts.yaml"
LAB = {"duration": "10m", "seeds": 5}
LIVE = {"duration": "150s", "seeds": 1}

PLAIN = {"sample": 0, "home_bias": 0, "repair": False, "fallbacks": 0}
DEFAULTS = {
    "sample": SAMPLE_MACHINES,
    "home_bias": HOME_BIAS,
    "repair": True,
    "fallbacks": FALLBACKS,
}
INSTANT = {"schedulers.*.job_time": "0s", "schedulers.*.task_time": "0s"}
NEVER_STALE = PLAIN | INSTANT | {"architecture": "monolithic"}
CASES: dict[str, dict[str, Any]] = {
    "random-fit": PLAIN | {"schedulers.*.policy": "random-fit"},
    "best fit, plain": PLAIN,
    "no fallbacks": DEFAULTS | {"fallbacks": 0},
    "defaults": DEFAULTS,
}
LIVE_CASES = "random-fit", "defaults"


def measure(settings: dict[str, Any], live: bool) -> list[list[Measurement]]:
    """For the batch scheduler and the service scheduler, a measurement for each seed."""
    written = load_sweep(EXPERIMENT).settings
    point = {key: [value] for key, value in ((LIVE if live else LAB) | settings).items()}
    execute = run_live if live else in_parallel(None)
    results = run_sweep(load_sweep(written | {"sweep": point}), execute)
    return [list(seeds) for seeds in zip(*(each for _, _, each in results.runs), strict=True)]


def mean(seeds: Sequence[Measurement], metric: str) -> float:
    """NaN if no seed defines the metric."""
    value = estimate_metric(metric, seeds)["mean"]
    return math.nan if value is None else value


def conflict_fraction(seeds: Sequence[Measurement]) -> float:
    value = estimate_metric("conflict_fraction", seeds)["mean"]
    return math.inf if value is None else value


def print_conflicts(live: bool) -> None:
    best = mean(measure(NEVER_STALE | (LIVE if live else LAB), False)[0], "packing")
    print(f"One best-fit scheduler that is never stale (simulated) has packing {best:.3f}.")
    print(
        "| Case | Scheduler | Conflicted | Conflict fraction | Times below random-fit "
        "| Claims repaired | Repair (ms) | Load | Packing | Of the best |\n" + "|---" * 10 + "|"
    )
    baseline: dict[str, float] = {}
    for case in LIVE_CASES if live else CASES:
        for seeds in measure(CASES[case], live):
            name, fraction = seeds[0].stats.scheduler, conflict_fraction(seeds)
            lower = f"{baseline.setdefault(name, fraction) / fraction:,.1f}" if fraction else "-"
            lost, sent = (mean(seeds, key) * len(seeds) for key in ("conflicted", "transactions"))
            packing, repair_ms = mean(seeds, "packing"), mean(seeds, "repair_seconds") * 1000
            print(
                f"| {case} | {name} | {lost:,.0f} of {sent:,.0f} | {fraction:.4f} | {lower} "
                f"| {mean(seeds, 'claims_repaired'):.1%} | {repair_ms:.1f} "
                f"| {mean(seeds, 'utilization'):.0%} | {packing:.3f} | {packing / best:.0%} |",
                flush=True,
            )


def print_waits(live: bool) -> None:
    # In virtual time the median is exactly 0, unless the replicas are so busy that most jobs queue.
    busy = {} if live else {"schedulers.batch.replicas": 4, "schedulers.batch.job_time": "0.12s"}
    for job_time in ("0.1s", "30s"):
        service = {"schedulers.service.job_time": job_time, "workloads.service.interarrival": "40s"}
        batch, _ = measure(DEFAULTS | busy | service, live)
        wait = fmean(m.median_wait_seconds for m in batch if m.median_wait_seconds is not None)
        print(f"Service thinks for {job_time}: median batch wait {wait * 1000:.1f} ms", flush=True)


if __name__ == "__main__":
    for where in sys.argv[1:] or ("lab", "live"):
        if where not in ("lab", "live"):
            sys.exit('Give "lab", "live" or nothing.')
        print(f"\n{where}\n", flush=True)
        print_conflicts(where == "live")
        print_waits(where == "live")
