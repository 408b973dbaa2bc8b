"""Taking samples of the cell. Any server may, as often as it likes: a period gets one."""

from datetime import timedelta

from cellsched.cellstate.store import cell, samples
from cellsched.cellstate.store.database import Database

PERIOD = timedelta(seconds=5)
COARSE_PERIOD = timedelta(minutes=5)
KEPT = timedelta(days=7)
_KEPT_IN_FULL = timedelta(hours=2)
_SETTLING = timedelta(seconds=2)
"""A ledger entry bears the time at which its commit began, and shows only once that has ended."""

_DUE = """
SELECT due, (SELECT at FROM change ORDER BY xid DESC LIMIT 1) AS changed_at
FROM date_bin($1, now() - $2::interval, 'epoch') AS due
WHERE NOT EXISTS (SELECT FROM sample WHERE at >= due)
"""
_PRUNE = """
DELETE FROM sample
WHERE at < (SELECT max(at) FROM sample) - $1::interval AND at <> date_bin($2, at, 'epoch')
   OR at < (SELECT max(at) FROM sample) - $3::interval
"""


async def take_sample(database: Database) -> None:
    if not (row := await database.fetchrow(_DUE, PERIOD, _SETTLING)):
        return
    at, changed_at = row
    last = await samples.latest_sample(database) or samples.Sample(at, {}, {}, {})
    levels, backlogs = last.levels, last.backlogs
    # These two read every machine and active job, which an idle cell is spared.
    if not levels or (changed_at and changed_at > last.at - PERIOD):
        levels, backlogs = await samples.measure_levels(database), await cell.backlogs(database)

    totals = await samples.measure_work(database, last.at, at)
    replicas = {n: each["replicas"] for n, each in (await cell.find_schedulers(database)).items()}
    for name in totals.keys() | replicas.keys():
        seconds = (at - last.at).total_seconds() * (replicas.get(name) or 1)
        totals[name].update(last.totals.get(name), replica_seconds=seconds)
    insert = "INSERT INTO sample VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING"
    await database.execute(insert, at, levels, backlogs, totals)


async def prune(database: Database) -> None:
    """Ages count from the newest sample, so that the totals outlast any pause."""
    await database.execute(_PRUNE, _KEPT_IN_FULL, COARSE_PERIOD, KEPT)
    query = "DELETE FROM collision WHERE at < (SELECT max(at) FROM sample) - $1::interval"
    await database.execute(query, samples.COLLISIONS_KEPT)
