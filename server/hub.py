"""Follows the change feed for everyone who waits on this server: agents, and `wait` requests.

However many machines are connected, they cost the database one reader.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import structlog

from cellsched.cellstate import wire
from cellsched.cellstate.attempts import Stream
from cellsched.cellstate.errors import SchemaVersionError, UnavailableError
from cellsched.cellstate.sealing import Seal
from cellsched.cellstate.store.assignments import (
    add_secrets,
    agents_of,
    assignment,
    orders,
    placements_on,
)
from cellsched.cellstate.store.database import (
    LOGS_CHANNEL,
    OUTAGES,
    TASKS_CHANNEL,
    UPKEEP_CHANNEL,
    Connection,
    connect,
)
from cellsched.cellstate.store.feed import Feed

POLL_SECONDS = 0.5
_PACE_SECONDS = 0.003
"""In a busy cell, changes are gathered for this long, since each read has a fixed cost."""
_MACHINES_AT_ONCE = 100
"""Between these the server is free, and hears its agents however much there is to tell them."""
_YIELD_TIMES = 5
_LOG_SECONDS = 5.0
_LOG_READS_MAX = 16
"""In progress on one machine, since its heartbeats share a connection with the replies."""
_OUTBOX_LENGTH_MAX = 10_000

log = structlog.get_logger()


@dataclass(eq=False)
class AgentSession:
    """One connected agent."""

    machine_id: int
    hello: wire.Hello
    digest: bytes
    """Of its token."""
    outbox: asyncio.Queue[wire.ToAgent] = field(
        default_factory=lambda: asyncio.Queue(_OUTBOX_LENGTH_MAX)
    )
    """Shutting it down closes the connection; the agent then registers afresh."""
    told: dict[int, tuple[bool, bool]] | None = None
    """The attempts that it has been assigned, each with its orders."""
    is_outdated: bool = False
    """The cell no longer has its machine as ready and this agent's."""
    log_requests: dict[int, asyncio.Future[wire.LogChunk]] = field(default_factory=dict)
    log_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_LOG_READS_MAX))

    def send(self, message: wire.ToAgent) -> None:
        try:
            self.outbox.put_nowait(message)
        except asyncio.QueueFull, asyncio.QueueShutDown:
            self.outbox.shutdown(immediate=True)


