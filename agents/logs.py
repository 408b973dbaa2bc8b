"""A task's output on disk, capped as it is written.

Each stream keeps its newest two segments, each at most half the cap and named for the offset in the
stream at which it starts. Trimming empties a segment, or leaves a hole at its start.
"""

import os
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cellsched.agents.libc import punch_hole

CHUNK_BYTES = 1 << 20
TAIL_BYTES = 16 << 10


class LogWriter:
    def __init__(
        self, directory: Path, stream: str, cap_bytes: int, secrets: Sequence[bytes] = ()
    ) -> None:
        self._directory, self._stream, self._segment_bytes = directory, stream, cap_bytes // 2
        self._segments: list[Path] = []
        self._file: int | None = None
        self._offset = self._room = 0
        self._secrets, self._recent = sorted(filter(None, secrets), key=len, reverse=True), b""

    def tail(self) -> tuple[int, str] | None:
        """For the cell to keep: the last bytes' offset, and their base64, secrets starred out."""
        data = self._recent
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        data = data[-TAIL_BYTES:]
        return (self._offset - len(data), b64encode(data).decode()) if data else None

    def write(self, data: bytes) -> None:
        """Never fails: on a full disk the task runs on, and a reader is shown the gap."""
        end = self._offset + len(data)
        # With room for a secret that begins before the tail does.
        self._recent = (self._recent + data)[-TAIL_BYTES - sum(map(len, self._secrets[:1])) :]
        try:
            while data:
                file = self._file if self._file is not None and self._room else self._rotate()
                written = os.write(file, data[: self._room])
                data = data[written:]
                self._offset += written
                self._room -= written
        except OSError:
            self._offset, self._room = end, 0

    def _rotate(self) -> int:
        self.close()
        if self._segments and not self._segments[-1].stat().st_size:
            self._segments.pop().unlink()  # the disk was full, so the one before is still the tail
        if len(self._segments) == 2:
            self._segments.pop(0).unlink()
        self._directory.mkdir(exist_ok=True)
        segment = self._directory / f"{self._stream}.{self._offset}"
        self._file = os.open(segment, os.O_WRONLY | os.O_CREAT, 0o600)
        self._segments.append(segment)
        self._room = self._segment_bytes
        return self._file

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def read_log(directory: Path, stream: str, offset: int) -> tuple[int, bytes]:
    """The first bytes still kept from `offset` on, and the offset at which they start."""
    for start, path in _list_segments(directory, stream):
        with suppress(FileNotFoundError), path.open("rb") as file:
            position = max(offset - start, 0)
            while data := os.pread(file.fileno(), CHUNK_BYTES, position):
                try:  # after the read, since a trim may be in progress
                    hole_end = os.lseek(file.fileno(), 0, os.SEEK_DATA)
                except OSError:  # it has been emptied
                    break
                if hole_end <= position:
                    return start + position, data
                position = hole_end
    return offset, b""


def trim_log(directory: Path, stream: str, kept_bytes: int) -> None:
    """Frees all but a stream's last `kept_bytes`, or last block. Its writer need not know."""
    for index, (_, path) in enumerate(reversed(_list_segments(directory, stream))):
        with suppress(OSError), path.open("r+b") as file:
            stat = os.fstat(file.fileno())
            block_count = -(-stat.st_size // stat.st_blksize)
            kept_count = max(kept_bytes // stat.st_blksize, 0 if index else 1)
            kept_bytes -= block_count * stat.st_blksize
            if not kept_count:
                file.truncate(0)  # the writer expects the file to exist
            elif block_count > kept_count:
                punch_hole(file.fileno(), (block_count - kept_count) * stat.st_blksize)


def _list_segments(directory: Path, stream: str) -> list[tuple[int, Path]]:
    return sorted((int(path.suffix[1:]), path) for path in directory.glob(f"{stream}.*"))
