-- Writing down the claims that were accepted.

-- Gives new placements the ports that their job leaves to the cell. They are dealt in turn across
-- the cell, so that a port is not soon reused, and agents that share a host do not collide. Each
-- cell begins at another number, since cells may share a host too.
CREATE FUNCTION choose_ports(job_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    fresh record;
    name text;
    port int;
    first bigint := 1000 * date_part('epoch', pg_postmaster_start_time());
BEGIN
    FOR fresh IN
        SELECT job_id, index, machine_id, ports, holds FROM placement
        WHERE job_id = ANY (job_ids) AND ports @? '$.* ? (@ == 0)'
    LOOP
        FOR name IN SELECT key FROM jsonb_each(fresh.ports) WHERE value = '0' LOOP
            LOOP
                port := 20000 + (first + nextval('port_serial')) % 12000;
                EXIT WHEN NOT fresh.holds ? ('port:' || port) AND NOT EXISTS (
                    SELECT FROM placement
                    WHERE machine_id = fresh.machine_id AND holds ? ('port:' || port)
                );
            END LOOP;
            fresh.ports := fresh.ports || jsonb_build_object(name, port);
            fresh.holds := fresh.holds || jsonb_build_object('port:' || port, 1);
        END LOOP;
        UPDATE placement SET ports = fresh.ports, holds = fresh.holds
        WHERE (job_id, index) = (fresh.job_id, fresh.index) AND NOT is_retiring;
    END LOOP;
END $$;

-- Writes the accepted claims: a placement each, and one net change per machine and job.
-- Returns the machines whose counters it took, the jobs that need ports chosen, and the gangs.
CREATE FUNCTION write_placements(
    claims claim[], job_ids bigint[], machine_ids int[], pooled text[],
    OUT holders int[], OUT listeners bigint[], OUT gangs bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    -- The clock in the high bits keeps ids unique even when a restore rewinds the sequence.
    id_base bigint := floor(date_part('epoch', clock_timestamp()))::bigint << 30;
BEGIN
    WITH accepted AS (
        SELECT claim.job_id, claim.index, claim.machine_id, claim.gpus, claim.alloc_id,
               cpu_millis, memory_bytes, priority, asks, ports, gang, next_index,
               revision, is_checked, kind = 'alloc' AS is_alloc,
               CASE WHEN kind = 'alloc' THEN now() END AS live_at,  -- no agent starts an alloc
               (claim.alloc_id IS NULL)::int AS charged
        FROM unnest(claims) AS claim JOIN job ON job.id = claim.job_id AND job.id = ANY (job_ids)
    ), unqueued AS (
        DELETE FROM task USING accepted
        WHERE (task.job_id, task.index) = (accepted.job_id, accepted.index)
          AND task.job_id = ANY (ARRAY(SELECT job_id FROM accepted WHERE index < next_index))
          AND task.index = ANY (ARRAY(SELECT index FROM accepted WHERE index < next_index))
        RETURNING task.*
    ), placed AS (
        INSERT INTO placement (
            job_id, index, id, attempt, failures, machine_id, cpu_millis, memory_bytes,
            cpu_used_millis, memory_used_bytes, priority, asks, holds, gpus, ports, alloc_id,
            is_alloc, started_at, healthy_at, revision, is_checked, failed_machine_ids
        )
        SELECT job_id, index, id_base + nextval('placement_serial') % (1 << 30),
               coalesce(attempts, 0) + 1, coalesce(failures, 0),
               machine_id, cpu_millis, memory_bytes, charged * cpu_millis, charged * memory_bytes,
               priority, asks, CASE WHEN asks IS NOT NULL THEN holds_of(asks, gpus, pooled) END,
               nullif(gpus, 0), nullif(ports, '{}'), alloc_id,
               is_alloc, live_at, live_at, revision, is_checked, failed_machine_ids
        FROM accepted LEFT JOIN unqueued USING (job_id, index)
    ), charged AS (
        UPDATE machine
        SET cpu_used_millis = cpu_used_millis + taken.cpu_millis,
            memory_used_bytes = memory_used_bytes + taken.memory_bytes,
            cpu_production_millis = cpu_production_millis + taken.production_cpu,
            memory_production_bytes = memory_production_bytes + taken.production_memory,
            version = version + 1
        FROM (
            SELECT machine_id,
                   sum(charged * cpu_millis)::bigint, sum(charged * memory_bytes)::bigint,
                   sum(production_part(cpu_millis, priority, charged))::bigint,
                   sum(production_part(memory_bytes, priority, charged))::bigint
            FROM accepted GROUP BY machine_id
        ) AS taken (id, cpu_millis, memory_bytes, production_cpu, production_memory)
        WHERE machine.id = taken.id AND machine.id = ANY (machine_ids)
    ), progress AS (
        SELECT job_id, count(*) AS placed, count(*) FILTER (WHERE index >= next_index) AS fresh,
               next_index AS old_next, greatest(next_index, max(index) + 1) AS new_next,
               array_agg(index) AS indexes
        FROM accepted GROUP BY job_id, next_index
    ), skipped AS (
        INSERT INTO task (job_id, index)
        SELECT job_id, gap.index FROM progress, LATERAL (
            SELECT generate_series(old_next, new_next - 1) EXCEPT SELECT unnest(indexes)
        ) AS gap (index)
        WHERE new_next - old_next > fresh
    ), counted AS (
        UPDATE job
        SET next_index = new_next,
            requeued = requeued + new_next - old_next - placed,
            starting = starting + CASE WHEN kind = 'alloc' THEN 0 ELSE placed END,
            running = running + CASE WHEN kind = 'alloc' THEN placed ELSE 0 END,
            attempted_at = coalesce(attempted_at, now()),
            placed_at = coalesce(placed_at, CASE WHEN pending = placed THEN now() END)
        FROM progress WHERE job.id = progress.job_id AND job.id = ANY (job_ids)
    )
    SELECT array_agg(machine_id), array_agg(job_id) FILTER (WHERE asks ? 'port:*'),
           (SELECT array_agg(job_id) FROM accepted WHERE gang AND index = 0)
    INTO holders, listeners, gangs FROM accepted WHERE asks IS NOT NULL;
END $$;

CREATE FUNCTION place_claims(claims claim[], job_ids bigint[], machine_ids int[], pooled text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    written record := write_placements(claims, job_ids, machine_ids, pooled);
BEGIN
    IF written.listeners IS NOT NULL THEN
        PERFORM choose_ports(written.listeners);
    END IF;
    IF written.gangs IS NOT NULL THEN
        PERFORM introduce_gangs(written.gangs);
    END IF;
    PERFORM recount_machines(written.holders);
    PERFORM end_reservations(job_ids), log_change(job_ids, machine_ids);
END $$;
