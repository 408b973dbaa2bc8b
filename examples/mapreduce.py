"""The Omega paper's MapReduce scheduler, which widens jobs into idle room.

A job's tasks are its shards, and `hints: {workers: N}` is how many its owner asked to run at once.
It always gets those. `widen` says how many more it may have:

    none       no more
    relative   up to four times what it asked for
    capped     any number, until the cell is 60% full
    max        any number
"""

from cellsched.schedulers import Context, Job, Scheduler, Snapshot


class MapReduce(Scheduler):
    sees_all_jobs = True  # for each job's running tasks

    def __init__(self, widen: str = "capped") -> None:
        if widen not in ("none", "relative", "capped", "max"):
            raise ValueError("widen is none, relative, capped or max")
        self.widen = widen

    def place(self, job: Job, cell: Snapshot, context: Context) -> None:
        asked, running = job.hints.get("workers", job.count), len(job.machine_ids)
        spare_millis = (
            cell.machines.free.cpu_millis.sum() - 0.4 * cell.machines.capacity.cpu_millis.sum()
        )
        width = {
            "none": asked,
            "relative": 4 * asked,
            "capped": max(asked, running + int(spare_millis // job.cpu_millis)),
            "max": job.count,
        }[self.widen]
        wanted = max(min(width - running, len(job.tasks)), 0)
        cell.claim(job, cell.sample(job, wanted, context.rng))
