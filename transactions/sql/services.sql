-- Replacing a service's tasks while it serves. server/steering.py decides; these write it down.
--
-- A task that is to be replaced before it stops "retires": its placement runs on, no longer counted
-- as the task's, and the task waits to be placed again.

-- What a rollback returns to. After a rollback `previous` is what runs again, and then it is
-- the spec before that.
CREATE FUNCTION spec_before(previous jsonb, service job) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (service).rollout IN ('rolling', 'paused')
              OR (service).revision <> revision_of(previous -> 'spec', previous ->> 'run_as')
            THEN previous ELSE nullif(previous -> 'earlier', 'null') END;

-- Gives a locked service a new spec. `stage` is 'rolling', or 'rolling_back'.
CREATE FUNCTION update_service(target bigint, new_spec jsonb, new_run_as text, stage text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    given job := job_columns(new_spec, new_run_as);
    before job := (SELECT job FROM job WHERE id = target);
    was_good boolean := before.rollout IS NULL OR before.rollout NOT IN ('rolling', 'paused');
    boost int := get_priority_boost(before.team, given.priority);
    unstarted int[];
BEGIN
    IF given.revision <> before.revision AND was_good THEN
        UPDATE job_spec SET previous = jsonb_build_object(
            'spec', spec, 'run_as', run_as, 'earlier', spec_before(previous, before) - 'earlier'
        ) WHERE job_id = target;
    END IF;
    IF given.revision <> before.revision OR before.rollout = 'paused' OR stage = 'rolling_back' THEN
        UPDATE job
        SET rollout = stage, rollout_note = NULL,
            failed_attempt_count = 0, excluded_machine_ids = NULL,
            rollout_tasks
                = greatest(running + retiring, CASE WHEN NOT was_good THEN rollout_tasks END),
            rollout_deadline = now() + (given.pace -> 'deadline_seconds')::float8 * interval '1s'
        WHERE id = target;
        UPDATE task SET state = 'pending', failures = 0, failed_machine_ids = NULL
        WHERE job_id = target;
        DELETE FROM machine_failure WHERE job_id = target;
        -- They would be started from the new spec, in room that was sized for the old.
        WITH marked AS (
            UPDATE placement SET stop_reason = 'updated'
            WHERE job_id = target AND revision <> given.revision
              AND started_at IS NULL AND stop_reason IS NULL
            RETURNING machine_id
        )
        SELECT array_agg(DISTINCT machine_id) INTO unstarted FROM marked;
        PERFORM log_change('{}', unstarted);
    ELSIF before.rollout = 'rolled_back' THEN
        UPDATE job SET rollout = NULL, rollout_note = NULL WHERE id = target;
    END IF;
    UPDATE job_spec SET spec = new_spec, run_as = new_run_as WHERE job_id = target;
    UPDATE job
    SET scheduler = given.scheduler, priority = given.priority - boost, priority_boost = boost,
        cpu_millis = given.cpu_millis,
        memory_bytes = given.memory_bytes, asks = given.asks, ports = given.ports,
        simulated = given.simulated, constraints = given.constraints, prefer = given.prefer,
        max_per = given.max_per, spread = given.spread, within = given.within,
        image_key = given.image_key, labels = given.labels, hints = given.hints,
        retries = given.retries, timeout_seconds = given.timeout_seconds,
        grace_seconds = given.grace_seconds, revision = given.revision, pace = given.pace,
        is_checked = given.is_checked, required_capabilities = given.required_capabilities
    WHERE id = target;
    PERFORM scale_job(target, given.count);
END $$;

-- Returns to the last spec that was fully rolled out, at the present count. False if there is none.
-- A repeated call finds another revision than `from_revision`, and changes nothing.
CREATE FUNCTION roll_back_service(target bigint, from_revision bigint, note text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    service job;
    fallback jsonb;
BEGIN
    PERFORM lock_jobs(ARRAY[target]);
    SELECT * INTO service FROM job WHERE id = target AND stopped_at IS NULL;
    IF service.rollout = 'rolling_back'
        OR service.rollout = 'rolled_back' AND service.revision <> from_revision
    THEN
        RETURN true;
    END IF;
    SELECT spec_before(previous, service) INTO fallback FROM job_spec WHERE job_id = service.id;
    IF fallback IS NULL OR service.revision <> from_revision THEN
        RETURN false;
    END IF;
    PERFORM update_service(
        target, fallback -> 'spec' || jsonb_build_object('count', service.count),
        fallback ->> 'run_as', 'rolling_back'
    );
    -- This forgets the spec that is being rolled back.
    UPDATE job_spec SET previous = fallback WHERE job_id = target;
    UPDATE job SET rollout_note = note WHERE id = target;
    RETURN true;
END $$;

-- Each array holds ids of placements of one locked service.
CREATE FUNCTION replace_tasks(
    target bigint, to_withdraw bigint[], to_stop bigint[], to_retire bigint[], to_reinstate bigint[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    machines int[];
BEGIN
    UPDATE placement SET withdrawn_at = now() WHERE job_id = target AND id = ANY (to_withdraw);
    WITH marked AS (
        UPDATE placement
        SET stop_reason = CASE WHEN drain_deadline IS NULL THEN 'updated' ELSE 'drained' END
        FROM machine
        WHERE job_id = target AND placement.id = ANY (to_stop) AND machine.id = machine_id
        RETURNING machine_id
    )
    SELECT array_agg(DISTINCT machine_id) INTO machines FROM marked;

    WITH retired AS (
        UPDATE placement SET is_retiring = true, retired_at = now()
        WHERE job_id = target AND id = ANY (to_retire) RETURNING index, attempt
    ), requeued AS (
        INSERT INTO task (job_id, index, attempts) SELECT target, index, attempt FROM retired
    ), withdrawn AS (
        -- Only if no successor has been tried, so that attempt numbers stay in order.
        DELETE FROM task USING placement
        WHERE task.job_id = target AND placement.id = ANY (to_reinstate)
          AND (task.job_id, task.index, attempts) = (placement.job_id, placement.index, attempt)
          -- Under max_per, a later placement may have taken its share of a domain.
          AND NOT EXISTS (
              SELECT FROM placement AS later JOIN job ON job.id = later.job_id
              WHERE job.id = target AND max_per <> '{}' AND later.placed_at > placement.retired_at
          )
        RETURNING placement.id
    ), reinstated AS (
        UPDATE placement SET is_retiring = false, retired_at = NULL
        WHERE job_id = target AND id IN (SELECT id FROM withdrawn) RETURNING id
    )
    UPDATE job
    SET running = running - moved, retiring = retiring + moved, requeued = requeued + moved
    FROM (SELECT (SELECT count(*) FROM retired) - (SELECT count(*) FROM reinstated)) AS net (moved)
    WHERE id = target AND cardinality(to_withdraw || to_stop || to_retire) + abs(moved) > 0;
    IF NOT FOUND THEN
        RETURN;
    ELSIF cardinality(to_reinstate) > 0 THEN
        PERFORM end_reservations(ARRAY[target]);
    END IF;
    PERFORM settle_jobs(ARRAY[target], machines);
END $$;

-- A null deadline undrains. Returns false if there is no such machine.
CREATE FUNCTION drain_machine(machine_name text, deadline interval) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    target int := (SELECT id FROM machine WHERE name = machine_name);
    movers bigint[] := ARRAY(
        SELECT job_id FROM placement WHERE machine_id = target AND is_retiring AND deadline IS NULL
    );
BEGIN
    -- In the same transaction, or their successors would be placed on this very machine.
    PERFORM lock_jobs(movers);
    PERFORM replace_tasks(job_id, '{}', '{}', '{}', array_agg(id)) FROM placement
    WHERE machine_id = target AND job_id = ANY (movers) AND is_retiring
      AND withdrawn_at IS NULL AND stop_reason IS NULL
    GROUP BY job_id;

    UPDATE machine SET drain_deadline = now() + deadline, version = version + 1
    WHERE name = machine_name AND state <> 'removed' RETURNING id INTO target;
    IF target IS NOT NULL THEN
        PERFORM log_change('{}', ARRAY[target], describes => true), pg_notify('cellsched_work', '');
    END IF;
    RETURN target IS NOT NULL;
END $$;

-- Stops whatever is still on a machine at its drain's deadline.
CREATE FUNCTION enforce_drains() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    overdue int[] := ARRAY(SELECT id FROM machine WHERE drain_deadline <= now());
    jobs bigint[] := ARRAY(
        SELECT DISTINCT job_id FROM placement
        WHERE machine_id = ANY (overdue) AND stop_reason IS NULL
    );
BEGIN
    IF cardinality(jobs) > 0 THEN
        PERFORM lock_jobs(jobs);
        UPDATE placement SET stop_reason = 'drained'
        WHERE machine_id = ANY (overdue) AND job_id = ANY (jobs) AND stop_reason IS NULL;
        PERFORM log_change('{}', stop_tasks(id, 0, 'gang')) FROM job WHERE id = ANY (jobs) AND gang;
        PERFORM settle_jobs(jobs, overdue);
    END IF;
    -- A task that was already stopping keeps its reason, but its agent must now limit its grace.
    PERFORM log_change('{}', ARRAY(
        SELECT DISTINCT machine_id FROM placement
        WHERE machine_id = ANY (overdue) AND stop_reason <> 'drained' AND evicted_by IS NULL
    ));
END $$;
