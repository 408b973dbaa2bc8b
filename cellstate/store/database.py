"""Connections for the long-lived processes, and the failures that mean "try again later"."""

import asyncio
import json
import math
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import asyncpg

from cellsched.cellstate.errors import (
    CellError,
    LoginRefusedError,
    NoDatabaseError,
    SchemaVersionError,
)
from cellsched.cellstate.store.database_url import (
    APPLICATION_NAME,
    DatabaseUrl,
    parse_database_url,
)
from cellsched.cellstate.store.pooler import (
    PooledConnection,
    is_behind_pooler,
    settings_statement,
    warn_of_pooler,
)
from cellsched.cellstate.store.version import SCHEMA_REVISION, DatabaseVersion

SCHEMA = "cellsched"
WORK_CHANNEL = "cellsched_work"
"""Wakes schedulers. The payload names one with new work, or is empty when there is new room."""
TASKS_CHANNEL = "cellsched_tasks"
"""Wakes servers: placements or jobs have changed."""
UPKEEP_CHANNEL = "cellsched_upkeep"
"""Wakes servers: a job has ended that another comes after."""
LOGS_CHANNEL = "cellsched_logs"
REPLICA_SILENCE_SECONDS = 2.0
CONNECT_TIMEOUT_SECONDS = 3
ACQUIRE_TIMEOUT_SECONDS = 60.0

type Connection = asyncpg.Connection[asyncpg.Record]
type Pool = asyncpg.Pool[asyncpg.Record]
type Database = Connection | Pool | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]

