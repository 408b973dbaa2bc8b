-- What users do to jobs. Stopping a task only marks its placement: the room is freed when its
-- machine reports the exit.

CREATE FUNCTION stop_jobs(targets bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM lock_jobs(targets);
    WITH stopped AS (
        UPDATE job SET stopped_at = now(), version = version + 1, rollout_deadline = NULL,
            rollout = CASE WHEN rollout_deadline IS NULL THEN rollout END
        WHERE id = ANY (targets) AND stopped_at IS NULL AND ended_at IS NULL RETURNING id
    )
    SELECT array_agg(id) INTO targets FROM stopped;
    IF targets IS NOT NULL THEN
        PERFORM end_reservations(targets);
        PERFORM settle_jobs(targets, ARRAY(
            SELECT DISTINCT unnest(stop_tasks(id, 0, 'stopped')) FROM unnest(targets) AS id
        ));
    END IF;
END $$;

-- next_index never falls. Tasks beyond the count keep their rows, unseen, and so their attempt
-- numbers; and scaling up again cannot start a copy of one that is still stopping.
CREATE FUNCTION scale_job(target bigint, new_count int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM lock_jobs(ARRAY[target]);
    UPDATE job
    SET count = new_count, version = version + 1,
        requeued = (
            SELECT count(*) FROM task
            WHERE job_id = target AND index < new_count AND state <> 'failed'
        )
    WHERE id = target AND stopped_at IS NULL AND ended_at IS NULL AND NOT gang;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE job_spec SET spec = spec || jsonb_build_object('count', new_count) WHERE job_id = target;
    PERFORM end_reservations(ARRAY[target]);
    PERFORM settle_jobs(ARRAY[target], stop_tasks(target, new_count, 'scaled'));
    RETURN true;
END $$;

-- Equal for specs whose tasks need no restart to go from one to the other.
CREATE FUNCTION revision_of(spec jsonb, run_as text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended((spec - '{count,labels,update}'::text[])::text || run_as, 0);

-- The columns of `job` that a spec gives. A stored spec leaves out the keys that have no value.
CREATE FUNCTION job_columns(spec jsonb, run_as text) RETURNS job LANGUAGE sql STABLE
RETURN jsonb_populate_record(NULL::job, spec || (spec -> 'resources') || jsonb_build_object(
    'simulated', spec ? 'simulate_seconds', 'is_checked', spec ? 'health',
    'pace', spec -> 'update' || jsonb_build_object('at_most_once', spec -> 'at_most_once'),
    'revision', CASE WHEN spec ->> 'kind' <> 'batch' THEN revision_of(spec, run_as) END
));

CREATE TYPE submission AS (
    position int, request int, team text, name text, run_as text, replace boolean, receipt uuid,
    spec jsonb, recurs boolean, actor text, request_digest uuid, keeps_count boolean,
    -- Decided here:
    action text, run int, earlier_id bigint, held boolean
);

-- A job name that has no row yet cannot be locked, so whatever creates a run locks its team, before
-- any job. Returns the teams that it locked. `skip_locked` also skips one that has no row yet.
CREATE FUNCTION lock_teams(teams text[], skip_locked boolean DEFAULT false) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    lock_names text[] := ARRAY(SELECT 'submit/' || team FROM unnest(teams) AS team ORDER BY 1);
BEGIN
    IF skip_locked THEN
        RETURN ARRAY(
            SELECT substr(name, length('submit/') + 1) FROM turn WHERE name = ANY (lock_names)
            FOR UPDATE SKIP LOCKED
        );
    END IF;
    IF (SELECT count(*) FROM turn WHERE name = ANY (lock_names)) < cardinality(lock_names) THEN
        PERFORM FROM turn WHERE name = 'submit' FOR SHARE;  -- excludes lock_all_teams
        INSERT INTO turn SELECT unnest(lock_names) ON CONFLICT DO NOTHING;
    END IF;
    PERFORM FROM turn WHERE name = ANY (lock_names) ORDER BY name FOR UPDATE;
    RETURN teams;
END $$;

CREATE FUNCTION lock_all_teams() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM take_turn('submit');
    PERFORM FROM turn WHERE starts_with(name, 'submit/') ORDER BY name FOR UPDATE;
END $$;

-- Takes the jobs of many requests, no name twice, and says what became of each. A request with a
-- job that is 'locked', 'refused', 'recurring' or 'key_reused' changes nothing.
CREATE FUNCTION submit_jobs(given jsonb, skip_locked boolean DEFAULT false)
RETURNS TABLE (run_number int, outcome text) LANGUAGE plpgsql AS $$
DECLARE
    entries submission[] := ARRAY(SELECT jsonb_populate_recordset(NULL::submission, given));
    teams text[] := lock_teams(ARRAY(SELECT DISTINCT team FROM unnest(entries)), skip_locked);
    accepted submission[];
    entry submission;
    created bigint[];
    schedulers text[];
BEGIN
    PERFORM lock_jobs(ARRAY(
        SELECT id FROM unnest(entries) AS e, LATERAL (
            SELECT id FROM job WHERE (team, name) = (e.team, e.name) AND ended_at IS NULL OFFSET 0
        ) AS active
        WHERE e.team = ANY (teams)
    ));

    entries := ARRAY(
        SELECT (
            position, request, e.team, e.name, e.run_as, replace, e.receipt,
            CASE WHEN keeps_count AND verdict.action = 'updated'
                 THEN e.spec || jsonb_build_object('count', latest.count) ELSE e.spec END,
            recurs, actor, e.request_digest, keeps_count, verdict.action,
            CASE WHEN verdict.action IN ('created', 'replaced') THEN coalesce(latest.run, 0) + 1
                 ELSE coalesce(resent.run, latest.run) END,
            latest.id,
            -- A successor must not meet the ports and files of a run that is still exiting.
            e.spec ? 'after' OR latest.id IS NOT NULL AND (
                SELECT coalesce(sum(starting + running + retiring), 0) > 0
                FROM job WHERE (team, name) = (e.team, e.name) AND ended_at IS NULL
            )
        )::submission
        FROM unnest(entries) AS e
        LEFT JOIN LATERAL (
            SELECT id, run, kind, gang, within, rollout, revision, count, labels, pace,
                   stopped_at IS NULL AND ended_at IS NULL AS active
            FROM job WHERE (team, name) = (e.team, e.name) ORDER BY run DESC LIMIT 1
        ) AS latest ON true,
        LATERAL (
            SELECT CASE WHEN latest.id IS NOT NULL THEN (
                SELECT run FROM job
                WHERE id = (SELECT job_id FROM job_spec WHERE receipt = e.receipt)
            ) END OFFSET 0
        ) AS resent (run),
        LATERAL (
            SELECT CASE
                WHEN e.team <> ALL (teams) THEN 'locked'
                WHEN resent.run IS NOT NULL THEN CASE WHEN e.request_digest <> (
                    SELECT request_digest FROM job_spec WHERE receipt = e.receipt
                ) THEN 'key_reused' ELSE 'resent' END
                WHEN NOT (recurs OR replace) AND (
                    SELECT true FROM recurrence WHERE (team, name) = (e.team, e.name)
                ) THEN 'recurring'
                WHEN latest.active IS NOT TRUE THEN 'created'
                WHEN replace THEN 'replaced'
                WHEN latest.kind = 'batch' OR e.spec ->> 'kind' <> latest.kind THEN 'refused'
                WHEN latest.rollout IS DISTINCT FROM 'paused' AND (
                    SELECT (revision, labels, pace) = (latest.revision, latest.labels, latest.pace)
                       AND (count = latest.count OR keeps_count)
                    FROM job_columns(e.spec, e.run_as)
                ) THEN 'unchanged'
                WHEN latest.gang OR e.spec -> 'gang' = 'true'
                    OR latest.within IS DISTINCT FROM e.spec ->> 'within' THEN 'refused'
                ELSE 'updated'
            END OFFSET 0
        ) AS verdict (action)
    );
    accepted := ARRAY(
        SELECT e FROM unnest(entries) AS e
        WHERE request NOT IN (
            SELECT request FROM unnest(entries)
            WHERE action IN ('locked', 'refused', 'recurring', 'key_reused')
        )
    );

    IF EXISTS (SELECT FROM recurrence) THEN
        PERFORM unschedule(team, array_agg(name)) FROM unnest(accepted)
        WHERE recurs IS NOT TRUE AND action <> 'resent' GROUP BY team;
    END IF;
    PERFORM stop_jobs(array_agg(earlier_id)) FROM unnest(accepted)
    WHERE action = 'replaced' HAVING count(*) > 0;
    FOR entry IN SELECT * FROM unnest(accepted) WHERE action = 'updated' LOOP
        PERFORM update_service(entry.earlier_id, entry.spec, entry.run_as, 'rolling');
        INSERT INTO action (actor, team, kind, job, run)
        VALUES (entry.actor, entry.team, 'update', entry.name, entry.run);
    END LOOP;

    WITH fresh AS MATERIALIZED (
        SELECT e.*, nextval('job_id_seq') AS id
        FROM unnest(accepted) AS e WHERE action IN ('created', 'replaced') ORDER BY position
    ), specs AS (
        INSERT INTO job_spec (job_id, spec, run_as, receipt, request_digest, actor)
        SELECT id, spec, run_as, receipt, request_digest, actor FROM fresh
    ), queued AS (
        INSERT INTO release_queue SELECT id, true FROM fresh WHERE held
    ), jobs AS (
        INSERT INTO job (
            id, team, name, run, held, kind, scheduler, priority, count, cpu_millis, memory_bytes,
            asks, ports, simulated, constraints, prefer, max_per, spread, gang, within, labels,
            hints, retries, timeout_seconds, grace_seconds, image_key, revision, is_checked, pace,
            required_capabilities, priority_boost
        ) OVERRIDING SYSTEM VALUE
        SELECT fresh.id, fresh.team, fresh.name, fresh.run, fresh.held, kind, scheduler,
               priority - boost, count, cpu_millis, memory_bytes, asks, ports, simulated,
               constraints, prefer, max_per, spread, gang, within, labels, hints, retries,
               timeout_seconds, grace_seconds, image_key, revision, is_checked, pace,
               required_capabilities, boost
        FROM fresh, job_columns(spec, run_as), LATERAL (
            -- Most jobs have their band's default, and a function call for each would show.
            SELECT CASE WHEN priority % 100 = 0 THEN 0
                        ELSE get_priority_boost(fresh.team, priority) END
        ) AS granted (boost)
        RETURNING id, scheduler
    )
    SELECT array_agg(id), array_agg(DISTINCT scheduler) INTO created, schedulers FROM jobs;
    PERFORM log_change(created, '{}');
    PERFORM pg_notify('cellsched_work', scheduler) FROM unnest(schedulers) AS scheduler;

    RETURN QUERY SELECT run, action FROM unnest(entries) ORDER BY position;
END $$;
