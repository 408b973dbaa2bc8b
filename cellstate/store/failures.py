"""Keeps one failing item from stopping a background loop, and logs it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import asyncpg
import structlog

from cellsched.cellstate.errors import NoDatabaseError

CONNECTION_ERRORS = (
    OSError,
    NoDatabaseError,
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
    asyncpg.CrashShutdownError,
    asyncpg.CannotConnectNowError,
)
"""These concern no item, and the reader of the change feed reports them."""

log = structlog.get_logger()


@contextmanager
def confine_failure(operation: str, item: object = None) -> Iterator[None]:
    try:
        yield
    except CONNECTION_ERRORS:
        raise
    except asyncpg.InterfaceError as error:  # also for a connection that has just closed
        log.warning("database call failed", operation=operation, item=item, error=str(error))
    except Exception:
        _log_once(operation, item, minute=time.monotonic() // 60)


@lru_cache(maxsize=1000)
def _log_once(operation: str, item: object, minute: float) -> None:
    log.exception("background operation failed", operation=operation, item=item)
