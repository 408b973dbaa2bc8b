import math
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.machine_table import Usage
from cellsched.cellstate.quotas import Quotas, Team
from cellsched.cellstate.records import Verdict
from cellsched.schedulers import Scheduler
from cellsched.schedulers.batch import Batch
from cellsched.schedulers.planner import Planner
from tests.snapshots import GI, delta, job, machine
from tests.waiting import until


def planner_for(policy, machines, jobs, **settings):
    planner = Planner(policy, np.random.default_rng(0), **settings)
    planner.sync(delta(machines, jobs))
    return planner


def claims(planner):
    """Runs rounds until one has tried every ready job, committing nothing."""
    placed = {}
    while True:
        placed |= {each.job_id: each.machine_ids for each in planner.plan() if each.tasks}
        if not planner.cut_short:
            return placed


def hang(job, cell):
    while True:
        try:  # noqa: SIM105
            sum(range(1000))
        except Exception:
            pass


MISDEEDS = {
    "ZeroDivisionError": lambda job, cell: 1 / 0,
    "SystemExit": lambda job, cell: sys.exit(1),
    "no answer in 500ms": hang,
    'Machine "m1" has': lambda job, cell: cell.claim(job, cell.machines[[0] * 4]),
    "selection of this cell": lambda job, cell: cell.claim(job, "m1"),
    "IndexError": lambda job, cell: cell.claim(job, cell.machines[7]),
    "not a job of this cell": lambda job, cell: cell.claim(replace(job, id=99), cell.machines[0]),
}


@pytest.mark.parametrize("hook", ["place", "schedule"])
@pytest.mark.parametrize("symptom", MISDEEDS)
def test_a_job_that_breaks_the_policy_is_kept_and_holds_up_no_other(symptom, hook):
    class Faulty(Scheduler):
        def place(self, job, cell, context):
            cell.claim(job, cell.machines[0])
            if job.id == 1:
                MISDEEDS[symptom](job, cell)

    class Whole(Faulty):
        def schedule(self, jobs, cell, context):
            super().schedule(jobs, cell, context)

    policy = Faulty() if hook == "place" else Whole()
    # Only the hang gets a short limit, which one garbage collection on a busy host could pass.
    limit = 0.5 if MISDEEDS[symptom] is hang else 120
    jobs = [job(1, count=9), job(2, cpu=4)]
    planner = planner_for(policy, [machine(1)], jobs, time_limit_seconds=limit)
    assert claims(planner) == {2: [1]}
    assert symptom in planner.troubles[1]
    assert len(planner.queue) == 2
    assert planner.cell.machines.free.cpu_millis.tolist() == [4000]


def test_a_policy_that_swallows_its_interruption_is_interrupted_again():
    class Deaf(Scheduler):
        def place(self, job, cell, context):
            with suppress(BaseException):
                time.sleep(20)
            time.sleep(20)

    planner = planner_for(Deaf(), [machine(1)], [job()], time_limit_seconds=0.2)
    assert claims(planner) == {}
    assert "no answer in 200ms" in planner.last_error


def test_a_policy_that_yields_its_claims_is_told_how_to_make_them():
    class Yields(Scheduler):
        def schedule(self, jobs, cell, context):
            yield jobs[0], cell.machines[0]

    planner = planner_for(Yields(), [machine(1)], [job()])
    assert not claims(planner)
    assert "cell.claim()" in planner.last_error


def test_a_declined_job_is_offered_again_without_any_change():
    class Reluctant(Scheduler):
        refusals = 2

        def score(self, job, machines):
            self.refusals -= 1
            return -math.inf if self.refusals >= 0 else 0

    planner = planner_for(Reluctant(), [machine(1)], [job()])
    assert not claims(planner)
    assert "chosen no machine" in planner.troubles[1]
    assert until(lambda: claims(planner)) == {1: [1]}


