"""Who may do what, and what only a team's own tasks may know."""

from sqlalchemy import (
    Boolean,
    Column,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
)

from cellsched.cellstate.store.tables.columns import (
    Time,
    key,
    metadata,
    required,
)

token = Table(
    "token",
    metadata,
    key("name", Text),
    required("digest", LargeBinary),
    required("role", Text),
    required("team", Text),
    required("run_as", Text),
    Column("machine", Text),
    Column("expires_at", Time),
    required("created_at", Time, "now()"),
    UniqueConstraint("digest", name="one_token_per_secret"),
)

# The database roles that may each act as one scheduler.
scheduler_role = Table(
    "scheduler_role", metadata, key("scheduler", Text), required("role_name", Text)
)

# A signed-in browser or a code that has yet to be traded for a session.
browser_session = Table(
    "browser_session",
    metadata,
    key("digest", LargeBinary),
    required("is_code", Boolean),
    required("token_digest", LargeBinary),
    required("created_at", Time, "now()"),
    required("expires_at", Time),
)

secret = Table(
    "secret",
    metadata,
    key("team", Text),
    key("name", Text),
    required("sealed", LargeBinary),
    required("set_at", Time, "now()"),
)
