"""The snapshot that policies read, and the utilization meter, agree with the commit model."""

import random
from collections import Counter

import pytest

from cellsched.cellstate.estimates import estimate
from cellsched.lab import compare, pack
from cellsched.lab.architectures import ARCHITECTURES
from cellsched.lab.inputs import Inputs
from cellsched.lab.scenario import Scenario
from cellsched.lab.sweep import load_sweep
from cellsched.schedulers import Scheduler
from cellsched.schedulers.loader import installed_policies
from tests.commands import ROOT

LARGEST_FIRST = f"{ROOT}/examples/largest_first.py:LargestFirst"
RESOURCES = "cpu", "memory", "production:cpu", "production:memory", "gpu:0", "gpu:1", "slot"
INSTANT = {"job_time": "0s", "task_time": "0s"}


@pytest.mark.parametrize(("policy", "gpu"), [("easy", 0), (LARGEST_FIRST, 1)], ids=["easy", "gpu"])
def test_two_jobs_committed_to_one_machine_are_each_charged_once(tmp_path, policy, gpu):
    (tmp_path / "pods.csv").write_text(
        "name,cpu_milli,memory_mib,num_gpu,creation_time,deletion_time\n"
        f"a,4000,1,0,0,10\nb,2000,1,{gpu},1,101\nc,1000,1,0,2,102\nd,1000,1,0,20,30\n"
    )
    experiment = {
        "cell": {"machines": 1, "cpu": 4, "gpus": 1},
        "workloads": {"batch": {"trace": tmp_path / "pods.csv", "format": "openb"}},
        "schedulers": {"batch": INSTANT},
    }
    [run] = compare(experiment, [policy], seeds=1).per_seed
    assert run["placed_seconds"] == (0 + 9 + 8 + 0) / 4


def test_claim_moved_to_a_fallback_is_charged_to_that_machine(tmp_path):
    class FirstMachine(Scheduler):
        def place(self, job, cell, context):
            if machines := cell.feasible(job):
                cell.claim(job, machines[0])
                cell.offer_fallbacks(job, machines[1:])

    # The second job loses machine 0 and moves to machine 1, so the third must wait until 101 s.
    (tmp_path / "trace.csv").write_text("submit,duration,cpu\n0,100,4\n0.5,200,4\n10,1,4\n")
    experiment = {
        "cell": {"machines": 2, "cpu": 4},
        "workloads": {"batch": {"trace": tmp_path / "trace.csv", "format": "csv"}},
        "schedulers": {"batch": {"replicas": 2, "job_time": "1s", "task_time": "0s"}},
    }
    [run] = compare(experiment, [FirstMachine], duration="1h", seeds=1).per_seed
    assert (run["transactions"], run["placed_seconds"]) == (3, (1 + 1 + 92) / 3)


def generate_experiment(seed):
    """Even seeds have only CPU and memory requests, which take the simulator's fast paths."""
    rng = random.Random(seed)
    workload = {
        "interarrival": "12s" if seed % 2 else "5s",
        "duration": "30s",
        "tasks": 2,
        "cpu": {"choice": [1, 2, 3]},
    }
    features = [
        {"gang": True, "timeout": "60s"},
        {"gpu": {"choice": [0.4, 1]}},
        {"priority": 200, "max_per": {"machine": 1}},
        {"counters": {"slot": 1}},
    ]
    reclaimed = {
        "usage": 0.3,
        "duration": {"choice": ["320s"]},
        "interarrival": {"choice": ["40s"]},
    }
    has_features = seed % 2 == 1
    first, second = (features[seed % 4], features[seed % 4 - 1]) if has_features else ({}, {})
    # With a backlog, one attempt commits several jobs to the machine that has become free.
    machine_count = 4 if has_features else 12 if seed < 4 else 3
    failures = {"interarrival": "200s", "duration": "20s"}
    return {
        "cell": {
            "machines": machine_count,
            "gpus": 2 * has_features,
            "counters": {"slot": 2},
            "failures": failures,
        },
        "workloads": {
            "a": workload,
            "b": workload | first | {"scheduler": "a"},
            "c": workload | second,
        }
        | ({"d": reclaimed | {"scheduler": "c"}} if has_features else {}),
        "schedulers": {"a": {"replicas": 3, "job_time": "1s"}, "c": {"job_time": "2s"}},
        "patience": "endless",
        "reservations": seed >= 4 or (has_features and rng.random() < 0.5),
        "repair": has_features and rng.random() < 0.5,
        "commit": rng.choice(["incremental", "atomic"]) if has_features else "incremental",
        "fallbacks": 4,
        "sample": 8,
        "duration": "7m" if has_features else "4m",
    }


