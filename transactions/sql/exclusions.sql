-- Which machines a job avoids, because its tasks fail there. docs/reliability.md states the rules.
-- An exclusion concerns one job, so no job can take a machine away from another.

-- How many of the job's tasks the machine could take once the job's other tasks have ended. A
-- service's never do, and nor may any other work that it cannot evict.
CREATE FUNCTION count_task_slots(host machine, subject job) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    cpu_millis bigint := host.cpu_millis;
    memory_bytes bigint := host.memory_bytes;
    is_exclusive boolean := subject.max_per <> '{}' OR subject.ports @? '$.* ? (@ > 0)';
BEGIN
    IF is_exclusive AND subject.kind <> 'batch' AND EXISTS (
        SELECT FROM placement WHERE (machine_id, job_id) = (host.id, subject.id)
    ) THEN
        RETURN 0;
    ELSIF subject.kind <> 'batch' AND is_production(subject.priority) THEN
        cpu_millis := cpu_millis - host.cpu_production_millis;
        memory_bytes := memory_bytes - host.memory_production_bytes;
    ELSIF subject.kind <> 'batch' THEN
        cpu_millis := cpu_millis - host.cpu_used_millis;
        memory_bytes := memory_bytes - host.memory_used_bytes;
    END IF;
    RETURN least(
        cpu_millis / subject.cpu_millis, memory_bytes / subject.memory_bytes,
        CASE WHEN is_exclusive AND subject.gang THEN 1 END,
        (
            SELECT min(get_capacity(host.counters, key) / value::bigint)
            FROM jsonb_each(subject.asks - pooled_counters())
        )
    );
END $$;

-- Up to `row_limit` of the machines that could take one of its tasks.
CREATE FUNCTION find_candidate_machines(subject job, row_limit int)
RETURNS TABLE (machine_id int, slot_count bigint) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF subject.within IS NOT NULL THEN
        RETURN QUERY
        SELECT instance.machine_id, sum(slots)::bigint
        FROM list_alloc_instances(subject, find_alloc_id(subject)) AS instance, LATERAL (
            SELECT CASE WHEN subject.kind = 'batch' THEN instance.slot_count
                        WHEN has_counters(counters_free, subject.asks) THEN free_slot_count END
        ) AS usable (slots)
        WHERE slots > 0 GROUP BY instance.machine_id LIMIT row_limit;
        RETURN;
    END IF;
    RETURN QUERY
    SELECT * FROM (
        SELECT id, count_task_slots(machine, subject) FROM machine
        WHERE state = 'ready' AND drain_deadline IS NULL AND may_run(
            kind, labels, capabilities,
            subject.simulated, subject.constraints, subject.required_capabilities
        )
    ) AS candidate (id, slots)
    WHERE slots > 0 LIMIT row_limit;
END $$;

