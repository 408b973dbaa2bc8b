"""Watches running tasks for their health, and for the size of their directories."""

import asyncio
import os
import time
from collections.abc import Awaitable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from cellsched.cellstate.attempts import Attempt, Reason
from cellsched.cellstate.units import format_bytes, format_seconds

_FIRST_CHECKS_SECONDS = 0.2
_DISK_SECONDS = 1.0
_DISK_TIME_SHARE = 0.02
# Separate from the default executor, so that neither kind of work can delay the other.
_disk_executor = ThreadPoolExecutor(32, "disk-usage")


class Supervision(Protocol):
    def declare_healthy(self, attempt_id: int) -> None: ...
    def end(self, attempt_id: int, reason: Reason, message: str) -> None: ...
    def probe(self, attempt_id: int) -> Awaitable[int]:
        """Runs the attempt's health command, and gives its exit code."""


class Checks:
    def __init__(self, supervisor: Supervision, address: str, work: Path) -> None:
        self._supervisor, self._address, self._work = supervisor, address, work
        self.problems: dict[int, str] = {}
        self._watches: dict[int, list[asyncio.Task[None]]] = {}

    def follow(self, attempt: Attempt) -> None:
        if attempt.ended_at is not None:
            self.problems.pop(attempt.id, None)
            for watch in self._watches.pop(attempt.id, ()):
                watch.cancel()
        elif (attempt.check or attempt.disk_bytes) and attempt.id not in self._watches:
            wanted = (self._health, attempt.check), (self._disk, attempt.disk_bytes)
            self._watches[attempt.id] = [asyncio.create_task(f(attempt)) for f, on in wanted if on]

    def close(self) -> None:
        for watches in self._watches.values():
            for watch in watches:
                watch.cancel()

    async def _health(self, attempt: Attempt) -> None:
        assert attempt.check
        check, failures = attempt.check, 0
        if not attempt.is_healthy:
            patience, pause = check["start_seconds"], _FIRST_CHECKS_SECONDS
            deadline = time.monotonic() + patience
            while problem := await self._problem(attempt.id, check):
                if time.monotonic() > deadline:
                    message = f"It was not healthy within {format_seconds(patience)}: {problem}."
                    return self._supervisor.end(attempt.id, "unhealthy", message)
                await asyncio.sleep(pause := min(pause * 1.1, check["interval_seconds"]))
            self._supervisor.declare_healthy(attempt.id)
        while failures < check["failures"]:
            await asyncio.sleep(check["interval_seconds"])
            problem = await self._problem(attempt.id, check)
            failures = failures + 1 if problem else 0
        message = f"It failed {failures} health checks running: {problem}."
        return self._supervisor.end(attempt.id, "unhealthy", message)

    async def _problem(self, attempt_id: int, check: Mapping[str, Any]) -> str | None:
        if problem := await self._try(attempt_id, check):
            self.problems[attempt_id] = problem
        else:
            self.problems.pop(attempt_id, None)
        return problem

    async def _try(self, attempt_id: int, check: Mapping[str, Any]) -> str | None:
        try:
            async with asyncio.timeout(check["timeout_seconds"]):
                if "command" not in check:
                    return await _ask(self._address, check["port"], check.get("http"))
                code = await self._supervisor.probe(attempt_id)
                return f"its command exited with {code}" if code else None
        except TimeoutError:
            return f"no answer in {format_seconds(check['timeout_seconds'])}"
        except (OSError, ValueError) as error:
            number = getattr(error, "errno", None)
            cause = os.strerror(number) if number and number > 0 else error
            return f"{self._address}:{check['port']}: {cause}"

    async def _disk(self, attempt: Attempt) -> None:
        assert attempt.disk_bytes
        loop, directory = asyncio.get_running_loop(), self._work / str(attempt.id)
        while True:
            began = time.monotonic()
            if await loop.run_in_executor(_disk_executor, _size_of, directory) > attempt.disk_bytes:
                limit = format_bytes(attempt.disk_bytes)
                message = f"Its directory passed its disk limit of {limit}. Ask for more."
                return self._supervisor.end(attempt.id, "disk", message)
            await asyncio.sleep(max(_DISK_SECONDS, (time.monotonic() - began) / _DISK_TIME_SHARE))


async def _ask(host: str, port: int, path: str | None) -> str | None:
    reader, writer = await asyncio.open_connection(host, port)
    try:
        if path is None:
            return None
        writer.write(
            f"GET {path} HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n".encode()
        )
        status = (await reader.readline()).split()[1:2]
        await reader.read(1 << 16)  # hanging up on a server mid-answer would fill its log
        if status and status[0].isdigit():
            return None if 200 <= int(status[0]) < 400 else f"{path} answered {int(status[0])}"
        return "the answer was not HTTP"
    finally:
        writer.close()


def _size_of(directory: Path) -> int:
    """What it takes on disk. No link is followed, and a file with several names counts once."""
    blocks: dict[int, int] = {}
    with suppress(OSError):
        for _, directories, files, descriptor in os.fwalk(directory):
            for name in (*directories, *files):
                with suppress(OSError):
                    stat = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                    blocks[stat.st_ino] = stat.st_blocks
    return 512 * sum(blocks.values())
