import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellsched.schedulers import ClaimError, Context, Scheduler
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.loader import load_policy
from cellsched.schedulers.random_fit import RandomFit
from cellsched.schedulers.service import Service
from tests.commands import ROOT
from tests.snapshots import job, machine, snapshot, tasks_per_machine

EXAMPLES = [
    f"{ROOT}/examples/{each}" for each in ("emptiest.py:Emptiest", "largest_first.py:LargestFirst")
]
sizes = st.integers(1, 8)


class Scoring(Scheduler):
    def __init__(self, score):
        self.score = lambda job, machines: score(machines)


@pytest.mark.parametrize("name", ["batch", "service", "random-fit", *EXAMPLES])
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    hosts=st.lists(st.tuples(sizes, sizes, st.sampled_from("ab")), max_size=12),
    shape=st.tuples(st.integers(1, 30), st.integers(1, 4), st.integers(1, 4)),
    zones=st.sampled_from([["a"], ["a", "b"]]),
    spread=st.sampled_from([None, "zone"]),
)
def test_a_policy_places_all_that_fits_and_repeats_itself(name, hosts, shape, zones, spread):
    machines = [machine(id, cpu, memory, zone=zone) for id, (cpu, memory, zone) in enumerate(hosts)]
    count, cpu, memory = shape
    work = job(1, count, cpu, memory, {"zone": zones}, spread=spread)
    room = Counter(
        {id: min(c // cpu, m // memory) for id, (c, m, z) in enumerate(hosts) if z in zones}
    )

    placed = tasks_per_machine(load_policy(name, {}), snapshot(machines), work)
    assert placed <= room
    assert placed.total() == min(count, room.total())
    assert placed == tasks_per_machine(load_policy(name, {}), snapshot(machines), work)


@pytest.mark.parametrize(("count", "expected"), [(1, {3: 1}), (4, {3: 1, 2: 3})])
def test_batch_fills_the_fullest_machines_first(count, expected):
    cell = snapshot([machine(id) for id in range(1, 6)], used_cpu={2: 1, 3: 3, 4: 4})
    assert tasks_per_machine(Batch(), cell, job(count=count)) == expected


def three_zones():
    return [machine(id, 64, 64, zone="aaaabbc"[id], rack=f"r{id // 2}") for id in range(7)]


@pytest.mark.parametrize("seed", range(5))
def test_service_spreads_over_machines_and_then_zones(seed):
    def place(count, **fields):
        return tasks_per_machine(
            Service(), snapshot(three_zones()), job(count=count, **fields), seed=seed
        )

    assert sorted("aaaabbc"[id] for id in place(3)) == ["a", "b", "c"]
    assert place(7) == dict.fromkeys(range(7), 1)
    assert place(1, machine_ids=[0, 1, 2, 4, 5, 6]) == {3: 1}


@pytest.mark.parametrize("policy", [Service, Batch])
def test_a_spread_label_comes_before_machines(policy):
    placed = tasks_per_machine(policy(), snapshot(three_zones()), job(count=12, spread="zone"))
    assert placed == {0: 1, 1: 1, 2: 1, 3: 1, 4: 2, 5: 2, 6: 4}


def test_random_fit_is_uniform_over_machines_with_room_however_much():
    cell = snapshot(
        [machine(1, 3000, 3000), machine(2, 30_000, 30_000), machine(3)], used_cpu={3: 4}
    )
    placed = tasks_per_machine(RandomFit(), cell, job(count=2000))
    assert placed.keys() == {1, 2}
    assert abs(placed[1] - 1000) < 100


def test_score_is_asked_again_after_each_task():
    cell = snapshot([machine(1, cpu=6), machine(2, cpu=4)])
    emptiest = Scoring(lambda machines: machines.free.cpu_millis)
    assert tasks_per_machine(emptiest, cell, job(count=6)) == {1: 4, 2: 2}


def test_minus_infinity_declines_a_machine():
    only_m2 = Scoring(lambda machines: np.where(machines.name == "m2", 0, -math.inf))
    assert tasks_per_machine(only_m2, snapshot([machine(1), machine(2)]), job(count=6)) == {2: 4}


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([1, math.nan], 'NaN for machine "m2"'),
        ([1], "each of 2"),
        (None, "not None"),
        ("ab", "number"),
        (np.argmax([1, 2]), "each of 2"),
    ],
)
def test_a_nonsensical_score_is_an_error(scores, message):
    with pytest.raises(ClaimError, match=message):
        tasks_per_machine(Scoring(lambda _: scores), snapshot([machine(1), machine(2)]), job())


def test_a_spent_budget_still_makes_progress():
    cell = snapshot([machine(1)], jobs=[job(1, count=3), job(2)])
    context = Context(0.0, np.random.default_rng(0), seconds_left=lambda: 0)
    Scoring(lambda _: 1).schedule(list(cell.jobs.values()), cell, context)
    assert [each.tasks for each in cell.take_plan()] == [[0]]
