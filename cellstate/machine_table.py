"""The cell's ready machines as NumPy columns, and the arithmetic of their room."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cellsched.cellstate.records import Machine
from cellsched.cellstate.shape import (
    CPU,
    GPU,
    MEMORY,
    PRODUCTION_CPU,
    PRODUCTION_MEMORY,
    WHOLE_GPU,
    Constraints,
    Shape,
    devices_among,
    implied_amount,
)

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Rows = Ints | slice
Change = Callable[[str], Ints | int]
"""For a resource's name: what to add to the free room of the rows in question."""

EVERY_ROW = slice(None)
_SIZES = CPU, MEMORY, PRODUCTION_CPU, PRODUCTION_MEMORY
_CACHED_MASKS_MAX = 256
_CACHED_COUNTERS_MAX = 256
_UPDATES_PER_SWEEP = 16


class Usage(NamedTuple):
    """The part of some machines that changes with every commit, as columns."""

    ids: Sequence[int] = ()
    versions: Sequence[int] = ()
    free_cpu_millis: Sequence[int] = ()
    free_memory_bytes: Sequence[int] = ()
    free_production_cpu_millis: Sequence[int] = ()
    free_production_memory_bytes: Sequence[int] = ()
    free_counters: Sequence[tuple[int, Mapping[str, int]]] | None = None
    """By id, for those of the machines that have any counter in use."""


def _fill_in(column: Ints, name: str, free_counters: Mapping[int, Mapping[str, int]]) -> Ints:
    view, implied = column.data, implied_amount(name)
    for row, counters in free_counters.items():
        view[row] = counters.get(name, implied)
    return column


