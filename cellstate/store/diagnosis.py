"""What `doctor` asks PostgreSQL."""

import time
from collections.abc import AsyncIterator

from cellsched.cellstate.store.database import Connection
from cellsched.cellstate.store.pooler import POOLER_PROBLEM, POOLER_REMEDY, PooledConnection
from cellsched.cellstate.views import Finding

CLOCK_SECONDS_MAX = 2.0
_SNAPSHOT_SECONDS_MAX = 10
_RISKY_SETTINGS = """
SELECT name FROM pg_settings
WHERE name IN ('fsync', 'synchronous_commit', 'full_page_writes', 'autovacuum') AND setting = 'off'
"""
# Other roles' times are hidden from an ordinary one, but how far behind they are is not.
_OLD_SNAPSHOTS = """
SELECT format('%s (pid %s, role %s)', nullif(application_name, ''), pid, usename)
FROM pg_stat_activity
WHERE (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL AND datname = current_database())
  AND usename IS NOT NULL
  AND (xact_start < now() - $1 * interval '1s'
       OR greatest(age(backend_xmin), age(backend_xid)) > 10000)
UNION ALL
SELECT format('replication slot %s', slot_name) FROM pg_replication_slots WHERE age(xmin) > 10000
"""
_STANDBYS = """
SELECT count(*), current_setting('synchronous_standby_names') <> ''
                 AND current_setting('synchronous_commit') NOT IN ('off', 'local')
FROM pg_stat_replication
"""
_SHARED_USERS = """
SELECT format('%s (%s)', run_as, string_agg(DISTINCT team, ', ')) FROM token
WHERE role IN ('member', 'admin') AND run_as <> 'nobody'
GROUP BY run_as HAVING count(DISTINCT team) > 1
"""


async def diagnose(connection: Connection) -> AsyncIterator[Finding]:
    async def listed(query: str, *arguments: object) -> str:
        return ", ".join(row[0] for row in await connection.fetch(query, *arguments))

    off = await listed(_RISKY_SETTINGS)
    yield Finding.of(
        "fsync",
        off and f"PostgreSQL has these off: {off}. A crash can lose jobs, or tables can swell.",
        "Turn them on in postgresql.conf, and reload it.",
    )
    holders = await listed(_OLD_SNAPSHOTS, _SNAPSHOT_SECONDS_MAX)
    yield Finding.of(
        "old snapshots",
        holders and f"These keep dead rows from being cleared, which slows the cell: {holders}.",
        "Let it finish, or run SELECT pg_terminate_backend(PID). Read from a standby instead.",
    )
    is_pooled = type(connection) is PooledConnection  # asyncpg makes isinstance true of any
    yield Finding.of("pooler", is_pooled and POOLER_PROBLEM, POOLER_REMEDY)

    [(standbys, is_synchronous)] = await connection.fetch(_STANDBYS)
    if is_synchronous and not standbys:
        problem = "No standby is connected, so every write waits for one."
        yield Finding("replication", problem, "Start one, or empty synchronous_standby_names.")
    else:
        risk = standbys and not is_synchronous and "A failover could lose acknowledged jobs."
        remedy = "Set synchronous_standby_names = 'ANY 1 (*)', and synchronous_commit = on."
        yield Finding.of("replication", risk, remedy)

    before = time.time()
    theirs = await connection.fetchval("SELECT date_part('epoch', clock_timestamp())")
    apart = max(theirs - time.time(), before - theirs)
    yield Finding.of(
        "clocks",
        apart > CLOCK_SECONDS_MAX and f"This host and the database are {apart:.0f} s apart.",
        "Run NTP on both: schedulers compare timeouts and reservations with their own clock.",
    )
    if await connection.fetchval("SELECT has_table_privilege('token', 'SELECT')"):
        shared = await listed(_SHARED_USERS)
        yield Finding.of(
            "OS users",
            shared and f"Teams that share a user can signal each other's tasks: {shared}.",
            "Give each team its own with `cellsched token create --run-as`.",
        )
