"""How far a job has come: in words, and as a line at the foot of a terminal."""

import shutil
import sys
from typing import Self

from cellsched.cellstate.views import JobStatus

_WIDTH = 24


def task_summary(job: JobStatus) -> str:
    counts = [f"{number:,} {state}" for state, number in vars(job.tasks).items() if number]
    return ", ".join(counts) or "no tasks left"


def failure_of(job: JobStatus, run: int | None = None) -> str:
    if job.failed_task is None:
        return job.failure or ""
    which = f" --run {run}" if run else ""
    return f"{job.failure} See `cellsched logs {job.name}{which} --task {job.failed_task}`."


class ProgressBar:
    """Tasks' output goes to the same terminal, so it is wiped before that and drawn again."""

    def __init__(self) -> None:
        self._is_shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wipe()

    def show(self, job: JobStatus) -> None:
        if job.count > 1 and job.kind == "batch" and sys.stderr.isatty():
            done = job.tasks.succeeded + job.tasks.failed
            bar = ("#" * (_WIDTH * min(done, job.count) // job.count)).ljust(_WIDTH, ".")
            line = f"[{bar}] {done:,}/{job.count:,}  {task_summary(job)}"
            _draw(line[: shutil.get_terminal_size().columns - 1])
            self._is_shown = True

    def wipe(self) -> None:
        if self._is_shown:
            _draw("")
            self._is_shown = False


def _draw(line: str) -> None:
    print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
