"""Small scenarios whose outcome can be worked out by hand, and properties of larger ones."""

import math

import pytest

from cellsched.cellstate.errors import InputError
from cellsched.lab import compare
from cellsched.lab.architectures import ARCHITECTURES
from cellsched.lab.inputs import Inputs
from cellsched.lab.scenario import Scenario
from cellsched.lab.sweep import load_sweep
from cellsched.schedulers import Scheduler
from cellsched.schedulers.random_fit import RandomFit
from tests.commands import ROOT

EXAMPLES = ROOT / "examples"
BUSY = {
    "cell": {
        "machines": 20,
        "cpu": {"choice": [4, 8]},
        "prefill": {"count": 10},
        "failures": {"interarrival": "20s", "duration": "30s"},
    },
    "workloads": {
        "a": {"interarrival": "2s", "tasks": 4, "duration": "20s", "cpu": {"choice": [1, 3]}},
        "b": {"interarrival": "10s", "tasks": 3, "duration": "60s", "memory": "6Gi"},
    },
    "schedulers": {"a": {"replicas": 2, "job_time": "0.5s"}, "b": {"job_time": "2s"}},
    "duration": "10m",
    "seeds": 1,
}


@pytest.fixture
def replay(tmp_path):
    """Each keyword is a scheduler: its job time, and its jobs as (submit, duration, tasks, cpu)."""

    def replay(settings=None, **schedulers):
        experiment = {
            "cell": {"machines": 1, "cpu": 4},
            "workloads": {},
            "schedulers": {},
            "seeds": 1,
        }
        for name, (job_time, *jobs) in schedulers.items():
            rows = "".join(",".join(map(str, job)) + "\n" for job in jobs)
            (tmp_path / name).write_text("submit,duration,tasks,cpu\n" + rows)
            experiment["workloads"][name] = {"trace": tmp_path / name, "format": "csv"}
            experiment["schedulers"][name] = {"job_time": f"{job_time}s", "task_time": "0s"}
        results = compare(experiment | (settings or {}))
        return {
            run["scheduler"]: run | {"lost_to": row["lost_to"]}
            for run, row in zip(results.per_seed, results.rows, strict=True)
        }

    return replay


def pick(row, *metrics):
    return tuple(row[metric] for metric in metrics)


def test_a_slow_scheduler_loses_the_room_that_it_saw(replay):
    found = replay(fast=(1, (0, 20, 1, 3)), slow=(5, (0, 10, 1, 3)))
    assert pick(found["fast"], "conflicted", "placed_seconds") == (0, 1)
    # Loses at 5, tries from 6 to 11 and finds no room, is woken at 21, and commits at 26.
    assert pick(found["slow"], "transactions", "conflicted", "placed_seconds") == (2, 1, 26)
    assert pick(found["slow"], "busyness", "utilization") == (15 / 36, 0.75 * 30 / 36)
    assert found["slow"]["lost_to"] == {"fast": 1}


@pytest.mark.parametrize(
    ("modes", "rejected"),
    [({}, 1 / 4), ({"commit": "atomic"}, 3 / 6), ({"conflicts": "version"}, 3 / 6)],
)
def test_the_modes_decide_how_much_of_a_stale_plan_survives(replay, modes, rejected):
    found = replay(modes, fast=(1, (0, 4.5, 2, 1)), slow=(5, (0, 1, 3, 1)))
    assert pick(found["slow"], "conflicted", "claims_rejected", "tasks_placed") == (1, rejected, 3)


@pytest.mark.parametrize(
    ("architecture", "wait"),
    [("omega", 0), ("partitioned", 0), ("monolithic", 8), ("two-level", 8)],
)
def test_only_one_queue_or_one_lock_makes_a_fast_job_wait_for_a_slow_one(
    replay, architecture, wait
):
    settings = {"architecture": architecture, "cell": {"machines": 2}}
    found = replay(settings, slow=(8, (0, 1, 1, 1)), fast=(1, (0, 1, 1, 1)))
    assert pick(found["fast"], "wait_seconds", "conflicted") == (wait, 0)


def test_a_partition_cannot_use_its_neighbours_idle_machines(replay):
    jobs = {"wide": (1, (0, 100, 8, 1)), "idle": (1, (0, 1, 1, 1))}
    cell = {"cell": {"machines": 2}}
    assert replay(cell, **jobs)["wide"]["placed_seconds"] < 10
    assert replay(cell | {"architecture": "partitioned"}, **jobs)["wide"]["placed_seconds"] == 102


def test_offers_go_to_the_lowest_dominant_share(replay):
    settings = {"architecture": "two-level", "cell": {"machines": 9}}
    found = replay(
        settings,
        rich=(1, (0, 99, 9, 1), (10, 1, 1, 1)),
        poor=(1, (0, 1, 1, 1), (11, 1, 1, 1)),
        holder=(2, (0, 1, 1, 1), (9.5, 1, 1, 1)),
    )
    # When the holder lets go at 11.5, poor goes first although rich has waited longer.
    assert (found["poor"]["wait_seconds"], found["rich"]["wait_seconds"]) == (
        (1 + 0.5) / 2,
        2.5 / 2,
    )


