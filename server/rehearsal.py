"""`submit --dry-run`: the submission is made and rolled back, and then planned.

It runs in a worker process, so the snapshot that it locks is no other request's.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from asyncpg import Record

from cellsched.cellstate.cron import next_time
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.records import Job, Transaction
from cellsched.cellstate.shape import Shape
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.store.cell import find_schedulers
from cellsched.cellstate.store.database import Pool
from cellsched.cellstate.store.deltas import TASKS_SHOWN_MAX, read_jobs
from cellsched.cellstate.store.obstacles import find_tenants
from cellsched.cellstate.stored_spec import encode_spec, fill_defaults
from cellsched.cellstate.views import Rehearsal, Submitted
from cellsched.schedulers import Context, Scheduler
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.policy import ask
from cellsched.schedulers.random_fit import RandomFit
from cellsched.schedulers.service import Service
from cellsched.server import fit
from cellsched.server.differences import differences
from cellsched.server.services import Services
from cellsched.server.why import tenant
from cellsched.transactions.jobs import Submission
from cellsched.transactions.pipelines import submit_linked

JOBS_MAX = 1000
_BUDGET_SECONDS = 10.0
_ACTIVE = "SELECT id FROM job WHERE team = $1 AND name = ANY ($2) AND ended_at IS NULL ORDER BY id"
_SPECS = f"""
SELECT name, spec FROM job JOIN job_spec ON job_id = id WHERE id IN ({_ACTIVE})
UNION ALL SELECT name, spec FROM recurrence WHERE team = $1 AND name = ANY ($2)
"""
# A team's own policy is code that the server does not run.
_POLICIES: dict[str, type[Scheduler]] = {
    "batch": Batch,
    "easy": Batch,
    "random-fit": RandomFit,
    "service": Service,
}


@dataclass
class _Trial:
    """What the database looked like after the submission, before that was rolled back."""

    results: list[Submitted]
    specs_before: dict[str, Any]
    jobs: dict[str, Job]
    tenants: list[Record]


async def rehearse(services: Services, submission: Submission) -> list[Rehearsal]:
    specs, team, pool = submission.jobs, submission.team, services.pool
    if len(specs) > JOBS_MAX:
        raise InputError(f"A dry run takes at most {JOBS_MAX:,} jobs. Try a part of them.")
    warnings = await services.advisor.warnings(specs, team)
    policies = {name: row["policy"] for name, row in (await find_schedulers(pool)).items()}

    async with services.advisor.cell.current(with_placements=True) as cell:
        trial = await _try_out(pool, submission, cell.quotas.pooled)
        starting = {s.name for s in specs if not s.after and (submission.now or not s.cron)}
        jobs = _once_old_tasks_have_left(
            {n: j for n, j in trial.jobs.items() if n in starting}, trial.tenants, cell
        )
        plans = _plan(list(jobs.values()), policies, cell)
        names = {name: cell.with_ids(plan.machine_ids).name for name, (plan, _) in plans.items()}

    victim_jobs = {job_id for plan, _ in plans.values() for job_id, _ in plan.victims}
    victims = {(row["job_id"], row["index"]): row for row in await find_tenants(pool, victim_jobs)}
    stops = Counter(row["name"] for row in trial.tenants if _is_leaving(row))
    rehearsals = []
    for spec, result, warning in zip(specs, trial.results, warnings, strict=True):
        before = trial.specs_before.get(spec.name) if result.action != "created" else None
        after = fill_defaults(encode_spec(spec))
        is_update = spec.kind != "batch" and result.action != "replaced"
        if before and is_update and "count" not in spec.model_fields_set:
            after["count"] = before["count"]
        changes = list(differences(before, after)) if before else []
        rehearsal = Rehearsal(
            spec.name, result.action, {}, [], 0, warning or _later(spec), stops[spec.name], changes
        )
        if job := jobs.get(spec.name):
            plan, obstacle = plans[spec.name]
            evicts = [_victim(victims[task], team) for task in plan.victims if task in victims]
            note = " ".join(filter(None, [warning or obstacle, _caveat(job, policies)])) or None
            waiting, machines = job.pending - len(plan.tasks), dict(Counter(names[spec.name]))
            rehearsal = replace(
                rehearsal, machines=machines, evicts=evicts, waiting=waiting, note=note
            )
        rehearsals.append(rehearsal)
    return rehearsals


async def _try_out(pool: Pool, submission: Submission, pooled: Collection[str]) -> _Trial:
    key = submission.team, [spec.name for spec in submission.jobs]
    async with pool.acquire() as connection:
        await (transaction := connection.transaction()).start()
        try:
            before = {row[0]: fill_defaults(row[1]) for row in await connection.fetch(_SPECS, *key)}
            results = await submit_linked(connection, submission)
            ids = [id for (id,) in await connection.fetch(_ACTIVE, *key)]
            jobs = {job.name: job for job in await read_jobs(connection, ids, pooled)}
            return _Trial(results, before, jobs, await find_tenants(connection, ids))
        finally:
            await transaction.rollback()


def _later(spec: JobSpec) -> str | None:
    if spec.cron:
        at = next_time(spec.cron, spec.timezone, datetime.now(UTC)).astimezone(
            ZoneInfo(spec.timezone)
        )
        return f"It would next run at {at:%Y-%m-%d %H:%M %Z}."
    if spec.after:
        return f"It would wait for {', '.join(spec.after[:20])}."
    return spec.within and f'It would run within alloc "{spec.within}", as that has room.'


def _victim(row: Record, team: str) -> str:
    guests = ", with its guests" if row["kind"] == "alloc" else ""
    return f"{tenant(row, team)}, at priority {row['priority']}{guests}"


def _is_leaving(row: Record) -> bool:
    return bool(row["stop_reason"] or row["is_outdated"])


def _once_old_tasks_have_left(
    jobs: Mapping[str, Job], tenants: Sequence[Record], cell: Snapshot
) -> dict[str, Job]:
    ports = {name for job in jobs.values() for name, _ in job.shape.counters}
    leaving = [row for row in tenants if _is_leaving(row)]
    cell.imagine_gone({(row["job_id"], row["index"]) for row in leaving}, ports)
    for row in leaving:
        if row["alloc_id"] is None:
            shape = Shape.of(row["cpu_millis"], row["memory_bytes"], asks=row["asks"])
            cell.charge_quota(row["team"], row["priority"], shape, -1)
    renewed = {}
    for name, job in jobs.items():
        own = [
            r
            for r in tenants
            if r["job_id"] == job.id and r["index"] < job.count and not r["is_retiring"]
        ]
        staying = [row["machine_id"] for row in own if not _is_leaving(row)]
        pending = job.pending + len(own) - len(staying)
        tasks = range(min(pending, TASKS_SHOWN_MAX))
        renewed[name] = replace(job, tasks=tasks, pending=pending, machine_ids=staying)
    return renewed


def _policy_name(job: Job, policies: Mapping[str, str]) -> str:
    name = policies.get(job.scheduler, "")
    return name if name in _POLICIES else "batch" if job.kind == "batch" else "service"


def _caveat(job: Job, policies: Mapping[str, str]) -> str | None:
    if job.scheduler not in policies:
        return f'No scheduler named "{job.scheduler}" is running, so in fact it would wait.'
    if policies[job.scheduler] not in _POLICIES:
        return (
            f'Its own scheduler may choose otherwise than "{_policy_name(job, policies)}" did here.'
        )
    return None


def _plan(
    jobs: Sequence[Job], policies: Mapping[str, str], cell: Snapshot
) -> dict[str, tuple[Transaction, str | None]]:
    """Each job's claims, and why there are no more."""
    context, plans = Context.live(np.random.default_rng(0), _BUDGET_SECONDS), {}
    cell.jobs |= {job.id: job for job in jobs}
    for job in sorted(jobs, key=lambda job: (-job.priority, job.id)):
        if in_time := context.seconds_left() > 0:
            ask(_POLICIES[_policy_name(job, policies)](), [job], cell, context)
        obstacle = fit.quota_shortage(job, cell.quotas) or fit.crowding(job, cell)
        plan = next(iter(cell.take_plan()), Transaction(job.id, job.version))
        if len(plan.tasks) == job.pending:
            obstacle = None
        elif not in_time or len(plan.tasks) == TASKS_SHOWN_MAX:
            obstacle = f"Only {len(plan.tasks):,} of its tasks were tried; more may fit."
        plans[job.name] = plan, obstacle
    return plans
