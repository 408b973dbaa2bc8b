"""The bubblewrap command that runs a task in its image."""

import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from cellsched.agents.hierarchy import find_own_cgroups
from cellsched.agents.state import SCRIPTS
from cellsched.cellstate.attempts import Launch

WORK = "/work"
"""Where a task in an image finds its own directory."""
SCRIPT_DIRECTORY = "/.cellsched"
_OURS = {"dev", "proc", "sys", "tmp", WORK[1:], SCRIPT_DIRECTORY[1:]}
_SYS_DIRECTORIES = "block", "bus", "class", "dev", "devices", "kernel/mm", "module"
_HOST_DEVICES = Path("/dev")
ISOLATION_OPTIONS = "--unshare-pid", "--unshare-ipc", "--unshare-cgroup-try", "--cap-drop", "ALL"


def find_bubblewrap() -> str | None:
    paths = (f"{directory}/bwrap" for directory in os.get_exec_path())
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def sandboxed(
    launch: Launch, bubblewrap: str, own_directory: Path, cgroups: Mapping[str, str] | None = None
) -> list[str]:
    """Called as the task's user, who therefore reaches no volume that is closed to that user."""
    assert launch.root
    assert launch.command
    argv = [bubblewrap, *ISOLATION_OPTIONS, *_mount_image(Path(launch.root))]
    argv += "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", *_mount_sys(cgroups or {})
    argv += "--bind", str(own_directory), WORK
    argv += "--ro-bind-try", str(own_directory.with_name(SCRIPTS)), SCRIPT_DIRECTORY
    if launch.env.get("CUDA_VISIBLE_DEVICES"):
        # All, since CUDA numbers the GPUs that it can open, and not as their files are named.
        for device in _HOST_DEVICES.glob("nvidia*"):
            argv += "--dev-bind-try", str(device), f"/dev/{device.name}"
    for volume in launch.volumes:
        host, inside, mode = volume.split(":")
        argv += "--ro-bind" if mode == "ro" else "--bind", host, inside
    return [*argv, "--remount-ro", "/", "--chdir", launch.workdir or WORK, "--", *launch.command]


def _mount_image(root: Path) -> Iterator[str]:
    """With the host's resolv.conf, and the host's hosts file unless the image has filled one."""
    etc, names = root / "etc", ["resolv.conf", "hosts"]
    if os.path.islink(etc):
        yield from _bind_entries(root, "", _OURS)
        return
    if _is_regular(etc / "hosts") and (etc / "hosts").stat().st_size:
        names.remove("hosts")
    if all(_is_regular(etc / name) for name in names):
        yield from _bind_entries(root, "", _OURS)
    else:
        yield from _bind_entries(root, "", {*_OURS, "etc"})
        yield from ("--dir", "/etc")
        if etc.is_dir():
            yield from _bind_entries(etc, "/etc", names)
    for name in names:
        yield from ("--ro-bind-try", f"/etc/{name}", f"/etc/{name}")


def _is_regular(path: Path) -> bool:
    return path.is_file(follow_symlinks=False)


def _bind_entries(source: Path, target: str, excluded: Container[str]) -> Iterator[str]:
    """Entry by entry onto an empty directory, where missing mount points can then be created."""
    for entry in os.scandir(source):
        if entry.name in excluded:
            continue
        if entry.is_symlink():
            yield from ("--symlink", os.readlink(entry), f"{target}/{entry.name}")
        else:
            yield from ("--ro-bind", entry.path, f"{target}/{entry.name}")


def _mount_sys(cgroups: Mapping[str, str]) -> Iterator[str]:
    """The task's cgroup appears as the root, which is where runtimes look for their limits."""
    for name in _SYS_DIRECTORIES:
        yield from ("--ro-bind-try", f"/sys/{name}", f"/sys/{name}")
    is_v1 = "cpuacct" in cgroups
    if is_v1 and (cpuset := find_own_cgroups().get("cpuset")):
        cgroups = {**cgroups, "cpuset": cpuset}  # without it a JVM ignores every controller
    mounts = {f"/sys/fs/cgroup/{name if is_v1 else ''}": path for name, path in cgroups.items()}
    for target, path in mounts.items():
        yield from ("--ro-bind", path, target)


def find_sandbox_command(pids: Iterable[int]) -> int | None:
    """The command is pid 2 in the sandbox, after bubblewrap's init."""
    depth = len(_read_namespace_pids("self"))
    for pid in pids:
        with suppress(OSError):
            if _read_namespace_pids(pid)[depth:] == [b"2"]:
                return pid
    return None


def _read_namespace_pids(pid: int | str) -> list[bytes]:
    status = Path(f"/proc/{pid}/status").read_bytes()
    return status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()


def setup_failure(stderr: bytes) -> tuple[int, str] | None:
    """An exit code and a message, if all that a task wrote is that bubblewrap gave up."""
    if not stderr.startswith(b"bwrap: ") or stderr.count(b"\n") > 1:
        return None
    cause = stderr.decode(errors="replace").removeprefix("bwrap: ").strip()
    if cause.startswith("execvp "):
        return 127, f"Cannot run {cause[7:]}. It, and its libraries, must be in the image."
    return 126, f"Cannot enter its image: {cause}. Check the volumes and the workdir."
