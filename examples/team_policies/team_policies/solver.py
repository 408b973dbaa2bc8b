"""Places a batch of the queue at once, with OR-Tools, so that as many cores as possible get work.

A policy that takes one job at a time can put a small task where only a large one would have fitted.
"""

from collections.abc import Sequence

import numpy as np
from ortools.sat.python import cp_model

from cellsched.schedulers import Context, Job, Machines, Scheduler, Snapshot
from cellsched.schedulers.batch import Batch

JOBS_MAX, CANDIDATES_MAX = 30, 20


class Solver(Scheduler):
    def schedule(self, jobs: Sequence[Job], cell: Snapshot, context: Context) -> None:
        urgent = [job for job in jobs[:JOBS_MAX] if job.priority == jobs[0].priority]
        for job, machines in self._solve([job for job in urgent if _is_plain(job)], cell):
            cell.claim(job, machines[: len(cell.unclaimed(job))])
        # What the model leaves out, such as gangs, GPUs and eviction, goes the ordinary way.
        Batch().schedule(jobs, cell, context)

    def _solve(self, jobs: list[Job], cell: Snapshot) -> list[tuple[Job, Machines]]:
        if len(jobs) < 2 or cell.reservations:
            return []
        model, counts, work = cp_model.CpModel(), {}, []
        tenants: dict[int, list[tuple[Job, cp_model.IntVar]]] = {}
        for job in jobs:
            machines = cell.feasible(job)
            machines = machines[machines.free_share.argsort(kind="stable")[:CANDIDATES_MAX]]
            tasks = [model.new_int_var(0, int(room), "") for room in cell.room_for(job, machines)]
            model.add(sum(tasks) <= len(cell.unclaimed(job)))
            counts[job.id] = machines, tasks
            work += [job.cpu_millis * each for each in tasks]
            for id, each in zip(machines.id.tolist(), tasks, strict=True):
                tenants.setdefault(id, []).append((job, each))
        for id, pairs in tenants.items():
            free = cell.with_ids([id]).free
            model.add(sum(job.cpu_millis * n for job, n in pairs) <= int(free.cpu_millis[0]))
            model.add(sum(job.memory_bytes * n for job, n in pairs) <= int(free.memory_bytes[0]))
        model.maximize(sum(work))

        solver = cp_model.CpSolver()
        # Counted in work done, not in seconds, so that the same cell gives the same plan.
        solver.parameters.max_deterministic_time, solver.parameters.num_workers = 0.1, 1
        if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return []
        return [
            (job, machines.repeat(np.array([solver.value(each) for each in tasks], int)))
            for job in jobs
            for machines, tasks in [counts[job.id]]
        ]


def _is_plain(job: Job) -> bool:
    shape = job.shape
    has_rules = job.gang or job.max_per or job.prefer or job.spread
    return not (has_rules or shape.production or shape.gpu_millis or shape.counters)
