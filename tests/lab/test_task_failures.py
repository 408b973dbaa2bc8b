"""Simulated tasks fail, are retried, and avoid the machines on which they failed."""

import json

import pytest

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.snapshot_file import SavedCell
from cellsched.cellstate.store.deltas import read_whole_cell
from cellsched.lab import compare
from cellsched.lab.architectures import ARCHITECTURES
from cellsched.lab.summary import summary_table
from cellsched.lab.sweep import load_sweep
from cellsched.local.live import estimate_seconds
from cellsched.schedulers import Scheduler
from cellsched.schedulers.loader import installed_policies
from tests.commands import ROOT

INSTANT = {"job_time": "0s", "task_time": "0s"}
ALWAYS_FAILS = {"task_failure_probability": 1, "time_to_failure": {"choice": ["1s"]}}
FIRST_MACHINE_FAILS = {"groups": [{"count": 1} | ALWAYS_FAILS, {"count": 1}]}


class FirstMachine(Scheduler):
    """A plug-in that knows nothing of failures, and prefers the faulty machine."""

    def score(self, job, machines):
        return -machines.id


@pytest.fixture
def simulate(tmp_path):
    """Each keyword is a workload with a scheduler of its own: its job's keys, and its own."""

    def simulate(cell, policy=FirstMachine, settings=None, **workloads):
        experiment = {"cell": cell, "workloads": {}, "schedulers": {}} | (settings or {})
        for name, (job, workload) in workloads.items():
            (path := tmp_path / f"{name}.yaml").write_text(json.dumps({"name": name} | job))
            experiment["workloads"][name] = {"jobs": path} | workload
            experiment["schedulers"][name] = INSTANT
        return compare(experiment, [policy], seeds=1).per_seed

    return simulate


def make_job(count=1, seconds=10, cpu=1, **keys):
    return {"count": count, "simulate": f"{seconds}s", "resources": {"cpu": cpu}} | keys


def get_failure_counts(run):
    return run["attempts_failed"], run["tasks_failed"], run["jobs_failed"]


