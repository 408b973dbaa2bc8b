"""What the built-in policies, and any `score` policy, do about priorities, gangs and GPUs."""

from collections import Counter

import numpy as np
import pytest

from cellsched.schedulers import ClaimError, Scheduler
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.easy import Easy
from cellsched.schedulers.random_fit import RandomFit
from cellsched.schedulers.service import Service
from cellsched.schedulers.testing import cell, decide, job, machine, run


class AvoidsA(Scheduler):
    def score(self, job, machines):
        return np.where(machines.name == "a", -np.inf, 0)


@pytest.fixture(params=[Batch, Service, RandomFit, Easy, AvoidsA])
def policy(request):
    return request.param()


def tasks(name, count, **more):
    return [job(name, **more)] * count


def test_free_room_comes_before_any_eviction(policy):
    machines = [machine("b", running=tasks("low", 4, priority=0)), machine("c", used_cpu=2)]
    placed, evicted, _ = decide(policy, machines, [job("high", count=3)])
    assert (sorted(placed["high"]), evicted) == (["b", "c", "c"], ["low"])


def test_victims_are_as_low_and_then_as_few_as_can_be(policy):
    one_higher = machine("b", running=[job("batch", cpu=4)])
    four = machine("c", running=tasks("crumbs", 4, priority=0))
    two = machine("d", running=[job("half", cpu=2, priority=0), *tasks("quarter", 2, priority=0)])
    high = job("high", cpu=3, priority=200)
    assert decide(policy, [one_higher, four], [high]).evicted == ["crumbs"] * 3
    assert decide(policy, [one_higher, four, two], [high]).evicted == ["half", "quarter"]


def test_a_victim_that_another_makes_needless_is_spared(policy):
    running = [job("small", priority=0), job("large", cpu=3, priority=100)]
    assert decide(
        policy, [machine("b", running=running)], [job("high", cpu=3, priority=200)]
    ).evicted == ["large"]


def test_a_gang_counts_as_all_of_its_members(policy):
    machines = [
        machine("b", running=[job("gang", count=8, cpu=4, gang=True)]),
        machine("c", running=tasks("loose", 4)),
    ]
    assert decide(policy, machines, [job("high", cpu=4, priority=200)]).evicted == ["loose"] * 4


def test_the_holder_of_the_gpu_or_the_port_goes_and_nobody_else(policy):
    running = [job("cpu"), job("gpu", gpu=0.5), job("port", counters={"port:80": 1})]
    machines = [machine("b", gpus=1, running=running)]
    assert decide(policy, machines, [job("j", gpu=1, priority=101)]).evicted == ["gpu"]
    assert decide(policy, machines, [job("j", counters={"port:80": 1}, priority=101)]).evicted == [
        "port"
    ]


def test_equals_and_production_evict_nobody_and_nor_does_a_gang_that_cannot_be_whole(policy):
    for victim, claimant in (
        (100, job("j")),
        (200, job("j", priority=299)),
        (0, job("j", count=5, gang=True)),
    ):
        placed, evicted, _ = decide(
            policy, [machine("b", running=tasks("x", 4, priority=victim))], [claimant]
        )
        assert (placed, evicted) == ({"j": []}, [])


def test_a_gang_takes_free_room_and_evicts_for_the_rest(policy):
    machines = [machine("b", running=tasks("low", 4, priority=0)), machine("c")]
    placed, evicted, _ = decide(policy, machines, [job("j", count=6, gang=True)])
    assert (Counter(placed["j"]), evicted) == ({"b": 2, "c": 4}, ["low"] * 2)


def test_a_machine_that_the_policy_declines_is_not_cleared_for_it():
    machines = [machine("a", running=tasks("low", 4, priority=0))]
    assert decide(AvoidsA(), machines, [job("j")]) == ({"j": []}, [], {})


def test_a_gang_that_does_not_fit_leaves_its_room_to_the_next_job(policy):
    jobs = [job("gang", count=5, gang=True), job("next", count=4)]
    assert run(policy, [machine("b")], jobs) == {"gang": [], "next": ["b"] * 4}


