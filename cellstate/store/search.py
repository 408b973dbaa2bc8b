"""Finding a page's worth of jobs or machines in a cell of any size."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from asyncpg import Record
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Double,
    Integer,
    Table,
    bindparam,
    cast,
    func,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import JSONB

from cellsched.cellstate.store import cell, jobs
from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.query import Query
from cellsched.cellstate.store.tables import job, machine, task, team, token
from cellsched.cellstate.views import MachineStatus

JobFilter = Literal["all", "active", "waiting", "failing", "ended"]
MachineFilter = Literal["all", "ready", "draining", "absent"]


class Search(NamedTuple):
    text: str
    """A part of the name, in small letters."""
    labels: Mapping[str, str]

    @classmethod
    def parse(cls, typed: str) -> Self:
        """Words of the form KEY=VALUE are labels."""
        words = typed.replace("\0", " ").split()
        labels = dict(word.split("=", 1) for word in words if "=" in word)
        return cls(" ".join(word for word in words if "=" not in word).lower(), labels)


def _matches(table: Table) -> ColumnElement[bool]:
    text, labels = bindparam("text", type_=table.c.name.type), bindparam("labels", type_=JSONB)
    is_named = (text == "") | (func.strpos(func.lower(table.c.name), text) > 0)
    return is_named & ((labels == {}) | table.c.labels.contains(labels))


_limit = bindparam("limit", type_=Integer)
_restarting = select(task.c.job_id).where(task.c.state == "backoff").correlate(None)
_JOB_FILTERS: dict[JobFilter, ColumnElement[bool]] = {
    "all": true(),
    "active": job.c.ended_at.is_(None),
    "waiting": job.c.pending > 0,
    "failing": (job.c.failed > 0)
    | job.c.failed_dependency.is_not(None)
    | job.c.id.in_(_restarting),
    "ended": job.c.ended_at.is_not(None),
}
_newest_jobs = (
    jobs.latest_runs.where(_matches(job), job.c.id < bindparam("before", type_=BigInteger))
    .order_by(job.c.id.desc())
    .limit(_limit)
)
_JOBS = {name: Query(_newest_jobs.where(wanted)) for name, wanted in _JOB_FILTERS.items()}


async def search_jobs(
    database: Database, team: str, search: Search, show: JobFilter, before: int | None, limit: int
) -> list[Record]:
    """The latest runs whose id is below `before`, newest first."""
    page = {"before": before or 2**63 - 1, "limit": limit}
    return await _JOBS[show](database, team=team, **search._asdict(), **page)


async def search_never_run(database: Database, team: str, search: Search) -> list[Any]:
    rows = await jobs.never_run(database, team, None, search.labels)
    return [row for row in rows if search.text in row["name"].lower()]


_is_present = machine.c.state != "removed"
_MACHINE_FILTERS: dict[MachineFilter, ColumnElement[bool]] = {
    "all": true(),
    "ready": (machine.c.state == "ready") & machine.c.drain_deadline.is_(None),
    "draining": machine.c.drain_deadline.is_not(None),
    "absent": machine.c.state != "ready",
}
_machine_names = (
    select(machine.c.name)
    .where(_is_present, _matches(machine), machine.c.name >= bindparam("first"))
    .order_by(machine.c.name)
    .limit(_limit)
)
_MACHINES = {name: Query(_machine_names.where(wanted)) for name, wanted in _MACHINE_FILTERS.items()}


async def search_machines(
    database: Database, search: Search, show: MachineFilter, first: str, limit: int
) -> list[MachineStatus]:
    """By name, from `first` on."""
    rows = await _MACHINES[show](database, **search._asdict(), first=first, limit=limit)
    places = {row["name"]: place for place, row in enumerate(rows)}
    found = await cell.list_machines(database, list(places))
    return sorted(found, key=lambda each: places[each.name])


def _percent(part: ColumnElement[int], whole: ColumnElement[int]) -> ColumnElement[int]:
    return cast(func.ceil(cast(part, Double) * 100 / cast(whole, Double)), Integer)


_LOADS = Query(
    select(
        machine.c.name,
        machine.c.state,
        machine.c.drain_deadline.is_not(None),
        _percent(machine.c.cpu_used_millis, machine.c.cpu_millis),
        _percent(machine.c.memory_used_bytes, machine.c.memory_bytes),
    )
    .where(_is_present)
    .order_by(machine.c.name)
)


async def machine_loads(database: Database) -> list[Record]:
    """Of every machine: name, state, whether it drains, and CPU and memory charged, in percent."""
    return await _LOADS(database)


_TEAMS = Query(select(team.c.name).union(select(token.c.team)).order_by("name"))


async def list_teams(database: Database) -> list[str]:
    return [name for (name,) in await _TEAMS(database)]
