"""The summary table, as the terminal and the report both show it."""

import math
from collections.abc import Sequence
from typing import Any

_COLUMNS = {
    "conflict_fraction": "CONFLICT FRACTION",
    "claims_repaired": "REPAIRED",
    "repair_seconds": "REPAIR (s)",
    "busyness": "BUSYNESS",
    "wait_seconds": "TO FIRST ATTEMPT (s)",
    "placed_seconds": "TO ALL PLACED (s)",
    "bounded_slowdown": "SLOWDOWN",
    "packing": "PACKING",
    "unplaced": "UNPLACED",
    "attempts_failed": "FAILED ATTEMPTS",
    "jobs_failed": "FAILED JOBS",
}
_SHOWN_IF_NONZERO = {
    "claims_repaired": "repair_seconds",
    "repair_seconds": "repair_seconds",
    "attempts_failed": "attempts_failed",
    "jobs_failed": "attempts_failed",
}
"""Optional columns, each with the metric that must be nonzero in some row."""
_MARKER_NOTES = {
    "≥": "≥ marks a lower bound: jobs unfinished at the end count with their time so far.",
    "∞": "∞ means that every transaction conflicted.",
    "n": "n= counts the seeds that contributed; in the others the metric is undefined.",
}


def summary_table(rows: Sequence[dict[str, Any]]) -> list[list[str]]:
    keys = list(rows[0]["point"])
    short = [key.rpartition(".")[2] for key in keys]
    headings = short if len(set(short)) == len(short) else keys
    columns = {
        key: text
        for key, text in _COLUMNS.items()
        if key not in _SHOWN_IF_NONZERO or any(row[_SHOWN_IF_NONZERO[key]]["mean"] for row in rows)
    }
    return [
        [*(heading.upper() for heading in headings), "SCHEDULER", *columns.values()],
        *(
            [*map(str, row["point"].values()), row["scheduler"]]
            + [_format_metric(row, metric) for metric in columns]
            for row in rows
        ),
    ]


def get_markers(row: dict[str, Any], metric: str) -> tuple[str, str]:
    """Whether the value is a lower bound or infinite, and its seed count if that omits any seed."""
    estimate = row[metric]
    is_infinite = estimate["mean"] is None and estimate["n"]
    return (
        "∞" if is_infinite else "≥" if metric in row["lower_bounds"] else "",
        f"n={estimate['n']}" if 0 < estimate["n"] < _get_seed_count(row) else "",
    )


def explain_table(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The basis of the numbers, and the meaning of each marker in use."""
    seed_counts = sorted({_get_seed_count(row) for row in rows})
    counts = " or ".join(f"{count:,}" for count in seed_counts)
    basis = "One seed" if seed_counts == [1] else f"Means of {counts} seeds, with 95% intervals"
    markers = {m[:1] for row in rows for metric in _COLUMNS for m in get_markers(row, metric)}
    return [
        f"{basis}. Ratios are pooled. Times to first attempt and placement start at submission.",
        *(text for marker, text in _MARKER_NOTES.items() if marker in markers),
    ]


def _get_seed_count(row: dict[str, Any]) -> int:
    return int(row["transactions"]["n"])  # defined in every run


def _format_metric(row: dict[str, Any], metric: str) -> str:
    bound, seed_count = get_markers(row, metric)
    value = "" if bound == "∞" else plus_minus(row[metric]["mean"], row[metric]["ci95"])
    return bound + value + (f" ({seed_count})" if seed_count else "")


def plus_minus(mean: float | None, ci95: float | None) -> str:
    """Three significant digits, or fewer where the interval makes the rest noise."""
    if not mean:
        return "-" if mean is None else "0"
    decimals = 2 - math.floor(math.log10(mean))
    if ci95:
        decimals = min(decimals, 1 - math.floor(math.log10(ci95)))
    text = f"{mean:,.{max(decimals, 0)}f}"
    return text if ci95 is None else f"{text} ±{ci95:,.{max(decimals, 0)}f}"
