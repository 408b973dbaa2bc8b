"""`service`: spread."""

import math

import numpy as np

from cellsched.schedulers import Context, Job, Machines, Scheduler, Snapshot, preempt


class Service(Scheduler):
    """Spreads a job so that one failure takes as few of its tasks as possible.

    Among the machines that it prefers, each task goes where the job has fewest: by its `spread` and
    `max_per` labels first, then by machine, then by each label in `domains`. Having its image,
    and then being emptiest, breaks a tie.
    """

    repairs_gangs = True

    def __init__(self, domains: str = "zone,rack") -> None:
        self.domains = [key.strip() for key in str(domains).split(",") if key.strip()]

    def place(self, job: Job, cell: Snapshot, context: Context) -> None:
        # No other machine could better a choice that is even over all of the cell's domains.
        if listed := context.shortlist.machines(job, cell):
            chosen = self._choose(job, listed, cell, context)
            if chosen and self._is_even(job, chosen, cell):
                cell.claim(job, chosen)
        for machines in cell.by_preference(job):
            cell.claim(job, self._choose(job, machines, cell, context))
        preempt(job, cell, context)

    def _keys(self, job: Job) -> list[str]:
        labels = dict.fromkeys([job.spread, *(key for key, _ in job.max_per)])
        return [*(key for key in labels if key and key != "machine"), "machine", *self.domains]

    def _is_even(self, job: Job, chosen: Machines, cell: Snapshot) -> bool:
        hosts = cell.machines[np.append(cell.hosts(job).rows, chosen.rows)]
        for key in self._keys(job):
            tasks = np.unique(hosts.domain(key), return_counts=True)[1]
            misses_some = len(tasks) < hosts.table.count_domains(key, job.shape)
            if tasks.max() > 1 + (0 if misses_some else tasks.min()):
                return False
        return True

    def _choose(self, job: Job, machines: Machines, cell: Snapshot, context: Context) -> Machines:
        occupied, wanted = cell.hosts(job), len(cell.unclaimed(job))

        # One task more at any level costs more than everything at the levels after it.
        fullness = 1 - machines.free_share + context.shortlist.penalty(machines)
        cost = fullness / 4 + context.rng.random(len(machines)) * 5e-7
        if job.image_key:
            cost = (cost + ~machines.has_image(job)) * 0.6
        weight, levels = 1.0, []
        for key in reversed(self._keys(job)):
            domains = machines.domain(key)
            if occupied:
                taken = occupied.domain(key)
                cost += weight * np.bincount(taken, minlength=domains.max() + 1)[domains]
            if key == "machine":
                machine_weight = weight
            else:
                levels.append(_Level(domains, weight, cost))
            weight *= len(occupied) + wanted + 1

        room, chosen = cell.room_for(job, machines), []
        left = room.data  # for single entries, much quicker than NumPy
        for _ in range(min(wanted, int(room.sum()))):
            chosen.append(best := int(cost.argmin()))
            for level in levels:
                level.charge(best)
            left[best] -= 1
            cost[best] += machine_weight if left[best] else math.inf
        return cell.within_max_per(job, machines[np.array(chosen, np.int64)], wanted)


class _Level:
    """One kind of failure domain, such as racks."""

    _LARGE_DOMAINS_MAX = 16

    def __init__(self, domains: np.ndarray, weight: float, cost: np.ndarray) -> None:
        self._domains, self._weight, self._cost = domains, weight, cost
        self._members = domains.argsort()
        self._starts = np.append(0, np.bincount(domains).cumsum()).data
        self._charges: dict[int, np.ndarray] = {}

    def charge(self, machine: int) -> None:
        """Make every machine in this one's domain dearer."""
        domain = self._domains.item(machine)
        members = self._members[self._starts[domain] : self._starts[domain + 1]]
        if len(members) * self._LARGE_DOMAINS_MAX < len(self._cost):
            self._cost[members] += self._weight
        else:  # the few large domains come round again and again
            if domain not in self._charges:
                self._charges[domain] = self._weight * (self._domains == domain)
            self._cost += self._charges[domain]
