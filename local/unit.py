"""`agent --as-unit`: the main process of a host's systemd unit, or of its container.

On cgroup v2, systemd cannot start a process in a unit whose child cgroups are in use. So for tasks
to outlive an agent, it must be restarted from within its unit.
"""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from cellsched.agents.hierarchy import delegated
from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import shut_down
from cellsched.local.process import CELLSCHED, stop_child

_SIGNALS = signal.SIGHUP, signal.SIGTERM, signal.SIGINT, signal.SIGCHLD
_PAUSE_SECONDS = 2.0


def keep_agent(arguments: Sequence[str], state: StateDirectory) -> None:
    """Restarts the agent when it ends, or on SIGHUP. SIGTERM stops it, and then its tasks."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    with delegated():
        received: int = signal.SIGHUP
        while received in (signal.SIGHUP, signal.SIGCHLD):
            time.sleep(_PAUSE_SECONDS if received == signal.SIGCHLD else 0)
            agent = subprocess.Popen([*CELLSCHED, *arguments], preexec_fn=_unblock)
            while (received := signal.sigwait(_SIGNALS)) == signal.SIGCHLD:
                _reap_children(agent)
                if agent.poll() is not None:
                    break
            stop_child(agent)
        if state.path.exists():
            shut_down(state, use_cgroups=True)


def _reap_children(agent: subprocess.Popen[bytes]) -> None:
    """As PID 1 of a container, this process inherits orphans."""
    with suppress(ChildProcessError):
        while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if child.si_pid == agent.pid:
                agent.poll()
            else:
                os.waitpid(child.si_pid, 0)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
