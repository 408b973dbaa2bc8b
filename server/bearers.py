"""Recognises tokens, and keeps each within its rate."""

import time
from functools import partial

from cellsched.cellstate.access import Identity
from cellsched.cellstate.errors import TooManyRequestsError
from cellsched.cellstate.store.cell import identify
from cellsched.cellstate.store.database import Pool
from cellsched.server.group_commit import GroupCommit

CACHE_SECONDS = 1.0
_BURST_SECONDS = 10.0


class Bearers:
    def __init__(self, pool: Pool, requests_per_second: int) -> None:
        # However many unknown tokens arrive, they cost one query at a time.
        self._look_up: GroupCommit[bytes, Identity | None] = GroupCommit(partial(identify, pool))
        self._known: dict[bytes, tuple[Identity, float]] = {}
        self._rate, self._paid_until = requests_per_second, dict[str, float]()

    async def identify(self, digest: bytes) -> Identity | None:
        """None for a token that is unknown, revoked or expired."""
        identity, stale_at = self._known.get(digest, (None, 0))
        if time.monotonic() < stale_at:
            return identity
        if identity := await self._look_up(digest):
            self._known[digest] = identity, time.monotonic() + CACHE_SECONDS
        else:
            self._known.pop(digest, None)
        return identity

    def count_request(self, identity: Identity) -> None:
        now = time.monotonic()
        paid_until = max(self._paid_until.get(identity.name, now), now) + 1 / self._rate
        if paid_until > now + _BURST_SECONDS:
            raise TooManyRequestsError(
                f'Token "{identity.name}" has passed {self._rate:,} requests a second. '
                "Slow down, or submit many jobs in one request."
            )
        self._paid_until[identity.name] = paid_until
