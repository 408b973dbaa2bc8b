"""Command text that starts with `#!` is written to a file, for that interpreter to run."""

from collections.abc import Sequence
from pathlib import Path


def parse_script(command: Sequence[str] | None) -> str | None:
    match command:
        case ["/bin/sh", "-c", text] if text.startswith("#!"):
            return text
    return None


def write_script(command: Sequence[str] | None, directory: Path, name: str) -> None:
    if script := parse_script(command):
        directory.mkdir(exist_ok=True)
        (directory / name).write_text(script)


def build_argv(command: list[str], script_path: str) -> list[str]:
    """As in the kernel, all that follows the interpreter on its line is one argument."""
    if not (script := parse_script(command)):
        return command
    interpreter = script[2:].partition("\n")[0].strip().split(maxsplit=1)
    return [*(interpreter or ["/bin/sh"]), script_path]
