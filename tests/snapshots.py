"""Small cells in memory, for policies."""

from collections import Counter

import numpy as np

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.records import Job, Machine
from cellsched.cellstate.shape import Shape, as_constraints
from cellsched.cellstate.snapshot import Snapshot
from cellsched.schedulers import Context

GI = 1 << 30


def machine(id, cpu=4, memory=16, **labels):
    return Machine(id, f"m{id}", cpu * 1000, memory * GI, labels)


def job(id=1, count=1, cpu=1, memory=1, constraints=None, **fields):
    shape = Shape(cpu * 1000, memory * GI, as_constraints(constraints or {}))
    return Job(id, f"job{id}", shape, range(count), count, **fields)


def delta(machines, jobs=(), used_cpu=None):
    return Delta.of(machines, jobs, {id: (1000 * cpu, 0) for id, cpu in (used_cpu or {}).items()})


def snapshot(machines, used_cpu=None, jobs=()):
    cell = Snapshot()
    cell.apply(delta(machines, jobs, used_cpu))
    return cell


def tasks_per_machine(policy, cell, *jobs, seed=0):
    cell.jobs |= {job.id: job for job in jobs}
    policy.schedule(jobs, cell, Context(0.0, np.random.default_rng(seed)))
    return Counter(id for each in cell.take_plan() for id in each.machine_ids)
