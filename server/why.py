"""`cellsched why`: what holds a job back, whichever scheduler it has."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from datetime import UTC, datetime

from asyncpg import Record

from cellsched.cellstate.errors import suggestion
from cellsched.cellstate.records import Job
from cellsched.cellstate.shape import CPU, DYNAMIC_PORTS, MEMORY
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.store import obstacles
from cellsched.cellstate.store.cell import find_schedulers
from cellsched.cellstate.store.database import Pool
from cellsched.cellstate.store.deltas import read_jobs
from cellsched.cellstate.store.exclusions import list_exclusions
from cellsched.cellstate.units import format_amounts
from cellsched.cellstate.views import Why
from cellsched.cellstate.words import some_of
from cellsched.schedulers.reserving import earliest_room
from cellsched.server import fit
from cellsched.server.advice import unhoused
from cellsched.server.offload import offload_if_cell_is_large
from cellsched.server.services import Services

_REJECTIONS_TOLD = 3
_VERDICTS = {
    "conflict": "another scheduler took the room first",
    "invalid": "they did not fit, which is a fault of the policy",
    "quota": "they passed a quota",
    "reserved": "the room was reserved for another job",
    "max_per": "they passed its max_per",
}


async def first_reason(services: Services, row: Record) -> str | None:
    async with aclosing(_reasons(services, row)) as reasons:
        return await anext(reasons, None)


async def explain(services: Services, row: Record, with_placements: bool = True) -> Why:
    """Without placements, which are slow to read, it weighs no evictions and no timeouts."""
    if needs_snapshot := row["pending"] and not (row["within"] or row["held"]):
        await offload_if_cell_is_large(services)
    why = Why(row["name"], row["run"], [reason async for reason in _reasons(services, row)])
    if row["pending"]:
        why.reasons.extend(each.describe() for each in await list_exclusions(services.pool, row))
    if not needs_snapshot:
        return why
    ahead = await obstacles.count_jobs_ahead(services.pool, row)
    async with services.advisor.cell.current(with_placements) as cell:
        if not (job := await _job(services.pool, row, cell)):
            return why
        machines, ruled_out = fit.ruled_out(job, cell)
        why = replace(why, machines=machines, ruled_out=ruled_out, jobs_ahead=ahead)
        if cell.feasible(job):
            return why
        miss, advice = fit.way_out(job, cell, with_placements)
        own = cell.reservations.get(job.id)
        start = own.start if own else None
        if with_placements and not own:
            start = earliest_room(job, cell)[1]
    expected = datetime.fromtimestamp(start, UTC) if start else None
    return replace(why, nearest_miss=miss, advice=advice, expected_start=expected)


def tenant(row: Record, team: str) -> str:
    """Another team's jobs are not named."""
    if row["team"] == team:
        return f'task {row["index"]} of job "{row["name"]}" on machine "{row["machine"]}"'
    return f'a task of team "{row["team"]}" on machine "{row["machine"]}"'


async def _job(pool: Pool, row: Record, cell: Snapshot) -> Job | None:
    return next(iter(await read_jobs(pool, [row["id"]], cell.quotas.pooled)), None)


async def _reasons(services: Services, row: Record) -> AsyncGenerator[str]:
    pool = services.pool
    for other in await obstacles.find_overstayers(pool, row["id"]) if row["starting"] else ():
        yield f"It is placed, and starts after {tenant(other, row['team'])}, now evicted, exits."
    if row["is_checked"] and (sick := await obstacles.find_sick(pool, row["id"])):
        yield "Task {} fails its health check: {}.".format(*sick)
    if not row["pending"]:
        return
    if not row["run"]:
        at = row["next_at"]
        when = f"at {at:%Y-%m-%d %H:%M} UTC" if at else f'after "{row["root"]}"'
        yield f"It has a schedule, and first runs {when}."
    elif row["held"]:
        names = [f'"{each["name"]}"' for each in await obstacles.find_dependencies(pool, row)]
        if names:
            yield f"It waits for {some_of(names)} to succeed."
        else:
            yield "The tasks of the run before it have not exited yet."
    elif row["gang"] and row["starting"] + row["running"]:
        yield "The gang has lost a member, and starts again once the others have exited."
    elif row["state"] == "backoff" and row["pending"] == row["requeued"]:
        yield "A task failed, and waits a while before it is tried again."
    elif within := row["within"]:
        alloc = await obstacles.find_alloc(pool, row["team"], within)
        if never := unhoused(row["name"], within, dict(row), alloc):
            yield never
        elif alloc and not alloc["count"]:
            yield f"Its alloc has no instances. Give it some: `cellsched scale {within} N`."
        elif alloc and alloc["pending"]:
            yield f"Its alloc has not been placed in full. See `cellsched why {within}`."
        else:
            needs = format_amounts(
                {CPU: row["cpu_millis"], MEMORY: row["memory_bytes"], **(row["asks"] or {})}
            )
            yield f'It waits for {needs} in alloc "{within}", where other guests hold the room.'
    else:
        lasting, passing = await _room_reasons(services, row)
        for reason in lasting:
            yield reason
        async for reason in _scheduler_reasons(
            pool, row, [] if lasting else passing, bool(lasting)
        ):
            yield reason


