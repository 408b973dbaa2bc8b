"""Reads which machines each job avoids. transactions/sql/exclusions.sql decides that."""

from datetime import datetime

from asyncpg import Record

from cellsched.cellstate.store.database import Database
from cellsched.cellstate.views import Exclusion

_OF_JOB = """
SELECT name, greatest(streak, 1), excluded_until
FROM machine_failure JOIN machine ON id = machine_id
WHERE job_id = $1 AND excluded_until IS NOT NULL ORDER BY streak DESC, name LIMIT 100
"""
_BY_MACHINE = """
SELECT name, count(*), max(excluded_until) FROM machine_failure JOIN machine ON id = machine_id
WHERE excluded_until IS NOT NULL GROUP BY name
"""


async def list_exclusions(database: Database, job: Record) -> list[Exclusion]:
    if job["ended_at"] or not job["excluded_machine_ids"]:
        return []
    return [Exclusion(*row) for row in await database.fetch(_OF_JOB, job["id"])]


async def summarize_exclusions(database: Database) -> dict[str, tuple[int, datetime]]:
    """By machine name: how many jobs avoid it, and the latest expiry."""
    return {row[0]: (row[1], row[2]) for row in await database.fetch(_BY_MACHINE)}
