"""Experiment files, and what `compare` makes of them."""

import csv
import hashlib
import json
import re

import joblib
import pytest

from benchmarks import validate_omega as validate
from cellsched.cellstate.errors import InputError
from cellsched.lab import compare
from cellsched.lab.estimators import interval, pool_ratios
from cellsched.lab.repeating import portable
from cellsched.lab.results import METRICS
from cellsched.lab.summary import plus_minus
from cellsched.lab.sweep import load_sweep
from cellsched.schedulers.loader import find_class
from tests.commands import ROOT, cellsched, cellsched_json
from tests.waiting import until

SMALL = """\
cell: {machines: 10}
workloads:
  a: {interarrival: 1s, tasks: 3, duration: 8s}
schedulers:
  a: {replicas: 3, job_time: 1s}
duration: 3m
seeds: 3
"""


@pytest.fixture
def experiment(tmp_path):
    def write(text=SMALL, name="experiment.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def unmeasured(rows):
    return json.dumps([{k: v for k, v in row.items() if k != "decide_seconds"} for row in rows])


@pytest.mark.integration
def test_with_no_arguments_it_compares_the_built_in_policies():
    lines = cellsched("compare", "--duration", "5m").stdout.splitlines()
    assert [line.split()[0] for line in lines[1::2]] == ["random-fit", "batch", "service"]
    assert "±" in lines[1]


@pytest.mark.integration
def test_results_are_the_same_on_any_workers_and_from_python(experiment):
    from distributed import Client, LocalCluster

    path = experiment(SMALL + "sweep: {conflicts: [fit, version], schedulers.a.replicas: [1, 3]}")
    rows = compare(path, workers=1).rows
    assert rows[3]["point"] == {"conflicts": "version", "schedulers.a.replicas": 3}
    assert set(METRICS) < rows[3].keys()
    assert rows[3]["conflict_fraction"]["mean"] > rows[1]["conflict_fraction"]["mean"] > 0
    assert unmeasured(cellsched_json("compare", path, "--workers", 3)) == unmeasured(rows)

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as dask:
        with joblib.parallel_config(backend="dask"):
            assert unmeasured(compare(path).rows) == unmeasured(rows)
        remote = cellsched_json("compare", path, "--dask", cluster.scheduler_address)
        assert unmeasured(remote) == unmeasured(rows)
        assert sum(dask.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 2


@pytest.mark.integration
def test_the_output_directory_is_enough_to_repeat_the_run(experiment, tmp_path):
    policy = experiment((ROOT / "examples/emptiest.py").read_text(), "=<b>.py")
    trace = experiment("submit,duration,tasks\n0,5,30\n1,5,30\n2,,30\n", "t.csv")
    text = SMALL.replace("workloads:", "workloads:\n  t: {trace: t.csv, format: csv, scheduler: a}")
    arguments = (
        "compare",
        experiment(text).name,
        "--policy",
        "=<b>.py:Emptiest",
        "--policy",
        "batch",
    )
    first = cellsched(*arguments, "--json", "--out", "out", cwd=tmp_path)
    assert "t.csv: 2 jobs; skipped 1 (no duration)" in first.stderr

    out = tmp_path / "out"
    for name in ("conflict_fraction", "busyness", "wait_seconds", "packing", "losses"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert "<svg" in (out / f"{name}.svg").read_text()
    with (out / "runs.csv").open() as file:
        runs = list(csv.DictReader(file))
    assert [(run["policy"], run["seed"]) for run in runs[2:4]] == [
        ("'=<b>.py:Emptiest", "2"),
        ("batch", "0"),
    ]
    page = (out / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 7
    assert "<b>" not in page
    hashes = json.loads((out / "manifest.json").read_text())["sha256"]
    assert all(
        hashes[str(p)] == hashlib.sha256(p.read_bytes()).hexdigest() for p in (policy, trace)
    )

    again = cellsched_json("compare", out / "experiment.json", cwd="/")
    assert unmeasured(again) == unmeasured(json.loads(first.stdout))
    assert "not empty" in cellsched(*arguments, "--out", "out", cwd=tmp_path, code=2).stderr

    sent = out.rename(tmp_path / "sent")
    policy, _ = (path.rename(sent / path.name) for path in (policy, trace))
    repeated = compare(sent, workers=1)
    assert unmeasured(repeated.rows) == unmeasured(again)
    assert "Warning" not in str(repeated.notes)
    policy.write_text(policy.read_text() + "# edited")
    assert f"{policy} has changed" in compare(sent, workers=1).notes[-1]


def test_a_class_from_a_lone_file_is_saved_by_that_file(tmp_path):
    policy = find_class(reference := f"{ROOT}/examples/emptiest.py:Emptiest")
    assert portable({"sweep": {"policy": [policy]}}, tmp_path) == {"sweep": {"policy": [reference]}}


def test_the_notes_count_the_jobs_selected_and_those_that_could_never_fit(experiment):
    experiment("submit,duration,cpu\n0,5,1\n1,5,40\n2,5,1\n", "t.csv")
    workload = "workloads:\n  t: {trace: t.csv, format: csv, scheduler: a, end: 2s}"
    _, selected, misfits = compare(experiment(SMALL.replace("workloads:", workload)), seeds=1).notes
    assert selected == 'Workload "t" takes 2 jobs of t.csv.'
    assert '"a" got 1 job that not even the empty cell could hold' in misfits


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/experiments/*")), ids=lambda p: p.name)
@pytest.mark.integration
def test_every_example_runs(path):
    rows = compare(path, duration="5m", seeds=1, workers=1).rows
    assert rows[0]["tasks_placed"]["mean"] > 0


def test_widening_gets_a_mapreduce_jobs_shards_placed_sooner():
    rows = compare(
        ROOT / "examples/experiments/mapreduce.yaml", duration="1h", seeds=1, workers=1
    ).rows
    none, relative, capped, widest = (row["placed_seconds"]["mean"] for row in rows[::2])
    assert none > 2 * relative > 2 * widest
    assert none > capped > widest


@pytest.mark.parametrize(
    "setting",
    [
        ("omega", "version", "atomic", "10.0", "0.1", "1"),
        ("monolithic", "", "", "10.0", "0.1", "1"),
    ],
    ids=lambda setting: setting[0],
)
@pytest.mark.integration
def test_it_agrees_with_googles_simulator(setting):
    comparisons = list(validate.check(validate.Setting(*setting), seeds=4))
    assert [each.disagreements for each in comparisons] == [[], []], comparisons


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tasks", "taks", r':3: unknown key "workloads.a.taks". Did you mean "tasks"'),
        ("8s", "8", r':3: workloads.a.duration: "8" has no unit'),
        ("tasks: 3", "tasks: [1, 2]", r":3: .*choice"),
        ("tasks: 3", "tasks: {choice: [1, 2], weights: [1]}", r"one weight for each"),
        ("interarrival: 1s", "interarrival: 0s", r"more than 0s"),
        ("interarrival: 1s", "interarrival: 0.001ms", r"a run holds 20,000,000"),
        ("  a: {rep", "  b: {rep", r'has no scheduler "a"'),
        ("duration: 3m", "", r'"duration" is missing'),
        ("machines: 10", "cpu: 4", r":1: cell: give exactly one of"),
        ("machines: 10", "machines: 1, prefill: {count: 5}", r"Only 4 tasks of the prefill fit"),
        ("replicas: 3", "policy: bach", r'Did you mean "batch"'),
        ("seeds: 3", "warmup: 1h", r'longer than "warmup"'),
        ("seeds: 3", "sweep:\n  conflicts: fit", r":7: .*list of values"),
        ("seeds: 3", "sweep:\n  conflicts: [fit, fat]", r":8: conflicts: it should be"),
        ("seeds: 3", "sweep:\n  schedulers.b.replicas: [1]", r":8: .*names no scheduler"),
        ("seeds: 3", "sweep:\n  schedulers.a.replica: [1]", r':8: .*Did you mean "replicas"'),
        ("seeds: 3", "sweep: {scheduler.*.replicas: [1]}", r'matches nothing under "scheduler"'),
        ("seeds: 3", "sweep: {conflicts: [fit, fit]}", r"under one name"),
    ],
)
def test_a_mistake_in_an_experiment_is_named(experiment, old, new, message):
    with pytest.raises(InputError, match=message):
        compare(experiment(SMALL.replace(old, new)), workers=1)


def test_intervals_use_students_t():
    assert interval([1, 2, None, 3]) == {"mean": 2, "ci95": pytest.approx(4.303 / 3**0.5), "n": 3}
    assert interval([0, 2] * 10)["ci95"] == pytest.approx(2.093 / 19**0.5, rel=1e-3)
    assert interval([5]) == {"mean": 5, "ci95": None, "n": 1}
    # The residuals from the pooled ratio 2 are -3, 0 and 3, and the mean denominator is 1.
    expected = {"mean": 2, "ci95": pytest.approx(4.303 * 3 / 3**0.5), "n": 3}
    assert pool_ratios([(1, 2), (2, 1), (3, 0), (0, 0)]) == expected
    assert [plus_minus(*pair) for pair in ((0.12345, 0.021), (1234.5, None), (None, None))] == [
        "0.123 ±0.021",
        "1,234",
        "-",
    ]


def test_a_snapshot_answers_whether_a_job_would_fit(client, experiment, tmp_path):
    secret = {"name": "private", "command": "sleep 1000 # hunter2", "env": {"KEY": "hunter2"}}
    full = {"name": "full", "simulate": "1h", "count": 8, "resources": {"cpu": 32}}
    client.submit_many([secret | {"resources": {"cpu": 10}}, full])
    until(
        lambda: client.status("full").tasks.running == 6 and client.status("private").tasks.running
    )
    cellsched("snapshot", tmp_path / "cell.json")
    assert "hunter2" not in (tmp_path / "cell.json").read_text()

    def outcome(cpu, cell=""):
        experiment(f"{{name: j, command: x, resources: {{cpu: {cpu}}}}}", "job.yaml")
        text = f"cell: {{snapshot: cell.json{cell}}}\nworkloads: {{mine: {{jobs: job.yaml}}}}\n"
        runs = compare(experiment(text + "schedulers: {batch: , mine: }"), seeds=1).per_seed
        return [(run["tasks_placed"], run["unplaced"]) for run in runs]

    assert outcome(cpu=6) == [(0, 1), (1, 0)]
    assert outcome(cpu=7) == [(0, 1), (0, 1)]
    assert outcome(cpu=7, cell=", duration: 1m") == [(2, 0), (1, 0)]

    assert "not a snapshot" in cellsched("snapshot", tmp_path / "job.yaml", code=2).stderr
    experiment(
        (tmp_path / "cell.json").read_text().replace('"version":1', '"version":2'), "cell.json"
    )
    with pytest.raises(InputError, match="version 2"):
        outcome(cpu=1)


@pytest.mark.integration
def test_a_live_run_places_the_same_work_and_reports_the_same_metrics(experiment):
    path = experiment(
        "cell: {machines: 4, prefill: {count: 4},\n"
        "  failures: {interarrival: {choice: [3s]}, duration: 1s}}\n"
        "workloads: {batch: {interarrival: 100ms, tasks: 2, duration: 300ms},\n"
        "  oversized: {interarrival: {choice: [2s]}, duration: 1s, cpu: 64, scheduler: idle}}\n"
        "schedulers: {batch: {policy: batch, replicas: 3, job_time: 100ms}, idle: {}}\n"
        "duration: 5s\nseeds: 1"
    )
    result = cellsched("compare", path, "--live", "--json")
    assert "will take about 12s" in result.stderr
    (live, live_oversized), (simulated, _) = json.loads(result.stdout), compare(path).rows
    assert "placed_seconds" in live_oversized["lower_bounds"]
    assert live_oversized["placed_seconds"]["mean"] > 0
    assert live.keys() == simulated.keys()
    assert live["conflicted"]["mean"] > 0
    assert live["utilization"]["mean"] > 0.2
    assert live["tasks_placed"]["mean"] > simulated["tasks_placed"]["mean"] / 2
    path = experiment(SMALL + "architecture: two-level")
    assert "always shared-state" in cellsched("compare", path, "--live", code=2).stderr


def test_a_sweep_changes_exactly_what_it_names(experiment, tmp_path, monkeypatch):
    text = SMALL.replace(
        "a: {replicas: 3, job_time: 1s}", "a: &same {policy: p.py:P, options: {w: 2}}\n  b: *same"
    )
    monkeypatch.chdir(tmp_path)
    path = experiment(text + "sweep: {schedulers.b.job_time: [3s], schedulers.*.replicas: [2]}")
    own, other = (
        point.experiment.schedulers for point in load_sweep(path, ["p.py:P", "batch"]).points
    )
    assert [(each.job_time, each.replicas) for each in own.values()] == [(0.1, 2), (3, 2)]
    assert (own["a"].options, other["a"].options) == ({"w": 2}, {})
