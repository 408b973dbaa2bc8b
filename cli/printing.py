"""Messages, JSON and tables."""

import json
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import zip_longest
from textwrap import wrap

# Names and messages come from users, and must not be able to drive the reader's terminal.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != 10}
_CONTROLS |= {code: f"\\u{code:x}" for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))}


def say(message: str) -> None:
    print(message.translate(_CONTROLS), file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    def plain(value: object) -> object:
        return value.isoformat() if isinstance(value, datetime) else vars(value)

    print(json.dumps(data, default=plain, indent=2 if sys.stdout.isatty() else None))


def print_rows(lines: Sequence[Sequence[object]]) -> None:
    cells = [["-" if v is None else _one_line(v) for v in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    # In a pipe each row stays one line, for programs to read.
    if sys.stdout.isatty():
        widths = _narrowed(widths, shutil.get_terminal_size().columns)
        cells = [part for line in cells for part in _wrapped(line, widths)]
    print(
        "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in cells)
    )


def _one_line(value: object) -> str:
    return str(value).translate(_CONTROLS).replace("\n", " ")


def _narrowed(widths: list[int], room: int) -> list[int]:
    most = max(widths, default=0)
    while most > 1 and sum(min(width, most) + 2 for width in widths) - 2 > room:
        most = min(most - 1, room)
    return [min(width, most) for width in widths]


def _wrapped(line: Sequence[str], widths: Sequence[int]) -> Iterable[list[str]]:
    pairs = zip(line, widths, strict=True)
    parts = ([cell] if len(cell) <= width else wrap(cell, width) for cell, width in pairs)
    return map(list, zip_longest(*parts, fillvalue=""))


def show[Row](
    rows: Sequence[Row],
    columns: Mapping[str, Callable[[Row], object]],
    as_json: bool,
    empty: str,
    if_any: Collection[str] = (),
) -> None:
    """The columns named in `if_any` are left out where no row has a value for them."""
    if as_json:
        print_json(rows)
    elif rows:
        columns = {
            k: cell for k, cell in columns.items() if k not in if_any or any(map(cell, rows))
        }
        print_rows([list(columns), *([cell(row) for cell in columns.values()] for row in rows)])
    else:
        say(empty)


def ago(moment: datetime | None) -> str | None:
    if moment is None:
        return None
    seconds = max((datetime.now(UTC) - moment).total_seconds(), 0)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit} ago"
    return f"{seconds:.0f}s ago"
