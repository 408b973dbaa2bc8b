-- Jobs that run `within` an alloc. Task N belongs in the alloc's instance N modulo its count, so
-- there is nothing for a scheduler to decide, and the cell places them itself. If the job excludes
-- that instance's machine, the task takes free capacity in any other instance.

-- Stops guests whose alloc is stopping, and returns the guest jobs with tasks to place.
CREATE FUNCTION tend_guests() RETURNS SETOF bigint LANGUAGE plpgsql AS $$
DECLARE
    guests bigint[] := ARRAY(SELECT id FROM job WHERE within IS NOT NULL AND ended_at IS NULL);
BEGIN
    IF EXISTS (SELECT FROM placement WHERE stop_reason IS NOT NULL AND is_alloc) THEN
        PERFORM lock_jobs(guests), stop_guests(guests), pg_notify('cellsched_tasks', '');
    END IF;
    RETURN QUERY
    SELECT id FROM job WHERE id = ANY (guests) AND pending > 0 ORDER BY priority DESC, id;
END $$;

CREATE FUNCTION find_alloc_id(guest job) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT id FROM job
        WHERE (team, name) = (guest.team, guest.within) AND kind = 'alloc'
          AND ended_at IS NULL AND stopped_at IS NULL
    );
END $$;

-- The instances of a job's alloc that accept its tasks: how many fit in each when empty, and now.
CREATE FUNCTION list_alloc_instances(guest job, alloc_job_id bigint) RETURNS TABLE (
    id bigint, index int, machine_id int, gpus bigint, counters_free jsonb,
    slot_count bigint, free_slot_count bigint
) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT host.id, host.index, host.machine_id, host.gpus, counters_free,
           least(host.cpu_millis / guest.cpu_millis, host.memory_bytes / guest.memory_bytes),
           least(
               (host.cpu_millis - coalesce(inside.cpu, 0)) / guest.cpu_millis,
               (host.memory_bytes - coalesce(inside.memory, 0)) / guest.memory_bytes
           )
    FROM placement AS host JOIN machine ON machine.id = machine_id, LATERAL (
        SELECT sum(cpu_millis)::bigint, sum(memory_bytes)::bigint FROM placement
        WHERE (machine_id, alloc_id) = (host.machine_id, host.id)
    ) AS inside (cpu, memory)
    WHERE host.job_id = alloc_job_id AND host.stop_reason IS NULL AND state = 'ready'
      AND NOT host.is_retiring AND host.withdrawn_at IS NULL AND drain_deadline IS NULL
      AND may_run(kind, labels, capabilities, guest.simulated, '{}', guest.required_capabilities);
END $$;

CREATE FUNCTION place_guests(target bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    guest job;
    alloc job;
    claims claim[];
    machines int[];
BEGIN
    SELECT find_alloc_id(job) INTO alloc.id FROM job WHERE id = target;
    PERFORM lock_jobs(ARRAY[target, alloc.id]);
    SELECT * INTO guest FROM job WHERE id = target AND pending > 0 AND NOT held;
    SELECT * INTO alloc FROM job WHERE id = alloc.id AND name = guest.within AND count > 0;
    IF alloc.id IS NULL THEN
        RETURN;
    END IF;
    machines := ARRAY(SELECT DISTINCT machine_id FROM placement WHERE job_id = alloc.id);
    PERFORM lock_machines(machines);

    WITH instance AS (
        SELECT *, machine_id = ANY (guest.excluded_machine_ids) IS TRUE AS is_excluded
        FROM list_alloc_instances(guest, alloc.id)
    ), pending AS (
        SELECT index FROM task
        WHERE job_id = target AND state = 'pending' AND index < guest.count
        UNION ALL
        SELECT generate_series(
            guest.next_index, least(guest.count, guest.next_index + alloc.count + 1000) - 1
        )
    ), displaced AS (
        SELECT index, row_number() OVER (ORDER BY index) AS rank FROM pending
        WHERE index % alloc.count IN (SELECT index FROM instance WHERE is_excluded)
        ORDER BY index LIMIT 1000
    ), free_slot AS (
        SELECT index AS instance_index, row_number() OVER (ORDER BY slot, index) AS rank FROM (
            SELECT index, free_slot_count FROM instance
            WHERE free_slot_count > 0 AND NOT is_excluded AND has_counters(counters_free, guest.asks)
            LIMIT (SELECT count(*) FROM displaced)
        ) AS usable, generate_series(1, least(free_slot_count, 1000)) AS slot
    ), waiting AS (
        SELECT index, instance_index FROM displaced JOIN free_slot USING (rank)
        UNION ALL
        SELECT index, index % alloc.count FROM pending WHERE index % alloc.count IN (
            SELECT index FROM instance WHERE free_slot_count > 0 AND NOT is_excluded
        )
        ORDER BY index LIMIT 1000
    ), lodged AS (
        SELECT waiting.index, id, machine_id, gpus, counters_free, free_slot_count,
               row_number() OVER (PARTITION BY id ORDER BY waiting.index) AS slot
        FROM waiting JOIN instance ON instance.index = instance_index
    ), ported AS (
        SELECT *, row_number() OVER (PARTITION BY machine_id ORDER BY index) AS tasks
        FROM lodged WHERE slot <= free_slot_count
    )
    SELECT array_agg((NULL, NULL, target, index, machine_id, NULL, gpus, id)::claim) INTO claims
    FROM ported WHERE NOT EXISTS (
        SELECT FROM jsonb_each(guest.asks) WHERE amount(counters_free, key) < tasks * value::bigint
    );
    IF claims IS NOT NULL THEN
        machines := ARRAY(SELECT DISTINCT machine_id FROM unnest(claims));
        PERFORM place_claims(claims, ARRAY[target], machines, '{}');
        UPDATE placement SET priority = alloc.priority
        WHERE job_id = target AND NOT is_retiring AND index IN (SELECT index FROM unnest(claims));
        PERFORM pg_notify('cellsched_tasks', '');
    END IF;
END $$;
