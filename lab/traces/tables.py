"""Rows of a trace file, as a program wrote them or as a spreadsheet saved them again."""

import csv
import gzip
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from cellsched.cellstate.errors import InputError

_DELIMITERS = ",;\t|"
_TITLE_LINES_MAX = 50
_BLANKS = {"", "na", "n/a", "nan", "null", "none", "unknown", "-"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.]\d{3})+(\D.*)?")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


def lines_of(path: Path, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """The lines that hold anything, with their numbers. `errors` is as for `open`."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig", errors=errors
        ) as file:
            yield from (pair for pair in enumerate(file, 1) if pair[1].strip(' \t\r\n,;|"'))
    except UnicodeDecodeError:
        raise InputError(
            f'{path} is not UTF-8 text. Save it as "CSV UTF-8"; name gzip files .gz.'
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check the file.") from None


@dataclass(slots=True)
class Row:
    """Reading a blank cell gives None. One that makes no sense stops the reading, with its line."""

    path: Path
    line: int
    cells: Sequence[str]
    columns: Mapping[str, int]
    delimiter: str = ","

    def text(self, *names: str) -> str | None:
        """The first of these columns that has a value."""
        for name in names:
            index = self.columns.get(name)
            if index is not None and index < len(self.cells):
                value = self.cells[index].strip()
                if value.lower() not in _BLANKS:
                    return value
        return None

    def parsed[Value](self, parse: Callable[[str], Value], *names: str) -> Value | None:
        if (text := self.text(*names)) is None:
            return None
        try:
            # Where spreadsheets write semicolons, they group thousands with points.
            if "," in text or self.delimiter == ";":
                if _GROUPED.fullmatch(text):
                    raise InputError(
                        f'"{text}" may be thousands or a fraction. Write 1234 or 1.2340.'
                    )
                text = _DECIMAL_COMMA.sub(".", text)
            return parse(text)
        except (InputError, ValueError) as error:
            name = next(name for name in names if self.text(name))
            raise InputError(f"{self.path}:{self.line}: {name}: {error}") from None

    def number(self, *names: str) -> float | None:
        return self.parsed(number, *names)


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise InputError(f'"{text}" is not a number. Write it like 1234.5.')


def moment(text: str) -> float:
    """Only the ISO form: 01/02/2024 could be either of two days."""
    try:
        when = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f'"{text}" is not a time. Write it like 2024-01-31 09:00:00.') from None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _split(line: str, delimiter: str) -> list[str]:
    return list(next(_reader([line], line, delimiter, strict=False)))


def _reader(lines: Iterable[str], first: str, delimiter: str, strict: bool = True) -> Any:
    # Programs that write pipes seldom quote, so there a quote is an ordinary character.
    quote = None if delimiter == "|" and not first.startswith('"') else '"'
    return csv.reader(
        lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict
    )


def read_table(
    path: Path,
    required: Sequence[str],
    headless: Sequence[str] = (),
    known: Sequence[str] = (),
    unused_columns: set[str] | None = None,
) -> Iterator[Row]:
    """The rows below the header, which is the first line to name all the `required` columns.

    Without one, rows of the right width have the `headless` columns. With `known`, a column that
    looks like a slip for one of those is refused, rather than ignored in favour of a default.
    The names of the other columns that are not `known` are added to `unused_columns`.
    """
    lines = lines_of(path)
    try:
        opening = list(itertools.islice(lines, _TITLE_LINES_MAX))
        start, delimiter, names = _find_header(
            path, [line for _, line in opening], required, headless
        )
        _check_names(path, names, known)
        if unused_columns is not None:
            unused_columns.update(name for name in names if name and name not in known)
        columns = {name: index for index, name in enumerate(names)}
        numbered, texts = itertools.tee(itertools.chain(opening[start:], lines))
        reader = _reader((line for _, line in texts), opening[max(start - 1, 0)][1], delimiter)
        consumed = 0
        for cells in reader:
            (line, text), *_ = itertools.islice(numbered, reader.line_num - consumed)
            consumed = reader.line_num
            # Comments, a spreadsheet's totals, and the header again where files were joined.
            lead = cells[0].strip().lower()
            is_header = lead == names[0] != "" and {*required} <= {*map(_column_name, cells)}
            if text.startswith("#") or lead in ("total", "totals") or is_header:
                continue
            if any(cells[len(names) :]):
                raise InputError(
                    f"{path}:{line}: this row has {len(cells)} cells for {len(names)} columns. "
                    f'Quote any value that holds "{delimiter}".'
                )
            yield Row(path, line, cells, columns, delimiter)
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}. Check for an unclosed quote.") from None


def _find_header(
    path: Path, opening: list[str], required: Sequence[str], headless: Sequence[str]
) -> tuple[int, str, Sequence[str]]:
    for position, line in enumerate(opening):
        for delimiter in _DELIMITERS:
            names = [_column_name(cell) for cell in _split(line, delimiter)]
            if required and set(required) <= set(names):
                return position + 1, delimiter, names
    for position, line in enumerate(opening):
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            is_width_equal = 0 < len(headless) <= len(cells) and not any(cells[len(headless) :])
            if is_width_equal and cells[0][:1].isdigit():
                return position, delimiter, headless
    wanted = (
        f"a header that names {', '.join(required)}" if required else f"{len(headless)} columns"
    )
    raise InputError(f'{path} does not have {wanted}. Check the file and its "format".')


def _check_names(path: Path, names: Sequence[str], known: Sequence[str]) -> None:
    for name in filter(None, names if known else ()):
        if name in known and names.count(name) > 1:
            raise InputError(f'{path} has two columns named "{name}". Remove one.')
        absent = [each for each in known if each not in names]
        alike = get_close_matches(name, absent, cutoff=0.75) + [
            each for each in absent if name.startswith(each) or (name[2:] and each.startswith(name))
        ]
        if name not in known and alike:
            raise InputError(
                f'{path} has a column "{name}". Did you mean "{alike[0]}"? If not, remove it.'
            )
