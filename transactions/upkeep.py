"""The writes that nobody asks for: abandoned placements, back-offs, allocs' guests, pruning."""

from dataclasses import dataclass
from datetime import timedelta

from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.failures import confine_failure

_BATCH_SIZE = 5000
_STEPS = (
    "release_rested",
    "admit_new_held_jobs",
    "release_held",
    "enforce_drains",
    "review_exclusions",
)
_SCHEDULER_SILENCE = timedelta(minutes=3)  # longer than a policy may think, by default


@dataclass(frozen=True)
class Retention:
    changes: timedelta = timedelta(minutes=10)
    ledger: timedelta = timedelta(days=7)
    history: timedelta = timedelta(days=30)
    """Of ended attempts, ended jobs and absent machines."""


async def advance(database: Database) -> None:
    guests = await database.fetch("SELECT tend_guests()")
    while await database.fetchval("SELECT end_abandoned($1)", _BATCH_SIZE) == _BATCH_SIZE:
        pass
    # Each in a transaction of its own, since each locks jobs in its own order.
    for function in _STEPS:
        with confine_failure(function):
            await database.execute(f"SELECT {function}()")
    await database.execute("SELECT expire_reservations($1)", _SCHEDULER_SILENCE)
    for (job_id,) in guests:
        with confine_failure("place_guests", job_id):
            await database.execute("SELECT place_guests($1)", job_id)


async def end_squatters(database: Database) -> None:
    """A granted scheduler can switch off the timeout that would make it give up its locks."""
    await database.execute(
        "SELECT pg_terminate_backend(pid) FROM scheduler_role"
        " JOIN pg_stat_activity ON usename = role_name"
        " WHERE backend_xid IS NOT NULL AND xact_start < now() - interval '6s'"
    )


async def prune(database: Database, retention: Retention) -> None:
    await database.execute("SELECT prune_changes($1)", retention.changes)
    query = "SELECT prune_records($1, $2, $3)"
    while await database.fetchval(query, retention.ledger, retention.history, _BATCH_SIZE):
        pass
