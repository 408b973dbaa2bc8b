"""The SQL retry and exclusion rules and `FailureHistory`, fed the same seeded histories."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from cellsched.cellstate.records import Verdict
from cellsched.cellstate.shape import gpu_counters
from cellsched.transactions import machines
from cellsched.transactions.failure_model import FailureHistory
from cellsched.transactions.model import ModelCell, ModelJob, ModelMachine
from tests.cells import GI, BareCell

STEP_COUNT = 200
JOB_SPECS = [
    {"count": 60, "retries": 3},
    {"count": 60},
    {"count": 2, "retries": 1000},
    {"count": 3, "gang": True, "retries": 12, "cpu": 2},
    {"count": 2, "gang": True, "retries": 2, "max_per": {"machine": 1}},
    {"count": 40, "retries": 1, "constraints": {"zone": "a"}},
    {"count": 40, "retries": 2, "asks": {"gpu": 1}},
    {"count": 40, "retries": 2, "asks": {"fpga": 1}, "cpu": 3},
    {"count": 5, "kind": "service", "cpu": 2, "priority": 100},
    {"count": 5, "kind": "service", "cpu": 2, "priority": 200},
    {"count": 3, "kind": "service", "max_per": {"machine": 1}},
    {"count": 3, "kind": "service", "ports": {"http": 80}},
    {"count": 2, "kind": "service", "gang": True},
]
SEED_COUNT = len(JOB_SPECS) * max(int(os.environ.get("MODEL_SEEDS", "6")) // 6, 1)
# Half seconds add up exactly, so histories land on the rules' thresholds.
TIME_STEPS = [0.5, 0.5, 1, 1, 2, 2, 4, 8, 30, 60, 61, 300, 600]
TIME_COLUMNS = {
    "placement": ("placed_at", "started_at", "healthy_at"),
    "task": ("ready_at",),
    "machine_failure": ("failed_at", "review_at"),
}


class DifferentialHarness:
    """Runs in one transaction, where `now()` is constant. Time passes by moving timestamps back."""

    def __init__(self, cell, seed, spec):
        self.cell, self.rng, self.now = cell, random.Random(seed), 0.0
        self.spec = spec
        self.model, self.coverage = ModelCell(), Counter()
        self.failure_probabilities, self.start_times, self.ready_times = {}, {}, {}

    async def create_cell(self):
        for number in range(self.rng.randint(3, 5)):
            await self.register_machine(f"m{number}")
        self.job_id = await self.cell.job(scheduler="batch", **self.spec)
        self.job = self.model.jobs[self.job_id] = ModelJob.of(
            (await self.cell.load()).jobs[self.job_id]
        )
        kind, retries = self.spec.get("kind", "batch"), self.spec.get("retries", 0)
        self.history = FailureHistory(self.job, kind, retries)
        # Planning each statement afresh would take most of this test's time.
        await self.cell.db.execute("BEGIN; SET LOCAL plan_cache_mode = force_generic_plan")

    async def register_machine(self, name):
        is_large = name in ("m0", "m1") or self.rng.random() < 0.5
        cpu, gpus, zone = (4, 1, "a") if is_large else (2, 0, "b")
        counters = {"fpga": 2 * gpus}
        id = await self.cell.machine(name, cpu, gpus=gpus, counters=counters, zone=zone)
        counters |= gpu_counters(range(gpus))
        self.model.machines[id] = ModelMachine(cpu * 1000, 16 * GI, {"zone": zone}, counters)
        self.failure_probabilities[id] = 1 if name == "m0" else self.rng.choice([0, 0.2, 0.5, 1])

    def list_pending_tasks(self):
        indexes = set(range(self.job.count)) - self.job.finished - self.job.placements.keys()
        return sorted(index for index in indexes if self.ready_times.get(index, 0) <= self.now)

    async def place_tasks(self):
        indexes = self.list_pending_tasks()
        indexes = indexes if self.job.gang else self.rng.sample(indexes[:6], min(len(indexes), 3))
        if not indexes:
            return
        claims = [(index, self.rng.choice([*self.model.machines])) for index in indexes]
        gpus = [1] * len(claims) if self.job.shape.gpu_millis else ()
        transaction = await self.cell.plan(self.job_id, *claims, gpus=gpus)
        verdicts = await self.cell.commit(transaction)
        [expected] = self.model.commit(
            "batch", [replace(transaction, job_version=self.job.version)]
        )
        assert [v is Verdict.PLACED for v in verdicts] == [v is Verdict.PLACED for v in expected]
        for index, verdict in zip(indexes, verdicts, strict=True):
            if verdict is Verdict.PLACED:
                await self.cell.report(self.job_id, index)
                self.start_times[index] = self.now

    async def report_ends(self, indexes, reason):
        fields = {"ended_at": 0.0, "exit_code": int(bool(reason)), "reason": reason}
        reports = [await self.cell.report_of(self.job_id, index, **fields) for index in indexes]
        await machines.record_reports(self.cell.db, reports)

    async def end_task(self):
        if not (placements := self.job.placements):
            return
        index = self.rng.choice([*placements])
        failed = {index: placements[index]}
        ended = dict(placements) if self.job.gang else failed
        if self.rng.random() < self.failure_probabilities[placements[index]]:
            await self.report_ends(failed, "error")
            await self.report_ends(ended.keys() - failed.keys(), "stopped")
            self.model.release(self.job_id, ended, finished=False)
            run_seconds = self.now - self.start_times[index]
            backoffs = self.history.record_failures(failed, run_seconds, self.now)
            self.ready_times |= {index: self.now + seconds for index, seconds in backoffs.items()}
            self.coverage["retried" if backoffs else "failed"] += 1
        elif self.rng.random() < 0.15:
            await self.report_ends(ended, "preempted")
            self.interrupt_tasks(ended)
        elif self.history.kind == "batch" and not self.job.gang:
            await self.report_ends(ended, None)
            self.model.release(self.job_id, ended, finished=True)
            self.history.record_successes(ended)

    def interrupt_tasks(self, indexes):
        self.model.release(self.job_id, indexes, finished=False)
        self.history.record_interruptions(indexes, self.now)

    async def toggle_machine(self):
        id, machine = self.rng.choice([*self.model.machines.items()])
        if machine.ready:
            await self.cell.lose(id)
            lost = [index for index, host in self.job.placements.items() if host == id]
            if lost and self.job.gang:
                await self.report_ends(self.job.placements.keys() - lost, "stopped")
            self.interrupt_tasks([*self.job.placements] if lost and self.job.gang else lost)
            machine.ready = False
        else:
            await self.register_machine(f"m{[*self.model.machines].index(id)}")

    async def advance_time(self, seconds=None):
        seconds = seconds or self.rng.choice(TIME_STEPS[: self.rng.choice([6, 6, None])])
        self.now += seconds
        for table, columns in TIME_COLUMNS.items():
            changes = ", ".join(f"{name} = {name} - $1 * interval '1s'" for name in columns)
            await self.cell.db.execute(f"UPDATE {table} SET {changes}", float(seconds))

    async def assert_same_state(self):
        await self.cell.db.execute(
            "UPDATE machine_failure SET review_at = now();"
            " SELECT release_rested(), review_exclusions()"
        )
        row = await self.cell.db.fetchrow("SELECT * FROM job")
        assert row["failed"] == self.history.failed_task_count
        assert row["failed_attempt_count"] == self.history.failed_attempt_count
        assert bool(row["ended_at"]) == (len(self.job.finished) == self.job.count)
        if row["ended_at"]:
            return
        live_tasks = [(id, self.start_times[index]) for index, id in self.job.placements.items()]
        excluded_ids = self.history.compute_exclusions(self.model.machines, live_tasks, self.now)
        assert tuple(row["excluded_machine_ids"] or ()) == excluded_ids
        self.model.set_exclusions(self.job_id, excluded_ids)

        query = "SELECT machine_id, streak, date_part('epoch', longest_run) FROM machine_failure"
        assert set(map(tuple, await self.cell.db.fetch(query))) == {
            (id, each.streak, each.longest_run_seconds)
            for id, each in self.history.machines.items()
        }
        query = (
            "SELECT index, date_part('epoch', ready_at - now()) FROM task WHERE state = 'backoff'"
        )
        assert dict(map(tuple, await self.cell.db.fetch(query))) == {
            index: time - self.now for index, time in self.ready_times.items() if time > self.now
        }

        failing_ids = self.history._find_failing_machines(live_tasks, self.now)
        query = "SELECT find_failing_machines(job) FROM job"
        assert await self.cell.db.fetchval(query) == failing_ids
        query = "SELECT candidate.* FROM job, find_candidate_machines(job, 99) AS candidate"
        assert dict(map(tuple, await self.cell.db.fetch(query))) == dict(
            self.history._find_candidate_machines(self.model.machines)
        )
        avoided_ids = self.history._find_avoided_machines(self.now)
        for rule, ids in (("streak", failing_ids), ("retry", avoided_ids)):
            self.coverage.update(
                f"{rule} {'applied' if id in excluded_ids else 'waived'}" for id in ids
            )

    async def run_history(self):
        await self.create_cell()
        steps = self.place_tasks, self.end_task, self.advance_time, self.toggle_machine
        for step in self.rng.choices(steps, (8, 12, 6, 0.5), k=STEP_COUNT):
            await step()
            await self.assert_same_state()
            if len(self.job.finished) == self.job.count:
                break


@pytest.mark.timeout(30 * SEED_COUNT)
async def test_sql_and_failure_model_agree(new_database):
    coverage = Counter()
    for seed in range(SEED_COUNT):
        print(f"seed {seed}")
        spec = JOB_SPECS[seed % len(JOB_SPECS)]
        harness = DifferentialHarness(await BareCell.open(new_database()), seed, spec)
        try:
            await harness.run_history()
        finally:
            await harness.cell.close()
        coverage += harness.coverage
    outcomes = {f"{rule} {how}" for rule in ("streak", "retry") for how in ("applied", "waived")}
    assert set(coverage) == outcomes | {"retried", "failed"}


@pytest.mark.parametrize("keys", [{}, {"gang": True, "count": 2}], ids=["task", "gang"])
async def test_backoffs_agree_through_a_crash_loop_and_a_long_run(cell, keys):
    """Random histories seldom reach the longest backoff, or the reset that follows a long run."""
    harness = DifferentialHarness(cell, 0, {"kind": "service"} | keys)
    await harness.create_cell()
    harness.failure_probabilities = dict.fromkeys(harness.model.machines, 1)
    failure_counts = []
    for run_seconds in [1] * 11 + [60, 61, 1]:
        while not harness.job.placements:
            await harness.place_tasks()
        await harness.advance_time(run_seconds)
        await harness.end_task()
        await harness.assert_same_state()
        failure_counts += {row[0] for row in await cell.db.fetch("SELECT failures FROM task")}
        await harness.advance_time(400)
        await harness.assert_same_state()
    await cell.db.execute("COMMIT")
    assert harness.history.failed_attempt_count == 14
    assert failure_counts == [*range(1, 13), 1, 2]
