"""One attempt under the supervisor, from its fork until its last process has gone."""

import math
import os
import signal
import time
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cellsched.agents.enclosure import Enclosure, Meter
from cellsched.agents.logs import LogWriter
from cellsched.agents.sandbox import find_sandbox_command, setup_failure
from cellsched.cellstate.attempts import FORCED_GRACE_SECONDS_MAX, Attempt, Launch, Reason, Stream
from cellsched.cellstate.units import format_bytes, format_seconds

EVICTION_GRACE_SECONDS_MAX = 120.0
_STOP_SIGNALS = signal.SIGTERM, signal.SIGCONT  # a suspended process could not handle the first
_CHARGE_BATCH_BYTES = 4 << 20
_FIRST_TAILS_SECONDS, _TAILS_SECONDS_MAX = 2.0, 60.0


@dataclass
class Task:
    attempt: Attempt
    launch: Launch
    enclosure: Enclosure
    pid: int | None = None
    """Of its first process, until that has been reaped."""
    failure_pipe: int | None = None
    outputs: dict[int, LogWriter] = field(default_factory=dict)
    """By the pipe that feeds each."""
    logs: dict[Stream, LogWriter] = field(default_factory=dict)
    has_new_output: bool = False
    is_on_lent_memory: bool = False
    _tails_due_seconds: float = _FIRST_TAILS_SECONDS
    _began: float = field(default_factory=time.monotonic)
    _kill_at: float = math.inf
    _cause: tuple[Reason, str | None] | None = None
    _exit_code: int | None = None
    _death: str | None = None
    _has_signalled_all: bool = False
    _sampled_peak_bytes: int = 0
    _cache_peak_bytes: int = 0
    _max_rss_bytes: int = 0

    def stop(self, reason: Reason, message: str | None = None, grace_max: float = math.inf) -> None:
        """The first cause stands, and none replaces the outcome of a task that ended by itself."""
        if self._cause is None and (self._exit_code is None or reason == "oom"):
            self._cause = reason, message
        self._terminate(min(self.launch.grace_seconds, grace_max))

    def fence(self, grace_max: float) -> None:
        """The lease is running out. If it has been killed already, that was the fuse."""
        if self.attempt.at_most_once and self._exit_code in (None, 128 + signal.SIGKILL):
            self._cause = self._cause or ("lost", "Its machine lost touch with the cell.")
            self._terminate(min(self.launch.grace_seconds, grace_max))

    def give_way(self) -> None:
        self.stop("preempted", "Its machine ran short of the memory that it had borrowed.", 0)

    @property
    def is_being_killed(self) -> bool:
        return self._kill_at <= time.monotonic()

    def read_meter(self) -> Meter | None:
        try:
            meter = self.enclosure.read_meter()
        except OSError:
            return None
        self._sampled_peak_bytes = max(self._sampled_peak_bytes, meter.memory_bytes)
        self._cache_peak_bytes = max(self._cache_peak_bytes, meter.cache_bytes)
        return meter

    def memory_bytes(self) -> int:
        return meter.memory_bytes if (meter := self.read_meter()) else 0

    def failed_to_start(self, message: str | None, reason: Reason = "start_failed") -> None:
        self._cause = reason, message

    def tails(self) -> dict[Stream, tuple[int, str]] | None:
        return {stream: tail for stream, log in self.logs.items() if (tail := log.tail())} or None

    def with_last_words(self, ended: Attempt) -> Attempt:
        ended = replace(ended, tails=self.tails())
        if self.launch.root and ended.exit_code == 1 and ended.reason == "error":
            _, errors = (ended.tails or {}).get("stderr", (0, ""))
            if failure := setup_failure(b64decode(errors)):
                code, message = failure
                return replace(ended, reason="start_failed", exit_code=code, message=message)
        return ended

    def tails_are_due(self) -> bool:
        """Now and then while it runs, in case its machine dies."""
        age = time.monotonic() - self._began
        if not self.has_new_output or age < self._tails_due_seconds:
            return False
        self.has_new_output, self._tails_due_seconds = False, age + min(age, _TAILS_SECONDS_MAX)
        return True

    def exited(self, status: int, max_rss_bytes: int) -> None:
        """The task is over when its first process is; whatever that left behind must follow."""
        code, self._max_rss_bytes = os.waitstatus_to_exitcode(status), max_rss_bytes
        self.pid, self._exit_code = None, code if code >= 0 else 128 - code
        self._death = f"It was ended by a signal: {signal.strsignal(-code)}." if code < 0 else None
        self._terminate(self.launch.grace_seconds)

    def enforce(self) -> None:
        self.read_meter()
        self._check_memory()
        timeout = self.launch.timeout_seconds
        if timeout is not None and time.monotonic() - self._began >= timeout:
            message = f"It ran past its timeout of {format_seconds(timeout)}."
            self.stop("timeout", message, FORCED_GRACE_SECONDS_MAX)
        if time.monotonic() >= self._kill_at:
            self._signal(signal.SIGKILL)

    def finish(self) -> Attempt | None:
        """The ended attempt, once nothing of it is left."""
        if self.pid is not None or not self.enclosure.is_empty():
            return None
        self._check_memory()
        is_unmeasured = self.attempt.cpu_seconds is None and self._exit_code is not None
        if is_unmeasured and (meter := self.read_meter()):
            peak = self._estimate_peak_bytes(meter)
            self.attempt = replace(
                self.attempt, cpu_seconds=meter.cpu_seconds, memory_peak_bytes=peak
            )
        try:
            self.enclosure.remove()
        except OSError:
            return None
        reason, message = self._cause or ("error" if self._exit_code else None, self._death)
        return replace(
            self.attempt,
            ended_at=time.time(),
            exit_code=self._exit_code,
            reason=reason,
            message=message,
        )

    def _estimate_peak_bytes(self, meter: Meter) -> int:
        """Samples miss brief peaks, and the kernel's peak includes the page cache."""
        kernel_peak = meter.memory_peak_bytes or 0
        if self._cause and self._cause[0] == "oom":
            return max(self._sampled_peak_bytes, kernel_peak)
        # Cache that came and went between samples is unknown, so the largest process bounds it.
        brief_peak = min(kernel_peak - self._cache_peak_bytes, self._max_rss_bytes)
        return max(self._sampled_peak_bytes, brief_peak)

    def _check_memory(self) -> None:
        # The counter, not the exit status: a task whose child was killed can still exit 0.
        try:
            exhausted = self._cause is None and self.enclosure.ran_out_of_memory()
        except OSError:
            return
        if not exhausted:
            return
        limit = self.attempt.memory_bytes
        peak = (meter.memory_peak_bytes if (meter := self.read_meter()) else None) or limit
        # The counter also counts kills for want of memory on the whole host.
        if peak < limit - _CHARGE_BATCH_BYTES and self.is_on_lent_memory:
            self._cause = "preempted", "Its machine ran out of the memory that it had borrowed."
        elif peak < limit - _CHARGE_BATCH_BYTES:
            self._cause = "oom", "Its machine ran out of memory. Lower the agent's --memory."
        self.stop("oom", f"It passed its memory limit of {format_bytes(limit)}. Ask for more.", 0)

    def _terminate(self, grace_seconds: float) -> None:
        if not grace_seconds:
            self._signal(signal.SIGKILL)
        elif self.pid is not None and self.launch.kill_mode == "main":
            if self._kill_at == math.inf:
                _signal_process(self.find_main_pid() or self.pid, *_STOP_SIGNALS)
        elif not self._has_signalled_all:
            self._has_signalled_all = True
            self._signal(*_STOP_SIGNALS)
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def find_main_pid(self) -> int | None:
        """In an image `pid` is bubblewrap's, and the command starts a little later."""
        return find_sandbox_command(self.enclosure.list_pids()) if self.launch.root else self.pid

    def _signal(self, *numbers: int) -> None:
        self.enclosure.signal(*numbers)
        # An unreaped child's pid cannot be another's. It may not have entered the enclosure yet.
        if self.pid is not None and (self.attempt.started_at is None or signal.SIGKILL in numbers):
            _signal_process(self.pid, *numbers)


def _signal_process(pid: int, *numbers: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # it may have become another user
        for number in numbers:
            os.kill(pid, number)
