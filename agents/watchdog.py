"""An enclosure for hosts where cgroups cannot be had: it watches processes instead.

Memory is checked a few times a second, so a task can pass its limit briefly. CPU and the number of
processes are not limited at all.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from cellsched.agents.enclosure import MARKER, Limits, Meter


def _identity(pid: int) -> list[str] | None:
    """Tells a process from any that had its pid before or will have it after."""
    try:
        start_ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    except OSError:
        return None
    return [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), start_ticks.decode()]


def _environment(process: psutil.Process) -> dict[str, str]:
    """It reads as empty in the middle of an exec, so give an orphan of ours a moment."""
    for _ in range(50):
        if (environment := process.environ()) or process.ppid() != os.getpid():
            break
        time.sleep(0.001)
    return environment


class Watchdog:
    """A task's processes are those in its session or with its marker, and their descendants."""

    def __init__(
        self, marker: str, pid: int | None = None, identity: list[str] | None = None
    ) -> None:
        self._marker = marker
        self._identity = identity
        self._leader = pid if pid and _identity(pid) == identity else None
        self._members: dict[int, psutil.Process] = {}
        self._strangers: set[int] = set()
        self._memory_limit_bytes = 0
        self._meter = Meter(0.0, 0, 0)

    def build(self, limits: Limits) -> None:
        self._memory_limit_bytes = limits.memory_bytes
        self._strangers = set(psutil.pids())

    def enter(self) -> None:
        pass

    def adopt(self, pid: int) -> None:
        self._leader, self._identity = pid, _identity(pid)

    def trace(self) -> dict[str, Any]:
        return {"marker": self._marker, "pid": self._leader, "identity": self._identity}

    def create_child(self) -> Watchdog:
        child = Watchdog(f"{self._marker}.{os.urandom(4).hex()}")
        child._strangers = set(psutil.pids())
        return child

    def list_pids(self) -> list[int]:
        return [process.pid for process in self._scan()]

    def _scan(self) -> list[psutil.Process]:
        pids = set(psutil.pids())
        self._strangers &= pids
        self._members = {pid: each for pid, each in self._members.items() if pid in pids}
        for pid in sorted(pids - self._strangers - self._members.keys()):
            with suppress(psutil.Error, OSError):
                if self._belongs(process := psutil.Process(pid)):
                    self._members[pid] = process
                    continue
            self._strangers.add(pid)
        alive = []
        for process in self._members.values():
            with suppress(psutil.Error):
                alive += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        return alive

    def _belongs(self, process: psutil.Process) -> bool:
        return (
            self._leader in (process.pid, os.getsid(process.pid))
            or process.ppid() in self._members
            or self._owns_marker(_environment(process).get(MARKER, ""))
        )

    def _owns_marker(self, marker: str) -> bool:
        return self._marker in (marker, marker.partition(".")[0])

    def is_empty(self) -> bool:
        return not self._scan()

    def signal(self, *numbers: int) -> None:
        for process in self._scan():
            with suppress(psutil.Error):
                for number in numbers:
                    process.send_signal(number)

    def ran_out_of_memory(self) -> bool:
        """As of the last `read_meter`."""
        return (self._meter.memory_peak_bytes or 0) > self._memory_limit_bytes

    def read_meter(self) -> Meter:
        cpu, resident, processes = 0.0, 0, self._scan()
        for process in processes:
            with suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:4])
                resident += process.memory_info().rss
        if resident > self._memory_limit_bytes:
            # Resident sizes count shared pages once per process. Be exact before killing.
            resident = 0
            for process in processes:
                with suppress(psutil.Error):
                    if process.cmdline() != psutil.Process().cmdline():  # forked, not yet exec'd
                        resident += process.memory_full_info().pss
        before = self._meter
        self._meter = Meter(
            max(cpu, before.cpu_seconds), resident, max(resident, before.memory_peak_bytes or 0)
        )
        return self._meter

    def remove(self) -> None:
        pass
