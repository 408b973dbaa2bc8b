"""Batches submissions so that no team waits for another team's lock or bulk write."""

import asyncio
from collections import Counter
from contextlib import AbstractAsyncContextManager
from functools import partial
from weakref import WeakValueDictionary

from cellsched.cellstate.store.database import Pool
from cellsched.cellstate.views import Submitted
from cellsched.server.group_commit import GroupCommit
from cellsched.server.locks import acquire_with_timeout
from cellsched.transactions import jobs

_SHARED_JOBS_PER_TEAM_MAX = 100

type Outcome = list[Submitted] | Exception


def _count_jobs(submission: jobs.Submission) -> int:
    return len(submission.jobs)


class Submitter:
    """Teams share one queue, whose writes skip locked teams.

    A team that is locked, or has many jobs queued, gets its own queue until that is empty.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._shared_queue = GroupCommit(partial(jobs.submit, pool, skip_locked=True), _count_jobs)
        self._team_queues: dict[str, GroupCommit[jobs.Submission, Outcome]] = {}
        self._job_counts = Counter[str]()
        self._team_locks = WeakValueDictionary[str, asyncio.Lock]()

    async def submit(self, submission: jobs.Submission) -> Outcome:
        team = submission.team
        self._job_counts[team] += len(submission.jobs)
        try:
            is_small = self._job_counts[team] <= _SHARED_JOBS_PER_TEAM_MAX
            if is_small and team not in self._team_queues:
                outcome = await self._shared_queue(submission)
                if not isinstance(outcome, jobs.TeamLockedError):
                    return outcome
            if team not in self._team_queues:
                self._team_queues[team] = GroupCommit(self._write_team_batch, _count_jobs)
            return await self._team_queues[team](submission)
        finally:
            self._job_counts[team] -= len(submission.jobs)
            if not self._job_counts[team]:
                del self._job_counts[team]
                self._team_queues.pop(team, None)

    def lock_team(self, team: str) -> AbstractAsyncContextManager[None]:
        """Precedes a write that takes the team's database lock, so only one holds a connection."""
        return acquire_with_timeout(self._team_locks.setdefault(team, asyncio.Lock()))

    async def _write_team_batch(self, submissions: list[jobs.Submission]) -> list[Outcome]:
        async with self.lock_team(submissions[0].team):
            return await jobs.submit(self._pool, submissions)
