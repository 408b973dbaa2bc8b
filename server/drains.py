"""Plain words for what keeps a draining machine from being empty."""

from collections import defaultdict

from asyncpg import Record

from cellsched.cellstate.errors import NotFoundError
from cellsched.cellstate.store.jobs import find_job
from cellsched.cellstate.store.obstacles import find_drain
from cellsched.cellstate.views import Drain
from cellsched.server.services import Services
from cellsched.server.why import first_reason

_BLOCKERS_MAX = 50


async def describe_drain(services: Services, name: str) -> Drain:
    machine, tenants = await find_drain(services.pool, name)
    if machine is None:
        raise NotFoundError(f'There is no machine "{name}". See `cellsched machines`.')
    staying = defaultdict(list)
    for row in tenants if machine["drain_deadline"] else ():
        if not row["stop_reason"] and row["alloc_id"] is None:
            staying[row["team"], row["name"]].append(row)
    blockers = []
    for (team, job), rows in list(staying.items())[:_BLOCKERS_MAX]:
        if cause := await _cause(services, rows):
            blockers.append(f'Job "{job}" of team "{team}" {cause}')
    if tenants and machine["state"] == "away":
        blockers.append("The machine's agent is not connected, so its tasks cannot be stopped.")
    return Drain(name, machine["drain_deadline"], len(tenants), blockers)


async def _cause(services: Services, rows: list[Record]) -> str | None:
    first = rows[0]
    if first["kind"] == "batch":
        return "is batch work, which runs until it ends or the deadline comes."
    if first["gang"]:
        return "is a gang, which cannot move a member. All of it restarts at the deadline."
    job = await find_job(services.pool, first["team"], first["name"])
    waiting = await first_reason(services, job) if job["pending"] else None
    if waiting and "has not placed it yet" not in waiting:
        return f"has no new copy to hand over to. {waiting}"
    return None
