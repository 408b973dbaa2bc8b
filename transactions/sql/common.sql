-- Steps that several writes share.

-- Not an advisory lock, which any role could take and keep.
CREATE FUNCTION take_turn(purpose text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM turn WHERE name = purpose FOR UPDATE;
END $$;

CREATE FUNCTION lock_jobs(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM job WHERE id = ANY (ids) ORDER BY id FOR NO KEY UPDATE;
END $$;

CREATE FUNCTION lock_machines(ids int[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM machine WHERE id = ANY (ids) ORDER BY id FOR NO KEY UPDATE;
END $$;

CREATE FUNCTION log_change(
    jobs bigint[], machines int[], describes boolean DEFAULT false, rules boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(jobs) > 0 OR cardinality(machines) > 0 OR rules THEN
        INSERT INTO change (job_ids, machine_ids, describes_machines, sets_rules)
        VALUES (coalesce(jobs, '{}'), coalesce(machines, '{}'), describes, rules);
    END IF;
END $$;

-- Queues the held runs that come after these, or are later runs of their names.
CREATE FUNCTION queue_successors(ended_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- OFFSET 0 keeps the planner from scanning every held job. One lookup per id, since `&&` would
    -- compare each successor with all of `ended_ids`.
    INSERT INTO release_queue
    SELECT id, false FROM (
        SELECT later.* FROM unnest(ended_ids) AS ended_id, LATERAL (
            SELECT id, held FROM job WHERE after_ids @> ARRAY[ended_id] OFFSET 0
        ) AS later
        UNION
        SELECT later.* FROM job AS ended, LATERAL (
            SELECT id, held FROM job
            WHERE (team, name) = (ended.team, ended.name) AND run > ended.run OFFSET 0
        ) AS later
        WHERE ended.id = ANY (ended_ids)
    ) AS successor
    WHERE held;
    IF FOUND THEN
        PERFORM pg_notify('cellsched_upkeep', '');
    END IF;
END $$;

-- Follows any change to jobs but a commit: ends those with nothing left to do, logs the change,
-- and wakes whoever has work because of it.
CREATE FUNCTION settle_jobs(ids bigint[], machines int[] DEFAULT '{}')
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    finished bigint[];
BEGIN
    WITH ended AS (
        UPDATE job SET ended_at = now(), held = false
        WHERE id = ANY (ids) AND pending + starting + running + retiring = 0
          AND CASE WHEN ended_at IS NULL THEN kind = 'batch' OR stopped_at IS NOT NULL END
        RETURNING id
    )
    SELECT array_agg(id) INTO finished FROM ended;
    IF finished IS NOT NULL THEN
        PERFORM queue_successors(finished);
    END IF;
    PERFORM log_change(ids, machines), pg_notify('cellsched_tasks', '');
    PERFORM pg_notify('cellsched_work', scheduler)
    FROM job WHERE id = ANY (ids) AND pending > 0 GROUP BY scheduler;
END $$;

-- Tells a job's live tasks from an index on to stop, and returns their machines.
CREATE FUNCTION stop_tasks(target bigint, from_index int, reason text)
RETURNS int[] LANGUAGE plpgsql AS $$
DECLARE
    machines int[];
BEGIN
    WITH marked AS (
        UPDATE placement SET stop_reason = reason
        WHERE job_id = target AND index >= from_index AND stop_reason IS NULL
        RETURNING machine_id
    )
    SELECT array_agg(DISTINCT machine_id) INTO machines FROM marked;
    RETURN machines;
END $$;

CREATE FUNCTION band_of(priority int) RETURNS text LANGUAGE sql IMMUTABLE
RETURN ('{best-effort,batch,production,monitoring}'::text[])[priority / 100 + 1];

CREATE FUNCTION is_production(priority int) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN priority >= 200;

CREATE FUNCTION satisfies(labels jsonb, constraints jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN NOT EXISTS (
    SELECT FROM jsonb_each(constraints) AS wanted
    WHERE (wanted.value ? (labels ->> wanted.key)) IS NOT TRUE
);

-- Fake machines take only simulated jobs, and real ones only commands.
CREATE FUNCTION may_run(
    machine_kind text, labels jsonb, capabilities text[],
    simulated boolean, constraints jsonb, required_capabilities text[]
) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN simulated = (machine_kind <> 'real')
   AND (required_capabilities IS NULL OR capabilities @> required_capabilities)
   AND (constraints = '{}' OR satisfies(labels, constraints));
