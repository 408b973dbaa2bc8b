"""server, agent and db: the parts of a cell that spans hosts."""

import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer
lazy import uvloop

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.settings import KEY_VARIABLE, database_url, server_address, state_directory
from cellsched.cellstate.sockets import listen_on, listen_on_tcp_and_udp
from cellsched.cellstate.units import parse_bytes
from cellsched.cli.options import (
    Cpu,
    Disk,
    Gpus,
    Lease,
    Memory,
    ReclaimAfter,
    Resources,
    capacity,
    counters,
    lease_seconds,
    pairs,
    positive,
    reclaim_seconds,
    seconds,
)
from cellsched.cli.printing import say
lazy from cellsched import migrations
lazy from cellsched.agents.agent import Settings as AgentSettings
lazy from cellsched.agents.agent import run_agent
lazy from cellsched.agents.state import StateDirectory
lazy from cellsched.cellstate.daemon import start_daemon
lazy from cellsched.local.unit import keep_agent
lazy from cellsched.server import app
lazy from cellsched.server.services import Settings
lazy from cellsched.transactions.upkeep import Retention

db = typer.Typer(name="db", description="Manage the database.")


def run_daemon(main: Callable[[], Awaitable[None]], *, graceful: bool = True) -> None:
    """Unless `graceful`, SIGTERM and SIGINT end the process at once, even inside a policy."""

    async def until_told_to_stop() -> None:
        task = asyncio.ensure_future(main())
        for number in (signal.SIGTERM, signal.SIGINT):
            if graceful:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
            else:
                signal.signal(number, lambda n, _: os._exit(130 if n == signal.SIGINT else 0))
        with suppress(asyncio.CancelledError):
            await task

    start_daemon()
    uvloop.run(until_told_to_stop())


def server(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:7460",
    dns: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Answer for JOB.TEAM.cell, to anyone.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="The certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, if not in that file.")] = None,
    behind_proxy: Annotated[
        bool, typer.Option("--behind-proxy", help="A proxy ends TLS, so speak plain HTTP to it.")
    ] = False,
    rate_limit: Annotated[int, typer.Option(min=1, help="Requests a second per token.")] = 5000,
    lease: Lease = "30s",
    keep_history: Annotated[
        str, typer.Option(metavar="DURATION", help="How long ended jobs and attempts are kept.")
    ] = "30d",
    keep_ledger: Annotated[
        str, typer.Option(metavar="DURATION", help="How far back `stats` can look.")
    ] = "7d",
    listen_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    dns_fds: Annotated[tuple[int, int] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve the API to users and agents."""
    url, silence = database_url(), lease_seconds(lease)
    retention = Retention(
        ledger=timedelta(seconds=seconds("--keep-ledger", keep_ledger)),
        history=timedelta(seconds=seconds("--keep-history", keep_history)),
    )
    listener = (
        listen_on(listen, "--listen") if listen_fd is None else socket.socket(fileno=listen_fd)
    )
    if not (tls_cert or behind_proxy or ip_address(listener.getsockname()[0]).is_loopback):
        raise InputError(
            f"On {listen}, tokens and secrets would cross the network in the clear. "
            "Give --tls-cert and --tls-key, or --behind-proxy if a proxy ends TLS."
        )
    if tls_key and not tls_cert:
        raise InputError("--tls-key goes with --tls-cert. Give both.")
    key = os.environ.get(KEY_VARIABLE)
    settings = Settings(url, silence, retention, key, rate_limit, tls_cert, tls_key)
    dns_sockets = None if dns is None else listen_on_tcp_and_udp(dns, "--dns")
    if dns_fds:
        dns_sockets = socket.socket(fileno=dns_fds[0]), socket.socket(fileno=dns_fds[1])
    run_daemon(lambda: app.serve(listener, dns_sockets, settings), graceful=False)


def agent(
    name: Annotated[str | None, typer.Option(help="By default the host's name.")] = None,
    cpu: Cpu = None,
    memory: Memory = None,
    disk: Disk = None,
    gpus: Gpus = None,
    resource: Resources = None,
    address: Annotated[
        str | None,
        typer.Option(help="Where other hosts reach its tasks; by default its host name."),
    ] = None,
    reclaim_after: ReclaimAfter = "5m",
    keep_work: Annotated[
        str, typer.Option(metavar="DURATION", help="How long an ended task's directory is kept.")
    ] = "7d",
    label: Annotated[list[str] | None, typer.Option(metavar="K=V", help="May be repeated.")] = None,
    state_dir: Annotated[
        Path | None, typer.Option(help="By default cellsched-agent, in /var/lib or ~/.local/state.")
    ] = None,
    log_dir: Annotated[Path | None, typer.Option(help="By default STATE_DIR/logs.")] = None,
    log_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The cap on each stream of each attempt.")
    ] = "64Mi",
    log_total_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The cap on all logs; by default a tenth of their disk."),
    ] = None,
    as_unit: Annotated[
        bool, typer.Option("--as-unit", help="Restart it on a crash or SIGHUP, as systemd needs.")
    ] = False,
    watchdog: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Join this host to a cell. Its tasks keep running while the agent is restarted."""
    state_dir = (state_dir or state_directory("cellsched-agent")).resolve()
    settings = AgentSettings(
        socket.gethostname() if name is None else name,
        state_dir,
        (log_dir or state_dir / "logs").resolve(),
        max(positive("--log-size", log_size, parse_bytes), 2),
        pairs("--label", label),
        *capacity(cpu, memory),
        counters(disk, resource),
        gpus,
        socket.gethostname() if address is None else address,
        reclaim_seconds(reclaim_after),
        seconds("--keep-work", keep_work),
        use_cgroups=not watchdog,
        log_total_bytes=(
            positive("--log-total-size", log_total_size, parse_bytes) if log_total_size else None
        ),
    )
    server_address(as_agent=True)  # a cell that was never there is an error; later, an outage
    if as_unit:
        arguments = [each for each in sys.argv[1:] if each != "--as-unit"]
        keep_agent(arguments, StateDirectory(state_dir))
    else:
        run_daemon(lambda: run_agent(lambda: server_address(as_agent=True), settings))


@db.command()
def upgrade() -> None:
    """Create a cell in CELLSCHED_DATABASE_URL, or bring it up to this version."""
    migrations.upgrade(database_url())
    say("The database is up to date.")
