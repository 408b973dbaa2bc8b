"""ui."""

import html
import os
import sys
from pathlib import Path
from typing import Annotated
lazy import webbrowser

import typer

from cellsched.cli.options import Json
from cellsched.cli.printing import print_json, say
from cellsched.client import Client

_DESKTOP_VARIABLES = "BROWSER", "DISPLAY", "WAYLAND_DISPLAY"

PrintOnly = Annotated[bool, typer.Option("--print", help="Print the link, and open no browser.")]


def ui(print_only: PrintOnly = False, as_json: Json = False) -> None:
    """Open the cell's web view in a browser, signed in with your token."""
    link = Client().sign_in_link()
    if as_json:
        return print_json({"url": link})
    is_opening = not print_only and _open_browser(link)
    advice = "If no browser appears, open this link." if is_opening else "Open this in a browser."
    say(f"{advice} It works once, for 5 minutes.")
    return print(link)


def _open_browser(link: str) -> bool:
    """By way of a private file, since other users can read a browser's command line."""
    # Without a display, a text browser would take over the terminal.
    if sys.platform == "linux" and not any(map(os.getenv, _DESKTOP_VARIABLES)):
        return False
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    page = cache / "cellsched/sign-in.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.unlink(missing_ok=True)
    page.touch(0o600)
    page.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(link)}">')
    return webbrowser.open(page.as_uri())
