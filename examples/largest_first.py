"""A policy that sees the whole queue: the largest tasks choose first, each the tightest machine."""

from collections.abc import Sequence

from cellsched.schedulers import Context, Job, Scheduler, Snapshot


class LargestFirst(Scheduler):
    def schedule(self, jobs: Sequence[Job], cell: Snapshot, context: Context) -> None:
        for job in sorted(jobs, key=lambda job: (-job.priority, -job.cpu_millis)):
            for _ in job.tasks:
                if not (machines := cell.feasible(job)):
                    break
                cell.claim(job, machines[machines.free.cpu_millis.argmin()])
            if context.seconds_left() <= 0:
                return
