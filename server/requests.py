"""What the API's routes take from a request. A caller sees and changes only its own team's jobs."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from asyncpg import Record
from fastapi import Depends, Query, Request

from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.jobs import find_job
from cellsched.server.services import Services
from cellsched.transactions import actions

INT_MAX = 2**31 - 1


@dataclass(frozen=True)
class Caller:
    identity: Identity
    services: Services

    @property
    def team(self) -> str:
        return self.identity.team

    @asynccontextmanager
    async def changing(
        self, action: str, *subjects: dict[str, object], role: Role = Role.MEMBER
    ) -> AsyncIterator[Database]:
        """A transaction for a caller of that role, which records who made it."""
        self.identity.require(role)
        team = None if role is Role.ADMIN else self.team
        async with self.services.pool.acquire() as connection, connection.transaction():
            yield connection
            for subject in subjects:
                await actions.record(connection, self.identity.name, team, action, **subject)
        self.services.hub.upkeep_due.set()

    async def find(self, name: str, run: int | None = None) -> Run:
        return Run(await find_job(self.services.pool, self.team, name, run), self, bool(run))


@dataclass(frozen=True)
class Run:
    row: Record
    caller: Caller
    is_named: bool = False
    """Whether the caller asked for this run, and not for the job."""

    @property
    def services(self) -> Services:
        return self.caller.services

    async def reread(self) -> Record:
        return (await self.caller.find(self.row["name"], self.row["run"])).row

    def changing(
        self, action: str, detail: str | None = None
    ) -> AbstractAsyncContextManager[Database]:
        return self.caller.changing(action, subject_of(self.row) | {"detail": detail})


def subject_of(job: Record) -> dict[str, object]:
    return {"job": job["name"], "run": job["run"]}


async def caller_of(request: Request) -> Caller:
    return Caller(request.scope["identity"], await _services(request))


async def _services(request: Request) -> Services:
    services: Services = request.scope.get("services") or request.app.state.services
    return services


async def _labels(
    label: Annotated[list[str] | None, Query(description="KEY=VALUE. All must match.")] = None,
) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, equals, value in (each.partition("=") for each in label or ()):
        is_sound = key and equals and (key + value).isprintable()
        if not is_sound or labels.setdefault(key, value) != value:
            raise InputError("Write each label as KEY=VALUE, and each key once.")
    return labels


Cell = Annotated[Services, Depends(_services)]
Who = Annotated[Caller, Depends(caller_of)]
Labels = Annotated[dict[str, str], Depends(_labels)]
Limit = Annotated[int, Query(ge=1, le=1_000_000)]


async def _run(
    name: str,
    caller: Who,
    run: Annotated[int | None, Query(ge=0, le=INT_MAX, description="Default: the latest.")] = None,
) -> Run:
    return await caller.find(name, run)


Job = Annotated[Run, Depends(_run)]