class MachineTable:
    """One row per machine, in id order. Policies reach it only through `Machines`."""

    def __init__(self, machines: Collection[Machine] = ()) -> None:
        self.machines = sorted(machines, key=attrgetter("id"))
        self.id = self._column("id", np.int64)
        self.rows = np.arange(len(self.id))
        self.fake = self._column("fake", np.bool_)
        self._one_kind = bool(self.fake.any()) if self.fake.any() == self.fake.all() else None
        self.cpu_millis = self._column("cpu_millis", np.int64)
        self.memory_bytes = self._column("memory_bytes", np.int64)
        self.version = np.ones(len(self.id), np.int64)
        self._capacity = dict(zip(_SIZES, [self.cpu_millis, self.memory_bytes] * 2, strict=True))
        # A counter gets its column when it is first asked for.
        self._free = {name: column.copy() for name, column in self._capacity.items()}
        self._free_counters: dict[int, Mapping[str, int]] = {}
        self._recently_used: set[str] = set()
        self._update_count, self._column_count_max = 0, _CACHED_COUNTERS_MAX
        self.free_cpu_millis, self.free_memory_bytes = self._free[CPU], self._free[MEMORY]
        self._cpu_view, self._memory_view = self.free_cpu_millis.data, self.free_memory_bytes.data
        self._labels: dict[str, tuple[NDArray[Any], Ints]] = {}
        self._eligible: dict[object, Mask] = {}
        self._domain_counts: dict[object, int] = {}

    @cached_property
    def name(self) -> NDArray[Any]:
        return self._column("name", object)

    @cached_property
    def _declared_counters(self) -> set[str]:
        return {name for machine in self.machines for name in machine.counters}

    @cached_property
    def devices(self) -> range:
        """The numbers that a GPU may have on any machine."""
        return range(max(devices_among(self._declared_counters), default=-1) + 1)

    def _column(self, name: str, dtype: type) -> NDArray[Any]:
        return np.fromiter(map(attrgetter(name), self.machines), dtype, len(self.machines))

    def capacity(self, name: str) -> Ints:
        if name not in self._capacity:
            if len(self._capacity) >= self._column_count_max:
                self._drop_columns(self._capacity.keys())
            column = np.full(len(self.id), implied := implied_amount(name), np.int64)
            if name in self._declared_counters:
                column[:] = [machine.counters.get(name, implied) for machine in self.machines]
            self._capacity[name] = column
        self._recently_used.add(name)
        return self._capacity[name]

    def free(self, name: str) -> Ints:
        if name not in self._free:
            self._free[name] = self._build_free_column(name)
        self._recently_used.add(name)
        return self._free[name]

    def _build_free_column(self, name: str) -> Ints:
        return _fill_in(self.capacity(name).copy(), name, self._free_counters)

    def _drop_columns(self, names: Collection[str]) -> None:
        """Keeps those that hold claims, which could not be rebuilt."""
        for name in set(names).difference(_SIZES):
            column = self._free.get(name)
            if column is None or np.array_equal(column, self._build_free_column(name)):
                self._free.pop(name, None)
                self._recently_used.discard(name)
                del self._capacity[name]
        self._column_count_max = max(_CACHED_COUNTERS_MAX, 2 * len(self._capacity))

    def by_device(self, column: Callable[[str], Ints], rows: Rows = EVERY_ROW) -> Ints:
        """A row for each GPU device, and a column for each machine."""
        columns = [column(f"{GPU}:{device}")[rows] for device in self.devices]
        return np.array(columns, np.int64).reshape(len(columns), len(self.id[rows]))

    def replacing(self, ids: Collection[int], machines: Collection[Machine]) -> Self:
        """A table without `ids` and with `machines`; the other rows keep their usage."""
        kept = np.flatnonzero(~np.isin(self.id, list(ids)))
        table = type(self)([*(self.machines[row] for row in kept.tolist()), *machines])
        counters = [(self.machines[row].id, free) for row, free in self._free_counters.items()]
        columns = self.id, self.version, *(self._free[name] for name in _SIZES)
        usage = (column[kept] for column in columns)
        table.set_usage(Usage(*usage, [each for each in counters if each[0] not in ids]))  # type: ignore[arg-type,call-arg]
        return table

    def set_usage(self, usage: Usage) -> Ints:
        rows = np.searchsorted(self.id, usage.ids)
        self.version[rows] = usage.versions
        for name, amounts in zip(_SIZES, usage[2:], strict=False):
            self._free[name][rows] = amounts
        self._update_count += 1
        if self._update_count % _UPDATES_PER_SWEEP == 0:
            self._drop_columns(self._capacity.keys() - self._recently_used)
            self._recently_used.clear()
        if self._free_counters or usage.free_counters:
            given = {int(self.id.searchsorted(id)): free for id, free in usage.free_counters or ()}
            for row in rows.tolist():
                self._free_counters.pop(row, None)
            self._free_counters |= given
            for name in self._free.keys() - _SIZES:
                self._free[name][rows] = self._capacity[name][rows]
                _fill_in(self._free[name], name, given)
        return rows

    def label(self, key: str) -> tuple[NDArray[Any], Ints]:
        """A label's distinct values, and each machine's position among them."""
        if key not in self._labels:
            if len(self._labels) >= _CACHED_MASKS_MAX:
                self._labels.clear()
            positions: dict[str, int] = {}
            codes = [
                positions.setdefault(machine.labels.get(key, ""), len(positions))
                for machine in self.machines
            ]
            self._labels[key] = np.array(list(positions), object), np.array(codes, np.int64)
        return self._labels[key]

    def matching(
        self,
        constraints: Constraints,
        simulated: bool | None = None,
        capabilities: tuple[str, ...] = (),
        excluded_ids: tuple[int, ...] = (),
    ) -> Mask:
        key = constraints, simulated, capabilities, excluded_ids
        if key not in self._eligible:
            if len(self._eligible) >= _CACHED_MASKS_MAX:
                self._eligible.clear()
            mask = self.fake != (None if simulated is None else not simulated)
            for label, allowed in constraints:
                values, codes = self.label(label)
                mask &= np.isin(values, allowed)[codes]
            for name in capabilities:
                mask &= np.array([name in each.capabilities for each in self.machines], np.bool_)
            if excluded_ids:
                mask &= ~np.isin(self.id, excluded_ids)
            self._eligible[key] = mask
        return self._eligible[key]

    def eligible(self, shape: Shape) -> Mask:
        """The machines that may run such a task, whether or not they have room."""
        mask = self._eligible.get(key := shape.eligibility_key)
        return self.matching(*key) if mask is None else mask

    def count_domains(self, key: str, shape: Shape) -> int:
        """How many values of a label, or how many of "machine", such a task may run on."""
        if (cached := (key, shape.eligibility_key)) not in self._domain_counts:
            if len(self._domain_counts) >= _CACHED_MASKS_MAX:
                self._domain_counts.clear()
            domains = self.rows if key == "machine" else self.label(key)[1]
            sizes = np.bincount(domains[self.eligible(shape)])
            self._domain_counts[cached] = int(np.count_nonzero(sizes))
        return self._domain_counts[cached]

    def room_by_resource(
        self, shape: Shape, rows: Rows = EVERY_ROW, change: Change | None = None
    ) -> dict[str, Ints]:
        """How many such tasks each machine has room for, if only that resource counted."""

        def free(name: str) -> Ints:
            return self.free(name)[rows] + change(name) if change else self.free(name)[rows]

        rooms = {name: free(name) // amount for name, amount in shape.needs().items()}
        if shape.gpu_millis:
            shares = np.zeros_like(rooms[CPU])
            for device in self.devices:
                shares += np.maximum(free(f"{GPU}:{device}"), 0) // shape.gpu_share
            rooms[GPU] = shares // shape.gpu_count
        return rooms

    def room(self, shape: Shape, rows: Rows = EVERY_ROW, change: Change | None = None) -> Ints:
        room, *others = self.room_by_resource(shape, rows, change).values()
        for other in others:
            np.minimum(room, other, out=room)
        room *= self.eligible(shape)[rows] & (room > 0)
        return room

    def fits(self, shape: Shape, rows: Rows = EVERY_ROW) -> Mask:
        """As `room(...) > 0`, without the divisions."""
        fits = self.free_cpu_millis[rows] >= shape.cpu_millis
        fits &= self.free_memory_bytes[rows] >= shape.memory_bytes
        if not self._runs_anywhere(shape):
            fits &= self.eligible(shape)[rows]
        if shape.production or shape.counters:
            for name, amount in list(shape.needs().items())[2:]:
                fits &= self.free(name)[rows] >= amount
        if shape.gpu_millis:
            fits &= (self.by_device(self.free, rows) >= shape.gpu_share).sum(0) >= shape.gpu_count
        return fits

    def tightest_devices(self, row: int, shape: Shape) -> list[int]:
        free = [(self.free(f"{GPU}:{device}").data[row], device) for device in self.devices]
        roomy = sorted(each for each in free if shape.gpu_share <= each[0] <= WHOLE_GPU)
        return [device for _, device in roomy[: shape.gpu_count]]

    # A claim touches a few rows, and for those a memoryview is many times quicker than NumPy.

    def identify(self, rows: Ints) -> tuple[list[int], list[int]]:
        """Their ids and versions."""
        if len(rows) == 1:
            return [self.id.item(row := rows.item())], [self.version.item(row)]
        return self.id[rows].tolist(), self.version[rows].tolist()

    def first_fit(self, shape: Shape, rows: Ints) -> Ints:
        """The first of the rows with room for such a task, or none."""
        if shape.production or shape.gpu_millis or shape.counters:
            return rows[self.fits(shape, rows)][:1]
        cpu, memory, eligible = self._cpu_view, self._memory_view, self.eligible(shape).item
        cpu_millis, memory_bytes = shape.cpu_millis, shape.memory_bytes
        for row in rows.data:
            if cpu[row] >= cpu_millis and memory[row] >= memory_bytes and eligible(row):
                return self.rows[row : row + 1]
        return rows[:0]

    def adjust(self, rows: Collection[int], amounts: Mapping[str, int], times: int) -> bool:
        """Add the amounts to each row that many times. False if any then has less than nothing."""
        cpu, memory, is_enough = self._cpu_view, self._memory_view, True
        cpu_change, memory_change = times * amounts[CPU], times * amounts[MEMORY]
        if times > 0:
            for row in rows:
                cpu[row] += cpu_change
                memory[row] += memory_change
        else:
            for row in rows:
                cpu[row] = cpu_left = cpu[row] + cpu_change
                memory[row] = memory_left = memory[row] + memory_change
                if cpu_left < 0 or memory_left < 0:
                    is_enough = False
        for name in amounts.keys() - _SIZES[:2] if len(amounts) > 2 else ():
            column, change = self.free(name).data, times * amounts[name]
            for row in rows:
                column[row] += change
                is_enough &= column[row] >= 0
        return is_enough

    def _runs_anywhere(self, shape: Shape) -> bool:
        return shape.eligibility_key == ((), self._one_kind, (), ())

    def try_take(self, rows: Sequence[int], shape: Shape, needs: Mapping[str, int]) -> bool:
        """Take a task's needs on each row, or if any cannot give them, take nothing."""
        if self.adjust(rows, needs, -1) and (
            self._runs_anywhere(shape) or all(map(self.eligible(shape).item, rows))
        ):
            return True
        self.adjust(rows, needs, 1)
        return False

    def draw(self, shape: Shape, count: int, rng: np.random.Generator) -> list[int]:
        """Draws from every row and discards the misses; if they are too many, narrows the pool.

        For a task that needs only CPU and memory, and is not production.
        """
        cpu, memory = self._cpu_view, self._memory_view
        eligible = None if self._runs_anywhere(shape) else self.eligible(shape).data
        cpu_millis, memory_bytes = shape.cpu_millis, shape.memory_bytes
        pool = self.rows
        drawn: list[int] = []
        tasks: dict[int, int] = {}
        while (size := len(pool)) and count:
            picks = (rng.random(2 * count + 8) * size).astype(np.int64)
            for row in (picks if pool is self.rows else pool[picks]).tolist():
                if row in tasks:
                    n = tasks[row] + 1
                    fits = cpu[row] >= n * cpu_millis and memory[row] >= n * memory_bytes
                else:
                    n, fits = 1, cpu[row] >= cpu_millis and memory[row] >= memory_bytes
                if fits and (eligible is None or eligible[row]):
                    tasks[row] = n
                    drawn.append(row)
                    if not (count := count - 1):
                        return drawn
            self.adjust(drawn, shape.needs(), -1)
            pool = self.fits(shape).nonzero()[0]
            self.adjust(drawn, shape.needs(), 1)
        return drawn
