"""The settings that our queries need, and how they are kept where a pooler shares out sessions."""

import logging
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import asyncpg

POOLER_PROBLEM = (
    "A connection pooler stands before the database. It passes on no wake-ups and keeps no "
    "prepared statements, so cellsched polls twice a second and is slower."
)
POOLER_REMEDY = "Point CELLSCHED_DATABASE_URL at PostgreSQL itself; a cell needs few connections."
_SETTINGS = {
    "search_path": "cellsched",
    "jit": "off",
    # A plan cached while a table was nearly empty is ruinous once it is full.
    "plan_cache_mode": "force_custom_plan",
    "default_transaction_isolation": "'read committed'",
    # A frozen process must not keep its locks, or hold back vacuum.
    "idle_in_transaction_session_timeout": "'10s'",
}


def settings_statement(scope: str) -> str:
    return "".join(f"SET {scope} {name} = {value};" for name, value in _SETTINGS.items())


async def is_behind_pooler(connection: Any) -> bool:
    """A pooler makes up the process id that it greets with. This asks without preparing."""
    query = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
    return bool(await connection.execute(query) == "SELECT 0")


@cache
def warn_of_pooler() -> None:
    logging.getLogger(__name__).warning(f"{POOLER_PROBLEM} {POOLER_REMEDY}")


def _in_a_transaction(method: Callable[..., Awaitable[Any]]) -> Any:
    async def call(self: PooledConnection, query: str, *arguments: Any, **options: Any) -> Any:
        if query.startswith("BEGIN"):
            return await method(self, query + settings_statement("LOCAL"))
        if self.is_in_transaction():
            return await method(self, query, *arguments, **options)
        async with self.transaction(isolation="read_committed"):
            return await method(self, query, *arguments, **options)

    return call


class PooledConnection(asyncpg.Connection):
    """Only a transaction is sure to stay in one session, so each statement gets one."""

    execute = _in_a_transaction(asyncpg.Connection.execute)
    executemany = _in_a_transaction(asyncpg.Connection.executemany)
    fetch = _in_a_transaction(asyncpg.Connection.fetch)
    fetchrow = _in_a_transaction(asyncpg.Connection.fetchrow)
    fetchval = _in_a_transaction(asyncpg.Connection.fetchval)

    async def add_listener(self, channel: str, callback: Any) -> None:
        """Notifications would go to whoever has the session then."""
