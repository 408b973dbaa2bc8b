"""A local port that passes each connection to one of a service's healthy tasks."""

import asyncio
import itertools
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.views import Endpoint

_POLL_SECONDS = 0.25
_CONNECT_SECONDS = 2.0
_PATIENCE_SECONDS = 10.0
_SHUNNED_SECONDS = 2.0
_CHUNK_BYTES = 1 << 18

Backend = tuple[str, int]


def backends_of(endpoints: Sequence[Endpoint], port: str | None) -> list[Backend]:
    names = {name for each in endpoints for name in each.ports}
    if endpoints and not (port in names if port else len(names) == 1):
        if not names:
            raise InputError('Its tasks have no port to connect to. Give the job "ports".')
        problem = f'There is no port "{port}"' if port else "There are several ports"
        raise InputError(f"{problem}. Choose one with --port: {', '.join(sorted(names))}.")
    wanted = port or min(names, default="")
    return [(each.host, each.ports[wanted]) for each in endpoints if wanted in each.ports]


class Proxy:
    def __init__(self, find: Callable[[], list[Backend]], tell: Callable[[str], None]) -> None:
        self._find, self._tell, self._backends = find, tell, find()
        self._turns = itertools.count()
        self._shunned_until: dict[Backend, float] = {}

    async def serve(self, listener: socket.socket) -> None:
        """Never returns. While the cell cannot be asked, the last answer stands."""
        told = None
        async with await asyncio.start_server(self._pass_on, sock=listener, backlog=1024):
            while True:
                try:
                    self._backends = await asyncio.to_thread(self._find)
                    news = f"Healthy tasks: {len(self._backends):,}."
                except CellError as error:
                    news = f"Keeping to the tasks last known. {error}"
                if news != told:
                    self._tell(told := news)
                self._shunned_until = {
                    b: t for b, t in self._shunned_until.items() if b in self._backends
                }
                await asyncio.sleep(_POLL_SECONDS)

    async def _pass_on(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_writer = None
        try:
            with suppress(OSError, ExceptionGroup):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    far_reader, far_writer = await self._connect()
                async with asyncio.TaskGroup() as group:
                    group.create_task(_copy(reader, far_writer))
                    group.create_task(_copy(far_reader, writer))
        finally:
            for each in filter(None, (writer, far_writer)):
                each.close()

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Nothing has been sent yet, so a task that refuses can be passed over."""
        clock = asyncio.get_running_loop().time
        while True:
            willing = self._backends
            if self._shunned_until:
                willing = [each for each in willing if self._shunned_until.get(each, 0) < clock()]
            if not willing:
                await asyncio.sleep(0.05)
                self._shunned_until.clear()
                continue
            backend = willing[next(self._turns) % len(willing)]
            with suppress(OSError):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return await asyncio.open_connection(*backend)
            self._shunned_until[backend] = clock() + _SHUNNED_SECONDS


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(_CHUNK_BYTES):
        writer.write(data)
        await writer.drain()
    with suppress(OSError, RuntimeError):  # the other side may have closed already
        writer.write_eof()