class Hub:
    def __init__(self, seal: Seal) -> None:
        self._seal = seal
        self.heartbeats: dict[AgentSession, wire.Heartbeat] = {}
        self.log_wanted, self.upkeep_due = asyncio.Event(), asyncio.Event()
        self._sessions: dict[int, AgentSession] = {}
        self._fresh: set[int] = set()
        self._watchers: dict[int, set[asyncio.Event]] = defaultdict(set)
        self._woken = asyncio.Event()
        self._request_ids = itertools.count()

    @contextmanager
    def connected(self, session: AgentSession) -> Iterator[None]:
        if earlier := self._sessions.get(session.machine_id):
            earlier.outbox.shutdown()
        self._sessions[session.machine_id] = session
        self._fresh.add(session.machine_id)
        self._woken.set()
        try:
            yield
        finally:
            self.dismiss(session)

    def dismiss(self, session: AgentSession) -> None:
        session.outbox.shutdown()
        if self._sessions.get(session.machine_id) is session:
            del self._sessions[session.machine_id]

    @property
    def sessions(self) -> list[AgentSession]:
        return list(self._sessions.values())

    def take_heartbeats(self) -> dict[AgentSession, wire.Heartbeat]:
        heard, self.heartbeats = self.heartbeats, {}
        return heard

    def is_connected(self, machine_id: int) -> bool:
        return machine_id in self._sessions

    @contextmanager
    def watching(self, job_id: int) -> Iterator[asyncio.Event]:
        """An event that is set whenever the job changes."""
        self._watchers[job_id].add(changed := asyncio.Event())
        try:
            yield changed
        finally:
            self._watchers[job_id].remove(changed)
            if not self._watchers[job_id]:
                del self._watchers[job_id]

    async def read_log(
        self, machine_id: int, attempt_id: int, stream: Stream, offset: int
    ) -> wire.LogChunk | None:
        """None if the machine is not connected here, or does not answer."""
        if not (session := self._sessions.get(machine_id)):
            return None
        request = next(self._request_ids)
        answer = session.log_requests[request] = asyncio.Future[wire.LogChunk]()
        try:
            async with asyncio.timeout(_LOG_SECONDS), session.log_slots:
                session.send(wire.ReadLog(request, attempt_id, stream, offset))
                return await answer
        except TimeoutError:
            return None
        finally:
            del session.log_requests[request]

    async def run(self, database_url: str) -> None:
        while True:
            try:
                connection = await connect(database_url, is_reconnect=True)
            except SchemaVersionError:
                raise
            except UnavailableError:
                pass
            else:
                try:
                    await self._follow(connection)
                except OUTAGES as error:
                    log.warning("lost the database", error=str(error))
                finally:
                    connection.terminate()
            await asyncio.sleep(POLL_SECONDS)

    async def _follow(self, connection: Connection) -> None:
        feed = Feed(connection)
        await connection.add_listener(TASKS_CHANNEL, lambda *_: self._woken.set())
        await connection.add_listener(LOGS_CHANNEL, lambda *_: self.log_wanted.set())
        await connection.add_listener(UPKEEP_CHANNEL, lambda *_: self.upkeep_due.set())
        while True:
            self._woken.clear()
            began = time.monotonic()
            fresh, self._fresh = self._fresh, set()
            changes = await feed.read()
            for job_id in (
                self._watchers if changes.gap else changes.job_ids & self._watchers.keys()
            ):
                for changed in self._watchers[job_id]:
                    changed.set()
            fresh |= self._sessions.keys() if changes.gap else changes.described_ids
            await self._dismiss_strangers(connection, self._present(fresh))
            due = sorted(self._present(fresh | changes.machine_ids))
            for at in range(0, len(due), _MACHINES_AT_ONCE):
                known, part_began = len(self._fresh), time.monotonic()
                await self._assign(connection, self._present(due[at : at + _MACHINES_AT_ONCE]))
                if len(self._fresh) > known:
                    # Agents that are still connecting come first, since their leases are running.
                    await asyncio.sleep(min(_YIELD_TIMES * (time.monotonic() - part_began), 2))
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()
            if (early := began + _PACE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(early)

    def _present(self, machine_ids: Iterable[int]) -> dict[int, AgentSession]:
        return {id: self._sessions[id] for id in machine_ids if id in self._sessions}

    async def _dismiss_strangers(
        self, connection: Connection, sessions: dict[int, AgentSession]
    ) -> None:
        """Hang up on agents whose machine has been declared lost, or is now another agent's."""
        owners = await agents_of(connection, list(sessions))
        for machine_id, session in sessions.items():
            if owners.get(machine_id) != session.hello.agent_id:
                session.is_outdated = True
                self.dismiss(session)

    async def _assign(self, connection: Connection, sessions: dict[int, AgentSession]) -> None:
        by_machine = defaultdict(list)
        placements, specs = await placements_on(connection, list(sessions))
        await add_secrets(connection, self._seal, specs)
        for row in placements:
            by_machine[row["machine_id"]].append(row)
        for machine_id, session in sessions.items():
            rows, before = by_machine[machine_id], session.told or {}
            now = {row["id"]: orders(row) for row in rows}
            if now != session.told:
                changed = [
                    assignment(row, specs, session.hello)
                    for row in rows
                    if before.get(row["id"]) != now[row["id"]]
                ]
                removed = list(before.keys() - now.keys())
                session.send(wire.Assignments(changed, removed, session.told is None))
                session.told = now
