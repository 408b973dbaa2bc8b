"""Carries out the steering of services that are being updated, or moved off a draining machine."""

from typing import Any

from asyncpg import Record

from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.failures import confine_failure
from cellsched.cellstate.store.jobs import describe_end, find_job
from cellsched.cellstate.stored_spec import fill_defaults
from cellsched.server.services import Services
from cellsched.server.steering import FAILURES_MAX, Copy, Service, steer
from cellsched.server.why import first_reason, lasting_reasons
from cellsched.transactions.jobs import roll_back

_IN_MOTION = """
SELECT *, rollout_deadline <= now() AS is_overdue FROM job
WHERE kind <> 'batch' AND NOT gang AND stopped_at IS NULL AND id = ANY (ARRAY(
    SELECT id FROM job WHERE rollout_deadline IS NOT NULL
    UNION SELECT job_id FROM placement WHERE is_retiring OR withdrawn_at IS NOT NULL
    UNION SELECT job_id FROM placement
          WHERE machine_id = ANY (ARRAY(SELECT id FROM machine WHERE drain_deadline IS NOT NULL))
)) ORDER BY id
"""
_LOCK = """
SELECT *, rollout_deadline <= now() AND $3 AS is_overdue FROM job
WHERE id = $1 AND version = $2 AND stopped_at IS NULL FOR NO KEY UPDATE
"""
# A guest moves with its alloc, not by itself.
_COPIES = """
SELECT placement.id, index, revision = $2, drain_deadline IS NOT NULL AND alloc_id IS NULL,
       stop_reason IS NOT NULL, date_part('epoch', now() - healthy_at),
       date_part('epoch', now() - retired_at), date_part('epoch', now() - withdrawn_at),
       ports IS NOT NULL
FROM placement JOIN machine ON machine.id = machine_id WHERE job_id = $1 ORDER BY index
"""
_WORST = """
SELECT * FROM task WHERE job_id = $1 AND failures > 0 AND index < $2 ORDER BY failures DESC LIMIT 1
"""


async def steer_services(services: Services) -> None:
    for seen in await services.pool.fetch(_IN_MOTION):
        with confine_failure("rollout", f"{seen['team']}/{seen['name']}"):
            await _steer_service(services, seen)


async def _steer_service(services: Services, seen: Record) -> None:
    # These take the server's copy of the cell, so they come before the job's lock.
    pool, is_rolling = services.pool, seen["rollout_deadline"] is not None
    obstacles = await lasting_reasons(services, seen) if is_rolling else []
    waiting = None
    if seen["is_overdue"]:
        waiting = await first_reason(services, await find_job(pool, seen["team"], seen["name"]))
    async with pool.acquire() as connection, connection.transaction():
        if job := await connection.fetchrow(_LOCK, seen["id"], seen["version"], seen["is_overdue"]):
            await _steer(connection, job, obstacles, waiting)


async def _steer(
    connection: Database, job: Record, obstacles: list[str], waiting: str | None
) -> None:
    pace, is_rolling = _get_update_settings(job), job["rollout_deadline"] is not None
    most, ran_before = pace.get("max_unavailable"), job["rollout_tasks"] or 0
    if most is None:
        most = max((min(job["count"], ran_before) if is_rolling else job["count"]) // 10, 1)
    service = Service(
        job["count"],
        most,
        pace["settle_seconds"],
        pace["linger_seconds"],
        is_rolling,
        ran_before,
        can_fit=not obstacles,
        is_paused=job["rollout"] == "paused",
        may_overlap=not pace["at_most_once"],
    )
    copies = [Copy(*row) for row in await connection.fetch(_COPIES, job["id"], job["revision"])]
    steps = steer(service, copies)
    if steps.is_rolled_out:
        stage = "done" if job["rollout"] == "rolling" else "rolled_back"
        return await _conclude(connection, job, stage)

    worst = await connection.fetchrow(_WORST, job["id"], job["count"]) if is_rolling else None
    crash = worst and (
        f"Task {worst['index']} failed {worst['failures']} times: {describe_end(worst)} See "
        f"`cellsched logs {job['name']} --task {worst['index']} --attempt {worst['attempts']}`."
    )
    if job["rollout"] == "rolling" and worst and worst["failures"] >= FAILURES_MAX:
        return await _fail(connection, job, str(crash))
    if job["is_overdue"]:
        causes = *obstacles, crash, waiting, "Its tasks were not healthy in time."
        cause = next(filter(None, causes))
        return await _fail(connection, job, f"It passed its deadline. {cause}")

    changes = steps.withdraw, steps.stop, steps.retire, steps.reinstate
    if any(changes):
        await connection.execute("SELECT replace_tasks($1, $2, $3, $4, $5)", job["id"], *changes)
    return None


def _get_update_settings(job: Record) -> Any:
    return fill_defaults({"update": job["pace"]})["update"]


async def _fail(connection: Database, job: Record, cause: str) -> None:
    wants_back = (
        job["rollout"] == "rolling" and _get_update_settings(job)["on_failure"] == "rollback"
    )
    if not (wants_back and await roll_back(connection, job["id"], job["revision"], cause)):
        await _conclude(connection, job, "paused", cause)


async def _conclude(connection: Database, job: Record, stage: str, note: str | None = None) -> None:
    await connection.execute(
        "UPDATE job SET rollout = $2, rollout_deadline = NULL,"
        " rollout_note = coalesce($3, rollout_note) WHERE id = $1",
        *(job["id"], stage, note),
    )
