"""Creates a task's namespaces, and joins them for its health checks. Runs in a forked child."""

import fcntl
import os
from contextlib import suppress

from cellsched.agents.libc import (
    MS_NODEV,
    MS_NOEXEC,
    MS_NOSUID,
    MS_REC,
    MS_SLAVE,
    PR_SET_DUMPABLE,
    drop_capabilities,
    mount,
    prctl,
)

SHARED_MEMORY = "/dev/shm"
_NS_GET_USERNS = 0xB701


def create_namespaces(*, replace_shared_memory: bool, hide_processes: bool) -> None:
    """For a task without an image. Does nothing without CAP_SYS_ADMIN."""
    try:
        os.unshare(os.CLONE_NEWNS | os.CLONE_NEWIPC)
        mount(b"", b"/", b"", MS_REC | MS_SLAVE)  # or the mounts below would reach the host
    except OSError:
        return
    if replace_shared_memory:
        with suppress(FileNotFoundError):
            mount(b"tmpfs", SHARED_MEMORY.encode(), b"tmpfs", MS_NOSUID | MS_NODEV)
    if hide_processes:
        # Before Linux 5.8, where the option would apply to the whole host, this name is invalid.
        with suppress(OSError):
            flags = MS_NOSUID | MS_NODEV | MS_NOEXEC
            mount(b"proc", b"/proc", b"proc", flags, b"hidepid=invisible")


def join_namespaces(pid: int) -> bool:
    """Joins those of `create_namespaces`. Returns False if the process is not in such ones."""
    with suppress(OSError):
        mounts, ipc = _open_namespace(pid, "mnt"), _open_namespace(pid, "ipc")
        # Still privileged, so never into mounts that the task itself could have arranged.
        if _is_current(fcntl.ioctl(mounts, _NS_GET_USERNS), "user"):
            os.setns(ipc)
            os.setns(mounts)
            return True
    return False


def join_sandbox(pid: int) -> None:
    """Called as the task's user. Returns in a child process, whose exit code this one relays."""
    user, mounts, *others = (
        _open_namespace(pid, name) for name in ("user", "mnt", "pid", "ipc", "cgroup")
    )
    # Unprivileged bubblewrap nests the command's user namespace in the one that owns the others.
    owner = fcntl.ioctl(mounts, _NS_GET_USERNS)
    if not _is_current(owner, "user"):
        os.setns(owner)
    for descriptor in (*others, mounts):
        os.setns(descriptor)
    if not os.path.sameopenfile(user, owner):
        os.setns(user)
    drop_capabilities()
    # Until exec, the child has the supervisor's memory and is visible to the task.
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)


def _open_namespace(pid: int, name: str) -> int:
    return os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY)


def _is_current(descriptor: int, name: str) -> bool:
    return os.path.samestat(os.fstat(descriptor), os.stat(f"/proc/self/ns/{name}"))
