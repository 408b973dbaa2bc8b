"""Interrupts a policy that does not return."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from cellsched.cellstate.units import format_seconds


class TimeLimitExceeded(BaseException):
    """Not an `Exception`, so that a policy's own `except Exception` cannot swallow it."""


class TimeLimit:
    """Arming takes system calls, so it is done once for many short calls."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.applies = False
        """Only code that runs while this is set is interrupted."""

    @contextmanager
    def armed(self) -> Iterator[None]:
        handler = signal.signal(signal.SIGALRM, self._interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, self._seconds, self._seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    def _interrupt(self, *_: object) -> None:
        """Comes again after each period, since a bare `except` or a `__del__` may swallow it."""
        if self.applies:
            limit = format_seconds(self._seconds)
            raise TimeLimitExceeded(f"no answer in {limit} (see --time-limit).")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    limit = TimeLimit(seconds)
    limit.applies = True
    with limit.armed():
        yield
