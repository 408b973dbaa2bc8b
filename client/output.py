"""A job's output, read from the machines of its attempts."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from cellsched.cellstate.errors import NotFoundError, UnavailableError
from cellsched.cellstate.views import JobStatus, TaskAttempt
from cellsched.client.patience import patiently
lazy from cellsched.client.client import Client

_PAUSE_SECONDS = 0.005, 0.25
_MACHINE_PATIENCE_SECONDS = 30.0


@dataclass(frozen=True)
class Output:
    index: int
    attempt: int
    stream: str
    data: bytes
    missing: str | None = None
    """What could not be read before `data`, and why."""


@dataclass
class _Cursor:
    offsets: dict[str, int] = field(default_factory=lambda: {"stdout": 0, "stderr": 0})
    finished: bool = False
    unreachable_since: float | None = None


def _select_final_attempts(attempts: list[TaskAttempt]) -> dict[int, TaskAttempt]:
    """By index: the latest attempt, or an earlier one whose success was accepted late."""
    late_successes = {attempt.index: attempt for attempt in attempts if attempt.reason == "late"}
    return {attempt.index: attempt for attempt in attempts} | late_successes


class OutputReader:
    def __init__(
        self, client: Client, job: JobStatus, index: int | None, attempt: int | None
    ) -> None:
        if index is not None and index >= job.count and not client.tasks(job.name, job.run, index):
            raise NotFoundError(f'Job "{job.name}" has tasks 0 to {job.count - 1}. Choose one.')
        self._client, self._job, self._index, self._attempt = client, job, index, attempt
        self._cursors: dict[tuple[int, int], _Cursor] = {}

    def read(self) -> Iterator[Output]:
        """What the chosen attempt of each task, or else its latest, has written so far."""
        attempts = self._attempts()
        if self._attempt is not None and not attempts:
            raise NotFoundError(f"There is no attempt {self._attempt}. See `cellsched tasks`.")
        for attempt in _select_final_attempts(attempts).values():
            yield from self._read_on(attempt, patience_seconds=0)

    def follow(
        self, every_attempt: bool, on_status: Callable[[JobStatus], None]
    ) -> Iterator[Output]:
        """Like `read`, and then whatever is written until the job ends."""
        job, pause = self._job, _PAUSE_SECONDS[0]
        if not every_attempt and self._attempt is None:
            attempts = self._attempts()
            final_attempts = _select_final_attempts(attempts)
            for each in attempts:
                if each is not final_attempts[each.index]:
                    self._cursors[each.index, each.attempt] = _Cursor(finished=True)
        while True:
            # The status comes first, so that an ended job's output is read after its end.
            job = self._job = patiently(partial(self._client.status, job.name, job.run))
            on_status(job)
            attempts = patiently(self._attempts)
            for attempt in attempts:
                for output in self._read_on(attempt, _MACHINE_PATIENCE_SECONDS):
                    pause = _PAUSE_SECONDS[0]
                    yield output
            caught_up = all(cursor.finished for cursor in self._cursors.values())
            if caught_up and (job.ended_at or self._is_over(attempts)):
                return
            time.sleep(pause)
            pause = min(pause * 1.3, _PAUSE_SECONDS[1])

    def _is_over(self, attempts: list[TaskAttempt]) -> bool:
        """Whether the one task being followed can write no more, whatever its siblings do."""
        if self._index is None or not attempts:
            return False
        succeeded = self._job.kind == "batch" and (
            _select_final_attempts(attempts)[self._index].state == "succeeded"
        )
        return succeeded or self._attempt is not None

    def _attempts(self) -> list[TaskAttempt]:
        attempts = self._client.tasks(self._job.name, self._job.run, self._index)
        return [each for each in attempts if self._attempt in (None, each.attempt)]

    def _read_on(self, attempt: TaskAttempt, patience_seconds: float) -> Iterator[Output]:
        key = attempt.index, attempt.attempt
        cursor = self._cursors.setdefault(key, _Cursor())
        if cursor.finished or attempt.started_at is None:
            cursor.finished = attempt.ended_at is not None
            return
        try:
            yield from self._read_streams(attempt, cursor, patience_seconds, or_kept=False)
            cursor.finished, cursor.unreachable_since = attempt.ended_at is not None, None
        except UnavailableError as error:
            cursor.unreachable_since = cursor.unreachable_since or time.monotonic()
            waited = time.monotonic() - cursor.unreachable_since
            given_up = attempt.ended_at and waited >= patience_seconds
            if given_up or attempt.state == "lost" or not patience_seconds:
                cursor.finished = True
                try:
                    yield from self._read_streams(attempt, cursor, 0, or_kept=True)
                except UnavailableError:
                    yield Output(*key, "stderr", b"", str(error))

    def _read_streams(
        self, attempt: TaskAttempt, cursor: _Cursor, patience_seconds: float, or_kept: bool
    ) -> Iterator[Output]:
        job, key = self._job, (attempt.index, attempt.attempt)
        for stream, offset in cursor.offsets.items():
            # A chatty task gets a few reads at a time, so that its siblings are heard too.
            for _ in count() if attempt.ended_at else range(4 if patience_seconds else 1000):
                start, data, missing = self._client.read_log(
                    job.name, job.run, *key, stream, offset, or_kept
                )
                gap = f"{start - offset:,} bytes were dropped, by the log's cap or a full disk."
                if data or missing:
                    yield Output(*key, stream, data, missing or (gap if start > offset else None))
                offset = cursor.offsets[stream] = start + len(data)
                if missing or not data:
                    break