@pytest.mark.parametrize("patience", ["paper", "endless"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "policy",
    [
        *sorted(installed_policies()),
        FirstMachine,
        pytest.param(f"{ROOT}/examples/largest_first.py:LargestFirst", id="largest-first"),
    ],
)
def test_all_tasks_succeed_beside_a_machine_that_fails_every_task(
    simulate, policy, architecture, patience
):
    settings = {"architecture": architecture, "patience": patience}
    [run] = simulate(FIRST_MACHINE_FAILS, policy, settings, sweep=(make_job(40, retries=1), {}))
    # The faulty machine fills once. Its 4 retries exclude it until the streak rule does.
    assert get_failure_counts(run) == (4, 0, 0)
    assert (run["tasks_placed"], run["unplaced"], run["lower_bounds"]) == (44, 0, "")


def test_job_without_retries_leaves_the_machine_once_tasks_pass_elsewhere(simulate):
    [run] = simulate(FIRST_MACHINE_FAILS, sweep=(make_job(40), {}))
    # 4 tasks fail at each of 1, 2 and 3 s. By then the other machine's have run for over 2 s.
    assert get_failure_counts(run) == (12, 12, 1)
    assert (run["tasks_placed"], run["bounded_slowdown"]) == (40, None)


@pytest.mark.parametrize("architecture", ["omega", "monolithic", "partitioned"])
@pytest.mark.parametrize(
    ("cell", "workload"), [(ALWAYS_FAILS, {}), ({}, ALWAYS_FAILS)], ids=["machines", "workload"]
)
def test_job_that_fails_everywhere_ends_after_only_its_backoffs(
    simulate, architecture, cell, workload
):
    def run_until(duration):
        settings = {"duration": duration, "architecture": architecture}
        broken = make_job(retries=3), workload
        return simulate({"machines": 2} | cell, settings=settings, broken=broken)[0]

    # Four attempts of 1 s, with backoffs of 1, 2 and 4 s between them.
    assert get_failure_counts(run_until("10.9s")) == (3, 0, 0)
    assert get_failure_counts(run_until("11.1s")) == (4, 1, 1)
    assert run_until("9s")["unplaced"] == 1, "a task in its backoff is pending"


def test_other_job_uses_the_machine_that_a_broken_job_excludes(simulate):
    cell = {"groups": [{"count": 1, "labels": {"zone": "a"}}, {"count": 1}]}
    broken = make_job(cpu=4, retries=1, priority=101), ALWAYS_FAILS
    healthy = make_job(cpu=4, constraints={"zone": "a"}), {}
    broken_run, healthy_run = simulate(cell, broken=broken, healthy=healthy)
    assert get_failure_counts(broken_run) == (2, 1, 1)
    assert get_failure_counts(healthy_run) == (0, 0, 0)
    assert (healthy_run["placed_seconds"], healthy_run["bounded_slowdown"]) == (1, 1.1)


def test_job_with_an_exclusion_does_not_block_the_jobs_parked_behind_it(tmp_path):
    # The first job parks with 2 tasks, and the second behind it. At 1 s the first excludes the
    # faulty machine, which the second then takes at once.
    (tmp_path / "trace.csv").write_text("submit,duration,tasks,cpu\n0,100,4,4\n0.5,100,1,4\n")
    experiment = {
        "cell": FIRST_MACHINE_FAILS,
        "workloads": {"batch": {"trace": tmp_path / "trace.csv", "format": "csv", "retries": 1}},
        "schedulers": {"batch": INSTANT},
        "duration": "1.5s",
    }
    assert compare(experiment, [FirstMachine], seeds=1).per_seed[0]["tasks_placed"] == 3


def test_retry_returns_to_the_machine_after_waiting_a_minute_for_another(simulate):
    def count_failures(duration):
        workloads = {"sweep": (make_job(cpu=4, retries=1), {}), "busy": (make_job(1, 999, 4), {})}
        runs = simulate(FIRST_MACHINE_FAILS, settings={"duration": duration}, **workloads)
        return runs[0]["attempts_failed"]

    # It fails at 1 s, is ready at 2 s, returns at 62 s and fails again at 63 s.
    assert (count_failures("62.9s"), count_failures("63.1s")) == (1, 2)


def test_gang_restarts_whole_and_spends_one_retry(simulate):
    cell = {"groups": [{"count": 1} | ALWAYS_FAILS, {"count": 2}]}
    [run] = simulate(cell, gang=(make_job(2, cpu=4, gang=True, retries=1), {}))
    assert (*get_failure_counts(run), run["tasks_placed"]) == (1, 0, 0, 4)
    assert run["bounded_slowdown"] == (1 + 1 + 10) / 10
    [run] = simulate(cell, gang=(make_job(2, cpu=4, gang=True, retries=1), {"retries": 0}))
    assert (*get_failure_counts(run), run["tasks_placed"]) == (1, 2, 1, 2)


def test_service_restarts_without_a_retry_limit(simulate):
    service = make_job(kind="service"), ALWAYS_FAILS
    [run] = simulate({"machines": 1}, settings={"duration": "30s"}, web=service)
    assert get_failure_counts(run) == (5, 0, 0)  # at 1, 3, 6, 11 and 20 s
    with pytest.raises(InputError, match='Add a "duration"'):
        simulate({"machines": 1}, web=service)


def test_failures_before_the_warmup_are_not_measured(simulate):
    broken = make_job(retries=3), ALWAYS_FAILS
    [run] = simulate({"machines": 1}, settings={"warmup": "4s"}, broken=broken)
    assert get_failure_counts(run) == (2, 1, 0)  # the attempts that start at 5 and 10 s


def test_failure_probability_is_per_attempt_even_for_tasks_shorter_than_time_to_failure(simulate):
    workload = {"task_failure_probability": 0.25, "time_to_failure": "1h"}
    [run] = simulate({"machines": 500}, "random-fit", sweep=(make_job(2000), workload))
    assert run["attempts_failed"] == pytest.approx(500, abs=60)  # 3 standard deviations


def test_table_has_failure_columns_only_if_an_attempt_failed():
    def list_headings(probability):
        workload = {"interarrival": "1s", "duration": "1s", "task_failure_probability": probability}
        experiment = {
            "cell": {"machines": 2},
            "workloads": {"a": workload},
            "schedulers": {"a": {}},
        }
        return summary_table(compare(experiment, duration="20s", seeds=1).rows)[0]

    assert list_headings(1) == [*list_headings(0), "FAILED ATTEMPTS", "FAILED JOBS"]


@pytest.mark.parametrize(
    ("cell", "workload", "names"),
    [
        (FIRST_MACHINE_FAILS, {}, '"task_failure_probability", "time_to_failure"'),
        ({"machines": 1, "task_failure_probability": 0.1}, {}, '"task_failure_probability"'),
        ({"machines": 1}, {"retries": 1}, '"retries"'),
    ],
)
def test_live_run_refuses_failure_keys_by_name(cell, workload, names):
    workloads = {"a": {"interarrival": "1s", "duration": "1s"} | workload}
    sweep = load_sweep({"cell": cell, "workloads": workloads, "schedulers": {"a": {}}}, (), "5s")
    with pytest.raises(InputError, match=f"Remove {names}, or --live"):
        estimate_seconds(sweep)


@pytest.mark.parametrize(("busy_duration", "expected_seconds"), [("30s", 30), ("1h", 600)])
async def test_snapshot_job_keeps_its_exclusion_for_up_to_ten_minutes(
    cell, simulate, tmp_path, busy_duration, expected_seconds
):
    # The removed machine makes the live ids differ from the positions in the file.
    removed_id, bad_id, good_id = [await cell.machine(name) for name in ("removed", "bad", "good")]
    await cell.lose(removed_id)
    await cell.place(await cell.job("busy", cpu=4, timeout=busy_duration), (0, good_id))
    await cell.place(job_id := await cell.job(cpu=4, retries=1), (0, bad_id))
    await cell.end(job_id, 0, exit_code=1)
    SavedCell.of(await read_whole_cell(cell.url)).write(tmp_path / "cell.json")

    other = {"command": "true", "timeout": "5s", "resources": {"cpu": 4}}, {}
    settings = {"schedulers": {"batch": INSTANT}}
    saved_run, other_run = simulate(
        {"snapshot": tmp_path / "cell.json"}, settings=settings, other=other
    )
    assert (saved_run["placed_seconds"], other_run["placed_seconds"]) == (expected_seconds, 0)
