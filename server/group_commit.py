"""Many callers, one write."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate

from cellsched.cellstate.errors import TooManyRequestsError
from cellsched.cellstate.store.database import OUTAGES
from cellsched.server.locks import QUEUE_TIMEOUT_SECONDS

QUEUE_LENGTH_MAX = 100_000
_WEIGHT_MAX = 1000
"""Of one write, so that the next stage can start on it while the rest is being written."""

type _Call[Item, Outcome] = tuple[Item, asyncio.Future[Outcome], float]
"""The number is the deadline for its write to start."""


class GroupCommit[Item, Outcome]:
    """Whatever arrives during one write goes in the next. A lone call never waits."""

    def __init__(
        self,
        write: Callable[[list[Item]], Awaitable[Sequence[Outcome] | None]],
        weigh: Callable[[Item], int] = lambda _: 1,
    ) -> None:
        self._write, self._weigh = write, weigh
        self._waiting: list[_Call[Item, Outcome]] = []
        self._writer: asyncio.Task[None] | None = None

    def __call__(self, item: Item) -> asyncio.Future[Outcome]:
        future = asyncio.get_running_loop().create_future()
        if len(self._waiting) >= QUEUE_LENGTH_MAX:
            message = f"{QUEUE_LENGTH_MAX:,} calls are waiting for the database. Try again later."
            future.set_exception(TooManyRequestsError(message))
            return future
        self._waiting.append((item, future, time.monotonic() + QUEUE_TIMEOUT_SECONDS))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        while self._waiting:
            weights = accumulate(self._weigh(item) for item, _, _ in self._waiting[:_WEIGHT_MAX])
            size = max(bisect_right(list(weights), _WEIGHT_MAX), 1)
            group, self._waiting = self._waiting[:size], self._waiting[size:]
            await self._write_group(group)

    async def _write_group(self, calls: list[_Call[Item, Outcome]]) -> None:
        now, group = time.monotonic(), []
        for item, future, deadline in calls:
            if now < deadline:
                group.append((item, future, deadline))
            elif not future.done():
                message = (
                    f"The call waited {QUEUE_TIMEOUT_SECONDS:g} s for the database. Try again."
                )
                future.set_exception(TooManyRequestsError(message))
        if not group:
            return
        try:
            outcomes = await self._write([item for item, _, _ in group])
        except Exception as error:
            for entry in group:
                if len(group) > 1 and not isinstance(error, (TooManyRequestsError, *OUTAGES)):
                    await self._write_group([entry])  # one caller's bad item fails only that caller
                elif not entry[1].done():
                    entry[1].set_exception(error)
            return
        for position, (_, future, _) in enumerate(group):
            if not future.done():
                future.set_result(outcomes[position] if outcomes else None)  # type: ignore[arg-type]
