"""Finding, starting and ending a host's supervisor."""

import os
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from cellsched.agents.state import StateDirectory
from cellsched.cellstate.attempts import FORCED_GRACE_SECONDS_MAX
from cellsched.cellstate.errors import CellError

SHUTDOWN_TIMEOUT_SECONDS = FORCED_GRACE_SECONDS_MAX + 15
_KILL_TIMEOUT_SECONDS = 10
_SUPERVISOR_START_SECONDS = 60
_children: list[subprocess.Popen[bytes]] = []
"""The supervisors that this process started and has not reaped."""


def connect_supervisor(state: StateDirectory, use_cgroups: bool) -> socket.socket:
    """Connect to the host's supervisor, starting one if there is none."""
    started: subprocess.Popen[bytes] | None = None
    deadline = time.monotonic() + _SUPERVISOR_START_SECONDS
    while not (started and started.poll()) and time.monotonic() < deadline:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_SUPERVISOR_START_SECONDS)
        with state.socket_path() as path:
            if connection.connect_ex(path) == 0:
                return connection
        connection.close()
        # One that exits with 0 found its predecessor still leaving.
        if started is None or started.returncode == 0:
            started = _start_supervisor(state, use_cgroups)
            _children[:] = [started, *(child for child in _children if child.poll() is None)]
        time.sleep(0.01)
    raise CellError(f"The supervisor did not start. See {state.supervisor_log}.")


def _start_supervisor(state: StateDirectory, use_cgroups: bool) -> subprocess.Popen[bytes]:
    arguments = [str(state.path), "cgroups" if use_cgroups else "watchdog"]
    with open(state.supervisor_log, "ab") as errors:
        return subprocess.Popen(
            [sys.executable, "-P", "-X", "utf8", "-m", "cellsched.agents.supervisor", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
            cwd="/",
            env={key: value for key, value in os.environ.items() if "CELLSCHED" not in key},
            start_new_session=True,
        )


def find_supervisor(connection: socket.socket) -> psutil.Process:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return psutil.Process(struct.unpack("3i", peer)[0])


def shut_down(state: StateDirectory, *, use_cgroups: bool) -> None:
    """With the agent stopped: end every task, each within its grace, and then the supervisor."""
    # If the first has to be killed, a second one kills the tasks that it left.
    if not any(_stop_supervisor(state, use_cgroups) for _ in range(2)):
        raise CellError(
            f"The supervisor did not exit within {SHUTDOWN_TIMEOUT_SECONDS:g}s, and was killed. "
            f"Tasks may still be running. See {state.supervisor_log}."
        )


def _stop_supervisor(state: StateDirectory, use_cgroups: bool) -> bool:
    """Returns False if it had to be killed."""
    with connect_supervisor(state, use_cgroups) as connection, suppress(psutil.NoSuchProcess):
        supervisor = find_supervisor(connection)
        supervisor.resume()
        # It answers once it is ready for signals, and not at all if it was leaving anyway.
        with suppress(ConnectionError, TimeoutError):
            if connection.recv(1):
                supervisor.terminate()
        if not _wait_for_exit(supervisor, SHUTDOWN_TIMEOUT_SECONDS):
            supervisor.kill()
            _wait_for_exit(supervisor, _KILL_TIMEOUT_SECONDS)
            return False
    return True


def _wait_for_exit(process: psutil.Process, timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        if process.ppid() == os.getpid():
            process.wait()
    return True
