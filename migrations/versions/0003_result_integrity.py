"""Late successes, idempotency digests, and a queue of the held jobs that may have become due."""

from alembic import op

revision = "0003"
down_revision = "0002"

_STATEMENTS = """
ALTER TABLE job ADD overlap_count INTEGER DEFAULT 0 NOT NULL;
ALTER TABLE job_spec ADD request_digest UUID;

CREATE TABLE release_queue (job_id BIGINT NOT NULL, is_new BOOLEAN NOT NULL);
INSERT INTO release_queue SELECT id, true FROM job WHERE held;
DROP INDEX job_after;
CREATE INDEX job_after ON job USING gin (after_ids) WITH (fastupdate = off)
WHERE after_ids IS NOT NULL;

-- A stopped service has no rollout under way.
UPDATE job SET rollout = NULL
WHERE stopped_at IS NOT NULL AND rollout IN ('rolling', 'rolling_back');

-- A manual rollback recorded the spec that it replaced as the next one to return to.
UPDATE job_spec SET previous = nullif(previous -> 'earlier', 'null') FROM job
WHERE id = job_id AND rollout IN ('rolling_back', 'rolled_back') AND revision <> hashtextextended(
    ((previous -> 'spec') - '{count,labels,update}'::text[])::text || (previous ->> 'run_as'), 0
);
"""


def upgrade() -> None:
    op.execute(_STATEMENTS)
