"""The change feed: every committed change once, however late its transaction commits.

Ids are drawn before commit, so "everything after the last id" misses slow transactions. The cursor
is instead a PostgreSQL snapshot, and a read returns what is visible now and was not visible then.
A cursor means nothing to another server, so it lives and dies with its connection.
"""

from dataclasses import dataclass, field

from cellsched.cellstate.store.database import Connection
from cellsched.cellstate.store.version import DatabaseVersion

# Rows from beyond the current snapshot exist only after a restore into a new cluster.
# The revision is read here too, since behind a pooler a process need never reconnect.
_CHANGES = """
SELECT pg_current_snapshot()::text AS cursor, change_horizon.xid AS pruned,
       pg_postmaster_start_time() AS server, job_ids, machine_ids, describes_machines, sets_rules,
       version_num AS revision
FROM alembic_version CROSS JOIN change_horizon
LEFT JOIN change
  ON (change.xid >= $1 OR change.xid = ANY ($2::bigint[]))
 AND change.xid < (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)
"""


@dataclass
class Changes:
    gap: bool = False
    """The log cannot tell what changed: read everything again."""
    job_ids: set[int] = field(default_factory=set)
    machine_ids: set[int] = field(default_factory=set)
    described_ids: set[int] = field(default_factory=set)
    """The machines that registered, or ceased to be ready."""
    rules: bool = False
    """A team, a quota or a reservation was written."""


class Feed:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._server: object = None  # behind a pooler, it can change within one connection
        self._oldest_unseen = 0
        self._next_xid: int | None = None
        self._in_progress: list[int] = []

    async def read(self) -> Changes:
        """What was committed since the last read. The first read is always a gap."""
        rows = await self._connection.fetch(_CHANGES, self._next_xid, self._in_progress)
        DatabaseVersion(rows[0]["revision"]).require_revision()
        is_new_server, self._server = rows[0]["server"] != self._server, rows[0]["server"]
        changes = Changes(gap=is_new_server or rows[0]["pruned"] >= self._oldest_unseen)
        for row in rows:
            changes.job_ids.update(row["job_ids"] or ())
            changes.machine_ids.update(row["machine_ids"] or ())
            changes.rules |= bool(row["sets_rules"])
            if row["describes_machines"]:
                changes.described_ids.update(row["machine_ids"])

        xmin, xmax, in_progress = rows[0]["cursor"].split(":")
        self._oldest_unseen, self._next_xid = int(xmin), int(xmax)
        self._in_progress = [int(xid) for xid in in_progress.split(",") if xid]
        return changes
