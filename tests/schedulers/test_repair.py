import numpy as np
import pytest

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.machine_table import Usage
from cellsched.cellstate.records import Conflicts
from cellsched.schedulers import Scheduler, testing
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.planner import Planner
from cellsched.schedulers.service import Service
from tests.snapshots import GI, delta, job, machine


class InOrder(Scheduler):
    """One task on each machine, lowest id first."""

    def __init__(self):
        self.asked = []

    def place(self, job, cell, context):
        self.asked.append((list(job.tasks), list(job.machine_ids), context.is_repair))
        machines = cell.feasible(job)
        cell.claim(job, machines[~np.isin(machines.id, job.machine_ids)][: len(job.tasks)])


def planned(policy, machines, *jobs):
    planner = Planner(policy, np.random.default_rng(0))
    planner.sync(delta(machines, jobs))
    return planner, planner.plan()


def rival_leaves(planner, id, cpu):
    free = [cpu * 1000], [8 * GI]
    planner.sync(Delta(usage=Usage([id], [2], *free, *free)))


def repair(planner, plan, conflicts=Conflicts.FIT):
    return planner.repair(plan, conflicts, began=0)


def five_machines():
    return [machine(id) for id in range(5)]


def test_the_policy_is_asked_only_about_the_claims_that_lost_their_room():
    planner, plan = planned(policy := InOrder(), five_machines(), job(count=3))
    rival_leaves(planner, 1, cpu=0)
    assert repair(planner, plan) == 1
    assert policy.asked[1:] == [([1], [0, 2], True)]
    assert (plan[0].tasks, plan[0].machine_ids, plan[0].repaired) == ([0, 1, 2], [0, 3, 2], 1)
    assert planner.cell.machines.free.cpu_millis.tolist() == [4000, 0, 4000, 4000, 4000]


@pytest.mark.parametrize(("conflicts", "version"), [(Conflicts.FIT, 1), (Conflicts.VERSION, 2)])
def test_a_change_that_leaves_room_matters_only_to_version_checks(conflicts, version):
    planner, plan = planned(policy := InOrder(), five_machines(), job())
    rival_leaves(planner, 0, cpu=1)
    repair(planner, plan, conflicts)
    assert (plan[0].machine_versions, len(policy.asked)) == ([version], version)


def test_a_claim_with_nowhere_to_go_is_left_to_conflict():
    planner, plan = planned(Batch(), [machine(0)], job())
    rival_leaves(planner, 0, cpu=0)
    assert repair(planner, plan) == 0
    assert (plan[0].machine_ids, plan[0].machine_versions, plan[0].repaired) == ([0], [1], 0)


def test_a_moved_claim_spares_the_room_of_a_later_job(monkeypatch):
    monkeypatch.setattr("cellsched.schedulers.planner.ROUND_SECONDS", float("inf"))
    planner, plan = planned(InOrder(), five_machines(), job(1, cpu=4), job(2, cpu=4))
    planner.sync(Delta(described_ids=[0]))
    repair(planner, plan)
    assert [each.machine_ids for each in plan] == [[2], [1]]


@pytest.mark.parametrize(("policy", "moved"), [(Service, 1), (InOrder, 0)])
def test_a_gang_is_repaired_only_by_a_policy_that_says_it_can(policy, moved):
    planner, plan = planned(policy(), five_machines(), job(count=4, gang=True))
    rival_leaves(planner, plan[0].machine_ids[0], cpu=0)
    assert repair(planner, plan) == moved
    assert len(set(plan[0].machine_ids)) == 4


def test_a_moved_claim_gets_devices_of_its_new_machine():
    hosts = [testing.machine("gpus", gpus=1).machine._replace(id=id) for id in range(3)]
    planner, plan = planned(Batch(), hosts, testing.job("train", count=2, gpu=1))
    planner.sync(Delta(described_ids=[gone := plan[0].machine_ids[0]]))
    assert repair(planner, plan) == 1
    assert (set(plan[0].machine_ids), plan[0].gpus) == ({0, 1, 2} - {gone}, [1, 1])


def test_a_job_that_was_stopped_meanwhile_is_left_to_the_commit():
    planner, plan = planned(policy := InOrder(), five_machines(), job())
    rival_leaves(planner, 0, cpu=0)
    planner.sync(Delta(job_ids=[1]))
    assert (repair(planner, plan), len(policy.asked)) == (0, 1)


def test_repair_pauses_for_a_policy_that_thinks_as_long_about_one_claim_as_about_all(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("cellsched.schedulers.planner.monotonic", lambda: now[0])

    class Ponderous(InOrder):
        def place(self, job, cell, context):
            now[0] += 5
            super().place(job, cell, context)

    planner, plan = planned(Ponderous(), five_machines(), job(count=3))
    rival_leaves(planner, 1, cpu=0)
    assert planner.repairs_pay
    repair(planner, plan)
    assert not planner.repairs_pay
