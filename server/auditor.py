"""Bounds the load of `cellsched check`, which any token may ask for and which reads every table."""

import asyncio
import time

from cellsched.cellstate.store.audit import audit
from cellsched.cellstate.store.database import Pool
from cellsched.cellstate.views import Invariant
from cellsched.server.team_slots import release_slot

_DELAY_FACTOR = 3
_DELAY_SECONDS_MAX = 60.0


class Auditor:
    """Runs one audit at a time, and after each waits three times as long as it took."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._lock = pool, asyncio.Lock()
        self._next_audit: asyncio.Task[list[Invariant]] | None = None
        self._next_start_time = 0.0

    async def run_audit(self) -> list[Invariant]:
        """Callers share the next audit to start, so no result is older than its request."""
        self._next_audit = self._next_audit or asyncio.create_task(self._run_when_due())
        release_slot()
        return await asyncio.shield(self._next_audit)

    async def _run_when_due(self) -> list[Invariant]:
        async with self._lock:
            await asyncio.sleep(max(self._next_start_time - time.monotonic(), 0))
            self._next_audit, start_time = None, time.monotonic()
            try:
                return await audit(self._pool)
            finally:
                delay_seconds = _DELAY_FACTOR * (time.monotonic() - start_time)
                self._next_start_time = time.monotonic() + min(delay_seconds, _DELAY_SECONDS_MAX)