def add_task_failures(experiment):
    """One machine fails most tasks, and one workload fails some on any machine."""
    cell, workloads = experiment["cell"], experiment["workloads"]
    machine_count = cell.pop("machines")
    machine = {"gpus": cell.pop("gpus"), "counters": cell.pop("counters")}
    cell["groups"] = [
        machine | {"count": 1, "task_failure_probability": 0.9},
        machine | {"count": machine_count - 1},
    ]
    for name in workloads:
        workloads[name] = workloads[name] | {"retries": 1}
    workloads["b"] |= {"task_failure_probability": 0.4, "time_to_failure": "10s"}
    return experiment


def assert_jobs_equal_model(simulation):
    for job in simulation._jobs.values():
        model, scheduler = job.model, job.replica.scheduler
        indexes = [*job.waiting, *model.placements, *model.finished]
        assert len(indexes) == len(set(indexes)) == model.count - job.backoff_count
        if job.waiting:
            seen = scheduler.jobs[job.id]
            assert (seen.shape, seen.version) == (model.shape, model.version)


@pytest.mark.parametrize(
    ("seed", "architecture", "has_task_failures"),
    [
        *((seed, "omega", has_failures) for seed in range(4) for has_failures in (False, True)),
        (4, "omega", False),
        (6, "omega", False),
        (1, "monolithic", True),
        (0, "partitioned", True),
        (3, "two-level", True),
    ],
)
@pytest.mark.parametrize(
    "policy", [*sorted(installed_policies()), pytest.param(LARGEST_FIRST, id="largest-first")]
)
@pytest.mark.integration
def test_snapshot_equals_model_after_every_commit(policy, seed, architecture, has_task_failures):
    experiment = generate_experiment(seed)
    experiment = add_task_failures(experiment) if has_task_failures else experiment
    [point] = load_sweep(experiment, [policy]).points
    simulation = ARCHITECTURES[architecture](Scenario.draw(point.experiment, Inputs(), seed))
    commit, commit_times, excluded_ids = simulation._commit, [], set()

    def commit_and_check(scheduler, *arguments, **keywords):
        result, cell = commit(scheduler, *arguments, **keywords), scheduler.cell
        # Reading `cell.snapshot` rolls back another replica's uncommitted claims, and so would
        # change the code path of that replica's commit. Account for those claims instead.
        table, uncommitted = cell._mirror.machines.table, cell._still_claimed
        if uncommitted and (uncommitted.victims or uncommitted.gpus):
            table, uncommitted = cell.snapshot.machines.table, None
        claim_counts = Counter(uncommitted.machine_ids if uncommitted else ())
        needs = cell.model.jobs[uncommitted.job_id].shape.needs() if uncommitted else {}
        for id, machine in cell.model.machines.items():
            assert table.version[id] == machine.version
            for name in RESOURCES if machine.ready else RESOURCES[:2]:
                free = table.free(name)[id] + claim_counts[id] * needs.get(name, 0)
                assert free == machine.ready * machine.free(name), (simulation.now, id, name)
        cells = {each.cell for each in simulation.schedulers.values()}
        charged_millis = sum(m.cpu_used_millis for c in cells for m in c.model.machines.values())
        assert simulation.meter._used_millis == charged_millis
        assert_jobs_equal_model(simulation)
        excluded_ids.update(*(job.shape.excluded_machine_ids for job in cell.model.jobs.values()))
        commit_times.append(simulation.now)
        return result

    simulation._commit = commit_and_check
    failure_count = sum(each.failure_counts.attempts_failed for each in simulation.run())
    assert len(commit_times) > (30 if architecture == "omega" else 20)
    assert (failure_count > 0) == bool(excluded_ids) == has_task_failures


def test_utilization_counts_the_charge_after_reclamation():
    workload = {"interarrival": {"choice": ["600s"]}, "duration": {"choice": ["10h"]}}
    experiment = {
        "cell": {"machines": 1, "cpu": 4},
        "workloads": {"batch": workload | {"cpu": 2, "usage": 0.2}},
        "schedulers": {"batch": INSTANT},
        "duration": "1200s",
    }
    [run] = compare(experiment, seeds=1).per_seed
    # The task starts at 600 s. From 900 s it is charged its usage plus the margin.
    reclaimed_millis = estimate(400, 2000)
    assert reclaimed_millis < 2000
    assert run["utilization"] == pytest.approx(300 * (2000 + reclaimed_millis) / (1200 * 4000))


def test_pack_does_not_count_the_claims_of_an_incomplete_gang():
    class ClaimOneTask(Scheduler):
        def schedule(self, jobs, cell, context):
            if machines := cell.feasible(jobs[0]):
                cell.claim(jobs[0], machines[0])

    workload = {"interarrival": "1s", "duration": "1s", "tasks": {"choice": [2]}, "gang": True}
    experiment = {"cell": {"machines": 2}, "workloads": {"a": workload}, "schedulers": {"a": {}}}
    [row] = pack(experiment | {"duration": "10s"}, [ClaimOneTask], seeds=1)
    assert (row["tasks_placed"]["mean"], row["cpu"]["mean"]) == (0, 0)
