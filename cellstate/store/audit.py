"""`cellsched check`: recomputes from the rows what the counters and constraints should ensure."""

from cellsched.cellstate.store.audit_sharing import SHARING_INVARIANTS
from cellsched.cellstate.store.database import Database
from cellsched.cellstate.views import Invariant

_VIOLATIONS_SHOWN_MAX = 20

# Each is one statement, so one snapshot, and yields a sentence for each violation.
_INVARIANTS = {
    "A machine's use is the sum of its placements": """
        SELECT format('%s is charged %s for placements of %s', name, charged, placed)
        FROM machine, LATERAL (
            SELECT ARRAY[cpu_used_millis, memory_used_bytes,
                         cpu_production_millis, memory_production_bytes]::numeric[]
        ) AS sums (charged), LATERAL (
            SELECT ARRAY[coalesce(sum(cpu_used_millis), 0), coalesce(sum(memory_used_bytes), 0),
                         coalesce(sum(cpu_millis) FILTER (WHERE is_production), 0),
                         coalesce(sum(memory_bytes) FILTER (WHERE is_production), 0)]
            FROM placement, LATERAL (
                SELECT priority >= 200 AND evicted_by IS NULL AND alloc_id IS NULL
            ) AS band (is_production)
            WHERE machine_id = machine.id
        ) AS live (placed)
        WHERE charged <> placed
    """,
    "No machine is overcommitted, unless it shrank or its tasks grew": """
        SELECT format('%s may hold %s millicores and %s bytes, but has %s and %s',
                      name, cpu_ceiling_millis, memory_ceiling_bytes, cpu_millis, memory_bytes)
        FROM machine
        WHERE cpu_ceiling_millis <> greatest(cpu_millis, cpu_used_millis)
           OR memory_ceiling_bytes <> greatest(memory_bytes, memory_used_bytes)
    """,
    "Every placement has a machine and an active job": """
        SELECT format('task %s of job #%s is on machine #%s', index, job_id, machine_id)
        FROM placement
        WHERE NOT EXISTS (SELECT FROM machine WHERE id = machine_id)
           OR NOT EXISTS (SELECT FROM job WHERE id = job_id AND ended_at IS NULL)
    """,
    "Every job has its spec": """
        SELECT format('run %s of %s has none', run, name)
        FROM job WHERE NOT EXISTS (SELECT FROM job_spec WHERE job_id = id)
    """,
    "No task is lost, and a job's counters match its rows": """
        SELECT format('run %s of %s has handed out %s tasks and counts %s, but its rows give %s',
                      run, name, next_index, (starting, running, job.requeued, job.failed),
                      (live.unstarted, live.started, excepted.requeued, excepted.failed))
        FROM job, LATERAL (
            SELECT count(*) - count(started_at) AS unstarted, count(started_at) AS started
            FROM placement WHERE job_id = job.id AND NOT is_retiring
        ) AS live, LATERAL (
            SELECT count(*) FILTER (WHERE state <> 'failed' AND index < job.count) AS requeued,
                   count(*) FILTER (WHERE state = 'failed') AS failed, count(*) AS total
            FROM task WHERE job_id = job.id
        ) AS excepted
        WHERE (starting, running, job.requeued, job.failed)
               <> (live.unstarted, live.started, excepted.requeued, excepted.failed)
           OR retiring <> (SELECT count(*) FROM placement WHERE job_id = job.id AND is_retiring)
           OR next_index <> starting + running + succeeded + excepted.total
    """,
    "No task is placed twice": """
        SELECT format('task %s of %s is placed, yet also waits or has succeeded', index, name)
        FROM placement JOIN job ON job.id = job_id
        WHERE index >= next_index
           OR NOT is_retiring AND EXISTS (
               SELECT FROM task WHERE (job_id, index) = (placement.job_id, placement.index)
           )
           OR kind = 'batch' AND NOT gang AND NOT is_retiring AND EXISTS (
               SELECT FROM history
               WHERE (job_id, index, state) = (placement.job_id, placement.index, 'succeeded')
           )
    """,
    "No batch task outside a gang succeeded twice": """
        SELECT format('task %s of %s succeeded %s times', index, name, count(*))
        FROM history JOIN job ON job.id = job_id
        WHERE kind = 'batch' AND NOT gang AND state = 'succeeded'
        GROUP BY job_id, name, index HAVING count(*) > 1
    """,
    "No job has started before its dependencies succeeded": """
        SELECT format('run %s of %s started, but not after %s', job.run, job.name, before.name)
        FROM job JOIN job AS before ON before.id = ANY (job.after_ids)
        WHERE job.after_ids IS NOT NULL AND job.next_index > 0
          AND (before.ended_at IS NULL OR before.failed > 0 OR before.stopped_at IS NOT NULL)
    """,
    "A job has ended exactly when nothing is left of it": """
        SELECT format('run %s of %s has %s tasks left', run, name, pending + starting + running)
        FROM job
        WHERE (ended_at IS NOT NULL) <> (
            pending + starting + running + retiring = 0
            AND (kind = 'batch' OR stopped_at IS NOT NULL)
        )
    """,
}


async def audit(database: Database) -> list[Invariant]:
    # These queries must not be planned for tables that were empty a moment ago.
    await database.execute("ANALYZE (SKIP_LOCKED) job, placement, machine, task, history")
    return await check_invariants(database)


async def check_invariants(database: Database) -> list[Invariant]:
    results = []
    for name, query in (_INVARIANTS | SHARING_INVARIANTS).items():
        rows = await database.fetch(f"{query} LIMIT {_VIOLATIONS_SHOWN_MAX}")
        results.append(Invariant(name, [violation for (violation,) in rows]))
    return results
