"""Reads of jobs and their attempts."""

from collections.abc import Mapping
from typing import Any

from asyncpg import Record
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Integer,
    Select,
    Text,
    bindparam,
    case,
    cast,
    exists,
    func,
    null,
    or_,
    select,
    true,
    tuple_,
    union_all,
)
from sqlalchemy.dialects.postgresql import JSONB

from cellsched.cellstate.codec import decode_record
from cellsched.cellstate.errors import NotFoundError
from cellsched.cellstate.shape import devices_in
from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.query import Query, unless_null
from cellsched.cellstate.store.tables import (
    heartbeat,
    history,
    job,
    log_tail,
    machine,
    placement,
    recurrence,
    task,
)
from cellsched.cellstate.views import (
    JobStatus,
    Peak,
    Resources,
    Rollout,
    Schedule,
    TaskAttempt,
    TaskCounts,
)

_PEAKS_SAMPLED = 1000
_STOPPED = {
    "gang": "It was stopped with the rest of its gang.",
    "alloc": "It was stopped with its alloc.",
}

_team, _limit = bindparam("team", type_=Text), bindparam("limit", type_=Integer)
_job_id = bindparam("job_id", type_=BigInteger)


_failure = (
    select(task.c.index, task.c.state, task.c.exit_code, task.c.reason, task.c.message)
    .where(task.c.job_id == job.c.id, job.c.failed + job.c.requeued > 0)
    .where(task.c.state != "pending", or_(task.c.state == "failed", task.c.index < job.c.count))
    # A gang's members share the fate of the one that failed, but not its blame.
    .order_by(task.c.state != "failed", task.c.reason.is_not_distinct_from("gang"), task.c.index)
    .limit(1)
    .lateral()
)
_stopping = select(func.count()).where(
    placement.c.job_id == job.c.id, placement.c.stop_reason.is_not(None)
)
_healthy = select(func.count(placement.c.index.distinct())).where(
    placement.c.job_id == job.c.id,
    placement.c.healthy_at.is_not(None),
    placement.c.withdrawn_at.is_(None),
    placement.c.stop_reason.is_(None),
)
_jobs = (
    select(job, _failure, _stopping.scalar_subquery().label("stopping"))
    .add_columns(case((job.c.kind != "batch", _healthy.scalar_subquery())).label("healthy"))
    .add_columns(*recurrence.c["root", "next_at", "skipped_at"])
    .select_from(job.outerjoin(_failure, true()))
    .outerjoin(recurrence, (recurrence.c.team == job.c.team) & (recurrence.c.name == job.c.name))
    .where(job.c.team == _team)
)
_RUN = Query(
    _jobs.where(job.c.name == bindparam("name"), unless_null(job.c.run, "run"))
    .order_by(job.c.run.desc())
    .limit(1)
)
_later = job.alias()
latest_runs = _jobs.where(
    ~exists().where(
        _later.c.team == job.c.team, _later.c.name == job.c.name, _later.c.run > job.c.run
    )
)
_LATEST_RUNS = Query(
    latest_runs.where(job.c.labels.contains(bindparam("labels", type_=JSONB)))
    .order_by(job.c.ended_at.is_not(None), job.c.id.desc())
    .limit(_limit)
)
# A job with a schedule that has yet to run looks like a held run 0.
_NEVER_RUN = """
SELECT given.*, root, next_at, skipped_at FROM recurrence, jsonb_populate_record(
    job_columns(spec, run_as), jsonb_build_object('team', team, 'submitted_at', submitted_at)
) AS given
WHERE recurrence.team = $1 AND ($2::text IS NULL OR recurrence.name = $2) AND labels @> $3
  AND NOT EXISTS (SELECT FROM job WHERE (team, name) = ($1, recurrence.name))
ORDER BY recurrence.name
"""
_COUNTERS = "starting", "running", "succeeded", "failed", "requeued", "retiring", "stopping"
_BLANK = {
    **dict.fromkeys(("id", "run", *_COUNTERS), 0),
    **dict.fromkeys(("index", "state", "exit_code", "healthy")),
}


