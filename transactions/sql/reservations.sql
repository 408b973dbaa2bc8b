-- Room kept for a waiting job, so that smaller ones cannot take it bit by bit as it comes free.

-- What is left of a machine's free room for a job, once the reservations that bind it are served.
-- One does not bind a higher priority, the holder of an older one, or a task that ends in time.
CREATE FUNCTION unreserved(
    free room, machine int, claimant bigint, gpus bigint, pooled text[], lapsed bigint[]
) RETURNS room LANGUAGE plpgsql STABLE AS $$
DECLARE
    kept record;
BEGIN
    FOR kept IN
        SELECT cardinality(array_positions(machine_ids, machine)) AS tasks, room_of(
            holder.cpu_millis, holder.memory_bytes, holder.priority,
            -- Which devices it will take is not known, so all of them are kept.
            CASE WHEN holder.asks IS NOT NULL THEN holds_of(
                jsonb_set(holder.asks, '{gpu}', '1000', create_if_missing => false), gpus, pooled
            ) END
        ) AS need
        FROM reservation, LATERAL (SELECT * FROM job WHERE id = job_id OFFSET 0) AS holder, job
        WHERE job.id = claimant AND machine = ANY (machine_ids) AND job_id <> ALL (lapsed)
          AND (holder.priority, -serial) > (job.priority, -coalesce((
              SELECT serial FROM reservation WHERE job_id = claimant AND job_id <> ALL (lapsed)
          ), 1::bigint << 62))
          AND (job.kind = 'batch' AND start_at
               >= now() + (job.timeout_seconds + job.grace_seconds) * interval '1s') IS NOT TRUE
    LOOP
        free := add_room(free, kept.need, -kept.tasks);
    END LOOP;
    RETURN free;
END $$;

CREATE FUNCTION end_reservations(job_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM reservation WHERE job_id = ANY (job_ids);
    IF FOUND THEN
        PERFORM log_change('{}', '{}', rules => true);
    END IF;
END $$;

-- Reserves a machine for a job's next task, or one for each member of a gang; no machines releases
-- them. Returns false, changing nothing, unless the job could really start there once they empty.
CREATE FUNCTION reserve_room(
    scheduler_name text, target bigint, job_version int, machines int[], start_epoch float8
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER
SET search_path = cellsched, pg_temp
SET lock_timeout = '5s'
AS $$
DECLARE
    holder job;
    quotas jsonb;
    other record;
BEGIN
    PERFORM admit_scheduler(scheduler_name);
    SELECT * INTO holder FROM job WHERE id = target AND scheduler = scheduler_name
    FOR NO KEY UPDATE;
    IF holder.id IS NULL OR array_ndims(machines) > 1 THEN
        RETURN false;
    ELSIF cardinality(machines) = 0 THEN
        PERFORM end_reservations(ARRAY[target]), pg_notify('cellsched_work', '');
        RETURN true;
    END IF;

    PERFORM lock_machines(machines);
    quotas := lock_quotas(ARRAY[target]);
    FOR other IN
        SELECT * FROM reservation JOIN job ON id = job_id WHERE team = holder.team AND id <> target
    LOOP
        quotas := charge_quotas(
            quotas, quota_key(other.team, other.priority),
            demand_of(other.cpu_millis, other.memory_bytes, other.asks),
            cardinality(other.machine_ids)
        );
    END LOOP;
    IF holder.version <> job_version OR holder.held OR holder.within IS NOT NULL
        OR cardinality(machines) <> (CASE WHEN holder.gang THEN holder.count ELSE 1 END)
        OR cardinality(machines) > holder.pending
        OR NOT is_granted((SELECT bands FROM team WHERE name = holder.team), holder.priority)
        OR cardinality(machines) > tasks_allowed(
            quotas, quota_key(holder.team, holder.priority),
            demand_of(holder.cpu_millis, holder.memory_bytes, holder.asks)
        )
        OR 16 <= (
            SELECT count(*) FROM reservation JOIN job ON id = job_id
            WHERE scheduler = scheduler_name AND id <> target
        )
        OR EXISTS (
            SELECT FROM (
                SELECT id, count(*) AS tasks FROM unnest(machines) AS id GROUP BY id
            ) AS kept
            LEFT JOIN machine USING (id)
            WHERE (
                state = 'ready' AND drain_deadline IS NULL
                AND may_run(
                    kind, labels, capabilities,
                    holder.simulated, holder.constraints, holder.required_capabilities
                )
                AND (id = ANY (holder.excluded_machine_ids)) IS NOT TRUE
                AND tasks * holder.cpu_millis <= cpu_millis
                AND tasks * holder.memory_bytes <= memory_bytes
                AND NOT EXISTS (
                    SELECT FROM jsonb_each(holder.asks - pooled_counters()) AS asked
                    WHERE tasks * value::bigint > get_capacity(counters, key)
                )
            ) IS NOT TRUE
        )
    THEN
        RETURN false;
    END IF;
    INSERT INTO reservation (job_id, machine_ids, start_at)
    VALUES (target, machines, to_timestamp(start_epoch))
    ON CONFLICT (job_id) DO UPDATE
    SET machine_ids = machines, start_at = excluded.start_at, made_at = now();
    PERFORM log_change('{}', '{}', rules => true), pg_notify('cellsched_work', '');
    RETURN true;
END $$;

-- Nobody would ever use, move or release the reservations of a scheduler that has gone.
CREATE FUNCTION expire_reservations(silence interval) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    orphans bigint[] := ARRAY(
        SELECT id FROM reservation JOIN job ON id = job_id WHERE NOT EXISTS (
            SELECT FROM replica WHERE scheduler = job.scheduler AND seen_at > now() - silence
        )
    );
BEGIN
    IF cardinality(orphans) > 0 THEN
        PERFORM lock_jobs(orphans), end_reservations(orphans), pg_notify('cellsched_work', '');
    END IF;
END $$;
