"""The pages of a team's jobs."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from starlette.responses import RedirectResponse

from cellsched.cellstate.access import Role
from cellsched.cellstate.errors import NotFoundError
from cellsched.cellstate.store import jobs, search
from cellsched.cellstate.store.samples import latest_sample
from cellsched.server import job_api, why
from cellsched.server.job_api import Count
from cellsched.server.requests import INT_MAX, Job, Who
from cellsched.server.web.rendering import render

router = APIRouter(prefix="/jobs")

_ROWS = 50
_PLACEMENTS_READ_MAX = 20_000
"""To read more would hold up the page, and the submissions that share the server's snapshot."""


@router.get("")
async def jobs_page(
    request: Request,
    caller: Who,
    q: str = "",
    show: search.JobFilter = "all",
    before: Annotated[int | None, Query(ge=1, le=2**62)] = None,
) -> Response:
    pool, wanted = caller.services.pool, search.Search.parse(q)
    rows = await search.search_jobs(pool, caller.team, wanted, show, before, _ROWS + 1)
    following = rows[_ROWS - 1]["id"] if rows[_ROWS:] else None
    rows = rows[:_ROWS]
    if not before and show in ("all", "active", "waiting"):
        rows = await search.search_never_run(pool, caller.team, wanted) + rows
    teams = await search.list_teams(pool) if caller.identity.may_act_as(Role.ADMIN) else []
    page = {"q": q, "show": show, "before": before, "following": following}
    return render(request, "jobs", jobs=list(map(jobs.job_status, rows)), teams=teams, **page)


@router.get("/{name}")
async def job_page(
    request: Request, job: Job, after_index: Count = 0, after_attempt: Count = 0
) -> Response:
    after = {"after_index": after_index, "after_attempt": after_attempt}
    attempts = await job_api.list_attempts(job, index=None, limit=_ROWS + 1, **after)
    return await _about(
        request,
        job,
        "job",
        attempts=attempts[:_ROWS],
        has_more=len(attempts) > _ROWS,
        is_first=not any(after.values()),
    )


@router.get("/{name}/events")
async def events_page(request: Request, job: Job) -> Response:
    return await _about(request, job, "job_events", events=await job_api.job_events(job, 2 * _ROWS))


async def _about(request: Request, job: Job, template: str, **values: object) -> Response:
    pool, row = job.services.pool, job.row
    sample = await latest_sample(pool)
    is_small = not sample or sample.placed_tasks <= _PLACEMENTS_READ_MAX
    return render(
        request,
        template,
        job=jobs.job_status(row, peak=await jobs.find_peak(pool, row)),
        row=row,
        run=row["run"] if job.is_named else None,
        why=await why.explain(job.services, row, with_placements=is_small),
        is_why_whole=is_small,
        **values,
    )


@router.get("/{name}/tasks/{index}")
async def task_page(
    request: Request,
    job: Job,
    index: Annotated[int, Path(ge=0, le=INT_MAX)],
    attempt: int | None = None,
) -> Response:
    attempts = (await job_api.list_attempts(job, index))[::-1]
    shown = next((each for each in attempts if attempt in (None, each.attempt)), None)
    if not shown:
        raise NotFoundError(f'Task {index} of job "{job.row["name"]}" has no such attempt.')
    if attempt is None or not job.is_named:  # or the page would move on, and its log would not
        pinned = request.url.include_query_params(run=job.row["run"], attempt=shown.attempt)
        return RedirectResponse(f"?{pinned.query}")
    status = jobs.job_status(job.row)
    return render(request, "task", job=status, row=job.row, attempts=attempts[:_ROWS], shown=shown)
