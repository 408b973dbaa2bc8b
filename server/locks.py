"""Bounds how long a request waits for a lock of its server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cellsched.cellstate.errors import TooManyRequestsError

QUEUE_TIMEOUT_SECONDS = 60.0


@asynccontextmanager
async def acquire_with_timeout(lock: asyncio.Lock | asyncio.Semaphore) -> AsyncIterator[None]:
    try:
        await asyncio.wait_for(lock.acquire(), QUEUE_TIMEOUT_SECONDS)
    except TimeoutError:
        raise TooManyRequestsError(
            f"The request waited {QUEUE_TIMEOUT_SECONDS:g} s behind earlier ones. Try again."
        ) from None
    try:
        yield
    finally:
        lock.release()
