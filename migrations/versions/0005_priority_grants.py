"""Without a grant, a priority above its band's default counts only within the team."""

from alembic import op

revision = "0005"
down_revision = "0004"

_STATEMENTS = """
ALTER TABLE team ADD priority_bands TEXT[] DEFAULT '{}' NOT NULL;
ALTER TABLE job ADD priority_boost INTEGER DEFAULT 0 NOT NULL;

UPDATE team SET priority_bands = CASE WHEN name = 'default' THEN bands ELSE ARRAY(
    SELECT band FROM unnest(bands) AS band WHERE band IN ('production', 'monitoring')
        OR band IN (SELECT quota.band FROM quota WHERE team = name)
) END;
UPDATE job SET priority_boost = mod(priority, 100), priority = priority - mod(priority, 100)
WHERE mod(priority, 100) > 0 AND priority < 200 AND NOT EXISTS (
    SELECT FROM team WHERE team.name = job.team
      AND ('{best-effort,batch}'::text[])[priority / 100 + 1] = ANY (priority_bands)
);
UPDATE placement SET priority = job.priority FROM job
WHERE job.id = job_id AND placement.priority = job.priority + priority_boost AND priority_boost > 0;
"""


def upgrade() -> None:
    op.execute(_STATEMENTS)
