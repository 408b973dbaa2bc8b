"""Where the cell is: in the environment, or else the local cell, if one is up."""

import fcntl
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cellsched.cellstate.codec import decode_record
from cellsched.cellstate.errors import InputError, UnavailableError

ADDRESS_FILE = "cell.json"
KEY_VARIABLE = "CELLSCHED_SECRET_KEY"

Locate = Callable[[], tuple[list[str], str]]
"""Gives URLs and a token. Called for each connection: a local cell's change with each `up`."""


@dataclass(frozen=True)
class LocalAddress:
    """What a local cell publishes in its home while it is up."""

    url: str
    token: str
    agent_token: str
    database_url: str
    dns: str


def state_directory(name: str) -> Path:
    # Root's home is closed to the unprivileged users that PostgreSQL and tasks run as.
    if os.geteuid() == 0:
        return Path("/var/lib", name)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", name)


def local_home() -> Path:
    chosen = os.environ.get("CELLSCHED_HOME")
    return Path(chosen).expanduser().resolve() if chosen else state_directory("cellsched")


def local_address(home: Path) -> LocalAddress | None:
    """The cell keeps its file locked, so one that a crash left behind counts for nothing."""
    try:
        with open(home / ADDRESS_FILE) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return decode_record(LocalAddress, json.load(file))
    except FileNotFoundError, NotADirectoryError:
        pass
    except PermissionError:
        raise InputError(
            f"The cell in {home} is another user's. Set CELLSCHED_HOME to a directory of your own."
        ) from None
    return None


def server_address(
    url: str | None = None, token: str | None = None, *, as_agent: bool = False
) -> tuple[list[str], str]:
    """The servers' URLs, and the token for them."""
    listed = (url or os.environ.get("CELLSCHED_URL", "")).replace(",", " ").split()
    urls = [each.rstrip("/") for each in listed]
    token = (token or os.environ.get("CELLSCHED_TOKEN", "")).strip()
    for each in urls:
        if not each.startswith(("http://", "https://")):
            raise InputError(f'"{each}" is not a URL. Write it like https://cell.example:7460.')
    if not (token.isascii() and token.isprintable()):
        raise InputError("The token holds characters that none has. Copy CELLSCHED_TOKEN again.")
    if urls and token:
        return urls, token
    local = local_address(local_home())
    # The local cell's token must never go to another server.
    if local and urls in ([], [local.url]):
        return [local.url], token or (local.agent_token if as_agent else local.token)
    if urls:
        raise InputError(f"No token for {urls[0]}. Set CELLSCHED_TOKEN (see `cellsched token`).")
    raise _no_cell("CELLSCHED_URL and CELLSCHED_TOKEN")


def database_url() -> str:
    if url := os.environ.get("CELLSCHED_DATABASE_URL", "").strip():
        if not url.startswith(("postgresql://", "postgres://")):
            raise InputError(
                "CELLSCHED_DATABASE_URL is not a PostgreSQL URL. "
                "Write it like postgresql://user:password@host/database."
            )
        return url
    if local := local_address(local_home()):
        return local.database_url
    raise _no_cell("CELLSCHED_DATABASE_URL")


def _no_cell(settings: str) -> UnavailableError:
    return UnavailableError(
        f"No cell is running in {local_home()}. "
        f"Start one with `cellsched up --detach`, or set {settings}."
    )
