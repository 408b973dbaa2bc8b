"""Deletes what attempts have left on a host, once it is old or too large."""

import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from cellsched.agents.logs import trim_log
from cellsched.agents.state import StateDirectory

LOG_RETENTION_SECONDS = 30 * 86400
_LOG_DISK_SHARE = 0.1


def sweep_logs(log_dir: Path, state: StateDirectory, total_bytes_max: int | None = None) -> None:
    """Deletes expired logs. Over the total, trims running attempts' and deletes ended ones'."""
    if total_bytes_max is None:
        total_bytes_max = int(shutil.disk_usage(log_dir).total * _LOG_DISK_SHARE)
    ended_bytes, candidates, now = 0, [], time.time()
    stream_sizes, directory_bytes = Counter[tuple[Path, str]](), 0
    for directory in log_dir.iterdir():
        with suppress(OSError, ValueError):
            segments = list(directory.iterdir())
            if not (directory.name.isdigit() and all(s.stem.startswith("std") for s in segments)):
                continue
            stats = [segment.stat() for segment in segments]
            age_seconds = now - max(stat.st_mtime for stat in stats)
            if state.journal(int(directory.name)).exists():
                directory_bytes += 512 * directory.stat().st_blocks
                for segment, stat in zip(segments, stats, strict=True):
                    stream_sizes[directory, segment.stem] += 512 * stat.st_blocks
            elif age_seconds > LOG_RETENTION_SECONDS:
                shutil.rmtree(directory)
            else:
                size_bytes = 512 * sum(stat.st_blocks for stat in (*stats, directory.stat()))
                ended_bytes += size_bytes
                candidates.append((size_bytes * age_seconds, size_bytes, directory))
    # Ended attempts keep up to half, so that a running flood does not delete all of their logs.
    available_bytes = total_bytes_max - directory_bytes
    running_bytes_max = available_bytes - min(ended_bytes, available_bytes // 2)
    available_bytes -= _trim_streams(stream_sizes, running_bytes_max)
    # By size times age, so that one job's flood costs its own logs before others' small ones.
    for _, size_bytes, directory in sorted(candidates, reverse=True):
        if ended_bytes <= available_bytes:
            break
        with suppress(OSError):
            shutil.rmtree(directory)
            ended_bytes -= size_bytes


def _trim_streams(stream_sizes: Counter[tuple[Path, str]], total_bytes_max: int) -> int:
    """Trims the largest to an equal size. Returns the bytes that all of them may now hold."""
    total_bytes = 0
    for index, ((directory, stream), size_bytes) in enumerate(stream_sizes.most_common()[::-1]):
        share_bytes = max(total_bytes_max - total_bytes, 0) // (len(stream_sizes) - index)
        if size_bytes > share_bytes:
            trim_log(directory, stream, share_bytes)
        total_bytes += min(size_bytes, share_bytes)
    return total_bytes


def sweep_work(state: StateDirectory, keep_seconds: float) -> None:
    """A directory is touched when its attempt is forgotten, so its age counts from there."""
    for directory in state.work.iterdir():
        with suppress(OSError, ValueError):
            is_over = not state.journal(int(directory.name)).exists()
            if is_over and directory.lstat().st_mtime < time.time() - keep_seconds:
                shutil.rmtree(directory)
