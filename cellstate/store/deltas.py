"""Reads the deltas that keep a scheduler's snapshot equal to the cell."""

from collections.abc import Collection, Sequence
from time import monotonic

from asyncpg import Record

from cellsched.cellstate.delta import EVERY_PLACEMENT, Delta, TeamUse
from cellsched.cellstate.machine_table import Usage
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.quotas import NEW_TEAM, Quotas, Team
from cellsched.cellstate.records import Job, Machine, Reservation
from cellsched.cellstate.shape import Shape, as_constraints
from cellsched.cellstate.store.database import Connection, Database, connect
from cellsched.cellstate.store.feed import Changes, Feed

TASKS_SHOWN_MAX = 1000
_TEAM_USE_TIME_SHARE = 0.05

# In each query a null list of ids means all of them.
_MACHINES = """
SELECT id, name, cpu_millis, memory_bytes, labels || images, kind <> 'real', counters, capabilities
FROM machine WHERE state = $2 AND drain_deadline IS NULL AND ($1::int[] IS NULL OR id = ANY ($1))
"""
_USAGE = """
SELECT array_agg(id), array_agg(version),
       array_agg(cpu_millis - cpu_used_millis), array_agg(memory_bytes - memory_used_bytes),
       array_agg(cpu_millis - cpu_production_millis),
       array_agg(memory_bytes - memory_production_bytes),
       jsonb_agg(jsonb_build_array(id, counters_free)) FILTER (WHERE counters_free <> counters)
FROM machine
WHERE state = 'ready' AND drain_deadline IS NULL AND ($1::int[] IS NULL OR id = ANY ($1))
HAVING count(*) > 0
"""
_JOB_ROWS = """
SELECT id, name, count, pending, version, team, kind, scheduler, priority, timeout_seconds,
       grace_seconds, spread, gang, cpu_millis, memory_bytes, asks, simulated, next_index,
       image_key, required_capabilities, excluded_machine_ids, priority_boost, {waits} AS waits,
       date_part('epoch', submitted_at) AS submitted_at,
       nullif(constraints, '{{}}') AS constraints, nullif(prefer, '{{}}') AS prefer,
       nullif(max_per, '{{}}') AS max_per, nullif(labels, '{{}}') AS labels,
       nullif(hints, '{{}}') AS hints,
       CASE WHEN requeued > 0 THEN ARRAY(
           SELECT index FROM task WHERE job_id = job.id AND state = 'pending' AND index < job.count
           ORDER BY index LIMIT $2
       ) END AS requeued,
       CASE WHEN starting + running > 0
            AND ({all_hosts} OR kind <> 'batch' OR spread IS NOT NULL OR max_per <> '{{}}')
           THEN ARRAY(
               SELECT machine_id FROM placement WHERE job_id = job.id AND NOT is_retiring
               ORDER BY index
           )
       END AS machine_ids
FROM job
WHERE ($1::bigint[] IS NULL AND ended_at IS NULL OR id = ANY ($1)) AND {wanted}
ORDER BY id
"""
_WAITS = "scheduler = $3 AND pending > 0 AND NOT held AND within IS NULL"
_ACTIVE = "ended_at IS NULL AND within IS NULL"
_WAITING_JOBS = _JOB_ROWS.format(waits="true", all_hosts="false", wanted=_WAITS)
_ACTIVE_JOBS = _JOB_ROWS.format(waits=_WAITS, all_hosts="true", wanted=_ACTIVE)
_JOBS_BY_ID = _JOB_ROWS.format(waits="pending > 0", all_hosts="false", wanted=_ACTIVE)
_RESERVATIONS = """
SELECT job_id, priority, cpu_millis, memory_bytes, constraints, simulated, asks, machine_ids,
       date_part('epoch', start_at) AS start, serial, required_capabilities, excluded_machine_ids
FROM reservation JOIN job ON id = job_id
"""
_TEAM_USE = """
SELECT team, priority, sum(tasks * cpu_millis)::float8, sum(tasks * memory_bytes::float8),
       coalesce(sum(tasks * (asks -> 'gpu')::bigint), 0)::float8
FROM job, LATERAL (SELECT (starting + running)::bigint) AS live (tasks)
WHERE ended_at IS NULL AND within IS NULL GROUP BY team, priority
"""
_PLACEMENTS = """
SELECT array_agg(machine_id), array_agg(job_id), array_agg(index), array_agg(live.priority),
       array_agg(live.cpu_used_millis), array_agg(live.memory_used_bytes),
       array_agg(CASE WHEN live.priority >= 200 THEN live.cpu_millis ELSE 0 END),
       array_agg(CASE WHEN live.priority >= 200 THEN live.memory_bytes ELSE 0 END),
       array_agg(CASE WHEN stop_reason IS NOT NULL THEN 0 WHEN gang THEN count ELSE 1 END),
       array_agg(date_part('epoch', live.placed_at)),
       array_agg(CASE
           WHEN stop_reason IS NOT NULL THEN date_part('epoch', now()) + grace_seconds
           WHEN job.kind <> 'batch' OR timeout_seconds IS NULL THEN 'infinity'
           ELSE date_part('epoch', coalesce(started_at, live.placed_at))
               + timeout_seconds + grace_seconds
       END),
       array_agg(job.kind <> 'batch' AND stop_reason IS NULL), array_agg(holds),
       array_agg(team), array_agg(priority_boost)
FROM placement AS live JOIN job ON job.id = job_id JOIN machine ON machine.id = machine_id
WHERE state = 'ready' AND drain_deadline IS NULL AND live.cpu_used_millis > 0 AND NOT is_retiring
  AND ($1::int[] IS NULL OR machine_id = ANY ($1) AND machine.id = ANY ($1))
HAVING count(*) > 0
"""
_TEAMS = "SELECT name, weight, bands, priority_bands FROM team"
_LOWEST_PRIORITY = "SELECT min(priority) FROM job WHERE ended_at IS NULL AND priority >= 0"


