"""What scheduling decides on: machines, jobs, placements and the rules of sharing."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Computed,
    Double,
    Identity,
    Index,
    Integer,
    Interval,
    Sequence,
    Table,
    Text,
    UniqueConstraint,
    Uuid,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from cellsched.cellstate.store.tables.columns import (
    Time,
    hot,
    key,
    metadata,
    never_negative,
    required,
)

DISCOVERABLE = "ended_at IS NULL AND (kind = 'service' OR gang OR ports <> '{}')"

machine = Table(
    "machine",
    metadata,
    Column("id", Integer, Identity(always=True), primary_key=True),
    required("name", Text),
    required("agent_id", Text),
    required("kind", Text),  # real, fake or passive
    required("state", Text, "'ready'"),  # ready, away, lost or removed
    Column("problem", Text),  # why it is away although its agent is connected
    required("state_since", Time, "now()"),
    # Rises with every change that could spoil a plan, so not when room is freed.
    required("version", BigInteger, "1"),
    required("labels", JSONB),
    required("address", Text),
    required("described_at", Time, "now()"),  # when its labels or capacity last changed
    required("cpu_millis", BigInteger),
    required("memory_bytes", BigInteger),
    required("counters", JSONB),  # disk, each GPU device, and whatever its agent declared
    # What its placements are charged, which reclamation lowers.
    required("cpu_used_millis", BigInteger, "0"),
    required("memory_used_bytes", BigInteger, "0"),
    # What its production placements asked for, which nothing lowers.
    required("cpu_production_millis", BigInteger, "0"),
    required("memory_production_bytes", BigInteger, "0"),
    required("counters_free", JSONB, "'{}'"),  # with the ports that are held
    # The capacity, or the use while that is above it: the machine shrank, or its tasks grew.
    required("cpu_ceiling_millis", BigInteger),
    required("memory_ceiling_bytes", BigInteger),
    Column("drain_deadline", Time),  # while it has one, it takes no task
    required("images", JSONB, "'{}'"),  # those that it has unpacked, in the form of labels
    required("shrank", Boolean, "false"),  # and has yet to hold production or its counters again
    required("capabilities", ARRAY(Text), "'{}'"),  # see stored_spec.py
    UniqueConstraint("name", name="one_machine_per_name"),
    CheckConstraint("cpu_used_millis BETWEEN 0 AND cpu_ceiling_millis", "cpu_within_capacity"),
    CheckConstraint(
        "memory_used_bytes BETWEEN 0 AND memory_ceiling_bytes", "memory_within_capacity"
    ),
    CheckConstraint(
        "shrank OR cpu_production_millis <= cpu_millis AND memory_production_bytes <= memory_bytes",
        "production_never_oversold",
    ),
    CheckConstraint(never_negative("counters_free"), "counters_and_ports_within_capacity"),
    Index("machine_draining", "id", postgresql_where=text("drain_deadline IS NOT NULL")),
    Index("machine_absent", "id", postgresql_where=text("state IN ('lost', 'removed')")),
    postgresql_with=hot(50),
)

# One run of a job: all that a scheduler may know of it. Tasks from next_index on have no row.
job = Table(
    "job",
    metadata,
    Column("id", BigInteger, Identity(always=True), primary_key=True),
    required("team", Text),
    required("name", Text),
    required("run", Integer),
    # Rises when the job is updated, scaled or stopped.
    required("version", Integer, "1"),
    required("kind", Text),
    required("scheduler", Text),
    required("priority", Integer),  # as it counts between teams
    required("priority_boost", Integer, "0"),  # the rest, which counts only within its team
    required("count", Integer),
    required("cpu_millis", BigInteger),
    required("memory_bytes", BigInteger),
    Column("asks", JSONB),  # beyond CPU and memory: gpu, disk, counters and ports
    required("ports", JSONB),
    required("simulated", Boolean),
    required("constraints", JSONB),
    required("prefer", JSONB),
    required("max_per", JSONB),
    Column("spread", Text),
    required("gang", Boolean),
    Column("within", Text),
    Column("image_key", Text),
    Column("required_capabilities", ARRAY(Text)),  # null for none
    Column("after_ids", ARRAY(BigInteger)),
    Column("failed_dependency", Text),  # its name; the run counts as stopped, and shows as failed
    # Of a service or an alloc.
    Column("revision", BigInteger),
    required("is_checked", Boolean),  # it has a health check
    Column("pace", JSONB),  # its `update` settings
    Column("rollout", Text),  # rolling, done, paused, rolling_back or rolled_back
    Column("rollout_deadline", Time),
    Column("rollout_tasks", Integer),  # how many ran when it began
    Column("rollout_note", Text),  # why it failed
    required("retiring", Integer, "0"),  # placements that run on until their successors do
    required("labels", JSONB),
    required("hints", JSONB),
    required("retries", Integer),
    Column("timeout_seconds", Double),
    required("grace_seconds", Double),
    required("next_index", Integer, "0"),
    required("requeued", Integer, "0"),  # its rows in `task` below `count` that are not failed
    required("starting", Integer, "0"),
    required("running", Integer, "0"),
    required("succeeded", Integer, "0"),
    required("failed", Integer, "0"),
    required("overlap_count", Integer, "0"),  # late successes whose task had been placed again
    required("failed_attempt_count", BigInteger, "0"),
    Column("excluded_machine_ids", ARRAY(Integer)),  # see exclusions.sql; null for none
    required("held", Boolean, "false"),  # for its dependencies, or an earlier run's tasks
    Column("rendezvous", JSONB),  # of a gang's present attempt: its peers and its leader's ports
    Column("cpu_peak_millis", BigInteger),  # over its ended attempts
    Column("memory_peak_bytes", BigInteger),
    required("submitted_at", Time, "now()"),
    Column("attempted_at", Time),
    Column("placed_at", Time),
    Column("stopped_at", Time),
    Column("ended_at", Time),
    Column(
        "pending",
        Integer,
        Computed(
            "CASE WHEN stopped_at IS NULL THEN greatest(count - next_index, 0) + requeued"
            " ELSE 0 END",
            persisted=True,
        ),
        nullable=False,
    ),
    UniqueConstraint("team", "name", "run", name="one_job_per_run"),
    CheckConstraint(
        "least(requeued, starting, running, succeeded, failed) >= 0", "counters_not_negative"
    ),
    Index("job_active", "team", "name", postgresql_where=text("ended_at IS NULL")),
    Index("job_ended", "ended_at", postgresql_where=text("ended_at IS NOT NULL")),
    Index("job_held", "id", postgresql_where=text("held")),
    Index(
        "job_after",
        "after_ids",
        postgresql_using="gin",
        postgresql_with={"fastupdate": "off"},  # or each lookup would scan the recent inserts
        postgresql_where=text("after_ids IS NOT NULL"),
    ),
    Index("job_rolling", "id", postgresql_where=text("rollout_deadline IS NOT NULL")),
    Index("job_found", "team", postgresql_where=text(DISCOVERABLE)),
    # Its second condition is always true. It keeps plans made on an empty table from choosing it.
    Index("job_priority", "priority", postgresql_where=text("ended_at IS NULL AND priority >= 0")),
    Index("job_guest", "team", postgresql_where=text("within IS NOT NULL AND ended_at IS NULL")),
    postgresql_with=hot(70),
)

# What schedulers must not read: the command and its environment.
job_spec = Table(
    "job_spec",
    metadata,
    key("job_id", BigInteger),
    required("spec", JSONB),
    required("run_as", Text),
    required("actor", Text),  # who submitted the run
    Column("previous", JSONB),  # the spec and run_as that a rollback returns to
    Column("receipt", Uuid),  # recognises a submission that is sent again
    Column("request_digest", Uuid),  # of that submission's content
    Index("job_spec_receipt", "receipt", unique=True, postgresql_where=text("receipt IS NOT NULL")),
)

# A job that runs on a schedule: its own, or that of the `cron` job which it comes after.
recurrence = Table(
    "recurrence",
    metadata,
    key("team", Text),
    key("name", Text),
    required("root", Text),
    required("spec", JSONB),
    required("run_as", Text),
    required("actor", Text),
    required("submitted_at", Time, "now()"),
    Column("next_at", Time),  # of a root
    Column("skipped_at", Time),  # of a root: the last firing that found a run still active
    Index("recurrence_due", "next_at"),
)

# The exceptions: tasks below next_index that are neither placed nor succeeded.
task = Table(
    "task",
    metadata,
    key("job_id", BigInteger),
    key("index", Integer),
    required("state", Text, "'pending'"),  # pending, backoff or failed
    required("attempts", Integer, "0"),
    required("failures", Integer, "0"),
    Column("failed_machine_ids", ARRAY(Integer)),  # of its last few failed attempts
    Column("ready_at", Time),
    Column("exit_code", Integer),
    Column("reason", Text),
    Column("message", Text),
    Index("task_backoff", "ready_at", postgresql_where=text("state = 'backoff'")),
    postgresql_with=hot(100),
)

placement_serial = Sequence("placement_serial", metadata=metadata, cache=100)

port_serial = Sequence("port_serial", metadata=metadata)

# A live attempt. It lasts until its machine reports that every process has gone.
placement = Table(
    "placement",
    metadata,
    key("job_id", BigInteger),
    key("index", Integer),
    Column("is_retiring", Boolean, primary_key=True, server_default=text("false")),
    required("id", BigInteger),
    required("attempt", Integer),
    required("failures", Integer),
    Column("failed_machine_ids", ARRAY(Integer)),  # kept for its task
    required("machine_id", Integer),
    required("cpu_millis", BigInteger),
    required("memory_bytes", BigInteger),
    # What its machine is charged: the request or an estimate; 0 in an alloc, or once evicted.
    required("cpu_used_millis", BigInteger),
    required("memory_used_bytes", BigInteger),
    required("is_estimated", Boolean, "false"),
    required("priority", Integer),
    Column("evicted_by", Integer),  # a priority
    Column("asks", JSONB),
    Column("holds", JSONB),  # the machine's counters that it has: devices and ports by number
    Column("gpus", BigInteger),  # a bit for each device that it sees
    Column("ports", JSONB),
    required("is_alloc", Boolean),
    Column("alloc_id", BigInteger),  # the placement that it runs in
    required("placed_at", Time, "now()"),
    Column("started_at", Time),
    Column("revision", BigInteger),
    required("is_checked", Boolean),
    Column("healthy_at", Time),  # for a task without a health check, when it started
    Column("retired_at", Time),
    Column("withdrawn_at", Time),  # from discovery, some moments before it is told to stop
    Column("stop_reason", Text),  # stopped, scaled, updated, drained, preempted, gang or alloc
    Index(
        "placement_leaving",
        "job_id",
        postgresql_where=text("is_retiring OR withdrawn_at IS NOT NULL"),
    ),
    Index("placement_machine", "machine_id"),
    Index("placement_stopping", "job_id", postgresql_where=text("stop_reason IS NOT NULL")),
    postgresql_with=hot(70),
)
placement.primary_key.name = "one_live_placement_per_task"

# A machine on which a task of the job has recently failed.
machine_failure = Table(
    "machine_failure",
    metadata,
    key("job_id", BigInteger),
    key("machine_id", Integer),
    required("streak", Integer),  # failures since the job's last success there
    required("longest_run", Interval),
    required("failed_at", Time, "now()"),
    required("review_at", Time, "now()"),
    Column("excluded_until", Time),
    postgresql_with=hot(50),
)

# Room kept for a waiting job: for one of its tasks, or for a whole gang.
reservation = Table(
    "reservation",
    metadata,
    key("job_id", BigInteger),
    Column("serial", BigInteger, Identity(always=True), nullable=False),  # the older one wins
    required("machine_ids", ARRAY(Integer)),
    required("made_at", Time, "now()"),
    Column("start_at", Time),  # null where the tasks in its way have no timeout
)

# A team without a row has a weight of 1 and may use the two lowest bands.
team = Table(
    "team",
    metadata,
    key("name", Text),
    required("weight", Double, "1"),
    required("bands", ARRAY(Text), "'{best-effort,batch}'"),
    required("priority_bands", ARRAY(Text), "'{}'"),  # those that were granted explicitly
    required("changed_at", Time, "now()"),
)

# The row whose team and band are '*' holds the counters that the whole cell shares.
quota = Table(
    "quota",
    metadata,
    key("team", Text),
    key("band", Text),
    required("limits", JSONB),
    required("free", JSONB),
    required("shrank", Boolean),  # and is still below its use
    CheckConstraint(never_negative("free"), "within_quota"),
    postgresql_with=hot(10),
)
