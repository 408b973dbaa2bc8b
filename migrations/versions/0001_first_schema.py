"""The first schema."""

from alembic import op

revision = "0001"
down_revision = None

_TABLES = """
CREATE TABLE token (
    name TEXT NOT NULL,
    digest BYTEA NOT NULL,
    role TEXT NOT NULL,
    team TEXT NOT NULL,
    run_as TEXT NOT NULL,
    machine TEXT,
    expires_at TIMESTAMPTZ,
    created_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    PRIMARY KEY (name),
    CONSTRAINT one_token_per_secret UNIQUE (digest)
);

CREATE TABLE scheduler_role (
    scheduler TEXT NOT NULL,
    role_name TEXT NOT NULL,
    PRIMARY KEY (scheduler)
);

CREATE TABLE browser_session (
    digest BYTEA NOT NULL,
    is_code BOOLEAN NOT NULL,
    token_digest BYTEA NOT NULL,
    created_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    expires_at TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (digest)
);

CREATE TABLE secret (
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    set_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    PRIMARY KEY (team, name)
);

CREATE TABLE machine (
    id INTEGER GENERATED ALWAYS AS IDENTITY,
    name TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    kind TEXT NOT NULL,
    state TEXT DEFAULT 'ready' NOT NULL,
    state_since TIMESTAMPTZ DEFAULT now() NOT NULL,
    version BIGINT DEFAULT 1 NOT NULL,
    labels JSONB NOT NULL,
    address TEXT NOT NULL,
    described_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    cpu_millis BIGINT NOT NULL,
    memory_bytes BIGINT NOT NULL,
    counters JSONB NOT NULL,
    cpu_used_millis BIGINT DEFAULT 0 NOT NULL,
    memory_used_bytes BIGINT DEFAULT 0 NOT NULL,
    cpu_production_millis BIGINT DEFAULT 0 NOT NULL,
    memory_production_bytes BIGINT DEFAULT 0 NOT NULL,
    counters_free JSONB DEFAULT '{}' NOT NULL,
    cpu_ceiling_millis BIGINT NOT NULL,
    memory_ceiling_bytes BIGINT NOT NULL,
    drain_deadline TIMESTAMPTZ,
    images JSONB DEFAULT '{}' NOT NULL,
    shrank BOOLEAN DEFAULT false NOT NULL,
    PRIMARY KEY (id),
    CONSTRAINT one_machine_per_name UNIQUE (name),
    CONSTRAINT cpu_within_capacity CHECK (cpu_used_millis BETWEEN 0 AND cpu_ceiling_millis),
    CONSTRAINT memory_within_capacity CHECK (memory_used_bytes BETWEEN 0 AND memory_ceiling_bytes),
    CONSTRAINT production_never_oversold
        CHECK (shrank OR cpu_production_millis <= cpu_millis
            AND memory_production_bytes <= memory_bytes),
    CONSTRAINT counters_and_ports_within_capacity
        CHECK (shrank OR NOT counters_free @? '$.* ? (@ < 0)')
) WITH (fillfactor = 50, autovacuum_vacuum_cost_delay = 0);
CREATE INDEX machine_absent ON machine (id) WHERE state IN ('lost', 'removed');
CREATE INDEX machine_draining ON machine (id) WHERE drain_deadline IS NOT NULL;

CREATE TABLE job (
    id BIGINT GENERATED ALWAYS AS IDENTITY,
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    run INTEGER NOT NULL,
    version INTEGER DEFAULT 1 NOT NULL,
    kind TEXT NOT NULL,
    scheduler TEXT NOT NULL,
    priority INTEGER NOT NULL,
    count INTEGER NOT NULL,
    cpu_millis BIGINT NOT NULL,
    memory_bytes BIGINT NOT NULL,
    asks JSONB,
    ports JSONB NOT NULL,
    simulated BOOLEAN NOT NULL,
    constraints JSONB NOT NULL,
    prefer JSONB NOT NULL,
    max_per JSONB NOT NULL,
    spread TEXT,
    gang BOOLEAN NOT NULL,
    within TEXT,
    image_key TEXT,
    after_ids BIGINT[],
    failed_dependency TEXT,
    revision BIGINT,
    is_checked BOOLEAN NOT NULL,
    pace JSONB,
    rollout TEXT,
    rollout_deadline TIMESTAMPTZ,
    rollout_tasks INTEGER,
    rollout_note TEXT,
    retiring INTEGER DEFAULT 0 NOT NULL,
    labels JSONB NOT NULL,
    hints JSONB NOT NULL,
    retries INTEGER NOT NULL,
    timeout_seconds DOUBLE PRECISION,
    grace_seconds DOUBLE PRECISION NOT NULL,
    next_index INTEGER DEFAULT 0 NOT NULL,
    requeued INTEGER DEFAULT 0 NOT NULL,
    starting INTEGER DEFAULT 0 NOT NULL,
    running INTEGER DEFAULT 0 NOT NULL,
    succeeded INTEGER DEFAULT 0 NOT NULL,
    failed INTEGER DEFAULT 0 NOT NULL,
    held BOOLEAN DEFAULT false NOT NULL,
    rendezvous JSONB,
    cpu_peak_millis BIGINT,
    memory_peak_bytes BIGINT,
    submitted_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    attempted_at TIMESTAMPTZ,
    placed_at TIMESTAMPTZ,
    stopped_at TIMESTAMPTZ,
    ended_at TIMESTAMPTZ,
    pending INTEGER GENERATED ALWAYS AS (
        CASE WHEN stopped_at IS NULL THEN greatest(count - next_index, 0) + requeued ELSE 0 END
    ) STORED NOT NULL,
    PRIMARY KEY (id),
    CONSTRAINT one_job_per_run UNIQUE (team, name, run),
    CONSTRAINT counters_not_negative
        CHECK (least(requeued, starting, running, succeeded, failed) >= 0)
) WITH (fillfactor = 70, autovacuum_vacuum_cost_delay = 0);
CREATE INDEX job_active ON job (team, name) WHERE ended_at IS NULL;
CREATE INDEX job_after ON job USING gin (after_ids) WHERE after_ids IS NOT NULL;
CREATE INDEX job_ended ON job (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX job_found ON job (team)
    WHERE ended_at IS NULL AND (kind = 'service' OR gang OR ports <> '{}');
CREATE INDEX job_guest ON job (team) WHERE within IS NOT NULL AND ended_at IS NULL;
CREATE INDEX job_held ON job (id) WHERE held;
CREATE INDEX job_priority ON job (priority) WHERE ended_at IS NULL AND priority >= 0;
CREATE INDEX job_rolling ON job (id) WHERE rollout_deadline IS NOT NULL;

CREATE TABLE job_spec (
    job_id BIGINT NOT NULL,
    spec JSONB NOT NULL,
    run_as TEXT NOT NULL,
    actor TEXT NOT NULL,
    previous JSONB,
    receipt UUID,
    PRIMARY KEY (job_id)
);
CREATE UNIQUE INDEX job_spec_receipt ON job_spec (receipt) WHERE receipt IS NOT NULL;

CREATE TABLE recurrence (
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    root TEXT NOT NULL,
    spec JSONB NOT NULL,
    run_as TEXT NOT NULL,
    actor TEXT NOT NULL,
    submitted_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    next_at TIMESTAMPTZ,
    skipped_at TIMESTAMPTZ,
    PRIMARY KEY (team, name)
);
CREATE INDEX recurrence_due ON recurrence (next_at);

CREATE TABLE task (
    job_id BIGINT NOT NULL,
    index INTEGER NOT NULL,
    state TEXT DEFAULT 'pending' NOT NULL,
    attempts INTEGER DEFAULT 0 NOT NULL,
    failures INTEGER DEFAULT 0 NOT NULL,
    ready_at TIMESTAMPTZ,
    exit_code INTEGER,
    reason TEXT,
    message TEXT,
    PRIMARY KEY (job_id, index)
) WITH (fillfactor = 100, autovacuum_vacuum_cost_delay = 0);
CREATE INDEX task_backoff ON task (ready_at) WHERE state = 'backoff';

CREATE TABLE placement (
    job_id BIGINT NOT NULL,
    index INTEGER NOT NULL,
    is_retiring BOOLEAN DEFAULT false NOT NULL,
    id BIGINT NOT NULL,
    attempt INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    machine_id INTEGER NOT NULL,
    cpu_millis BIGINT NOT NULL,
    memory_bytes BIGINT NOT NULL,
    cpu_used_millis BIGINT NOT NULL,
    memory_used_bytes BIGINT NOT NULL,
    is_estimated BOOLEAN DEFAULT false NOT NULL,
    priority INTEGER NOT NULL,
    evicted_by INTEGER,
    asks JSONB,
    holds JSONB,
    gpus BIGINT,
    ports JSONB,
    is_alloc BOOLEAN NOT NULL,
    alloc_id BIGINT,
    placed_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    started_at TIMESTAMPTZ,
    revision BIGINT,
    is_checked BOOLEAN NOT NULL,
    healthy_at TIMESTAMPTZ,
    retired_at TIMESTAMPTZ,
    withdrawn_at TIMESTAMPTZ,
    stop_reason TEXT,
    CONSTRAINT one_live_placement_per_task PRIMARY KEY (job_id, index, is_retiring)
) WITH (fillfactor = 70, autovacuum_vacuum_cost_delay = 0);
CREATE INDEX placement_leaving ON placement (job_id) WHERE is_retiring OR withdrawn_at IS NOT NULL;
CREATE INDEX placement_machine ON placement (machine_id);
CREATE INDEX placement_stopping ON placement (job_id) WHERE stop_reason IS NOT NULL;

CREATE TABLE reservation (
    job_id BIGINT NOT NULL,
    serial BIGINT GENERATED ALWAYS AS IDENTITY,
    machine_ids INTEGER[] NOT NULL,
    made_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    start_at TIMESTAMPTZ,
    PRIMARY KEY (job_id)
);

CREATE TABLE team (
    name TEXT NOT NULL,
    weight DOUBLE PRECISION DEFAULT 1 NOT NULL,
    bands TEXT[] DEFAULT '{best-effort,batch}' NOT NULL,
    changed_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    PRIMARY KEY (name)
);

CREATE TABLE quota (
    team TEXT NOT NULL,
    band TEXT NOT NULL,
    limits JSONB NOT NULL,
    free JSONB NOT NULL,
    shrank BOOLEAN NOT NULL,
    PRIMARY KEY (team, band),
    CONSTRAINT within_quota CHECK (shrank OR NOT free @? '$.* ? (@ < 0)')
) WITH (fillfactor = 10, autovacuum_vacuum_cost_delay = 0);

CREATE TABLE change (
    xid BIGINT DEFAULT pg_current_xact_id()::text::bigint NOT NULL,
    at TIMESTAMPTZ DEFAULT now() NOT NULL,
    job_ids BIGINT[] NOT NULL,
    machine_ids INTEGER[] NOT NULL,
    describes_machines BOOLEAN NOT NULL,
    sets_rules BOOLEAN NOT NULL
) WITH (fillfactor = 100, autovacuum_vacuum_cost_delay = 0);
CREATE INDEX change_xid ON change (xid);

CREATE TABLE change_horizon (
    xid BIGINT NOT NULL
);

CREATE TABLE turn (
    name TEXT NOT NULL,
    PRIMARY KEY (name)
);

CREATE UNLOGGED TABLE log_request (
    id UUID NOT NULL,
    at TIMESTAMPTZ DEFAULT now() NOT NULL,
    machine_id INTEGER NOT NULL,
    question JSONB NOT NULL,
    answer JSONB,
    PRIMARY KEY (id)
);

CREATE UNLOGGED TABLE heartbeat (
    machine_id INTEGER NOT NULL,
    seen_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    host_usage JSONB,
    attempt_usage JSONB,
    attempt_peaks JSONB,
    attempt_problems JSONB,
    PRIMARY KEY (machine_id)
) WITH (fillfactor = 50, autovacuum_vacuum_cost_delay = 0);

CREATE UNLOGGED TABLE replica (
    id UUID NOT NULL,
    scheduler TEXT NOT NULL,
    policy TEXT NOT NULL,
    started_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    seen_at TIMESTAMPTZ DEFAULT now() NOT NULL,
    errors INTEGER NOT NULL,
    last_error TEXT,
    troubles JSONB NOT NULL,
    PRIMARY KEY (id)
);

CREATE TABLE history (
    job_id BIGINT NOT NULL,
    index INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    id BIGINT NOT NULL,
    machine_id INTEGER NOT NULL,
    state TEXT NOT NULL,
    placed_at TIMESTAMPTZ NOT NULL,
    started_at TIMESTAMPTZ,
    ended_at TIMESTAMPTZ NOT NULL,
    exit_code INTEGER,
    reason TEXT,
    message TEXT,
    cpu_seconds DOUBLE PRECISION,
    memory_peak_bytes BIGINT,
    PRIMARY KEY (job_id, index, attempt)
);
CREATE INDEX history_ended ON history (ended_at);

CREATE TABLE log_tail (
    attempt_id BIGINT NOT NULL,
    stream TEXT NOT NULL,
    start BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (attempt_id, stream)
);

CREATE TABLE ledger (
    at TIMESTAMPTZ DEFAULT now() NOT NULL,
    scheduler TEXT NOT NULL,
    job_id BIGINT NOT NULL,
    claims INTEGER NOT NULL,
    placed INTEGER NOT NULL,
    rejections JSONB,
    evicted INTEGER,
    decide_seconds DOUBLE PRECISION NOT NULL,
    snapshot_age_seconds DOUBLE PRECISION NOT NULL,
    wait_seconds DOUBLE PRECISION,
    placed_seconds DOUBLE PRECISION,
    repaired INTEGER,
    repair_seconds DOUBLE PRECISION
);
CREATE INDEX ledger_at ON ledger (at);

CREATE TABLE action (
    at TIMESTAMPTZ DEFAULT now() NOT NULL,
    actor TEXT NOT NULL,
    team TEXT,
    kind TEXT NOT NULL,
    job TEXT,
    run INTEGER,
    machine TEXT,
    detail TEXT
);
CREATE INDEX action_at ON action (at);

CREATE TABLE sample (
    at TIMESTAMPTZ NOT NULL,
    levels JSONB NOT NULL,
    backlogs JSONB NOT NULL,
    totals JSONB NOT NULL,
    PRIMARY KEY (at)
);

CREATE UNLOGGED TABLE collision (
    at TIMESTAMPTZ DEFAULT now() NOT NULL,
    loser TEXT NOT NULL,
    winner TEXT,
    machine_id INTEGER NOT NULL,
    claims INTEGER NOT NULL
);
CREATE INDEX collision_at ON collision (at);

CREATE SEQUENCE placement_serial CACHE 100;

CREATE SEQUENCE port_serial;

-- While one job has most of the rows, the planner would scan them all for each other job.
ALTER TABLE placement ALTER job_id SET (n_distinct = -0.01);
ALTER TABLE task ALTER job_id SET (n_distinct = -0.01);
ALTER TABLE history ALTER job_id SET (n_distinct = -0.01);

INSERT INTO change_horizon VALUES (0);
INSERT INTO turn VALUES ('submit'), ('register'), ('prune');
INSERT INTO team VALUES ('default', 1, '{best-effort,batch,production,monitoring}');
"""


def upgrade() -> None:
    op.execute(_TABLES)
