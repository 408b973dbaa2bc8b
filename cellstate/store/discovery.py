"""Where the healthy tasks of services, gangs and other jobs with ports can be reached."""

from collections.abc import Mapping

from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.tables import DISCOVERABLE
from cellsched.cellstate.views import Endpoint

# While a task has two healthy copies, only the new one is named.
_ENDPOINTS = f"""
SELECT DISTINCT ON (found.name, index) found.name, index, address, coalesce(placement.ports, '{{}}')
FROM (SELECT id, name FROM job WHERE {DISCOVERABLE} AND labels @> $1 AND %s) AS found
JOIN placement ON job_id = found.id JOIN machine ON machine.id = machine_id
WHERE healthy_at IS NOT NULL AND withdrawn_at IS NULL AND stop_reason IS NULL
  AND state IN ('ready', 'away')
ORDER BY found.name, index, is_retiring
"""


async def find_endpoints(
    database: Database, team: str, name: str | None, labels: Mapping[str, str]
) -> list[Endpoint]:
    query = _ENDPOINTS % "team = $2 AND ($3::text IS NULL OR name = $3)"
    return [Endpoint(*row) for row in await database.fetch(query, labels, team, name)]


async def has_subdomains(database: Database, name: str) -> bool:
    """Whether any name that `find_named` may know ends in "." and this one."""
    query = f"""
    SELECT EXISTS (
        SELECT FROM job, LATERAL (
            SELECT name UNION ALL
            SELECT value || '.' || key || '._label' FROM jsonb_each_text(labels)
        ) AS names (prefix)
        WHERE {DISCOVERABLE} AND right(lower(prefix || '.' || team), length($1::text)) = $1
    )"""
    return bool(await database.fetchval(query, f".{name}"))


async def find_named(database: Database, name: str) -> list[Endpoint]:
    """By "job.team" or "value.key._label.team", in small letters. Any part may hold dots."""
    query = (
        _ENDPOINTS
        % """(
        lower(name || '.' || team) = $2 OR $2 LIKE '%.\\_label.%' AND EXISTS (
            SELECT FROM jsonb_each_text(labels)
            WHERE lower(value || '.' || key || '._label.' || team) = $2
        ))"""
    )
    return [Endpoint(*row) for row in await database.fetch(query, {}, name)]
