-- A transaction may name fallbacks: machines for whichever of its claims lose a race.

CREATE TYPE fallback AS (transaction int, machine_id int);

-- Judges the call again, with one more transaction at its end for each that has such claims. That
-- claims each lost task on each fallback in turn. The first that passes takes the claim's place.
CREATE FUNCTION fall_back(
    scheduler_name text, fallbacks fallback[], job_ids bigint[], job_versions int[],
    claim_counts int[], machine_ids int[], victims jsonb, pooled text[],
    INOUT claims claim[], INOUT verdicts text[], INOUT quotas jsonb, INOUT repair_counts int[]
) LANGUAGE plpgsql AS $$
DECLARE
    extended claim[] := claims;
    origins int[] := '{}';
    size int := cardinality(claims);
    extra record;
    moved claim;
    outcomes text[];
    number int;
BEGIN
    FOR extra IN
        SELECT lost.*, spare.machine_id AS spare_id
        FROM unnest(claims) AS lost
        JOIN unnest(fallbacks) WITH ORDINALITY AS spare USING (transaction)
        WHERE verdicts[lost.position] = 'conflict' AND lost.gpus = 0
          AND NOT (SELECT gang FROM job WHERE id = lost.job_id)
        ORDER BY lost.position, spare.ordinality
    LOOP
        IF extra.transaction IS DISTINCT FROM number THEN
            number := extra.transaction;
            job_ids := job_ids || extra.job_id;
            job_versions := job_versions || job_versions[number];
            claim_counts := claim_counts || 0;
        END IF;
        claim_counts[cardinality(job_ids)] := claim_counts[cardinality(job_ids)] + 1;
        origins := origins || extra.position;
        extended := extended || (
            size + cardinality(origins), cardinality(job_ids), extra.job_id, extra.index,
            extra.spare_id, 0, 0, NULL
        )::claim;
    END LOOP;

    SELECT judged.quotas, judged.verdicts INTO quotas, outcomes FROM judge_claims(
        scheduler_name, false, false, extended, job_ids, job_versions, claim_counts, machine_ids,
        victims, pooled, quotas
    ) AS judged;
    FOR n IN 1 .. cardinality(origins) LOOP
        CONTINUE WHEN outcomes[size + n] <> 'placed';
        moved := claims[origins[n]];
        moved.machine_id := (extended[size + n]).machine_id;
        claims[origins[n]] := moved;
        verdicts[origins[n]] := 'placed';
        repair_counts[moved.transaction] := least(
            coalesce(repair_counts[moved.transaction], 0) + 1, claim_counts[moved.transaction]
        );
    END LOOP;
END $$;
