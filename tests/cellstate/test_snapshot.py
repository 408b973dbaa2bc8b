import pytest

from cellsched.schedulers import ClaimError
from tests.snapshots import job, machine, snapshot


def test_claims_take_room_until_they_are_rolled_back():
    web = job(count=5, cpu=2)
    cell = snapshot([machine(1), machine(2)], jobs=[web])
    cell.claim(web, cell.machines[[0, 0]])
    cell.claim(web, cell.machines[1], tasks=[4])
    assert cell.feasible(web).name.tolist() == ["m2"]
    assert list(cell.unclaimed(web)) == [2, 3]
    (transaction,) = cell.take_plan()
    assert (transaction.tasks, transaction.machine_ids) == ([0, 1, 4], [1, 1, 2])
    cell.roll_back()
    assert cell.machines.free.cpu_millis.tolist() == [4000, 4000]


@pytest.mark.parametrize(
    ("rows", "tasks", "message"),
    [
        ([0, 0, 0], None, '"m1" has 4 CPU free; job "job1" claimed 6 CPU'),
        ([1], None, '"m2" does not meet the constraints'),
        ([0] * 4, None, "4 machines for 3 tasks"),
        ([0], [3], "no such waiting tasks"),
        ([0, 0], [1, 1], "no such waiting tasks"),
    ],
)
def test_a_wrong_claim_says_why_and_takes_nothing(rows, tasks, message):
    web = job(count=3, cpu=2, constraints={"zone": ["a"]})
    cell = snapshot([machine(1, zone="a"), machine(2)], jobs=[web])
    with pytest.raises(ClaimError, match=message):
        cell.claim(web, cell.machines[rows], tasks)
    assert not cell.take_plan()
    assert cell.machines.free.cpu_millis.tolist() == [4000, 4000]


def test_writing_to_a_column_does_not_reach_the_snapshot():
    cell = snapshot([machine(1)])
    cell.machines.free.cpu_millis[:] = 0
    assert cell.machines.free.cpu_millis.tolist() == [4000]


def test_machines_are_found_by_id_and_read_by_label():
    cell = snapshot([machine(2, zone="a"), machine(5)])
    assert cell.with_ids([5, 3, 2, 9]).label("zone").tolist() == ["", "a"]
    assert not cell.with_ids(())