async def lasting_reasons(services: Services, row: Record) -> list[str]:
    """Why a task of the job could never be placed as things are."""
    if within := row["within"]:
        alloc = await obstacles.find_alloc(services.pool, row["team"], within)
        return list(filter(None, [unhoused(row["name"], within, dict(row), alloc)]))
    return (await _room_reasons(services, row))[0]


async def _room_reasons(services: Services, row: Record) -> tuple[list[str], list[str]]:
    """Those that waiting will not mend, and those that it may."""
    async with services.advisor.cell.current() as cell:
        if not (job := await _job(services.pool, row, cell)):
            return [], []
        unexcluded = replace(job, shape=job.shape._replace(excluded_machine_ids=()))
        never = fit.misfit(unexcluded, cell) and fit.misfit(
            unexcluded, await services.advisor.with_away_machines(cell)
        )
        lasting = (
            fit.band_refusal(job, cell.quotas),
            fit.quota_shortage(job, cell.quotas, True),
            never,
        )
        crowding = fit.crowding(job, cell)
        if crowding:
            eligible = cell.machines.id[cell.machines.table.eligible(job.shape)].tolist()
            ports = [
                n for n, _ in job.shape.counters if n.startswith("port:") and n != DYNAMIC_PORTS
            ]
            for port in ports:
                for holder in await obstacles.find_holders(services.pool, port, eligible):
                    stopping = ", which is stopping" if holder["stop_reason"] else ""
                    crowding += f" Port {port[5:]} is held by {tenant(holder, job.team)}{stopping}."
            if own := cell.reservations.get(job.id):
                names = sorted(set(cell.with_ids(own.machine_ids).name))
                where = f'machine "{names[0]}"' if len(names) == 1 else f"{len(names)} machines"
                crowding += f" Room on {where} is reserved for it."
        passing = fit.quota_shortage(job, cell.quotas), crowding
    return list(filter(None, lasting)), list(filter(None, passing))


async def _scheduler_reasons(
    pool: Pool, row: Record, shortages: list[str], is_explained: bool
) -> AsyncGenerator[str]:
    name, known = row["scheduler"], await find_schedulers(pool, row["id"])
    if (scheduler := known.get(name)) is None:
        yield (
            f'No scheduler named "{name}" is running. '
            + (f"{suggestion(name, known)} " if known else "")
            + f"Start one with `cellsched scheduler run POLICY --name {name}`."
        )
    elif not scheduler["replicas"]:
        yield f'Scheduler "{name}" has stopped, or is taking long over a decision.'
    for shortage in shortages:
        yield shortage
    if trouble := scheduler and scheduler["trouble"]:
        yield f'Scheduler "{name}" has seen it, but {trouble}'
    rejections = await obstacles.recent_rejections(pool, row["id"])
    for verdict, times in rejections.items():
        if times >= _REJECTIONS_TOLD:
            is_explained = True
            yield (
                f'The claims of scheduler "{name}" for it were rejected {times:,} times in the '
                f"last minute: {_VERDICTS.get(verdict, verdict.replace('_', ' '))}."
            )
    if scheduler and scheduler["replicas"] and not (is_explained or shortages or trouble):
        last_error = " Its policy has raised errors: see its log." if scheduler["errors"] else ""
        yield f'Scheduler "{name}" has not placed it yet.{last_error}'
