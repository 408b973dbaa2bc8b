"""The server's own snapshot of the cell, for questions about room."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cellsched.cellstate.delta import EVERY_PLACEMENT
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.store.database import Connection, connect
from cellsched.cellstate.store.deltas import DeltaReader
from cellsched.server.locks import acquire_with_timeout


class CellCopy:
    def __init__(self, database_url: str) -> None:
        self.last_seen, self.read_at = Snapshot(), -math.inf
        self._url, self._lock = database_url, asyncio.Lock()
        self._connection: Connection | None = None
        self._reader: DeltaReader | None = None

    @asynccontextmanager
    async def current(self, with_placements: bool = False) -> AsyncIterator[Snapshot]:
        """The caller has it to itself, and may plan on it."""
        asked_at, cell = time.monotonic(), self.last_seen
        async with acquire_with_timeout(self._lock):
            if self.read_at < asked_at or with_placements:  # or it shares a read made meanwhile
                await self._read(with_placements)
            try:
                yield cell
            finally:
                cell.roll_back()
                cell.jobs.clear()

    async def catch_up(self) -> None:
        """So that no request has much to read."""
        async with self.current():
            pass

    async def _read(self, with_placements: bool) -> None:
        began, reader, self._reader = time.monotonic(), self._reader, None  # until it is done
        if self._connection is None or self._connection.is_closed():
            self._connection, reader = await connect(self._url, is_reconnect=True), None
        if reader is None:
            reader = DeltaReader(self._connection, scheduler="")
        self.last_seen.apply(await reader.read(EVERY_PLACEMENT if with_placements else 0))
        self._reader, self.read_at, self.last_seen.now = reader, began, time.time()