-- The machines whose run of failures is unlikely at the job's failure rate elsewhere, worst first.
CREATE FUNCTION find_failing_machines(subject job) RETURNS int[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    longest_failure interval;
    streak_failure_count bigint;
    passing_machine_ids int[];
    pass_count bigint;
    failure_count bigint;
BEGIN
    SELECT max(longest_run), sum(streak) INTO longest_failure, streak_failure_count
    FROM machine_failure WHERE job_id = subject.id AND streak > 1;
    IF longest_failure IS NULL THEN
        RETURN '{}';
    END IF;
    -- A live task counts as passing once it has clearly outlasted those that failed.
    passing_machine_ids := ARRAY(
        SELECT machine_id FROM placement
        WHERE job_id = subject.id AND revision IS NOT DISTINCT FROM subject.revision
          AND healthy_at < now() - greatest(2 * longest_failure, '2s')
    );
    pass_count := subject.succeeded + cardinality(passing_machine_ids);
    failure_count := greatest(subject.failed_attempt_count - streak_failure_count, 0);
    -- By chance, a job of this size would show such a streak less than once in 20 runs.
    RETURN ARRAY(
        SELECT machine_id FROM machine_failure
        WHERE job_id = subject.id AND streak > 1 AND machine_id <> ALL (passing_machine_ids)
          AND CASE WHEN pass_count > 0 THEN ln(20.0 * (pass_count + failure_count))
              + streak * ln((failure_count + 1.0) / (pass_count + failure_count + 2)) < 0 END
        ORDER BY streak DESC, machine_id
    );
END $$;

-- Recomputes the exclusions of a locked job.
CREATE FUNCTION update_exclusions(target bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    exclusion_time CONSTANT interval := '10 minutes';
    retry_wait CONSTANT interval := '1 minute';
    subject job := (SELECT job FROM job WHERE id = target);
    required_slots int := CASE WHEN subject.gang THEN subject.count ELSE 1 END;
    failing_ids int[];
    avoided_ids int[];
    avoided_until timestamptz;
    excluded_ids int[];
    candidate_ids int[];
    slot_counts bigint[];
BEGIN
    DELETE FROM machine_failure WHERE job_id = target AND (
        failed_at <= now() - exclusion_time OR subject.id IS NULL OR subject.ended_at IS NOT NULL
    );
    failing_ids := find_failing_machines(subject);
    SELECT array_agg(DISTINCT machine_id), max(ready_at) + retry_wait
    INTO avoided_ids, avoided_until FROM (
        SELECT failed_machine_ids, ready_at FROM task
        WHERE job_id = target AND state <> 'failed' AND index < subject.count
          AND failed_machine_ids IS NOT NULL AND ready_at > now() - retry_wait
          -- One crash must not separate a sidecar from the other tasks of its instance.
          AND (subject.within IS NULL OR subject.kind = 'batch')
        LIMIT 1000
    ) AS retry JOIN machine_failure ON job_id = target AND machine_id = ANY (failed_machine_ids);

    IF cardinality(failing_ids || avoided_ids) > 0 THEN
        SELECT array_agg(machine_id), array_agg(slot_count) INTO candidate_ids, slot_counts
        FROM find_candidate_machines(
            subject, 2 * cardinality(failing_ids || avoided_ids) + required_slots
        );
        failing_ids := failing_ids[:coalesce(cardinality(candidate_ids), 0) / 2];
        -- The first of these sets that leaves the job somewhere to run.
        SELECT ids INTO excluded_ids
        FROM (VALUES (1, failing_ids || avoided_ids), (2, failing_ids)) AS choice (rank, ids)
        WHERE required_slots <= (
            SELECT sum(slots) FROM unnest(candidate_ids, slot_counts) AS candidate (id, slots)
            WHERE id <> ALL (ids)
        )
        ORDER BY rank LIMIT 1;
    END IF;

    WITH reviewed AS (
        UPDATE machine_failure
        SET excluded_until = CASE WHEN machine_id = ANY (excluded_ids) THEN CASE
                WHEN machine_id = ANY (failing_ids) THEN failed_at + exclusion_time
                ELSE avoided_until END END,
            review_at = now() + CASE WHEN excluded_ids <> '{}' THEN '0.5s' ELSE '2s'::interval END
        WHERE job_id = target RETURNING machine_id, excluded_until
    )
    SELECT array_agg(machine_id ORDER BY machine_id) FILTER (WHERE excluded_until IS NOT NULL)
    INTO excluded_ids FROM reviewed;
    IF excluded_ids IS DISTINCT FROM subject.excluded_machine_ids THEN
        UPDATE job SET excluded_machine_ids = excluded_ids, version = version + 1 WHERE id = target;
        PERFORM end_reservations(ARRAY[target]), settle_jobs(ARRAY[target]);
    END IF;
END $$;

-- Takes the ended attempts of locked jobs that have had a failure.
CREATE FUNCTION record_outcomes(job_ids bigint[], outcomes history[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO machine_failure AS old (job_id, machine_id, streak, longest_run)
    SELECT job_id, machine_id, count(*), max(coalesce(outcome.ended_at - started_at, '0s'))
    FROM unnest(outcomes) AS outcome
    WHERE state = 'failed' AND job_id = ANY (job_ids) GROUP BY job_id, machine_id
    ON CONFLICT (job_id, machine_id) DO UPDATE
    SET streak = old.streak + excluded.streak, failed_at = now(),
        longest_run = greatest(old.longest_run, excluded.longest_run);
    UPDATE machine_failure SET streak = 0
    WHERE job_id = ANY (job_ids) AND streak > 0 AND (job_id, machine_id) IN (
        SELECT job_id, machine_id FROM unnest(outcomes) WHERE state = 'succeeded'
    );
    -- At once, since the first retry is due in a second.
    PERFORM update_exclusions(job_id)
    FROM (SELECT DISTINCT job_id FROM unnest(outcomes) WHERE state = 'failed') AS failed;
END $$;

-- Exclusions also change with time, with placements and with the cell's machines.
CREATE FUNCTION review_exclusions() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    due_ids bigint[] := ARRAY(
        SELECT job_id FROM machine_failure WHERE review_at <= now()
        GROUP BY job_id ORDER BY min(review_at) LIMIT 100
    );
BEGIN
    PERFORM lock_jobs(due_ids);
    PERFORM update_exclusions(id) FROM unnest(due_ids) AS id;
END $$;
