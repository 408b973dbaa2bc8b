"""A cell of real processes, each started by the command that an operator would type."""

import os
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import shut_down
from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.sockets import is_taken
from cellsched.cellstate.store.admin import admin_transaction
from cellsched.client import Client, UnavailableError
from cellsched.local.control import cgroups_if_possible
from cellsched.local.process import Process
from cellsched.transactions import tokens
from tests.commands import PROGRAM
from tests.waiting import until
lazy from tests.forked_process import ForkedProcess


def free_port():
    """One that nothing else will take, however long it stays unbound.

    The kernel and the cells choose from higher ranges. Other tests are kept off it by an abstract
    socket of its name, which is held until this process ends.
    """
    for port in range(10_000, 20_000):
        with socket.socket(socket.AF_UNIX) as claim, suppress(OSError):
            claim.bind(f"\0cellsched-test-port-{port}")
            if not is_taken(port):
                claim.detach()
                return port
    raise AssertionError("no port is free")


def answers(client):
    with suppress(UnavailableError):
        client.machines()
        return True
    return False


class Cluster(ExitStack):
    def __init__(self, database_url, program=(PROGRAM,)):
        super().__init__()
        self.program = program
        self.directory = Path(
            self.enter_context(tempfile.TemporaryDirectory("", "cellsched-test-"))
        )
        self.directory.chmod(0o755)
        self.has_cgroups = not self.enter_context(cgroups_if_possible())
        self.database_url, self.url = database_url, f"http://127.0.0.1:{free_port()}"
        self.agent_token = self.token("agent", role=Role.AGENT)
        self.user_token = self.token("user", run_as=str(os.geteuid()))
        self.client = self.connect()
        self._count = 0

    def __exit__(self, *error):
        try:
            if not any(error) and answers(client := self.connect(retry_seconds=0)):
                assert not [each for each in client.check() if each.violations]
        finally:
            for log in (
                sorted(self.directory.glob("*.log")) if "PYTEST_VERSION" in os.environ else ()
            ):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}")
            super().__exit__(*error)

    def connect(self, token=None, **options):
        return self.enter_context(Client(self.url, token or self.user_token, **options))

    def token(self, name, **identity):
        with admin_transaction(self.database_url, any_schema=True) as connection:
            return tokens.create(connection, Identity(name, **identity))

    def env(self, token=None):
        return os.environ | {
            "CELLSCHED_DATABASE_URL": self.database_url,
            "CELLSCHED_SECRET_KEY": "k" * 32,
            "CELLSCHED_URL": self.url,
            "CELLSCHED_TOKEN": token or self.user_token,
        }

    def start(self, name, *argv, token=None):
        self._count += 1
        # Another release, another lease clock and a benchmark each need a new interpreter.
        can_fork = argv[0] == PROGRAM and name != "agent" and "TEST_LEASE_CLOCK" not in os.environ
        process_type = ForkedProcess if can_fork and "_pytest.main" in sys.modules else Process
        process = process_type(f"{self._count}-{name}", argv, self.directory, self.env(token))
        self.callback(process.stop)
        process.start()
        return process

    def server(self, *options):
        address = self.url.removeprefix("http://")
        process = self.start("server", *self.program, "server", "--listen", address, *options)
        until(partial(answers, self.connect(retry_seconds=0)))
        return process

    def servers(self, count, *options):
        urls, processes = [], []
        for _ in range(count):
            urls.append(url := f"http://127.0.0.1:{free_port()}")
            self.url = url
            processes.append(self.server(*options))
        self.url = ",".join(urls)
        self.client = self.connect()
        return processes

    def scheduler(self, policy="batch", *options):
        return self.start("scheduler", *self.program, "scheduler", "run", str(policy), *options)

    def agent(self, name="host", *options, state=None):
        state = StateDirectory(self.directory / (state or name))
        if not state.path.exists():
            state.create()
            self.callback(shut_down, state, use_cgroups=self.has_cgroups)
        argv = ["agent", "--name", name, "--state-dir", str(state.path), "--cpu=4", "--memory=8Gi"]
        argv += ["--address=127.0.0.1", "--gpus=0"]
        argv += [] if self.has_cgroups else ["--watchdog"]
        return self.start("agent", *self.program, *argv, *options, token=self.agent_token)

    def fake_machines(self, count):
        argv = sys.executable, "-m", "cellsched.local.fake", str(count)
        return self.start("fakes", *argv, token=self.agent_token)

    def running(self, name, count=1):
        """Waits until that many of the job's tasks run, and returns their attempts."""
        until(lambda: self.client.status(name).tasks.running == count)
        return [each for each in self.client.tasks(name) if each.state == "running"]


def kill(process):
    os.kill(process.pid, 9)
    until(lambda: not process.is_running())
