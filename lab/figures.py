"""The report's figures, sized and labelled for a paper."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.units import parse_bytes, parse_seconds
from cellsched.lab.summary import get_markers

Row = dict[str, Any]

AXIS_LABELS = {
    "conflict_fraction": "Conflict fraction\n(conflicted / clean transactions)",
    "busyness": "Busyness\n(share of time deciding)",
    "wait_seconds": "Mean wait for first attempt (s)",
    "placed_seconds": "Mean time until placed (s)",
    "bounded_slowdown": "Mean bounded slowdown",
    "packing": "Packing\n(usable share of free CPU)",
}
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "text.parse_math": False,
    "svg.hashsalt": "cellsched",
}
# Okabe and Ito's colours, which colour-blind readers can tell apart; markers differ as well.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvPX<>"
_LOG_RATIO = 30
_PANELS_PER_ROW = 3
_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def figures(rows: Sequence[Row]) -> Iterator[tuple[str, Figure]]:
    for metric in AXIS_LABELS:
        if any(row[metric]["n"] for row in rows):
            yield metric, _against_sweep(rows, metric)
    if any(row["lost_to"] for row in rows):
        yield "losses", _losses(rows)


def _against_sweep(rows: Sequence[Row], metric: str) -> Figure:
    """A panel for each scheduler, the first swept key across, and a series for the other keys."""
    across, *others = list(rows[0]["point"]) or [""]
    panels: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if metric != "packing" or row["scheduler"] == rows[0]["scheduler"]:
            title = "whole cell" if metric == "packing" else f"{row['scheduler']} scheduler"
            panels[title][", ".join(str(row["point"][key]) for key in others)].append(row)

    ticks = list(dict.fromkeys(row["point"].get(across, "") for row in rows))
    amounts, unit = _as_amounts(ticks)
    if 0 in amounts and any(0 < amount * 8 < max(amounts) for amount in amounts):
        amounts, unit = [], ""  # a log axis has no place for 0, and a linear one would crowd
    columns, lines = min(len(panels), _PANELS_PER_ROW), math.ceil(len(panels) / _PANELS_PER_ROW)
    figure = Figure((3.2 * columns + 0.7, 2.8 * lines + 0.6 * bool(others)), layout="constrained")
    for number, (title, series) in enumerate(panels.items()):
        axes = figure.add_subplot(lines, columns, number + 1)
        for rank, (label, members) in enumerate(series.items()):
            slots = np.array([ticks.index(row["point"].get(across, "")) for row in members])
            dodge = 0.5 * (rank - (len(series) - 1) / 2) / len(series)
            means, errors = (
                np.array([row[metric][key] for row in members], float) for key in ("mean", "ci95")
            )
            positions = np.array(amounts)[slots] if amounts else slots + dodge
            for position, row in zip(positions, members, strict=True):
                _annotate_point(axes, position, row, metric, _COLOURS[rank % len(_COLOURS)])
            axes.errorbar(
                positions,
                means,
                [np.minimum(errors, means), errors],  # no metric is ever negative
                label=label,
                color=_COLOURS[rank % len(_COLOURS)],
                marker=_MARKERS[rank % len(_MARKERS)],
                linestyle=("-", "--", "-.", ":")[rank % 4] if amounts else "",
                # Hollow, and each smaller than the last, so that series that coincide all show.
                markersize=4.5 + 1.5 * (min(len(series), 4) - 1 - rank % 4),
                markerfacecolor="none" if others else None,
                linewidth=1.2,
                capsize=2.5,
            )
        _scale_y(axes, [row[metric] for members in series.values() for row in members])
        _label_x(axes, ticks, amounts)
        axes.set(
            title=title,
            xlabel=across.removeprefix("schedulers.")
            .removeprefix("*.")
            .replace(".", " ")
            .replace("_", " ")
            + unit,
        )
        axes.set_ylabel(AXIS_LABELS[metric] if number % columns == 0 else "")
    if any(metric in row["lower_bounds"] for row in rows):
        figure.supxlabel("≥ lower bound: includes unfinished jobs", fontsize="small")
    if others:
        handles, labels = figure.axes[0].get_legend_handles_labels()
        title = ", ".join(others)
        figure.legend(handles, labels, title=title, loc="outside upper center", ncols=2 * columns)
    return figure


def _annotate_point(axes: Axes, position: float, row: Row, metric: str, color: str) -> None:
    """An infinite value has no point, so its marker goes at the top of the panel."""
    if text := " ".join(filter(None, get_markers(row, metric))):
        mean = row[metric]["mean"]
        axes.annotate(
            text,
            (position, 0.9 if mean is None else mean),
            xytext=(4, 3),
            xycoords=("data", "axes fraction" if mean is None else "data"),
            textcoords="offset points",
            color=color,
            annotation_clip=False,
        )


def _as_amounts(values: list[Any]) -> tuple[list[float], str]:
    """The values as numbers and their unit, or nothing if they are categories."""
    if all(isinstance(value, int | float) for value in values):
        return values, ""
    for parse, scale, unit in ((parse_seconds, 1, " (s)"), (parse_bytes, 2**30, " (GiB)")):
        with suppress(InputError):
            return [parse(value) / scale for value in values], unit
    return [], ""


def _label_x(axes: Axes, ticks: list[Any], amounts: list[float]) -> None:
    if not amounts:
        is_long = sum(len(str(tick)) for tick in ticks) > 34
        tilt: Any = {"rotation": 25, "ha": "right"} if is_long else {}
        axes.set_xticks(range(len(ticks)), map(str, ticks), **tilt)
        axes.set_xlim(-0.5, len(ticks) - 0.5)
        axes.grid(False, axis="x")
        return
    if 0 < min(amounts) * 8 <= max(amounts):
        axes.set_xscale("log")
    if len(amounts) <= 8:
        axes.set_xticks(amounts)
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(_PLAIN)


def _scale_y(axes: Axes, points: list[dict[str, Any]]) -> None:
    means = [point["mean"] for point in points if point["mean"] is not None]
    positive = [mean for mean in means if mean > 0]
    top = max(((p["mean"] or 0) + (p["ci95"] or 0) for p in points), default=0) or 1
    if not positive or max(positive) < _LOG_RATIO * min(positive):
        axes.set_ylim(-0.03 * top, 1.1 * top)
    elif len(positive) == len(means):
        axes.set_yscale("log")
        axes.set_ylim(bottom=min(positive) / 3)
    else:  # linear near the axis, so that an exact 0 has a place
        floor = 10 ** math.floor(math.log10(min(positive)))
        axes.set_yscale("symlog", linthresh=floor, linscale=0.6)
        axes.set_ylim(-floor / 5, 1.5 * top)
    axes.yaxis.set_major_formatter(_PLAIN)


def _losses(rows: Sequence[Row]) -> Figure:
    """A line for each point, and a column for each pair of loser and winner."""
    pairs = sorted({(row["scheduler"], winner) for row in rows for winner in row["lost_to"]})
    points: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(pairs))
    for row in rows:
        line = points[", ".join(map(str, row["point"].values()))]
        for winner, claims in row["lost_to"].items():
            line[pairs.index((row["scheduler"], winner))] = claims
    lost = np.array(list(points.values()))
    width = 1.2 + 0.07 * max(map(len, points)) + max(1.05 * len(pairs), 2.4)
    figure = Figure((width, 1.2 + 0.24 * len(points)), layout="constrained")
    axes = figure.add_subplot(
        title="Claims lost per run",
        ylabel=", ".join(k.rpartition(".")[2] for k in rows[0]["point"]),
    )
    shade = np.log1p(lost) / np.log1p(lost.max())
    axes.pcolormesh(shade, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=1)
    axes.set_xticks(np.arange(len(pairs)) + 0.5, [f"{a} lost\nto {b}" for a, b in pairs])
    axes.set_yticks(np.arange(len(points)) + 0.5, list(points))
    axes.invert_yaxis()
    axes.grid(False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for (y, x), claims in np.ndenumerate(lost):
        ink = "white" if shade[y, x] > 0.62 else "black"
        text = f"{claims:,.0f}" if claims >= 10 else f"{claims:.2g}"
        axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=ink)
    return figure
