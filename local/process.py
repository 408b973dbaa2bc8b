"""A child process that is kept running, and that does not outlive us."""

import ctypes
import os
import pwd
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import structlog

CELLSCHED = (sys.executable, "-P", "-m", "cellsched.cli")

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 60
_LOG_BYTES_MAX = 16 << 20

log = structlog.get_logger()


def as_user(user: pwd.struct_passwd | None) -> dict[str, Any]:
    """Arguments for `subprocess`."""
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}


def stop_child(child: subprocess.Popen[bytes], stop_signal: int = signal.SIGTERM) -> None:
    for number in (stop_signal, signal.SIGKILL):
        child.send_signal(number)
        child.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
            return
    log.error("process did not exit after SIGKILL", pid=child.pid)


@dataclass
class Process:
    name: str
    argv: Sequence[str]
    log_dir: Path
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    user: pwd.struct_passwd | None = None
    stop_signal: int = signal.SIGTERM
    pass_fds: Sequence[int] = ()
    cwd: str = "/"
    outlives_us: bool = False
    _child: subprocess.Popen[bytes] | None = None
    _started_at: float = 0.0
    _pause_seconds: float = 0.0

    @property
    def log_path(self) -> Path:
        return self.log_dir / f"{self.name}.log"

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    def start(self) -> None:
        prctl = ctypes.CDLL(None).prctl
        with self.log_path.open("ab") as output:
            self._child = subprocess.Popen(
                self.argv,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.cwd,
                env=self.env,
                pass_fds=self.pass_fds,
                # Out of reach of the terminal's Ctrl-C, so that parts are stopped in order.
                start_new_session=True,
                preexec_fn=None
                if self.outlives_us
                else lambda: prctl(_PR_SET_PDEATHSIG, self.stop_signal, 0, 0, 0),
                **as_user(self.user),
            )
        self._started_at = time.monotonic()

    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def tend(self) -> None:
        """Restart it if it has died, more slowly each time that it dies young, and cap its log."""
        if self.log_path.exists() and self.log_path.stat().st_size > _LOG_BYTES_MAX:
            self.log_path.with_suffix(".log.1").write_bytes(self.log_path.read_bytes())
            os.truncate(self.log_path, 0)
        age = time.monotonic() - self._started_at
        if not self.is_running() and age >= self._pause_seconds:
            self._pause_seconds = 0.5 if age > 30 else min(2 * self._pause_seconds or 0.5, 8)
            log.warning("restarting", part=self.name, log=str(self.log_path))
            self.start()

    def stop(self) -> None:
        if self._child:
            stop_child(self._child, self.stop_signal)

    def last_words(self) -> str:
        lines = self.log_path.read_text(errors="replace").strip().splitlines()
        return lines[-1].removeprefix("Error: ") if lines else "it wrote nothing"
