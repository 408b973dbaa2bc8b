"""Limits on connections, which apply to clients without a token too."""

import asyncio
import socket
from contextlib import suppress

import pytest
import uvicorn

from cellsched.server import http_protocol
from cellsched.server.app import _Server

REQUEST = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
CHUNKED_HEADERS = b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
async def server():
    async def app(scope, receive, send):
        while scope["path"] != "/early" and (await receive()).get("more_body"):
            pass
        if scope["path"] == "/slow":
            await server.release.wait()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(int(scope["query_string"] or 0))})

    async def send_bytes(data):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(data)
        return reader

    config = uvicorn.Config(
        app,
        http=http_protocol.BoundedHttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        timeout_keep_alive=600,
    )
    server, listener, writers = _Server(config), socket.create_server(("127.0.0.1", 0)), []
    server.send_bytes, server.release = send_bytes, asyncio.Event()
    task = asyncio.create_task(server.serve([listener]))
    yield server
    server.release.set()
    for writer in writers:
        writer.transport.abort()
    server.should_exit = True
    await task


async def read_until_closed(reader):
    data = b""
    async with asyncio.timeout(20):
        with suppress(ConnectionResetError):
            while chunk := await reader.read(1 << 20):
                data += chunk
    return data


@pytest.mark.parametrize(
    "prefix", [b"GET /", b"GET / HTTP/1.1\r\nHost: x\r\nX-Padding: "], ids=["url", "header"]
)
async def test_headers_over_64_kib_are_refused_before_they_end(server, prefix):
    reader = await server.send_bytes(prefix.ljust(64 << 10, b"x"))
    assert (await read_until_closed(reader)).startswith(b"HTTP/1.1 431 ")


async def test_headers_of_64_kib_and_a_larger_body_are_accepted(server):
    headers = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000\r\nX-Padding: "
    reader = await server.send_bytes(headers.ljust(65532, b"x") + b"\r\n\r\n" + bytes(1_000_000))
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    "data",
    [CHUNKED_HEADERS + b"0\r\nX-Trailer: " + b"x" * 200_000, REQUEST * 100],
    ids=["trailer", "pipeline"],
)
async def test_endless_trailers_and_pipelines_end_the_connection(server, data):
    assert b"200 OK" not in await read_until_closed(await server.send_bytes(data))


async def test_stalled_connections_are_closed_and_a_slow_request_is_not(server, monkeypatch):
    monkeypatch.setattr(http_protocol, "STALL_TIMEOUT_SECONDS", 0.3)
    slow_request = await server.send_bytes(REQUEST.replace(b"/ ", b"/slow "))
    unread_response = await server.send_bytes(REQUEST.replace(b"/ ", b"/?30000000 "))
    stalled_inputs = [
        b"",
        REQUEST[:-2],
        REQUEST + b"GET",
        CHUNKED_HEADERS + b"5\r\nab",
        CHUNKED_HEADERS.replace(b"/ ", b"/early ") + b"5\r\nab",
    ]
    for reader in [await server.send_bytes(data) for data in stalled_inputs]:
        await read_until_closed(reader)
    async with asyncio.timeout(20):
        while len(server.server_state.connections) > 1:
            await asyncio.sleep(0.01)
    assert len(await read_until_closed(unread_response)) < 30_000_000
    server.release.set()
    assert await slow_request.readline() == b"HTTP/1.1 200 OK\r\n"


async def test_at_the_connection_limit_the_oldest_idle_one_is_closed(server, monkeypatch):
    monkeypatch.setattr(http_protocol, "CONNECTIONS_MAX", 2)
    readers = []
    for _ in range(3):
        readers.append(await server.send_bytes(REQUEST))
        assert (await readers[-1].readuntil(b"0\r\n\r\n")).startswith(b"HTTP/1.1 200")
    assert await read_until_closed(readers[0]) == b""
    assert len(server.server_state.connections) == 2
