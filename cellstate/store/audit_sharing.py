"""The audit of the rules by which teams and priorities share a cell.

A rule binds a placement as it was when that was made. So where a machine or a grant can change
afterwards, only later placements are held to it; `_SETTLED` covers commits that were under way.
"""

_SETTLED = "interval '10s'"

SHARING_INVARIANTS = {
    "Production is never oversold, unless its machine shrank": """
        SELECT format('%s has promised production %s millicores and %s bytes',
                      name, cpu_production_millis, memory_production_bytes)
        FROM machine WHERE NOT shrank
           AND (cpu_production_millis > cpu_millis OR memory_production_bytes > memory_bytes)
    """,
    "A task is charged at most its request, and nothing only if evicted or in an alloc": """
        SELECT format('task %s of job #%s is charged %s of %s millicores and %s of %s bytes',
                      index, job_id, cpu_used_millis, cpu_millis, memory_used_bytes, memory_bytes)
        FROM placement WHERE NOT CASE
            WHEN evicted_by IS NOT NULL OR alloc_id IS NOT NULL
                THEN (cpu_used_millis, memory_used_bytes) = (0, 0)
            WHEN is_estimated THEN cpu_used_millis BETWEEN 1 AND cpu_millis
                               AND memory_used_bytes BETWEEN 1 AND memory_bytes
            ELSE (cpu_used_millis, memory_used_bytes) = (cpu_millis, memory_bytes)
        END
    """,
    "No GPU, port or counter is given out beyond what its machine has": """
        SELECT format('%s has %s of %s, of which %s are held and %s counted as free',
                      name, amount(counters, key), key, held, amount(counters_free, key))
        FROM machine, LATERAL (
            SELECT key, sum(amount) FROM (
                SELECT key, value::bigint FROM placement, jsonb_each(holds)
                WHERE machine_id = machine.id
                UNION ALL SELECT jsonb_object_keys(counters || counters_free), 0
            ) AS each (key, amount) GROUP BY key
        ) AS counted (key, held)
        WHERE amount(counters, key) - held <> amount(counters_free, key)
           OR held > amount(counters, key) AND NOT shrank
    """,
    "A task holds the GPUs that it asked for": """
        SELECT format('task %s of job #%s asked for %s and holds %s', index, job_id, asks, holds)
        FROM placement
        WHERE asks ? 'gpu' AND evicted_by IS NULL AND (asks -> 'gpu')::bigint IS DISTINCT FROM (
            SELECT sum(value::bigint) FROM jsonb_each(holds) WHERE key LIKE 'gpu:%'
        )
    """,
    "A quota's use is the sum of its placements, and within its limit unless that was lowered": """
        SELECT format('%s/%s may use %s of %s, uses %s and counts %s as free',
                      quota.team, band, value, key, used, free -> key)
        FROM quota, jsonb_each(limits), LATERAL (
            SELECT coalesce(sum(
                (demand_of(live.cpu_millis, live.memory_bytes, live.asks) -> key)::bigint
            ), 0)
            FROM placement AS live JOIN job ON job.id = job_id
            WHERE alloc_id IS NULL
              AND (quota.team = '*' OR (job.team, band_of(live.priority)) = (quota.team, band))
        ) AS summed (used)
        WHERE value::bigint - used <> (free -> key)::bigint OR used > value::bigint AND NOT shrank
    """,
    "A team runs only in the bands that it was granted": f"""
        SELECT format('task %s of %s is in band %s', index, job.name, band_of(live.priority))
        FROM placement AS live JOIN job ON job.id = job_id LEFT JOIN team ON team.name = job.team
        WHERE alloc_id IS NULL AND NOT is_granted(bands, live.priority)
          AND (changed_at IS NULL OR live.placed_at > changed_at + {_SETTLED})
    """,
    "A victim is stopping, and was evicted by a priority that may do so": """
        SELECT format('task %s of job #%s, at priority %s, was evicted by priority %s',
                      index, job_id, priority, evicted_by)
        FROM placement
        WHERE evicted_by IS NOT NULL
          AND (stop_reason IS NULL OR NOT may_evict(evicted_by, priority))
    """,
    "A gang is placed whole and in one attempt, or is stopping whole": """
        SELECT format('%s has %s of %s members placed, in %s attempts, and %s stopping',
                      name, count(*), count, count(DISTINCT attempt), count(stop_reason))
        FROM job JOIN placement ON job_id = job.id WHERE gang GROUP BY job.id
        HAVING count(DISTINCT attempt) > 1 OR count(stop_reason) < count(*)
           AND (count(stop_reason) > 0 OR count(*) + succeeded <> count)
    """,
    "A task is on a machine that meets its constraints": """
        SELECT format('task %s of %s is on %s', index, job.name, machine.name)
        FROM placement AS live JOIN job ON job.id = job_id JOIN machine ON machine.id = machine_id
        WHERE stop_reason IS NULL AND live.placed_at >= described_at
          AND live.revision IS NOT DISTINCT FROM job.revision
          AND NOT may_run(
              machine.kind, machine.labels, capabilities,
              simulated, constraints, required_capabilities
          )
    """,
    "No job passes its max_per": """
        SELECT format('%s has %s tasks in one %s', job.name, count(*), key)
        FROM job JOIN placement AS live ON job_id = job.id JOIN machine ON machine.id = machine_id,
             jsonb_each(max_per)
        WHERE max_per <> '{}' AND stop_reason IS NULL AND live.placed_at >= described_at
          AND NOT is_retiring AND live.revision IS NOT DISTINCT FROM job.revision
        GROUP BY job.id, key, value, domain_of(key, machine.id, machine.labels)
        HAVING count(*) > value::bigint
    """,
    "A reservation is for one task, or a whole gang, of a job that waits": """
        SELECT format('job #%s reserves %s machines', job_id, cardinality(machine_ids))
        FROM reservation LEFT JOIN job ON id = job_id
        WHERE (cardinality(machine_ids) = CASE WHEN gang THEN count ELSE 1 END
               AND cardinality(machine_ids) <= pending) IS NOT TRUE
    """,
    "No lower priority has taken reserved room, other than to end in time": f"""
        SELECT format('%s has lost room that it keeps for %s', machine.name, holder.name)
        FROM reservation JOIN job AS holder ON holder.id = job_id
        JOIN machine ON machine.id = ANY (machine_ids) AND described_at < made_at, LATERAL (
            SELECT cardinality(array_positions(machine_ids, machine.id))
        ) AS kept (tasks), LATERAL (
            SELECT sum(cpu_used_millis), sum(memory_used_bytes),
                   bool_or(live.placed_at > made_at + {_SETTLED})
            FROM placement AS live JOIN job ON job.id = live.job_id
            WHERE machine_id = machine.id AND live.priority < holder.priority
              AND NOT is_estimated AND alloc_id IS NULL AND stop_reason IS NULL
              AND (job.kind = 'batch' AND start_at >= live.placed_at
                   + (job.timeout_seconds + job.grace_seconds) * interval '1s') IS NOT TRUE
        ) AS bound (cpu, memory, any_came_later)
        WHERE any_came_later AND (cpu + tasks * holder.cpu_millis > machine.cpu_millis
                                  OR memory + tasks * holder.memory_bytes > machine.memory_bytes)
    """,
    "An alloc holds its guests": """
        SELECT format('guests ask for %s millicores and %s bytes of alloc #%s, which has %s and %s',
                      cpu, memory, guests.alloc_id, alloc.cpu_millis, alloc.memory_bytes)
        FROM (
            SELECT machine_id, alloc_id, sum(cpu_millis) AS cpu, sum(memory_bytes) AS memory
            FROM placement WHERE alloc_id IS NOT NULL GROUP BY 1, 2
        ) AS guests
        JOIN machine AS host ON host.id = machine_id AND state IN ('ready', 'away')
        LEFT JOIN LATERAL (
            SELECT cpu_millis, memory_bytes FROM placement
            WHERE (machine_id, id) = (host.id, guests.alloc_id) AND is_alloc
        ) AS alloc ON true
        WHERE (cpu <= alloc.cpu_millis AND memory <= alloc.memory_bytes) IS NOT TRUE
    """,
}
