"""Reads of the cell as a whole: machines, schedulers, statistics and tokens."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import numpy as np
from asyncpg import Record
from sqlalchemy import (
    Integer,
    Interval,
    Text,
    any_,
    bindparam,
    cast,
    func,
    literal,
    select,
)
from sqlalchemy.dialects.postgresql import aggregate_order_by

from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.codec import decode_record
from cellsched.cellstate.stats import LedgerEntry, Room, packing, summarize, utilization
from cellsched.cellstate.store.database import REPLICA_SILENCE_SECONDS, Database
from cellsched.cellstate.store.exclusions import summarize_exclusions
from cellsched.cellstate.store.query import Query
from cellsched.cellstate.store.samples import read_mean_replica_counts
from cellsched.cellstate.store.tables import (
    Time,
    heartbeat,
    job,
    ledger,
    machine,
    replica,
    reservation,
    secret,
    token,
)
from cellsched.cellstate.views import (
    MachineStatus,
    Resources,
    SchedulerStats,
    SchedulerStatus,
    Secret,
)

identities = select(*token.c[tuple(Identity.__annotations__)]).order_by(token.c.name)
_IDENTITIES = Query(
    identities.add_columns(token.c.digest).where(
        token.c.digest == any_(bindparam("digests")),
        token.c.expires_at.is_(None) | (token.c.expires_at > func.now()),
    )
)


async def identify(database: Database, digests: Sequence[bytes]) -> list[Identity | None]:
    rows = await _IDENTITIES(database, digests=digests)
    found = {digest: Identity(name, Role(role), *rest) for name, role, *rest, digest in rows}
    return [found.get(digest) for digest in digests]


_SECRETS = Query(
    select(secret.c.name, secret.c.set_at)
    .where(secret.c.team == bindparam("team"))
    .order_by(secret.c.name)
)


async def list_secrets(database: Database, team: str) -> list[Secret]:
    return [Secret(*row) for row in await _SECRETS(database, team=team)]


_machines = (
    select(machine, heartbeat.c.seen_at, heartbeat.c.host_usage)
    .outerjoin(heartbeat, heartbeat.c.machine_id == machine.c.id)
    .where(machine.c.state != "removed")
    .order_by(machine.c.kind != "real", machine.c.name)
)
_MACHINES = Query(_machines)
_NAMED_MACHINES = Query(_machines.where(machine.c.name == any_(bindparam("names"))))


_RESERVED = Query(select(func.unnest(reservation.c.machine_ids)))


async def list_machines(database: Database, names: list[str] | None = None) -> list[MachineStatus]:
    query = _MACHINES if names is None else _NAMED_MACHINES
    reserved = Counter(row[0] for row in await _RESERVED(database))
    exclusions = await summarize_exclusions(database)
    return [
        MachineStatus(
            name=row["name"],
            state=row["state"],
            kind=row["kind"],
            capacity=Resources(row["cpu_millis"], row["memory_bytes"]),
            used=Resources(row["cpu_used_millis"], row["memory_used_bytes"]),
            usage=decode_record(Resources, row["host_usage"]) if row["host_usage"] else None,
            labels=row["labels"],
            seen_at=row["seen_at"],
            counters=(capacity := _by_kind(row["counters"])),
            counters_used={k: n - free[k] for k, n in capacity.items()},
            reserved_for=reserved[row["id"]],
            drain_deadline=row["drain_deadline"],
            problem=row["problem"],
            excluded_by=job_count,
            excluded_until=excluded_until,
        )
        for row in await query(database, names=names)
        for job_count, excluded_until in [exclusions.get(row["name"], (0, None))]
        for free in [_by_kind(row["counters_free"])]
    ]


def _by_kind(counters: Mapping[str, int]) -> dict[str, int]:
    kinds = Counter[str]()
    for name, amount in counters.items():
        kinds[name.partition(":")[0]] += amount
    return kinds


_room = (
    machine.c.cpu_millis,
    machine.c.memory_bytes,
    machine.c.cpu_millis - machine.c.cpu_used_millis,
    machine.c.memory_bytes - machine.c.memory_used_bytes,
)
_rooms = (
    select(*_room, func.count())
    .where(machine.c.state.in_([literal("ready"), literal("away")]))
    .group_by(*_room)
)
_ROOMS, _FAKE_ROOMS = Query(_rooms), Query(_rooms.where(machine.c.kind != "real"))


_heard = replica.c.seen_at > func.now() - timedelta(seconds=REPLICA_SILENCE_SECONDS)
_newest_first = replica.c.seen_at.desc()
_REPLICAS = Query(
    select(
        replica.c.scheduler,
        func.array_agg(aggregate_order_by(replica.c.policy, _newest_first))[1].label("policy"),
        func.count().filter(_heard).label("replicas"),
        func.sum(replica.c.errors).label("errors"),
        func.array_agg(
            aggregate_order_by(replica.c.last_error, replica.c.last_error.is_(None), _newest_first)
        )[1].label("last_error"),
        func.max(replica.c.troubles[cast(bindparam("job_id"), Text)].astext)
        .filter(_heard)
        .label("trouble"),
        (func.now() - func.min(replica.c.started_at)).label("age"),
    ).group_by(replica.c.scheduler)
)
_BACKLOGS = Query(
    select(job.c.scheduler, func.count())
    .where(job.c.ended_at.is_(None), job.c.pending > 0, job.c.within.is_(None))
    .group_by(job.c.scheduler)
)


async def find_schedulers(database: Database, job_id: int | None = None) -> dict[str, Record]:
    """What each scheduler's replicas last said, with their `trouble` about one job."""
    return {row["scheduler"]: row for row in await _REPLICAS(database, job_id=str(job_id))}


