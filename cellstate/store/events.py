"""Events: what people did, and what follows from the times on jobs, attempts and machines."""

from collections.abc import Iterator, Sequence
from typing import Any

from asyncpg import Record
from sqlalchemy import ColumnElement, Integer, Select, bindparam, func, select

from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.jobs import describe_end, ended_attempts, live_attempts
from cellsched.cellstate.store.query import Query, unless_null
from cellsched.cellstate.store.tables import action, history, job, job_spec, machine, placement
from cellsched.cellstate.views import Event

_limit = bindparam("limit", type_=Integer)


# An event among the newest N is on a row whose last event is among the newest N of its table.
def _newest(rows: Select[Any], *times: ColumnElement[Any]) -> Query:
    latest = func.coalesce(*times) if len(times) > 1 else times[0]
    mine = rows.where(job.c.team == bindparam("team"), unless_null(job.c.id, "job_id"))
    return Query(mine.order_by(latest.desc()).limit(_limit))


def _named(attempts: Select[Any]) -> Select[Any]:
    columns = attempts.selected_columns
    return (
        attempts.add_columns(job.c.name, job.c.run, machine.c.name.label("machine"))
        .join(job, job.c.id == columns.job_id)
        .outerjoin(machine, machine.c.id == columns.machine_id)
    )


_NEWEST_ATTEMPTS = (
    _newest(_named(live_attempts), placement.c.started_at, placement.c.placed_at),
    _newest(_named(ended_attempts), history.c.ended_at),
)
_actor = select(job_spec.c.actor).where(job_spec.c.job_id == job.c.id).scalar_subquery()
_NEWEST_JOBS = _newest(
    select(job, _actor.label("actor")), job.c.ended_at, job.c.stopped_at, job.c.submitted_at
)
_NEWEST_ACTIONS = Query(
    select(action)
    .where(action.c.team.is_(None) | (action.c.team == bindparam("team")))
    .where(unless_null(action.c.job, "job"), unless_null(action.c.run, "run"))
    .order_by(action.c.at.desc())
    .limit(_limit)
)
_NEWEST_MACHINES = Query(
    select(machine.c.name, machine.c.state, machine.c.state_since)
    .order_by(machine.c.state_since.desc())
    .limit(_limit)
)


async def list_events(database: Database, team: str, of: Record | None, limit: int) -> list[Event]:
    """The newest events of one job or of the cell, oldest first."""
    job_id, name, run = (of["id"], of["name"], of["run"]) if of else (None, None, None)
    scope = {"team": team, "job_id": job_id, "limit": limit}
    rows = await _NEWEST_JOBS(database, **scope)
    actions = await _NEWEST_ACTIONS(database, team=team, job=name, run=run, limit=limit)
    events = [
        Event(at, kind, job_name, number, None, None, machine_name, detail, actor)
        for at, actor, _, kind, job_name, number, machine_name, detail in actions
    ]
    events += _job_events(rows, ("submitted", "stopped"))
    for query in _NEWEST_ATTEMPTS:
        events += _attempt_events(await query(database, **scope))
    events += _job_events(rows, ("ended",))
    if job_id is None:
        events += [
            Event(at, f"machine_{state}", None, None, None, None, name, None)
            for name, state, at in await _NEWEST_MACHINES(database, limit=limit)
        ]
    return sorted(events, key=lambda event: event.at)[-limit:]


def _job_events(rows: Sequence[Record], kinds: Sequence[str]) -> Iterator[Event]:
    for row in rows:
        for kind in kinds:
            if at := row[f"{kind}_at"]:
                totals = f"{row['succeeded']} succeeded, {row['failed']} failed"
                detail = totals if kind == "ended" and row["kind"] == "batch" else None
                subject = row["name"], row["run"]
                by = row["actor"] if kind == "submitted" else None
                yield Event(at, f"job_{kind}", *subject, None, None, None, detail, by)


def _attempt_events(rows: Sequence[Record]) -> Iterator[Event]:
    for row in rows:
        subject = row["name"], row["run"], row["index"], row["attempt"], row["machine"]
        yield Event(row["placed_at"], "placed", *subject, None)
        if row["started_at"]:
            yield Event(row["started_at"], "started", *subject, None)
        if row["ended_at"]:
            detail = None if row["state"] == "succeeded" else describe_end(row)
            yield Event(row["ended_at"], row["state"], *subject, detail)
