-- The commit: the one way a scheduler puts a task on a machine.
--
-- A call carries many transactions, one per job, and their claims as parallel arrays. It returns a
-- verdict for each claim, and the machines whose version it raised. Losing a race is a verdict, not
-- an error. Sizes, priority and constraints come from the job's row, so no caller can bend a rule.

CREATE FUNCTION unpack_claims(
    job_ids bigint[], job_versions int[], claim_counts int[], task_indexes int[], machine_ids int[],
    machine_versions bigint[], gpus bigint[], OUT claims claim[], OUT claimed_machines int[]
) LANGUAGE plpgsql AS $$
BEGIN
    claims := ARRAY(
        SELECT (
            position, transaction, job_ids[transaction], index, machine_id, version,
            coalesce(devices, 0), NULL
        )::claim
        FROM ROWS FROM (
            unnest(ARRAY(
                SELECT n FROM unnest(claim_counts) WITH ORDINALITY AS counted (size, n),
                              generate_series(1, size)
            )),
            unnest(task_indexes), unnest(machine_ids), unnest(machine_versions), unnest(gpus)
        ) WITH ORDINALITY AS given (transaction, index, machine_id, version, devices, position)
    );
    IF EXISTS (
        SELECT FROM unnest(claims) AS claim
        WHERE num_nulls(job_id, index, machine_id, machine_version, job_versions[transaction]) > 0
    ) THEN
        RAISE 'commit_claims needs arrays of matching lengths, without nulls';
    END IF;
    claimed_machines := ARRAY(SELECT DISTINCT unnest(machine_ids));
END $$;

-- Enters each transaction in the ledger, and returns the claims that were accepted.
CREATE FUNCTION record_transactions(
    scheduler_name text, snapshot_age float8, job_ids bigint[], claim_counts int[],
    decide_times float8[], claims claim[], verdicts text[], victims int,
    repair_counts int[], repair_times float8[],
    OUT accepted claim[], OUT changed_jobs bigint[], OUT changed_machines int[]
) LANGUAGE plpgsql AS $$
DECLARE
    untried bigint[];
BEGIN
    WITH outcome AS (
        SELECT transaction, coalesce(sum(tally) FILTER (WHERE verdict = 'placed'), 0) AS placed,
               jsonb_object_agg(verdict, tally) FILTER (WHERE verdict <> 'placed') AS rejections
        FROM (
            SELECT transaction, verdicts[position] AS verdict, count(*)::int AS tally
            FROM unnest(claims) GROUP BY 1, 2
        ) AS counted
        GROUP BY transaction
    ), entry AS (
        SELECT n, given.job_id, coalesce(placed, 0) AS placed, rejections, pending, placed_at,
               attempted_at IS NULL AND row_number() OVER same_job = 1 AS is_first,
               sum(placed) OVER same_job AS placed_so_far,
               date_part('epoch', now() - submitted_at) AS age
        FROM unnest(job_ids) WITH ORDINALITY AS given (job_id, n)
        LEFT JOIN outcome ON transaction = n
        LEFT JOIN job ON id = given.job_id AND id = ANY (job_ids) AND scheduler = scheduler_name
        WINDOW same_job AS (PARTITION BY given.job_id ORDER BY n)
    ), recorded AS (
        INSERT INTO ledger (
            scheduler, job_id, claims, placed, rejections, decide_seconds, snapshot_age_seconds,
            wait_seconds, placed_seconds, evicted, repaired, repair_seconds
        )
        SELECT scheduler_name, job_id, claim_counts[n], placed, rejections, sane(decide_times[n]),
               snapshot_age,
               CASE WHEN is_first AND age IS NOT NULL THEN greatest(age - snapshot_age, 0) END,
               CASE WHEN placed > 0 AND placed_so_far = pending AND placed_at IS NULL THEN age END,
               CASE WHEN n = 1 THEN victims END, repair_counts[n], sane(repair_times[n])
        FROM entry
    )
    SELECT array_agg(job_id) INTO untried
    FROM entry WHERE is_first AND age IS NOT NULL AND placed = 0;
    IF untried IS NOT NULL THEN
        UPDATE job SET attempted_at = now() WHERE id = ANY (untried);
    END IF;

    SELECT array_agg(claim), array_agg(DISTINCT job_id), array_agg(DISTINCT machine_id)
    INTO accepted, changed_jobs, changed_machines
    FROM unnest(claims) AS claim WHERE verdicts[position] = 'placed';