async def never_run(
    database: Database, team: str, name: str | None, labels: Mapping[str, str]
) -> list[Any]:
    rows = await database.fetch(_NEVER_RUN, team, name, labels)
    return [{**row, **_BLANK, "held": True, "pending": row["count"]} for row in rows]


async def find_job(database: Database, team: str, name: str, run: int | None = None) -> Record:
    """The row of one run, by default the latest. Run 0 stands for the first that is to come."""
    if "\0" not in name:
        rows = await _RUN(database, team=team, name=name, run=1 if run == 0 else run)
        for row in rows or ([] if run else await never_run(database, team, name, {})):
            return row
    which = f'run {run} of a job "{name}"' if run else f'job "{name}"'
    raise NotFoundError(f"There is no {which}. See `cellsched jobs`.")


async def list_jobs(
    database: Database, team: str, limit: int, labels: Mapping[str, str]
) -> list[Record]:
    """The latest run of each job: active ones first, then the newest."""
    rows = await _LATEST_RUNS(database, team=team, limit=limit, labels=labels)
    return [*await never_run(database, team, None, labels), *rows][:limit]


# Unlike `<>`, the two ranges can use the index on team.
_OTHER_TEAMS_JOB = """
SELECT EXISTS (
    SELECT FROM job
    WHERE (team < $1 OR team > $1) AND (ended_at IS NULL OR ended_at > now() - interval '1 minute')
)
"""


async def is_other_team_active(database: Database, team: str) -> bool:
    return bool(await database.fetchval(_OTHER_TEAMS_JOB, team))


_sampled = (
    select(placement.c.id, placement.c.machine_id)
    .where(placement.c.job_id == _job_id)
    .limit(_PEAKS_SAMPLED)
    .subquery()
)
_peak = heartbeat.c.attempt_peaks[cast(_sampled.c.id, Text)]
_LIVE_PEAK = Query(
    select(
        *(func.max(cast(_peak[key].astext, BigInteger)) for key in ("cpu_millis", "memory_bytes"))
    )
    .select_from(_sampled)
    .join(heartbeat, heartbeat.c.machine_id == _sampled.c.machine_id)
)


async def find_peak(database: Database, row: Record) -> Peak | None:
    live = (await _LIVE_PEAK(database, job_id=row["id"]))[0] if row["running"] else (None, None)
    pairs = zip(live, (row["cpu_peak_millis"], row["memory_peak_bytes"]), strict=True)
    cpu, memory = (max((n for n in pair if n is not None), default=None) for pair in pairs)
    return None if cpu is None and memory is None else Peak(cpu, memory)


def job_status(row: Record, waiting: str | None = None, peak: Peak | None = None) -> JobStatus:
    failed_code = row["exit_code"] if row["state"] == "failed" else None
    live = row["starting"] + row["running"] + row["retiring"]
    failure = None if row["index"] is None else f"Task {row['index']}: {describe_end(row)}"
    if dependency := row["failed_dependency"]:
        failure = f'It comes after "{dependency}", which did not succeed.'
    state: Any
    if row["stopped_at"]:
        state = "failed" if row["failed_dependency"] else "stopped"
    elif row["ended_at"]:
        state = "failed" if row["failed"] else "succeeded"
    else:
        state = "running" if live or not row["pending"] else "pending"
    return JobStatus(
        **{key: row[key] for key in ("name", "run", "kind", "scheduler", "count")},
        priority=row["priority"] + (row["priority_boost"] or 0),
        state=state,
        tasks=TaskCounts(
            row["pending"], row["starting"], row["running"], row["succeeded"], row["failed"]
        ),
        resources=Resources(row["cpu_millis"], row["memory_bytes"]),
        labels=row["labels"],
        submitted_at=row["submitted_at"],
        ended_at=row["ended_at"],
        exit_code=row["ended_at"] and (0 if state == "succeeded" else failed_code or 1),
        stopping=row["stopping"],
        failure=failure,
        failed_task=row["index"],
        revision=row["revision"] and f"{row['revision'] % 2**64:016x}",
        reason="dependency" if dependency else None,
        rollout=row["rollout"]
        and Rollout(row["rollout"], row["rollout_note"], row["rollout_deadline"]),
        schedule=row["root"] and Schedule(row["root"], row["next_at"], row["skipped_at"]),
        **{key: row[key] for key in ("within", "healthy", "retiring")},
        overlaps=row["overlap_count"] or 0,
        waiting=waiting,
        asks=row["asks"] or {},
        peak=peak,
    )