async def backlogs(database: Database) -> dict[str, int]:
    return {row[0]: row[1] for row in await _BACKLOGS(database)}


async def list_schedulers(database: Database) -> list[SchedulerStatus]:
    """Those that have run in the last hour, and those that jobs are waiting for."""
    known, waiting_for = await find_schedulers(database), await backlogs(database)
    return [
        SchedulerStatus(
            name, row["policy"], row["replicas"], waiting, row["errors"] or 0, row["last_error"]
        )
        if (row := known.get(name))
        else SchedulerStatus(name, None, 0, waiting, 0, None)
        for name in sorted(known.keys() | waiting_for.keys())
        for waiting in [waiting_for.get(name, 0)]
    ]


_since = bindparam("since", type_=Time)
_HEARD_FROM = Query(
    select(
        select(func.count()).where(heartbeat.c.seen_at > _since).scalar_subquery()
        + select(func.count(replica.c.scheduler.distinct()))
        .where(replica.c.started_at > _since, replica.c.scheduler == any_(bindparam("names")))
        .scalar_subquery()
    )
)


async def count_heard_from(database: Database, since: datetime, schedulers: Sequence[str]) -> int:
    """How many machines, and how many of these schedulers, have shown signs of life since."""
    return int((await _HEARD_FROM(database, since=since, names=schedulers))[0][0])


_outcome = (
    ledger.c.scheduler,
    ledger.c.claims,
    ledger.c.placed,
    func.coalesce(cast(ledger.c.rejections["conflict"].astext, Integer), 0),
)
_times = ledger.c.decide_seconds, ledger.c.wait_seconds, ledger.c.placed_seconds
_extras = ledger.c.evicted, ledger.c.repaired, ledger.c.repair_seconds
_LEDGER = Query(
    select(*_outcome, *map(func.sum, _times), *(func.coalesce(func.sum(c), 0) for c in _extras))
    .add_columns(func.count(), func.now() - func.min(ledger.c.at))
    .where(ledger.c.at > func.now() - bindparam("window", type_=Interval))
    .group_by(*_outcome, *(time.is_(None) for time in _times))
)


async def cell_figures(
    database: Database, only_fake: bool = False
) -> tuple[float | None, float | None]:
    """The cell's utilization and packing."""
    rooms = await (_FAKE_ROOMS if only_fake else _ROOMS)(database)
    cell = Room(*np.array(list(map(tuple, rooms)), np.int64).reshape(-1, len(Room._fields)).T)
    return utilization(cell), packing(cell)


async def scheduler_stats(
    database: Database, window: timedelta, replicas: Mapping[str, float] | None = None
) -> list[SchedulerStats]:
    """`replicas` overrides the sampled replica counts, which miss any in a long decision."""
    known, waiting_for = await find_schedulers(database), await backlogs(database)
    if not replicas:
        replicas = {name: row["replicas"] for name, row in known.items()}
        replicas |= await read_mean_replica_counts(database, window)
    ages = defaultdict(timedelta, {name: row["age"] for name, row in known.items()})
    entries: dict[str, list[LedgerEntry]] = defaultdict(list)
    for name, *entry, age in await _LEDGER(database, window=window):
        entries[name].append(LedgerEntry(*entry))
        ages[name] = max(ages[name], age)
    used, packed = await cell_figures(database)
    return [
        summarize(
            name,
            entries[name],
            replica_seconds=min(ages[name], window).total_seconds() * (replicas.get(name) or 1),
            unplaced=waiting_for.get(name, 0),
            utilization=used,
            packing=packed,
        )
        for name in sorted(ages)
    ]
