-- What must happen without anyone asking. Any server may run these, as often as it likes.

-- Whether each kind of chore may have work. An idle cell is asked nothing else.
CREATE FUNCTION chores_due(
    OUT advance boolean, OUT steer boolean, OUT fire boolean, OUT relay boolean
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_draining boolean := EXISTS (
        SELECT FROM machine WHERE drain_deadline IS NOT NULL AND cpu_used_millis > 0
    );
BEGIN
    advance := is_draining
        OR EXISTS (SELECT FROM task WHERE state = 'backoff' AND ready_at <= now())
        OR EXISTS (SELECT FROM placement WHERE stop_reason IS NOT NULL)
        OR EXISTS (SELECT FROM job WHERE within IS NOT NULL AND ended_at IS NULL AND pending > 0)
        OR EXISTS (SELECT FROM machine WHERE state IN ('lost', 'removed') AND cpu_used_millis > 0)
        OR EXISTS (SELECT FROM machine_failure WHERE review_at <= now())
        OR EXISTS (SELECT FROM release_queue);
    steer := is_draining
        OR EXISTS (SELECT FROM job WHERE rollout_deadline IS NOT NULL)
        OR EXISTS (SELECT FROM placement WHERE is_retiring OR withdrawn_at IS NOT NULL);
    fire := EXISTS (SELECT FROM recurrence WHERE next_at <= now());
    relay := EXISTS (SELECT FROM log_request WHERE answer IS NULL);
END $$;

-- Ends the placements that no agent will report on: those of a machine that is gone, those told to
-- stop on a passive one, and allocs that have been told to stop and are empty.
CREATE FUNCTION end_abandoned(batch_size int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    reports jsonb;
BEGIN
    SELECT jsonb_agg(abandoned) INTO reports FROM (
        SELECT machine_id, id, job_id, index, 0 AS ended_seconds_ago, 'lost' AS reason,
               'Its machine was no longer heard from.' AS message
        FROM placement
        WHERE machine_id = ANY (ARRAY(SELECT id FROM machine WHERE state IN ('lost', 'removed')))
        UNION ALL
        SELECT machine_id, id, job_id, index, 0, 'stopped', NULL
        FROM placement AS told
        WHERE stop_reason IS NOT NULL AND CASE
            WHEN is_alloc THEN NOT EXISTS (
                SELECT FROM placement WHERE (machine_id, alloc_id) = (told.machine_id, told.id)
            )
            ELSE (SELECT kind FROM machine WHERE id = machine_id) = 'passive'
        END
        LIMIT batch_size
    ) AS abandoned;
    IF reports IS NOT NULL THEN
        PERFORM record_reports(reports);
    END IF;
    RETURN coalesce(jsonb_array_length(reports), 0);
END $$;

-- Hands schedulers the tasks whose back-off is over.
CREATE FUNCTION release_rested() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rested bigint[] := ARRAY(
        SELECT DISTINCT job_id FROM task WHERE state = 'backoff' AND ready_at <= now()
    );
BEGIN
    IF cardinality(rested) > 0 THEN
        PERFORM lock_jobs(rested);
        UPDATE task SET state = 'pending'
        WHERE job_id = ANY (rested) AND state = 'backoff' AND ready_at <= now();
        PERFORM settle_jobs(rested);
    END IF;
END $$;

CREATE FUNCTION prune_changes(retention interval) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- Stopping short of the oldest open transaction keeps current cursors clear of the horizon.
    settled bigint := pg_snapshot_xmin(pg_current_snapshot())::text::bigint;
BEGIN
    PERFORM FROM change_horizon FOR UPDATE;
    WITH future AS (
        -- Ids from beyond this point come from the cluster that a dump was taken on.
        SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint AS xid
    ), pruned AS (
        DELETE FROM change USING future
        WHERE change.xid < settled AND at <= now() - retention OR change.xid >= future.xid
        RETURNING change.xid
    )
    UPDATE change_horizon
    SET xid = greatest(
        CASE WHEN change_horizon.xid < future.xid THEN change_horizon.xid ELSE 0 END,
        (SELECT max(xid) FROM pruned WHERE xid < settled)
    )
    FROM future;
END $$;

-- An absent dependency counts as a success. So a run that did not succeed is kept while a retained
-- job refers to it, and a name's latest run while a schedule does.
CREATE FUNCTION is_dependency_needed(ended job, cutoff timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (ended.failed > 0 OR ended.stopped_at IS NOT NULL) AND EXISTS (
        SELECT FROM job WHERE after_ids @> ARRAY[ended.id] AND coalesce(ended_at > cutoff, true)
    ) OR EXISTS (
        SELECT FROM recurrence WHERE team = ended.team AND spec -> 'after' ? ended.name
    ) AND NOT EXISTS (
        SELECT FROM job WHERE (team, name) = (ended.team, ended.name) AND run > ended.run
    );
END $$;

-- Deletes up to batch_size old rows of each kind, and says whether more may be left.
CREATE FUNCTION prune_records(ledger_retention interval, history_retention interval, batch_size int)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := now() - history_retention;
    old_entries tid[] := ARRAY(
        SELECT ctid FROM ledger WHERE at <= now() - ledger_retention LIMIT batch_size
    );
    old_attempts tid[] := ARRAY(SELECT ctid FROM history WHERE ended_at <= cutoff LIMIT batch_size);
    old_jobs bigint[] := ARRAY(
        SELECT id FROM job WHERE ended_at <= cutoff AND NOT is_dependency_needed(job, cutoff)
        LIMIT batch_size
    );
BEGIN
    PERFORM FROM turn WHERE name = 'prune' FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM ledger WHERE ctid = ANY (old_entries);
    WITH pruned AS (DELETE FROM history WHERE ctid = ANY (old_attempts) RETURNING id)
    DELETE FROM log_tail WHERE attempt_id = ANY (ARRAY(SELECT id FROM pruned));
    -- One may have been retried meanwhile.
    old_jobs := ARRAY(
        SELECT id FROM job WHERE id = ANY (old_jobs) AND ended_at <= cutoff ORDER BY id FOR UPDATE
    );
    DELETE FROM task WHERE job_id = ANY (old_jobs);
    DELETE FROM job_spec WHERE job_id = ANY (old_jobs);
    DELETE FROM job WHERE id = ANY (old_jobs);
    WITH forgotten AS (
        DELETE FROM machine WHERE id IN (
            SELECT id FROM machine
            WHERE state IN ('lost', 'removed') AND state_since <= cutoff AND drain_deadline IS NULL
              AND NOT EXISTS (SELECT FROM placement WHERE machine_id = machine.id)
            FOR UPDATE SKIP LOCKED
        )
        RETURNING id
    )
    DELETE FROM heartbeat WHERE machine_id IN (SELECT id FROM forgotten);
    DELETE FROM action WHERE at <= cutoff;
    DELETE FROM log_request WHERE at < now() - interval '1 minute';
    DELETE FROM replica WHERE seen_at < now() - interval '1 hour';
    RETURN batch_size
        IN (cardinality(old_entries), cardinality(old_attempts), cardinality(old_jobs));
END $$;
