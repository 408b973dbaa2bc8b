"""The routes about jobs."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from asyncpg import Record
from fastapi import APIRouter, Body, Path, Query, Request
from pydantic_core import from_json

from cellsched.cellstate import views
from cellsched.cellstate.attempts import Stream
from cellsched.cellstate.errors import InputError, NotFoundError
from cellsched.cellstate.spec import TASKS_MAX, parse_jobs
from cellsched.cellstate.store import events, jobs, obstacles
from cellsched.cellstate.store.exclusions import list_exclusions
from cellsched.server import kept_logs, why
from cellsched.server.offload import BudgetedDocuments
from cellsched.server.record_route import RecordRoute
from cellsched.server.rehearsal import rehearse
from cellsched.server.requests import INT_MAX, Caller, Job, Labels, Limit, Who, subject_of
from cellsched.server.team_slots import release_slot, wait_without_slot
from cellsched.transactions import jobs as job_writes
from cellsched.transactions import pipelines

router = APIRouter(prefix="/v1", route_class=RecordRoute)

Count = Annotated[int, Query(ge=0, le=INT_MAX)]


def _flag(name: str, description: str) -> dict[str, Any]:
    return {"name": name, "in": "query", "description": description, "schema": {"type": "boolean"}}


_REPLACE = _flag("replace", "Stop an active job of the same name.")
_JOBS_SCHEMA = {"type": "array", "items": {"$ref": "#/components/schemas/JobSpec"}}
_JOBS_BODY = {"required": True, "content": {"application/json": {"schema": _JOBS_SCHEMA}}}


# The busiest route reads its own request: FastAPI's parameter handling would double its cost.
@router.post(
    "/jobs",
    openapi_extra={
        "parameters": [
            _REPLACE,
            _flag("now", "Also run jobs that have a schedule at once."),
            _flag("require_fit", "Refuse a job that no present machine could hold."),
            {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}},
        ],
        "requestBody": _JOBS_BODY,
    },
)
async def submit(request: Request) -> list[views.Submitted]:
    """Accept all of these jobs, or none. Sent again with its key, a request creates nothing."""
    services, submission = request.app.state.services, await _read_submission(request)
    warnings = await services.advisor.warnings(specs := submission.jobs, submission.team)
    if any(warnings) and _is_set(request, "require_fit"):
        raise InputError(next(filter(None, warnings)))
    if any(spec.after or spec.cron for spec in specs):
        async with (
            services.submitter.lock_team(submission.team),
            services.pool.acquire() as connection,
            connection.transaction(),
        ):
            outcome = await pipelines.submit_linked(connection, submission)
    else:
        release_slot()
        if isinstance(written := await services.submitter.submit(submission), Exception):
            raise written
        outcome = written
    if any(spec.within or spec.after for spec in specs):
        services.hub.upkeep_due.set()
    return [
        replace(result, warning=warning) if warning else result
        for result, warning in zip(outcome, warnings, strict=True)
    ]


@router.post("/dry-run", openapi_extra={"parameters": [_REPLACE], "requestBody": _JOBS_BODY})
async def dry_run(request: Request) -> list[views.Rehearsal]:
    """Where these jobs would go just now, and whom they would evict. Changes nothing."""
    submission = replace(await _read_submission(request), key=None)
    return await rehearse(request.app.state.services, submission)


async def _read_submission(request: Request) -> job_writes.Submission:
    identity, body = request.scope["identity"], await request.body()
    await request.app.state.services.loop_budget.acquire()
    payload = _parse_json(body)
    documents = payload if isinstance(payload, list) else [payload]
    if len(documents) > 1 and "can_offload" in request.scope:
        documents = BudgetedDocuments(documents, body)
    return job_writes.Submission(
        parse_jobs(documents),
        identity.team,
        identity.run_as,
        replace=_is_set(request, "replace"),
        key=request.headers.get("idempotency-key"),
        now=_is_set(request, "now"),
        actor=identity.name,
    )


def _is_set(request: Request, flag: str) -> bool:
    value = request.query_params.get(flag, "false").lower()
    if value not in ("true", "false", "1", "0"):
        raise InputError(f"{flag} must be true or false.")
    return value in ("true", "1")


def _parse_json(body: bytes) -> object:
    try:
        return from_json(body)
    except ValueError as error:
        raise InputError(
            f"The request is not JSON in UTF-8: {error}. Send a list of jobs."
        ) from None


@router.get("/jobs")
async def list_jobs(caller: Who, labels: Labels, limit: Limit = 1000) -> list[views.JobStatus]:
    """The latest run of each job: active ones first, then the newest."""
    rows = await jobs.list_jobs(caller.services.pool, caller.team, limit, labels)
    return list(map(jobs.job_status, rows))


@router.get("/jobs/{name}")
async def job_status(
    job: Job,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for its end.")] = 0,
) -> views.JobStatus:
    row = job.row
    if wait and not row["run"]:
        await wait_without_slot(asyncio.sleep(min(wait, 1)))
    elif wait:
        with job.services.hub.watching(row["id"]) as changed, suppress(TimeoutError):
            deadline = asyncio.get_running_loop().time() + wait
            while not (row := await job.reread())["ended_at"]:
                remaining_seconds = deadline - asyncio.get_running_loop().time()
                await wait_without_slot(asyncio.wait_for(changed.wait(), remaining_seconds))
                changed.clear()
    waiting = await why.first_reason(job.services, row)
    status = jobs.job_status(row, waiting, await jobs.find_peak(job.services.pool, row))
    return replace(status, exclusions=await list_exclusions(job.services.pool, row))


@router.get("/jobs/{name}/why")
async def why_waiting(job: Job) -> views.Why:
    """All that holds a job back, and what would let it start."""
    return await why.explain(job.services, job.row)


@router.post("/jobs/{name}/stop")
async def stop_job(job: Job) -> views.JobStatus:
    """Its tasks get SIGTERM, and SIGKILL after their grace. Without `run`, its schedule ends."""
    [unscheduled] = await _stop(job.caller, [job.row], with_schedules=not job.is_named)
    return _stopped(await job.reread() if job.row["run"] else job.row, unscheduled)


@router.post("/stop")
async def stop_jobs(caller: Who, labels: Labels) -> list[views.JobStatus]:
    """Stop each job that has all of these labels, and is active or has a schedule."""
    if not labels:
        raise InputError("Give at least one label, or every job would be stopped.")
    find = partial(jobs.list_jobs, caller.services.pool, caller.team, INT_MAX, labels)
    rows = [
        row for row in await find() if row["root"] or not (row["ended_at"] or row["stopped_at"])
    ]
    unscheduled = await _stop(caller, rows, with_schedules=True)
    after = {row["id"]: row for row in await find() if row["run"]}
    return list(
        map(_stopped, (after.get(row["id"], row) for row in rows), unscheduled, strict=True)
    )


async def _stop(caller: Caller, rows: Sequence[Record], with_schedules: bool) -> list[list[str]]:
    """Returns, for each, the jobs that it took off their schedules."""
    # Without the team's lock, a batch of several teams could wait for these jobs' row locks.
    locks_team = len(rows) > 1 or (with_schedules and any(row["root"] for row in rows))
    async with (
        caller.services.submitter.lock_team(caller.team) if locks_team else nullcontext(),
        caller.changing("stop", *map(subject_of, rows)) as connection,
    ):
        if locks_team:
            await job_writes.lock_team(connection, caller.team)
        unscheduled = [
            await pipelines.unschedule(connection, caller.team, row["name"])
            if row["root"] and with_schedules
            else []
            for row in rows
        ]
        await job_writes.stop(connection, *(row["id"] for row in rows))
    return unscheduled


def _stopped(row: Record, unscheduled: list[str]) -> views.JobStatus:
    status = replace(jobs.job_status(row), affected=unscheduled)
    return status if row["run"] else replace(status, state="stopped", schedule=None)


@router.post("/jobs/{name}/retry")
async def retry_job(job: Job) -> views.JobStatus:
    """Run again the tasks that did not succeed, and then the jobs that failed for want of them."""
    row, pool, name = job.row, job.services.pool, job.row["name"]
    if row["kind"] != "batch":
        raise InputError(f'Job "{name}" restarts its tasks by itself. If stopped, submit it again.')
    if not (row["failed"] or row["stopped_at"]):
        raise InputError(f'Job "{name}" has no failed task to retry. See `cellsched status`.')
    for each in await obstacles.find_dependencies(pool, row, latest=True):
        if each["has_failed"]:
            raise InputError(
                f'Job "{name}" comes after "{each["name"]}", which did not succeed. '
                f"Run `cellsched retry {each['name']}`, and this one will follow."
            )
    async with job.services.submitter.lock_team(row["team"]), job.changing("retry") as connection:
        if not (reopened := await job_writes.retry(connection, row["id"])):
            raise InputError(f'Job "{name}" has had a later run. Only that one can be retried.')
    return replace(jobs.job_status(await job.reread()), affected=sorted(reopened))


@router.post("/jobs/{name}/rollback")
async def roll_back(
    job: Job,
    revision: Annotated[
        str | None,
        Query(pattern="^[0-9a-f]{16}$", description="The one to leave. It makes resending safe."),
    ] = None,
) -> views.JobStatus:
    """Roll a service back to the spec that it last ran in full before this one."""
    from_revision = job.row["revision"]
    if revision:
        from_revision = int.from_bytes(bytes.fromhex(revision), signed=True)
    async with job.changing("rollback") as connection:
        if not await job_writes.roll_back(connection, job.row["id"], from_revision):
            raise InputError(
                f'Job "{job.row["name"]}" is not an active service with an earlier spec, or was '
                "updated meanwhile. Submit the one that you want."
            )
    return jobs.job_status(await job.reread())


@router.post("/jobs/{name}/scale")
async def scale_job(
    job: Job, count: Annotated[int, Body(embed=True, ge=0, le=TASKS_MAX)]
) -> views.JobStatus:
    """Tasks whose index is `count` or more are stopped."""
    name = job.row["name"]
    if count == 0 and job.row["kind"] == "batch":
        raise InputError(f"A batch job needs at least 1 task. To end it: `cellsched stop {name}`.")
    if not job.row["run"]:
        raise InputError(f'Job "{name}" has yet to run. Submit it again with another count.')
    if job.row["gang"]:
        raise InputError(f'Job "{name}" is a gang, whose size is fixed. Submit it with --replace.')
    async with job.changing("scale", f"to {count:,}") as connection:
        if not await job_writes.scale(connection, job.row["id"], count):
            raise InputError(f'Job "{name}" is no longer active. Submit it again for a new run.')
    return jobs.job_status(await job.reread())


@router.get("/jobs/{name}/tasks")
async def list_attempts(
    job: Job,
    index: Annotated[int | None, Query(ge=0, le=INT_MAX)] = None,
    after_index: Count = 0,
    after_attempt: Count = 0,
    limit: Limit = 10_000,
) -> list[views.TaskAttempt]:
    """One entry per attempt, by index and attempt. Pass the last one's to get the next page."""
    after = after_index, after_attempt
    rows = await jobs.find_attempts(job.services.pool, job.row["id"], after, limit, index)
    return [jobs.task_attempt(row) for row in rows]


@router.get("/jobs/{name}/tasks/{index}/attempts/{attempt}/{stream}")
async def read_log(
    job: Job,
    index: Annotated[int, Path(ge=0, le=INT_MAX)],
    attempt: Annotated[int, Path(ge=1, le=INT_MAX)],
    stream: Stream,
    offset: Annotated[int, Query(ge=0, le=2**62)] = 0,
    or_kept: Annotated[bool, Query(description="Settle for the part in the cell.")] = False,
) -> views.LogPart:
    """The next part of an attempt's output, from its machine. Empty at the present end."""
    services = job.services
    rows = await jobs.find_attempts(services.pool, job.row["id"], (index, attempt - 1), 1, index)
    if not rows or rows[0]["attempt"] != attempt:
        raise NotFoundError(f"Task {index} has no attempt {attempt}. See `cellsched tasks`.")
    if job.row["simulated"]:
        return views.LogPart(offset, "")
    return await kept_logs.read_log(services, rows[0], stream, offset, or_kept)


@router.get("/jobs/{name}/events")
async def job_events(job: Job, limit: Limit = 100) -> list[views.Event]:
    return await events.list_events(job.services.pool, job.caller.team, job.row, limit)
