import random
from itertools import islice

import pytest

from cellsched.schedulers.queue import Queue
from tests.snapshots import job, machine, snapshot


def queue_of(*jobs):
    queue = Queue()
    for each in jobs:
        queue.put(each)
    return queue


def wake(queue, cpu=4):
    queue.unblock(list(filter(snapshot([machine(1, cpu)]).feasible, queue.parking)))


def ids(queue, now=0.0, most=None):
    return [each.id for each in islice(queue.ready(now), most)]


def test_priority_comes_first_then_teams_in_turn_then_age():
    queue = queue_of(
        job(3, team="a"), job(1, cpu=2, team="a"), job(2, team="a"), job(4, team="b"),
        job(5, team="c", priority=200),
    )  # fmt: skip
    assert ids(queue) == [5, 1, 4, 2, 3]


def test_turns_carry_over_between_rounds():
    queue = queue_of(job(1, team="a"), job(2, team="b"))
    assert [ids(queue, most=1) for _ in range(4)] == [[1], [2], [1], [2]]


def test_jobs_that_cannot_fit_are_skipped_until_a_machine_could_take_one():
    queue = queue_of(job(1, cpu=8), job(2, cpu=8), job(3, constraints={"zone": ["a"]}), job(4))
    tried = []
    for each in queue.ready(0):
        tried.append(each.id)
        if each.id != 4:
            queue.block(each)
    assert tried == [1, 3, 4]
    wake(queue, cpu=4)
    assert ids(queue) == [4]
    wake(queue, cpu=8)
    assert ids(queue) == [1, 2, 4]


def test_a_resting_job_returns_to_its_place():
    queue = queue_of(job(1), job(2))
    queue.rest(1, until=5)
    assert (ids(queue, now=4), queue.next_awakening(), ids(queue, now=5)) == ([2], 5, [1, 2])


@pytest.mark.parametrize("seed", range(5))
def test_no_job_is_lost_or_offered_twice(seed):
    rng, queue, present = random.Random(seed), Queue(), set()
    for _ in range(2000):
        id = rng.randrange(20)
        if rng.random() < 0.6:
            queue.put(
                job(id, cpu=rng.randint(1, 2), priority=rng.randrange(2), team=rng.choice("ab"))
            )
            present.add(id)
        else:
            queue.discard(id)
            present.discard(id)
        for each in islice(queue.ready(0), rng.randrange(4)):
            rng.choice([queue.block, lambda each: queue.rest(each.id, 1), str])(each)
        if rng.random() < 0.2:
            wake(queue)
            assert sorted(ids(queue, now=1)) == sorted(present)
