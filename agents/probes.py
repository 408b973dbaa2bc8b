"""The supervisor's runs of health commands. Each is killed with all of its descendants."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass

from cellsched.agents.enclosure import Enclosure
from cellsched.agents.spawn import spawn_probe
from cellsched.agents.state import StateDirectory
from cellsched.agents.task import Task
from cellsched.agents.users import StartError


@dataclass(eq=False)
class _Probe:
    attempt_id: int
    enclosure: Enclosure
    deadline: float
    pid: int | None = None
    """Until it has been reaped."""
    is_killed: bool = False

    def kill(self) -> None:
        self.is_killed = True
        with suppress(OSError):
            self.enclosure.signal(signal.SIGKILL)
            if self.pid:  # it may not have entered the enclosure yet
                os.kill(self.pid, signal.SIGKILL)


class Probes:
    def __init__(self) -> None:
        self._probes: list[_Probe] = []

    def start(self, task: Task, state: StateDirectory) -> bool:
        """Returns whether it started. An earlier run for the task has timed out, and is killed."""
        attempt = task.attempt
        for probe in self._probes:
            if probe.attempt_id == attempt.id:
                probe.kill()
        if not (attempt.check and attempt.started_at and task.pid):
            return False
        with suppress(StartError, OSError):
            if main_pid := task.find_main_pid():
                deadline = time.monotonic() + attempt.check["timeout_seconds"]
                probe = _Probe(attempt.id, task.enclosure.create_child(), deadline)
                self._probes.append(probe)
                probe.pid = spawn_probe(attempt, task.launch, probe.enclosure, state, main_pid)
                probe.enclosure.adopt(probe.pid)
                return True
        return False

    def handle_exit(self, pid: int) -> int | None:
        """Returns the attempt's id if the pid was a probe whose result is still expected."""
        for probe in self._probes:
            if probe.pid == pid:
                probe.pid, was_killed = None, probe.is_killed
                probe.kill()
                return None if was_killed else probe.attempt_id
        return None

    def enforce(self) -> None:
        for probe in list(self._probes):
            if probe.pid is None and probe.enclosure.is_empty():
                with suppress(OSError):
                    probe.enclosure.remove()
                    self._probes.remove(probe)
            elif probe.pid is None or time.monotonic() >= probe.deadline:
                probe.kill()
