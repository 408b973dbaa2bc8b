-- Preemption. A victim's room passes to the preemptor in the same transaction, so nobody can slip
-- in between. Its placement stays, charged nothing, until its machine reports the exit.

CREATE TYPE victim AS (transaction int, job_id bigint, index int);

CREATE FUNCTION may_evict(priority int, victim_priority int) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN victim_priority < priority
   AND NOT (is_production(priority) AND band_of(priority) = band_of(victim_priority));

-- The jobs that evicting these may write to: their own, and the guests of any that is an alloc.
CREATE FUNCTION jobs_exposed(victims victim[]) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    named bigint[] := ARRAY(SELECT DISTINCT job_id FROM unnest(victims));
BEGIN
    RETURN named || ARRAY(
        SELECT guest.id
        FROM job JOIN job AS guest ON (guest.team, guest.within) = (job.team, job.name)
        WHERE job.id = ANY (named) AND guest.ended_at IS NULL
    );
END $$;

-- By "transaction/machine": those of the named victims that may be evicted, in the order given.
CREATE FUNCTION list_victims(victims victim[], job_ids bigint[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_object_agg(transaction || '/' || machine_id, entries) FROM (
            SELECT transaction, machine_id, jsonb_agg(jsonb_build_object(
                'task', job_id || '/' || index, 'counters', holds,
                'cpu_millis', cpu_used_millis, 'memory_bytes', memory_used_bytes,
                'production_cpu_millis', production_part(live.cpu_millis, live.priority),
                'production_memory_bytes', production_part(live.memory_bytes, live.priority)
            ) ORDER BY ordinality) AS entries
            FROM unnest(victims) WITH ORDINALITY AS named
            JOIN placement AS live USING (job_id, index)
            JOIN job ON job.id = job_ids[transaction] AND (
                may_evict(job.priority, live.priority) OR job.priority = live.priority AND (
                    SELECT team = job.team AND priority_boost < job.priority_boost
                    FROM job AS owner WHERE owner.id = live.job_id
                )
            )
            WHERE cpu_used_millis > 0 AND NOT is_retiring
            GROUP BY transaction, machine_id
        ) AS grouped
    );
END $$;

-- Tells the guests of allocs that are stopping to stop too. Their jobs must be locked.
CREATE FUNCTION stop_guests(job_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    machines int[];
BEGIN
    WITH marked AS (
        UPDATE placement AS guest
        SET evicted_by = alloc.evicted_by, stop_reason = coalesce(
            guest.stop_reason, CASE WHEN alloc.evicted_by IS NULL THEN 'alloc' ELSE 'preempted' END
        )
        FROM placement AS alloc
        WHERE guest.job_id = ANY (job_ids)
          AND (guest.stop_reason IS NULL OR guest.evicted_by IS DISTINCT FROM alloc.evicted_by)
          AND (guest.machine_id, guest.alloc_id) = (alloc.machine_id, alloc.id)
          AND alloc.stop_reason IS NOT NULL
        RETURNING guest.machine_id
    )
    SELECT array_agg(DISTINCT machine_id) INTO machines FROM marked;
    PERFORM log_change('{}', machines);
END $$;

-- Each task is "job/index".
CREATE FUNCTION evict(tasks text[], exposed bigint[], accepted claim[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    jobs bigint[];
    machines int[];
BEGIN
    WITH evicted AS (
        UPDATE placement
        SET stop_reason = coalesce(stop_reason, 'preempted'),
            cpu_used_millis = 0, memory_used_bytes = 0, holds = NULL, evicted_by = highest
        FROM unnest(tasks) AS task, (
            SELECT machine_id, max(priority + priority_boost)
            FROM unnest(accepted) JOIN job ON id = job_id
            GROUP BY machine_id
        ) AS claimant (machine, highest)
        WHERE (job_id, index) = (split_part(task, '/', 1)::bigint, split_part(task, '/', 2)::int)
          AND machine_id = machine AND NOT is_retiring
        RETURNING job_id, machine_id
    )
    SELECT array_agg(DISTINCT job_id), array_agg(DISTINCT machine_id)
    INTO jobs, machines FROM evicted;
    PERFORM recount_machines(machines), stop_guests(exposed);
    PERFORM log_change('{}', stop_tasks(id, 0, 'gang')) FROM job WHERE id = ANY (jobs) AND gang;
END $$;