def test_max_per_holds_for_every_key(policy):
    machines = [machine(f"m{n}", labels={"rack": f"r{n // 3}"}) for n in range(6)]
    for gpus in (0, 1):
        fleet = [
            m._replace(machine=m.machine._replace(counters={"gpu:0": 1000 * gpus}))
            for m in machines
        ]
        placed = run(policy, fleet, [job("j", count=9, max_per={"machine": 1, "rack": 2})])["j"]
        assert len(set(placed)) == len(placed) == 4
        assert Counter(int(name[1]) // 3 for name in placed) == {0: 2, 1: 2}


@pytest.mark.parametrize("policy", [Batch(), Service(), AvoidsA()])
def test_preferred_machines_fill_first(policy):
    machines = [
        machine("b", used_cpu=1),
        machine("c", cpu=2, labels={"ssd": "yes"}),
        machine("d", cpu=1, labels={"ssd": "yes", "zone": "x"}),
    ]
    wishes = {"ssd": "yes", "zone": ["x", "y"]}
    assert run(policy, machines, [job("j", count=4, prefer=wishes)]) == {"j": ["d", "c", "c", "b"]}


def test_batch_keeps_gpus_usable():
    machines = [machine("gpu", cpu=8, used_cpu=4, gpus=2), machine("plain", cpu=8)]
    assert run(Batch(), machines, [job("cpu", cpu=4)]) == {"cpu": ["plain"]}
    jobs = [job("a", gpu=0.3), job("b", gpu=0.7), job("whole", gpu=1)]
    assert all(run(Batch(), machines, jobs).values())
    # Having seen that a GPU takes 4 cores, it leaves the fuller machine enough for all of its own.
    machines = [machine("tight", cpu=32, used_cpu=16, gpus=4), machine("roomy", cpu=32, gpus=4)]
    assert run(Batch(), machines, [job("gpu", cpu=4, gpu=1), job("j", cpu=8)])["j"] == ["roomy"]


def test_easy_reserves_for_the_first_that_waits_and_lets_pass_only_what_cannot_delay_it():
    running = [job("until-60", timeout_seconds=60)], [job("until-90", timeout_seconds=90)], [], []
    machines = [
        machine(name, cpu=1, running=each) for name, each in zip("abcd", running, strict=True)
    ]
    head, late = job("head", count=3, gang=True), job("late", timeout_seconds=61)
    queue = [
        job("never", cpu=2),
        head,
        late,
        job("long", timeout_seconds=60),
        job("short", timeout_seconds=1),
        job("brief", timeout_seconds=2),
    ]
    placed, _, reserved = decide(Easy(), machines, queue)
    assert reserved == {"head": (["a", "c", "d"], 60)}
    assert [name for name in placed if placed[name]] == ["long", "short"]
    placed = run(Easy(shortest_first=True), machines, queue)
    assert [name for name in placed if placed[name]] == ["short", "brief"]

    # With a machine to spare when the head starts, one job may run on past that time.
    machines[1] = machine("b", cpu=1, running=running[0])
    placed = run(Easy(), machines, [head, late, job("later", timeout_seconds=61)])
    assert [name for name in placed if placed[name]] == ["late"]


def test_a_claim_that_breaks_a_rule_is_refused_on_the_snapshot():
    hosts = [machine("a", gpus=1, running=[job("peer", cpu=4)]), machine("b", gpus=1)]
    snapshot = cell(hosts, [job("j", count=2, gpu=0.5, max_per={"machine": 1}), job("wide", cpu=4)])
    own, wide, (a, b) = snapshot.jobs[0], snapshot.jobs[1], (snapshot.machines[n] for n in (0, 1))
    for message, claim in {
        "may not evict": lambda: snapshot.claim(own, a, victims=snapshot.placements),
        "max_per": lambda: snapshot.claim(own, b.repeat(2)),
        "0 of GPU 1 free": lambda: snapshot.claim(own, b, gpus=[[1]]),
        "needs 1 GPU": lambda: snapshot.claim(own, b, gpus=[[]]),
        "reserved": lambda: (snapshot.reserve(wide, b), snapshot.claim(own, b)),
    }.items():
        with pytest.raises(ClaimError, match=message):
            claim()
    assert not any(each.tasks for each in snapshot.take_plan())
    assert snapshot.machines.free.cpu_millis.tolist() == [0, 4000]
