import asyncio
from types import SimpleNamespace

import msgspec
from websockets.asyncio.server import serve

from cellsched.agents.link import Link
from cellsched.cellstate import wire
from cellsched.cellstate.attempts import Attempt


async def test_many_ended_attempts_are_reported_in_bounded_messages():
    reports = asyncio.Queue()
    stopped = [wire.Assignment(Attempt(index, 1, index, 1, 1), None, True) for index in range(2500)]

    async def handle_agent(socket):
        for message in wire.Welcome(60, 600), wire.Assignments(stopped, complete=True):
            await socket.send(msgspec.json.encode(message), text=True)
        async for frame in socket:
            if isinstance(message := wire.TO_SERVER.decode(frame), wire.Report):
                reports.put_nowait(message.attempts)

    host = SimpleNamespace(capabilities=frozenset(), renew=max, heartbeat=wire.Heartbeat)
    async with serve(handle_agent, "127.0.0.1", 0) as server, asyncio.timeout(20):
        url = "http://{}:{}".format(*server.sockets[0].getsockname())
        link = Link(lambda: ([url], "token"), wire.Hello("host", "id", 1, 1, {}), host)
        task = asyncio.create_task(link.run())
        try:
            for expected_ids in range(1000), range(1000, 2000), range(2000, 2500):
                assert [attempt.id for attempt in await reports.get()] == list(expected_ids)
        finally:
            task.cancel()
            await asyncio.wait([task])
