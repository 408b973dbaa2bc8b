"""Bounds the work that many concurrent requests do in one iteration of the event loop."""

import asyncio
import time

_ITERATION_SECONDS_MAX = 0.02


class LoopBudget:
    def __init__(self) -> None:
        self._deadline: float | None = None

    async def acquire(self) -> None:
        """Call before CPU-bound work. Waits for a later iteration if this one's budget is spent."""
        while self._deadline is not None and time.monotonic() > self._deadline:
            await asyncio.sleep(0)
        if self._deadline is None:
            self._deadline = time.monotonic() + _ITERATION_SECONDS_MAX
            asyncio.get_running_loop().call_soon(setattr, self, "_deadline", None)
