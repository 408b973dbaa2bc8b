"""Pruning, resent requests, late reports and large plans change no result."""

import asyncio
from datetime import timedelta

import pytest
from structlog.testing import capture_logs

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.spec import parse_jobs
from cellsched.cellstate.store.cell import scheduler_stats
from cellsched.cellstate.store.database import create_pool
from cellsched.cellstate.store.jobs import find_attempts
from cellsched.transactions import jobs, machines, pipelines, upkeep
from cellsched.transactions.commit import CLAIMS_PER_CALL, commit


@pytest.fixture
async def pool(cell):
    pool = await create_pool(cell.url)
    yield pool
    await pool.close()


async def submit_linked(cell, **specs):
    parsed = parse_jobs([{"name": name, "command": ":", **keys} for name, keys in specs.items()])
    async with cell.db.transaction():
        await pipelines.submit_linked(cell.db, jobs.Submission(parsed))
    await upkeep.advance(cell.db)


async def finish_job(cell, name, exit_code=0):
    await cell.place(job_id := (await cell.row(name))["id"], (0, await cell.machine()))
    await cell.end(job_id, 0, exit_code)
    await upkeep.advance(cell.db)


async def expire_history(cell, *names):
    await cell.db.execute(
        "UPDATE job SET ended_at = ended_at - interval '99d' WHERE name = ANY ($1)", names
    )
    await upkeep.prune(cell.db, upkeep.Retention())
    return {name for (name,) in await cell.db.fetch("SELECT name FROM job")}


async def test_failed_dependency_of_a_schedule_outlasts_retention(cell, pool):
    await submit_linked(
        cell, migrate={}, tick={"cron": "@daily"}, publish={"after": ["tick", "migrate"]}
    )
    await finish_job(cell, "migrate", exit_code=1)
    await expire_history(cell, "migrate")
    await pipelines.fire_due(pool, await cell.db.fetchval("SELECT min(next_at) FROM recurrence"))
    await finish_job(cell, "tick")
    assert (await cell.status("publish")).reason == "dependency"


async def test_failed_dependency_is_pruned_only_with_the_jobs_after_it(cell):
    await submit_linked(cell, first={}, second={"after": "first"})
    await finish_job(cell, "first", exit_code=1)
    assert await expire_history(cell, "first") == {"first", "second"}
    assert await expire_history(cell, "second") == set()


async def submit_chain(cell, prefix, job_count):
    chain = {f"{prefix}-{n}": {"after": f"{prefix}-{n - 1}"} for n in range(1, job_count)}
    await submit_linked(cell, **{f"{prefix}-0": {}}, **chain)


async def count_job_rows_read(cell, coroutine):
    query = (
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'job'"
    )
    async with cell.db.transaction():
        rows_before = await cell.db.fetchval(query)
        await coroutine
        return await cell.db.fetchval(query) - rows_before


@pytest.mark.parametrize(("exit_code", "expected_held"), [(0, [False, True]), (1, [False, False])])
async def test_chain_step_reads_no_other_held_job(cell, exit_code, expected_held):
    await submit_chain(cell, "other", 1000), await submit_chain(cell, "step", 3)
    await cell.db.execute("ANALYZE job")
    assert await count_job_rows_read(cell, finish_job(cell, "step-0", exit_code)) < 200
    assert [(await cell.row(name))["held"] for name in ("step-1", "step-2")] == expected_held


async def test_new_chain_reads_no_job_that_ended_after_the_last_analyze(cell):
    await submit_chain(cell, "ended", 300)
    await cell.db.execute("ANALYZE job")
    await finish_job(cell, "ended-0", exit_code=1)
    assert await count_job_rows_read(cell, submit_chain(cell, "step", 300)) < 300 * 50


async def test_dependency_that_ends_during_a_submission_releases_it(cell):
    await cell.place(job_id := await cell.job("first"), (0, await cell.machine()))
    reporter = await cell.connect()
    async with reporter.transaction():
        await machines.record_reports(reporter, [await cell.report_of(job_id, 0, ended_at=0.0)])
        submission = asyncio.create_task(submit_linked(cell, second={"after": "first"}))
        while not submission.done() and not await reporter.fetch(
            "SELECT FROM pg_locks WHERE NOT granted"
        ):
            await asyncio.sleep(0.01)
    await submission
    assert not (await cell.row("second"))["held"]


async def test_schedule_that_raises_stops_no_other_and_is_logged(cell, pool):
    await submit_linked(cell, a={"cron": "@daily"}, b={"cron": "@daily"}, c={"cron": "@daily"})
    unknown_zone = {"timezone": "Nowhere"}
    await cell.db.execute("UPDATE recurrence SET spec = spec || $1 WHERE name = 'b'", unknown_zone)
    for name in "bac":  # which is then the order of the rows
        await cell.db.execute("UPDATE recurrence SET next_at = now() WHERE name = $1", name)
    with capture_logs() as entries:
        await pipelines.fire_due(pool)
    assert [(await cell.status(name)).run for name in "abc"] == [1, 0, 1]
    assert [entry["item"] for entry in entries] == ["default/b"]


async def roll_out(cell, version, **keys):
    await cell.job(kind="service", env={"V": version}, **keys)
    await complete_rollout(cell)


async def complete_rollout(cell):
    await cell.db.execute(
        "UPDATE job SET rollout_deadline = NULL, rollout = CASE rollout"
        " WHEN 'rolling' THEN 'done' WHEN 'rolling_back' THEN 'rolled_back' ELSE rollout END"
    )


