"""The geometry of charts over time. A template draws them, on a square of 100 by 100."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.samples import Sample, read_history
from cellsched.transactions.samples import COARSE_PERIOD, KEPT, PERIOD

Window = Literal["5m", "1h", "6h", "1d", "7d"]
Values = Sequence[float | None]

_LENGTHS_AND_STEPS: dict[Window, tuple[timedelta, timedelta]] = {
    "5m": (timedelta(minutes=5), PERIOD),
    "1h": (timedelta(hours=1), timedelta(minutes=1)),
    "6h": (timedelta(hours=6), COARSE_PERIOD),
    "1d": (timedelta(days=1), 4 * COARSE_PERIOD),
    "7d": (KEPT, 24 * COARSE_PERIOD),
}


class Line(NamedTuple):
    name: str
    path: str


class Chart(NamedTuple):
    lines: list[Line]
    ticks: list[str]
    """At the top, the middle and the bottom."""
    readings: list[tuple[float, str]]
    """What a pointer at each position is told."""


@dataclass(frozen=True)
class History:
    window: Window
    samples: list[Sample]

    @classmethod
    async def read(cls, database: Database, window: Window) -> History:
        return cls(window, await read_history(database, *_LENGTHS_AND_STEPS[window]))

    @property
    def length(self) -> timedelta:
        return _LENGTHS_AND_STEPS[self.window][0]

    def chart(
        self, series: Mapping[str, Values], label: Callable[[float], str], top_min: float
    ) -> Chart:
        """Each series has a value, or None, for each sample."""
        highest = max((v for values in series.values() for v in values if v), default=0)
        top = _round_up(highest) if highest > top_min else top_min
        lines = [Line(name, self._path(values, top)) for name, values in series.items()]
        readings = []
        for sample, *values in zip(self.samples, *series.values(), strict=True):
            pairs = zip(series, values, strict=True)
            told = "".join(f"\n{name}: {label(v)}" for name, v in pairs if v is not None)
            readings.append((self._x(sample.at), f"{sample.at:%a %H:%M:%S} UTC{told}"))
        return Chart(lines, [label(top), label(top / 2), label(0)], readings)

    def _x(self, at: datetime) -> float:
        return round(max(100 - 100 * (self.samples[-1].at - at) / self.length, 0), 2)

    def _path(self, values: Values, top: float) -> str:
        """The line breaks where a few steps in a row have no value."""
        gap, path = 3 * _LENGTHS_AND_STEPS[self.window][1], []
        drawn_at: datetime | None = None
        for sample, value in zip(self.samples, values, strict=True):
            if value is not None:
                point = f"{self._x(sample.at)} {100 - 100 * value / top:.1f}"
                is_joined = drawn_at and sample.at - drawn_at <= gap
                path.append(f"L{point}" if is_joined else f"M{point}h0")  # h0 makes a dot
                drawn_at = sample.at
        return "".join(path)


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 1.2, 2, 3, 4, 6, 8, 10) if factor * power >= value)
