"""A simulated cell: the commit model holds the truth, and one snapshot mirrors it.

An attempt plans on the mirror at its start, undoes its claims and commits them later. That is the
same as planning on a private copy, without the copying. The undoing is put off until someone else
looks, since most plans are committed whole before anyone does.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import starmap
from operator import itemgetter

from cellsched.cellstate.bands import PRIORITY_MAX, evicts_below
from cellsched.cellstate.delta import Delta
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.quotas import Quotas
from cellsched.cellstate.records import Job, Machine, Transaction
from cellsched.cellstate.shape import CPU, MEMORY
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.stats import Room
from cellsched.schedulers.shares import Shares
from cellsched.transactions.model import ModelCell, ModelMachine


class _Mirror(Snapshot):
    """Few attempts look at the placements, so they are listed only on demand."""

    list_placements: Callable[[], Placements]
    listed: Placements | None = Placements.from_columns()
    lowest_priority = PRIORITY_MAX

    @property
    def placements(self) -> Placements:
        if self.listed is None:
            self.listed = self.list_placements()
        return self.listed

    @property
    def planned_jobs(self) -> int:
        return len(self._plan)

    def may_evict(self, job: Job) -> bool:
        return self.lowest_priority < evicts_below(job.priority)

    def evictable(self, job: Job) -> Placements:
        return super().evictable(job) if self.may_evict(job) else self._placements


class SimulatedCell:
    def __init__(self, machines: Sequence[Machine], quotas: Quotas) -> None:
        """Each machine's id must be its position."""
        self.model = ModelCell(
            dict(enumerate(starmap(ModelMachine, map(itemgetter(2, 3, 4, 6), machines)))),
            quotas=quotas,
        )
        self._mirror = _Mirror()
        self._mirror.apply(replace(Delta.of(machines), placements=Placements.from_columns()))
        self._mirror.list_placements, self._mirror.listed = Placements.from_columns, None
        self._mirror.quotas, self._mirror.reservations = quotas, self.model.reservations
        self._still_claimed: Transaction | None = None
        self.shares = Shares(self._mirror)
        self.has_teams = False
        self.last_winner = [""] * len(machines)
        """The scheduler that last placed a task on each machine."""
        self._table = self._mirror.machines.table
        self._versions = self._table.version.data
        self._free_cpu = self._table.free_cpu_millis.data
        self._free_memory = self._table.free_memory_bytes.data

    @property
    def snapshot(self) -> _Mirror:
        if self._still_claimed:
            self._mirror.roll_back()
            self._still_claimed = None
        return self._mirror

    def take_plan(self) -> list[Transaction]:
        mirror = self._mirror
        is_simple = mirror.planned_jobs == 1 and not (mirror.quotas.free or self.model.reservations)
        if (plan := mirror.take_plan()) and is_simple and plan[0].tasks:
            self._still_claimed = plan[0]
        else:
            mirror.roll_back()
        return plan

    def mirror(self, ids: Iterable[int]) -> None:
        """A machine that is down stays in the snapshot, with no room, so that no row moves."""
        self.snapshot.listed = None
        cpu, memory, versions = self._free_cpu, self._free_memory, self._versions
        machines = self.model.machines
        for id in ids:
            machine = machines[id]
            versions[id] = machine.version
            if machine.ready:
                cpu[id] = machine.cpu_millis - machine.cpu_used_millis
                memory[id] = machine.memory_bytes - machine.memory_used_bytes
            else:
                cpu[id] = memory[id] = 0
            if machine.others_used:
                for name in machine.others_used:
                    self._table.free(name).data[id] = machine.ready * machine.free(name)

    def set_ready(self, id: int, ready: bool) -> None:
        machine, self.last_winner[id] = self.model.machines[id], ""
        machine.ready = ready
        machine.version += 1
        self.mirror([id])

    def mirror_commit(self, winner: str, claims: Transaction, machine_ids: Collection[int]) -> None:
        """Keep the snapshot's claims if they were committed unchanged; otherwise copy the model.

        Subtracting the claims would be wrong: the model already holds the whole plan, so copying a
        machine for one transaction includes the charges of the later ones.
        """
        if (
            claims is self._still_claimed
            and len(machine_ids) == len(claims.tasks)
            and not (claims.repaired or self.model.jobs[claims.job_id].charges)
        ):
            self._mirror.keep_claims()
            self._still_claimed = self._mirror.listed = None
            machines, versions = self.model.machines, self._versions
            for id in machine_ids:
                versions[id] = machines[id].version
        else:
            self.mirror(machine_ids)
        last_winner = self.last_winner
        for id in machine_ids:
            last_winner[id] = winner

    def release(self, job_id: int, tasks: dict[int, int], finished: bool) -> None:
        job = self.model.jobs[job_id]
        is_plain = not job.charges
        self.model.release(job_id, tasks, finished=finished)
        if is_plain and finished:
            self._mirror.listed = None
            self._table.adjust(tasks.values(), {CPU: job.shape[0], MEMORY: job.shape[1]}, 1)
        else:
            self.mirror(set(tasks.values()))

    def has_room(self, job: Job, machine_ids: Collection[int] | None = None) -> bool:
        """`machine_ids` may narrow the search to where room has just come free."""
        cell, shape = self.snapshot, job.shape
        if machine_ids is not None and not (cell.quotas.free or job.max_per):
            cpu, memory = self._free_cpu, self._free_memory
            if not any(cpu[id] >= shape[0] and memory[id] >= shape[1] for id in machine_ids):
                return False
        cell.now = self.model.now
        return bool(cell.unclaimed(job) and cell.feasible(job))

    def urgency(self, job: Job) -> tuple[int, float, int]:
        """The lowest goes first."""
        share = self.shares.of(job.team, job.priority) if self.has_teams else 0
        return -job.priority, share, job.id

    def room(self) -> Room:
        table = self.snapshot.machines.table
        return Room(
            table.cpu_millis, table.memory_bytes, table.free_cpu_millis, table.free_memory_bytes
        )
