"""The loop of one scheduler process: sync, plan, commit.

No transaction is open while the policy thinks. The process keeps nothing that the cell does not
have, so it may be killed at any moment.
"""

import asyncio
import math
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import structlog

from cellsched.cellstate.errors import LoginRefusedError, SchemaVersionError, UnavailableError
from cellsched.cellstate.records import (
    FALLBACKS,
    HOME_BIAS,
    SAMPLE_MACHINES,
    Commit,
    Conflicts,
    Transaction,
)
from cellsched.cellstate.store.database import OUTAGES, WORK_CHANNEL, Connection, connect
from cellsched.cellstate.store.deltas import DeltaReader
from cellsched.schedulers.planner import Planner
from cellsched.schedulers.policy import Scheduler
from cellsched.schedulers.repair import LOOKS_MAX, STALE_SECONDS
from cellsched.transactions.commit import announce_replica, commit

POLL_SECONDS = 0.5
"""Notifications are only hints. The cell is read this often even without one."""
_GATHER_SECONDS = 0.010
"""A turn costs much the same for one job as for twenty, so in a stream they get time to gather."""
_FRUITLESS_SECONDS_MAX = 0.05

log = structlog.get_logger()


@dataclass(frozen=True)
class Settings:
    name: str
    policy: str
    conflicts: Conflicts = Conflicts.FIT
    commit: Commit = Commit.INCREMENTAL
    time_limit_seconds: float = 120.0
    seed: int | None = None
    sample: int = SAMPLE_MACHINES
    home_bias: float = HOME_BIAS
    repair: bool = True
    fallbacks: int = FALLBACKS


class Runtime:
    def __init__(self, policy: Scheduler, settings: Settings) -> None:
        self.settings, self.follows = settings, settings.name
        self.reads_all_jobs = policy.sees_all_jobs
        rng = np.random.default_rng(settings.seed)
        techniques = settings.sample, settings.home_bias, settings.fallbacks
        self.planner = Planner(policy, rng, settings.time_limit_seconds, *techniques)
        self._id = uuid.uuid4()
        self._next_announcement = 0.0
        self._woken = asyncio.Event()
        self._heeds_room_at, self._is_room_due = 0.0, False

    async def run(self, database_url: str) -> None:
        """Raises if the first connection fails, its role is revoked or the schema is upgraded."""
        connection = await connect(database_url)
        log.info("scheduling", scheduler=self.settings.name, policy=self.settings.policy)
        while True:
            try:
                await self._serve(connection)
            except OUTAGES as error:
                log.warning("lost the database; will load the cell afresh", error=str(error))
            finally:
                connection.terminate()
            while connection.is_closed():
                await asyncio.sleep(POLL_SECONDS)
                try:
                    connection = await connect(database_url, is_reconnect=True)
                except UnavailableError as error:
                    if isinstance(error, LoginRefusedError | SchemaVersionError):
                        raise

    async def _serve(self, connection: Connection) -> None:
        reader = DeltaReader(connection, self.follows, self.reads_all_jobs)
        await connection.add_listener(WORK_CHANNEL, self._on_notification)
        worked_at, patience = -math.inf, 0.0
        while True:
            await self._announce(connection)
            self._woken.clear()
            is_stream = time.monotonic() - worked_at < 2 * _GATHER_SECONDS
            if await self.take_turn(connection, reader):
                worked_at, patience = time.monotonic(), 0.0
                if is_stream and not self.planner.cut_short:
                    await asyncio.sleep(_GATHER_SECONDS)
                continue
            # Tasks that keep ending, and make room for nothing, are looked into ever more seldom.
            self._heeds_room_at = time.monotonic() + patience
            patience = min(2 * patience + 0.001, _FRUITLESS_SECONDS_MAX)
            pause = min(self.planner.queue.next_awakening() - time.monotonic(), POLL_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._woken.wait()

    async def take_turn(self, connection: Connection, reader: DeltaReader) -> bool:
        """Returns whether there may be more to do at once."""
        settings, planner, read_at = self.settings, self.planner, time.monotonic()
        planner.sync(await reader.read(planner.placements_below()))
        if plan := planner.plan():
            if settings.repair and any(each.tasks for each in plan):
                await self._repair(plan, reader, read_at)
            modes, age = (settings.conflicts, settings.commit), time.monotonic() - read_at
            planner.learn(plan, await commit(connection, settings.name, plan, *modes, age))
        return bool(plan) or planner.cut_short

    async def _repair(self, plan: list[Transaction], reader: DeltaReader, read_at: float) -> None:
        for _ in range(LOOKS_MAX):
            if time.monotonic() - read_at <= STALE_SECONDS or not self.planner.repairs_pay:
                return
            read_at = time.monotonic()
            self.planner.sync(await reader.read(self.planner.placements_below()))
            if not self.planner.repair(plan, self.settings.conflicts, read_at):
                return

    def _on_notification(self, _connection: object, _pid: int, _channel: str, name: object) -> None:
        if name == self.follows:
            self._woken.set()
        elif not name and self.planner.queue and not self._is_room_due:
            self._is_room_due = True
            delay = self._heeds_room_at - time.monotonic()
            asyncio.get_running_loop().call_later(max(delay, 0), self._heed_room)

    def _heed_room(self) -> None:
        self._is_room_due = False
        self._woken.set()

    async def _announce(self, connection: Connection) -> None:
        if time.monotonic() < self._next_announcement:
            return
        self._next_announcement = time.monotonic() + POLL_SECONDS * 0.9
        planner = self.planner
        replicas = await announce_replica(
            connection,
            self._id,
            self.settings.name,
            self.settings.policy,
            planner.errors,
            planner.last_error,
            planner.troubles,
        )
        planner.take_share(replicas.index(self._id), len(replicas))
