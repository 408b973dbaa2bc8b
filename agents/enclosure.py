"""What holds a task's processes together and within its limits."""

import os
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from cellsched.cellstate.bands import PRODUCTION

MARKER = "CELLSCHED_MARKER"
"""Where there are no cgroups, a task's strays are known by this. Two cells may share an id."""


class Limits(NamedTuple):
    cpu_millis: int
    memory_bytes: int
    processes: int
    priority: int


def go_first_when_out_of_memory(priority: int) -> None:
    """Should the kernel ever have to choose, it takes the lowest priority, and production last."""
    if priority < PRODUCTION:
        with suppress(OSError):
            # Exec closes the descriptor.
            descriptor = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
            os.write(descriptor, b"%d" % (1000 - priority // 2))


class Meter(NamedTuple):
    cpu_seconds: float
    memory_bytes: int
    """Without the page cache that no process has mapped."""
    memory_peak_bytes: int | None
    """As the limit counts it, so with the page cache."""
    cache_bytes: int = 0


class Enclosure(Protocol):
    def build(self, limits: Limits) -> None: ...

    def enter(self) -> None:
        """Called in the task's first process, between fork and exec."""

    def adopt(self, pid: int) -> None:
        """Called in the supervisor, with the task's first process."""

    def trace(self) -> dict[str, Any]:
        """What a later supervisor needs to find this enclosure again."""

    def create_child(self) -> Enclosure:
        """A part of this enclosure, within its limits, that can be signalled on its own."""

    def list_pids(self) -> list[int]: ...

    def is_empty(self) -> bool: ...

    def signal(self, *numbers: int) -> None:
        """Send the signals to every process inside."""

    def ran_out_of_memory(self) -> bool: ...

    def read_meter(self) -> Meter: ...

    def remove(self) -> None:
        """Raises OSError while the kernel still counts a process inside."""


def find_enclosure(trace: dict[str, Any]) -> Enclosure:
    if "paths" in trace:
        from cellsched.agents.cgroups import cgroup_at

        return cgroup_at(trace["paths"])
    from cellsched.agents.watchdog import Watchdog  # psutil would slow every fork

    return Watchdog(**trace)
