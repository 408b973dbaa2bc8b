"""Puts the pages together, with the headers and error pages that they share."""

from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cellsched.cellstate.errors import (
    AccessError,
    CellError,
    ForbiddenError,
    InputError,
    NotFoundError,
    UnavailableError,
)
from cellsched.cellstate.store.database import OUTAGES
from cellsched.cellstate.views import WEB_PATH
from cellsched.server import cell_api, job_api
from cellsched.server.gate import NO_DATABASE, SIGN_IN_CODES_PATH
from cellsched.server.services import Services
from cellsched.server.web import cell_pages, job_pages, scheduler_page, sign_in
from cellsched.server.web.rendering import render

_REQUEST_BYTES_MAX = 16 << 10
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        b"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]

# All that a session can do beyond reading pages. It cannot submit a job or touch a secret.
_calls = APIRouter(prefix="/calls")
_calls.post("/jobs/{name}/stop")(job_api.stop_job)
_calls.post("/jobs/{name}/scale")(job_api.scale_job)
_calls.post("/jobs/{name}/retry")(job_api.retry_job)
_calls.post("/jobs/{name}/rollback")(job_api.roll_back)
_calls.get("/jobs/{name}/tasks/{index}/attempts/{attempt}/{stream}")(job_api.read_log)
_calls.post("/drains/{machine:path}")(cell_api.drain)
_calls.delete("/drains/{machine:path}")(cell_api.undrain)


def add_pages(api: FastAPI, services: Services) -> None:
    pages = FastAPI(openapi_url=None, max_body_size=_REQUEST_BYTES_MAX)
    pages.state.services = services
    pages.include_router(sign_in.router)
    for router in (cell_pages.router, job_pages.router, scheduler_page.router, _calls):
        pages.include_router(router, dependencies=[Depends(sign_in.admit, scope="function")])
    pages.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (CellError, HTTPException, RequestValidationError, *OUTAGES):
        pages.add_exception_handler(kind, _explain)

    api.post(SIGN_IN_CODES_PATH)(sign_in.create_sign_in_code)
    for path in ("/", WEB_PATH):
        api.add_api_route(path, _to_first_page, include_in_schema=False)
    api.mount(WEB_PATH, _with_headers(pages))


async def _to_first_page() -> Response:
    return RedirectResponse(f"{WEB_PATH}/")


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_static = scope["path"].startswith(f"{WEB_PATH}/static/")
        caching = b"cache-control", b"no-cache" if is_static else b"no-store"

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS, caching]
            await send(message)

        await app(scope, receive, send_guarded)

    return guarded


async def _explain(request: Request, caught: Exception) -> Response:
    error = _as_cell_error(caught)
    if sign_in.SESSION_HEADER not in request.headers:
        if request.method == "GET" and isinstance(error, ForbiddenError):
            return render(request, "empty")
    elif request.url.path.startswith(WEB_PATH + _calls.prefix):
        return JSONResponse({"error": str(error)}, error.http_status)
    page = "sign_in" if type(error) is AccessError else "error"
    return render(request, page, error.http_status, error=error)


def _as_cell_error(error: Exception) -> CellError:
    if isinstance(error, CellError) and not isinstance(error, OUTAGES):
        return error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return InputError(f"{first['loc'][-1]}: {first['msg']}.")
    if isinstance(error, HTTPException):
        is_missing = error.status_code == NotFoundError.http_status
        return NotFoundError("There is no such page.") if is_missing else InputError(error.detail)
    return UnavailableError(NO_DATABASE)
