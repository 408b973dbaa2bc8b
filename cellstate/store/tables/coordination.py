"""How the cell's processes follow each other."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    Table,
    Text,
    Uuid,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from cellsched.cellstate.store.tables.columns import (
    Time,
    hot,
    key,
    metadata,
    required,
)

# The ids that each writing transaction touched. `xid` is its xid8, as a number.
change = Table(
    "change",
    metadata,
    required("xid", BigInteger, "pg_current_xact_id()::text::bigint"),
    required("at", Time, "now()"),
    required("job_ids", ARRAY(BigInteger)),
    required("machine_ids", ARRAY(Integer)),
    required("describes_machines", Boolean),  # more than their use changed
    required("sets_rules", Boolean),  # a team, a quota or a reservation was written
    Index("change_xid", "xid"),
    postgresql_with=hot(100),
)

# One row: the newest transaction that has been pruned from `change`.
change_horizon = Table("change_horizon", metadata, required("xid", BigInteger))

# One row: the digest of the installed SQL scripts, and the functions and types that they created.
function_version = Table(
    "function_version", metadata, required("digest", Text), required("object_names", ARRAY(Text))
)

# Held jobs to examine: those just submitted or retried, and those whose dependency has ended.
release_queue = Table(
    "release_queue", metadata, required("job_id", BigInteger), required("is_new", Boolean)
)

# A row to lock for each kind of write that has no row of its own yet, and for each team.
turn = Table("turn", metadata, key("name", Text))

# One server's question to another, whose agent has the log. It lasts until it is answered.
log_request = Table(
    "log_request",
    metadata,
    key("id", Uuid),
    required("at", Time, "now()"),
    required("machine_id", Integer),
    required("question", JSONB),
    Column("answer", JSONB),
    prefixes=["UNLOGGED"],
)

# Signs of life are rewritten within seconds, so they skip the write-ahead log.
heartbeat = Table(
    "heartbeat",
    metadata,
    key("machine_id", Integer),
    required("seen_at", Time, "now()"),
    Column("host_usage", JSONB),
    Column("attempt_usage", JSONB),
    Column("attempt_peaks", JSONB),
    Column("attempt_problems", JSONB),
    prefixes=["UNLOGGED"],
    postgresql_with=hot(50),
)

replica = Table(
    "replica",
    metadata,
    key("id", Uuid),
    required("scheduler", Text),
    required("policy", Text),
    required("started_at", Time, "now()"),
    required("seen_at", Time, "now()"),
    required("errors", Integer),
    Column("last_error", Text),
    required("troubles", JSONB),  # by job id: why the policy has not placed it
    prefixes=["UNLOGGED"],
)
