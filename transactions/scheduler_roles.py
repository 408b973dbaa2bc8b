"""Database roles that can read the cell and act as one scheduler, and nothing else."""

import secrets
from contextlib import suppress
from typing import Any

from psycopg import sql
from sqlalchemy import Connection, column, delete, func, insert, select, table
from sqlalchemy.exc import InternalError

from cellsched.cellstate.errors import NotFoundError
from cellsched.cellstate.store.tables import scheduler_role
from cellsched.transactions.actions import record_direct

_CONNECTIONS_MAX = 32
_EXISTING = select(scheduler_role.c.role_name).where(
    scheduler_role.c.role_name.in_(select(table("pg_roles", column("rolname"))))
)


def grant(connection: Connection, scheduler: str) -> tuple[str, str]:
    """Returns a new role and its password. One that the scheduler had before is revoked."""
    _drop(connection, scheduler)
    # Roles belong to the whole PostgreSQL cluster, which may hold other cells.
    role, password = f"cellsched_{secrets.token_hex(8)}", secrets.token_urlsafe(32)
    driver: Any = connection.connection.driver_connection
    hashed = driver.pgconn.encrypt_password(password.encode(), role.encode(), b"scram-sha-256")
    statement = f"CREATE ROLE {role} LOGIN CONNECTION LIMIT {_CONNECTIONS_MAX} PASSWORD {{}}"
    driver.execute(sql.SQL(statement).format(hashed.decode()))
    driver.execute(f"GRANT {role} TO CURRENT_USER")  # or it could not revoke it
    connection.execute(insert(scheduler_role).values(scheduler=scheduler, role_name=role))
    equip_all(connection)
    record_direct(connection, None, "scheduler_grant", scheduler)
    return role, password


def equip_all(connection: Connection) -> None:
    for role in connection.scalars(_EXISTING).all():
        connection.execute(select(func.equip_scheduler_role(role)))


def revoke(connection: Connection, scheduler: str) -> None:
    if not _drop(connection, scheduler):
        raise NotFoundError(f'Scheduler "{scheduler}" has no role. Check the name.')
    record_direct(connection, None, "scheduler_revoke", scheduler)


def _drop(connection: Connection, scheduler: str) -> bool:
    named = scheduler_role.c.scheduler == scheduler
    if role := connection.scalar(_EXISTING.where(named)):
        sessions = table("pg_stat_activity", column("pid"), column("usename"))
        ending = select(func.pg_terminate_backend(sessions.c.pid))
        connection.execute(ending.where(sessions.c.usename == role))
        connection.exec_driver_sql(f"ALTER ROLE {role} NOLOGIN; DROP OWNED BY {role}")
        # It may have made something of its own in another database, but has no rights here now.
        with suppress(InternalError), connection.begin_nested():
            connection.exec_driver_sql(f"DROP ROLE {role}")
    return bool(connection.execute(delete(scheduler_role).where(named)).rowcount)