def describe_end(row: Record) -> str:
    if row["message"]:
        return str(row["message"])
    if row["reason"] in (None, "error"):
        return f"It exited with code {row['exit_code']}."
    return _STOPPED.get(row["reason"], f"It was {row['reason']}.")


def _as_null(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return cast(null(), column.type).label(column.name)


_SHARED = ("job_id", "index", "attempt", "id", "machine_id", "placed_at", "started_at")
_ENDING = ("ended_at", "exit_code", "message", "cpu_seconds", "memory_peak_bytes")
_LIVE = "gpus", "ports"
_STATE_OF_LIVE = case(
    (placement.c.stop_reason.is_not(None), "stopping"),
    (placement.c.started_at.is_(None), "starting"),
    else_="running",
)
live_attempts = select(
    *placement.c[_SHARED],
    _STATE_OF_LIVE.label("state"),
    placement.c.stop_reason.label("reason"),
    *(_as_null(history.c[name]) for name in _ENDING),
    *placement.c[_LIVE],
)
ended_attempts = select(
    *history.c[(*_SHARED, "state", "reason", *_ENDING)],
    *(_as_null(placement.c[name]) for name in _LIVE),
)


def _page(attempts: Select[Any]) -> Select[Any]:
    job_id, index, attempt = attempts.selected_columns["job_id", "index", "attempt"]
    after = tuple_(
        bindparam("after_index", type_=Integer), bindparam("after_attempt", type_=Integer)
    )
    return (
        attempts.where(job_id == _job_id, unless_null(index, "index"))
        .where(tuple_(index, attempt) > after)
        .order_by(index, attempt)
        .limit(_limit)
    )


_attempts = union_all(_page(live_attempts), _page(ended_attempts)).subquery()
_ATTEMPTS = Query(
    select(
        _attempts,
        machine.c.name.label("machine"),
        case(
            (_attempts.c.ended_at.is_(None), heartbeat.c.attempt_usage[cast(_attempts.c.id, Text)])
        ).label("usage"),
    )
    .outerjoin(machine, machine.c.id == _attempts.c.machine_id)
    .outerjoin(heartbeat, heartbeat.c.machine_id == _attempts.c.machine_id)
    .order_by(_attempts.c.index, _attempts.c.attempt)
    .limit(_limit)
)


async def find_attempts(
    database: Database, job_id: int, after: tuple[int, int], limit: int, index: int | None = None
) -> list[Record]:
    """A job's attempts, ordered by index and attempt, from just past `after`."""
    return await _ATTEMPTS(
        database,
        job_id=job_id,
        index=index,
        after_index=after[0],
        after_attempt=after[1],
        limit=limit,
    )


_TAIL = Query(
    select(log_tail.c.start, log_tail.c.data).where(
        log_tail.c.attempt_id == bindparam("id"), log_tail.c.stream == bindparam("stream")
    )
)


async def find_tail(database: Database, attempt_id: int, stream: str) -> tuple[int, bytes]:
    rows = await _TAIL(database, id=attempt_id, stream=stream)
    return (rows[0]["start"], rows[0]["data"]) if rows else (0, b"")


def task_attempt(row: Record) -> TaskAttempt:
    values = {key: row[key] for key in TaskAttempt.__dataclass_fields__}
    values["usage"] = row["usage"] and decode_record(Resources, row["usage"])
    values |= {"gpus": devices_in(row["gpus"] or 0), "ports": row["ports"] or {}}
    return TaskAttempt(**values)
