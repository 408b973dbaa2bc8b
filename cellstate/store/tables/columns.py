"""What the tables' definitions share."""

from typing import Any

from sqlalchemy import (
    Column,
    DateTime,
    MetaData,
    text,
)

from cellsched.cellstate.store.database import SCHEMA

metadata = MetaData(schema=SCHEMA)
Time = DateTime(timezone=True)


def required(name: str, kind: Any, default: str | None = None) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default=text(default) if default else None)


def key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def hot(fillfactor: int) -> dict[str, int]:
    """Leave room in each page for new row versions, and vacuum sooner than the default."""
    return {"fillfactor": fillfactor, "autovacuum_vacuum_cost_delay": 0}


def never_negative(amounts: str) -> str:
    return f"shrank OR NOT {amounts} @? '$.* ? (@ < 0)'"
