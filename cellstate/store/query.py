"""Runs SQLAlchemy Core statements on asyncpg, compiling each only once."""

from functools import cached_property
from typing import Any

from asyncpg import Record
from sqlalchemy import ClauseElement, ColumnElement, bindparam, or_
from sqlalchemy.dialects.postgresql.asyncpg import dialect
from sqlalchemy.sql.compiler import SQLCompiler

from cellsched.cellstate.store.database import Database

_DIALECT = dialect()  # type: ignore[no-untyped-call]


class Query:
    def __init__(self, statement: ClauseElement) -> None:
        self._statement = statement

    @cached_property
    def _compiled(self) -> SQLCompiler:
        return _DIALECT.statement_compiler(_DIALECT, self._statement)

    async def __call__(self, database: Database, **parameters: Any) -> list[Record]:
        values = self._compiled.construct_params(parameters)
        arguments = (values[name] for name in self._compiled.positiontup or ())
        return await database.fetch(self._compiled.string, *arguments)


def unless_null(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """A filter that the parameter `name` turns off by being None."""
    value = bindparam(name, type_=column.type)
    return or_(value.is_(None), column == value)
