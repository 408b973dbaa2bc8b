"""The cell over time.

A scheduler's totals only ever rise, so any stretch of time is the difference of two samples: a week
costs as little to read as a minute, and old samples can be thinned out.
"""

from collections import Counter, defaultdict
from datetime import datetime, timedelta
from typing import NamedTuple

from asyncpg import Record

from cellsched.cellstate.store.database import Database

REJECTED, LOST_TO = "rejected:", "lost_to:"
COLLISIONS_KEPT = timedelta(hours=1)
_COLLISIONS_RANKED = 20_000


class Sample(NamedTuple):
    at: datetime
    levels: dict[str, int]
    """The columns of `_LEVELS`."""
    backlogs: dict[str, int]
    """Waiting jobs, by scheduler."""
    totals: dict[str, dict[str, float]]
    """By scheduler: the columns of `_WORK`, the keys of `_LOSSES`, and `replica_seconds`."""

    @property
    def placed_tasks(self) -> int:
        return self.levels["starting"] + self.levels["running"]


_LEVELS = """
WITH present AS NOT MATERIALIZED (SELECT * FROM machine WHERE state IN ('ready', 'away'))
SELECT * FROM (
    SELECT count(*) FILTER (WHERE state = 'ready') AS ready,
           count(*) FILTER (WHERE state = 'away') AS away,
           count(*) FILTER (WHERE state = 'lost') AS lost,
           count(drain_deadline) AS draining
    FROM machine WHERE state <> 'removed'
) AS machines, (
    SELECT sum(cpu_millis) AS cpu, sum(cpu_used_millis) AS cpu_used,
           sum(memory_bytes) AS memory, sum(memory_used_bytes) AS memory_used
    FROM present
) AS room, (
    SELECT sum(value::int) AS gpu, sum(value::int - (counters_free -> key)::int) AS gpu_used
    FROM present, jsonb_each(counters) WHERE starts_with(key, 'gpu:')
) AS devices, (
    SELECT count(*) AS jobs, sum(pending) AS pending, sum(starting) AS starting,
           sum(running) AS running
    FROM job WHERE ended_at IS NULL
) AS work
"""
_WORK = """
SELECT scheduler, count(*) FILTER (WHERE claims > 0) AS transactions,
       count(*) FILTER (WHERE rejections ? 'conflict') AS conflicted,
       sum(placed) AS placed, sum(evicted) AS evicted, sum(repaired) AS repaired,
       sum(decide_seconds + coalesce(repair_seconds, 0)) AS decide_seconds,
       count(wait_seconds) AS waits, sum(wait_seconds) AS wait_seconds
FROM ledger WHERE at > $1 AND at <= $2 GROUP BY scheduler
"""
_LOSSES = f"""
SELECT scheduler, '{REJECTED}' || key, sum(value::int)
FROM ledger, jsonb_each(rejections) WHERE at > $1 AND at <= $2 GROUP BY 1, 2
UNION ALL
SELECT loser, concat('{LOST_TO}', winner), sum(claims)
FROM collision WHERE at > $1 AND at <= $2 GROUP BY 1, 2
"""
_HISTORY = """
(SELECT * FROM sample WHERE at >= now() - $1::interval ORDER BY at LIMIT 1)
UNION
SELECT last.* FROM generate_series(date_bin($2, now() - $1, 'epoch') + $2, now() + $2, $2) AS tick,
LATERAL (SELECT * FROM sample WHERE at <= tick AND at > tick - $2 ORDER BY at DESC LIMIT 1) AS last
ORDER BY at
"""
_MEAN_REPLICAS = """
SELECT key, ((value -> 'replica_seconds')::float8 - first.seconds)
            / nullif(date_part('epoch', latest.at - first.at), 0)
FROM (SELECT * FROM sample ORDER BY at DESC LIMIT 1) AS latest, jsonb_each(totals), LATERAL (
    SELECT at, (totals -> key -> 'replica_seconds')::float8 AS seconds FROM sample
    WHERE at >= now() - $1::interval AND totals ? key ORDER BY at LIMIT 1
) AS first
"""
_CONTESTED = """
SELECT name, claims FROM (
    SELECT machine_id, sum(claims) AS claims
    FROM (SELECT * FROM collision WHERE at > $1 ORDER BY at DESC LIMIT $2) AS newest
    GROUP BY machine_id ORDER BY claims DESC, machine_id LIMIT $3
) AS ranked JOIN machine ON id = machine_id ORDER BY claims DESC, name
"""


async def measure_levels(database: Database) -> dict[str, int]:
    (row,) = await database.fetch(_LEVELS)
    return {name: int(amount or 0) for name, amount in row.items()}


async def measure_work(
    database: Database, after: datetime, until: datetime
) -> defaultdict[str, Counter[str]]:
    """What each scheduler did in that time."""
    work = defaultdict[str, Counter[str]](Counter)
    for row in await database.fetch(_WORK, after, until):
        (_, scheduler), *amounts = row.items()
        work[scheduler].update({name: amount or 0 for name, amount in amounts})
    for scheduler, name, claims in await database.fetch(_LOSSES, after, until):
        work[scheduler][name] = claims
    return work


async def latest_sample(database: Database) -> Sample | None:
    row = await database.fetchrow("SELECT * FROM sample ORDER BY at DESC LIMIT 1")
    return Sample(*row) if row else None


async def read_history(database: Database, window: timedelta, step: timedelta) -> list[Sample]:
    """The window's first sample, and the last one of each step."""
    return [Sample(*row) for row in await database.fetch(_HISTORY, window, step)]


async def read_mean_replica_counts(database: Database, window: timedelta) -> dict[str, float]:
    """By scheduler, from its first sample within `window` to its latest."""
    return {name: count for name, count in await database.fetch(_MEAN_REPLICAS, window) if count}


def work_between(earlier: Sample, later: Sample, scheduler: str) -> Counter[str]:
    before, after = (Counter(each.totals.get(scheduler)) for each in (earlier, later))
    was_forgotten = after["replica_seconds"] < before["replica_seconds"]
    return after if was_forgotten else after - before


async def most_contested(database: Database, after: datetime, limit: int) -> list[Record]:
    """The machines on which the most claims were lost, among the newest collisions."""
    return await database.fetch(_CONTESTED, after, _COLLISIONS_RANKED, limit)
