"""What one scheduler measured in one run, simulated or live."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any, Self

from cellsched.cellstate.views import SchedulerStats


@dataclass
class JobSamples:
    """One metric's value for each job."""

    observed: list[float] = field(default_factory=list)
    censored: list[float] = field(default_factory=list)
    """The values so far, of the jobs that had not reached the metric's event when the run ended."""


@dataclass
class FailureCounts:
    """Defined in docs/metrics.md."""

    attempts_failed: int = 0
    tasks_failed: int = 0
    jobs_failed: int = 0


@dataclass(frozen=True)
class Measurement:
    stats: SchedulerStats
    claim_count: int
    lower_bounds: Sequence[str]
    """The metrics that include censored jobs."""
    median_wait_seconds: float | None
    observed_wait_seconds: float | None
    """`wait_seconds` without the censored jobs, as Google's Omega simulator defines it."""
    lost_to: dict[str, int] | None = None
    """Claims lost in a race, by the scheduler that last won the machine. Not known when live."""
    misfits: int = 0
    """Jobs that not even the empty cell could hold. Not known when live."""
    failure_counts: FailureCounts | None = None
    """Not known when live."""

    @classmethod
    def from_samples(
        cls,
        stats: SchedulerStats,
        claim_count: int,
        samples: Mapping[str, JobSamples],
        lost_to: dict[str, int] | None = None,
        failure_counts: FailureCounts | None = None,
    ) -> Self:
        """Replaces each metric of `stats` that `samples` names with its mean over all jobs."""
        values = {metric: each.observed + each.censored for metric, each in samples.items()}
        means: dict[str, Any] = {metric: fmean(v) if v else None for metric, v in values.items()}
        waits, observed_waits = values["wait_seconds"], samples["wait_seconds"].observed
        return cls(
            replace(stats, **means),
            claim_count,
            [metric for metric, each in samples.items() if each.censored],
            median(waits) if waits else None,
            fmean(observed_waits) if observed_waits else None,
            lost_to,
            failure_counts=failure_counts,
        )

    def get_metric(self, metric: str) -> Any:
        if hasattr(self.stats, metric):
            return getattr(self.stats, metric)
        return getattr(self.failure_counts, metric) if self.failure_counts else None

    @property
    def ratio_terms(self) -> dict[str, tuple[float, float]]:
        """The numerator and denominator of each metric that is pooled over seeds."""
        stats, claims, transactions = self.stats, self.claim_count, self.stats.transactions
        return {
            "conflict_fraction": (stats.conflicted, transactions - stats.conflicted),
            "conflict_rate": (stats.conflicted, transactions),
            "claims_rejected": (claims - stats.tasks_placed, claims),
            "claims_repaired": ((stats.claims_repaired or 0) * claims, claims),
            "repair_seconds": ((stats.repair_seconds or 0) * transactions, transactions),
        }
