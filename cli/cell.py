"""machines, stats, check and doctor."""

from collections.abc import Sequence
from typing import Annotated

import typer

from cellsched.cellstate.errors import CellError
from cellsched.cellstate.units import format_bytes, format_cores, format_quantity, format_seconds
from cellsched.cellstate.views import Invariant, MachineStatus, SchedulerStats
from cellsched.cellstate.words import count_of
from cellsched.cli.options import Json, seconds
from cellsched.cli.printing import print_json, print_rows, show
from cellsched.cli.watching import watchable
from cellsched.client import Client
lazy from cellsched.local.doctor import examine


@watchable
def machines(as_json: Json = False) -> None:
    """List machines, with the room that tasks hold on each."""
    show(
        Client().machines(),
        {
            "NAME": lambda each: each.name,
            "STATE": lambda each: (
                each.state
                + ", draining" * bool(each.drain_deadline)
                + ", reserved" * bool(each.reserved_for)
            ),
            "CPU": lambda each: "/".join(
                format_cores(amount.cpu_millis) for amount in (each.used, each.capacity)
            ),
            "MEMORY": lambda each: "/".join(
                format_bytes(amount.memory_bytes) for amount in (each.used, each.capacity)
            ),
            "OTHER": _counters,
            "PROBLEM": lambda each: each.problem,
            "AVOIDED BY": _format_exclusions,
            "LABELS": lambda each: ",".join(f"{k}={v}" for k, v in sorted(each.labels.items())),
        },
        as_json,
        empty="No machines yet. Start one with: cellsched agent",
        if_any=["OTHER", "PROBLEM", "AVOIDED BY"],
    )


def _format_exclusions(machine: MachineStatus) -> str | None:
    if not (expiry := machine.excluded_until):
        return None
    return f"{count_of(machine.excluded_by, 'job')}, until {expiry.astimezone():%H:%M:%S}"


def _counters(machine: MachineStatus) -> str | None:
    shown = [name for name in machine.counters if name != "disk" or machine.counters_used[name]]
    amounts = machine.counters_used, machine.counters
    pairs = (f"{n}={'/'.join(format_quantity(n, each[n]) for each in amounts)}" for n in shown)
    return ",".join(pairs) or None


@watchable
def stats(
    since: Annotated[str, typer.Option(metavar="DURATION", help="How far back to look.")] = "1h",
    as_json: Json = False,
) -> None:
    """Compare the schedulers: what each placed, and how often it lost a race."""
    show_stats(Client().stats(seconds("--since", since)), as_json)


def show_stats(rows: Sequence[SchedulerStats], as_json: bool) -> None:
    def percent(share: float | None) -> str | None:
        return None if share is None else f"{share:.1%}"

    show(
        rows,
        {
            "SCHEDULER": lambda each: each.scheduler,
            "PLACED": lambda each: f"{each.tasks_placed:,}",
            "TRANSACTIONS": lambda each: f"{each.transactions:,}",
            "CONFLICTED": lambda each: f"{each.conflicted:,}",
            "CLAIMS LOST": lambda each: percent(each.claims_rejected),
            "BUSY": lambda each: percent(each.busyness),
            "FIRST ATTEMPT": lambda each: each.wait_seconds and format_seconds(each.wait_seconds),
        },
        as_json,
        empty="No scheduler has run yet. Start one with: cellsched scheduler run batch",
    )


def check(as_json: Json = False) -> None:
    """Audit the cell's invariants. Exits with 1 if any is broken."""
    invariants = Client().check()
    if as_json:
        print_json(invariants)
    else:
        rows = []
        for invariant in invariants:
            rows.append(("BROKEN" if invariant.violations else "ok", invariant.name))
            rows += [("", f"  {violation}") for violation in invariant.violations]
        print_rows(rows)
    require_sound(invariants)


def require_sound(invariants: Sequence[Invariant]) -> None:
    if broken := [each.name for each in invariants if each.violations]:
        raise CellError(
            f"The cell is damaged: {'; '.join(broken)}. Unless its tables were edited by hand this "
            "is a bug in cellsched: keep a pg_dump of the database, and report it."
        )


def doctor(as_json: Json = False) -> None:
    """Check this host and the cell, and say how to mend each problem. Exits with 1 on any."""
    findings = examine()
    if as_json:
        print_json(findings)
    else:
        rows = []
        for each in findings:
            rows.append(("PROBLEM" if each.problem else "ok", each.check))
            rows += [("", f"  {line}") for line in (each.problem, each.remedy) if line]
        print_rows(rows)
    raise typer.Exit(1 if any(each.problem for each in findings) else 0)
