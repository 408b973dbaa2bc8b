"""The tables of a cell.

There are no foreign keys, which would slow every commit by a third; `audit` checks the same facts.
Columns that change often stay out of indexes, so that PostgreSQL can update their rows in place.
"""

from cellsched.cellstate.store.tables.access import browser_session, scheduler_role, secret, token
from cellsched.cellstate.store.tables.cell import (
    DISCOVERABLE,
    job,
    job_spec,
    machine,
    machine_failure,
    placement,
    placement_serial,
    port_serial,
    quota,
    recurrence,
    reservation,
    task,
    team,
)
from cellsched.cellstate.store.tables.columns import Time, metadata
from cellsched.cellstate.store.tables.coordination import (
    change,
    change_horizon,
    function_version,
    heartbeat,
    log_request,
    release_queue,
    replica,
    turn,
)
from cellsched.cellstate.store.tables.records import (
    action,
    collision,
    history,
    ledger,
    log_tail,
    sample,
)

__all__ = [
    "DISCOVERABLE",
    "Time",
    "action",
    "browser_session",
    "change",
    "change_horizon",
    "collision",
    "function_version",
    "heartbeat",
    "history",
    "job",
    "job_spec",
    "ledger",
    "log_request",
    "log_tail",
    "machine",
    "machine_failure",
    "metadata",
    "placement",
    "placement_serial",
    "port_serial",
    "quota",
    "recurrence",
    "release_queue",
    "replica",
    "reservation",
    "sample",
    "scheduler_role",
    "secret",
    "task",
    "team",
    "token",
    "turn",
]
