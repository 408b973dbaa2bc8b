"""Finds the cgroup that this process was started in, and readies it for tasks to go beneath."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cellsched.agents.cgroups import read, write
from cellsched.cellstate.errors import CellError

_V1_CONTROLLERS = ("cpu", "cpuacct", "memory", "pids")
_V2_CONTROLLERS = ("cpu", "memory", "pids")
_LEAF = "cellsched-daemons"


class NoCgroupsError(CellError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Cannot limit tasks with cgroups: {cause}. Start it in a cgroup of its own, as with "
            "`systemd-run --scope -p Delegate=yes cellsched ...` (add --user unless you are root), "
            "or Delegate=yes in its unit."
        )


@dataclass(frozen=True)
class Hierarchy:
    """A directory for each controller."""

    paths: dict[str, str]

    @property
    def version(self) -> int:
        return 1 if "cpuacct" in self.paths else 2

    def child(self, name: str) -> Hierarchy:
        return Hierarchy({key: f"{path}/{name}" for key, path in self.paths.items()})

    def create(self) -> None:
        """Make a cgroup that will hold other cgroups."""
        for path in set(self.paths.values()):
            Path(path).mkdir(exist_ok=True)
        if self.version == 2:
            _set_controllers(self.paths["cpu"], "+")

    def remove(self) -> None:
        for path in set(self.paths.values()):
            with suppress(OSError):
                os.rmdir(path)

    def limits(self) -> tuple[float, float]:
        """The tightest limits here and above, in millicores and bytes."""
        quota, memory = (
            (("cpu.cfs_quota_us", "cpu.cfs_period_us"), "memory.limit_in_bytes")
            if self.version == 1
            else (("cpu.max",), "memory.max")
        )
        cpu_limits, memory_limits = [float("inf")], [float("inf")]
        # A missing file or "max" sets no limit.
        for path in _lineage(self.paths["cpu"]):
            with suppress(OSError, ValueError):
                micros, period = map(int, " ".join(read(path, name) for name in quota).split())
                cpu_limits += [1000 * micros / period] if micros > 0 else []
        for path in _lineage(self.paths["memory"]):
            with suppress(OSError, ValueError):
                memory_limits.append(int(read(path, memory)))
        return min(cpu_limits), min(memory_limits)


def _lineage(path: str) -> list[str]:
    return [path, *map(str, Path(path).parents)]


def find_own_cgroups() -> dict[str, str]:
    """This process's directory for each mounted v1 controller, and under "" for v2."""
    memberships: dict[str, str] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), path)

    mounted = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        for key in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, ()):
            if key in memberships and Path(memberships[key]).is_relative_to(root):
                mounted[key] = str(Path(mount_point, Path(memberships[key]).relative_to(root)))
    return mounted


def own_hierarchy() -> Hierarchy:
    """The cgroup that this process was started in, or the one whose leaf it has moved to."""
    mounted = find_own_cgroups()
    if all(key in mounted for key in _V1_CONTROLLERS):
        return Hierarchy({key: mounted[key] for key in _V1_CONTROLLERS})
    if "" not in mounted:
        raise NoCgroupsError("the cpu, memory and pids controllers are not mounted")
    return Hierarchy(dict.fromkeys(_V2_CONTROLLERS, mounted[""].removesuffix(f"/{_LEAF}")))


def writable_hierarchy() -> Hierarchy:
    hierarchy = own_hierarchy()
    for path in hierarchy.paths.values():
        if not os.access(path, os.W_OK):
            raise NoCgroupsError(f"{path} is not writable")
    if hierarchy.version == 2:
        base = hierarchy.paths["cpu"]
        if missing := set(_V2_CONTROLLERS) - set(read(base, "cgroup.controllers").split()):
            raise NoCgroupsError(f"{base} has not been given {' or '.join(sorted(missing))}")
    return hierarchy


@contextmanager
def delegated() -> Iterator[Hierarchy]:
    """Yields a cgroup in which children can be made; the last process out leaves it as it was."""
    hierarchy = writable_hierarchy()
    if hierarchy.version == 1:
        yield hierarchy
        return
    base = hierarchy.paths["cpu"]
    try:
        _enable_controllers(base)
    except OSError as error:
        _step_back(base)
        raise NoCgroupsError(f"{base} cannot be set up ({error.strerror})") from None
    try:
        yield hierarchy
    finally:
        _step_back(base)


def _enable_controllers(base: str) -> None:
    # Only the true root, which has no cgroup.type, may hold both processes and controllers.
    # Elsewhere, enabling `cpu` with processes inside would silently make the cgroup threaded.
    if Path(base, "cgroup.type").exists() and (members := read(base, "cgroup.procs").split()):
        if members != [str(os.getpid())]:
            raise NoCgroupsError(f"{base} holds other processes too")
        Path(base, _LEAF).mkdir(exist_ok=True)
        write(f"{base}/{_LEAF}", "cgroup.procs", 0)
    if set(_V2_CONTROLLERS) - set(read(base, "cgroup.subtree_control").split()):
        _set_controllers(base, "+")


def _step_back(base: str) -> None:
    with suppress(OSError):
        alone = read(f"{base}/{_LEAF}", "cgroup.procs").split() == [str(os.getpid())]
        if alone and [path.name for path in Path(base).iterdir() if path.is_dir()] == [_LEAF]:
            _set_controllers(base, "-")
            write(base, "cgroup.procs", 0)
            os.rmdir(f"{base}/{_LEAF}")


def _set_controllers(path: str, sign: str) -> None:
    write(path, "cgroup.subtree_control", " ".join(sign + name for name in _V2_CONTROLLERS))
