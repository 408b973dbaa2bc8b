"""Our own plain CSV."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cellsched.cellstate.bands import PRIORITIES, PRIORITY_MAX
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.names import checked_name
from cellsched.cellstate.units import parse_bytes, parse_cpu_millis, parse_gpu_millis, parse_seconds
from cellsched.lab.traces.items import Reading, TraceJob, Unused
from cellsched.lab.traces.tables import moment, number, read_table

_CSV_COLUMNS = (
    *("submit", "duration", "tasks", "cpu", "memory"),
    *("kind", "gpu", "gang", "priority", "team", "estimate"),
)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DATE = re.compile(r"\d+[-/]|\d+\.\d+\.")
_DAY_NUMBER = re.compile(r"4\d{4}([.,]\d+)?")  # the years 2009 to 2036, as spreadsheets count


def read_jobs(path: Path, unused: Unused) -> Reading:
    submits = []
    for row in read_table(
        path, _CSV_COLUMNS[:2], known=_CSV_COLUMNS, unused_columns=unused.columns
    ):
        if blank := next(
            (c for c in _CSV_COLUMNS[:5] if c in row.columns and not row.text(c)), None
        ):
            yield f"no {blank}"
            continue
        submits.append(row.text("submit") or "")
        optional_fields = {
            field: value
            for column, field, parse in _OPTIONAL_FIELDS
            if column in row.columns and (value := row.parsed(parse, column)) is not None
        }
        yield TraceJob(
            row.parsed(_instant, "submit") or 0,
            row.parsed(_seconds, "duration") or 0,
            _or(row.parsed(_whole, "tasks"), 1),
            _or(row.parsed(parse_cpu_millis, "cpu"), 1000),
            _or(row.parsed(parse_bytes, "memory"), 1 << 30),
            **optional_fields,
        )
    if len({bool(_DATE.match(text)) for text in submits}) > 1:
        raise InputError(f"{path} has both dates and seconds under submit. Use one or the other.")
    if submits and all(map(_DAY_NUMBER.fullmatch, submits)):
        raise InputError(
            f'{path}: submit "{submits[0]}" may be a spreadsheet\'s date or seconds. '
            f"Format the column like 2024-01-31 09:00:00, or write {submits[0]}s."
        )


def _or(value: int | None, default: int) -> int:
    return default if value is None else value


def _instant(text: str) -> float:
    return moment(text) if _DATE.match(text) else _seconds(text)


def _seconds(text: str) -> float:
    return parse_seconds(text) if text[-1].isalpha() else number(text)


def _whole(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise InputError(f'"{text}" is not a whole number. Write it without separators.')
    return int(value)


def _kind(text: str) -> str:
    if text.lower() not in ("batch", "service"):
        raise InputError(f'"{text}" is not a kind. Write batch or service.')
    return text.lower()


def _parse_estimate(text: str) -> float | None:
    """Logs write 0 or -1 for a job without an estimate."""
    return seconds if (seconds := _seconds(text)) > 0 else None


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise InputError(f'"{text}" is not a boolean. Write true or false.')
    return _BOOLEANS[text.lower()]


def _parse_priority(text: str) -> int:
    priority = PRIORITIES.get(text.lower(), -1) if text[0].isalpha() else _whole(text)
    if not 0 <= priority <= PRIORITY_MAX:
        raise InputError(
            f'"{text}" is not a priority. Write 0 to {PRIORITY_MAX}, or {", ".join(PRIORITIES)}.'
        )
    return priority


_OPTIONAL_FIELDS: list[tuple[str, str, Callable[[str], Any]]] = [
    ("kind", "kind", _kind),
    ("gpu", "gpu_millis", parse_gpu_millis),
    ("gang", "gang", _parse_boolean),
    ("priority", "priority", _parse_priority),
    ("team", "team", checked_name),
    ("estimate", "timeout_seconds", _parse_estimate),
]
"""Each column that may be blank, its field of `TraceJob`, and its parser."""
