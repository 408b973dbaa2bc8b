-- Jobs that run `after` others, and running again what did not succeed.

-- A dependency that ends while a run is being submitted does not see that run, so cannot queue it.
-- Waiting for the dependencies' locks ensures that `release_held` then sees the end.
CREATE FUNCTION admit_new_held_jobs() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    submitted bigint[];
BEGIN
    WITH admitted AS (
        UPDATE release_queue SET is_new = false
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM release_queue WHERE is_new FOR UPDATE SKIP LOCKED))
        RETURNING job_id
    )
    SELECT array_agg(job_id) INTO submitted FROM admitted;
    IF submitted IS NOT NULL THEN
        PERFORM lock_jobs(ARRAY(SELECT unnest(after_ids) FROM job WHERE id = ANY (submitted)));
    END IF;
END $$;

-- Hands schedulers the runs that wait for nothing any more, and fails those that wait in vain.
CREATE FUNCTION release_held() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    candidates bigint[];
    due bigint[];
    doomed bigint[];
BEGIN
    WITH dequeued AS (
        DELETE FROM release_queue WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM release_queue WHERE NOT is_new FOR UPDATE SKIP LOCKED
        ))
        RETURNING job_id
    )
    SELECT array_agg(DISTINCT job_id) INTO candidates FROM dequeued;
    due := ARRAY(
        SELECT id FROM job
        WHERE id = ANY (candidates) AND CASE WHEN held THEN fate_of_held(job) IS NOT NULL END
    );
    IF cardinality(due) > 0 THEN
        doomed := ARRAY(SELECT id FROM held_after(ARRAY(
            SELECT id FROM job WHERE id = ANY (due) AND fate_of_held(job) <> ''
        )));
        PERFORM lock_jobs(due || doomed);
        -- Judged again under the lock, since a retry may have come in between.
        UPDATE job
        SET held = false, failed_dependency = nullif(fate_of_held(job), ''),
            stopped_at = CASE WHEN fate_of_held(job) <> '' THEN now() END
        WHERE id = ANY (due) AND held AND fate_of_held(job) IS NOT NULL;
        UPDATE job SET held = false, failed_dependency = cause, stopped_at = now()
        FROM held_after(ARRAY(
            SELECT id FROM job WHERE id = ANY (due) AND failed_dependency IS NOT NULL
        )) AS later
        WHERE job.id = later.id AND job.id = ANY (doomed);
        PERFORM settle_jobs(due || doomed);
    END IF;
END $$;

-- All that wait for these runs, however indirectly, each with the name of one that it comes after.
CREATE FUNCTION held_after(ids bigint[]) RETURNS TABLE (id bigint, cause text) LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE chain (id, name, cause) AS (
        SELECT id, name, NULL::text FROM job WHERE id = ANY (ids)
        UNION
        SELECT later.id, later.name, chain.name FROM chain, LATERAL (
            SELECT id, name, held FROM job WHERE after_ids @> ARRAY[chain.id] OFFSET 0
        ) AS later
        WHERE held
    )
    SELECT id, min(cause) FROM chain WHERE cause IS NOT NULL GROUP BY id;
END;

-- Null while it must wait, '' once it may start, or else the name of a dependency that has failed.
CREATE FUNCTION fate_of_held(waiting job) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- With `ended_at` in WHERE, stale statistics would make this scan a whole partial index.
    RETURN (
        SELECT coalesce(
            min(name)
                FILTER (WHERE ended_at IS NOT NULL AND (failed > 0 OR stopped_at IS NOT NULL)),
            CASE WHEN count(*) = count(ended_at) AND NOT EXISTS (
                SELECT FROM job
                WHERE (team, name) = (waiting.team, waiting.name) AND run < waiting.run
                  AND ended_at IS NULL
            ) THEN '' END
        )
        FROM job WHERE id = ANY (waiting.after_ids)
    );
END $$;

-- Ties new runs, which are held, to the latest run of each name in their `after`.
CREATE FUNCTION link_dependencies(owner text, names text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE job SET after_ids = ARRAY(
        SELECT (SELECT id FROM job WHERE (team, name) = (owner, wanted) ORDER BY run DESC LIMIT 1)
        FROM jsonb_array_elements_text(spec -> 'after') AS wanted
    )
    FROM job_spec
    WHERE job_id = id AND team = owner AND name = ANY (names) AND held AND after_ids IS NULL;
END $$;

-- Reopens a batch job's run, and those that failed for want of it. Returns their names.
CREATE FUNCTION retry_job(target bigint) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    reopened bigint[];
BEGIN
    -- No later run of one of these names may be created meanwhile.
    PERFORM lock_teams(ARRAY(SELECT team FROM job WHERE id = target));
    IF EXISTS (
        SELECT FROM job JOIN job AS later USING (team, name)
        WHERE job.id = target AND later.run > job.run
    ) THEN
        RETURN;
    END IF;
    reopened := ARRAY(
        WITH RECURSIVE chain (id) AS (
            SELECT target
            UNION
            SELECT job.id FROM chain JOIN job ON after_ids @> ARRAY[chain.id]
            WHERE (held OR failed_dependency IS NOT NULL) AND NOT EXISTS (
                SELECT FROM job AS later
                WHERE (later.team, later.name) = (job.team, job.name) AND later.run > job.run
            )
        )
        SELECT id FROM chain
    );
    PERFORM lock_jobs(reopened);
    UPDATE task SET state = 'pending', failures = 0 WHERE job_id = target AND state <> 'pending';
    RETURN QUERY
    UPDATE job
    SET stopped_at = NULL, ended_at = NULL, failed_dependency = NULL, failed = 0,
        requeued = (SELECT count(*) FROM task WHERE job_id = id AND index < job.count),
        after_ids = CASE WHEN id <> target OR failed_dependency IS NULL THEN after_ids END,
        held = next_index = 0, version = version + 1
    WHERE id = ANY (reopened) AND (id = target OR failed_dependency IS NOT NULL)
    RETURNING name;
    -- If it failed for want of another job, that may have had a new run since.
    PERFORM link_dependencies(team, ARRAY[name]) FROM job WHERE id = target;
    INSERT INTO release_queue SELECT unnest(reopened), true;
    PERFORM regroup_gangs(ARRAY(SELECT id FROM job WHERE id = target AND gang AND requeued > 0));
    PERFORM end_reservations(ARRAY[target]), settle_jobs(reopened);
END $$;

-- Takes jobs off their schedules, with all that run after them. Returns their names.
CREATE FUNCTION unschedule(owner text, names text[]) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    DELETE FROM recurrence WHERE team = owner AND name IN (
        WITH RECURSIVE edge AS MATERIALIZED (
            SELECT name, jsonb_array_elements_text(spec -> 'after') AS before
            FROM recurrence WHERE team = owner
        ), doomed (name) AS (
            SELECT name FROM recurrence WHERE team = owner AND name = ANY (names)
            UNION SELECT edge.name FROM doomed JOIN edge ON before = doomed.name
        )
        SELECT name FROM doomed
    ) RETURNING name;
END $$;
