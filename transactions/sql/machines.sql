-- Machines coming and going. A name keeps its row, so its version never starts again.

-- Returns the machines that were registered. A name that a live agent holds stays that agent's.
CREATE FUNCTION register_machines(given jsonb) RETURNS SETOF machine LANGUAGE plpgsql AS $$
DECLARE
    registered machine[];
    ids int[];
BEGIN
    -- New names have no row to lock in id order, so registrations take turns.
    PERFORM take_turn('register');
    PERFORM lock_machines(ARRAY(
        SELECT id FROM machine JOIN jsonb_to_recordset(given) AS named (name text) USING (name)
    ));
    WITH written AS (
        INSERT INTO machine AS old (
            name, agent_id, kind, labels, address, cpu_millis, memory_bytes, counters,
            counters_free, cpu_ceiling_millis, memory_ceiling_bytes, capabilities
        )
        SELECT DISTINCT ON (name) name, agent_id, kind, labels, address, cpu_millis, memory_bytes,
               counters, counters, cpu_millis, memory_bytes, capabilities
        FROM jsonb_populate_recordset(NULL::machine, given)
        ON CONFLICT (name) DO UPDATE
        SET agent_id = excluded.agent_id, kind = excluded.kind, labels = excluded.labels,
            cpu_millis = excluded.cpu_millis, memory_bytes = excluded.memory_bytes,
            address = excluded.address, counters = excluded.counters,
            capabilities = excluded.capabilities,
            described_at = CASE
                WHEN (old.labels, old.cpu_millis, old.memory_bytes, old.kind)
                   = (excluded.labels, excluded.cpu_millis, excluded.memory_bytes, excluded.kind)
                 AND old.capabilities <@ excluded.capabilities
                THEN old.described_at ELSE clock_timestamp() END,
            shrank = true,  -- until the recount below finds otherwise
            state = 'ready', problem = NULL, version = old.version + 1,
            state_since = CASE WHEN old.state = 'ready' THEN old.state_since ELSE now() END
        -- What was on a lost machine may be ending just now, so it cannot be taken back.
        WHERE CASE WHEN old.state IN ('lost', 'removed')
                   THEN NOT EXISTS (SELECT FROM placement WHERE machine_id = old.id)
                   ELSE old.agent_id = excluded.agent_id END
        RETURNING old AS row, id
    )
    SELECT array_agg(written.row), array_agg(id) INTO registered, ids FROM written;
    PERFORM recount_machines(ARRAY(SELECT id FROM unnest(registered) WHERE shrank));

    INSERT INTO heartbeat (machine_id)
    SELECT id FROM unnest(registered) WHERE kind <> 'passive' ORDER BY id
    ON CONFLICT (machine_id) DO UPDATE SET seen_at = now();
    PERFORM log_change('{}', ids, describes => true), pg_notify('cellsched_work', '');
    RETURN QUERY SELECT * FROM unnest(registered);
END $$;

-- From here on no claim lands on them. One that is 'away' keeps its placements. Those of one that
-- is 'lost' or 'removed' are ended afterwards, in a transaction that can lock the jobs first.
CREATE FUNCTION withdraw_machines(ids int[], new_state text) RETURNS SETOF text
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM lock_machines(ids), log_change('{}', ids, describes => true);
    RETURN QUERY
    UPDATE machine
    SET state = new_state, state_since = now(), problem = NULL, version = version + 1
    WHERE id = ANY (ids) AND (state <> new_state OR problem IS NOT NULL)
      AND (new_state <> 'away' OR state IN ('ready', 'away'))
    RETURNING name;
END $$;

