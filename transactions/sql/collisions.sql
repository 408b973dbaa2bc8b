-- Notes who won the races that a commit lost. Call it before the commit's own claims are placed.
--
-- The winner is whoever placed a task on that machine last: a rival, if one did so after the
-- snapshot. A placement bears the time at which its commit began, hence the second of slack.
CREATE FUNCTION record_collisions(
    scheduler_name text, snapshot_age float8, machine_ids int[], verdicts text[]
) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan  -- it finds every row by an index, at any size
SET enable_seqscan = off
AS $$
BEGIN
    INSERT INTO collision (loser, machine_id, claims, winner)
    SELECT scheduler_name, claim.machine_id, count(*), (
        SELECT scheduler
        FROM (
            SELECT (SELECT scheduler FROM job WHERE id = job_id),
                   date_part('epoch', now() - max(placed_at)) AS age
            FROM placement WHERE machine_id = claim.machine_id AND alloc_id IS NULL
            GROUP BY job_id
        ) AS tenant
        WHERE age <= snapshot_age + 1
        ORDER BY scheduler <> scheduler_name AND age <= snapshot_age DESC, age LIMIT 1
    )
    FROM unnest(machine_ids, verdicts) AS claim (machine_id, verdict)
    WHERE verdict = 'conflict' GROUP BY claim.machine_id;
END $$;
