"""The selections of machines that policies see."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cellsched.cellstate.machine_table import Ints, MachineTable
from cellsched.cellstate.records import Job
from cellsched.cellstate.shape import CPU, MEMORY


class Amounts:
    """The resources of a selection of machines. Each read is a fresh copy."""

    def __init__(self, table: MachineTable, column: Callable[[str], Ints], rows: Ints) -> None:
        self._table, self._column, self._rows = table, column, rows

    def __getitem__(self, counter: str) -> Ints:
        """By name, as in `machines.free["disk"]`."""
        column = self._column(counter)
        return column.copy() if self._rows is self._table.rows else column[self._rows]

    @property
    def cpu_millis(self) -> Ints:
        return self[CPU]

    @property
    def memory_bytes(self) -> Ints:
        return self[MEMORY]

    @property
    def gpu_devices(self) -> Ints:
        """In thousandths: a row for each device, a column for each machine, 0 where it has none."""
        return self._table.by_device(self._column, self._rows)

    @property
    def gpu_millis(self) -> Ints:
        return self.gpu_devices.sum(0)


class Machines:
    """A selection of machines, read by column and indexed like a NumPy array.

    Columns are live: they count the claims made so far. A machine may be selected more than once.
    """

    __slots__ = "rows", "table"

    def __init__(self, table: MachineTable, rows: Ints) -> None:
        self.table, self.rows = table, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: ArrayLike | slice) -> Self:
        return type(self)(self.table, self.rows[index].reshape(-1))  # type: ignore[index]

    def repeat(self, times: ArrayLike) -> Self:
        """Each machine that many times over, as for a claim of several tasks."""
        return type(self)(self.table, self.rows.repeat(times))  # type: ignore[arg-type]

    @property
    def id(self) -> Ints:
        return self.table.id[self.rows]  # type: ignore[no-any-return]

    @property
    def name(self) -> NDArray[Any]:
        return self.table.name[self.rows]  # type: ignore[no-any-return]

    @property
    def capacity(self) -> Amounts:
        return Amounts(self.table, self.table.capacity, self.rows)

    @property
    def free(self) -> Amounts:
        return Amounts(self.table, self.table.free, self.rows)

    @property
    def free_share(self) -> NDArray[np.float64]:
        """From 0 (full) to 1 (empty): the mean of the free shares of CPU and memory."""
        free, capacity = self.free, self.capacity
        return (free[CPU] / capacity[CPU] + free[MEMORY] / capacity[MEMORY]) / 2

    def label(self, key: str) -> NDArray[Any]:
        """Each machine's value for a label, or "" where it has none."""
        values, codes = self.table.label(key)
        return values[codes[self.rows]]  # type: ignore[no-any-return]

    def domain(self, key: str) -> Ints:
        """A small integer for each machine, equal where the label's value, or the "machine", is."""
        return self.rows if key == "machine" else self.table.label(key)[1][self.rows]

    def has_image(self, job: Job) -> NDArray[np.bool_]:
        """Which machines have the job's image unpacked already."""
        return self.table.matching(((f"image:{job.image_key}", ("yes",)),))[self.rows]

    def preference(self, job: Job) -> Ints:
        """How many of the labels under the job's `prefer` each machine matches."""
        matches = np.zeros(len(self), np.int64)
        for wish in job.prefer:
            matches += self.table.matching((wish,))[self.rows]
        return matches
