"""Rollouts and drains, played out in memory."""

import itertools
import random
from dataclasses import replace

import pytest

from cellsched.server.steering import Copy, Service, Steps, steer

SETTLE = LINGER = 2


def later(age):
    return None if age is None else age + 1


def play(service, copies, rng, heals=True):
    """Yields the copies after each second, with a cell that is slow at random."""
    ids = itertools.count(1000)
    for _ in range(300):
        steps, survivors = steer(service, copies), []
        for copy in copies:
            changes = {
                key: later(getattr(copy, key)) for key in ("healthy", "retired", "withdrawn")
            }
            if copy.healthy is None and heals and rng.random() < 0.5:
                changes["healthy"] = 0
            changes |= {"withdrawn": 0} if copy.id in steps.withdraw else {}
            changes |= {"retired": 0} if copy.id in steps.retire else {}
            if copy.id in steps.stop:
                assert copy.healthy is None or copy.withdrawn >= LINGER
                changes["is_stopping"] = True
            if not (copy.is_stopping and rng.random() < 0.5):
                survivors.append(replace(copy, **changes))
        unplaced = set(range(service.count)) - {c.index for c in survivors if c.retired is None}
        copies = survivors + [Copy(next(ids), index) for index in unplaced]
        yield copies


def serving(copies):
    return len({c.index for c in copies if c.healthy is not None and c.withdrawn is None})


@pytest.mark.parametrize("heals", [True, False])
@pytest.mark.parametrize("most", [0, 1, 3])
@pytest.mark.parametrize("count", [1, 2, 7])
def test_an_update_keeps_enough_tasks_serving(count, most, heals):
    service = Service(count, most, SETTLE, LINGER, is_rolling=True, ran_before=count)
    old = [Copy(index, index, is_current=False, healthy=99) for index in range(count)]
    history = list(play(service, old, random.Random(count), heals))
    assert min(map(serving, history)) >= count - most
    assert steer(service, history[-1]).is_rolled_out == heals


@pytest.mark.parametrize("most", [0, 1, 3])
def test_a_drain_loses_no_capacity_and_moves_only_so_many_at_once(most):
    copies = [Copy(index, index, is_draining=index < 5, healthy=99) for index in range(7)]
    history = list(play(Service(7, most, SETTLE, LINGER), copies, random.Random(most)))
    assert set(map(serving, history)) == {7}
    assert max(map(len, history)) == 7 + max(most, 1)
    assert not any(copy.is_draining for copy in history[-1])


def test_old_tasks_stay_while_the_new_spec_fits_nowhere():
    service = Service(2, 1, SETTLE, LINGER, is_rolling=True, ran_before=2, can_fit=False)
    assert steer(service, [Copy(n, n, is_current=False, healthy=9) for n in (0, 1)]) == Steps()


def test_a_copy_whose_successor_finds_no_room_gives_way_unless_it_is_the_last():
    stuck = Copy(0, 0, is_draining=True, healthy=99, retired=60)
    assert steer(Service(2, 1, SETTLE, LINGER), [stuck, Copy(1, 1, healthy=9)]).withdraw == [0]
    assert steer(Service(1, 1, SETTLE, LINGER), [stuck]) == Steps()


def test_a_task_that_may_not_run_twice_stops_before_it_moves():
    service = Service(1, 1, SETTLE, LINGER, may_overlap=False)
    history = list(play(service, [Copy(0, 0, is_draining=True, healthy=9)], random.Random(0)))
    assert (max(map(len, history)), history[-1][0].is_draining) == (1, False)


def test_a_copy_that_is_leaving_covers_for_no_other():
    service = Service(1, 0, SETTLE, LINGER, is_rolling=True, ran_before=1)
    leaving = Copy(0, 0, is_current=False, healthy=99, retired=9, withdrawn=0)
    assert steer(service, [leaving, Copy(1, 0, is_current=False, healthy=5)]) == Steps()


def test_a_paused_update_keeps_the_old_copy():
    copies = [Copy(0, 0, is_current=False, healthy=99, retired=9), Copy(1, 0, healthy=5)]
    assert steer(Service(1, 0, SETTLE, LINGER, is_paused=True), copies) == Steps()
