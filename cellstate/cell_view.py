"""What a policy can ask of its copy of the cell. The answers follow the rules of the commit."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.machine_table import EVERY_ROW, Change, Ints, MachineTable, Rows
from cellsched.cellstate.machines import Machines
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.quotas import Quotas
from cellsched.cellstate.records import Job, Reservation
from cellsched.cellstate.shape import WHOLE_JOB

_NO_PLACEMENTS = Placements.from_columns()


class CellView:
    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.quotas = Quotas()
        self.reservations: Mapping[int, Reservation] = {}
        self.now = 0.0
        # A reservation lapses with its job's first claim, but ranks the rest of that transaction.
        self._in_use: dict[int, Reservation] = {}
        self._set_table(MachineTable())
        self._placements, self._outdated = _NO_PLACEMENTS, set[int]()
        self._knows_all_placements = False

    def _set_table(self, table: MachineTable) -> None:
        self._table = table
        self.machines = Machines(table, table.rows)

    def apply(self, delta: Delta) -> Machines:
        """Catch up with the cell, and return the machines that changed. For the runtime."""
        if delta.complete:
            self.jobs.clear()
            self._set_table(MachineTable(delta.machines))
            self._placements = _NO_PLACEMENTS
        elif delta.described_ids:
            self._set_table(self._table.replacing(delta.described_ids, delta.machines))
        for job_id in delta.job_ids:
            self.jobs.pop(job_id, None)
        self.jobs.update((job.id, job) for job in delta.jobs)
        self.quotas = delta.quotas or self.quotas
        if delta.reservations is not None:
            self.reservations = delta.reservations
        if len(self._placements):
            self._outdated.update(delta.described_ids, delta.usage.ids)
        if delta.placements is not None:
            self._placements, self._knows_all_placements = self.placements + delta.placements, True
        elif len(delta.usage.ids):
            self._knows_all_placements = False
        return Machines(self._table, self._table.set_usage(delta.usage))

    @property
    def placements(self) -> Placements:
        """The tasks that hold room, on the machines for which they have been read.

        They are read once a job finds no room and could evict something, or is starving; and
        always for a policy that sets `sees_placements`.
        """
        if self._outdated:
            known = self._placements
            self._placements = known[~np.isin(known.machine_id, list(self._outdated))]
            self._outdated.clear()
        return self._placements

    def evictable(self, job: Job) -> Placements:
        """The placements that the job's priority allows it to evict.

        None until all have been read, since the best victims might be among the others.
        """
        placements = self.placements if self._knows_all_placements else _NO_PLACEMENTS
        return placements and placements[placements.are_evictable(job)]

    def with_ids(self, ids: Sequence[int] | Ints) -> Machines:
        """The machines with these ids, leaving out any that is no longer ready."""
        rows = np.searchsorted(self._table.id, ids)
        present = rows < len(self._table.id)
        present[present] = self._table.id[rows[present]] == np.asarray(ids)[present]
        return Machines(self._table, rows[present])

    def hosts(self, job: Job) -> Machines:
        """Where the job's live tasks are, one entry each."""
        return self.with_ids(job.machine_ids)

    def feasible(self, job: Job, among: Machines | None = None) -> Machines:
        """The machines that could take one of the job's tasks; for a gang, none unless all fit.

        `among` narrows the search, and its order is kept. A gang may need other machines too.
        """
        table, rows = self._table, EVERY_ROW if among is None else among.rows
        if job.gang:
            room = self.room_for(job)
            if self.total_room(job, room) < job.count - len(self.hosts(job)):
                return self.machines[:0]
            fits = room[rows] > 0
        elif job.max_per or self.reservations:
            fits = self.room_for(job, among) > 0
        else:
            fits = table.fits(job.shape, rows)
        if among is not None:
            return Machines(table, among.rows[fits])
        rows = fits.nonzero()[0]
        return self.machines if len(rows) == len(fits) else Machines(table, rows)

    def room_for(
        self, job: Job, machines: Machines | None = None, without: Placements | None = None
    ) -> Ints:
        """How many more of the job's tasks each machine can take, or could `without` some tasks."""
        rows = EVERY_ROW if machines is None else machines.rows
        room = self._table.room(job.shape, rows, self.adjustment(job, rows, without))
        for key, left in self.domain_room(job).items() if job.max_per else ():
            np.minimum(room, left[self.machines.domain(key)[rows]], out=room)
        return room

    def total_room(self, job: Job, room: Ints) -> int:
        """Sums `room_for` over the cell, counting no domain for more than `max_per` allows."""
        totals = [
            np.minimum(np.bincount(self.machines.domain(key), room, len(left)), left).sum()
            for key, left in self.domain_room(job).items()
        ]
        return int(min([room.sum(), *totals]))

    def within_max_per(self, job: Job, machines: Machines, count: int) -> Machines:
        """The first `count` entries, passing over those that would break the job's `max_per`."""
        if not job.max_per:
            return machines[:count]
        limits = [(machines.domain(k).data, left.data) for k, left in self.domain_room(job).items()]
        kept: list[int] = []
        for entry in range(len(machines)):
            if len(kept) == count:
                break
            if all(left[domains[entry]] > 0 for domains, left in limits):
                kept.append(entry)
                for domains, left in limits:
                    left[domains[entry]] -= 1
        return machines[np.array(kept, np.int64)]

    def domain_room(self, job: Job) -> dict[str, Ints]:
        """For each key of the job's `max_per`: how many more tasks each domain may take."""
        hosts, size = self.hosts(job) if job.max_per else self.machines, len(self.machines)
        # Tasks on machines that are away or draining are in no known domain, but still run.
        unseen = len(job.machine_ids) - len(self.with_ids(job.machine_ids)) if job.max_per else 0
        return {
            key: np.maximum(
                most - unseen * (key == WHOLE_JOB) - np.bincount(hosts.domain(key), minlength=size),
                0,
            )
            for key, most in job.max_per
        }

    def sample(self, job: Job, count: int, rng: np.random.Generator) -> Machines:
        """Up to `count` entries, each drawn uniformly from the machines with room for a task.

        Earlier draws count as taking room, so all of them can be claimed. For a batch job that asks
        only for CPU and memory this does not scan the cell, unless that is nearly full.
        """
        shape = job.shape
        is_plain = not (shape.production or shape.gpu_millis or shape.counters or job.max_per)
        if is_plain and not self.reservations:
            return Machines(self._table, np.array(self._table.draw(shape, count, rng), np.int64))
        # Each machine offers its slots at random intervals, and the earliest offers are taken.
        room = np.minimum(self.room_for(job), count)
        rows = room.nonzero()[0]
        first = rng.exponential(size=len(rows))
        if len(rows) > count and not job.max_per:
            earliest = first.argpartition(count)[:count]
            rows, first = rows[earliest], first[earliest]
        slots = room[rows]
        starts, elapsed = slots.cumsum() - slots, rng.exponential(size=slots.sum()).cumsum()
        offers = elapsed + (first - elapsed[starts]).repeat(slots)
        return self.within_max_per(job, self.machines[rows.repeat(slots)[offers.argsort()]], count)

    def binding(self, job: Job) -> list[Reservation]:
        """The reservations whose room the job must leave alone."""
        ends_by = self.now + job.longest_seconds
        own = self.reservations.get(job.id) or self._in_use.get(job.id)
        return [
            each for each in self.reservations.values() if each.binds(job.priority, ends_by, own)
        ]

    def available(self, job: Job, machine: Machines) -> Callable[[str], int]:
        """How much of a resource, by name, the job may use on one machine."""
        row, change = int(machine.rows[0]), self.adjustment(job, machine.rows)
        if change is None:
            return lambda name: self._table.free(name).data[row]
        return lambda name: int((self._table.free(name)[machine.rows] + change(name))[0])

    def adjustment(self, job: Job, rows: Rows, without: Placements | None = None) -> Change | None:
        """From the free room to what the job may use of it."""
        table, reservations = self._table, self.binding(job) if self.reservations else []
        if not reservations and not without:
            return None
        size = len(table.id)
        kept = [
            (np.bincount(self.with_ids(each.machine_ids).rows, minlength=size)[rows], amounts)
            for each in reservations
            for amounts in [each.keeps(table.devices)]
        ]

        def change(name: str) -> Ints | int:
            total: Ints | int = 0
            if without:
                total = without.by_machine(name, table.id)[rows]
            for tasks, amounts in kept:
                total = total - tasks * amounts.get(name, 0)
            return total

        return change
