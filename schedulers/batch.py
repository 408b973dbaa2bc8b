"""`batch`: best fit."""

from functools import cached_property

import numpy as np

from cellsched.schedulers import Context, Job, Machines, Scheduler, Snapshot, preempt
from cellsched.schedulers.fragmentation import LeastWaste
from cellsched.schedulers.service import Service


class Batch(Scheduler):
    """Fills the fullest machines first, which keeps whole machines free for large tasks.

    Machines with GPU free come last, and among them a task goes where it wastes the least GPU.
    """

    repairs_gangs = True

    @cached_property
    def _least_waste(self) -> LeastWaste:
        return LeastWaste()

    def place(self, job: Job, cell: Snapshot, context: Context) -> None:
        if job.spread:
            Service().place(job, cell, context)
            return
        if job.shape.gpu_millis:
            self._least_waste.note(job)
        elif self._fill_shortlist(job, cell, context):
            return
        for machines in cell.by_preference(job):
            if not machines.table.devices:
                self.fill(job, machines, cell, context)
            elif not job.gpu_millis and (plain := machines[machines.free.gpu_millis <= 0]):
                self.fill(job, plain, cell, context)
            else:
                self._least_waste.place(job, machines, cell, context)
        preempt(job, cell, context)

    def _fill_shortlist(self, job: Job, cell: Snapshot, context: Context) -> bool:
        """Returns whether that was room enough."""
        wanted, has_gpus = len(cell.unclaimed(job)), cell.machines.table.devices
        if cell.reservations and len(cell.binding(job)) < len(cell.reservations):
            return False  # it may use reserved room, which the list does not put first
        if wanted == 1 and not has_gpus:
            cell.claim(job, machine := context.shortlist.first(job, cell))
            return len(machine.rows) == 1
        machines = context.shortlist.machines(job, cell)
        if has_gpus:
            machines = machines[machines.free.gpu_millis <= 0]
        return bool(machines) and _fill_in_order(job, machines, wanted, cell) == wanted

    def fill(self, job: Job, machines: Machines, cell: Snapshot, context: Context) -> None:
        wanted, free = len(cell.unclaimed(job)), machines.free_share
        if job.image_key:
            free -= machines.has_image(job)
        if cell.reservations:
            # A task that may use reserved room leaves the other room to those that may not.
            reserved = [id for each in cell.reservations.values() for id in each.machine_ids]
            free -= np.isin(machines.id, reserved)
        # Starting at a random machine keeps replicas from all choosing the same empty one.
        start = int(context.rng.random() * len(machines))
        free = np.concatenate((free[start:], free[:start]))
        if wanted == 1:
            cell.claim(job, machines[(free.argmin() + start) % len(machines)])
            return

        # Each takes at least one task, so the `wanted` fullest machines are enough.
        enough = len(free) if job.max_per else min(wanted, len(free))
        candidates = (free <= np.partition(free, enough - 1)[enough - 1]).nonzero()[0]
        order = candidates[free[candidates].argsort(kind="stable")[:enough]]
        _fill_in_order(job, machines[(order + start) % len(machines)], wanted, cell)


def _fill_in_order(job: Job, machines: Machines, wanted: int, cell: Snapshot) -> int:
    """Returns how many tasks it claimed."""
    if job.max_per:
        room = cell.room_for(job, machines)
    else:
        machines = machines[:wanted]
        room = np.diff(np.minimum(cell.room_for(job, machines).cumsum(), wanted), prepend=0)
    cell.claim(job, chosen := cell.within_max_per(job, machines.repeat(room), wanted))
    return len(chosen)
