"""What the reader of a format yields."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cellsched.cellstate.shape import Constraints


class TraceJob(NamedTuple):
    submitted: float
    seconds: float
    tasks: int
    cpu_millis: float
    memory_bytes: float
    kind: str = "batch"
    timeout_seconds: float | None = None
    gang: bool = False
    priority: int | None = None
    """By default, that of its kind."""
    team: str | None = None
    """By default, its workload's."""
    gpu_millis: int = 0
    constraints: Constraints = ()


@dataclass
class Unused:
    """What a reader found in the file and left out of the jobs."""

    columns: set[str] = field(default_factory=set)
    resources: set[str] = field(default_factory=set)


Reading = Iterator[TraceJob | str]
"""A job for each usable row, and a reason for each that is skipped."""
Sizes = Iterator[tuple[int, int, dict[str, str], int]]
"""Each machine's millicores, bytes, labels and GPUs."""
