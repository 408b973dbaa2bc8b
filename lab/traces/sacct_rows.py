"""Splits each output format of `sacct` into rows. It neither quotes nor escapes a value."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cellsched.cellstate.errors import InputError
from cellsched.lab.traces.tables import Row, lines_of

Lines = Iterator[tuple[int, str]]

_TIME = r"(?:\d{4}-\d\d-\d\d[T ][\d:]+|\d{9,}|Unknown|None)"
_COUNT = r"[\d.]*[KM]?"
_DURATION = r"(?:[\d:.-]*|UNLIMITED|Partition_Limit|INVALID)"
_TRES = r"(?:[\w/:.-]+=[\w.]+(?:,[\w/:.-]+=[\w.]+)*)?"
COLUMN_PATTERNS = {
    **dict.fromkeys(("jobid", "jobidraw"), r"\d+(?:_\[\S*?\]|[\w+.]*)"),
    **dict.fromkeys(("submit", "start", "end"), _TIME),
    **dict.fromkeys(("elapsed", "elapsedraw", "timelimit", "timelimitraw"), _DURATION),
    **dict.fromkeys(("alloccpus", "ncpus", "reqcpus", "nnodes", "allocnodes", "reqnodes"), _COUNT),
    **dict.fromkeys(("alloctres", "reqtres"), _TRES),
    "reqmem": r"[\d.]*[KMGTP]?[cn?]?",
    "state": r"[A-Z_]+(?: by \d+)?",
}
"""The columns that the reader uses. The patterns locate them in a row with extra delimiters."""
_TEXT_COLUMNS = {
    *("jobname", "comment", "admincomment", "systemcomment", "constraints", "extra"),
    *("submitline", "workdir", "stdin", "stdout", "stderr", "nodelist", "wckey"),
}
_XDMOD_COLUMNS = """jobid jobidraw cluster partition qos account group gid user uid submit eligible
    start end elapsed exitcode state nnodes ncpus reqcpus reqmem reqtres alloctres timelimit
    nodelist jobname"""
_JSON_TIME_COLUMNS = {
    "submit": "submission",
    "start": "start",
    "end": "end",
    "elapsedraw": "elapsed",
    "timelimitraw": "limit",
}
_TITLE_LINES_MAX = 50
_RULER = re.compile(r"-+( -+)+\s*")
_DELIMITER = re.compile(r'(?:^|\W)submit"?([^\w"]+)"?\w|\w"?([^\w"]+)"?submit\W*$', re.I)


def read_rows(path: Path) -> Iterator[Row]:
    # A job name may hold any bytes, and no column that is used has non-ASCII text.
    lines = ((number, text.rstrip("\n")) for number, text in lines_of(path, errors="replace"))
    opening = list(itertools.islice(lines, _TITLE_LINES_MAX))
    if opening and opening[0][1].lstrip().startswith("{"):
        return _read_json(path, "\n".join(text for _, text in itertools.chain(opening, lines)))
    for index, (_, header) in enumerate(opening):
        body = itertools.chain(opening[index + 1 :], lines)
        if _RULER.fullmatch(header) and index:
            return _read_fixed_width(path, opening[index - 1][1], header, body)
        if match := _DELIMITER.search(header):
            delimiter = (match[1] or match[2]).strip(" ")
            names = [_normalize_name(cell) for cell in _split_line(header, delimiter, header)]
            if "submit" in names and len(names) > 2:
                return _read_delimited(path, header, names, delimiter, body)
    names = _XDMOD_COLUMNS.split()
    for (index, (_, text)), delimiter in itertools.product(enumerate(opening), "|,;\t"):
        if text.lstrip('"')[:1].isdigit() and text.count(delimiter) >= len(names) - 1:
            body = itertools.chain(opening[index:], lines)
            return _read_delimited(path, text[:1], names, delimiter, body)
    raise InputError(
        f"{path} does not have a UTF-8 header that names Submit. "
        'Save the output of `sacct -P` or `sacct --json`, or check "format".'
    )


def _normalize_name(cell: str) -> str:
    return re.sub(r"[\s_-]", "", cell.lower())


def _split_line(text: str, delimiter: str, header: str) -> list[str]:
    """Quotes are special only where a spreadsheet may have written them."""
    if len(delimiter) == 1 and (delimiter in ",;\t" or header.startswith('"')):
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    return text.split(delimiter) if delimiter else [text]


def _read_delimited(
    path: Path, header: str, names: Sequence[str], delimiter: str, lines: Lines
) -> Iterator[Row]:
    columns = {name: index for index, name in enumerate(names) if name}
    has_free_text_first = names[0] in _TEXT_COLUMNS or names[0] in ("account", "user")
    for number, text in lines:
        is_annotation = text.startswith("#") or re.match(r'"?totals?\b', text, re.I)
        if text == header or (is_annotation and not has_free_text_first):
            continue
        try:
            cells = _split_line(text, delimiter, header)
            # A newline in a text column continues the row on the next line.
            while len(cells) < len(names) and names[len(cells) - 1] in _TEXT_COLUMNS:
                if (continuation := next(lines, None)) is None:
                    break
                cells = _split_line(text := f"{text} {continuation[1]}", delimiter, header)
        except csv.Error as error:
            raise InputError(f"{path}:{number}: {error}. Use `sacct -P`.") from None
        if len(cells) != len(names) and (match := _match_row(text, names, delimiter)):
            cells = list(match.groups())
        elif any(cells[len(names) :]) and names[-1] not in _TEXT_COLUMNS:
            raise InputError(
                f"{path}:{number}: this row has {len(cells)} cells for {len(names)} columns. "
                f'Pass sacct a --delimiter other than "{delimiter}", or omit text columns.'
            )
        yield Row(path, number, cells, columns, delimiter)


def _match_row(text: str, names: Sequence[str], delimiter: str) -> re.Match[str] | None:
    """Assigns the extra delimiters to text columns. Their count bounds the backtracking."""
    extra_count, separator = text.count(delimiter) + 1 - len(names), re.escape(delimiter)
    if extra_count < 0:
        return None
    cell_pattern = f"(?:(?!{separator}).)*+"
    text_pattern = f"{cell_pattern}(?:{separator}{cell_pattern}){{0,{extra_count}}}?"
    patterns = (
        COLUMN_PATTERNS.get(name, text_pattern if name in _TEXT_COLUMNS else cell_pattern)
        for name in names
    )
    return re.fullmatch(separator.join(f"({each})" for each in patterns), text)


def _read_fixed_width(path: Path, header: str, ruler: str, lines: Lines) -> Iterator[Row]:
    spans = [slice(*match.span()) for match in re.finditer("-+", ruler)]
    names = [_normalize_name(header[span]) for span in spans]
    columns = {name: index for index, name in enumerate(names)}
    for number, text in lines:
        if text in (header, ruler):
            continue
        # sacct pads by bytes, so a non-ASCII job name shifts the characters after it.
        data = text.replace("\N{REPLACEMENT CHARACTER}", "?").encode()
        cells = [data[span].decode(errors="replace").strip() for span in spans]
        for name, cell in zip(names, cells, strict=True):
            if cell.endswith("+") and name in COLUMN_PATTERNS.keys() - {"jobid", "state"}:
                raise InputError(
                    f'{path}:{number}: sacct truncated {name} to "{cell}". Use `sacct -P`.'
                )
        yield Row(path, number, cells, columns)


def _read_json(path: Path, text: str) -> Iterator[Row]:
    """The number of a row is its job's position in the list."""
    names = ["jobid", *_JSON_TIME_COLUMNS, "alloctres", "reqtres"]
    columns = {name: index for index, name in enumerate(names)}
    try:
        for number, job in enumerate(json.loads(text)["jobs"], 1):
            times = [_format_json_time(job["time"], key) for key in _JSON_TIME_COLUMNS.values()]
            tres = [_format_json_tres(job["tres"][key]) for key in ("allocated", "requested")]
            yield Row(path, number, [str(job["job_id"]), *times, *tres], columns)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not the output of `sacct --json`: {error!r}. Use `sacct -P`."
        ) from None


def _format_json_time(times: dict[str, Any], key: str) -> str:
    """Slurm writes an unset time as 0 or null, or since 23.02 as {set, infinite, number}."""
    if isinstance(value := times.get(key), dict):
        value = None if value.get("infinite") else value["number"]
    return str(value) if value or (value == 0 and key == "elapsed") else ""


def _format_json_tres(entries: list[dict[str, Any]]) -> str:
    return ",".join(
        f"{'/'.join(filter(None, (entry['type'], entry.get('name'))))}={entry['count']}"
        for entry in entries
        if entry["type"] != "energy"  # null or negative where it is not measured
    )
