"""`easy`: first come, first served, with EASY backfilling."""

from collections.abc import Sequence

from cellsched.schedulers import Context, Job, Snapshot, reserve
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.reserving import release


class Easy(Batch):
    """Starts jobs in order. The first that does not fit gets a reservation, and later ones may pass
    it only if they cannot delay it. With `shortest_first`, those are tried in order of `timeout`.
    """

    sees_placements = True
    reserve_after_seconds = None

    def __init__(self, shortest_first: bool = False) -> None:
        self.shortest_first = shortest_first

    def schedule(self, jobs: Sequence[Job], cell: Snapshot, context: Context) -> None:
        holders = [job for job in jobs if job.id in cell.reservations]
        # A promised start is not taken back just because another team's turn has come.
        waiting = iter(
            sorted(jobs, key=lambda job: (-job.priority, job.id not in cell.reservations))
        )
        for job in waiting:
            self.attempt(job, cell, context)
            if (cell.unclaimed(job) and reserve(job, cell, holders)) or context.seconds_left() <= 0:
                break
        else:
            return release(holders, cell)

        later = list(waiting)
        if self.shortest_first:
            later.sort(key=lambda job: (-job.priority, job.longest_seconds))
        return super().schedule(later, cell, context)
