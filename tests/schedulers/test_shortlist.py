"""Sampling and home machines save time and conflicts, and change nothing that a job relies on."""

import math
from collections import Counter

import numpy as np
import pytest

from cellsched.cellstate.records import Machine
from cellsched.schedulers import Scheduler
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.loader import load_policy
from cellsched.schedulers.planner import Planner
from cellsched.schedulers.service import Service
from cellsched.schedulers.shortlist import replica_of
from tests.commands import ROOT
from tests.snapshots import GI, delta, job, machine

SIZES = pytest.mark.parametrize("size", [12, 3000])
MINE = [id for id in range(1000) if replica_of(id, 4) == 0]


class Sampled(Scheduler):
    accepts_sampling = True

    def score(self, job, machines):
        return -machines.free_share


def placed(policy, machines, work, used_cpu=None, home_bias=1.0):
    """As the first of four replicas, with a small sample."""
    planner = Planner(policy, np.random.default_rng(0), sample=4, home_bias=home_bias)
    planner.sync(delta(machines, [work], used_cpu))
    planner.take_share(0, 4)
    plan = planner.plan()
    assert planner.last_error is None
    return [id for each in plan for id in each.machine_ids]


def own_job(**fields):
    return job(MINE[0], **fields)


@SIZES
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("policy", [Batch, Service, Sampled])
def test_the_only_room_is_found_wherever_it_is(policy, count, size):
    machines = [machine(id, cpu=40 if id == 7 else 4) for id in range(size)]
    assert placed(policy(), machines, own_job(count=count, cpu=8)) == [7] * count


@SIZES
@pytest.mark.parametrize("policy", [Batch, Service, Sampled])
def test_a_preference_outranks_the_shortlist(policy, size):
    machines = [machine(id, disk="ssd" if id == 7 else "hdd") for id in range(size)]
    wishes = ("disk", ("ssd",)), ("zone", ("nowhere",))
    for prefer in (wishes, wishes[:1]):
        assert placed(policy(), machines, own_job(prefer=prefer)) == [7]


@SIZES
@pytest.mark.parametrize("policy", [Batch, Service])
def test_having_the_image_outranks_the_shortlist(policy, size):
    machines = [machine(id) for id in range(size)]
    machines[7] = Machine(7, "m7", 4000, 16 * GI, {"image:key": "yes"})
    assert placed(policy(), machines, own_job(image_key="key")) == [7]


@SIZES
@pytest.mark.parametrize("policy", [Batch, Service])
def test_a_spread_reaches_a_zone_of_one_machine(policy, size):
    machines = [machine(id, zone="rare" if id == 7 else "ab"[id % 2]) for id in range(size)]
    ids = placed(policy(), machines, own_job(count=6, spread="zone"))
    assert Counter(machines[id].labels["zone"] for id in ids) == {"a": 2, "b": 2, "rare": 2}


@SIZES
def test_a_score_policy_gets_its_best_machine(size):
    emptiest = load_policy(f"{ROOT}/examples/emptiest.py:Emptiest", {})
    used = {id: 2 for id in range(size) if id != 7}
    assert placed(emptiest, [machine(id) for id in range(size)], own_job(count=2), used) == [7, 7]


@SIZES
@pytest.mark.parametrize("sampled", [False, True])
def test_a_declined_machine_is_never_taken(size, sampled):
    class Picky(Scheduler):
        accepts_sampling = sampled

        def score(self, job, machines):
            return np.where(machines.id == 7, 0, -math.inf)

    assert placed(Picky(), [machine(id) for id in range(size)], own_job(count=6)) == [7] * 4


@pytest.mark.parametrize("policy", [Batch, Sampled])
def test_among_equal_machines_a_replica_takes_its_own(policy):
    ids = placed(policy(), [machine(id) for id in range(1000)], own_job(count=20), home_bias=0.1)
    assert len(ids) == 20
    assert set(ids) <= set(MINE)


@pytest.mark.parametrize(("home_bias", "stays_home"), [(0.1, False), (1, True)])
def test_the_bias_says_how_much_fuller_another_machine_must_be(home_bias, stays_home):
    [id] = placed(Batch(), [machine(id) for id in range(12)], own_job(), {7: 3}, home_bias)
    assert (id in MINE, id == 7) == (stays_home, not stays_home)


def test_a_rare_gap_is_filled_before_an_empty_machine_is_opened():
    machines = [machine(id) for id in range(3000)]
    assert placed(Batch(), machines, own_job(), {7: 3}, home_bias=0) == [7]