def test_against_a_committer_that_always_rejects_retries_slow_down_and_never_end(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("cellsched.schedulers.planner.monotonic", lambda: now[0])
    planner, pauses = planner_for(Batch(), [machine(1)], [job()]), []
    for _ in range(50):
        planner.learn(planner.plan(), [[Verdict.CONFLICT]])
        assert not planner.plan()
        pauses.append(planner.queue.next_awakening() - now[0])
        now[0] = planner.queue.next_awakening()
    assert pauses[0] < 0.01 < 0.1 < min(pauses[10:]) <= max(pauses) <= 0.25


def test_a_machine_that_arrives_after_no_fit_wakes_the_waiting_job():
    planner = planner_for(Batch(), [], [job(count=2)])
    assert not claims(planner)
    assert not planner.plan(), "it is not tried again while nothing changes"
    usage = Usage([7], [1], [4000], [GI * 2], [4000], [GI * 2])
    planner.sync(Delta(described_ids=[7], machines=[machine(7)], usage=usage))
    assert claims(planner) == {1: [7, 7]}


def test_room_that_a_rejected_claim_never_took_goes_to_the_next_job(monkeypatch):
    monkeypatch.setattr("cellsched.schedulers.planner.ROUND_SECONDS", math.inf)
    planner = planner_for(Batch(), [machine(1)], [job(1, cpu=4), job(2, cpu=3)])
    planner.learn(planner.plan(), [[Verdict.JOB_CHANGED], []])
    planner.sync(Delta(job_ids=[1]))
    assert claims(planner) == {2: [1]}


def test_replicas_split_the_jobs_between_them():
    shares = []
    for rank in range(3):
        planner = planner_for(Batch(), [], [job(id) for id in range(300)])
        planner.take_share(rank, 3)
        shares.append([each.id for each in planner.queue.ready(0)])
    assert sorted(id for share in shares for id in share) == list(range(300))
    assert min(map(len, shares)) > 70


def test_nothing_is_decided_before_a_refresh_has_worked():
    class Unready(Batch):
        is_down = True

        def refresh(self):
            if self.is_down:
                raise OSError("the catalogue is down")

    planner = planner_for(policy := Unready(), [machine(1)], [job()])
    assert not claims(planner)
    assert "catalogue is down" in planner.last_error
    policy.is_down = False
    assert until(lambda: claims(planner)) == {1: [1]}


@pytest.mark.parametrize(("cost", "troubled", "raises"), [(120, 2, True), (0.1, 30, False)])
def test_costly_jobs_that_get_nowhere_do_not_starve_the_rest(monkeypatch, cost, troubled, raises):
    now = [0.0]
    monkeypatch.setattr("cellsched.schedulers.planner.monotonic", lambda: now[0])

    class Stuck(Batch):
        def place(self, job, cell, context):
            if job.id == 99:
                return super().place(job, cell, context)
            now[0] += cost
            assert not raises
            return None

    stuck = [job(id, priority=200) for id in range(troubled)]
    planner = planner_for(Stuck(), [machine(1)], [*stuck, job(99)])
    assert any(each.tasks for _ in range(2 * troubled + 1) for each in planner.plan())


def placed_by_team(planner):
    """Runs rounds until the cell is full, as if every claim were committed."""
    placed, taken = Counter(), 0
    while plan := [each for each in planner.plan() if each.tasks]:
        jobs = [planner.cell.jobs[each.job_id] for each in plan]
        for each, owner in zip(plan, jobs, strict=True):
            placed[owner.team] += len(each.tasks)
            taken += len(each.tasks) * np.array(owner.shape[:2])
        free = [[amount] for amount in (np.array([900_000, 1800 * GI]) - taken).tolist()]
        left = [replace(j, tasks=j.tasks[len(t.tasks) :]) for t, j in zip(plan, jobs, strict=True)]
        usage = Usage([1], [1], *free, [900_000], [1800 * GI])
        planner.sync(Delta(usage=usage, job_ids=[j.id for j in left], jobs=left))
    return placed


@pytest.mark.parametrize(
    ("weights", "expected"),
    [({}, (300, 200)), ({"a": 2}, (415, 138)), ({"a": 0}, (0, 300))],
)
def test_teams_get_weighted_shares_of_their_dominant_resources(weights, expected):
    jobs = [job(1, 1000, memory=4, team="a"), job(2, 1000, cpu=3, team="b")]
    planner = planner_for(Batch(), [machine(1, cpu=900, memory=1800)], jobs)
    planner.sync(Delta(quotas=Quotas(teams={k: Team(w) for k, w in weights.items()})))
    placed = placed_by_team(planner)
    assert (placed["a"], placed["b"]) == pytest.approx(expected, abs=7)


def test_a_job_over_its_quota_sleeps_until_there_is_some():
    planner = planner_for(Batch(), [machine(1)], [job(1, count=3, team="a"), job(2, priority=0)])
    for free, expected in ((0, {2: [1]}), (2000, {1: [1, 1], 2: [1]})):
        planner.sync(Delta(quotas=Quotas({("a", "batch"): {"cpu": free}})))
        assert claims(planner) == expected
        assert [each.id for each in planner.queue.parking] == [1]