def test_the_papers_scheduler_gives_up_and_an_endless_one_sleeps(replay):
    jobs = {"only": (1, (0, 1, 1, 8), (0, 1, 1, 1))}
    paper = replay({"patience": "paper", "duration": "1000s"}, **jobs)["only"]
    endless = replay({"duration": "1000s"}, **jobs)["only"]
    assert pick(paper, "unplaced", "tasks_placed", "busyness") == (1, 1, 0.101)
    assert pick(endless, "unplaced", "tasks_placed", "busyness") == (1, 1, 0.002)


def test_warm_up_is_not_measured(replay):
    found = replay({"warmup": "50s", "duration": "100s"}, only=(2, (0, 73, 4, 1), (80, 8, 1, 1)))
    assert pick(found["only"], "tasks_placed", "busyness", "utilization") == (
        1,
        2 / 50,
        (25 + 2) / 50,
    )


def test_a_failure_starts_a_task_over(replay):
    failures = {"interarrival": {"choice": ["60s"]}, "duration": {"choice": ["10s"]}}
    settings = {"cell": {"machines": 1, "cpu": 4, "failures": failures}, "duration": "100s"}
    found = replay(settings, only=(1, (0, 1000, 4, 1)))["only"]
    assert pick(found, "tasks_placed", "placed_seconds", "utilization") == (8, 1, (59 + 29) / 100)


@pytest.mark.parametrize("patience", ["paper", "endless"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "policy",
    ["batch", f"{EXAMPLES}/largest_first.py:LargestFirst", f"{EXAMPLES}/mapreduce.py:MapReduce"],
    ids=["place", "schedule", "all-jobs"],
)
def test_the_snapshot_stays_equal_to_the_model_and_no_task_goes_missing(
    architecture, policy, patience
):
    settings = BUSY | {"architecture": architecture, "patience": patience}
    scenario = Scenario.draw(load_sweep(settings, [policy]).points[0].experiment, Inputs(), seed=1)
    simulation, checks = ARCHITECTURES[architecture](scenario), []

    def check():
        for scheduler in simulation.schedulers.values():
            model, table = scheduler.cell.model, scheduler.cell.snapshot.machines.table
            for id, machine in model.machines.items():
                free = machine.ready * (machine.cpu_millis - machine.cpu_used_millis)
                assert (table.version[id], table.free_cpu_millis[id]) == (machine.version, free)
                assert free >= 0
            for id, job in model.jobs.items():
                if job.scheduler == scheduler.name and id not in scheduler.abandoned:
                    waiting = scheduler.jobs[id].tasks if id in scheduler.jobs else ()
                    assert sorted([*waiting, *job.placements, *job.finished]) == list(
                        range(job.count)
                    )
        checks.append(simulation.now)

    for second in range(1, 600, 7):
        simulation.at(second, check)
    measurements = simulation.run()
    assert len(checks) == 86
    assert all(each.stats.tasks_placed > 100 for each in measurements)
    if architecture in ("monolithic", "two-level"):
        assert {winner for each in measurements for winner in each.lost_to} <= {"a failure"}


def test_every_point_of_a_seed_sees_the_same_arrivals():
    sweep = {
        "workloads.a.cpu": [1, 2],
        "architecture": ["omega", "monolithic"],
        "duration": ["10m", "20m"],
    }

    def arrivals(point, seed):
        drawn = Scenario.draw(point.experiment, Inputs(), seed).arrivals
        return tuple((each.at, each.tasks, each.seconds) for each in drawn if each.at < 600)

    points = load_sweep(BUSY | {"sweep": sweep}).points
    assert len({arrivals(point, seed) for point in points for seed in (0, 1)}) == 2


def test_measured_time_is_the_policys_real_time():
    (run,) = compare(
        BUSY
        | {
            "workloads": {"a": BUSY["workloads"]["a"]},
            "schedulers": {"a": {"job_time": "measured"}},
        }
    ).per_seed
    assert (
        0 < run["decide_seconds"] * run["transactions"] <= run["busyness"] * 600 * (1 + 1e-9) < 30
    )


def test_a_run_ends_even_if_its_policy_never_places(replay):
    class Never(Scheduler):
        def score(self, job, machines):
            return -math.inf

    assert replay({"sweep": {"policy": [Never]}}, only=(1, (0, 1, 1, 1)))["only"]["unplaced"] == 1


def test_a_policy_that_raises_is_named_with_its_line():
    class Broken(RandomFit):
        def place(self, job, cell, context):
            return job.hints["missing"]

    with pytest.raises(InputError, match=r"KeyError: 'missing' \(test_simulator.py, line"):
        compare(BUSY, [Broken])


def test_a_run_ends_even_if_declined_jobs_keep_its_scheduler_busy(replay):
    class Picky(Scheduler):
        def score(self, job, machines):
            return 0 if job.cpu_millis == 1000 else -math.inf

    jobs = (10, (0, 10, 1, 1), *[(0, 10, 1, 4)] * 8)
    found = replay({"sweep": {"policy": [Picky]}}, only=jobs)["only"]
    assert pick(found, "tasks_placed", "unplaced", "busyness") == (1, 8, 1)


def test_an_attempt_that_straddles_the_measured_time_counts_for_its_part(replay):
    found = replay({"warmup": "10s", "duration": "120s"}, only=(100, (0, 1, 1, 1), (0, 1, 1, 1)))
    assert found["only"]["busyness"] == 1


def test_packing_is_a_mean_over_time_even_without_a_duration(replay):
    assert replay(only=(1, (0, 100, 1, 3)))["only"]["packing"] == pytest.approx(0.01, abs=0.002)
