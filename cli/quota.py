"""quota: which bands each team may use, and how much."""

from collections.abc import Callable
from typing import Annotated

import typer
lazy from sqlalchemy import Connection

from cellsched.cellstate.bands import BANDS
from cellsched.cellstate.errors import InputError, suggestion
from cellsched.cellstate.names import checked_name
from cellsched.cellstate.settings import database_url
from cellsched.cellstate.units import format_quantity
from cellsched.cellstate.views import QuotaStatus
from cellsched.cli.options import Json, pairs
from cellsched.cli.printing import say, show
from cellsched.cli.watching import watchable
from cellsched.client import Client
lazy from cellsched.cellstate.resources import parse_limit
lazy from cellsched.cellstate.store.admin import admin_transaction
lazy from cellsched.transactions import quotas

quota = typer.Typer(name="quota")

Team = Annotated[str, typer.Argument(metavar="TEAM")]
Band = Annotated[str, typer.Argument(metavar="BAND", help=", ".join(BANDS))]
Limit = Annotated[str | None, typer.Option(metavar="AMOUNT", help='A limit, or "none".')]


@quota.callback(invoke_without_command=True)
@watchable
def list_quotas(context: typer.Context, as_json: Json = False) -> None:
    """List each team's bands, with their use and limits. The subcommands write to the database."""

    def cell(row: QuotaStatus, name: str) -> str | None:
        used = format_quantity(name, row.used.get(name, 0))
        if name in row.limits:
            return f"{used}/{format_quantity(name, row.limits[name])}"
        return used if name in row.used else None

    def others(row: QuotaStatus) -> str | None:
        names = sorted(row.limits.keys() - {"cpu", "memory", "gpu"})
        return ",".join(f"{name}={cell(row, name)}" for name in names) or None

    if context.invoked_subcommand is None:
        columns: dict[str, Callable[[QuotaStatus], object]] = {
            "TEAM": lambda row: "(the cell)" if row.team == "*" else row.team,
            "WEIGHT": lambda row: None if row.weight is None else f"{row.weight:g}",
            "BAND": lambda row: (
                row.band.replace("*", "any") + ("" if row.granted else " (revoked)")
            ),
            "CPU": lambda row: cell(row, "cpu"),
            "MEMORY": lambda row: cell(row, "memory"),
            "GPU": lambda row: cell(row, "gpu"),
            "OTHER": others,
        }
        show(
            Client().quotas(),
            columns,
            as_json,
            empty="No team has been granted a band.",
            if_any=["GPU", "OTHER"],
        )


@quota.command("set")
def set_quota(
    team: Team,
    band: Band,
    cpu: Limit = None,
    memory: Limit = None,
    gpu: Limit = None,
    disk: Limit = None,
    resource: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="A counter. May be repeated.")
    ] = None,
) -> None:
    """Grant a team a band, and limit what its live tasks there may ask for in all.

    Limits that you do not name stay as they are. Tasks above a lowered limit are left to run.
    """
    given = {
        "cpu": cpu,
        "memory": memory,
        "gpu": gpu,
        "disk": disk,
        **pairs("--resource", resource),
    }
    limits = {name: _limit(name, text) for name, text in given.items() if text is not None}
    _write(lambda connection: quotas.grant(connection, team, _band(band), limits), team)
    say(f'Team "{team}" may use the {band} band. See its limits with `cellsched quota`.')


@quota.command()
def revoke(team: Team, band: Band) -> None:
    """Let a team place no more tasks in a band. Those that run are left to run."""
    _write(lambda connection: quotas.revoke(connection, team, _band(band)), team)
    say(f'Team "{team}" may no longer use the {band} band.')


@quota.command()
def weight(team: Team, weight: Annotated[float, typer.Argument(min=0, max=1e6)]) -> None:
    """Set a team's fair share against others at its priority. The default is 1; 0 goes last."""
    _write(lambda connection: quotas.set_weight(connection, team, weight), team)
    say(f'Team "{team}" has weight {weight:g}.')


@quota.command()
def pool(
    name: str, amount: Annotated[str, typer.Argument(help='How many there are, or "none".')]
) -> None:
    """Declare a counter that the whole cell shares, such as floating licences."""
    if name in ("cpu", "memory", "gpu", "disk"):
        raise InputError(f"Machines have the {name}. To limit a team's, use `cellsched quota set`.")
    limits = {name: _limit(name, amount)}

    def change(connection: Connection) -> None:
        if limits[name] is None:
            quotas.require_unused(connection, name)
        quotas.set_pool(connection, limits)

    _write(change)
    say(f'The cell has {"no" if limits[name] is None else amount} "{name}" to share.')


def _limit(name: str, text: str) -> int | None:
    return None if text.lower() == "none" else parse_limit(name, text)


def _band(band: str) -> str:
    if band not in BANDS:
        raise InputError(f'"{band}" is not a band. {suggestion(band, BANDS)}')
    return band


def _write(change: Callable[[Connection], None], team: str | None = None) -> None:
    with admin_transaction(database_url()) as connection:
        if team is not None and not quotas.has_tokens(connection, checked_name(team)):
            say(f'Warning: no token is of team "{team}". Compare with `cellsched token list`.')
        change(connection)
