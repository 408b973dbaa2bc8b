"""The routes about the cell as a whole: machines, schedulers, discovery and secrets."""

from dataclasses import replace
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, WebSocket

from cellsched.cellstate import views, wire
from cellsched.cellstate.access import Role
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.names import checked_secret_name
from cellsched.cellstate.store import cell, discovery, events, obstacles
from cellsched.cellstate.validation import SECONDS_MAX
from cellsched.server.agent_link import serve_agent
from cellsched.server.drains import describe_drain
from cellsched.server.record_route import RecordRoute
from cellsched.server.requests import Cell, Labels, Limit, Who
from cellsched.server.rollouts import steer_services
from cellsched.transactions import machines, secrets

router = APIRouter(prefix="/v1", route_class=RecordRoute)


@router.get("/events")
async def cell_events(caller: Who, limit: Limit = 100) -> list[views.Event]:
    return await events.list_events(caller.services.pool, caller.team, None, limit)


@router.get("/endpoints")
async def list_endpoints(
    caller: Who, labels: Labels, job: str | None = None
) -> list[views.Endpoint]:
    """The healthy tasks of the team's services, gangs and jobs with ports."""
    if job is not None:
        await caller.find(job)
    return await discovery.find_endpoints(caller.services.pool, caller.team, job, labels)


@router.get("/secrets")
async def list_secrets(caller: Who) -> list[views.Secret]:
    """Their names. No route gives a secret's value."""
    return await cell.list_secrets(caller.services.pool, caller.team)


@router.put(
    "/secrets/{name}",
    openapi_extra={
        "requestBody": {"content": {"application/json": {"schema": {"type": "string"}}}}
    },
)
async def set_secret(name: str, request: Request, caller: Who) -> None:
    """Tasks that start from now on get this value."""
    try:  # not by a model, whose errors quote their input
        size = len((value := await request.json()).encode())
    except ValueError, AttributeError, RecursionError:
        raise InputError("Send the value as a JSON string.") from None
    if not 0 < size <= views.SECRET_BYTES_MAX or "\0" in value:
        raise InputError("A secret is 1 byte to 32Ki of text without NUL. Encode others in base64.")
    sealed = caller.services.seal.close(caller.team, checked_secret_name(name), value)
    async with caller.changing("secret_set", {"detail": name}) as connection:
        await secrets.store(connection, caller.team, name, sealed)


@router.delete("/secrets/{name}")
async def remove_secret(name: str, caller: Who, force: bool = False) -> None:
    """Refused while an active job uses it, unless forced."""
    checked_secret_name(name)
    async with caller.changing("secret_remove", {"detail": name}) as connection:
        await secrets.remove(connection, caller.team, name, force)


@router.get("/machines")
async def list_machines(services: Cell) -> list[views.MachineStatus]:
    return await cell.list_machines(services.pool)


@router.post("/drains/{machine:path}")
async def drain(
    machine: str,
    caller: Who,
    deadline_seconds: Annotated[float, Body(embed=True, ge=0, le=SECONDS_MAX)] = 3600,
) -> views.Drain:
    """Place nothing more on it, move its services, and at the deadline stop whatever is left."""
    async with caller.changing("drain", {"machine": machine}, role=Role.ADMIN) as connection:
        await machines.drain(connection, machine, deadline_seconds)
    await steer_services(caller.services)
    return await describe_drain(caller.services, machine)


@router.get("/drains/{machine:path}")
async def drain_status(machine: str, caller: Who) -> views.Drain:
    caller.identity.require(Role.ADMIN)  # its blockers are any team's jobs
    return await describe_drain(caller.services, machine)


@router.delete("/drains/{machine:path}")
async def undrain(machine: str, caller: Who) -> views.Drain:
    async with caller.changing("undrain", {"machine": machine}, role=Role.ADMIN) as connection:
        await machines.drain(connection, machine, None)
    return await describe_drain(caller.services, machine)


@router.get("/schedulers")
async def list_schedulers(caller: Who) -> list[views.SchedulerStatus]:
    """An error may quote any team's job, so only an admin reads it."""
    schedulers = await cell.list_schedulers(caller.services.pool)
    if caller.identity.may_act_as(Role.ADMIN):
        return schedulers
    hidden = "See its log, or use an admin's token."
    return [replace(each, last_error=each.last_error and hidden) for each in schedulers]


@router.get("/quotas")
async def list_quotas(services: Cell) -> list[views.QuotaStatus]:
    return await obstacles.list_quotas(services.pool)


@router.get("/stats")
async def scheduler_stats(
    services: Cell, since_seconds: Annotated[float, Query(gt=0, le=1e9)] = 3600
) -> list[views.SchedulerStats]:
    return await cell.scheduler_stats(services.pool, timedelta(seconds=since_seconds))


@router.get("/check")
async def check(caller: Who) -> list[views.Invariant]:
    """Audit the cell's invariants. Violations name any team's jobs, so only an admin reads them."""
    invariants = await caller.services.auditor.run_audit()
    if caller.identity.may_act_as(Role.ADMIN):
        return invariants
    hidden = ["An admin's token shows how."]
    return [views.Invariant(each.name, each.violations and hidden) for each in invariants]


@router.websocket(wire.AGENT_PATH.removeprefix(router.prefix))
async def agent(socket: WebSocket) -> None:
    await serve_agent(socket, socket.app.state.services)
