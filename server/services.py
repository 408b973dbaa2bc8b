"""The parts that a server's requests share."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from cellsched.cellstate.sealing import Seal
from cellsched.cellstate.store.database import Pool
from cellsched.cellstate.wire import Estimates, Health, Hello, Images, Report
from cellsched.server.advice import Advisor
from cellsched.server.auditor import Auditor
from cellsched.server.bearers import Bearers
from cellsched.server.cell_copy import CellCopy
from cellsched.server.group_commit import GroupCommit
from cellsched.server.hub import Hub
from cellsched.server.loop_budget import LoopBudget
from cellsched.server.submitter import Submitter
from cellsched.server.team_slots import TeamSlots
from cellsched.transactions import machines
from cellsched.transactions.upkeep import Retention

LEASE_POOL_SIZE = 3
"""One connection each for token lookups, registrations and heartbeats."""


class Settings(NamedTuple):
    database_url: str
    lease_seconds: float = 30.0
    retention: Retention = Retention()
    secret_key: str | None = None
    requests_per_second: int = 5000
    tls_cert: Path | None = None
    tls_key: Path | None = None


class Services:
    def __init__(self, pool: Pool, settings: Settings, lease_pool: Pool | None = None) -> None:
        self.pool, self.settings = pool, settings
        self.lease_pool = lease_pool or pool
        """For all that a lease renewal waits for, since requests can exhaust `pool`."""
        self.loop_budget, self.team_slots = LoopBudget(), TeamSlots(pool)
        self.heartbeat_seconds = settings.lease_seconds / 10
        self.bearers = Bearers(self.lease_pool, settings.requests_per_second)
        self.seal = Seal(settings.secret_key)
        self.hub = Hub(self.seal)
        self.advisor = Advisor(pool, CellCopy(settings.database_url), self.loop_budget)
        self.auditor = Auditor(pool)
        self.submitter = Submitter(pool)
        self.register: GroupCommit[Hello, int | None] = GroupCommit(
            partial(machines.register, self.lease_pool)
        )
        self.mark_away: GroupCommit[int, None] = GroupCommit(partial(machines.mark_away, pool))
        self.estimate: GroupCommit[tuple[int, Estimates], None] = GroupCommit(
            partial(machines.record_estimates, pool)
        )
        self.record_health: GroupCommit[tuple[int, Health], None] = GroupCommit(
            partial(machines.record_health, pool)
        )
        self.record_images: GroupCommit[tuple[int, Images], None] = GroupCommit(self._write_images)
        self.report: GroupCommit[tuple[int, Report], None] = GroupCommit(
            partial(machines.record_reports, pool), lambda update: len(update[1].attempts)
        )

    async def _write_images(self, updates: list[tuple[int, Images]]) -> None:
        for machine_id, images in updates:
            await machines.record_images(self.pool, machine_id, images.keys)
