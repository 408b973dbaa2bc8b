"""secret: values that only a team's tasks can read."""

import getpass
import sys
from typing import Annotated

import typer

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.views import SECRET_BYTES_MAX
from cellsched.cli.options import Json
from cellsched.cli.printing import ago, say, show
from cellsched.client import Client

secret = typer.Typer(name="secret", description="Manage your team's secrets.")


@secret.command("set")
def set_secret(
    name: str, misplaced: Annotated[list[str] | None, typer.Argument(hidden=True)] = None
) -> None:
    """Set a secret from stdin, less one final line ending. Running tasks keep the old value."""
    if misplaced:
        raise InputError("Other users can see arguments. Give only the name, and type the value.")
    if sys.stdin.isatty():
        value = getpass.getpass("Value: ")
    else:
        try:
            value = sys.stdin.buffer.read(SECRET_BYTES_MAX + 8).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError("A secret is text in UTF-8. Encode anything else in base64.") from None
    Client().set_secret(name, value.removesuffix("\n").removesuffix("\r"))
    say(f'Set secret "{name}". Use it in a job as secrets: {{VARIABLE: {name}}}')


@secret.command("list")
def list_secrets(as_json: Json = False) -> None:
    """List secrets, without their values."""
    show(
        Client().secrets(),
        {"NAME": lambda each: each.name, "SET": lambda each: ago(each.set_at)},
        as_json,
        empty="No secrets yet. Set one with: cellsched secret set NAME",
    )


@secret.command("rm")
def remove_secret(
    name: str,
    force: Annotated[bool, typer.Option("--force", help="Even if a job uses it.")] = False,
) -> None:
    """Remove a secret."""
    Client().remove_secret(name, force)
    say(f'Removed secret "{name}".')
