"""One transaction through psycopg, for migrations and one-shot commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from cellsched.cellstate.errors import CellError
from cellsched.cellstate.store.database import (
    CONNECT_TIMEOUT_SECONDS,
    SCHEMA,
    require_utf8,
    unreachable,
)
from cellsched.cellstate.store.database_url import parse_database_url
from cellsched.cellstate.store.version import SCHEMA_REVISION, DatabaseVersion


@contextmanager
def admin_transaction(url: str, any_schema: bool = False) -> Iterator[Connection]:
    options: dict[str, Any] = {
        "connect_timeout": CONNECT_TIMEOUT_SECONDS,
        **parse_database_url(url).options,
        "target_session_attrs": "primary",
        "client_encoding": "UTF8",
    }

    def connect() -> psycopg.Connection:
        try:
            # Nothing is prepared or set beyond the transaction, so that a pooler does no harm.
            connection = psycopg.connect(prepare_threshold=None, **options)
        except psycopg.ProgrammingError:  # its text may quote a piece of the password
            raise unreachable(url, ValueError("the URL is malformed")) from None
        try:
            require_utf8(connection.info.parameter_status("server_encoding"))
        except CellError:
            connection.close()
            raise
        return connection

    engine = create_engine("postgresql+psycopg://", creator=connect, poolclass=NullPool)
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql(f"SET LOCAL search_path = {SCHEMA}")
            if not any_schema:
                read_version(connection).require_current()
            yield connection
    except DBAPIError as error:
        if isinstance(error.orig, psycopg.errors.InsufficientPrivilege):
            raise _forbidden(error.orig) from None
        if isinstance(error.orig, psycopg.OperationalError):
            raise unreachable(url, error.orig) from None
        raise
    except psycopg.errors.InsufficientPrivilege as error:
        raise _forbidden(error) from None


def execute_script(connection: Connection, script: str) -> None:
    connection.exec_driver_sql(script, execution_options={"no_parameters": True})


def read_version(connection: Connection) -> DatabaseVersion:
    query = connection.exec_driver_sql
    if not query("SELECT to_regclass('alembic_version')").scalar():
        return DatabaseVersion(None)
    if (revision := query("SELECT version_num FROM alembic_version").scalar()) != SCHEMA_REVISION:
        return DatabaseVersion(revision)
    return DatabaseVersion(revision, query("SELECT digest FROM function_version").scalar())


def _forbidden(error: psycopg.Error) -> CellError:
    return CellError(
        f"The role in CELLSCHED_DATABASE_URL may not do this: {error.diag.message_primary}. "
        "Use the cell's own URL, or grant that role the right."
    )
