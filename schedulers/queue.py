"""The order in which a scheduler takes its waiting jobs, and which of them it need not try.

Taking a job costs the same however many wait, and however many of those cannot fit.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count

from cellsched.cellstate.records import Job
from cellsched.schedulers.parking import Parking

Share = Callable[[str, int], float]
"""A team's share of the cell at a priority."""
_Line = list[tuple[int, int]]
"""A heap of negated priority boosts and job ids.

Entries that no longer hold are dropped when they reach the top.
"""


class Queue:
    """Highest priority first; within one, the team with the least; then by boost and age."""

    def __init__(self) -> None:
        self.rival_share = math.inf
        """While `ready` is offering a job: the share of the team whose turn is next."""
        self.parking = Parking()
        """One job for each likeness that is being skipped."""
        self._jobs: dict[int, Job] = {}
        self._lines: dict[int, dict[str, _Line]] = {}
        # The jobs that were skipped, by likeness. They come back one by one, each behind the last.
        self._skipped: dict[Hashable, _Line] = {}
        # Jobs out of their line, having been taken or told to rest, and when they may return.
        self._away: dict[int, float] = {}
        self._last_turn: dict[str, int] = {}
        self._ticks = count(1)

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._jobs

    def put(self, job: Job) -> None:
        """Add a job, or refresh one that is here."""
        known = self._jobs.get(job.id)
        if known and known.likeness == job.likeness:
            self._jobs[job.id] = job
            if self.is_blocked(job.id):
                self.parking.refresh(job)
                if job.max_per or job.gang:  # its own tasks decide where it fits
                    self.unblock([job])
            return
        if known:
            self.discard(job.id)
        self._jobs[job.id] = job
        self._line_up(job)

    def discard(self, job_id: int) -> None:
        if job := self._jobs.pop(job_id, None):
            self._away.pop(job_id, None)
            if self._skipped or self.parking.families:
                blocker = self.parking.like(job)
                if blocker is None or blocker.id == job_id:
                    self.unblock([job])

    def block(self, job: Job, lacks_quota: bool = False) -> None:
        """Skip this job and all like it, until it is unblocked."""
        self.parking.add(job, lacks_quota)

    def is_blocked(self, job_id: int) -> bool:
        blocker = job_id in self._jobs and self.parking.like(self._jobs[job_id])
        return bool(blocker and blocker.id == job_id)

    def unblock(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.parking.remove(job)
            self._bring_back(job.likeness)

    def rest(self, job_id: int, until: float) -> None:
        """For a job that has been offered."""
        if job_id in self._jobs:
            self._away[job_id] = until

    def next_awakening(self) -> float:
        return min(filter(None, self._away.values()), default=math.inf)

    def ready(self, now: float, share: Share = lambda *_: 0) -> Iterator[Job]:
        """The jobs to try, in order. Shares are read again after each; equal teams take turns."""
        for job_id in [job_id for job_id, until in self._away.items() if until <= now]:
            del self._away[job_id]
            self._line_up(self._jobs[job_id])
        for priority in sorted(self._lines, reverse=True):
            teams = self._lines[priority]
            turns = [(share(team, priority), self._last_turn.get(team, 0), team) for team in teams]
            heapify(turns)
            while turns:
                team = turns[0][2]
                if not (job := self._take(teams[team], priority, team)):
                    del teams[heappop(turns)[2]]
                    continue
                self.rival_share = min(turns[1:3])[0] if len(turns) > 1 else math.inf
                self._last_turn[team] = tick = next(self._ticks)
                yield job
                if len(turns) > 1:
                    heapreplace(turns, (share(team, priority), tick, team))

    def _line_up(self, job: Job) -> None:
        heappush(
            self._lines.setdefault(job.priority, {}).setdefault(job.team, []),
            (-job.priority_boost, job.id),
        )

    def _take(self, line: _Line, priority: int, team: str) -> Job | None:
        while line:
            job = self._jobs.get(heappop(line)[1])
            if not job or job.id in self._away or job.priority != priority or job.team != team:
                continue
            if self.parking.families and self.parking.like(job):
                heappush(self._skipped.setdefault(job.likeness, []), (0, job.id))
                continue
            self._away[job.id] = 0
            if self._skipped:
                self._bring_back(job.likeness)
            return job
        return None

    def _bring_back(self, likeness: Hashable) -> None:
        line = self._skipped.get(likeness)
        while line:
            job = self._jobs.get(heappop(line)[1])
            if not line:
                del self._skipped[likeness]
            if job and job.id not in self._away and job.likeness == likeness:
                return self._line_up(job)
        return None
