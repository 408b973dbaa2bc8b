from dataclasses import replace

from cellsched.agents.reconciler import Forget, Reconciler, Start, Stop, Tell
from cellsched.cellstate.attempts import Attempt, Launch
from cellsched.cellstate.wire import Assignment, Assignments

LAUNCH = Launch(["true"], {}, "nobody")
ONE, TWO = (Attempt(id, 1, id, cpu_millis=3000, memory_bytes=1) for id in (1, 2))
RUNNING = replace(ONE, started_at=1.0)
ENDED = replace(RUNNING, ended_at=2.0, exit_code=7, reason="error")


def actions(*events):
    """What follows from the last event, on a host of four cores."""
    reconciler = Reconciler(4000, 100)
    return [reconciler.step(event, now=9.0) for event in events][-1]


def everything(*assignments):
    return Assignments(list(assignments), complete=True)


def test_an_assignment_starts_once_however_often_it_is_sent():
    told = everything(Assignment(ONE, LAUNCH))
    assert actions(told) == [Start(ONE, LAUNCH)]
    assert actions(told, told) == []
    assert actions(told, ENDED, told) == [Tell(ENDED)]


def test_until_the_server_has_spoken_tasks_are_left_alone():
    assert actions(RUNNING) == actions(ENDED) == []
    assert actions(RUNNING, everything(Assignment(ONE, LAUNCH))) == [Tell(RUNNING)]


def test_a_start_that_the_cell_knows_of_is_not_told_again_but_health_is():
    told, healthy = everything(Assignment(ONE, None)), replace(RUNNING, is_healthy=True)
    assert actions(RUNNING, told) == []
    assert actions(healthy, told) == [Tell(healthy)]


def test_an_exit_is_forgotten_only_when_the_cell_has_it():
    told = everything(Assignment(ONE, None))
    assert actions(RUNNING, told, ENDED) == [Tell(ENDED)]
    assert actions(RUNNING, told, ENDED, Assignments([], removed=[1])) == [Forget(1)]


def test_a_task_that_the_cell_gave_up_on_is_stopped_before_its_room_is_used():
    told = everything(Assignment(TWO, LAUNCH))
    assert actions(RUNNING, told) == [Stop(1, hurry=True)]
    assert actions(RUNNING, told, ENDED) == [Forget(1), Start(TWO, LAUNCH)]
    assert actions(RUNNING, told, everything(), ENDED) == [Forget(1)]


def test_an_attempt_that_is_not_here_and_must_not_start_is_reported_ended():
    for assignment, reason in (
        (Assignment(ONE, None, stop=True), "stopped"),
        (Assignment(ONE, None), "lost"),
        (Assignment(replace(ONE, cpu_millis=5000), LAUNCH), "lost"),
    ):
        (tell,) = actions(everything(assignment))
        assert (tell.attempt.reason, tell.attempt.ended_at) == (reason, 9.0)


def test_a_preemptor_waits_for_its_victim_and_for_nothing_else():
    before = RUNNING, everything(Assignment(ONE, None))
    eviction = Assignments([Assignment(TWO, LAUNCH), Assignment(ONE, None, True, evicted=True)])
    assert actions(*before, eviction) == [Stop(1, hurry=True), Tell(RUNNING)]
    assert actions(*before, eviction, ENDED) == [Tell(ENDED), Start(TWO, LAUNCH)]
    # With no eviction, the cell can only have found that room by reclaiming it.
    assert actions(*before, Assignments([Assignment(TWO, LAUNCH)])) == [Start(TWO, LAUNCH)]


def test_a_port_or_a_gpu_is_not_handed_on_before_its_holder_has_exited():
    holder = replace(RUNNING, cpu_millis=1, holds=["port:80", "gpu:0"])
    for holds, starts in ((["port:80"], False), (["gpu:0"], False), (["gpu:1"], True)):
        successor = replace(TWO, cpu_millis=1, holds=holds)
        told = everything(Assignment(ONE, None, True, evicted=True), Assignment(successor, LAUNCH))
        assert (Start(successor, LAUNCH) in actions(holder, told)) is starts


def test_success_that_the_cell_gave_up_as_lost_is_reported_before_it_is_forgotten():
    succeeded = replace(ENDED, exit_code=0, reason=None)
    assert actions(succeeded, everything()) == [Tell(succeeded), Forget(1)]
    acknowledged = everything(Assignment(ONE, None)), Assignments([], removed=[1])
    assert actions(succeeded, *acknowledged) == [Forget(1)]
