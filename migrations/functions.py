"""Brings a database's SQL functions and types to those in `transactions/sql`.

Only what differs is changed, and in place where PostgreSQL allows it. So concurrent calls keep
working, and so do an operator's own views, indexes and grants.
"""

from typing import Any, NamedTuple

from sqlalchemy import Connection, select, text, update

from cellsched.cellstate.errors import CellError
from cellsched.cellstate.store.admin import execute_script
from cellsched.cellstate.store.database import SCHEMA
from cellsched.cellstate.store.tables import function_version
from cellsched.cellstate.store.version import compute_function_digest
from cellsched.transactions.sql import scripts

# In the order of creation. An object whose `interface` differs cannot be replaced in place.
_OBJECTS = text(f"""
SELECT 'FUNCTION ' || oid::regprocedure, proname, oid,
       pg_get_function_arguments(oid) || pg_get_function_result(oid), pg_get_functiondef(oid),
       provolatile = 'i'
FROM pg_proc WHERE pronamespace = '{SCHEMA}'::regnamespace AND prokind = 'f'
UNION ALL
SELECT 'TYPE ' || reltype::regtype, relname, reltype,
       attributes, format('CREATE TYPE %I AS (%s)', relname, attributes), false
FROM pg_class, LATERAL (
    SELECT string_agg(
        format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum
    )
    FROM pg_attribute WHERE attrelid = pg_class.oid
) AS composite (attributes)
WHERE relnamespace = '{SCHEMA}'::regnamespace AND relkind = 'c'
ORDER BY oid
""")
# What is not one of the objects `own`, and depends on one of them or on an array of one.
_DEPENDENTS = text("""
SELECT pg_describe_object(classid, objid, objsubid) AS description,
       pg_describe_object(refclassid, refobjid, 0) AS dependency,
       indexrelid::regclass::text AS index
FROM pg_depend LEFT JOIN pg_index ON (classid, objid) = ('pg_class'::regclass, indexrelid)
WHERE deptype = 'n' AND refclassid IN ('pg_proc'::regclass, 'pg_type'::regclass)
  AND refobjid = ANY (ARRAY(
      SELECT unnest(CAST(:own AS oid[])) UNION SELECT typarray FROM pg_type WHERE oid = ANY (:own)
  ))
  AND objid <> ALL (:own)
  AND NOT EXISTS (SELECT FROM pg_class WHERE oid = objid AND reltype = ANY (:own))
""")


class SqlObject(NamedTuple):
    identity: str
    """As DROP takes it, such as `FUNCTION lock_jobs(bigint[])`."""
    name: str
    oid: int
    interface: str
    definition: str
    is_immutable: bool


class FunctionUpgrade:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._own_names = connection.execute(select(function_version.c.object_names)).scalar_one()
        self._installed = self._list_own_objects()
        self._required = self._compile_scripts()
        self._dependents = self._list_dependents()

        interfaces = {entry.identity: entry.interface for entry in self._required}
        definitions = {entry.definition for entry in self._required}
        self._obsolete = [
            entry for entry in self._installed if interfaces.get(entry.identity) != entry.interface
        ]
        # An index stores the results of its function, which may call any other immutable one.
        changes_results = any(
            entry.is_immutable and entry.definition not in definitions for entry in self._installed
        )
        self._stale_indexes = {
            row.index for row in self._dependents if row.index and changes_results
        }

    @property
    def needs_exclusive_access(self) -> bool:
        return bool(self._obsolete or self._stale_indexes)

    def apply(self) -> None:
        connection = self._connection
        self._drop_obsolete()
        definitions = {entry.definition for entry in self._list_objects()}
        for entry in self._required:
            if entry.definition not in definitions:
                execute_script(connection, entry.definition)
        for index in self._stale_indexes:
            execute_script(connection, f"REINDEX INDEX {index}")
        execute_script(
            connection, f"REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA {SCHEMA} FROM PUBLIC"
        )
        names = [entry.name for entry in self._required]
        connection.execute(
            update(function_version).values(digest=compute_function_digest(), object_names=names)
        )

    def _compile_scripts(self) -> list[SqlObject]:
        """Runs the scripts in a savepoint, with the installed objects moved to another schema."""
        connection = self._connection
        with connection.begin_nested() as savepoint:
            execute_script(connection, f"CREATE SCHEMA {SCHEMA}_installed")
            for entry in reversed(self._installed):  # functions before the types that identify them
                execute_script(connection, f"ALTER {entry.identity} SET SCHEMA {SCHEMA}_installed")
            foreign_oids = {entry.oid for entry in self._list_objects()}
            for script in scripts():
                execute_script(connection, script)
            required = [entry for entry in self._list_objects() if entry.oid not in foreign_oids]
            if self._installed:
                savepoint.rollback()
            else:
                execute_script(connection, f"DROP SCHEMA {SCHEMA}_installed")
        return required

    def _drop_obsolete(self) -> None:
        """CASCADE may take only our own objects, which `apply` then creates again."""
        for entry in reversed(self._obsolete):
            execute_script(
                self._connection, f"DROP {entry.identity.replace(' ', ' IF EXISTS ', 1)} CASCADE"
            )
        if dropped := sorted(set(self._dependents) - set(self._list_dependents())):
            raise CellError(
                f"The upgrade replaces {dropped[0].dependency}, on which {dropped[0].description} "
                "depends, so nothing was changed. Drop that, upgrade, and create it again."
            )

    def _list_objects(self) -> list[SqlObject]:
        return [SqlObject(*row) for row in self._connection.execute(_OBJECTS)]

    def _list_own_objects(self) -> list[SqlObject]:
        """Types come first, whatever order a restore created them in."""
        own = [entry for entry in self._list_objects() if entry.name in self._own_names]
        return sorted(own, key=lambda entry: not entry.identity.startswith("TYPE"))

    def _list_dependents(self) -> list[Any]:
        oids = [entry.oid for entry in self._installed]
        return list(self._connection.execute(_DEPENDENTS, {"own": oids}))
