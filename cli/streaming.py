"""Writes tasks' output to our own stdout and stderr."""

import sys
from collections.abc import Callable, Iterable

from cellsched.cli.printing import say
from cellsched.client import Output

_LINE_BYTES_MAX = 1 << 20


class _LineBuffer:
    """Prefixes each line of one stream. A carriage return ends a line too, as in a progress bar."""

    def __init__(self, index: int) -> None:
        self._prefix, self._partial_line, self._follows_return = b"[%d] " % index, b"", False

    def add(self, data: bytes) -> bytes:
        """Returns the lines that `data` completes."""
        newline = b"\n" if self._follows_return and data.startswith(b"\n") else b""
        self._follows_return = data.endswith(b"\r")
        lines = (self._partial_line + data.removeprefix(newline)).splitlines(keepends=True)
        self._partial_line = lines.pop() if lines and lines[-1][-1] not in b"\r\n" else b""
        complete = newline + b"".join(self._prefix + line for line in lines)
        return complete + self.flush() if len(self._partial_line) > _LINE_BYTES_MAX else complete

    def flush(self) -> bytes:
        line, self._partial_line = self._partial_line, b""
        return line and self._prefix + line + b"\n"


def write_output(
    outputs: Iterable[Output], prefixed: bool, before_each: Callable[[], None] = lambda: None
) -> bool:
    """One task's bytes pass unchanged. Several tasks' are kept apart by line, led by the index.

    Returns whether nothing was missing.
    """
    is_whole = True
    buffers: dict[tuple[int, int, str], _LineBuffer] = {}

    def write(stream: str, data: bytes) -> None:
        file = sys.stdout if stream == "stdout" else sys.stderr
        file.buffer.write(data)
        file.buffer.flush()

    for output in outputs:
        before_each()
        if output.missing:
            is_whole = False
            say(f"Warning: task {output.index}: {output.missing}")
        key = output.index, output.attempt, output.stream
        if prefixed:
            write(
                output.stream, buffers.setdefault(key, _LineBuffer(output.index)).add(output.data)
            )
        else:
            write(output.stream, output.data)
    before_each()
    for (_, _, stream), buffer in buffers.items():
        write(stream, buffer.flush())
    return is_whole
