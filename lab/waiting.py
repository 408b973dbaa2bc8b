"""When a simulated job with tasks left is tried again."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable

from cellsched.lab.actors import SimulatedJob, SimulatedScheduler
from cellsched.lab.cell import SimulatedCell

RETRY_SECONDS = 1.0
ATTEMPTS_MAX, FRUITLESS_ATTEMPTS_MAX = 1000, 100
DECLINED_SECONDS_MAX = 60.0

Enqueue = Callable[[SimulatedJob, int], bool]


class PaperPatience:
    """Every job is tried again after a second, until it has been tried too often."""

    def pause(self, job: SimulatedJob, lost_some: bool, placed_some: bool) -> float | None:
        """For how long, or None if it is not to be queued by the clock."""
        has_nothing = len(job.waiting) == job.arrival.tasks
        if job.attempts < (FRUITLESS_ATTEMPTS_MAX if has_nothing else ATTEMPTS_MAX):
            return RETRY_SECONDS
        job.replica.scheduler.abandoned[job.id] = job
        job.waiting = ()
        return None

    def follow(self, job: SimulatedJob) -> None:
        """A job has left the queue, and others like it may have waited behind it."""

    def remove_job(self, job: SimulatedJob) -> None:
        """Its `likeness` is about to change, so it can no longer stand for the jobs behind it."""

    def offer_room(self, cell: SimulatedCell, machine_ids: Collection[int] | None = None) -> None:
        """Room has come free on these machines, or anywhere."""


class EndlessPatience(PaperPatience):
    """As in a live cell: no job is given up, and one that finds no room sleeps until there is."""

    def __init__(self, schedulers: Iterable[SimulatedScheduler], enqueue: Enqueue) -> None:
        self._schedulers, self._enqueue = list(schedulers), enqueue

    def pause(self, job: SimulatedJob, lost_some: bool, placed_some: bool) -> float | None:
        replica = job.replica
        if lost_some:
            return RETRY_SECONDS
        if replica.wants_whole_queue and replica.has_missed_room:
            return 0
        if replica.scheduler.cell.has_room(job.seen):
            job.declines = 0 if placed_some else job.declines + 1
            self.follow(job)
            return min(RETRY_SECONDS * 2 ** min(job.declines, 10), DECLINED_SECONDS_MAX)
        if replica.wants_whole_queue:  # any one of its jobs brings the others
            replica.scheduler.parked[replica] = deque([(job, job.ticket)])
        else:
            line = replica.scheduler.parked.setdefault(job.seen.likeness, deque())
            (line.append if job.attempts == 1 else line.appendleft)((job, job.ticket))
        return None

    def follow(self, job: SimulatedJob) -> None:
        if (scheduler := job.replica.scheduler).parked:
            self._unpark(scheduler, job.seen.likeness)

    def remove_job(self, job: SimulatedJob) -> None:
        parked, key = job.replica.scheduler.parked, job.seen.likeness
        if key in parked:
            parked[key] = deque(entry for entry in parked[key] if entry[0] is not job)
            self.follow(job)

    def _unpark(self, scheduler: SimulatedScheduler, key: Hashable) -> None:
        """Queue the first job of a kind. If it finds room, it queues the next in turn."""
        line = scheduler.parked.get(key)
        while line and not self._enqueue(*line.popleft()):
            pass
        if not line:
            scheduler.parked.pop(key, None)

    def offer_room(self, cell: SimulatedCell, machine_ids: Collection[int] | None = None) -> None:
        for scheduler in self._schedulers:
            if scheduler.cell is not cell:
                continue
            for replica in scheduler.replicas:
                replica.has_missed_room = True
            woken = [
                (cell.urgency(first.seen), key)
                for key, line in scheduler.parked.items()
                for first in [line[0][0]]
                if key is first.replica
                or cell.snapshot.may_evict(first.seen)
                or not first.waiting
                or cell.has_room(first.seen, machine_ids)
            ]
            for _, key in sorted(woken, key=lambda each: each[0]):
                self._unpark(scheduler, key)
