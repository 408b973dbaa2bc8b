"""Worker processes for requests that are too expensive for the server's event loop.

A thread would not do: it shares the GIL with the loop, and so with the agents' heartbeats.
"""

import asyncio
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from cellsched.cellstate.errors import CellError
from cellsched.server.locks import acquire_with_timeout

WORKERS_MAX = 4
REQUEST_TIMEOUT_SECONDS = 300
_IDLE_TIMEOUT_SECONDS = 60.0
_NICENESS = 5

type Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def write_message(stream: Stream, header: object, chunks: Sequence[bytes]) -> None:
    """The body stays in chunks, so that no step copies all of it."""
    envelope = pickle.dumps((header, [len(chunk) for chunk in chunks]))
    for data in (len(envelope).to_bytes(4) + envelope, *chunks):
        stream[1].write(data)
        await stream[1].drain()


async def read_message(stream: Stream) -> tuple[Any, list[bytes]]:
    read = stream[0].readexactly
    header, sizes = pickle.loads(await read(int.from_bytes(await read(4))))
    return header, [await read(size) for size in sizes]


class WorkerPool:
    """Starts workers on demand. Each serves one request at a time, and exits when left idle."""

    def __init__(
        self, run_worker: Callable[[socket.socket], None], listeners: Iterable[socket.socket]
    ) -> None:
        """Forks, so call it before there are threads or connections. Children close `listeners`."""
        self._control, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            _run_fork_server(child_end, run_worker, [self._control, *listeners])
        child_end.close()
        self._control.setblocking(False)
        self._slots = asyncio.Semaphore(WORKERS_MAX)
        self._idle: list[tuple[Stream, asyncio.TimerHandle]] = []

    async def watch_fork_server(self) -> None:
        await asyncio.get_running_loop().sock_recv(self._control, 1)
        raise CellError("The process that starts request workers has exited. Restart the server.")

    async def call(self, header: object, chunks: Sequence[bytes]) -> tuple[Any, list[bytes]]:
        async with acquire_with_timeout(self._slots):
            stream = await self._take_worker()
            try:
                await write_message(stream, header, chunks)
                response = await read_message(stream)
            except OSError, EOFError:
                stream[1].close()
                raise CellError(
                    f"The request's worker ran out of memory or passed {REQUEST_TIMEOUT_SECONDS} s."
                    " See `cellsched jobs` for what took effect, and send a smaller request."
                ) from None
            timer = asyncio.get_running_loop().call_later(_IDLE_TIMEOUT_SECONDS, stream[1].close)
            self._idle.append((stream, timer))
            return response

    async def _take_worker(self) -> Stream:
        while self._idle:
            (reader, writer), timer = self._idle.pop()
            timer.cancel()
            if not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        parent_end, child_end = socket.socketpair()
        with child_end:
            socket.send_fds(self._control, [b"\0"], [child_end.fileno()])
        return await asyncio.open_unix_connection(sock=parent_end)


def _run_fork_server(
    control: socket.socket,
    run_worker: Callable[[socket.socket], None],
    inherited_sockets: Iterable[socket.socket],
) -> NoReturn:
    """Forks a worker for each socket received. The imports are done, so one starts at once."""
    try:
        os.setpgid(0, 0)
        os.nice(_NICENESS)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for inherited_socket in inherited_sockets:
            inherited_socket.close()
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                if os.fork() == 0:
                    control.close()
                    with suppress(OSError):  # so that the OOM killer spares the server
                        Path("/proc/self/oom_score_adj").write_text("1000")
                    run_worker(connection)
                    os._exit(0)
        os.killpg(0, signal.SIGKILL)  # the server has exited
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
