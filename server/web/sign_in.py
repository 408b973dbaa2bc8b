"""Signing a browser in, and recognising it.

A session's secret is kept in local storage and sent as a header, which no other site can do. A
cookie would go to every port of the host, and so to other users' servers. An address that is opened
without the header gets an empty page, whose script asks again with it.
"""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Body, Depends, Request, Response

from cellsched.cellstate.access import Role, digest
from cellsched.cellstate.errors import AccessError, ForbiddenError
from cellsched.server.gate import permit
from cellsched.server.requests import Cell
from cellsched.server.web.rendering import render
from cellsched.transactions import sessions

SESSION_HEADER = "cellsched-session"

Secret = Annotated[str, Body(max_length=4096)]

router = APIRouter()


async def create_sign_in_code(request: Request, services: Cell) -> str:
    """A code that signs one browser in as this token, within five minutes."""
    return await sessions.create_code(services.pool, request.scope["digest"])


async def _session(request: Request) -> str:
    if SESSION_HEADER not in request.headers:
        raise ForbiddenError("This did not come from a page of the cell.")
    return request.headers[SESSION_HEADER]


Session = Annotated[str, Depends(_session)]


async def admit(
    request: Request, services: Cell, session: Session, team: str = ""
) -> AsyncIterator[None]:
    """What the gate and `RecordRoute` do for a token."""
    token_digest = await sessions.find(services.pool, session)
    if not (token_digest and (identity := await services.bearers.identify(token_digest))):
        raise AccessError("You are not signed in, or your session has ended.")
    request.scope["identity"] = permit(services.bearers, identity, request.scope, team)
    request.scope["other_team"] = team if team != identity.team else ""
    async with services.team_slots.hold_slot(request.scope["identity"].team):
        yield


@router.get("/sign-in")
async def sign_in_page(request: Request) -> Response:
    """A link's code comes after its `#`, so no server, proxy or link preview gets to see it."""
    return render(request, "sign_in")


@router.post("/calls/session", dependencies=[Depends(_session)])
async def sign_in(services: Cell, code: Secret = "", token: Secret = "") -> str:
    pool = services.pool
    token_digest = await sessions.redeem_code(pool, code) if code else digest(token.strip())
    if not token_digest:
        raise AccessError("This link has been used, or is too old. Run `cellsched ui` again.")
    if not (identity := await services.bearers.identify(token_digest)):
        raise AccessError("This cell does not know the token, or it has expired or been revoked.")
    identity.require(Role.READ_ONLY)
    services.bearers.count_request(identity)
    return await sessions.begin(pool, token_digest)


@router.delete("/calls/session")
async def sign_out(services: Cell, session: Session) -> None:
    await sessions.end(services.pool, session)
