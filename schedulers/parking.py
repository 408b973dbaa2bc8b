"""The jobs that found no room, or no quota, as columns: testing them all is a few NumPy calls."""

from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from cellsched.cellstate.machine_table import Ints
from cellsched.cellstate.records import Job
from cellsched.cellstate.shape import GPU, WHOLE_GPU

Floats = NDArray[np.float64]

_ID, _MEMBERS, _SECONDS, _NEEDS = 0, 1, 2, slice(3, None)


class Family:
    """Jobs that differ only in how much they ask for, and for how long."""

    def __init__(self, job: Job, lacks_quota: bool) -> None:
        self.example, self.lacks_quota = job, lacks_quota
        self.names = list(_needs(job, lacks_quota))
        self.jobs: list[Job] = []
        self.least_cpu_millis, self.least_memory_bytes = job.shape[:2]
        """Lower bounds."""
        self._slots: dict[int, int] = {}
        self._columns = np.empty((_NEEDS.start + len(self.names), 1))

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._slots

    def add(self, job: Job) -> None:
        slot = self._slots[job.id] = len(self.jobs)
        if slot == self._columns.shape[1]:
            self._columns = np.tile(self._columns, 2)
        members, needs = job.count if job.gang else 1, _needs(job, self.lacks_quota).values()
        self._columns[:, slot] = job.id, members, job.longest_seconds, *needs
        self.jobs.append(job)
        self.least_cpu_millis = min(self.least_cpu_millis, job.cpu_millis)
        self.least_memory_bytes = min(self.least_memory_bytes, job.memory_bytes)

    def remove(self, job: Job) -> None:
        slot, last = self._slots.pop(job.id), self.jobs.pop()
        if slot < len(self.jobs):
            self.jobs[slot], self._slots[last.id] = last, slot
            self._columns[:, slot] = self._columns[:, len(self.jobs)]

    def briefest(self) -> Job:
        return self.jobs[self._columns[_SECONDS, : len(self.jobs)].argmin()]

    def room(self, free: Callable[[str], Ints], devices: range) -> Floats:
        """A row for each of `names`, and a column for each machine that `free` speaks of."""
        return np.array(
            [_largest_gpu(free, devices) if name == GPU else free(name) for name in self.names],
            float,
        )

    def fitting(self, room: Floats, all_room: Callable[[], Floats]) -> Iterator[Job]:
        """Oldest first: those that fit a column of `room`, and if gangs, the sum of `all_room`."""
        columns = self._columns[:, : len(self.jobs)]
        needs, fits = columns[_NEEDS], np.zeros(len(self.jobs), bool)
        while room.size:  # a machine that has no more of anything than another adds nothing
            best = room[:, (room / self._columns[_NEEDS, :1]).min(0).argmax(), None]
            fits |= (needs <= best).all(0)
            room = room[:, (room > best).any(0)]
        if fits.any() and columns[_MEMBERS].max() > 1:
            total = all_room().clip(0).sum(1, keepdims=True)
            if GPU in self.names and not self.lacks_quota:  # shares of devices do not add up
                total[self.names.index(GPU)] = np.inf
            fits &= (needs * columns[_MEMBERS] <= total).all(0)
        slots = fits.nonzero()[0]
        return map(self.jobs.__getitem__, slots[columns[_ID, slots].argsort(kind="stable")].data)


class Parking:
    """One job for each likeness."""

    def __init__(self) -> None:
        self.families: dict[Hashable, Family] = {}
        self._parked: dict[Hashable, tuple[Job, Hashable]] = {}

    def __iter__(self) -> Iterator[Job]:
        return (job for job, _ in self._parked.values())

    def like(self, job: Job) -> Job | None:
        return self._parked.get(job.likeness, (None,))[0]

    def add(self, job: Job, lacks_quota: bool) -> None:
        self.remove(job)
        machines = job.shape.eligibility_key
        key = (
            job.priority,
            job.priority_boost,
            job.team,
            lacks_quota,
            machines,
            *_needs(job, lacks_quota),
        )
        if key not in self.families:
            self.families[key] = Family(job, lacks_quota)
        self.families[key].add(job)
        self._parked[job.likeness] = job, key

    def refresh(self, job: Job) -> None:
        known, key = self._parked[job.likeness]
        self.families[key].remove(known)
        self.families[key].add(job)
        self._parked[job.likeness] = job, key

    def remove(self, like: Job) -> None:
        if parked := self._parked.pop(like.likeness, None):
            job, key = parked
            (family := self.families[key]).remove(job)
            if not family.jobs:
                del self.families[key]


def _needs(job: Job, of_quota: bool) -> Mapping[str, int]:
    if of_quota:
        return job.shape.demand()
    return job.shape.needs() | ({GPU: job.gpu_millis} if job.gpu_millis else {})


def _largest_gpu(free: Callable[[str], Ints], devices: range) -> Ints:
    """The most GPU that one task could ask for: all the whole devices, or the largest share."""
    shares = np.array([free(f"{GPU}:{device}") for device in devices or [0]])
    return np.maximum(shares.max(0), WHOLE_GPU * (shares >= WHOLE_GPU).sum(0))
