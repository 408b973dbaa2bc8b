-- The rules that bind every scheduler. model.py states the same in Python.

CREATE TYPE claim AS (
    position int, transaction int, job_id bigint, index int, machine_id int, machine_version bigint,
    gpus bigint, alloc_id bigint
);

-- What a key of `max_per` counts a machine as. Those without the label are one domain.
CREATE FUNCTION domain_of(key text, machine_id int, labels jsonb) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN key = 'machine' THEN machine_id::text ELSE coalesce(labels ->> key, '') END;

-- Numbers the domains that the claims fall in. Returns those of each "job/machine", and how many
-- more tasks each may take.
CREATE FUNCTION weigh_domains(claims claim[], OUT domains jsonb, OUT headroom int[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    capped bigint[] := ARRAY(
        SELECT id FROM job WHERE id IN (SELECT job_id FROM unnest(claims)) AND max_per <> '{}'
    );
BEGIN
    WITH presence AS (
        SELECT job_id, machine_id, count(*) AS tasks, false AS is_claimed
        FROM placement WHERE job_id = ANY (capped) AND NOT is_retiring GROUP BY job_id, machine_id
        UNION SELECT job_id, machine_id, 0, true FROM unnest(claims) WHERE job_id = ANY (capped)
    ), domain AS (
        SELECT job_id, (value::int - sum(tasks))::int AS room, row_number() OVER () AS number,
               array_agg(machine_id) FILTER (WHERE is_claimed) AS claimed
        FROM presence JOIN job ON job.id = job_id JOIN machine ON machine.id = machine_id,
             jsonb_each(max_per)
        GROUP BY job_id, key, value, domain_of(key, machine_id, machine.labels)
        HAVING bool_or(is_claimed)
    )
    SELECT (
        SELECT jsonb_object_agg(job_id || '/' || machine_id, numbers) FROM (
            SELECT job_id, machine_id, array_agg(number)::text AS numbers
            FROM domain, unnest(claimed) AS machine_id GROUP BY job_id, machine_id
        ) AS grouped
    ), ARRAY(SELECT room FROM domain ORDER BY number) INTO domains, headroom;
END $$;

-- Each claim in call order, with all that can be said of it without looking at the others.
CREATE FUNCTION examine_claims(
    scheduler_name text, check_versions boolean, claims claim[], job_ids bigint[],
    job_versions int[], claim_counts int[], machine_ids int[], pooled text[], has_quotas boolean
) RETURNS TABLE (
    ordinal int, transaction int, job_id bigint, machine_id int, gpus bigint, gang boolean,
    machine_slot int, task_slot int, need room, free room, is_reserved boolean, is_capped boolean,
    quota_key text, demand jsonb, is_granted boolean,
    task_refusal text, machine_refusal text, lack text
) LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT claim.position, claim.transaction, claim.job_id, claim.machine_id, claim.gpus, job.gang,
           dense_rank() OVER (ORDER BY claim.machine_id)::int,
           dense_rank() OVER (ORDER BY claim.job_id, claim.index)::int,
           (job.cpu_millis, job.memory_bytes,
            production_part(job.cpu_millis, job.priority),
            production_part(job.memory_bytes, job.priority),
            CASE WHEN job.asks IS NOT NULL THEN holds_of(job.asks, claim.gpus, pooled) END)::room,
           (machine.cpu_millis - cpu_used_millis, machine.memory_bytes - memory_used_bytes,
            machine.cpu_millis - cpu_production_millis,
            machine.memory_bytes - memory_production_bytes, counters_free)::room,
           claim.machine_id IN (SELECT unnest(reservation.machine_ids) FROM reservation),
           max_per <> '{}',
           CASE WHEN has_quotas THEN quota_key(job.team, job.priority) END,
           CASE WHEN has_quotas THEN demand_of(job.cpu_millis, job.memory_bytes, job.asks) END,
           is_granted(team.bands, job.priority),
           CASE
               WHEN job.id IS NULL OR job.version <> job_versions[claim.transaction]
                   OR job.stopped_at IS NOT NULL OR job.held THEN 'job_changed'
               WHEN job.scheduler <> scheduler_name OR job.within IS NOT NULL
                   OR job.gang AND claim_counts[claim.transaction] <> job.count
                   OR claim.index NOT BETWEEN 0 AND job.count - 1 OR claim.gpus < 0
                   OR bit_count(claim.gpus::bit(64))
                       <> (coalesce((job.asks -> 'gpu')::int, 0) + 999) / 1000 THEN 'invalid'
               WHEN claim.index < job.next_index AND (
                   SELECT state FROM task WHERE job_id = job.id AND index = claim.index
               ) IS DISTINCT FROM 'pending' THEN 'already_placed'
           END,
           CASE
               WHEN machine.state IS DISTINCT FROM 'ready' OR drain_deadline IS NOT NULL
                   THEN 'machine_not_ready'
               WHEN check_versions AND machine.version <> claim.machine_version THEN 'conflict'
               WHEN NOT may_run(
                   machine.kind, machine.labels, machine.capabilities,
                   job.simulated, job.constraints, job.required_capabilities
               ) OR machine.id = ANY (job.excluded_machine_ids) THEN lack.verdict
           END,
           lack.verdict
    FROM unnest(claims) AS claim
    LEFT JOIN job ON job.id = claim.job_id AND job.id = ANY (job_ids)
    LEFT JOIN team ON team.name = job.team
    LEFT JOIN machine ON machine.id = claim.machine_id AND machine.id = ANY (machine_ids),
    -- A machine that cannot take the task is a lost race only if it has changed.
    LATERAL (
        SELECT CASE WHEN machine.version = claim.machine_version THEN 'invalid' ELSE 'conflict' END
    ) AS lack (verdict)
    ORDER BY claim.position;
END $$;

-- Decides each claim in call order, on rows that the caller has locked. Writes nothing.
CREATE FUNCTION judge_claims(
    scheduler_name text, check_versions boolean, is_atomic boolean, claims claim[],
    job_ids bigint[], job_versions int[], claim_counts int[], machine_ids int[],
    victims jsonb, pooled text[], INOUT quotas jsonb, OUT verdicts text[], OUT evicted text[]
) LANGUAGE plpgsql AS $$
DECLARE
    -- What earlier claims of this call have left. Slots number its machines and tasks from 1.
    rooms room[] := array_fill(NULL::room, ARRAY[cardinality(claims)]);
    task_taken boolean[] := array_fill(false, ARRAY[cardinality(claims)]);
    domains jsonb;
    headroom int[];
    served bigint[] := '{}';  -- jobs whose reservations have lapsed, since they placed a task
    -- Of the transaction at hand.
    first int := 1;
    last int := 0;
    placed int;
    allowed bigint;
    saved record;
    -- Of the claim at hand.
    this record;
    verdict text;
    free room;
    spare room;
    own_domains int[];
    number int;
    is_crowded boolean;
    ousted text[];
    victim jsonb;
BEGIN
    verdicts := '{}';
    evicted := '{}';
    FOR this IN SELECT * FROM examine_claims(
        scheduler_name, check_versions, claims, job_ids, job_versions, claim_counts, machine_ids,
        pooled, quotas IS NOT NULL
    ) LOOP
        IF this.ordinal > last THEN
            first := this.ordinal;
            last := last + claim_counts[this.transaction];
            placed := 0;
            allowed := CASE WHEN NOT this.is_granted THEN 0 WHEN quotas IS NOT NULL
                            THEN tasks_allowed(quotas, this.quota_key, this.demand) END;
            IF this.is_capped AND headroom IS NULL THEN
                SELECT * INTO domains, headroom FROM weigh_domains(claims);
            END IF;
            IF is_atomic OR this.gang THEN
                SELECT rooms AS rooms, task_taken AS task_taken, headroom AS headroom,
                       evicted AS evicted INTO saved;
            END IF;
        END IF;

        is_crowded := false;
        IF this.is_capped THEN
            own_domains := coalesce(domains ->> (this.job_id || '/' || this.machine_id), '{}');
            FOREACH number IN ARRAY own_domains LOOP
                is_crowded := is_crowded OR headroom[number] <= 0;
            END LOOP;
        END IF;
        free := coalesce(rooms[this.machine_slot], this.free);
        verdict := CASE
            WHEN this.task_refusal IS NOT NULL THEN this.task_refusal
            WHEN task_taken[this.task_slot] THEN 'already_placed'
            WHEN placed >= allowed THEN 'quota'
            WHEN this.machine_refusal IS NOT NULL THEN this.machine_refusal
            WHEN is_crowded THEN 'max_per'
            WHEN this.is_reserved OR NOT suffices(free, this.need) THEN NULL
            ELSE 'placed'
        END;

        IF verdict IS NULL THEN
            spare := CASE WHEN NOT this.is_reserved THEN free
                ELSE unreserved(free, this.machine_id, this.job_id, this.gpus, pooled, served) END;
            -- Victims go in the order named, and only as far as this claim needs.
            ousted := evicted;
            FOR n IN 0 .. coalesce(
                jsonb_array_length(victims -> (this.transaction || '/' || this.machine_id)), 0
            ) - 1 LOOP
                EXIT WHEN suffices(spare, this.need);
                victim := victims -> (this.transaction || '/' || this.machine_id) -> n;
                CONTINUE WHEN victim ->> 'task' = ANY (ousted);
                ousted := ousted || (victim ->> 'task');
                free := add_room(free, jsonb_populate_record(NULL::room, victim), 1);
                spare := add_room(spare, jsonb_populate_record(NULL::room, victim), 1);
            END LOOP;
            verdict := CASE WHEN suffices(spare, this.need) THEN 'placed'
                            WHEN suffices(free, this.need) THEN 'reserved' ELSE this.lack END;
            IF verdict = 'placed' THEN
                evicted := ousted;
            END IF;
        END IF;

        verdicts[this.ordinal] := verdict;
        IF verdict = 'placed' THEN
            rooms[this.machine_slot] := add_room(free, this.need, -1);
            task_taken[this.task_slot] := true;
            placed := placed + 1;
            IF this.is_capped THEN
                FOREACH number IN ARRAY own_domains LOOP
                    headroom[number] := headroom[number] - 1;
                END LOOP;
            END IF;
        END IF;

        CONTINUE WHEN this.ordinal < last OR placed = 0;
        IF placed <= last - first AND (is_atomic OR this.gang) THEN
            verdicts := verdicts[:first - 1]
                || array_replace(verdicts[first:], 'placed', 'aborted');
            SELECT saved.rooms, saved.task_taken, saved.headroom, saved.evicted
            INTO rooms, task_taken, headroom, evicted;
        ELSE
            served := array_append(served, this.job_id);
            IF allowed IS NOT NULL THEN
                quotas := charge_quotas(quotas, this.quota_key, this.demand, placed);
            END IF;
        END IF;
    END LOOP;
END $$;
