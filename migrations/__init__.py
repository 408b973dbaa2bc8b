"""`db upgrade`: Alembic revisions for the tables, then the current SQL functions.

The whole upgrade is one transaction. If only the bodies of functions change, running servers and
schedulers continue. Otherwise they are disconnected first, and wait until the upgrade has ended.
"""

from pathlib import Path

from psycopg.errors import DeadlockDetected, LockNotAvailable
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
lazy from alembic import command
lazy from alembic.config import Config

from cellsched.cellstate.errors import CellError
from cellsched.cellstate.store.admin import admin_transaction, execute_script, read_version
from cellsched.cellstate.store.database import SCHEMA
from cellsched.cellstate.store.database_url import APPLICATION_NAME
from cellsched.cellstate.store.version import SCHEMA_REVISION
from cellsched.migrations.functions import FunctionUpgrade
from cellsched.transactions import scheduler_roles

POSTGRESQL_VERSION_MIN = 15
LOCK_TIMEOUT_SECONDS = 5.0
"""The cell's queries queue behind a lock request, so it must end well within a lease."""

# A process reads alembic_version when it connects, so the lock keeps it from reconnecting.
_DISCONNECT_PROCESSES = f"""
LOCK alembic_version;
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND application_name = '{APPLICATION_NAME}'
  AND pid <> pg_backend_pid() AND pg_has_role(usesysid, 'USAGE')
"""


def upgrade(url: str) -> None:
    """Create a cell in the database, or bring the one that is there up to date."""
    with admin_transaction(url, any_schema=True) as connection:
        try:
            _upgrade_database(connection)
        except DBAPIError as error:
            if not isinstance(error.orig, LockNotAvailable | DeadlockDetected):
                raise
            raise CellError(
                "Another session, such as pg_dump, holds a lock that the upgrade needs, so nothing "
                "was changed. Find it in pg_stat_activity, and run the upgrade when it has ended."
            ) from None


def _upgrade_database(connection: Connection) -> None:
    if (connection.dialect.server_version_info or ()) < (POSTGRESQL_VERSION_MIN,):
        raise CellError(f"A cell needs PostgreSQL {POSTGRESQL_VERSION_MIN} or later. Upgrade it.")
    execute_script(
        connection,
        f"""SELECT pg_advisory_xact_lock(hashtext('cellsched.upgrade'));
        SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s';
        SET LOCAL idle_in_transaction_session_timeout = '30s';
        CREATE SCHEMA IF NOT EXISTS {SCHEMA}""",
    )
    version = read_version(connection)
    version.require_not_newer()
    if version.revision != SCHEMA_REVISION:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
        if version.revision:
            execute_script(connection, _DISCONNECT_PROCESSES)
        command.upgrade(config, "head")
    functions = FunctionUpgrade(connection)
    if functions.needs_exclusive_access:
        execute_script(connection, _DISCONNECT_PROCESSES)
    functions.apply()
    scheduler_roles.equip_all(connection)
