"""The process behind `cellsched up`: starts each part of a cell, and restarts any that dies."""

import asyncio
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import structlog

from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import shut_down
from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.daemon import start_daemon
from cellsched.cellstate.errors import CellError
from cellsched.cellstate.settings import KEY_VARIABLE, LocalAddress
from cellsched.cellstate.sockets import listen_on, listen_on_tcp_and_udp
from cellsched.cellstate.store.admin import admin_transaction, read_version
from cellsched.cellstate.store.cell import count_heard_from
from cellsched.cellstate.store.database import connect
from cellsched.local.control import Options, cgroups_if_possible
from cellsched.local.fake import fake_machines
from cellsched.local.home import Home
from cellsched.local.postgres import Postgres
from cellsched.local.process import CELLSCHED, Process
from cellsched.migrations import upgrade
from cellsched.transactions import machines, tokens
from cellsched.transactions.actions import own_user

SCHEDULERS = ("batch", "service")
MACHINE_NAME = "local"
_READY_SECONDS = 300
_TEND_SECONDS = 0.25

log = structlog.get_logger()


class Keeper:
    def __init__(self, home: Home, options: Options) -> None:
        self._home, self._options = home, options
        self._parts: list[Process] = []
        self._stack = ExitStack()
        self._stopping: int | None = None

    def run(self, on_ready: Callable[[LocalAddress], None] = lambda _: None) -> int:
        """Returns the signal that ended it, once the cell and its tasks have stopped."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM:
                signal.signal(number, lambda number, _: setattr(self, "_stopping", number))
        self._home.create()
        with self._stack as stack:
            stack.enter_context(self._home.kept())
            address = self._start()
            if asyncio.run(self._wait_until_ready(address.database_url)):
                stack.enter_context(self._home.publishing(address))
                on_ready(address)
            while not self._stopping:
                for part in self._parts:
                    part.tend()
                time.sleep(_TEND_SECONDS)
        return self._stopping

    def _start(self) -> LocalAddress:
        home, options, stack = self._home, self._options, self._stack
        if obstacle := stack.enter_context(cgroups_if_possible()):
            log.warning("holding memory limits with a watchdog, and no others", why=str(obstacle))
        listener = stack.enter_context(listen_on(f"127.0.0.1:{options.port}", "--port"))
        tcp, udp = map(
            stack.enter_context,
            listen_on_tcp_and_udp(f"127.0.0.1:{options.dns_port}", "--dns-port"),
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        dns = f"127.0.0.1:{tcp.getsockname()[1]}"

        postgres = Postgres(home.postgres, home.logs)
        self._keep(postgres.process)
        postgres.start()
        self._prepare_database(postgres)
        with admin_transaction(postgres.url) as connection:
            owner, agent = (
                Identity("local-owner", Role.ADMIN, run_as=own_user()),
                Identity("local-agent", Role.AGENT),
            )
            owner_token = tokens.create(connection, owner, replace=True)
            agent_token = tokens.create(connection, agent, replace=True)
        asyncio.run(self._reset_machines(postgres.url))

        # The server inherits its sockets, so that a restart keeps the ports and drops no caller.
        database = {"CELLSCHED_DATABASE_URL": postgres.url}
        server = ["server", f"--listen-fd={listener.fileno()}", f"--lease={options.lease_seconds}s"]
        server += ["--dns-fds", str(tcp.fileno()), str(udp.fileno())]
        keyed = database | {KEY_VARIABLE: home.secret_key()}
        self._launch("server", [*CELLSCHED, *server], keyed, listener, tcp, udp)
        for name in SCHEDULERS:
            self._launch(f"scheduler-{name}", [*CELLSCHED, "scheduler", "run", name], database)

        api = {"CELLSCHED_URL": url, "CELLSCHED_TOKEN": agent_token}
        state = StateDirectory(home.agent)
        state.create()
        stack.callback(shut_down, state, use_cgroups=not obstacle)
        arguments = [f"--name={MACHINE_NAME}", f"--state-dir={home.agent}", "--address=127.0.0.1"]
        arguments += options.agent_arguments
        arguments += [f"--cpu={options.cpu_millis}m"] if options.cpu_millis else []
        arguments += [f"--memory={options.memory_bytes}B"] if options.memory_bytes else []
        arguments += ["--watchdog"] if obstacle else []
        self._launch("agent", [*CELLSCHED, "agent", *arguments], api)
        if options.fake_machines and not options.passive:
            fleet = [sys.executable, "-P", "-m", "cellsched.local.fake", str(options.fake_machines)]
            self._launch("fake-machines", fleet, api)
        return LocalAddress(url, owner_token, agent_token, postgres.url, dns)

    def _prepare_database(self, postgres: Postgres) -> None:
        if not self._options.is_temporary:
            postgres.retain_server()
        with admin_transaction(postgres.url, any_schema=True) as connection:
            version = read_version(connection)
        version.require_not_newer()
        if version.is_current:
            return
        if version.revision:
            timestamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
            postgres.back_up(self._home.backups / f"{timestamp}-schema-{version.revision}")
        upgrade(postgres.url)

    def _keep(self, part: Process) -> None:
        self._parts.append(part)
        self._stack.callback(part.stop)

    def _launch(
        self, name: str, argv: list[str], settings: dict[str, str], *inherited: socket.socket
    ) -> None:
        # Settings meant for another cell, or another PostgreSQL, must not reach this one.
        env = {k: v for k, v in os.environ.items() if not k.startswith(("CELLSCHED_", "PG"))}
        fds = [each.fileno() for each in inherited]
        part = Process(name, argv, self._home.logs, env | settings, pass_fds=fds)
        self._keep(part)
        part.start()

    async def _reset_machines(self, database_url: str) -> None:
        fakes = fake_machines(self._options.fake_machines)
        connection = await connect(database_url)
        await machines.remove_fake_machines(connection, keep=[fake.name for fake in fakes])
        await machines.mark_away(connection)
        if self._options.passive:
            await machines.register(connection, fakes, passive=True)
        self._began = await connection.fetchval("SELECT now()")
        await connection.close()

    async def _wait_until_ready(self, database_url: str) -> bool:
        """Ready is when every scheduler and every machine has been heard from since the start."""
        options, deadline = self._options, time.monotonic() + _READY_SECONDS
        expected = len(SCHEDULERS) + 1 + (0 if options.passive else options.fake_machines)
        connection = await connect(database_url)
        try:
            while await count_heard_from(connection, self._began, SCHEDULERS) < expected:
                for part in self._parts:
                    if not part.is_running():
                        raise CellError(
                            f"The {part.name} did not start: {part.last_words()} "
                            f"See {part.log_path}."
                        )
                if time.monotonic() > deadline:
                    raise CellError(f"The cell did not become ready. See {self._home.logs}.")
                if self._stopping:
                    return False
                await asyncio.sleep(0.03)
        finally:
            await connection.close()
        return True


if __name__ == "__main__":
    start_daemon()
    try:
        Keeper(Home(Path(sys.argv[1])), Options(**json.loads(sys.argv[2]))).run()
    except CellError as error:
        sys.exit(" ".join(str(error).split()))
