"""A scheduler's private copy of the cell: kept current by deltas, and planned on by claims."""

from collections.abc import Callable, Collection, Container, Hashable, Iterator, Sequence
from functools import partial

import numpy as np

from cellsched.cellstate.cell_view import CellView
from cellsched.cellstate.machines import Machines
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.quotas import UNLIMITED
from cellsched.cellstate.records import Job, Reservation, Transaction
from cellsched.cellstate.shape import GPU, Shape, devices_in
from cellsched.cellstate.units import format_amounts


class ClaimError(ValueError):
    """A claim that is wrong on the policy's own snapshot: a bug in the policy, not a conflict."""


class Snapshot(CellView):
    """The machines and jobs of a cell as of one instant, less what has been claimed since."""

    def __init__(self) -> None:
        super().__init__()
        self.turn_tasks = UNLIMITED
        """How many tasks the job at hand may place before it is another team's turn."""
        self._plan: dict[Hashable, Transaction] = {}
        self._handed_over: list[Transaction] = []
        self._undo: list[Callable[[], object]] = []
        self._out_of_order: set[int] = set()
        self._evicted: set[tuple[int, int]] = set()

    def unclaimed(self, job: Job) -> Sequence[int]:
        """The job's waiting tasks that have no claim yet, as far as quota and fair shares allow."""
        waiting, allowed = self._waiting(job), self.quotas.allows(job.team, job.priority, job.shape)
        if allowed == self.turn_tasks == UNLIMITED:
            return waiting
        if job.gang:
            return waiting if allowed >= len(waiting) else ()
        return waiting[: max(min(allowed, self.turn_tasks - len(job.tasks) + len(waiting)), 0)]

    def by_preference(self, job: Job) -> Iterator[Machines]:
        """While tasks are unclaimed: the feasible machines that match most of the job's `prefer`.

        Claim what you can of each selection. It ends with the first of which you claim nothing.
        """
        left = len(self.unclaimed(job))
        while left and (machines := self.feasible(job)):
            if job.prefer:
                liking = machines.preference(job)
                machines = machines[liking == liking.max()]
            yield machines
            before, left = left, len(self.unclaimed(job))
            if left == before:
                return

    def _waiting(self, job: Job) -> Sequence[int]:
        if job.id not in self._plan:
            return job.tasks
        claimed = self._plan[job.id].tasks
        if job.id not in self._out_of_order:
            return job.tasks[len(claimed) :]
        return sorted(set(job.tasks).difference(claimed))

    def hosts(self, job: Job) -> Machines:
        """Where the job's live and claimed tasks are, one entry each."""
        claimed = self._plan[job.id].machine_ids if job.id in self._plan else ()
        return self.with_ids([*job.machine_ids, *claimed])

    def evictable(self, job: Job) -> Placements:
        return self._without_victims(super().evictable(job))

    def planned(self) -> Placements:
        """The placements as they will be once the claims made so far are committed."""
        return self._without_victims(self.placements) + Placements.from_rows(
            Placements.row(job, index, machine_id, self.now, job.shape.needs(devices_in(bits)))
            for each in (*self._handed_over, *self._plan.values())
            for job in [self.jobs[each.job_id]]
            for index, machine_id, bits in zip(
                each.tasks, each.machine_ids, each.gpus or [0] * len(each.tasks), strict=True
            )
        )

    def _without_victims(self, placements: Placements) -> Placements:
        return placements[~placements.are(self._evicted)] if self._evicted else placements

    def claim(
        self,
        job: Job,
        machines: Machines,
        tasks: Sequence[int] | None = None,
        *,
        gpus: Sequence[Collection[int]] | None = None,
        victims: Placements | None = None,
    ) -> None:
        """Put one task on each entry of `machines`: the next waiting ones, or those in `tasks`.

        `gpus` gives each entry's devices; by default they are the tightest that fit. `victims`
        are evicted to make room. The room counts as taken from here on. Raises `ClaimError`,
        claiming nothing, if any task does not fit.
        """
        self._require_current(job, machines)
        rows, waiting = machines.rows.tolist(), self._waiting(job)
        following = waiting[: len(rows)]
        if tasks is None:
            tasks = following
        elif len(set(tasks).intersection(waiting)) != len(tasks):
            raise ClaimError(f'Job "{job.name}" has no such waiting tasks: {list(tasks)[:10]}.')
        if len(tasks) != len(rows):
            raise ClaimError(f'{len(rows)} machines for {len(tasks)} tasks of job "{job.name}".')
        if not rows:
            return

        savepoint = len(self._undo)
        try:
            named = self._evict(job, victims, machines) if victims else []
            if job.max_per or self.reservations:
                self._require_allowed(job, machines)
            devices = self._take(job, rows, gpus)
        except ClaimError:
            self.undo_to(savepoint)
            raise
        if self.quotas.free:
            self.charge_quota(job.team, job.priority, job.shape, len(rows))
        if job.id in self.reservations:
            self._in_use[job.id] = self.reservations[job.id]
            self._undo.append(partial(self._in_use.pop, job.id, None))
            self._set_reservation(job.id, None)

        if tasks is not following:
            self._out_of_order.add(job.id)
            tasks = list(map(int, tasks))
        ids, versions = self._table.identify(machines.rows)
        if transaction := self._plan.get(job.id):
            transaction.tasks += tasks
            transaction.machine_ids += ids
            transaction.machine_versions += versions
        else:
            transaction = Transaction(job.id, job.version, [*tasks], ids, versions)
            self._plan[job.id] = transaction
        if devices or named:
            transaction.gpus = [*transaction.gpus, *devices]
            transaction.victims = [*transaction.victims, *named]

    def offer_fallbacks(self, job: Job, machines: Machines) -> None:
        """Where the commit may put, in this order, any of the job's claims that loses a race."""
        self._require_current(job, machines)
        if transaction := self._plan.get(job.id):
            transaction.fallbacks = machines.id.tolist()

    def _require_current(self, job: Job, machines: Machines) -> None:
        if not isinstance(machines, Machines) or machines.table is not self._table:
            raise ClaimError("claim() takes a selection of this cell's machines, as machines[0].")
        if self.jobs.get(job.id) is not job:
            raise ClaimError(f'This "{job.name}" is not a job of this cell, or no longer current.')

    def _evict(self, job: Job, victims: Placements, machines: Machines) -> list[tuple[int, int]]:
        named = list(zip(victims.job_id.tolist(), victims.index.tolist(), strict=True))
        if not victims.are_evictable(job).all():
            raise ClaimError(f'Job "{job.name}" may not evict priority {victims.priority.max()}.')
        if len(set(named) - self._evicted) < len(named):
            raise ClaimError(f'Job "{job.name}" names a victim that has been evicted already.')
        if not set(victims.machine_id.tolist()) <= set(machines.id.tolist()):
            raise ClaimError(
                f'Job "{job.name}" names a victim on a machine that it does not claim.'
            )
        self._vacate(victims, named, dict(job.shape.counters))
        return named

    def _vacate(
        self, leaving: Placements, tasks: Collection[tuple[int, int]], ports: Container[str]
    ) -> None:
        rows = self._table.id.searchsorted(leaving.machine_id).tolist()
        for row, held in zip(rows, leaving.amounts(), strict=True):
            # Every port has a name of its own, and would cost the table a column.
            held = {k: n for k, n in held.items() if k in ports or not k.startswith("port:")}
            self._table.adjust([row], held, 1)
            self._undo.append(partial(self._table.adjust, [row], held, -1))
        self._evicted.update(tasks)
        self._undo.append(partial(self._evicted.difference_update, tasks))

    def _require_allowed(self, job: Job, machines: Machines) -> None:
        if len(self.within_max_per(job, machines, len(machines))) < len(machines):
            raise ClaimError(
                f'This would break the max_per of job "{job.name}": {dict(job.max_per)}.'
            )
        rows, tasks = np.unique(machines.rows, return_counts=True)
        if change := self.adjustment(job, rows):
            short = self._table.room(job.shape, rows, change) < tasks
            if (short := short & (self._table.room(job.shape, rows) >= tasks)).any():
                name = self._table.name[rows[short][0]]
                raise ClaimError(f'The room on machine "{name}" is reserved for another job.')

    def _take(self, job: Job, rows: list[int], gpus: Sequence[Collection[int]] | None) -> list[int]:
        """Returns each claim's devices, a bit for each."""
        table, shape, taken = self._table, job.shape, []
        if not shape.gpu_millis and not (gpus is not None and any(map(len, gpus))):
            if not table.try_take(rows, shape, needs := shape.needs()):
                room = table.room(shape, np.array(rows)).tolist()
                row = next(row for row, n in zip(rows, room, strict=True) if n < rows.count(row))
                raise self._misfit(job, row, {k: n * rows.count(row) for k, n in needs.items()})
            self._undo.append(partial(table.adjust, rows, needs, 1))
            return []
        if gpus is not None and [len(set(each)) for each in gpus] != [shape.gpu_count] * len(rows):
            raise ClaimError(f'Each task of job "{job.name}" needs {shape.gpu_count} GPU devices.')
        for entry, row in enumerate(rows):
            devices = (
                table.tightest_devices(row, shape) if gpus is None else {*map(int, gpus[entry])}
            )
            if len(devices) < shape.gpu_count:
                raise self._misfit(job, row, {GPU: shape.gpu_millis})
            if not table.try_take([row], shape, needs := shape.needs(devices)):
                raise self._misfit(job, row, needs)
            self._undo.append(partial(table.adjust, [row], needs, 1))
            taken.append(sum(1 << device for device in devices))
        return taken

    def _misfit(self, job: Job, row: int, needs: dict[str, int]) -> ClaimError:
        machine = f'Machine "{self._table.name[row]}"'
        if not self._table.eligible(job.shape)[row]:
            return ClaimError(f'{machine} does not meet the constraints of job "{job.name}".')
        if GPU in needs:
            return ClaimError(f'{machine} lacks {format_amounts(needs)} for job "{job.name}".')
        free = {name: int(self._table.free(name)[row]) for name in needs}
        name = next(name for name in needs if free[name] < needs[name])
        has, claimed = (format_amounts({name: each[name]}) for each in (free, needs))
        return ClaimError(f'{machine} has {has} free; job "{job.name}" claimed {claimed}.')

    def reserve(self, job: Job, machines: Machines, start: float | None = None) -> None:
        """Keep room for the job's next task, or for each member of a gang, until it places one.

        Tasks that end by `start` may still use that room. No machines releases the reservation.
        """
        self._require_current(job, machines)
        if len(machines) not in (0, size := job.count if job.gang else 1):
            raise ClaimError(f'Job "{job.name}" reserves {size} machines, not {len(machines)}.')
        if start is not None and not 0 <= start < 1e11:
            raise ClaimError(f"{start} is no time to start. Give one like context.now, or None.")
        ids, before = tuple(sorted(machines.id.tolist())), self.reservations.get(job.id)
        kept = before or Reservation(job.id, job.priority, job.shape, ())
        if not ids or (start and kept.start and abs(start - kept.start) < 0.001):
            start = kept.start  # the cell keeps it only to the microsecond
        wanted = kept._replace(machine_ids=ids, start=start)
        if wanted != kept:
            self._set_reservation(job.id, wanted if ids else None)
            self._plan[key := object()] = Transaction(job.id, job.version, reservation=wanted)
            self._undo.append(partial(self._plan.pop, key, None))

    def _set_reservation(self, job_id: int, reservation: Reservation | None) -> None:
        self._undo.append(partial(setattr, self, "reservations", self.reservations))
        others = {id: each for id, each in self.reservations.items() if id != job_id}
        self.reservations = others | {job_id: reservation} if reservation else others

    # What follows is for the runtime, not for policies.

    def imagine_gone(self, tasks: Collection[tuple[int, int]], ports: Container[str]) -> None:
        """Free the room of some tasks, and of their ports those named, until `roll_back`."""
        self._vacate(self.placements[self.placements.are(tasks)], tasks, ports)

    def charge_quota(self, team: str, priority: int, shape: Shape, tasks: int) -> None:
        self.quotas.charge(team, priority, shape, tasks)
        self._undo.append(partial(self.quotas.charge, team, priority, shape, -tasks))

    def savepoint(self) -> int:
        return len(self._undo)

    def withdraw(self, job: Job, savepoint: int) -> None:
        """Undo the job's claims, which must be all that has been claimed since `savepoint`."""
        self.undo_to(savepoint)
        self._plan.pop(job.id, None)

    def take_plan(self) -> list[Transaction]:
        """Hand over what was planned since the last call, in order. Its room stays taken."""
        plan = []
        for each in self._plan.values():
            if not (job := self.jobs[each.job_id]).gang or len(each.tasks) in (0, len(job.tasks)):
                plan.append(each)
        self._plan = {}
        self._out_of_order.clear()
        self._handed_over += plan
        return plan

    def keep_claims(self) -> None:
        """What has been handed over becomes part of the cell, and can no longer be rolled back."""
        self._undo, self._handed_over = [], []

    def roll_back(self, savepoint: int | None = None) -> None:
        """Give back the room claimed since `savepoint`, or all; drop claims not handed over."""
        if self._plan:
            self._plan, self._out_of_order = {}, set()
        if savepoint is None:
            self._handed_over = []
        self.undo_to(savepoint or 0)

    def undo_to(self, savepoint: int) -> None:
        """Alone, this is right only if no claim has followed `savepoint`."""
        while len(self._undo) > savepoint:
            self._undo.pop()()
