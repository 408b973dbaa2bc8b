"""The tasks that hold room on machines, as NumPy columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cellsched.cellstate.bands import evicts_below
from cellsched.cellstate.records import Job
from cellsched.cellstate.shape import CPU, MEMORY, PRODUCTION_CPU, PRODUCTION_MEMORY

Ints = NDArray[np.int64]

_SIZES = {
    CPU: "cpu_millis",
    MEMORY: "memory_bytes",
    PRODUCTION_CPU: "production_cpu_millis",
    PRODUCTION_MEMORY: "production_memory_bytes",
}
_TYPES = (*[np.int64] * 9, np.float64, np.float64, np.bool_, object, object, np.int64)
_TOTALS: WeakKeyDictionary[Placements, dict[Any, tuple[Ints, Ints]]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Placements:
    """Read by column, and indexed like a NumPy array."""

    machine_id: Ints
    job_id: Ints
    index: Ints
    priority: Ints
    cpu_millis: Ints
    """What its machine is charged: less than the request, once that has been reclaimed."""
    memory_bytes: Ints
    production_cpu_millis: Ints
    production_memory_bytes: Ints
    stops: Ints
    """How many tasks evicting it would stop: a whole gang, or 0 if it is stopping anyway."""
    placed_at: NDArray[np.float64]
    ends_by: NDArray[np.float64]
    """Infinite where no timeout tells."""
    lasting: NDArray[np.bool_]
    """A service's or an alloc's, which never ends by itself."""
    holds: NDArray[Any]
    """Its counters, or None."""
    team: NDArray[Any]
    priority_boost: Ints

    @classmethod
    def from_columns(cls, columns: Iterable[Sequence[Any]] = ()) -> Self:
        given = list(columns) or [()] * len(_TYPES)
        return cls(*(np.array(c, kind) for c, kind in zip(given, _TYPES, strict=True)))

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[Any]]) -> Self:
        return cls.from_columns(zip(*rows, strict=True))

    @staticmethod
    def row(
        job: Job, index: int, machine_id: int, placed_at: float, charged: Mapping[str, int] | None
    ) -> tuple[Any, ...]:
        """One of a job's tasks, with all that it holds if that is not `job.shape.needs()`."""
        charged = dict(charged or job.shape.needs())
        return (
            *(machine_id, job.id, index, job.priority, *(charged.pop(name, 0) for name in _SIZES)),
            *(job.count if job.gang else 1, placed_at, placed_at + job.longest_seconds),
            *(job.kind != "batch", charged or None, job.team, job.priority_boost),
        )

    def __len__(self) -> int:
        return len(self.job_id)

    def __getitem__(self, index: ArrayLike | slice) -> Self:
        rows: Any = index
        if not isinstance(index, slice):
            rows = np.atleast_1d(index)
            rows = rows.nonzero()[0] if rows.dtype == bool else rows.astype(np.int64, copy=False)
        return type(self)(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs)) if len(other) else self

    def are(self, tasks: Iterable[tuple[int, int]]) -> NDArray[np.bool_]:
        """Which of them are among these job ids and indices."""
        return np.isin(self.job_id << 20 | self.index, [id << 20 | index for id, index in tasks])

    def are_evictable(self, job: Job) -> NDArray[np.bool_]:
        mask = self.priority < evicts_below(job.priority)
        if job.priority_boost:
            is_peer = (self.priority == job.priority) & (self.team == job.team)
            mask |= is_peer & (self.priority_boost < job.priority_boost)
        return mask

    def amount(self, name: str) -> Ints:
        """What each holds of one resource."""
        if name in _SIZES:
            return getattr(self, _SIZES[name])  # type: ignore[no-any-return]
        amounts, holders = np.zeros(len(self), np.int64), self.holds.astype(bool)
        amounts[holders] = [holds.get(name, 0) for holds in self.holds[holders]]
        return amounts

    def by_machine(self, name: str, ids: Ints) -> Ints:
        """What they hold in all of one resource, on each of their cell's machines."""
        totals = _TOTALS.setdefault(self, {})
        if (key := (name, id(ids))) not in totals:
            sums = np.bincount(ids.searchsorted(self.machine_id), self.amount(name), len(ids))
            totals[key] = sums.astype(np.int64), ids
        return totals[key][0]

    def amounts(self) -> list[dict[str, int]]:
        """All that each one holds."""
        columns = [getattr(self, column).tolist() for column in _SIZES.values()]
        return [
            dict(zip(_SIZES, sizes, strict=True)) | (holds or {})
            for holds, *sizes in zip(self.holds, *columns, strict=True)
        ]
