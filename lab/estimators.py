"""Estimates over seeds, as `{mean, ci95, n}`. `n` counts the seeds that contributed."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import TypedDict


class Estimate(TypedDict):
    mean: float | None
    ci95: float | None
    """The half-width of the 95% interval."""
    n: int


def interval(values: Sequence[float | None]) -> Estimate:
    """The mean over the seeds that define it."""
    defined = [value for value in values if value is not None]
    if len(defined) < 2:
        return {"mean": defined[0] if defined else None, "ci95": None, "n": len(defined)}
    return {"mean": fmean(defined), "ci95": _compute_half_width(defined), "n": len(defined)}


def pool_ratios(ratios: Sequence[tuple[float, float]]) -> Estimate:
    """The sum of the numerators over the sum of the denominators, with a delta-method interval.

    A seed whose denominator is 0 still contributes its numerator. If every denominator is 0 the
    ratio is infinite, which JSON cannot represent: `mean` is None although `n` is positive.
    """
    ratios = [ratio for ratio in ratios if any(ratio)]
    seed_count, total = len(ratios), sum(denominator for _, denominator in ratios)
    if not total:
        return {"mean": None, "ci95": None, "n": seed_count}
    mean = sum(numerator for numerator, _ in ratios) / total
    residuals = [numerator - mean * denominator for numerator, denominator in ratios]
    ci95 = _compute_half_width(residuals) * seed_count / total if seed_count > 1 else None
    return {"mean": mean, "ci95": ci95, "n": seed_count}


def _compute_half_width(values: Sequence[float]) -> float:
    return _student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))


def _student_t(freedom: int) -> float:
    """The 97.5th percentile: tabled while that matters, then by its series in 1/freedom."""
    table = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)
    if freedom <= len(table):
        return table[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
