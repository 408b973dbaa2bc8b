"""Setting and removing a team's secrets."""

from cellsched.cellstate.errors import InputError, NotFoundError
from cellsched.cellstate.store.database import Database

_USERS = """
WITH wanted (team, name, spec) AS (
    SELECT team, name, unnest(ARRAY[spec, previous -> 'spec']) FROM job JOIN job_spec ON job_id = id
    WHERE team = $1 AND ended_at IS NULL AND stopped_at IS NULL
    UNION ALL SELECT team, name, spec FROM recurrence WHERE team = $1
)
SELECT min(name) FROM wanted
WHERE jsonb_path_exists(spec, '$.secrets.* ? (@ == $name)', jsonb_build_object('name', $2::text))
"""


async def store(database: Database, team: str, name: str, sealed: bytes) -> None:
    await database.execute(
        "INSERT INTO secret (team, name, sealed) VALUES ($1, $2, $3)"
        " ON CONFLICT (team, name) DO UPDATE SET sealed = $3, set_at = now()",
        *(team, name, sealed),
    )


async def remove(database: Database, team: str, name: str, force: bool) -> None:
    if not force and (job := await database.fetchval(_USERS, team, name)):
        raise InputError(
            f'Job "{job}" uses secret "{name}", or would after a rollback, and could not start '
            "without it. Stop or update the job first, or add --force."
        )
    query = "DELETE FROM secret WHERE (team, name) = ($1, $2) RETURNING true"
    if not await database.fetchval(query, team, name):
        raise NotFoundError(f'There is no secret "{name}". See `cellsched secret list`.')
