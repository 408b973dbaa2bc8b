"""One task's cgroup, on either version of the kernel's interface."""

import errno
import os
import signal
from contextlib import suppress
from typing import Any

from cellsched.agents.enclosure import Enclosure, Limits, Meter
from cellsched.cellstate.bands import band_of

_PERIOD_MICROS = 100_000
_CPU_WEIGHTS = {"best-effort": 1, "production": 10_000, "monitoring": 10_000}
"""Who gets the CPU when there is too little. Batch keeps the kernel's default, 100."""


def read(directory: str, name: str) -> str:
    descriptor, content = os.open(f"{directory}/{name}", os.O_RDONLY), b""
    try:
        while chunk := os.read(descriptor, 8192):
            content += chunk
    finally:
        os.close(descriptor)
    return content.decode()


def write(directory: str, name: str, value: object) -> None:
    descriptor = os.open(f"{directory}/{name}", os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def _read_memory(directory: str, *keys: str) -> tuple[int, int]:
    """Returns the memory in use and the other page cache, given the keys of four counters."""
    words = read(directory, "memory.stat").split()
    anonymous, shared, mapped, cache = (int(words[words.index(key) + 1]) for key in keys)
    resident = max(shared, mapped)  # shared memory that is mapped is in both
    return anonymous + resident, max(cache - resident, 0)


def _counter(directory: str, name: str, key: str) -> int:
    words = read(directory, name).split()
    return int(words[words.index(key) + 1])


class _Cgroup:
    """`paths` gives the directory for each controller; controllers mounted together share one."""

    def __init__(self, paths: dict[str, str]) -> None:
        self._paths = paths
        self._directories = self._owned_directories = sorted(set(paths.values()))
        self._cpu, self._memory, self._pids = paths["cpu"], paths["memory"], paths["pids"]

    def adopt(self, pid: int) -> None:
        pass

    def trace(self) -> dict[str, Any]:
        return {"paths": self._paths}

    def create_child(self) -> Enclosure:
        os.mkdir(child := f"{self._pids}/check-{os.urandom(4).hex()}")
        paths = {key: child if path == self._pids else path for key, path in self._paths.items()}
        cgroup = cgroup_at(paths)
        cgroup._owned_directories = [child]
        return cgroup

    def list_pids(self) -> list[int]:
        members: list[int] = []
        for path in _subtree(self._pids):
            with suppress(OSError):
                members += map(int, read(path, "cgroup.procs").split())
        return members

    def is_empty(self) -> bool:
        return not self.list_pids()

    def signal(self, *numbers: int) -> None:
        if signal.SIGKILL in numbers:
            # Nothing may fork between being listed and being killed.
            with suppress(FileNotFoundError):
                write(self._pids, "pids.max", 0)
        # A process from outside our PID namespace is listed as 0, and kill(0) would mean ourselves.
        for pid in filter(None, self.list_pids()):
            with suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.kill(pid, number)

    def remove(self) -> None:
        for directory in self._owned_directories:
            for path in _subtree(directory):
                os.rmdir(path)


def _subtree(directory: str) -> list[str]:
    """Deepest first. A task that runs as root may have made cgroups of its own inside."""
    try:
        is_leaf = os.stat(directory).st_nlink == 2
    except FileNotFoundError:
        return []
    return [directory] if is_leaf else [path for path, _, _ in os.walk(directory, topdown=False)]


class CgroupV2(_Cgroup):
    def build(self, limits: Limits) -> None:
        os.mkdir(self._cpu)
        write(
            self._cpu, "cpu.max", f"{limits.cpu_millis * _PERIOD_MICROS // 1000} {_PERIOD_MICROS}"
        )
        if weight := _CPU_WEIGHTS.get(band_of(limits.priority)):
            write(self._cpu, "cpu.weight", weight)
        write(self._memory, "memory.max", limits.memory_bytes)
        write(self._memory, "memory.oom.group", 1)
        with suppress(FileNotFoundError):  # absent without swap accounting
            write(self._memory, "memory.swap.max", 0)
        write(self._pids, "pids.max", limits.processes)

    def enter(self) -> None:
        write(self._cpu, "cgroup.procs", 0)

    def signal(self, *numbers: int) -> None:
        if signal.SIGKILL in numbers:
            with suppress(FileNotFoundError):  # from Linux 5.14
                write(self._pids, "cgroup.kill", 1)
        super().signal(*numbers)

    def ran_out_of_memory(self) -> bool:
        return _counter(self._memory, "memory.events", "oom_kill") > 0

    def read_meter(self) -> Meter:
        peak = None
        with suppress(FileNotFoundError):  # from Linux 5.19
            peak = int(read(self._memory, "memory.peak"))
        memory, cache = _read_memory(self._memory, "anon", "shmem", "file_mapped", "file")
        return Meter(_counter(self._cpu, "cpu.stat", "usage_usec") / 1e6, memory, peak, cache)


class CgroupV1(_Cgroup):
    def build(self, limits: Limits) -> None:
        for directory in self._directories:
            os.mkdir(directory)
        try:
            write(self._cpu, "cpu.cfs_quota_us", limits.cpu_millis * _PERIOD_MICROS // 1000)
        except OSError as error:
            # v1 refuses a quota above an ancestor's, which then is the tighter limit anyway.
            if error.errno != errno.EINVAL:
                raise
        if weight := _CPU_WEIGHTS.get(band_of(limits.priority)):
            write(self._cpu, "cpu.shares", weight * 1024 // 100)
        write(self._memory, "memory.limit_in_bytes", limits.memory_bytes)
        try:
            write(self._memory, "memory.memsw.limit_in_bytes", limits.memory_bytes)
        except FileNotFoundError:  # absent without swap accounting
            write(self._memory, "memory.swappiness", 0)
        write(self._pids, "pids.max", limits.processes)

    def enter(self) -> None:
        # Unlike cgroup.procs, `tasks` takes no host-wide lock, and a fresh child has one thread.
        for directory in self._directories:
            write(directory, "tasks", 0)

    def ran_out_of_memory(self) -> bool:
        return _counter(self._memory, "memory.oom_control", "oom_kill") > 0

    def read_meter(self) -> Meter:
        keys = "total_rss", "total_shmem", "total_mapped_file", "total_cache"
        memory, cache = _read_memory(self._memory, *keys)
        return Meter(
            int(read(self._paths["cpuacct"], "cpuacct.usage")) / 1e9,
            memory,
            int(read(self._memory, "memory.max_usage_in_bytes")),
            cache,
        )


def cgroup_at(paths: dict[str, str]) -> CgroupV1 | CgroupV2:
    return CgroupV1(paths) if "cpuacct" in paths else CgroupV2(paths)
