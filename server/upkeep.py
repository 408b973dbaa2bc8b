"""The server's timers: leases, back-offs, rollouts, schedules, samples and pruning."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from cellsched.cellstate.clock import read_lease_clock
from cellsched.cellstate.store.database import create_pool
from cellsched.cellstate.store.failures import CONNECTION_ERRORS, confine_failure
from cellsched.cellstate.wire import Renewal
from cellsched.server.log_relay import answer_other_servers
from cellsched.server.rollouts import steer_services
from cellsched.server.services import Services
from cellsched.transactions import machines, pipelines, samples, sessions, upkeep

_LOOK_SECONDS = 0.25
_ANYWAY_SECONDS = 10.0
_TOKENS_SECONDS = 2.0
_PRUNE_SECONDS = 60.0

log = structlog.get_logger()


class Leases:
    """Silence is a machine's fault only while we were able to listen and to write it down."""

    def __init__(
        self, services: Services, read_clock: Callable[[], float] = read_lease_clock
    ) -> None:
        self._services, self._read_clock = services, read_clock
        self._listening_since = self._last_turn = read_clock()

    async def turn(self) -> None:
        services, heard = self._services, self._services.hub.take_heartbeats()
        heartbeats = {session.machine_id: beat for session, beat in heard.items()}
        try:
            renewed = await machines.record_heartbeats(services.lease_pool, heartbeats)
        except Exception:
            self._last_turn = -math.inf
            raise
        for session, beat in heard.items():
            if session.machine_id in renewed:
                session.send(Renewal(beat.sent_at))
        now = self._read_clock()
        if now - self._last_turn > services.settings.lease_seconds / 3:
            self._listening_since = now
        self._last_turn = now
        if now - self._listening_since > services.settings.lease_seconds:
            for name in await machines.expire_leases(
                services.lease_pool, services.settings.lease_seconds
            ):
                log.warning("machine lost; its tasks will be placed again", machine=name)
                services.hub.upkeep_due.set()


async def cut_off_revoked(services: Services) -> None:
    digests = list({session.digest for session in services.hub.sessions})
    identities = await asyncio.gather(*map(services.bearers.identify, digests))
    revoked = {digest for digest, found in zip(digests, identities, strict=True) if not found}
    for session in services.hub.sessions if revoked else ():
        if session.digest in revoked:
            services.hub.dismiss(session)


async def keep_up(services: Services) -> None:
    pool, hub = services.pool, services.hub
    spare = await create_pool(services.settings.database_url, 1)  # the others may all be waiting
    due = {"advance": hub.upkeep_due, "relay": hub.log_wanted}
    due |= {"steer": asyncio.Event(), "fire": asyncio.Event()}

    async def look() -> None:
        [row] = await pool.fetch("SELECT * FROM chores_due()")
        for name in filter(row.get, due):
            due[name].set()
        if not any(row):
            await asyncio.sleep(_LOOK_SECONDS)

    await asyncio.gather(
        _every(_LOOK_SECONDS, partial(look)),
        _every(_ANYWAY_SECONDS, partial(upkeep.advance, pool), due["advance"]),
        _every(_ANYWAY_SECONDS, partial(steer_services, services), due["steer"]),
        _every(_ANYWAY_SECONDS, partial(pipelines.fire_due, pool), due["fire"]),
        _every(_ANYWAY_SECONDS, partial(answer_other_servers, pool, hub), due["relay"]),
        _every(_ANYWAY_SECONDS, partial(services.advisor.cell.catch_up)),
        _every(services.heartbeat_seconds / 2, partial(Leases(services).turn)),
        _every(_TOKENS_SECONDS, partial(cut_off_revoked, services)),
        _every(_TOKENS_SECONDS, partial(upkeep.end_squatters, spare)),
        _every(_PRUNE_SECONDS, partial(upkeep.prune, pool, services.settings.retention)),
        _every(samples.PERIOD.total_seconds() / 2, partial(samples.take_sample, pool)),
        _every(_PRUNE_SECONDS, partial(samples.prune, pool)),
        _every(_PRUNE_SECONDS, partial(sessions.prune, pool)),
    )


async def _every(seconds: float, chore: partial[Any], sooner: asyncio.Event | None = None) -> None:
    sooner, name = sooner or asyncio.Event(), f"{chore.func.__module__}.{chore.func.__name__}"
    while True:
        sooner.clear()
        with suppress(*CONNECTION_ERRORS), confine_failure(name):
            await chore()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await sooner.wait()
