"""The record of who changed what. A new run's author is on its spec instead."""

import os
import pwd
from contextlib import suppress

from sqlalchemy import Connection, func, insert

from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.query import Query
from cellsched.cellstate.store.tables import action

_SUBJECT = "job", "run", "machine", "detail"
_RECORD = Query(insert(action).values(dict.fromkeys(("actor", "team", "kind", *_SUBJECT), "")))


async def record(
    database: Database, actor: str, team: str | None, kind: str, **subject: object
) -> None:
    """Without a team, it concerns the whole cell, and every team may read it."""
    await _RECORD(database, actor=actor, team=team, kind=kind, **dict.fromkeys(_SUBJECT) | subject)


def record_direct(connection: Connection, team: str | None, kind: str, detail: str) -> None:
    """For a change made in the database, with no token: by the OS user, as the database's role."""
    actor = func.concat(f"{own_user()} as ", func.session_user())
    connection.execute(insert(action).values(actor=actor, team=team, kind=kind, detail=detail))


def own_user() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())
