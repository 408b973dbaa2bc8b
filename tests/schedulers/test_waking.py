"""A long queue of jobs that find no room, all of different sizes."""

import random
from dataclasses import replace

import numpy as np
import pytest

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.machine_table import Usage
from cellsched.cellstate.quotas import Quotas
from cellsched.cellstate.shape import Shape
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.planner import Planner
from tests.snapshots import GI, delta, job, machine


def sized(id, cpu_millis, memory_bytes=GI, **fields):
    return replace(job(id, **fields), shape=Shape(cpu_millis, memory_bytes))


def full_cell(jobs, policy=None):
    planner = Planner(policy or Batch(), np.random.default_rng(0))
    planner.sync(delta([machine(0), machine(1)], jobs, used_cpu={0: 4, 1: 4}))
    assert not settle(planner)[0]
    return planner


def settle(planner):
    """Commits until nothing is left to try. Returns the jobs placed, and the number tried."""
    placed, tried = [], 0
    while (plan := planner.plan()) or planner.cut_short:
        free, done = planner.cell.machines.free, [each.job_id for each in plan if each.tasks]
        room = np.array([free.cpu_millis, free.memory_bytes])
        for each in plan:
            for id in each.machine_ids:
                room[:, id] -= planner.cell.jobs[each.job_id].shape[:2]
        planner.sync(Delta(usage=Usage([0, 1], [1, 1], *room, *room), job_ids=done))
        placed, tried = placed + done, tried + len(plan)
    return placed, tried


def free_up(planner, id, cpu_millis, memory_bytes=16 * GI):
    free = [cpu_millis], [memory_bytes]
    planner.sync(Delta(usage=Usage([id], [1], *free, *free)))


def test_room_for_one_wakes_only_the_oldest_that_fits():
    planner = full_cell([sized(id, 3000 - id) for id in range(1000)])
    free_up(planner, 0, 2500)
    assert settle(planner) == ([500], 1)


def test_cpu_on_one_machine_and_memory_on_another_wake_nobody():
    planner = full_cell([sized(id, 1000 + id) for id in range(100)])
    free_up(planner, 0, 4000, 0)
    free_up(planner, 1, 0)
    assert settle(planner) == ([], 0)


def test_woken_jobs_all_come_before_a_lower_priority(monkeypatch):
    monkeypatch.setattr("cellsched.schedulers.planner.ROUND_SECONDS", float("inf"))
    planner = full_cell([sized(id, 100 + id) for id in range(10)])
    planner.sync(Delta(job_ids=[99], jobs=[sized(99, 500, priority=0)]))
    free_up(planner, 0, 1100)
    assert settle(planner)[0] == list(range(10))


@pytest.mark.parametrize("seed", range(5))
def test_no_job_that_fits_is_left_waiting(seed):
    rng = random.Random(seed)
    sizes = [(rng.randint(1, 12) * 300, rng.randint(1, 12) * GI) for _ in range(200)]
    planner = full_cell([sized(id, *size, team=rng.choice("ab")) for id, size in enumerate(sizes)])
    for _ in range(60):
        free_up(planner, rng.randrange(2), rng.randint(0, 4000), rng.randint(0, 16) * GI)
        settle(planner)
        assert not any(map(planner.cell.feasible, planner.cell.jobs.values()))


def test_quota_for_one_wakes_only_the_oldest_within_it():
    planner = Planner(Batch(), np.random.default_rng(0))
    planner.sync(delta([machine(0), machine(1)], [sized(id, 3000 - id) for id in range(1000)]))
    for free, first in ((0, []), (2500, [500])):
        planner.sync(Delta(quotas=Quotas({("default", "batch"): {"cpu": free}})))
        while not (plan := planner.plan()) and planner.cut_short:
            pass
        assert [each.job_id for each in plan] == first
