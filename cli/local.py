"""demo, up and down."""

import signal
import sys
from typing import Annotated

import typer

from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.settings import LocalAddress, local_address, local_home
from cellsched.cli.cell import require_sound, show_stats
from cellsched.cli.options import (
    Cpu,
    Disk,
    Gpus,
    Json,
    Lease,
    Memory,
    ReclaimAfter,
    Resources,
    capacity,
    counters,
    lease_seconds,
    reclaim_seconds,
)
from cellsched.cli.printing import print_json, say
from cellsched.client import Client
lazy from cellsched.cellstate.daemon import start_daemon
lazy from cellsched.local import control
lazy from cellsched.local.demo import run_demo
lazy from cellsched.local.home import Home
lazy from cellsched.local.keeper import Keeper


def exit_cleanly_on_signals() -> None:
    """By an exception, so that a throwaway cell is taken down."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


def demo(as_json: Json = False) -> None:
    """Run real jobs and a race between schedulers in a throwaway cell."""
    exit_cleanly_on_signals()
    outcome = run_demo(say)
    print_json(outcome) if as_json else show_stats(outcome.stats, as_json=False)
    require_sound(outcome.invariants)
    say("\nNo machine was overcommitted and no task lost. The cell is gone again.")
    say("For one that lasts: cellsched up --detach")


def up(
    detach: Annotated[bool, typer.Option("--detach", help="Return once it is ready.")] = False,
    cpu: Cpu = None,
    memory: Memory = None,
    disk: Disk = None,
    gpus: Gpus = None,
    resource: Resources = None,
    reclaim_after: ReclaimAfter = "5m",
    fake_machines: Annotated[
        int, typer.Option(min=0, max=1_000_000, help="Add machines for `simulate` jobs.")
    ] = 0,
    passive: Annotated[
        bool, typer.Option("--passive", help="Fake machines only take placements.")
    ] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 0,
    dns_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 0,
    lease: Lease = "30s",
    as_json: Json = False,
) -> None:
    """Start a lasting cell on this host, kept in CELLSCHED_HOME."""
    if passive and not fake_machines:
        raise InputError("--passive describes fake machines. Add --fake-machines N.")
    counters(disk, resource), reclaim_seconds(reclaim_after)  # refused here, not in a log
    given = {
        "disk": disk,
        "gpus": gpus,
        "reclaim-after": None if reclaim_after == "5m" else reclaim_after,
    }
    for_agent = [f"--{key}={value}" for key, value in given.items() if value is not None]
    for_agent += [f"--resource={each}" for each in resource or ()]
    options = control.Options(
        *capacity(cpu, memory),
        fake_machines,
        passive,
        port,
        lease_seconds(lease),
        for_agent,
        dns_port,
    )
    home = Home(local_home())
    earlier_backups = home.list_backups()

    def announce(address: LocalAddress) -> None:
        with Client(address.url, address.token) as client:
            host = client.machines()[0]
        if host.labels.get("enforcement") == "watchdog":
            say(
                "Cgroups are not available here, so a watchdog holds memory limits and CPU is not "
                "limited. For both: systemd-run --user --scope -p Delegate=yes cellsched up"
            )
        for backup in home.list_backups() - earlier_backups:
            say(f"The cell was upgraded. A copy of its database from before is in {backup}.")
        say(f"The cell in {home.path} is up at {address.url}. Try: cellsched run -- echo hello")
        if as_json:
            print_json({"url": address.url, "dns": address.dns, "home": str(home.path)})
            sys.stdout.flush()

    if not detach:
        start_daemon()
        raise typer.Exit(130 if Keeper(home, options).run(announce) == signal.SIGINT else 0)
    if not local_address(home.path):
        control.start(home, options)
    elif options != control.Options():
        raise CellError(
            "The cell is already up. To change its options, run `cellsched down` first."
        )
    address = local_address(home.path)
    assert address
    announce(address)


def down() -> None:
    """Stop the local cell and its tasks. Jobs and history are kept, and resume with `up`."""
    home = Home(local_home())
    local_address(home.path)  # refuses another user's cell
    say("The cell is down." if control.stop(home) else f"No cell was running in {home.path}.")
