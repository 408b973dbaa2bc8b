"""Tells a failure of the host from a failure of a task, so that only the latter spends a retry."""

import os
import time
from pathlib import Path

from cellsched.cellstate.units import format_bytes

_RECOVERY_SECONDS = 10.0
_FREE_BYTES_MIN = 64 << 20
_FREE_INODES_MIN = 16


class HostHealth:
    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory
        self._start_error, self._retry_at = "", 0.0

    def record_start_error(self, message: str) -> None:
        """Only another start can show that such an error is over, so it counts for a fixed time."""
        self._start_error, self._retry_at = message, time.monotonic() + _RECOVERY_SECONDS

    def find_problem(self) -> str | None:
        try:
            usage = os.statvfs(self._directory)
        except OSError as error:
            return f"Cannot use {self._directory}: {error.strerror}."
        required_bytes = min(_FREE_BYTES_MIN, usage.f_blocks * usage.f_frsize // 100)
        if usage.f_bavail * usage.f_frsize < required_bytes:
            return f"{self._directory} has under {format_bytes(required_bytes)} of disk free."
        if usage.f_files and usage.f_favail < _FREE_INODES_MIN:
            return f"{self._directory} has no free inodes."
        if usage.f_flag & os.ST_RDONLY:
            return f"{self._directory} is read-only."
        return self._start_error if time.monotonic() < self._retry_at else None
