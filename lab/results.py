"""What the runs of a sweep measured, per seed and summarised."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean
from typing import Any

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.views import SchedulerStats
from cellsched.lab.estimators import Estimate, interval, pool_ratios
from cellsched.lab.measurement import FailureCounts, Measurement
from cellsched.lab.sweep import Sweep
lazy from cellsched.lab.report import save

METRICS = [each.name for each in fields(SchedulerStats)[1:] + fields(FailureCounts)]


@dataclass(frozen=True)
class Results:
    sweep: Sweep
    runs: list[tuple[int, int, list[Measurement]]]
    """The position of a point, a seed, and what each scheduler measured."""
    files: dict[str, str]
    """The SHA-256 of each trace, snapshot and policy, as it was when the runs began."""
    notes: list[str]
    is_live: bool = False

    @property
    def rows(self) -> list[dict[str, Any]]:
        """As `compare --json` prints: per point and scheduler, each metric's mean, ci95 and n."""
        return [
            {"point": self.sweep.points[point].values, "scheduler": scheduler}
            | {metric: estimate_metric(metric, seeds) for metric in METRICS}
            | {"lower_bounds": _list_lower_bounds(seeds), "lost_to": _mean_losses(seeds)}
            for (point, scheduler), seeds in self._by_row().items()
        ]

    @property
    def per_seed(self) -> list[dict[str, Any]]:
        """Flat and tidy, as `pandas.DataFrame` wants it."""
        return [
            self.sweep.points[point].values
            | {"seed": seed, "scheduler": each.stats.scheduler}
            | {metric: each.get_metric(metric) for metric in METRICS}
            | {"lower_bounds": " ".join(_list_lower_bounds([each]))}
            for point, seed, measurements in self.runs
            for each in measurements
        ]

    def save(self, directory: str | Path) -> Path:
        """Write the CSV, the figures, the report and the settings. Returns the report's path."""
        return save(self, Path(directory))

    def _by_row(self) -> dict[tuple[int, str], list[Measurement]]:
        grouped = defaultdict(list)
        for point, _, measurements in self.runs:
            for each in measurements:
                grouped[point, each.stats.scheduler].append(each)
        return grouped


def claim_directory(directory: Path) -> None:
    """Results may have taken hours, so they never replace earlier ones."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise InputError(f"{directory} is not empty. Choose a new directory for the results.")
    except OSError as error:
        raise InputError(f"Cannot use {directory}: {error.strerror}. Choose another.") from None


def estimate_metric(metric: str, seeds: Sequence[Measurement]) -> Estimate:
    if metric in seeds[0].ratio_terms:
        return pool_ratios([each.ratio_terms[metric] for each in seeds])
    return interval([each.get_metric(metric) for each in seeds])


def _list_lower_bounds(seeds: Sequence[Measurement]) -> list[str]:
    return [metric for metric in METRICS if any(metric in each.lower_bounds for each in seeds)]


def _mean_losses(seeds: Sequence[Measurement]) -> dict[str, float] | None:
    known = [each.lost_to for each in seeds if each.lost_to is not None]
    winners = sorted({winner for losses in known for winner in losses})
    return {w: fmean(losses.get(w, 0) for losses in known) for w in winners} if known else None
