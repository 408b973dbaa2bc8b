"""Runs `cellsched ...` in a process forked from one that has imported it, which saves a second."""

import ctypes
import multiprocessing
import os
import signal
import sys
from contextlib import suppress

from cellsched.cli.main import main
from cellsched.local.process import Process

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        "cellsched.cli.app",
        "cellsched.cli.operate",
        "cellsched.cli.schedulers",
        "cellsched.server.app",
        "cellsched.schedulers.shadow",
        "cellsched.schedulers.loader",
    ]
)


def run_command(argv, environment, log_path):
    os.setsid()
    ctypes.CDLL(None).prctl(1, signal.SIGTERM, 0, 0, 0)  # PR_SET_PDEATHSIG
    os.chdir("/")
    os.environ.clear()
    os.environ.update(environment)
    with open(log_path, "ab") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    sys.argv = list(argv)
    main()


class ForkedProcess(Process):
    def start(self):
        self.log_path.touch()
        self._fork = _CONTEXT.Process(target=run_command, args=(self.argv, self.env, self.log_path))
        self._fork.start()

    @property
    def pid(self):
        return self._fork.pid

    def is_running(self):
        return self._fork.is_alive()

    def stop(self):
        for number in (signal.SIGTERM, signal.SIGCONT):
            with suppress(ProcessLookupError):
                if self.is_running():
                    os.kill(self.pid, number)
        self._fork.join()