-- A machine with a problem is 'away', so it keeps its tasks and takes no more. Null ends that.
CREATE FUNCTION set_machine_problem(target int, description text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE machine
    SET problem = description, state = CASE WHEN description IS NULL THEN 'ready' ELSE 'away' END,
        state_since = now(), version = version + 1
    WHERE id = target AND problem IS DISTINCT FROM description
      AND (state = 'ready' OR problem IS NOT NULL);
    IF FOUND THEN
        PERFORM log_change('{}', ARRAY[target], describes => true), pg_notify('cellsched_work', '');
    END IF;
END $$;

CREATE FUNCTION expire_leases(lease interval) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    silent int[];
    unknown int[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE seen_at < now() - lease),
           array_agg(id ORDER BY id) FILTER (WHERE seen_at IS NULL)
    INTO silent, unknown
    FROM machine LEFT JOIN heartbeat ON machine_id = id
    WHERE state IN ('ready', 'away') AND kind <> 'passive';

    IF silent IS NOT NULL THEN
        -- Under these locks, a renewal either is seen here or sees that the machine is lost.
        PERFORM lock_machines(silent);
        RETURN QUERY SELECT withdraw_machines(ARRAY(
            SELECT machine_id FROM heartbeat
            WHERE machine_id = ANY (silent) AND seen_at < now() - lease
            ORDER BY machine_id FOR UPDATE
        ), 'lost');
    ELSE
        -- A crash or a failover empties the unlogged heartbeats. That starts each lease afresh.
        INSERT INTO heartbeat (machine_id) SELECT unnest(unknown) ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- Returns those of the machines whose lease cannot be renewed, since they have been given up.
CREATE FUNCTION record_heartbeats(given jsonb) RETURNS SETOF int LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO heartbeat (machine_id, host_usage, attempt_usage, attempt_peaks, attempt_problems)
    SELECT machine_id, host_usage, attempt_usage, attempt_peaks, attempt_problems
    FROM jsonb_populate_recordset(NULL::heartbeat, given) ORDER BY machine_id
    ON CONFLICT (machine_id) DO UPDATE
    SET seen_at = greatest(heartbeat.seen_at, now()), host_usage = excluded.host_usage,
        attempt_usage = excluded.attempt_usage, attempt_peaks = excluded.attempt_peaks,
        attempt_problems = excluded.attempt_problems;
    RETURN QUERY
    SELECT id FROM machine JOIN jsonb_to_recordset(given) AS beat (machine_id int)
    ON id = machine_id WHERE state IN ('lost', 'removed');
END $$;

-- Charges tasks what their machine estimates that they need, which is never more than they asked.
CREATE TYPE estimate AS (machine_id int, id bigint, cpu_millis bigint, memory_bytes bigint);

CREATE FUNCTION record_estimates(given jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    estimates estimate[] := ARRAY(SELECT jsonb_populate_recordset(NULL::estimate, given));
    machines int[] := ARRAY(SELECT DISTINCT machine_id FROM unnest(estimates));
    tighter int[];
BEGIN
    PERFORM lock_jobs(ARRAY(
        SELECT job_id FROM placement JOIN unnest(estimates) USING (machine_id, id)
    )), lock_machines(machines);
    WITH revised AS (
        SELECT job_id, index, id,
               cpu_used_millis AS cpu_before, memory_used_bytes AS memory_before,
               least(placement.cpu_millis, greatest(estimate.cpu_millis, 1)) AS cpu,
               least(placement.memory_bytes, greatest(estimate.memory_bytes, 1)) AS memory
        FROM placement JOIN unnest(estimates) AS estimate USING (machine_id, id)
        WHERE cpu_used_millis > 0 AND NOT is_alloc
    ), written AS (
        UPDATE placement SET cpu_used_millis = cpu, memory_used_bytes = memory, is_estimated = true
        FROM revised
        WHERE (placement.job_id, placement.index, placement.id)
            = (revised.job_id, revised.index, revised.id)
        RETURNING machine_id, cpu > cpu_before OR memory > memory_before AS grew
    )
    SELECT array_agg(machine_id) INTO tighter FROM written WHERE grew;
    UPDATE machine SET version = version + 1 WHERE id = ANY (tighter);
    PERFORM recount_machines(machines), log_change('{}', machines), pg_notify('cellsched_work', '');
END $$;
