"""Limits each team to a few running requests, so that its others queue behind those alone.

That bounds the team's entries in every queue that teams share: the event loop, the workers, the
connection pool and the snapshot's lock. A team with a long queue is also throttled while another
team has jobs, since it would still saturate the database and the host's CPUs.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from weakref import WeakValueDictionary

from cellsched.cellstate.errors import TooManyRequestsError
from cellsched.cellstate.store.database import Pool
from cellsched.cellstate.store.jobs import is_other_team_active
from cellsched.server.locks import acquire_or_reject

SLOTS_PER_TEAM = 4
LARGE_REQUESTS_PER_TEAM_MAX = 100
UNTHROTTLED_QUEUE_LENGTH_MAX = 16
_THROTTLED_TIME_SHARE = 0.2
_IDLE_SECONDS_MAX = 2.0
_CONTENTION_CACHE_SECONDS = 1.0


class RequestQueue:
    def __init__(self, slot_count: int, check_contention: Callable[[], Awaitable[bool]]) -> None:
        self.length, self._semaphore = 0, asyncio.Semaphore(slot_count)
        self._idle_factor = slot_count / _THROTTLED_TIME_SHARE - 1
        self._check_contention, self._next_check_time = check_contention, 0.0
        self._is_contended = False

    async def acquire(self) -> float:
        """Returns the time at which the slot was acquired."""
        self.length += 1
        try:
            if self._is_long() and time.monotonic() >= self._next_check_time:
                self._next_check_time = time.monotonic() + _CONTENTION_CACHE_SECONDS
                self._is_contended = await self._check_contention()
            semaphore = self._semaphore  # a free slot needs no timer
            await (acquire_or_reject(semaphore) if semaphore.locked() else semaphore.acquire())
        finally:
            self.length -= 1
        return time.monotonic()

    def release(self, acquire_time: float) -> None:
        """A throttled slot first stays idle, in proportion to the time for which it was held."""
        if self._is_long() and self._is_contended:
            idle_seconds = self._idle_factor * (time.monotonic() - acquire_time)
            loop = asyncio.get_running_loop()
            loop.call_later(min(idle_seconds, _IDLE_SECONDS_MAX), self._semaphore.release)
        else:
            self._semaphore.release()

    def _is_long(self) -> bool:
        return self.length > UNTHROTTLED_QUEUE_LENGTH_MAX


_held_slots = ContextVar[list[tuple[RequestQueue, float]]]("held_slots")


class TeamSlots:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._queues = pool, WeakValueDictionary[tuple[str, bool], RequestQueue]()

    @asynccontextmanager
    async def hold_slot(self, team: str, *, is_large: bool = False) -> AsyncIterator[None]:
        """Large requests have one slot of their own, which bounds a team's workers and memory."""
        if (queue := self._queues.get((team, is_large))) is None:
            queue = self._queues[team, is_large] = RequestQueue(
                1 if is_large else SLOTS_PER_TEAM, partial(is_other_team_active, self._pool, team)
            )
        if is_large and queue.length + 1 >= LARGE_REQUESTS_PER_TEAM_MAX:
            raise TooManyRequestsError(
                f'Team "{team}" has {LARGE_REQUESTS_PER_TEAM_MAX} large requests queued. '
                "Retry later."
            )
        _held_slots.set([(queue, await queue.acquire())])
        try:
            yield
        finally:
            release_slot()


def release_slot() -> None:
    """For the rest of a request whose work is done in a queue that has its own limits."""
    if held := _held_slots.get(None):
        queue, acquire_time = held.pop()
        queue.release(acquire_time)


async def wait_without_slot[Result](awaitable: Awaitable[Result]) -> Result:
    """For a wait that uses nothing shared. The request then queues for a slot again."""
    if not (held := _held_slots.get(None)):
        return await awaitable
    [(queue, _)] = held
    release_slot()
    try:
        return await awaitable
    finally:
        held.append((queue, await queue.acquire()))
