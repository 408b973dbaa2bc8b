"""`cellsched server`: puts the API, the hub and the upkeep on one event loop."""

import asyncio
import socket
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import structlog
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.store.database import create_pool
from cellsched.cellstate.views import REQUEST_BYTES_MAX
from cellsched.cellstate.wire import MESSAGE_BYTES_MAX
from cellsched.server import cell_api, job_api, metrics
from cellsched.server.gate import OPENAPI_PATH, Gate
from cellsched.server.http_protocol import STALL_TIMEOUT_SECONDS, BoundedHttpProtocol
from cellsched.server.offload import (
    INLINE_BODY_BYTES_MAX,
    OffloadMiddleware,
    serve_forwarded_requests,
)
from cellsched.server.requests import Cell
from cellsched.server.services import LEASE_POOL_SIZE, Services, Settings
from cellsched.server.upkeep import keep_up
from cellsched.server.web.app import add_pages
from cellsched.server.workers import WorkerPool
lazy from cellsched.server.dns_listener import serve_dns

_READY_SECONDS = 2.0

log = structlog.get_logger()


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = get_openapi(title="cellsched", version=version("cellsched"), routes=self.routes)
        spec = JobSpec.model_json_schema(ref_template="#/components/schemas/{model}")
        components = document["components"]
        components["schemas"] |= spec.pop("$defs") | {"JobSpec": spec}
        components["schemas"]["HTTPValidationError"] = {
            "type": "object",
            "properties": {"error": {"type": "string"}},
        }
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"token": []}]}


async def _explain(request: Request, error: Exception) -> JSONResponse:
    """FastAPI's own refusals, in the shape of ours."""
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}. See {OPENAPI_PATH}."
        return JSONResponse({"error": message}, error.status_code)
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    return JSONResponse({"error": f"{first['loc'][-1]}: {first['msg']}."}, InputError.http_status)


async def _is_alive() -> str:
    return "ok"


async def _is_ready(services: Cell) -> str:
    async with asyncio.timeout(_READY_SECONDS):
        await services.pool.execute("SELECT")
    return "ok"


def create_app(services: Services, workers: WorkerPool | None = None) -> FastAPI:
    """Without `workers`, as in a worker itself, every request runs in this process."""
    # The interactive documentation pages load scripts from the internet.
    app = _Api(
        openapi_url=OPENAPI_PATH, docs_url=None, redoc_url=None, max_body_size=REQUEST_BYTES_MAX
    )
    for router in (job_api.router, cell_api.router, metrics.router):
        app.include_router(router, max_body_size=INLINE_BODY_BYTES_MAX if workers else None)
    add_pages(app, services)
    app.add_api_route("/healthz", _is_alive, include_in_schema=False)
    app.add_api_route("/readyz", _is_ready, include_in_schema=False)
    app.state.services = services
    if workers:
        app.add_middleware(OffloadMiddleware, services=services, workers=workers)
    app.add_middleware(Gate, bearers=services.bearers)
    app.add_exception_handler(HTTPException, _explain)
    app.add_exception_handler(RequestValidationError, _explain)
    return app


def _run_worker(settings: Settings, connection: socket.socket) -> None:
    async def main() -> None:
        pool = await create_pool(settings.database_url, is_reconnect=True)
        await serve_forwarded_requests(create_app(Services(pool, settings)), connection)

    asyncio.run(main())


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals alone. There is nothing to save, and clients and agents send again."""
        yield


async def serve(
    listener: socket.socket, dns: tuple[socket.socket, socket.socket] | None, settings: Settings
) -> None:
    workers = WorkerPool(partial(_run_worker, settings), [listener, *(dns or ())])
    pool = await create_pool(settings.database_url)
    lease_pool = await create_pool(settings.database_url, LEASE_POOL_SIZE, is_reconnect=True)
    services = Services(pool, settings, lease_pool)
    config = uvicorn.Config(
        create_app(services, workers),
        http=BoundedHttpProtocol,
        ws="websockets-sansio",
        ws_max_size=MESSAGE_BYTES_MAX,
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=8192,
        timeout_keep_alive=STALL_TIMEOUT_SECONDS,
        ws_ping_interval=None,  # heartbeats do that
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(
            f"Cannot use --tls-cert and --tls-key: {error.strerror}. "
            "Give a certificate chain and its key, in PEM and without a password."
        ) from None
    log.info("listening", address="{}:{}".format(*listener.getsockname()))
    parts: list[Awaitable[None]] = [
        _Server(config).serve([listener]),
        services.hub.run(settings.database_url),
        keep_up(services),
        workers.watch_fork_server(),
    ]
    if dns:
        parts.append(serve_dns(*dns, services.pool))
    try:
        # A server without its hub or its upkeep would look well and do harm, so any end is the end.
        await next(asyncio.as_completed(parts))
    finally:
        pool.terminate()
        lease_pool.terminate()
