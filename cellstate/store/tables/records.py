"""What has happened. No scheduling decision reads these."""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
)
from sqlalchemy.dialects.postgresql import JSONB

from cellsched.cellstate.store.tables.columns import (
    Time,
    key,
    metadata,
    required,
)

# An ended attempt. No decision reads this table, so pruning it can never rerun work.
history = Table(
    "history",
    metadata,
    key("job_id", BigInteger),
    key("index", Integer),
    key("attempt", Integer),
    required("id", BigInteger),
    required("machine_id", Integer),
    required("state", Text),  # succeeded, failed, stopped or lost
    required("placed_at", Time),
    Column("started_at", Time),
    required("ended_at", Time),
    Column("exit_code", Integer),
    Column("reason", Text),
    Column("message", Text),
    Column("cpu_seconds", Double),
    Column("memory_peak_bytes", BigInteger),
    Index("history_ended", "ended_at"),
)

# The end of an attempt's output, for when its machine cannot be asked.
log_tail = Table(
    "log_tail",
    metadata,
    key("attempt_id", BigInteger),
    key("stream", Text),
    required("start", BigInteger),
    required("data", LargeBinary),
)

# One row per attempt of a scheduler at a job.
ledger = Table(
    "ledger",
    metadata,
    required("at", Time, "now()"),
    required("scheduler", Text),
    required("job_id", BigInteger),
    required("claims", Integer),
    required("placed", Integer),
    Column("rejections", JSONB),  # claims by verdict
    Column("evicted", Integer),  # by the whole call, on its first row
    required("decide_seconds", Double),
    required("snapshot_age_seconds", Double),
    Column("wait_seconds", Double),
    Column("placed_seconds", Double),
    Column("repaired", Integer),  # claims moved just before the commit
    Column("repair_seconds", Double),
    Index("ledger_at", "at"),
)

# Who changed what. Without a team, it concerns the whole cell.
action = Table(
    "action",
    metadata,
    required("at", Time, "now()"),
    required("actor", Text),
    Column("team", Text),
    required("kind", Text),
    Column("job", Text),
    Column("run", Integer),
    Column("machine", Text),
    Column("detail", Text),
    Index("action_at", "at"),
)

# The cell every few seconds. samples.py says what the columns hold.
sample = Table(
    "sample",
    metadata,
    key("at", Time),
    required("levels", JSONB),
    required("backlogs", JSONB),
    required("totals", JSONB),
)

# The claims that one commit lost on one machine.
collision = Table(
    "collision",
    metadata,
    required("at", Time, "now()"),
    required("loser", Text),
    Column("winner", Text),  # null where no live task there explains the loss
    required("machine_id", Integer),
    required("claims", Integer),
    Index("collision_at", "at"),
    prefixes=["UNLOGGED"],
)