class DeltaReader:
    """Follows the ready machines, and either one scheduler's waiting jobs or all active ones."""

    def __init__(self, connection: Connection, scheduler: str, all_jobs: bool = False) -> None:
        self._connection, self._scheduler = connection, scheduler
        self._jobs = _ACTIVE_JOBS if all_jobs else _WAITING_JOBS
        self._feed = Feed(connection)
        self._quotas = Quotas()
        self._teams_seen: set[str] = set()
        self._team_use_due = 0.0
        self._unread_placements: set[int] | None = None
        """The machines whose placements may have changed since they were read. None is all."""

    async def read(self, placements_below: int = 0) -> Delta:
        """Placements are read too, if any active job's priority is under `placements_below`."""
        async with self._connection.transaction(isolation="repeatable_read", readonly=True):
            changes = await self._feed.read()

            async def fetch(query: str, ids: Collection[int], *more: object) -> list[Record]:
                if not (changes.gap or ids):
                    return []
                return await self._connection.fetch(query, None if changes.gap else ids, *more)

            machines = await fetch(_MACHINES, changes.described_ids, "ready")
            usage = await fetch(_USAGE, changes.machine_ids)
            quotas = await self._read_quotas(changes)
            rows = await fetch(self._jobs, changes.job_ids, TASKS_SHOWN_MAX, self._scheduler)
            jobs = [_job(row, self._quotas.pooled) for row in rows]
            return Delta(
                complete=changes.gap,
                described_ids=changes.described_ids,
                machines=[Machine(*row) for row in machines],
                usage=Usage(*usage[0]) if usage else Usage(),
                job_ids=changes.job_ids,
                jobs=jobs,
                quotas=quotas,
                reservations=await self._read_reservations(changes),
                team_use=await self._read_team_use(jobs),
                placements=await self._read_placements(changes, placements_below),
            )

    async def _read_quotas(self, changes: Changes) -> Quotas | None:
        teams = self._quotas.teams
        if changes.gap or changes.rules:
            rows = await self._connection.fetch(_TEAMS)
            teams = {name: Team(weight, *map(frozenset, bands)) for name, weight, *bands in rows}
        elif not (self._quotas.free and changes.job_ids):
            return None
        rows = await self._connection.fetch("SELECT team, band, free, limits FROM quota")
        free, limits = ({(row[0], row[1]): row[key] for row in rows} for key in ("free", "limits"))
        self._quotas = Quotas(free, teams, NEW_TEAM, limits)
        return self._quotas

    async def _read_reservations(self, changes: Changes) -> dict[int, Reservation] | None:
        if not (changes.gap or changes.rules):
            return None
        return {
            row["job_id"]: Reservation(
                row["job_id"],
                row["priority"],
                _shape(row, self._quotas.pooled),
                tuple(row["machine_ids"]),
                row["start"],
                row["serial"],
            )
            for row in await self._connection.fetch(_RESERVATIONS)
        }

    async def _read_team_use(self, jobs: Collection[Job]) -> TeamUse | None:
        """This sums every active job, so it waits for a second team, and is rationed."""
        self._teams_seen.update(job.team for job in jobs)
        if len(self._teams_seen) < 2 or (began := monotonic()) < self._team_use_due:
            return None
        use = await read_team_use(self._connection)
        self._team_use_due = began + (monotonic() - began) / _TEAM_USE_TIME_SHARE
        return use

    async def _read_placements(self, changes: Changes, below: int) -> Placements | None:
        if changes.gap:
            self._unread_placements = None
        elif self._unread_placements is not None:
            self._unread_placements |= changes.machine_ids
        if not below or self._unread_placements == set():
            return None
        if (await self._connection.fetchval(_LOWEST_PRIORITY) or 0) >= below:
            return None
        row = await self._connection.fetchrow(_PLACEMENTS, self._unread_placements)
        self._unread_placements = set()
        return Placements.from_columns(row or ())


