"""Turns the supervisor's meter readings into each task's use, its peak, and what it needs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from cellsched.cellstate.attempts import Attempt
from cellsched.cellstate.estimates import estimate
from cellsched.cellstate.wire import Use

_IDLE = Use(0, 0)


@dataclass
class _Watch:
    request: Use
    needs: Use | None
    """As last told. None where an earlier agent may have told anything."""
    period_began: float
    read_at: float | None = None
    cpu_seconds: float = 0.0
    use: Use | None = None
    peak: Use = _IDLE
    this_period: Use = _IDLE
    last_period: Use | None = None


class Estimator:
    """A task needs its peak over the last one to two periods, and for the first, all it asked."""

    def __init__(self, period_seconds: float) -> None:
        self._period_seconds = period_seconds
        self._watches: dict[int, _Watch] = {}

    def follow(self, attempt: Attempt, now: float, inherited: bool = False) -> Attempt:
        """Returns an ended attempt with its peak filled in."""
        if attempt.ended_at is None:
            request = Use(attempt.cpu_millis, attempt.memory_bytes)
            self._watches.setdefault(
                attempt.id, _Watch(request, None if inherited else request, now)
            )
        elif (watch := self._watches.pop(attempt.id, None)) and watch.use:
            return replace(attempt, cpu_peak_millis=watch.peak.cpu_millis)
        return attempt

    def read(self, meters: Iterable[tuple[int, float, int]], now: float) -> dict[int, Use]:
        """Takes each attempt's CPU seconds and memory. Returns the needs that have changed."""
        news = {}
        for attempt_id, cpu_seconds, memory_bytes in meters:
            if not (watch := self._watches.get(attempt_id)):
                continue
            if watch.read_at is not None and now > watch.read_at:
                cpu_millis = round(1000 * (cpu_seconds - watch.cpu_seconds) / (now - watch.read_at))
                self._note(watch, Use(cpu_millis, memory_bytes), now)
            watch.read_at, watch.cpu_seconds = now, cpu_seconds
            if (needs := _needs(watch)) != watch.needs:
                news[attempt_id] = watch.needs = needs
        return news

    def _note(self, watch: _Watch, use: Use, now: float) -> None:
        watch.use, watch.peak = use, _larger(watch.peak, use)
        watch.this_period = _larger(watch.this_period, use)
        if now - watch.period_began >= self._period_seconds:
            watch.period_began, watch.last_period, watch.this_period = now, watch.this_period, use

    def uses(self) -> dict[int, Use]:
        return {id: watch.use for id, watch in self._watches.items() if watch.use}

    def peaks(self) -> dict[int, Use]:
        return {id: watch.peak for id, watch in self._watches.items() if watch.use}


def _needs(watch: _Watch) -> Use:
    if watch.last_period is None:
        return watch.request
    use, asked = _larger(watch.last_period, watch.this_period), watch.request
    return Use(
        estimate(use.cpu_millis, asked.cpu_millis), estimate(use.memory_bytes, asked.memory_bytes)
    )


def _larger(one: Use, other: Use) -> Use:
    return Use(max(one.cpu_millis, other.cpu_millis), max(one.memory_bytes, other.memory_bytes))
