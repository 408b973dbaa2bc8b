"""Reads of what may stand in a job's way: quotas, other jobs, and rejected claims."""

from collections import Counter, defaultdict
from collections.abc import Collection

from asyncpg import Record

from cellsched.cellstate.bands import BANDS, band_of
from cellsched.cellstate.quotas import NEW_TEAM, POOL
from cellsched.cellstate.shape import CPU, GPU, MEMORY
from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.deltas import read_team_use
from cellsched.cellstate.views import QuotaStatus


async def list_quotas(database: Database) -> list[QuotaStatus]:
    """Each band that a known team may use, or still has tasks or limits in."""
    used = defaultdict[tuple[str, str], Counter[str]](Counter)
    for (team, priority), amounts in (await read_team_use(database)).items():
        totals = zip((CPU, MEMORY, GPU), map(int, amounts), strict=True)
        used[team, band_of(priority)] += Counter(dict(totals))
    limits: dict[tuple[str, str], dict[str, int]] = {}
    for team, band, most, free in await database.fetch(
        "SELECT team, band, limits, free FROM quota"
    ):
        limits[team, band] = most
        dict.update(used[team, band], {name: most[name] - free[name] for name in most})
    teams = await database.fetch(
        "SELECT name, weight, bands FROM team"
        " FULL JOIN (SELECT DISTINCT team FROM token WHERE role <> 'agent')"
        " AS known (name) USING (name)"
    )
    rows = [
        QuotaStatus(name, band, weight, band in bands, limits.get(key, {}), dict(used[key]))
        for name, *settings in sorted(map(tuple, teams))
        for weight, bands in [NEW_TEAM[:2] if settings[0] is None else settings]
        for band in BANDS
        for key in [(name, band)]
        if band in bands or used[key]
    ]
    if POOL in limits:
        rows.append(QuotaStatus(*POOL, None, True, limits[POOL], dict(used[POOL])))
    return rows


async def count_jobs_ahead(database: Database, job: Record) -> int:
    """Those of its scheduler with a higher priority, and its team's older ones at its own."""
    query = """
        SELECT count(*) FROM job
        WHERE ended_at IS NULL AND pending > 0 AND within IS NULL AND NOT held AND scheduler = $1
          AND (priority > $2 OR priority = $2 AND team = $3 AND (priority_boost, $4) > ($5, id))
    """
    keys = "scheduler", "priority", "team", "id", "priority_boost"
    return int(await database.fetchval(query, *(job[key] for key in keys)))


async def recent_rejections(database: Database, job_id: int) -> dict[str, int]:
    """By verdict: in how many of its last minute's transactions, since it last placed a task."""
    query = """
        WITH recent AS (SELECT * FROM ledger WHERE at > now() - interval '1 minute' AND job_id = $1)
        SELECT jsonb_object_keys(rejections - 'aborted'), count(*) FROM recent
        WHERE at > coalesce((SELECT max(at) FROM recent WHERE placed > 0), '-infinity')
        GROUP BY 1 ORDER BY 2 DESC
    """
    return {row[0]: row[1] for row in await database.fetch(query, job_id)}


_TENANTS = """
SELECT team, job.name, job_id, index, live.priority, machine.name AS machine, machine_id,
       stop_reason, is_retiring, job.kind, gang, alloc_id,
       live.cpu_millis, live.memory_bytes, live.asks,
       live.revision IS DISTINCT FROM job.revision AS is_outdated
FROM placement AS live JOIN job ON job.id = job_id JOIN machine ON machine.id = machine_id
"""


async def find_holders(
    database: Database, counter: str, machine_ids: Collection[int]
) -> list[Record]:
    query = f"{_TENANTS} WHERE machine_id = ANY ($2) AND holds ? $1 ORDER BY machine LIMIT 3"
    return await database.fetch(query, counter, machine_ids)


async def find_tenants(database: Database, job_ids: Collection[int]) -> list[Record]:
    return await database.fetch(f"{_TENANTS} WHERE job_id = ANY ($1)", job_ids)


async def find_drain(database: Database, machine: str) -> tuple[Record | None, list[Record]]:
    query = "SELECT * FROM machine WHERE name = $1 AND state <> 'removed'"
    row = None if "\0" in machine else await database.fetchrow(query, machine)
    return row, await database.fetch(f"{_TENANTS} WHERE machine_id = $1", row and row["id"])


async def find_dependencies(database: Database, job: Record, latest: bool = False) -> list[Record]:
    """Those that have not succeeded; with `latest`, as their latest runs stand."""
    query = """
        SELECT DISTINCT ON (name) name, ended_at IS NOT NULL AS has_failed,
               ended_at IS NOT NULL AND failed = 0 AND stopped_at IS NULL AS has_succeeded
        FROM job WHERE id = ANY ($1)
            OR $2 AND (team, name) IN (SELECT team, name FROM job WHERE id = ANY ($1))
        ORDER BY name, run DESC
    """
    return [row for row in await database.fetch(query, job["after_ids"], latest) if not row[2]]


async def find_sick(database: Database, job_id: int) -> Record | None:
    """The index of a task whose last health check failed, and how."""
    query = """
        SELECT index, attempt_problems ->> id::text FROM placement JOIN heartbeat USING (machine_id)
        WHERE job_id = $1 AND attempt_problems ? id::text
          AND (healthy_at IS NULL OR healthy_at < seen_at - interval '2s')  -- or it is old news
        LIMIT 1
    """
    return await database.fetchrow(query, job_id)


async def find_guests(database: Database, team: str, alloc: str) -> list[Record]:
    query = """
        SELECT * FROM job
        WHERE (team, within) = ($1, $2) AND ended_at IS NULL AND stopped_at IS NULL
    """
    return await database.fetch(query, team, alloc)


async def find_overstayers(database: Database, job_id: int) -> list[Record]:
    """The evicted tasks that have yet to exit where this job's are to start."""
    query = f"""{_TENANTS} WHERE stop_reason IS NOT NULL AND evicted_by IS NOT NULL AND EXISTS (
        SELECT FROM placement
        WHERE (job_id, machine_id) = ($1, live.machine_id) AND started_at IS NULL
    ) LIMIT 3"""
    return await database.fetch(query, job_id)


async def find_alloc(database: Database, team: str, name: str) -> dict[str, int] | None:
    query = """
        SELECT cpu_millis, memory_bytes, simulated, count, pending FROM job
        WHERE (team, name, kind) = ($1, $2, 'alloc') AND ended_at IS NULL AND stopped_at IS NULL
    """
    row = await database.fetchrow(query, team, name)
    return dict(row) if row else None
