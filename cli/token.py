"""token: who may use the API."""

import os
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.names import checked_name
from cellsched.cellstate.settings import database_url
from cellsched.cli.options import (
    Json,
    seconds,
)
from cellsched.cli.printing import print_json, say, show
lazy from cellsched.cellstate.store.admin import admin_transaction
lazy from cellsched.cellstate.store.cell import identities
lazy from cellsched.transactions import tokens

token = typer.Typer(name="token", description="Manage API tokens, directly in the database.")


@token.command()
def create(
    name: str,
    role: Role = Role.MEMBER,
    team: Annotated[str, typer.Option(help="Whose jobs it sees and submits.")] = "default",
    run_as: Annotated[str, typer.Option(help="The OS user that its tasks run as.")] = "nobody",
    machine: Annotated[str | None, typer.Option(help="The one name an agent may have.")] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="By default it lasts until revoked.")
    ] = None,
    from_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="Use this secret; print none.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Revoke its namesake.")] = False,
    as_json: Json = False,
) -> None:
    """Create a token and print it. It cannot be shown again."""
    name, team = checked_name(name), checked_name(team)
    given = None if from_env is None else os.environ.get(from_env, "").strip()
    if machine is not None and role is not Role.AGENT:
        raise InputError("--machine limits an agent's token. Add --role agent.")
    end = expires and datetime.now(UTC) + timedelta(seconds=seconds("--expires", expires))
    identity = Identity(name, role, team, run_as, machine, end or None)
    with admin_transaction(database_url()) as connection:
        secret = tokens.create(connection, identity, given, replace)
    if as_json:
        print_json({"name": name, "token": None if given else secret})
    elif not given:
        print(secret)


@token.command("list")
def list_tokens(as_json: Json = False) -> None:
    """List tokens, without their secrets."""
    with admin_transaction(database_url()) as connection:
        found = [Identity(*row) for row in connection.execute(identities)]
    show(
        found,
        {
            "NAME": lambda each: each.name,
            "ROLE": lambda each: each.role,
            "TEAM": lambda each: each.team,
            "RUNS AS": lambda each: each.run_as,
            "MACHINE": lambda each: each.machine,
            "EXPIRES": lambda each: each.expires_at and f"{each.expires_at:%Y-%m-%d %H:%M %Z}",
        },
        as_json,
        if_any=["MACHINE", "EXPIRES"],
        empty="No tokens yet. Make one with: cellsched token create NAME",
    )


@token.command()
def revoke(name: str) -> None:
    """Refuse a token from now on, and cut off agents that use it."""
    with admin_transaction(database_url()) as connection:
        tokens.revoke(connection, name)
    say(f'Revoked token "{name}".')
