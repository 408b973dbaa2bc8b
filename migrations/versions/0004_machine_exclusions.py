"""Where each job's tasks have failed, and the machines that it therefore avoids."""

from alembic import op

revision = "0004"
down_revision = "0003"

_STATEMENTS = """
ALTER TABLE job ADD failed_attempt_count BIGINT DEFAULT 0 NOT NULL,
    ADD excluded_machine_ids INTEGER[];
ALTER TABLE task ADD failed_machine_ids INTEGER[];
ALTER TABLE placement ADD failed_machine_ids INTEGER[];

CREATE TABLE machine_failure (
    job_id BIGINT NOT NULL,
    machine_id INTEGER NOT NULL,
    streak INTEGER NOT NULL,
    longest_run INTERVAL NOT NULL,
    failed_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    review_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    excluded_until TIMESTAMPTZ,
    PRIMARY KEY (job_id, machine_id)
) WITH (fillfactor = 50, autovacuum_vacuum_cost_delay = 0);
"""


def upgrade() -> None:
    op.execute(_STATEMENTS)
