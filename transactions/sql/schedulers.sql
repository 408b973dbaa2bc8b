-- What a scheduler's database role may do besides committing and reserving.

-- A granted role is one scheduler and its shadows. The cell's owner may be any.
CREATE FUNCTION admit_scheduler(name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A caller inside BEGIN must not be able to sit on the locks that it is about to take.
    PERFORM set_config('idle_in_transaction_session_timeout', '2s', true);
    IF pg_has_role(session_user, current_user, 'MEMBER') THEN
        RETURN;
    ELSIF NOT EXISTS (
        SELECT FROM scheduler_role WHERE role_name = session_user
        AND (name = scheduler OR right(name, length(scheduler) + 5) = ' of ' || scheduler || ')')
    ) THEN
        RAISE insufficient_privilege USING MESSAGE = format(
            'This role was granted scheduler "%s", not "%s"',
            (SELECT scheduler FROM scheduler_role WHERE role_name = session_user), name
        );
    END IF;
END $$;

-- Records that a replica is alive. Returns all the live replicas of its scheduler, in order.
CREATE FUNCTION announce_replica(news jsonb, silence interval) RETURNS SETOF uuid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = cellsched, pg_temp AS $$
DECLARE
    given replica := jsonb_populate_record(NULL::replica, news);
BEGIN
    PERFORM admit_scheduler(given.scheduler);
    INSERT INTO replica AS old (id, scheduler, policy, errors, last_error, troubles)
    VALUES (given.id, given.scheduler, given.policy, given.errors, given.last_error, given.troubles)
    ON CONFLICT (id) DO UPDATE
    SET seen_at = now(), errors = given.errors, last_error = given.last_error,
        troubles = given.troubles
    WHERE old.scheduler = given.scheduler;
    RETURN QUERY
    SELECT id FROM replica WHERE scheduler = given.scheduler AND seen_at > now() - silence
    ORDER BY id;
END $$;

CREATE FUNCTION record_shadow(name text, entries jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = cellsched, pg_temp AS $$
BEGIN
    PERFORM admit_scheduler(name);
    INSERT INTO ledger (
        scheduler, job_id, claims, placed, rejections, decide_seconds, snapshot_age_seconds,
        wait_seconds
    )
    SELECT name, job_id, claims, placed, (
               SELECT jsonb_object_agg(key, value::int) FROM jsonb_each(rejections)
           ), sane(decide_seconds), sane(snapshot_age_seconds), sane(wait_seconds)
    FROM jsonb_populate_recordset(NULL::ledger, entries);
END $$;

-- Every scheduler's statistics come from one query, which a NaN or an overflow would spoil.
CREATE FUNCTION sane(seconds float8) RETURNS float8 LANGUAGE sql IMMUTABLE
RETURN least(greatest(seconds, 0), 1e9);

-- Lets a role read the listed columns, and no other. Every team's scheduler has such a role, so
-- list no column that holds a command or a message, or is derived from one.
CREATE FUNCTION equip_scheduler_role(grantee text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format($grants$
        REVOKE ALL ON machine, job, task, placement, reservation, team, quota, change,
            change_horizon, alembic_version, function_version FROM %1$I;
        GRANT USAGE ON SCHEMA cellsched TO %1$I;
        GRANT EXECUTE ON FUNCTION commit_claims, reserve_room, announce_replica, record_shadow
        TO %1$I;
        GRANT SELECT (
            id, name, kind, state, state_since, version, labels, address, described_at, cpu_millis,
            memory_bytes, counters, cpu_used_millis, memory_used_bytes, cpu_production_millis,
            memory_production_bytes, counters_free, cpu_ceiling_millis, memory_ceiling_bytes,
            drain_deadline, images, shrank, capabilities
        ) ON machine TO %1$I;
        GRANT SELECT (
            id, team, name, run, version, kind, scheduler, priority, count, cpu_millis,
            memory_bytes, asks, ports, simulated, constraints, prefer, max_per, spread, gang,
            within, image_key, required_capabilities, labels, hints, retries, timeout_seconds,
            grace_seconds, next_index, requeued, pending, starting, running, retiring, succeeded,
            failed, held, submitted_at, attempted_at, placed_at, stopped_at, ended_at,
            excluded_machine_ids, priority_boost
        ) ON job TO %1$I;
        GRANT SELECT (job_id, index, state, attempts, failures, ready_at) ON task TO %1$I;
        GRANT SELECT (
            job_id, index, is_retiring, id, attempt, machine_id, cpu_millis, memory_bytes,
            cpu_used_millis, memory_used_bytes, priority, evicted_by, asks, holds, gpus, ports,
            is_alloc, alloc_id, placed_at, started_at, stop_reason
        ) ON placement TO %1$I;
        GRANT SELECT (job_id, serial, machine_ids, made_at, start_at) ON reservation TO %1$I;
        GRANT SELECT (name, weight, bands, priority_bands) ON team TO %1$I;
        GRANT SELECT (team, band, limits, free) ON quota TO %1$I;
        GRANT SELECT (xid, job_ids, machine_ids, describes_machines, sets_rules) ON change TO %1$I;
        GRANT SELECT (xid) ON change_horizon TO %1$I;
        GRANT SELECT (version_num) ON alembic_version TO %1$I;
        GRANT SELECT (digest) ON function_version TO %1$I;
    $grants$, grantee);
END $$;