async def read_jobs(database: Database, ids: Collection[int], pooled: Collection[str]) -> list[Job]:
    """Those of these jobs that are active, as their own schedulers would see them."""
    rows = await database.fetch(_JOBS_BY_ID, ids, TASKS_SHOWN_MAX)
    return [_job(row, pooled) for row in rows]


async def read_team_use(database: Database) -> TeamUse:
    return {(team, priority): use for team, priority, *use in await database.fetch(_TEAM_USE)}


async def read_away_machines(database: Database) -> list[Machine]:
    return [Machine(*row) for row in await database.fetch(_MACHINES, None, "away")]


async def read_whole_cell(database_url: str) -> Delta:
    connection = await connect(database_url)
    try:
        return await DeltaReader(connection, scheduler="", all_jobs=True).read(EVERY_PLACEMENT)
    finally:
        await connection.close()


def _shape(row: Record, pooled: Collection[str]) -> Shape:
    return Shape.of(
        row["cpu_millis"],
        row["memory_bytes"],
        row["constraints"],
        row["simulated"],
        row["priority"],
        row["asks"],
        pooled,
        row["required_capabilities"],
        row["excluded_machine_ids"],
    )


def _job(row: Record, pooled: Collection[str]) -> Job:
    first, count, gang = row["next_index"], row["count"], row["gang"]
    tasks: Sequence[int] = range(first, min(count, first + TASKS_SHOWN_MAX))
    if row["requeued"]:
        tasks = (*row["requeued"], *tasks)[:TASKS_SHOWN_MAX]
    if not row["waits"] or (gang and len(tasks) != count):
        tasks = ()
    # By position, since this runs for every job and keywords would take twice as long.
    return Job(
        row["id"],
        row["name"],
        _shape(row, pooled),
        tasks,
        count,
        row["pending"],
        row["version"],
        row["team"],
        row["kind"],
        row["scheduler"],
        row["priority"],
        row["submitted_at"],
        row["timeout_seconds"],
        row["grace_seconds"],
        gang,
        as_constraints(row["prefer"]) if row["prefer"] else (),
        row["spread"],
        tuple(sorted(row["max_per"].items())) if row["max_per"] else (),
        row["image_key"],
        row["labels"] or {},
        row["hints"] or {},
        row["machine_ids"] or (),
        row["priority_boost"],
    )
