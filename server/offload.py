"""Keeps the event loop free for agents: an expensive request runs in a worker process.

The worker runs the same application, with its own database connections and snapshot. The server
only authenticates the request and copies its bytes.
"""

import asyncio
import re
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from typing import Any, cast

import structlog
from asyncpg import Record
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cellsched.cellstate.store.database import Pool
from cellsched.cellstate.views import WEB_PATH
from cellsched.server.services import Services
from cellsched.server.workers import (
    REQUEST_TIMEOUT_SECONDS,
    WorkerPool,
    read_message,
    write_message,
)

INLINE_BODY_BYTES_MAX = 256 << 10
INLINE_CPU_SECONDS_MAX = 0.1
_INLINE_ROWS_MAX = 200
_CHUNK_BYTES = 256 << 10
# A worker has no agents and follows no changes, so routes that wait on `services.hub` stay inline.
_INLINE_READ_PATH = re.compile(rf"/v1/jobs/[^/]+(/tasks/.+)?|{WEB_PATH}/calls/.*")
_FORWARDED_KEYS = (
    *("type", "http_version", "method", "scheme", "server", "client"),
    *("path", "root_path", "query_string", "headers", "identity"),
)

log = structlog.get_logger()


class _OffloadSignal(BaseException):
    """Restarts a request in a worker. The pages' application would answer an Exception with 500."""

    def __init__(self, body: bytes = b"") -> None:
        self.body = body


class _RowLimitedPool:
    """The pool of one read-only request, which moves to a worker if a query has many rows."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def __getattr__(self, name: str) -> Any:
        return getattr(self._services.pool, name)

    async def fetch(self, query: str, *arguments: object) -> list[Record]:
        limited_query = f"SELECT * FROM ({query}) AS limited LIMIT {_INLINE_ROWS_MAX + 1}"
        rows = await self._services.pool.fetch(limited_query, *arguments)
        if len(rows) > _INLINE_ROWS_MAX:
            raise _OffloadSignal
        await self._services.loop_budget.acquire()
        return rows


async def offload_if_cell_is_large(services: Services) -> None:
    """Call before work on the snapshot, whose rows do not come through the request's pool."""
    if isinstance(pool := cast("object", services.pool), _RowLimitedPool):
        await pool.fetch("SELECT FROM machine WHERE state = 'ready'")
        await pool.fetch("SELECT FROM placement")


class BudgetedDocuments(list[object]):
    """Moves its request to a worker once the iteration over it has used too much CPU time.

    Size alone does not bound that time: a `cron` of ten bytes can take a millisecond to validate.
    """

    def __init__(self, documents: list[object], body: bytes) -> None:
        super().__init__(documents)
        self._body = body

    def __iter__(self) -> Iterator[object]:
        deadline = time.thread_time() + INLINE_CPU_SECONDS_MAX
        for count, document in enumerate(super().__iter__(), 1):
            if count % 16 == 0 and time.thread_time() > deadline:  # reading it is a system call
                raise _OffloadSignal(self._body)
            yield document


class OffloadMiddleware:
    def __init__(self, app: ASGIApp, services: Services, workers: WorkerPool) -> None:
        self._app, self._services, self._workers = app, services, workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        chunks = None
        if "identity" not in scope or not _is_expensive(scope):
            inline_scope = {**scope, "can_offload": True}  # a copy, since routing changes it
            if scope["method"] == "GET" and not _INLINE_READ_PATH.fullmatch(scope["path"]):
                services = inline_scope["services"] = copy(self._services)
                services.pool = cast("Pool", _RowLimitedPool(self._services))
            try:
                return await self._app(inline_scope, receive, send)
            except _OffloadSignal as offload:
                # A page gets its identity from its session, inside the application.
                chunks, scope["identity"] = [offload.body], inline_scope["identity"]
        async with self._services.team_slots.hold_slot(scope["identity"].team, is_large=True):
            chunks = chunks or await _read_chunks(Request(scope, receive))
            header = {key: scope[key] for key in _FORWARDED_KEYS}
            start_message, chunks = await self._workers.call(header, chunks)
            if scope["method"] != "GET":
                self._services.hub.upkeep_due.set()
            await send(start_message)
            for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            return await send({"type": "http.response.body"})


def _is_expensive(scope: Scope) -> bool:
    if scope["method"] != "POST":
        return False
    if scope["path"] != "/v1/jobs":
        return scope["path"] in ("/v1/dry-run", "/v1/stop")
    length = Headers(scope=scope).get("content-length")  # the HTTP parser has validated it
    return length is None or int(length) > INLINE_BODY_BYTES_MAX


async def _read_chunks(request: Request) -> list[bytes]:
    """Merges small reads, so that the number of chunks is bounded as well as their total size."""
    chunks, buffer = [], bytearray()
    async for data in request.stream():
        buffer += data
        if len(buffer) >= _CHUNK_BYTES:
            chunks.append(buffer.take_bytes())
    return [*chunks, bytes(buffer)]


async def serve_forwarded_requests(app: ASGIApp, connection: socket.socket) -> None:
    """A worker's main loop, until the server closes `connection`."""
    stream = await asyncio.open_unix_connection(sock=connection)
    with suppress(EOFError, ConnectionError):
        while True:
            scope, chunks = await read_message(stream)
            signal.alarm(REQUEST_TIMEOUT_SECONDS)  # its default action ends the process
            start_message, body = await _call_app(app, scope, b"".join(chunks))
            signal.alarm(0)
            offsets = range(0, len(body), _CHUNK_BYTES)
            await write_message(
                stream, start_message, [body[n : n + _CHUNK_BYTES] for n in offsets]
            )


async def _call_app(app: ASGIApp, scope: Scope, body: bytes) -> tuple[Message, bytes]:
    messages: list[Message] = []

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        messages.append(message)

    try:
        await app(scope, receive, send)
    except Exception:  # Starlette has sent a 500, and raises for the sake of the log
        log.exception("request failed", path=scope["path"])
    return messages[0], b"".join(message.get("body", b"") for message in messages[1:])
