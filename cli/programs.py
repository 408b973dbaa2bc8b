"""Resolves a command as the caller's shell would, so that no machine runs another program."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

_WORD = re.compile(r"(?<![\w./-])\w[\w.+-]*")
_ENVIRONMENT_MARKERS = "pyvenv.cfg", "conda-meta"


def resolve_command(command: list[str], search_path: str, workdir: str) -> list[str]:
    """A program that the caller does not have is left for each machine to find."""
    program = None if "/" in command[0] else _find_program(command[0], search_path, workdir)
    return [program or command[0], *command[1:]]


def list_required_programs(command: list[str], search_path: str, workdir: str) -> list[str]:
    """The programs of a virtual environment that the arguments or the script's `#!` line name.

    A shell or `env` looks them up later, and would silently skip a directory that is missing.
    """
    words = _WORD.findall(" ".join([*command[1:], _read_shebang(Path(workdir, command[0]))]))
    directories = [Path(workdir, entry) for entry in search_path.split(":")]
    names: set[str] = set()
    for directory in directories:
        if any(os.path.exists(directory.parent / marker) for marker in _ENVIRONMENT_MARKERS):
            with suppress(OSError):
                names.update(os.listdir(directory))
    paths = (_find_program(name, search_path, workdir) for name in names.intersection(words))
    return sorted(filter(None, paths))


def _find_program(name: str, search_path: str, workdir: str) -> str | None:
    directories = (os.path.abspath(Path(workdir, entry)) for entry in search_path.split(":"))
    return shutil.which(name, path=":".join(directories))


def _read_shebang(path: Path) -> str:
    with suppress(OSError):
        if os.path.isfile(path):
            with path.open(errors="replace") as file:
                line = file.readline(256)
            return line if line.startswith("#!") else ""
    return ""
