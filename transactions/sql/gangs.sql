-- A gang's members run in one attempt, or not at all.

-- Keeps what members must know of each other, since one may end before another has started.
CREATE FUNCTION introduce_gangs(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE job SET rendezvous = (
        SELECT jsonb_build_object(
            'peers', jsonb_agg(address ORDER BY index),
            'leader_ports', (array_agg(placement.ports ORDER BY index))[1]
        )
        FROM placement JOIN machine ON machine.id = machine_id WHERE job_id = job.id
    ) WHERE id = ANY (ids);
END $$;

-- For locked gangs that have lost a member: stops the rest and, once all have exited, gives them
-- one fate. Members that had succeeded run again, unless the gang has failed for good.
CREATE FUNCTION regroup_gangs(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gang job;
    worst task;
BEGIN
    IF ids IS NULL THEN
        RETURN;
    END IF;
    FOR gang IN SELECT * FROM job WHERE id = ANY (ids) AND stopped_at IS NULL LOOP
        IF gang.starting + gang.running > 0 THEN
            PERFORM log_change('{}', stop_tasks(gang.id, 0, 'gang'));
            CONTINUE;
        END IF;
        -- If the cell took a member away, the others' failures are put down to that.
        SELECT * INTO worst FROM task WHERE job_id = gang.id
        ORDER BY coalesce(reason IN ('preempted', 'drained', 'lost'), false) DESC,
                 state = 'failed' DESC, state = 'backoff' DESC, failures DESC LIMIT 1;
        IF worst.state <> 'failed' THEN
            INSERT INTO task (job_id, index, reason)
            SELECT gang.id, generate_series(0, gang.count - 1), 'gang' ON CONFLICT DO NOTHING;
        END IF;
        WITH united AS (
            UPDATE task SET state = worst.state, attempts = worst.attempts,
                            failures = worst.failures, ready_at = worst.ready_at
            WHERE job_id = gang.id RETURNING state
        )
        UPDATE job SET (requeued, failed, succeeded) = (
            SELECT count(*) FILTER (WHERE state <> 'failed'),
                   count(*) FILTER (WHERE state = 'failed'), gang.count - count(*)
            FROM united
        ) WHERE id = gang.id;
    END LOOP;
END $$;
