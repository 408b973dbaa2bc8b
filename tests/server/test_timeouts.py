"""Each wait and queue of a server has a bound, whatever its agents and its database do."""

import asyncio
import socket
from contextlib import asynccontextmanager

import msgspec
import pytest
import uvicorn
from websockets.asyncio.client import connect

from cellsched.cellstate import wire
from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.attempts import Attempt
from cellsched.cellstate.errors import TooManyRequestsError
from cellsched.cellstate.sealing import Seal
from cellsched.cellstate.store.admin import admin_transaction
from cellsched.cellstate.store.database import OUTAGES, create_pool
from cellsched.server.app import _Server, create_app
from cellsched.server.cell_copy import CellCopy
from cellsched.server.group_commit import GroupCommit
from cellsched.server.hub import AgentSession, Hub
from cellsched.server.services import Services, Settings
from cellsched.transactions import machines, tokens

HELLO = wire.Hello("host", "id", 1000, 1 << 30, {})


@asynccontextmanager
async def connect_agent(cell, *messages, **settings):
    """Yields a socket to a server in this process, and that server's services."""
    with admin_transaction(cell.url) as connection:
        token = tokens.create(connection, Identity("agent", role=Role.AGENT))
    services = Services(pool := await create_pool(cell.url), Settings(cell.url, **settings))
    config = uvicorn.Config(
        create_app(services), ws="websockets-sansio", lifespan="off", log_config=None
    )
    server, listener = _Server(config), socket.create_server(("127.0.0.1", 0))
    url = "ws://{}:{}".format(*listener.getsockname()) + wire.AGENT_PATH
    task = asyncio.create_task(server.serve([listener]))
    headers = {"Authorization": f"Bearer {token}"}
    agent = await connect(url, additional_headers=headers, proxy=None, compression=None)
    try:
        async with asyncio.timeout(20):
            for message in messages:
                await agent.send(msgspec.json.encode(message), text=True)
            yield agent, services
    finally:
        agent.transport.abort()
        server.should_exit = True
        await task
        pool.terminate()


async def wait_until(condition):
    while not (value := condition()):
        await asyncio.sleep(0.01)
    return value


async def test_a_connection_without_a_hello_is_closed(cell, monkeypatch):
    monkeypatch.setattr("cellsched.server.agent_link.TIMEOUT_SECONDS", 0.1)
    async with connect_agent(cell) as (agent, _):
        await agent.wait_closed()
    assert await cell.db.fetchval("SELECT count(*) FROM machine") == 0


async def test_an_oversized_hello_is_refused(cell):
    hello = msgspec.structs.replace(HELLO, labels={f"key-{n}": "x" * 200 for n in range(2000)})
    async with connect_agent(cell, hello) as (agent, _):
        refusal = wire.TO_AGENT.decode(await agent.recv())
    assert "exceeds 256Ki" in refusal.message
    assert refusal.final


async def test_an_agent_that_does_not_read_is_disconnected(cell, monkeypatch):
    async with connect_agent(cell, HELLO) as (agent, services):
        [session] = await wait_until(lambda: services.hub.sessions)
        monkeypatch.setattr("cellsched.server.agent_link.TIMEOUT_SECONDS", 0.1)
        agent.transport.pause_reading()
        for _ in range(64):
            session.send(wire.Refusal("x" * (1 << 19), final=False))
        await wait_until(lambda: not services.hub.sessions)
        while (state := await cell.db.fetchval("SELECT state FROM machine")) == "ready":
            await asyncio.sleep(0.01)
        assert state == "away"


async def test_a_large_report_is_written_in_parts(cell, monkeypatch):
    attempt_counts, record_reports = [], machines.record_reports

    async def count_attempts(database, reports):
        await record_reports(database, reports)
        attempt_counts.append(sum(len(report.attempts) for _, report in reports))

    monkeypatch.setattr(machines, "record_reports", count_attempts)
    report = wire.Report([Attempt(index, 1, index, 1, 1) for index in range(2500)], 0.0)
    async with connect_agent(cell, HELLO, report):
        await wait_until(lambda: sum(attempt_counts) == 2500)
    assert attempt_counts == [1000, 1000, 500]


async def test_a_full_outbox_ends_its_session():
    session = AgentSession(1, HELLO, b"")
    for index in range(10_000):
        session.send(wire.Renewal(index))
    assert session.outbox.qsize() == 10_000
    for index in range(2):
        session.send(wire.Renewal(index))
    with pytest.raises(asyncio.QueueShutDown):
        session.outbox.get_nowait()


async def test_log_reads_of_a_machine_wait_for_earlier_ones():
    with (hub := Hub(Seal(None))).connected(session := AgentSession(1, HELLO, b"")):
        reads = asyncio.gather(*(hub.read_log(1, 1, "stdout", offset) for offset in range(40)))
        await wait_until(session.outbox.qsize)
        assert session.outbox.qsize() == 16
        for _ in range(40):
            request = await session.outbox.get()
            chunk = wire.LogChunk(request.request, request.offset, "")
            session.log_requests[request.request].set_result(chunk)
        assert [chunk.offset for chunk in await reads] == list(range(40))


async def test_the_wait_for_a_pooled_connection_times_out(cell, monkeypatch):
    pool = await create_pool(cell.url, size=1)
    try:
        async with pool.acquire():
            with monkeypatch.context() as patch:
                name = "cellsched.cellstate.store.database.ACQUIRE_TIMEOUT_SECONDS"
                patch.setattr(name, 0.05)
                query = asyncio.ensure_future(pool.fetchval("SELECT 1"))
                await asyncio.wait([query], timeout=10)
            assert isinstance(query.exception(), OUTAGES)
        assert await pool.fetchval("SELECT 1") == 1
    finally:
        pool.terminate()


async def test_a_queued_write_expires_without_being_written(monkeypatch):
    written_items, release = [], asyncio.Event()

    async def write(items):
        written_items.extend(items)
        await release.wait()
        return items

    first = (commit := GroupCommit(write))("first")
    await wait_until(lambda: written_items)
    with monkeypatch.context() as patch:
        patch.setattr("cellsched.server.group_commit.QUEUE_TIMEOUT_SECONDS", -1)
        expired = commit("expired")
    last = commit("last")
    release.set()
    assert (await first, await last, written_items) == ("first", "last", ["first", "last"])
    assert isinstance(expired.exception(), TooManyRequestsError)


async def test_the_wait_for_the_snapshot_times_out(cell, monkeypatch):
    monkeypatch.setattr("cellsched.server.locks.QUEUE_TIMEOUT_SECONDS", 0.05)
    async with (copy := CellCopy(cell.url)).current():
        copy._connection.terminate()
        with pytest.raises(TooManyRequestsError, match="behind earlier ones"):
            await asyncio.wait_for(copy.catch_up(), 10)