async def test_rollback_is_applied_once_and_never_restores_a_rolled_back_spec(cell):
    for version in "123":
        await roll_out(cell, version)
    versions = []
    for _ in range(3):
        service = await cell.row()
        for _ in range(2):  # the second is a resent request, after the first has completed
            await jobs.roll_back(cell.db, service["id"], service["revision"])
            await complete_rollout(cell)
            versions.append(await cell.db.fetchval("SELECT spec -> 'env' ->> 'V' FROM job_spec"))
    assert versions == ["2", "2", "1", "1", "1", "1"]


async def test_update_without_count_keeps_the_scaled_count(cell):
    await roll_out(cell, "1")
    await jobs.scale(cell.db, (await cell.row())["id"], 4)
    await roll_out(cell, "2")
    assert (await cell.status()).count == 4
    service = {"name": "job", "kind": "service", "command": "true", "env": {"V": "2"}}
    assert [job.action for job in await cell.submit(service)] == ["unchanged"]
    await roll_out(cell, "2", count=1)
    assert (await cell.status()).count == 1


async def test_service_stopped_during_an_update_has_no_rollout(cell):
    await roll_out(cell, "1")
    await jobs.stop(cell.db, await cell.job(kind="service", env={"V": "2"}))
    assert (await cell.status()).rollout is None


async def test_idempotency_key_reused_with_another_body_is_refused(cell):
    first, other = {"name": "a", "command": "true"}, {"name": "b", "command": "true"}
    assert await cell.submit(first, key="key") == await cell.submit(first, key="key")
    for body in ([first | {"command": "false"}], [first, other]):
        error = await cell.submit(*body, key="key")
        assert isinstance(error, InputError)
        assert "Idempotency-Key" in str(error)
    assert await cell.db.fetchval("SELECT count(*) FROM job") == 1


@pytest.mark.parametrize(
    ("replacement", "expected_attempts", "overlaps"),
    [
        ("pending", [("succeeded", "late")], 0),
        ("starting", [("succeeded", "late"), ("stopped", "superseded")], 1),
        ("running", [("succeeded", "late"), ("stopped", "superseded")], 1),
        ("failed", [("succeeded", "late"), ("failed", "error")], 1),
        ("succeeded", [("lost", "lost"), ("succeeded", None)], 1),
    ],
)
async def test_success_on_a_lost_machine_counts_once(
    cell, replacement, expected_attempts, overlaps
):
    lost_id, other_id = await cell.machine("lost"), await cell.machine("other")
    job_id = await cell.job(count=2)
    await cell.place(job_id, (0, lost_id), (1, other_id))
    late_report = await cell.report_of(job_id, 0, ended_at=0.0, exit_code=0)
    await cell.lose(lost_id)
    if replacement != "pending":
        await cell.place(job_id, (0, other_id))
    if replacement == "running":
        await cell.report(job_id, 0)
    if replacement in ("failed", "succeeded"):
        await cell.end(job_id, 0, exit_code=int(replacement == "failed"))

    for _ in range(2):
        await machines.record_reports(cell.db, [late_report])
    assert not await cell.violations()
    assert await cell.waiting_tasks(job_id) == []
    if replacement in ("starting", "running"):
        assert await cell.stopping() == {("job", 0): "superseded"}
        await cell.report(job_id, 0)
        await cell.end(job_id, 0)
    await cell.end(job_id, 1)
    status, attempts = await cell.status(), await find_attempts(cell.db, job_id, (0, 0), 9, 0)
    assert (status.state, status.tasks.succeeded, status.overlaps) == ("succeeded", 2, overlaps)
    assert [(attempt["state"], attempt["reason"]) for attempt in attempts] == expected_attempts


@pytest.mark.parametrize("filler_count", [1, CLAIMS_PER_CALL])
async def test_plan_with_a_fallback_gets_the_same_verdicts_at_any_size(cell, filler_count):
    contested, spare, shared = [await cell.machine(name, cpu=2) for name in "abc"]
    large = await cell.machine("large", cpu=999, memory=999)
    moved, filler, last = (
        await cell.job("moved"),
        await cell.job("filler", count=filler_count),
        await cell.job("last", count=3),
    )
    plan = [
        await cell.plan(moved, (0, contested), fallbacks=[shared, spare]),
        await cell.plan(filler, *((index, large) for index in range(filler_count))),
        await cell.plan(last, (0, contested), (1, shared), (2, shared)),
    ]
    await cell.place(await cell.job("rival", cpu=2), (0, contested))
    first_verdicts, _, last_verdicts = await commit(cell.db, "batch", plan)
    assert (first_verdicts, last_verdicts) == (["placed"], ["conflict", "placed", "placed"])


async def test_busyness_counts_the_replicas_that_ran_during_the_window(cell):
    """Four replicas ran for 90 s and then one for 10 s, and they decided for 37 s in all."""
    for seconds_ago, replica_seconds in ((100, 0), (10, 360), (0, 370)):
        totals = {"batch": {"replica_seconds": replica_seconds}}
        insert = "INSERT INTO sample VALUES (now() - $1::interval, '{}', '{}', $2)"
        await cell.db.execute(insert, timedelta(seconds=seconds_ago), totals)
    await cell.db.execute(
        "INSERT INTO ledger (at, scheduler, job_id, claims, placed, decide_seconds,"
        " snapshot_age_seconds) VALUES (now() - interval '100s', 'batch', 1, 1, 1, 37, 0)"
    )
    [stats] = await scheduler_stats(cell.db, timedelta(hours=1))
    assert stats.busyness == pytest.approx(0.1, rel=0.2)
