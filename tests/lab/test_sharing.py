"""The rules of sharing in the simulator, on scenarios that can be worked out by hand."""

import json

import pytest

from cellsched.lab import compare, pack
from cellsched.lab.architectures import ARCHITECTURES
from cellsched.lab.inputs import Inputs
from cellsched.lab.scenario import Scenario
from cellsched.lab.sweep import load_sweep
from tests.commands import ROOT, cellsched, cellsched_json

INSTANT = {"policy": "batch", "job_time": "0s", "task_time": "0s"}


def every(seconds, duration, **more):
    return {
        "interarrival": {"choice": [f"{seconds}s"]},
        "duration": {"choice": [f"{duration}s"]},
        **more,
    }


def simulate(workloads, duration, cpu=4, **settings):
    experiment = {
        "cell": {"machines": 1, "cpu": cpu, "memory": "1Ti"},
        "workloads": workloads,
        "schedulers": {each.get("scheduler", name): INSTANT for name, each in workloads.items()},
        "duration": f"{duration}s",
        "patience": "endless",
    }
    return {row["scheduler"]: row for row in compare(experiment | settings, seeds=1).per_seed}


def test_a_victim_starts_over_once_its_preemptor_has_ended():
    low, high = every(100, 50, cpu=4), every(110, 20, priority=200)
    rows = simulate({"low": low, "high": high}, 190)
    assert (rows["high"]["tasks_evicted"], rows["high"]["placed_seconds"]) == (1, 0)
    assert (rows["low"]["tasks_placed"], rows["low"]["bounded_slowdown"]) == (2, 80 / 50)


def test_only_reservations_keep_a_wide_job_from_starving():
    workloads = {"small": every(2, 5), "wide": every(100, 1, cpu=4)}
    assert simulate(workloads, 190)["wide"]["unplaced"] == 1
    assert 10 < simulate(workloads, 190, reservations=True)["wide"]["placed_seconds"] <= 20


def test_quota_and_fair_shares_decide_between_teams():
    flood = every(1, 1000, tasks={"choice": [9]}, scheduler="s", team="a")
    rare = every(20, 5, team="b")
    assert simulate({"flood": flood, "rare": rare}, 99)["rare"]["tasks_placed"] == 0
    teams = {"a": {"quota": {"batch": {"cpu": 3}}}}
    assert simulate({"flood": flood, "rare": rare}, 99, teams=teams)["rare"]["tasks_placed"] == 4

    # Under one scheduler, the rare team's job takes the next core that comes free.
    flood["duration"] = {"choice": ["10s"]}
    rare |= {"scheduler": "s", "cpu": 1}
    experiment = {"cell": {"machines": 1}, "workloads": {"flood": flood, "rare": rare}}
    experiment |= {"schedulers": {"s": INSTANT}, "duration": "99s", "patience": "endless"}
    [point] = load_sweep(experiment).points
    simulation = ARCHITECTURES["omega"](Scenario.draw(point.experiment, Inputs(), 0))
    simulation.run()
    assert {job.team for job in simulation.schedulers["s"].jobs.values()} == {"a"}


def test_reclaimed_room_runs_more_tasks():
    def placed(usage):
        return simulate({"s": every(1, 10_000, usage=usage)}, 3000, cpu=10)["s"]["tasks_placed"]

    assert (placed(1), placed(0.33)) == (10, 23)


def test_easy_backfills_an_swf_trace(tmp_path):
    # Submit, run time, processors, estimate. The third may pass the second, and the fourth may not.
    jobs = (0, 100, 2, 100), (1, 100, 3, 100), (2, 50, 1, 90), (3, 20, 1, 200)
    rows = [
        f"{n} {at} -1 {run} -1 -1 -1 {size} {guess}" + " -1" * 9
        for n, (at, run, size, guess) in enumerate(jobs)
    ]
    (tmp_path / "t.swf").write_text("\n".join(["; MaxProcs: 3", *rows]))
    trace = {"trace": tmp_path / "t.swf", "format": "swf"}
    experiment = {"cell": trace, "workloads": {"s": trace}, "schedulers": {"s": INSTANT}}
    [row] = compare(experiment, ["easy"], seeds=1).per_seed
    assert row["bounded_slowdown"] == pytest.approx((1 + 199 / 100 + 1 + 217 / 20) / 4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("policy", ["batch", "service", "random-fit", "easy"])
@pytest.mark.integration
def test_with_every_rule_at_once_the_mirror_stays_true(architecture, policy):
    common = {"interarrival": "9s", "duration": "100s", "tasks": 3}
    experiment = {
        "cell": {"machines": 8, "gpus": 2, "labels": {"rack": {"choice": ["x", "y"]}},
                 "pool": {"seat": 5}, "failures": {"interarrival": "100s", "duration": "30s"}},
        "workloads": {
            "a": common | {"gang": True, "timeout": "150s", "team": "t", "counters": {"seat": 1}},
            "b": common | {"priority": 0, "gpu": {"choice": [0, 0.4, 2]}, "usage": 0.5,
                           "duration": "400s"},
            "c": common | {"priority": 200, "cpu": 2, "max_per": {"rack": 2},
                           "scheduler": "a", "interarrival": "60s"},
        },
        "teams": {"t": {"quota": {"batch": {"cpu": 9}}}},
        "schedulers": {name: {"policy": policy, "replicas": 2} for name in "ab"},
        "architecture": architecture, "reservations": True, "duration": "15m",
    }  # fmt: skip
    [point] = load_sweep(experiment).points
    simulation = ARCHITECTURES[architecture](Scenario.draw(point.experiment, Inputs(), 1))
    assert all(each.stats.tasks_placed for each in simulation.run())
    for cell in {each.cell for each in simulation.schedulers.values()}:
        table = cell.snapshot.machines.table
        for id, machine in cell.model.machines.items():
            for name in ("cpu", "production:cpu", "gpu:0", "gpu:1") if machine.ready else ():
                assert 0 <= machine.free(name) == table.free(name)[id]


def test_pack_offers_the_demand_and_reports_what_was_allocated():
    experiment = {"cell": {"machines": 10}, "workloads": {"s": every(1, 1, cpu=3)}}
    experiment |= {"schedulers": {"s": {}}, "duration": "5s"}
    [row] = pack(experiment, demand=1.5, seeds=1)
    means = {name: row[name]["mean"] for name in ("cpu", "gpu", "tasks_placed")}
    assert means == {"cpu": 0.75, "gpu": None, "tasks_placed": 0.5}


@pytest.mark.integration
def test_batch_fills_more_gpus_than_the_other_policies(tmp_path):
    path = ROOT / "examples/experiments/gpus.yaml"
    rows = cellsched_json("pack", path, "--seeds", 1, "--workers", 1)
    filled = {row["point"]["policy"]: row["gpu"]["mean"] for row in rows}
    assert filled.pop("batch") > max(filled.values()) + 0.02, json.dumps(rows)
    assert "TASKS PLACED" in cellsched("pack", "--seeds", 1, "--workers", 1).stdout
    assert "above 0" in cellsched("pack", "--demand", 0, code=2).stderr
