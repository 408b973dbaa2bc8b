-- A machine that was declared lost may return with a batch task that succeeded meanwhile.

-- The caller has locked the jobs. A repeated report finds the exit code set, and changes nothing.
CREATE FUNCTION accept_late_successes(reports report[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    late record;
    waiting task;
    replacement placement;
    is_accepted boolean;
BEGIN
    FOR late IN
        SELECT report.*, attempt, count, job.ended_at IS NULL AS is_active
        FROM unnest(reports) AS report JOIN history USING (job_id, index, id, machine_id)
        JOIN job ON job.id = job_id AND kind = 'batch' AND NOT gang
        WHERE ended_seconds_ago IS NOT NULL AND report.reason IS NULL
          AND state = 'lost' AND history.exit_code IS NULL
    LOOP
        DELETE FROM task WHERE (job_id, index) = (late.job_id, late.index) AND late.is_active
        RETURNING * INTO waiting;
        -- As a retiring placement, it holds its resources until it exits and decides nothing.
        UPDATE placement SET is_retiring = true, stop_reason = 'superseded'
        WHERE (job_id, index) = (late.job_id, late.index) AND NOT is_retiring
        RETURNING * INTO replacement;
        is_accepted := waiting.job_id IS NOT NULL OR replacement.job_id IS NOT NULL;

        UPDATE history
        SET exit_code = 0, cpu_seconds = late.cpu_seconds,
            memory_peak_bytes = late.memory_peak_bytes,
            started_at = coalesce(started_at, seconds_ago(late.started_seconds_ago, placed_at)),
            state = CASE WHEN is_accepted THEN 'succeeded' ELSE state END,
            reason = CASE WHEN is_accepted THEN 'late' ELSE reason END,
            message = 'It succeeded while its machine was out of contact.'
        WHERE (job_id, index, attempt) = (late.job_id, late.index, late.attempt);
        UPDATE job
        SET succeeded = succeeded + is_accepted::int, version = version + 1,
            failed = failed - ((waiting.state = 'failed') IS TRUE)::int,
            requeued = requeued
                - ((waiting.state <> 'failed' AND late.index < late.count) IS TRUE)::int,
            starting = starting
                - (replacement.id IS NOT NULL AND replacement.started_at IS NULL)::int,
            running = running - (replacement.started_at IS NOT NULL)::int,
            retiring = retiring + (replacement.id IS NOT NULL)::int,
            overlap_count = overlap_count + (replacement.id IS NOT NULL OR EXISTS (
                SELECT FROM history
                WHERE (job_id, index) = (late.job_id, late.index) AND attempt > late.attempt
            ))::int
        WHERE id = late.job_id;
        PERFORM end_reservations(ARRAY[late.job_id]);
        PERFORM settle_jobs(ARRAY[late.job_id], array_remove(ARRAY[replacement.machine_id], NULL));
    END LOOP;
END $$;
