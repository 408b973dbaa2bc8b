"""Kills a host's `at_most_once` tasks when its lease runs out, before the cell can replace them.

It is a process of its own, so that it works while the agent and the supervisor are frozen or dead.
The supervisor writes it each new deadline.
"""

import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from cellsched.agents.enclosure import find_enclosure
from cellsched.agents.state import StateDirectory
from cellsched.agents.users import StartError
from cellsched.cellstate.clock import read_lease_clock

_AGAIN_SECONDS = 0.1
_TIMEOUT_SECONDS = 8.0
_BACKOFF_SECONDS_MIN, _BACKOFF_SECONDS_MAX = 1.0, 30.0
_READY = b"ready"


class Fuse:
    """The supervisor's end."""

    def __init__(self, state: StateDirectory) -> None:
        self._state = state
        self.stop_at = self.kill_at = 0.0
        self.pid: int | None = None
        self._retry_time = self._backoff_seconds = 0.0

    def renew(self, stop_at: float, kill_at: float) -> None:
        self.stop_at, self.kill_at = stop_at, kill_at
        if self.pid:
            with suppress(OSError):
                os.write(self._pipe, b"%f\n" % kill_at)

    def arm(self) -> None:
        """Returns once the process is ready, or raises `StartError`. Restarts back off."""
        if not self.pid and (overdue_seconds := time.monotonic() - self._retry_time) >= 0:
            delay = 0 if overdue_seconds > _BACKOFF_SECONDS_MAX else self._backoff_seconds
            try:
                self._start_process()
            except OSError as error:
                print(f"Cannot start the lease fence: {error}", file=sys.stderr)
            self._retry_time = time.monotonic() + delay
            self._backoff_seconds = min(max(2 * delay, _BACKOFF_SECONDS_MIN), _BACKOFF_SECONDS_MAX)
        if not self.pid:
            raise StartError(
                "The lease fence, which at_most_once needs, is not running on its machine. "
                f"See {self._state.supervisor_log}."
            )

    def _start_process(self) -> None:
        argv = [sys.executable, "-P", "-m", __name__, str(self._state.path), str(self.kill_at)]
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                stdin = os.POSIX_SPAWN_DUP2, theirs.fileno(), 0
                pid = os.posix_spawn(sys.executable, argv, os.environ, file_actions=[stdin])
            ours.settimeout(_TIMEOUT_SECONDS)
            with suppress(OSError):
                if ours.recv(len(_READY)):
                    ours.setblocking(False)
                    self.pid, self._pipe = pid, ours.detach()
                    return
            os.kill(pid, signal.SIGKILL)  # the supervisor reaps it

    def handle_exit(self) -> None:
        os.close(self._pipe)
        self.pid = None

    def disarm(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not os.waitpid(self.pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.001)
            self.handle_exit()


def _kill_tasks(state: StateDirectory) -> None:
    for attempt, trace in state.recall():
        if attempt.at_most_once and attempt.ended_at is None:
            with suppress(OSError):
                find_enclosure(trace).signal(signal.SIGKILL)


def main(state: StateDirectory, kill_at: float) -> None:
    for name in ("cgroups", "watchdog"):  # now, so that a failed import is a failed start
        import_module(f"cellsched.agents.{name}")
    with suppress(BrokenPipeError):  # the supervisor has died, and its tasks still need the fence
        os.write(0, _READY)
    while True:
        wait = kill_at - read_lease_clock()
        # In short steps, since select's own clock stops while the host is suspended.
        if select.select([0], [], [], min(wait, 1) if wait > 0 else _AGAIN_SECONDS)[0]:
            deadlines = []
            with suppress(ConnectionResetError):  # it died before it read `_READY`
                deadlines = os.read(0, 1 << 16).split()
            if not deadlines:
                return _kill_tasks(state)  # the supervisor has gone, so they are lost anyway
            kill_at = float(deadlines[-1])
        elif read_lease_clock() >= kill_at:
            _kill_tasks(state)


if __name__ == "__main__":
    main(StateDirectory(Path(sys.argv[1])), float(sys.argv[2]))