END $$;

CREATE FUNCTION commit_claims(
    scheduler_name text, check_versions boolean, is_atomic boolean, snapshot_age float8,
    job_ids bigint[], job_versions int[], claim_counts int[], decide_times float8[],
    task_indexes int[], machine_ids int[], machine_versions bigint[], gpus bigint[] DEFAULT '{}',
    victim_transactions int[] DEFAULT '{}', victim_jobs bigint[] DEFAULT '{}',
    victim_indexes int[] DEFAULT '{}',
    repair_counts int[] DEFAULT '{}', repair_times float8[] DEFAULT '{}',
    fallback_transactions int[] DEFAULT '{}', fallback_machines int[] DEFAULT '{}',
    OUT verdicts text[], OUT changed_machines int[]
) LANGUAGE plpgsql SECURITY DEFINER
SET search_path = cellsched, pg_temp
SET lock_timeout = '5s'
SET plan_cache_mode = force_custom_plan
SET jit = off
AS $$
DECLARE
    claims claim[];
    victims victim[];
    exposed bigint[];
    evictable jsonb;
    quotas_before jsonb;
    quotas jsonb;
    pooled text[];
    evicted text[];
    claimed_machines int[];
    accepted claim[];
    changed_jobs bigint[];
BEGIN
    -- Under a stricter level, the rows read after waiting for a lock would be old ones.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'commit_claims needs READ COMMITTED';
    END IF;
    PERFORM admit_scheduler(scheduler_name);

    SELECT * INTO claims, claimed_machines
    FROM unpack_claims(
        job_ids, job_versions, claim_counts, task_indexes, machine_ids, machine_versions, gpus
    );
    IF cardinality(victim_jobs) > 0 THEN
        victims := ARRAY(
            SELECT named::victim
            FROM unnest(victim_transactions, victim_jobs, victim_indexes) AS named
        );
        exposed := jobs_exposed(victims);
    END IF;

    claimed_machines := claimed_machines || fallback_machines;
    PERFORM lock_jobs(job_ids || exposed), lock_machines(claimed_machines);
    quotas_before := lock_quotas(job_ids);
    pooled := CASE WHEN quotas_before ? '*/*' THEN pooled_counters() ELSE '{}' END;
    evictable := CASE WHEN victims IS NOT NULL THEN list_victims(victims, job_ids) END;
    SELECT * INTO quotas, verdicts, evicted FROM judge_claims(
        scheduler_name, check_versions, is_atomic, claims, job_ids, job_versions, claim_counts,
        claimed_machines, evictable, pooled, quotas_before
    );
    IF cardinality(fallback_machines) > 0 AND NOT (check_versions OR is_atomic)
        AND 'conflict' = ANY (verdicts)
    THEN
        SELECT * INTO claims, verdicts, quotas, repair_counts FROM fall_back(
            scheduler_name,
            ARRAY(SELECT pair::fallback FROM unnest(fallback_transactions, fallback_machines) pair),
            job_ids, job_versions, claim_counts, claimed_machines, evictable, pooled,
            claims, verdicts, quotas_before, repair_counts
        );
    END IF;

    SELECT * INTO accepted, changed_jobs, changed_machines FROM record_transactions(
        scheduler_name, sane(snapshot_age), job_ids, claim_counts, decide_times, claims, verdicts,
        cardinality(evicted), repair_counts, repair_times
    );
    IF 'conflict' = ANY (verdicts) THEN
        PERFORM record_collisions(scheduler_name, snapshot_age, machine_ids, verdicts);
    END IF;
    IF cardinality(evicted) > 0 THEN
        PERFORM evict(evicted, exposed, accepted);
    END IF;
    IF accepted IS NOT NULL THEN
        PERFORM place_claims(accepted, changed_jobs, changed_machines, pooled);
    END IF;
    IF quotas IS NOT NULL THEN
        PERFORM store_quotas(quotas);
    END IF;
END $$;
