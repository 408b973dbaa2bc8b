"""Job files: one job, a list, or several documents."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.spec import JobSpec, parse_jobs
from cellsched.cellstate.validation import SpecError
from cellsched.cellstate.yamlfile import read_entries


def read_jobs(paths: Sequence[Path]) -> tuple[list[Any], list[JobSpec]]:
    """Every job in these files, as written and as understood."""
    entries = []
    for path in paths:
        if not (found := read_entries(path)):
            raise InputError(f"{path} holds no job. A job needs at least a name and a command.")
        entries += found
    documents = [entry.content for entry in entries]
    try:
        return documents, parse_jobs(documents)
    except SpecError as error:
        position, *location = error.location
        raise InputError(f"{entries[int(position)].place_of(tuple(location))}: {error}") from None
