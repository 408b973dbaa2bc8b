"""Takes back lent memory when its owners want it, before the kernel would choose whom to kill."""

import math
import time
from collections.abc import Collection
from pathlib import Path

from cellsched.agents.task import Task
from cellsched.cellstate.bands import PRODUCTION
from cellsched.cellstate.estimates import MARGIN

_GROWTH_BYTES_PER_SECOND = 4 << 30
_PAUSE_SECONDS_MAX = 0.2
_HOST_RESERVE = 0.03


class MemoryGuard:
    """Acts only while the tasks have asked for more than the machine has, and spares production."""

    def __init__(self) -> None:
        self.capacity_bytes = math.inf
        self.next_check = 0.0

    def check(self, tasks: Collection[Task]) -> None:
        if (now := time.monotonic()) < self.next_check:
            return
        self.next_check = now + _PAUSE_SECONDS_MAX
        if sum(task.attempt.memory_bytes for task in tasks) <= self.capacity_bytes:
            return
        uses = [(task, task.memory_bytes()) for task in tasks]
        # With the same margin as the estimates, so that what the cell admitted is never too much.
        needs = [(t, min(use * MARGIN, t.attempt.memory_bytes)) for t, use in uses]
        spare = min(self.capacity_bytes - sum(need for _, need in needs), _host_spare_bytes())
        spare += sum(need for task, need in needs if task.is_being_killed)

        borrowers = [each for each in needs if each[0].attempt.priority < PRODUCTION]
        for task, need in sorted(borrowers, key=lambda each: _order(each[0])):
            task.is_on_lent_memory = True
            if spare < 0 and not task.is_being_killed:
                task.give_way()
                spare += need
        self.next_check = now + min(max(spare, 0) / _GROWTH_BYTES_PER_SECOND, _PAUSE_SECONDS_MAX)


def _order(task: Task) -> tuple[int, float]:
    """The lowest priority first, and of that the youngest, which loses the least work."""
    return task.attempt.priority, -(task.attempt.started_at or math.inf)


def _host_spare_bytes() -> float:
    words = Path("/proc/meminfo").read_text().split()
    total, available = (int(words[words.index(key) + 1]) for key in ("MemTotal:", "MemAvailable:"))
    return (available - _HOST_RESERVE * total) * 1024
