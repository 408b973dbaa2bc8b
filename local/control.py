"""Starting a local cell in the background, and stopping one."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cellsched.agents.hierarchy import NoCgroupsError, delegated
from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import SHUTDOWN_TIMEOUT_SECONDS, shut_down
from cellsched.cellstate.errors import CellError
from cellsched.cellstate.settings import LocalAddress, local_address
from cellsched.local.home import Home
from cellsched.local.process import Process

_START_TIMEOUT_SECONDS = 3600  # an upgrade copies the database first
_STOP_TIMEOUT_SECONDS = SHUTDOWN_TIMEOUT_SECONDS + 120
_KILL_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Options:
    cpu_millis: int | None = None
    memory_bytes: int | None = None
    fake_machines: int = 0
    passive: bool = False
    port: int = 0
    lease_seconds: float = 30.0
    agent_arguments: list[str] = field(default_factory=list)
    dns_port: int = 0
    is_temporary: bool = False
    """The cell ends with the process that starts it, and its home is deleted."""


@contextmanager
def cgroups_if_possible() -> Iterator[NoCgroupsError | None]:
    """Yields what stands in the way, if anything. Enter it before starting any other process."""
    with ExitStack() as stack:
        obstacle = None
        try:
            stack.enter_context(delegated())
        except NoCgroupsError as error:
            obstacle = error
        yield obstacle


def start(home: Home, options: Options) -> Process:
    """Start a keeper, and return when its cell is ready."""
    home.create()
    arguments = [str(home.path), json.dumps(asdict(options))]
    argv = [sys.executable, "-P", "-m", "cellsched.local.keeper", *arguments]
    keeper = Process("keeper", argv, home.logs, outlives_us=not options.is_temporary)
    with cgroups_if_possible():
        keeper.start()
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        try:
            while not local_address(home.path):
                if not keeper.is_running():
                    raise CellError(keeper.last_words())
                if time.monotonic() > deadline:
                    raise CellError(
                        f"The cell did not start within {_START_TIMEOUT_SECONDS}s. See {home.logs}."
                    )
                time.sleep(0.02)
        except BaseException:
            keeper.stop()
            raise
    return keeper


def stop(home: Home) -> bool:
    """Stop the cell and its tasks. Returns whether it was up."""
    pid = home.keeper_pid()
    if pid and _stop_keeper(home, pid, signal.SIGTERM, _STOP_TIMEOUT_SECONDS):
        return True
    if pid and not _stop_keeper(home, pid, signal.SIGKILL, _KILL_TIMEOUT_SECONDS):
        raise CellError(f"The cell's main process, {pid}, did not exit after SIGKILL.")
    if home.agent.exists():
        # A keeper that was killed leaves its tasks running, for the next one to take over.
        with home.kept(), cgroups_if_possible() as obstacle:
            shut_down(StateDirectory(home.agent), use_cgroups=not obstacle)
    return pid is not None


def _stop_keeper(home: Home, pid: int, number: int, timeout_seconds: float) -> bool:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
        os.kill(pid, signal.SIGCONT)
    deadline = time.monotonic() + timeout_seconds
    while (is_running := home.keeper_pid() == pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not is_running


@contextmanager
def throwaway_cell(options: Options) -> Iterator[tuple[Home, LocalAddress]]:
    """A cell that leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="cellsched-") as path, cgroups_if_possible():
        home = Home(Path(path).resolve())
        keeper = start(home, replace(options, is_temporary=True))
        try:
            address = local_address(home.path)
            assert address
            yield home, address
        finally:
            # A second Ctrl-C must not delete the directory from under a cell that is stopping.
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            stop(home)
            keeper.stop()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
