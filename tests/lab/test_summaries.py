"""Summaries count every seed and every job, and say what each number is."""

import json
import math

import pytest

from cellsched.lab import compare
from cellsched.lab.figures import figures
from cellsched.lab.summary import summary_table
from cellsched.schedulers import Scheduler
from tests.commands import cellsched

CONTENDED = {
    "cell": {"machines": 20},
    "workloads": {
        "batch": {"interarrival": "2s", "tasks": 2, "duration": "20s"},
        "service": {"interarrival": "120s", "tasks": 3, "duration": "5m"},
    },
    "schedulers": {"batch": {}, "service": {"job_time": "30s"}},
    "conflicts": "version",
    "commit": "atomic",
    "duration": "3m",
    "seeds": 10,
}
PRINTING_POLICY = """
import os
from cellsched.schedulers.batch import Batch

print("imported")

class Printing(Batch):
    def __init__(self):
        print("constructed")
        os.write(1, b"written to descriptor 1\\n")
"""


class DeclineLarge(Scheduler):
    def score(self, job, machines):
        return 0 if job.cpu_millis < 4000 else -math.inf


@pytest.fixture(scope="module")
def contended_results():
    return compare(CONTENDED, workers=1)


@pytest.fixture
def replay_trace(tmp_path):
    def replay(rows, policy="batch", job_time="0s", **settings):
        (tmp_path / "trace.csv").write_text("submit,duration,cpu\n" + rows)
        experiment = {
            "cell": {"machines": 1, "cpu": 4},
            "workloads": {"batch": {"trace": tmp_path / "trace.csv", "format": "csv"}},
            "schedulers": {"batch": {"policy": policy, "job_time": job_time, "task_time": "0s"}},
        }
        [row] = compare(experiment | settings, seeds=1).rows
        return row

    return replay


def get_table_cells(row):
    return dict(zip(*summary_table([row]), strict=True))


def get_figure_texts(row, metric):
    figure = dict(figures([row]))[metric]
    return [text.get_text() for axes in figure.axes for text in axes.texts]


def test_ratios_are_pooled_over_seeds_in_which_every_transaction_conflicted(contended_results):
    runs = [run for run in contended_results.per_seed if run["scheduler"] == "service"]
    assert any(0 < run["conflicted"] == run["transactions"] for run in runs)
    conflicted, total = (sum(run[key] for run in runs) for key in ("conflicted", "transactions"))
    row = contended_results.rows[1]
    assert row["conflict_fraction"]["mean"] == pytest.approx(conflicted / (total - conflicted))
    assert row["conflict_rate"]["mean"] == pytest.approx(conflicted / total)
    assert row["conflict_fraction"]["n"] == sum(run["transactions"] > 0 for run in runs)


def test_seeds_without_a_value_are_shown_in_the_table_and_the_figure(contended_results):
    row = contended_results.rows[1]
    seed_count = sum(run["wait_seconds"] is not None for run in contended_results.per_seed[1::2])
    assert row["wait_seconds"]["n"] == seed_count < row["transactions"]["n"] == 10
    assert get_table_cells(row)["TO FIRST ATTEMPT (s)"].endswith(f" (n={seed_count})")
    assert f"n={seed_count}" in get_figure_texts(row, "wait_seconds")[0]


def test_conflict_fraction_without_a_clean_transaction_is_shown_as_infinite():
    workloads = CONTENDED["workloads"] | {
        "service": {"interarrival": {"choice": ["20s"]}, "duration": "1s"}
    }
    settings = {"cell": {"machines": 1, "cpu": 64, "memory": "1Ti"}, "workloads": workloads}
    row = compare(CONTENDED | settings, duration="1m", seeds=2, workers=1).rows[1]
    assert row["conflict_fraction"] == {"mean": None, "ci95": None, "n": 2}
    assert get_table_cells(row)["CONFLICT FRACTION"] == "∞"
    assert get_figure_texts(row, "conflict_fraction") == ["∞"]


@pytest.mark.parametrize("patience", ["endless", "paper"])
def test_declined_job_counts_with_its_time_so_far(replay_trace, patience):
    rows, settings = "0,20,1\n10,20,4\n", {"duration": "1010s", "patience": patience}
    complete, declined = (replay_trace(rows, p, **settings) for p in ("batch", DeclineLarge))
    assert complete["placed_seconds"]["mean"] <= 11 / 2
    assert declined["placed_seconds"]["mean"] == (0 + 1000) / 2
    assert declined["bounded_slowdown"]["mean"] == (1 + 1000 / 20) / 2
    assert complete["lower_bounds"] == []
    assert declined["lower_bounds"] == ["placed_seconds", "bounded_slowdown"]
    assert get_table_cells(declined)["TO ALL PLACED (s)"] == "≥500"
    assert get_figure_texts(declined, "placed_seconds") == ["≥"]
    assert get_figure_texts(complete, "placed_seconds") == []


def test_declined_job_counts_the_stall_timeout_in_a_run_without_duration(replay_trace):
    row = replay_trace("0,20,1\n0,20,4\n", DeclineLarge)
    assert row["placed_seconds"]["mean"] == (0 + 20 + 3600) / 2


def test_queued_job_counts_its_wait_so_far(replay_trace):
    # Attempts start at 0 s and 100 s. The third job is still queued at 150 s.
    row = replay_trace("0,1,1\n" * 3, job_time="100s", duration="150s")
    assert row["wait_seconds"]["mean"] == (0 + 100 + 150) / 3
    assert "wait_seconds" in row["lower_bounds"]


def test_unfinished_job_submitted_during_warmup_is_not_counted(replay_trace):
    row = replay_trace("0,20,4\n60,20,1\n", DeclineLarge, warmup="50s", duration="100s")
    assert (row["placed_seconds"]["mean"], row["lower_bounds"]) == (0, [])


def test_headings_distinguish_first_attempt_from_placement(replay_trace):
    cells = get_table_cells(replay_trace("0,3600,4\n0,3600,4\n"))
    assert (cells["TO FIRST ATTEMPT (s)"], cells["TO ALL PLACED (s)"]) == ("0", "1,800")


@pytest.mark.integration
@pytest.mark.parametrize(
    "command",
    [
        "compare experiment.json --workers 2 --policy",
        "pack experiment.json --workers 1 --policy",
        "scheduler test",
    ],
)
def test_policy_output_does_not_corrupt_json(tmp_path, command):
    (tmp_path / "printing.py").write_text(PRINTING_POLICY)
    (tmp_path / "experiment.json").write_text(json.dumps(CONTENDED | {"seeds": 2}))
    result = cellsched(*command.split(), "printing.py:Printing", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)
    assert {"imported", "constructed", "written to descriptor 1"} <= {*result.stderr.splitlines()}
