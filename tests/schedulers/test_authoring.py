"""scheduler new, scheduler test and --shadow."""

import inspect
import random
import statistics
import subprocess
import sys

import numpy as np
import pytest

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.snapshot import ClaimError
from cellsched.schedulers import Scheduler, properties, testing
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.loader import installed_policies, load_policy
from cellsched.schedulers.properties import check_policy
from tests.commands import ROOT, cellsched, cellsched_json
from tests.waiting import until

GATED = """
import time
from pathlib import Path
from cellsched.schedulers.batch import Batch

class Gated(Batch):
    def __init__(self, files):
        self.files = Path(files)

    def place(self, job, cell, context):
        super().place(job, cell, context)
        (self.files / job.name).touch()
        while job.name == "slow" and not (self.files / "go").exists():
            time.sleep(0.01)
"""


@pytest.mark.integration
def test_a_new_policy_passes_its_own_test_and_ours(tmp_path):
    cellsched("scheduler", "new", "my_policy.py", cwd=tmp_path)
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "test_my_policy.py"], cwd=tmp_path, check=True
    )
    findings = cellsched_json("scheduler", "test", "my_policy.py:MyPolicy", cwd=tmp_path)
    assert [each["failure"] for each in findings] == [None] * 4
    for name, message in (
        ("my_policy.py", "exists"),
        ("my-policy.py", "my_policy.py"),
        ("random.py", "hide"),
    ):
        assert message in cellsched("scheduler", "new", name, cwd=tmp_path, code=2).stderr


@pytest.mark.parametrize(
    "policy",
    [*sorted(installed_policies()), "largest_first.py:LargestFirst", "mapreduce.py:MapReduce"],
)
@pytest.mark.integration
def test_our_own_policies_have_every_property(policy, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.setattr(properties, "CASES", 40)
    monkeypatch.setattr(properties, "_BUDGET_LIMIT_SECONDS", 60)
    assert not [each for each in check_policy(lambda: load_policy(policy, {})) if each.failure]


class Greedy(Scheduler):
    def place(self, job, cell, context):
        if machines := cell.feasible(job):
            cell.claim(job, machines[[0] * len(job.tasks)])


class Unseeded(Scheduler):
    def score(self, job, machines):
        return [random.random() for _ in range(len(machines))]


class Shy(Batch):
    def place(self, job, cell, context):
        if job.kind == "batch":
            super().place(job, cell, context)


class Heedless(Batch):
    def schedule(self, jobs, cell, context):
        while len(jobs) > 100:
            pass
        super().schedule(jobs, cell, context)


@pytest.mark.parametrize(
    ("policy", "broken"),
    [
        (Greedy, "raises nothing, and proposes only what fits"),
        (Unseeded, "is repeatable"),
        (Shy, "makes progress"),
        (Heedless, "respects its budget"),
    ],
)
def test_each_kind_of_fault_is_found(policy, broken, monkeypatch):
    monkeypatch.setattr(properties, "CASES", 60)
    assert next(each for each in check_policy(policy) if each.failure).property == broken


def test_the_failing_cell_is_small_and_can_be_pasted_into_a_test():
    (finding,) = check_policy(Greedy)
    assert (finding.cell.count("machine("), finding.cell.count("job(")) == (1, 1)
    with pytest.raises(ClaimError) as raised:
        eval(finding.cell, vars(testing) | {"policy": Greedy()})
    assert finding.failure.startswith(f"ClaimError: {raised.value} (test_authoring.py, line ")


@pytest.mark.parametrize(
    "condition",
    [
        "len(cell.placements)",
        "len(cell.evictable(job))",
        "(cell.placements.stops > 1).any()",
        "cell.placements.amount('gpu:0').any()",
        "np.isfinite(cell.placements.ends_by).any()",
        "cell.placements.lasting.any()",
        "job.machine_ids",
        "any(other.machine_ids for other in cell.jobs.values() if not other.tasks)",
        "job.timeout_seconds",
        "job.spread",
        "job.shape.counters",
        "job.team != 'default'",
    ],
)
def test_generated_cells_reach_each_state(condition):
    class Conditional(Batch):
        def place(self, job, cell, context):
            if eval(condition, {"np": np, "job": job, "cell": cell}):
                raise RuntimeError("condition holds")
            super().place(job, cell, context)

    [finding] = check_policy(Conditional)
    assert finding.failure.startswith("RuntimeError: condition holds")
    with pytest.raises(RuntimeError, match="condition holds"):
        eval(finding.cell, vars(testing) | {"policy": Conditional()})


@pytest.mark.parametrize("library_function", [statistics.fmean, np.stack])
def test_error_names_the_innermost_line_of_the_policy(library_function):
    def call_library():
        library_function([])

    class Nested(Scheduler):
        def place(self, job, cell, context):
            call_library()

    [finding] = check_policy(Nested)
    line_number = inspect.getsourcelines(call_library)[1] + 1
    assert finding.failure.endswith(f"(test_authoring.py, line {line_number})")


def test_import_error_names_the_line_of_the_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "failing_import.py").write_text("\n\nraise RuntimeError")
    with pytest.raises(InputError, match=r"failing_import.py, line 3"):
        load_policy("failing_import:Policy", {})


def test_a_shadow_is_judged_like_a_scheduler_and_places_nothing(cluster):
    client, files = cluster.client, cluster.directory
    (files / "gated.py").write_text(GATED)
    cluster.scheduler(f"{files}/gated.py:Gated", "--shadow", "--option", f"files={files}")
    cluster.fake_machines(1)
    cluster.server()
    until(lambda: client.schedulers() and client.machines())

    def shadow():
        (stats,) = [each for each in client.stats() if each.scheduler == "gated (shadow of batch)"]
        return stats.transactions, stats.tasks_placed, stats.conflicted

    client.submit({"name": "first", "simulate": "1h", "count": 20})
    until(lambda: shadow() == (1, 20, 0))
    assert client.status("first").tasks.pending == 20

    # The real placement of the same job is no rival, but another scheduler's job is.
    cluster.scheduler("batch")
    cluster.scheduler("batch", "--name", "rival")
    cluster.running("first", 20)
    client.submit({"name": "slow", "simulate": "1h", "count": 13})
    until((files / "slow").exists)
    cluster.running("slow", 12)
    client.wait(client.stop("first").name)
    client.submit({"name": "other", "simulate": "1h", "count": 19, "scheduler": "rival"})
    cluster.running("other", 19)
    (files / "go").touch()
    until(lambda: shadow() == (2, 32, 0))

    client.wait(client.stop("slow").name)
    (files / "go").unlink()
    (files / "slow").unlink()
    client.submit({"name": "slow", "simulate": "1h", "count": 13})
    until((files / "slow").exists)
    client.wait(client.stop("slow").name)
    client.scale("other", 32)
    cluster.running("other", 32)
    (files / "go").touch()
    until(lambda: shadow() == (3, 32, 1))
