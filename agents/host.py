"""A real host as the link sees it: the supervisor, the logs, and what the tasks are using."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import structlog

from cellsched.agents.checks import Checks
from cellsched.agents.estimator import Estimator
from cellsched.agents.host_health import HostHealth
from cellsched.agents.images import ImageCache
from cellsched.agents.logs import read_log
from cellsched.agents.ports import is_port_available
from cellsched.agents.reconciler import Forget, Start, Stop
from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import connect_supervisor, find_supervisor
from cellsched.agents.users import StartError, user_of
from cellsched.cellstate.attempts import CAPABILITIES, PROTOCOL_VERSION, Attempt, Launch, Reason
from cellsched.cellstate.codec import decode_record, encode_record
from cellsched.cellstate.errors import CellError
from cellsched.cellstate.estimates import RECLAIM_AFTER_SECONDS
from cellsched.cellstate.wire import (
    MESSAGE_BYTES_MAX,
    Estimates,
    Health,
    Heartbeat,
    Images,
    ReadLog,
    Use,
)

_MEASURE_SECONDS = 1.0
# Timeouts count measuring intervals, so that a pause of the agent is not blamed on the supervisor.
_DISCONNECT_INTERVAL_COUNT = 10
_KILL_INTERVAL_COUNT = 60

log = structlog.get_logger()

News = list[Attempt] | Estimates | Images | Health


@dataclass(frozen=True)
class HostSettings:
    log_dir: Path
    log_bytes: int
    memory_bytes: int
    address: str = "127.0.0.1"
    reclaim_after_seconds: float = RECLAIM_AFTER_SECONDS
    use_cgroups: bool = True


def _negotiate_capabilities(greeting: dict[str, Any]) -> frozenset[str]:
    """The supervisor outlives an upgrade, so it may implement less than this agent does."""
    if greeting["protocol"] != PROTOCOL_VERSION:
        raise CellError(
            f"This host's supervisor uses protocol {greeting['protocol']}, and this agent "
            f"{PROTOCOL_VERSION}. Drain the machine with the cellsched that started the "
            "supervisor, stop that agent, and then upgrade."
        )
    return CAPABILITIES.intersection(greeting.get("capabilities", ()))


class RealHost:
    def __init__(self, state: StateDirectory, images: ImageCache, settings: HostSettings) -> None:
        self._state, self._images, self._settings = state, images, settings
        self._estimator = Estimator(settings.reclaim_after_seconds)
        self._checks = Checks(self, settings.address, state.work)
        self._unpacking: dict[int, tuple[Start, asyncio.Task[None]]] = {}
        self._probes: dict[int, asyncio.Future[int]] = {}
        self._has_new_images = True
        self._unanswered_count, self._health = 0, HostHealth(state.path)
        self.capabilities: frozenset[str] = frozenset()

    async def attach(self) -> AsyncIterator[News]:
        """Yields every attempt on the host, then each change, while the supervisor responds."""
        reader, line = await self._connect()
        self.capabilities = _negotiate_capabilities(json.loads(line))
        self._order(memory_bytes=self._settings.memory_bytes)
        measuring, is_first = asyncio.create_task(self._measure()), True
        try:
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                while True:
                    match json.loads(line):
                        case {"attempts": payloads}:
                            attempts = (decode_record(Attempt, payload) for payload in payloads)
                            yield [self._follow(attempt, is_first) for attempt in attempts]
                        case {"meters": meters, "at": at}:
                            if needs := self._estimator.read(meters, at):
                                yield Estimates(needs)
                            yield Health(self._health.find_problem())
                        case {"host_error": message}:
                            self._health.record_start_error(message)
                            yield Health(self._health.find_problem())
                        case {"probed": attempt_id, "code": code}:
                            if (probe := self._probes.pop(attempt_id, None)) and not probe.done():
                                probe.set_result(code)
                    if self._has_new_images:
                        self._has_new_images = False
                        yield Images(self._images.keys())
                    line, is_first = await reader.readuntil(), False
                    self._unanswered_count = 0
        finally:
            for task in (measuring, *(task for _, task in self._unpacking.values())):
                task.cancel()
            self._checks.close()
            self._writer.close()

    async def _connect(self) -> tuple[asyncio.StreamReader, bytes]:
        """Returns the greeting too. A supervisor that was just leaving hangs up without one."""
        while True:
            found = await asyncio.to_thread(
                connect_supervisor, self._state, self._settings.use_cgroups
            )
            reader, self._writer = await asyncio.open_unix_connection(
                sock=found, limit=MESSAGE_BYTES_MAX
            )
            with suppress(ConnectionError, asyncio.IncompleteReadError, psutil.NoSuchProcess):
                supervisor = find_supervisor(found)
                for _ in range(_KILL_INTERVAL_COUNT):
                    with suppress(TimeoutError):
                        return reader, await asyncio.wait_for(reader.readuntil(), _MEASURE_SECONDS)
                log.error("killing the unresponsive supervisor", pid=supervisor.pid)
                supervisor.kill()
            self._writer.close()

    def _follow(self, attempt: Attempt, inherited: bool) -> Attempt:
        self._checks.follow(attempt)
        if attempt.ended_at is not None:
            self._probes.pop(attempt.id, None)
        return self._estimator.follow(attempt, time.monotonic(), inherited)

    def act(self, action: Start | Stop | Forget) -> None:
        match action:
            case Start(attempt, launch) if launch.image and not launch.refusal:
                self._unpacking[attempt.id] = action, asyncio.create_task(self._unpack(action))
            case Start(attempt, launch):
                self._start(attempt, launch)
            case Stop(attempt_id) if attempt_id in self._unpacking:
                start, task = self._unpacking.pop(attempt_id)
                task.cancel()
                self._start(start.attempt, replace(start.launch, refusal=("stopped", None)))
            case Stop(attempt_id, hurry):
                self._order(stop=attempt_id, hurry=hurry)
            case Forget(attempt_id):
                self._order(forget=attempt_id)

    async def _unpack(self, start: Start) -> None:
        attempt, launch = start.attempt, start.launch
        assert launch.image
        try:
            root = await self._images.root_of(launch.image, user_of(launch, self._state.team_ids))
            attempt, launch = replace(attempt, root=root), replace(launch, root=root)
        except (StartError, OSError) as error:
            launch = replace(launch, refusal=("start_failed", str(error)))
        del self._unpacking[attempt.id]
        self._has_new_images = True
        self._start(attempt, launch)

    def _start(self, attempt: Attempt, launch: Launch) -> None:
        taken_ports = (port for port in launch.chosen_ports if not is_port_available(port))
        if not launch.refusal and (port := next(taken_ports, None)):
            launch = replace(launch, refusal=("lost", f"Another program had its port, {port}."))
        logs = {"log_dir": str(self._settings.log_dir), "log_bytes": self._settings.log_bytes}
        self._order(start=encode_record(attempt), launch=encode_record(launch), **logs)

    def renew(self, stop_at: float, kill_at: float) -> None:
        self._order(stop_at=stop_at, kill_at=kill_at)

    def declare_healthy(self, attempt_id: int) -> None:
        self._order(healthy=attempt_id)

    def end(self, attempt_id: int, reason: Reason, message: str) -> None:
        self._order(end=attempt_id, reason=reason, message=message)

    def probe(self, attempt_id: int) -> asyncio.Future[int]:
        self._order(probe=attempt_id)
        self._probes[attempt_id] = asyncio.Future()
        return self._probes[attempt_id]

    def _order(self, **order: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(order).encode() + b"\n")

    async def _measure(self) -> None:
        """If no answer comes this ends `attach`, and so the machine's heartbeats."""
        while self._unanswered_count < _DISCONNECT_INTERVAL_COUNT:
            await asyncio.sleep(_MEASURE_SECONDS)
            self._order(measure=True)
            self._unanswered_count += 1
        log.error("the supervisor does not respond")
        self._writer.transport.abort()

    def heartbeat(self) -> Heartbeat:
        memory = psutil.virtual_memory()
        cpu_millis = round(10 * sum(psutil.cpu_percent(percpu=True)))
        use = Use(cpu_millis, memory.total - memory.available)
        return Heartbeat(
            use, self._estimator.uses(), self._estimator.peaks(), self._checks.problems
        )

    def read_log(self, request: ReadLog) -> tuple[int, bytes]:
        directory = self._settings.log_dir / str(request.attempt_id)
        return read_log(directory, request.stream, request.offset)
