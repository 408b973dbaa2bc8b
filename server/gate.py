"""What every request passes first: the token check, and the turning of errors into answers."""

from asyncio import CancelledError
from collections import Counter
from dataclasses import replace

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cellsched.cellstate.access import Identity, Role, digest
from cellsched.cellstate.errors import (
    AccessError,
    CellError,
    SchemaVersionError,
    TooManyRequestsError,
)
from cellsched.cellstate.names import checked_name
from cellsched.cellstate.store.database import OUTAGES
from cellsched.cellstate.views import WEB_PATH
from cellsched.server.bearers import Bearers

OPENAPI_PATH = "/openapi.json"
SIGN_IN_CODES_PATH = "/v1/sign-in-codes"
REQUESTS_IN_FLIGHT_MAX = 2000
_RETRY_HEADERS = {"Retry-After": "1"}
_OPEN_PATHS = {OPENAPI_PATH, "/healthz", "/readyz", "/", WEB_PATH}
_WEB_PREFIX = f"{WEB_PATH}/"  # the pages check a session instead
NO_DATABASE = "The server cannot reach its database. Start PostgreSQL, then try again."
_EXITING = "The server is exiting. Try again in a moment."
_OUTAGE_MESSAGES: dict[type, str] = {
    SchemaVersionError: "The database was upgraded, and the server must restart. "
    "Try again in a moment.",
    TimeoutError: "The server timed out waiting for its database. Try again, or run "
    "`cellsched doctor`.",
}


class Gate:
    """Pure ASGI: FastAPI's own middleware would halve the rate of submissions."""

    def __init__(self, app: ASGIApp, bearers: Bearers) -> None:
        self._app, self._bearers = app, bearers
        self._in_flight = Counter[str]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_open = scope["path"] in _OPEN_PATHS or scope["path"].startswith(_WEB_PREFIX)
            if not is_open and "identity" not in scope:  # a worker's requests come with one
                scope["identity"] = await self._admit(scope)
                if scope["type"] == "http":
                    return await self._call_counted(scope, receive, send)
            return await self._app(scope, receive, send)
        except ClientDisconnect:
            return None
        except CancelledError:  # the server is exiting, and uvicorn would answer 500
            if scope["type"] != "http":
                raise
            response = JSONResponse({"error": _EXITING}, 503, _RETRY_HEADERS)
        except OUTAGES as error:
            message = _OUTAGE_MESSAGES.get(type(error), NO_DATABASE)
            response = JSONResponse({"error": message}, 503, _RETRY_HEADERS)
        except CellError as error:
            headers = _RETRY_HEADERS if isinstance(error, TooManyRequestsError) else None
            response = JSONResponse({"error": str(error)}, error.http_status, headers)
        return await response(scope, receive, send)

    async def _call_counted(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._in_flight[name := scope["identity"].name] >= REQUESTS_IN_FLIGHT_MAX:
            raise TooManyRequestsError(
                f'Token "{name}" has {REQUESTS_IN_FLIGHT_MAX:,} requests in progress. '
                "Send fewer at once."
            )
        self._in_flight[name] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_flight[name] -= 1

    async def _admit(self, scope: Scope) -> Identity:
        headers = dict(scope["headers"])
        scheme, _, secret = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise AccessError('A token is required. Send "Authorization: Bearer TOKEN".')
        scope["digest"] = digest(secret)
        if not (identity := await self._bearers.identify(scope["digest"])):
            raise AccessError(
                "This cell does not know the token, or it has expired or been revoked. "
                "Set CELLSCHED_TOKEN to one from `cellsched token create`."
            )
        team = headers.get(b"cellsched-team", b"").decode("latin-1")
        return permit(self._bearers, identity, scope, team)


def permit(bearers: Bearers, identity: Identity, scope: Scope, team: str) -> Identity:
    """Check the role and the rate. Returns the identity as a member of `team`, if one is given."""
    if scope["type"] == "websocket":
        identity.require(Role.AGENT)
    elif scope["method"] == "GET" or scope["path"] == SIGN_IN_CODES_PATH:
        identity.require(Role.READ_ONLY)
    else:
        identity.require(Role.MEMBER)
    bearers.count_request(identity)

    if team in ("", identity.team):
        return identity
    identity.require(Role.ADMIN)
    return replace(identity, team=checked_name(team, "That team"))