OUTAGES = (
    OSError,
    NoDatabaseError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InvalidTransactionStateError,
    asyncpg.TransactionRollbackError,
    asyncpg.LockNotAvailableError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

_REFUSAL = asyncpg.InvalidAuthorizationSpecificationError
_URL = re.compile(r"(\w+://(?:[^/?]*@)?)([^/?]*)(.*)", re.DOTALL)
_OPTIONS: dict[str, Any] = {
    "command_timeout": 120,
    "server_settings": {"application_name": APPLICATION_NAME},
}
# How long a host may leave packets unanswered. Giving up pays only where there is another.
_SILENCE_SECONDS, _SILENCE_WITH_STANDBY_SECONDS = 30, 3


async def connect(url: str, *, is_reconnect: bool = False) -> Connection:
    """A connection to the primary of a cell whose database is of this release.

    A process that is already running accepts other functions for the same schema revision, since
    those keep their interfaces. So such an upgrade interrupts nothing.
    """
    parsed_url = parse_database_url(url)
    urls = parsed_url.list_asyncpg_urls()
    timeout_seconds = parsed_url.get_integer("connect_timeout", CONNECT_TIMEOUT_SECONDS) or math.inf
    with _explained(url):
        connection = await _first_primary(urls, timeout_seconds)
        try:
            _notice_silence(connection, parsed_url, has_standby=len(urls) > 1)
            require_utf8(connection.get_settings().server_encoding)
            await connection.set_type_codec(
                "jsonb", schema="pg_catalog", encoder=json.dumps, decoder=json.loads
            )
            version = await _read_version(connection)
            version.require_revision() if is_reconnect else version.require_current()
        except BaseException:
            connection.terminate()
            raise
    return connection


class _BoundedPool(asyncpg.Pool):
    """Every query of a pool goes through `acquire`, which asyncpg gives no default timeout."""

    @override
    def acquire(self, *, timeout: float | None = None) -> Any:
        return super().acquire(timeout=timeout or ACQUIRE_TIMEOUT_SECONDS)


async def create_pool(url: str, size: int = 8, *, is_reconnect: bool = False) -> Pool:
    """Checks the database now, unless `is_reconnect` says that this process has done so."""

    async def keep_session(connection: Any) -> None:
        """Our queries change no session state, so skip the round trip that would reset it."""

    if not is_reconnect:
        await (await connect(url)).close()
    options: Any = {
        "connect": lambda *_, **__: connect(url, is_reconnect=True),
        "reset": keep_session,
        "min_size": 0,
        "max_size": size,
    }
    pool: Pool = await _BoundedPool(**(asyncpg.create_pool.__kwdefaults__ or {}) | options)
    return pool


async def _first_primary(urls: list[str], timeout_seconds: float) -> Connection:
    """All are tried at once. asyncpg would spend its whole timeout on a first host that is dark."""
    attempts, chosen = [asyncio.create_task(_open(url, timeout_seconds)) for url in urls], None
    try:
        errors = []
        for attempt in asyncio.as_completed(attempts):
            try:
                return (chosen := await attempt)
            except Exception as error:
                errors.append(error)
        # A refusal is final only if every host gives it.
        raise min(reversed(errors), key=lambda error: isinstance(error, _REFUSAL))
    finally:
        for each in attempts:
            if not each.cancel() and not each.exception() and each.result() is not chosen:
                each.result().terminate()


async def _open(url: str, timeout_seconds: float) -> Connection:
    connection: Connection = await asyncpg.connect(url, timeout=timeout_seconds, **_OPTIONS)
    try:
        if await is_behind_pooler(connection):
            connection.terminate()
            warn_of_pooler()
            pooled: Any = {"connection_class": PooledConnection, "statement_cache_size": 0}
            connection = await asyncpg.connect(url, timeout=timeout_seconds, **_OPTIONS | pooled)
        else:
            await connection.execute(settings_statement("SESSION"))
        if await connection.fetchval("SELECT pg_is_in_recovery()"):
            raise ConnectionRefusedError("it is a standby, and no primary answers")
    except BaseException:
        connection.terminate()
        raise
    return connection


def _notice_silence(connection: Any, url: DatabaseUrl, has_standby: bool) -> None:
    """A host that loses power or network closes nothing, and asyncpg sets no keepalives."""
    link = connection._transport.get_extra_info("socket")
    if link.family != socket.AF_UNIX:
        seconds = _SILENCE_WITH_STANDBY_SECONDS if has_standby else _SILENCE_SECONDS
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, url.get_integer("keepalives", 1))
        for option, value in (
            (socket.TCP_KEEPIDLE, url.get_integer("keepalives_idle", seconds // 3)),
            (socket.TCP_KEEPINTVL, url.get_integer("keepalives_interval", seconds // 3)),
            (socket.TCP_KEEPCNT, url.get_integer("keepalives_count", 0)),
            (socket.TCP_USER_TIMEOUT, url.get_integer("tcp_user_timeout", seconds * 1000)),
        ):
            if value:  # as in libpq, 0 keeps the system's default
                link.setsockopt(socket.IPPROTO_TCP, option, value)


def require_utf8(server_encoding: str | None) -> None:
    if server_encoding not in ("UTF8", None):  # a pooler need not report it
        raise CellError(
            f"The database's encoding is {server_encoding}, and a cell needs UTF8. Create one with "
            "`createdb --encoding UTF8 --template template0 NAME`, and restore any dump into it."
        )


def unreachable(url: str, error: Exception) -> NoDatabaseError:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    problem = f"Cannot use the database at {_without_password(url)}: {cause}."
    if isinstance(error, _REFUSAL):
        return LoginRefusedError(
            f"{problem} Correct CELLSCHED_DATABASE_URL or, for a scheduler, grant its role again."
        )
    return NoDatabaseError(f"{problem} Start PostgreSQL, or correct CELLSCHED_DATABASE_URL.")


def with_login(url: str, user: str, password: str) -> str:
    """Both must need no quoting."""
    match = _URL.fullmatch(url)
    assert match
    path, _, query = match[3].partition("?")
    kept = [each for each in query.split("&") if not each.startswith(("user=", "password="))]
    return f"postgresql://{user}:{password}@{match[2]}{path}?{'&'.join(kept)}".rstrip("?")


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except SchemaVersionError:
        raise
    except (*OUTAGES, asyncpg.PostgresError) as error:
        raise unreachable(url, error) from None
    except ValueError:  # its text may quote a piece of the password
        raise unreachable(url, ValueError("the URL is malformed")) from None


def _without_password(url: str) -> str:
    return re.sub(r"(?<=://).*@|(?<=password=)[^&]*", "", url)


async def _read_version(connection: Connection) -> DatabaseVersion:
    try:
        revision = await connection.fetchval("SELECT version_num FROM alembic_version")
    except asyncpg.UndefinedTableError:
        revision = None
    if revision != SCHEMA_REVISION:
        return DatabaseVersion(revision)
    return DatabaseVersion(
        revision, await connection.fetchval("SELECT digest FROM function_version")
    )
