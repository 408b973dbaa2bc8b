from team_policies.locality import Locality
from team_policies.solver import Solver

from cellsched.schedulers.batch import Batch
from cellsched.schedulers.properties import check_policy
from cellsched.schedulers.testing import job, machine, run


def test_a_job_goes_to_its_data_if_there_is_room(tmp_path):
    (catalogue := tmp_path / "datasets.json").write_text('{"logs": ["b"]}')
    machines = [machine("a", cpu=8), machine("b", cpu=1)]
    wanted = job("etl", count=2, hints={"dataset": "logs"})
    assert run(Locality(catalogue), machines, [wanted]) == {"etl": ["b", "a"]}


def test_the_solver_fits_what_best_fit_does_not():
    machines = [machine("a", cpu=4), machine("b", cpu=3)]
    jobs = [job("small", cpu=2, count=2), job("large", cpu=3)]
    assert not run(Batch(), machines, jobs).get("large")
    assert run(Solver(), machines, jobs) == {"small": ["a", "a"], "large": ["b"]}


def test_the_solver_keeps_the_rules():
    assert not [each for each in check_policy(Solver, 0) if each.failure]
