-- What machines say of their attempts, and what becomes of a task when one ends.
--
-- A report names its attempt and its machine. One that is late, repeated or from the wrong machine
-- matches no placement and changes nothing, except as late_successes.sql says.

CREATE TYPE report AS (
    machine_id int, id bigint, job_id bigint, index int,
    started_seconds_ago float8, is_healthy boolean, ended_seconds_ago float8,
    exit_code int, reason text, message text,
    cpu_seconds float8, cpu_peak_millis bigint, memory_peak_bytes bigint
);

CREATE FUNCTION seconds_ago(seconds float8, not_before timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN seconds IS NOT NULL THEN greatest(now() - seconds * interval '1s', not_before) END;

-- 1 s after the first failure, doubling up to 5 minutes.
CREATE FUNCTION restart_delay(failures int) RETURNS interval LANGUAGE sql IMMUTABLE
RETURN least(2 ^ least(failures - 1, 9), 300) * interval '1s';

CREATE FUNCTION record_reports(given jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    reports report[];
    jobs bigint[];
    machines int[];
    quotas jsonb;
    holders int[];
    gangs bigint[];
    reported_end_count int;
    end_count int;
    outcomes history[];
    any_ended boolean;
    any_healthy boolean;
BEGIN
    SELECT array_agg(report), array_agg(DISTINCT job_id),
           array_agg(DISTINCT machine_id) FILTER (WHERE ended_seconds_ago IS NOT NULL),
           bool_or(is_healthy), count(ended_seconds_ago)
    INTO reports, jobs, machines, any_healthy, reported_end_count
    FROM (
        SELECT DISTINCT ON (id, machine_id) * FROM jsonb_populate_recordset(NULL::report, given)
        ORDER BY id, machine_id, ended_seconds_ago NULLS LAST, is_healthy DESC
    ) AS report;
    PERFORM lock_jobs(jobs), lock_machines(machines);
    quotas := CASE WHEN machines IS NOT NULL THEN lock_quotas(jobs) END;
    IF quotas IS NOT NULL THEN
        PERFORM store_quotas(tally_quotas(quotas, ARRAY(
            SELECT placement
            FROM placement JOIN unnest(reports) USING (job_id, index, id, machine_id)
            WHERE ended_seconds_ago IS NOT NULL
        ), -1));
    END IF;

    WITH started AS (
        UPDATE placement
        SET started_at = seconds_ago(started_seconds_ago, placed_at),
            healthy_at = CASE WHEN NOT is_checked THEN now() END
        FROM unnest(reports) AS report
        WHERE (placement.job_id, placement.index, placement.id, placement.machine_id)
            = (report.job_id, report.index, report.id, report.machine_id)
          AND started_at IS NULL AND started_seconds_ago IS NOT NULL AND ended_seconds_ago IS NULL
        RETURNING placement.job_id, is_retiring
    ), ended AS (
        DELETE FROM placement USING unnest(reports) AS report
        WHERE (placement.job_id, placement.index, placement.id, placement.machine_id)
            = (report.job_id, report.index, report.id, report.machine_id)
          AND ended_seconds_ago IS NOT NULL
        RETURNING placement.*, exit_code, message, cpu_seconds, cpu_peak_millis, memory_peak_bytes,
            coalesce(started_at, seconds_ago(started_seconds_ago, placed_at)) AS began_at,
            seconds_ago(ended_seconds_ago, coalesce(started_at, placed_at)) AS ended_at,
            -- It may have died of what the stop did to its peers, before the stop reached it.
            CASE WHEN reason = 'stopped' OR stop_reason = 'superseded'
                   OR reason = 'error' AND stop_reason IN ('gang', 'preempted')
                 THEN coalesce(stop_reason, reason) ELSE reason END AS reason,
            CASE WHEN stop_reason = 'superseded' THEN 'stopped'
                 WHEN reason IS NULL THEN 'succeeded'
                 WHEN reason = 'error' AND stop_reason IN ('gang', 'preempted') THEN 'stopped'
                 WHEN reason IN ('stopped', 'drained', 'preempted') THEN 'stopped'
                 WHEN reason = 'lost' THEN 'lost'
                 ELSE 'failed' END AS state
    ), judged AS (
        SELECT ended.*, ended.index < job.count AS wanted,
            ended.revision IS NOT DISTINCT FROM job.revision AS is_current,
            CASE WHEN is_retiring THEN NULL  -- the task has gone on without it
                 WHEN ended.revision <> job.revision THEN 'pending'
                 WHEN state IN ('stopped', 'lost') THEN 'pending'  -- not its fault: no retry spent
                 WHEN job.kind <> 'batch' THEN 'backoff'
                 WHEN state = 'succeeded' THEN 'succeeded'
                 WHEN failures < job.retries THEN 'backoff'
                 ELSE 'failed' END AS fate,
            CASE WHEN ended.revision <> job.revision THEN 0
                 WHEN state IN ('stopped', 'lost') THEN failures
                 -- A service that stayed up for a while is not in a crash loop.
                 WHEN job.kind = 'service' AND ended.ended_at - began_at > '1 minute' THEN 1
                 ELSE failures + 1 END AS failures_now
        FROM ended JOIN job ON job.id = ended.job_id AND job.id = ANY (jobs)
    ), archived AS (
        INSERT INTO history (
            job_id, index, attempt, id, machine_id, state, placed_at, started_at, ended_at,
            exit_code, reason, message, cpu_seconds, memory_peak_bytes
        )
        SELECT job_id, index, attempt, id, machine_id, state, placed_at, began_at, ended_at,
               exit_code, reason, message, cpu_seconds, memory_peak_bytes
        FROM ended
        RETURNING history AS entry, job_id
    ), excepted AS (
        INSERT INTO task (
            job_id, index, state, attempts, failures, ready_at, exit_code, reason, message,
            failed_machine_ids
        )
        SELECT job_id, index, fate, attempt, failures_now, now() + restart_delay(failures_now),
               exit_code, reason, message, CASE
                   WHEN NOT is_current THEN NULL
                   WHEN state = 'failed' THEN machine_id || failed_machine_ids[:9]
                   ELSE failed_machine_ids END
        FROM judged WHERE fate <> 'succeeded'
    ), released AS (
        UPDATE machine
        SET cpu_used_millis = cpu_used_millis - freed.cpu,
            memory_used_bytes = memory_used_bytes - freed.memory,
            cpu_production_millis = cpu_production_millis - freed.production_cpu,
            memory_production_bytes = memory_production_bytes - freed.production_memory,
            cpu_ceiling_millis = greatest(cpu_millis, cpu_used_millis - freed.cpu),
            memory_ceiling_bytes = greatest(memory_bytes, memory_used_bytes - freed.memory)
        FROM (
            SELECT machine_id, sum(cpu_used_millis)::bigint, sum(memory_used_bytes)::bigint,
                   sum(production_part(cpu_millis, priority, cpu_used_millis))::bigint,
                   sum(production_part(memory_bytes, priority, cpu_used_millis))::bigint,
                   count(holds) > 0
            FROM ended GROUP BY machine_id
        ) AS freed (id, cpu, memory, production_cpu, production_memory, counters)
        WHERE machine.id = freed.id AND machine.id = ANY (machines)
        RETURNING machine.id, freed.counters OR shrank AS needs_recount
    ), move (job_id, source, destination, cpu_peak, memory_peak, is_failure) AS (
        SELECT job_id, 'starting', 'running', NULL, NULL, false FROM started WHERE NOT is_retiring
        UNION ALL
        SELECT job_id,
               CASE WHEN is_retiring THEN 'retiring' WHEN started_at IS NULL THEN 'starting'
                    ELSE 'running' END,
               CASE WHEN fate IN ('succeeded', 'failed') THEN fate
                    WHEN wanted AND NOT is_retiring THEN 'requeued' END,
               cpu_peak_millis, memory_peak_bytes, state = 'failed' AND is_current
        FROM judged
    ), counted AS (
        UPDATE job
        SET starting = starting - moved.from_starting,
            running = running - moved.from_running + moved.to_running,
            retiring = retiring - moved.from_retiring,
            requeued = requeued + moved.to_requeued,
            succeeded = succeeded + moved.to_succeeded,
            failed = failed + moved.to_failed,
            failed_attempt_count = failed_attempt_count + moved.failure_count,
            cpu_peak_millis = greatest(cpu_peak_millis, moved.cpu_peak),
            memory_peak_bytes = greatest(memory_peak_bytes, moved.memory_peak)
        FROM (
            SELECT job_id, max(cpu_peak) AS cpu_peak, max(memory_peak) AS memory_peak,
                   count(*) FILTER (WHERE is_failure) AS failure_count,
                   count(*) FILTER (WHERE source = 'starting') AS from_starting,
                   count(*) FILTER (WHERE source = 'running') AS from_running,
                   count(*) FILTER (WHERE source = 'retiring') AS from_retiring,
                   count(*) FILTER (WHERE destination = 'running') AS to_running,
                   count(*) FILTER (WHERE destination = 'requeued') AS to_requeued,
                   count(*) FILTER (WHERE destination = 'succeeded') AS to_succeeded,
                   count(*) FILTER (WHERE destination = 'failed') AS to_failed
            FROM move GROUP BY job_id
        ) AS moved
        WHERE job.id = moved.job_id AND job.id = ANY (jobs)
        RETURNING job.id, gang AND requeued + failed > 0 AS is_broken_gang,
                  failed_attempt_count > 0 AS has_failures
    )
    SELECT count(*) > 0, array_agg(id) FILTER (WHERE needs_recount),
           (SELECT array_agg(id) FROM counted WHERE is_broken_gang), (SELECT count(*) FROM ended),
           (
               SELECT array_agg(entry) FROM archived
               WHERE job_id IN (SELECT id FROM counted WHERE has_failures)
                 AND (entry).id NOT IN (SELECT id FROM judged WHERE NOT is_current)
           )
    INTO any_ended, holders, gangs, end_count, outcomes FROM released;

    IF end_count < reported_end_count THEN
        PERFORM accept_late_successes(reports);
    END IF;
    IF any_healthy THEN
        UPDATE placement SET healthy_at = now() FROM unnest(reports) AS report
        WHERE (placement.job_id, placement.index, placement.id, placement.machine_id)
            = (report.job_id, report.index, report.id, report.machine_id)
          AND is_healthy AND healthy_at IS NULL;
    END IF;
    -- A start alone changes nothing that anyone keeps a copy of.
    IF any_ended THEN
        PERFORM recount_machines(holders), regroup_gangs(gangs);
        IF outcomes IS NOT NULL THEN
            PERFORM record_outcomes(jobs, outcomes);
        END IF;
        PERFORM settle_jobs(jobs, machines), pg_notify('cellsched_work', '');
    END IF;
END $$;
