"""`--watch`, for any command that prints a listing."""

import inspect
import io
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import wraps
from typing import Annotated, Any

import typer

from cellsched.cellstate.errors import InputError, UnavailableError
from cellsched.cli.printing import say

_SECONDS = 1.0
_WATCH = inspect.Parameter(
    "watch",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--watch", help="Show it again whenever it changes.")],
)


class _Screen(io.StringIO):
    def isatty(self) -> bool:
        return bool(sys.__stdout__ and sys.__stdout__.isatty())


def watchable(listing: Callable[..., None]) -> Callable[..., None]:
    @wraps(listing)
    def command(watch: bool, **options: Any) -> None:
        if not watch:
            return listing(**options)
        if options["as_json"]:
            raise InputError("--json prints one document. Leave out --watch.")
        shown = None
        while True:
            with redirect_stdout(screen := _Screen()), redirect_stderr(screen):
                try:
                    listing(**options)
                except UnavailableError as error:
                    if shown is None:
                        raise
                    say(str(error))
            if screen.getvalue() != shown:
                _draw(shown := screen.getvalue())
            time.sleep(_SECONDS)

    signature = inspect.signature(listing)
    command.__signature__ = signature.replace(parameters=[*signature.parameters.values(), _WATCH])  # type: ignore[attr-defined]
    command.__annotations__ = listing.__annotations__ | {"watch": _WATCH.annotation}
    return command


def _draw(text: str) -> None:
    if not sys.stdout.isatty():
        return print(text, flush=True)
    lines, room = text.splitlines(), shutil.get_terminal_size().lines - 1
    if len(lines) > room:
        lines[room - 1 :] = [f"and {len(lines) - room + 1:,} more lines"]
    return print("\x1b[H\x1b[J" + "\n".join(lines), flush=True)
