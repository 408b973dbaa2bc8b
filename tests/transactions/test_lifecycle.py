"""What becomes of jobs and tasks as users and machines act on them."""

import asyncio
from datetime import timedelta

import pytest

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.spec import parse_jobs
from cellsched.cellstate.wire import Hello
from cellsched.transactions import jobs, machines, upkeep

JOB = {"name": "job", "command": "true"}
WEB = {"name": "job", "kind": "service", "command": "serve", "count": 2}


def summary(results):
    return [(each.run, each.action) for each in results]


async def live(cell):
    rows = await cell.db.fetch("SELECT index, attempt, stop_reason FROM placement ORDER BY index")
    return list(map(tuple, rows))


async def test_a_finished_name_starts_a_new_run_and_an_active_one_needs_replace(cell):
    assert summary(await cell.submit(JOB)) == [(1, "created")]
    assert "--replace" in str(await cell.submit(JOB))
    assert summary(await cell.submit(JOB, replace=True)) == [(2, "replaced")]
    await cell.place((await cell.row())["id"], (0, await cell.machine()))
    await cell.end((await cell.row())["id"], 0)
    assert summary(await cell.submit(JOB)) == [(3, "created")]
    assert summary(await cell.submit(JOB, team="other")) == [(1, "created")]


async def test_a_refused_job_takes_its_whole_request_with_it_and_no_other(cell):
    await cell.submit(JOB, WEB | {"name": "web"})
    changed_web = WEB | {"name": "web", "count": 9}
    requests = (
        [JOB | {"name": "a"}, changed_web, JOB],
        [JOB | {"name": "b"}],
        [JOB | {"name": "b"}],
    )
    outcomes = await jobs.submit(cell.db, [jobs.Submission(parse_jobs(each)) for each in requests])
    assert [isinstance(each, InputError) for each in outcomes] == [True, False, True]
    rows = await cell.db.fetch("SELECT name, count FROM job")
    assert dict(map(tuple, rows)) == {"job": 1, "web": 2, "b": 1}


async def test_a_submission_sent_again_creates_nothing_even_after_the_job_ended(cell):
    first = await cell.submit(JOB, key="k")
    await jobs.stop(cell.db, (await cell.row())["id"])
    assert await cell.submit(JOB, key="k") == first
    assert summary(await cell.submit(JOB, key="another")) == [(2, "created")]


async def test_servers_that_submit_one_name_at_once_create_it_once(cell):
    submission = [jobs.Submission(parse_jobs([JOB]))]
    outcomes = await asyncio.gather(
        *[jobs.submit(await cell.connect(), submission) for _ in "abcd"]
    )
    assert sum(not isinstance(outcome, InputError) for (outcome,) in outcomes) == 1


async def test_a_service_restarts_only_for_a_change_that_needs_it(cell):
    machine = await cell.machine()
    await cell.submit(WEB)
    web = (await cell.row())["id"]
    await cell.place(web, (0, machine), (1, machine))
    assert summary(await cell.submit(WEB)) == [(1, "unchanged")]
    assert summary(await cell.submit(WEB | {"count": 3})) == [(1, "updated")]
    assert await live(cell) == [(0, 1, None), (1, 1, None)]

    stale = await cell.plan(web, (2, machine))
    await cell.submit(WEB | {"command": "serve v2", "resources": {"cpu": 2}})
    assert await live(cell) == [(0, 1, "updated"), (1, 1, "updated")]
    assert await cell.commit(stale, "service") == ["job_changed"]
    assert await cell.waiting_tasks(web, "service") == [], "not before the old copy has exited"
    await cell.end(web, 0, reason="stopped")
    await cell.place(web, (0, machine))
    assert (await cell.load()).machines.free.cpu_millis.tolist() == [1000]


async def test_room_is_held_and_a_successor_waits_until_the_process_has_exited(cell):
    machine, first = await cell.machine(cpu=4), await cell.job(cpu=1)
    await cell.place(first, (0, machine))
    await jobs.stop(cell.db, first)
    skipped = await cell.job()
    await jobs.stop(cell.db, skipped)
    successor = await cell.job()
    await upkeep.advance(cell.db)
    assert (await cell.load()).machines.free.cpu_millis.tolist() == [3000]
    assert await cell.waiting_tasks(successor) == []
    assert await cell.commit(await cell.plan(successor, (0, machine))) == ["job_changed"]

    await cell.end(first, 0, reason="stopped")
    await upkeep.advance(cell.db)
    assert await cell.waiting_tasks(successor) == [0]


async def test_scaling_down_and_up_never_runs_two_copies_of_a_task(cell):
    machine, web = await cell.machine(), await cell.job(kind="service", count=2)
    await cell.place(web, (0, machine), (1, machine))
    await jobs.scale(cell.db, web, 1)
    await jobs.scale(cell.db, web, 3)
    assert await cell.waiting_tasks(web, "service") == [2]
    await cell.end(web, 1, reason="stopped")
    await cell.place(web, (1, machine))
    assert await live(cell) == [(0, 1, None), (1, 2, None)]


async def test_a_failed_task_spends_its_retries_and_spares_its_siblings(cell):
    machine, job = await cell.machine(), await cell.job(count=3, retries=1)
    await cell.place(job, (0, machine), (1, machine), (2, machine))
    await cell.end(job, 0)
    for _ in range(2):
        await cell.end(job, 2, exit_code=9)
        await cell.end(job, 1, exit_code=4)
        assert await cell.waiting_tasks(job) == [], "backing off"
        await cell.skip_backoff()
        if waiting := await cell.waiting_tasks(job):
            await cell.place(job, *((index, machine) for index in waiting))
    status = await cell.status()
    assert (status.state, status.exit_code, status.tasks.failed) == ("failed", 4, 2)


async def test_a_task_that_ran_out_of_memory_fails_even_with_exit_code_0(cell):
    job = await cell.job()
    await cell.place(job, (0, await cell.machine()))
    await cell.end(job, 0, exit_code=0, reason="oom")
    assert ((await cell.status()).state, (await cell.status()).exit_code) == ("failed", 1)


async def test_a_service_is_restarted_ever_more_slowly_until_it_has_stayed_up(cell):
    machine, web = await cell.machine(), await cell.job(kind="service")
    delays = []
    for uptime in (0, 0, 0, 0, 120):
        await cell.place(web, (0, machine))
        await cell.db.execute("UPDATE placement SET placed_at = now() - interval '1h'")
        await cell.report(web, 0, started_at=-uptime, ended_at=0.0, exit_code=0)
        delay = await cell.db.fetchval(
            "SELECT ready_at - max(ended_at) FROM task, history GROUP BY ready_at"
        )
        delays.append(delay.total_seconds())
        await cell.skip_backoff()
    assert delays == [1, 2, 4, 8, 1]


async def test_a_lost_machine_costs_no_retry_and_its_late_failure_changes_nothing(cell):
    lost, spare, job = await cell.machine("lost"), await cell.machine("spare"), await cell.job()
    await cell.place(job, (0, lost))
    late = await cell.report_of(job, 0, ended_at=0.0, exit_code=1, reason="error")
    await cell.db.execute(
        "UPDATE heartbeat SET seen_at = now() - interval '1m' WHERE machine_id = $1", lost
    )
    assert await machines.expire_leases(cell.db, 30) == ["lost"]
    await upkeep.advance(cell.db)
    await cell.place(job, (0, spare))
    _, forged = await cell.report_of(job, 0, ended_at=0.0, exit_code=0)
    await machines.record_reports(cell.db, [late, (lost, forged)])
    assert await live(cell) == [(0, 2, None)]


async def test_a_report_may_be_repeated(cell):
    job = await cell.job(count=2)
    await cell.place(job, (0, await cell.machine()))
    started, ended = await cell.report_of(job, 0), await cell.report_of(job, 0, ended_at=0.0)
    for reports in ([started, started], [ended, started, ended], [started, ended]):
        await machines.record_reports(cell.db, reports)
    assert list(vars((await cell.status()).tasks).values()) == [1, 0, 0, 1, 0]


async def test_a_machine_that_shrinks_keeps_its_tasks_and_takes_no_more(cell):
    machine, job = await cell.machine(cpu=4), await cell.job(count=4)
    await cell.place(job, (0, machine), (1, machine), (2, machine))
    await cell.machine(cpu=2)
    await cell.end(job, 0)
    assert await cell.commit(await cell.plan(job, (3, machine))) == ["invalid"]
    await cell.end(job, 1)
    await cell.place(job, (3, machine))


async def test_a_name_passes_to_another_agent_only_once_the_first_is_lost(cell):
    machine, rival = await cell.machine("host"), Hello("host", "rival", 1000, 1000, {})
    assert await machines.register(cell.db, [rival]) == [None]
    await cell.lose(machine)
    assert await machines.register(cell.db, [rival]) == [machine]


async def test_a_passive_machine_is_never_lost_and_lets_go_of_stopped_tasks(cell):
    machine, job = await cell.machine(passive=True), await cell.job(simulate="1s")
    await cell.place(job, (0, machine))
    assert await machines.expire_leases(cell.db, 0) == []
    await jobs.stop(cell.db, job)
    await upkeep.advance(cell.db)
    assert (await cell.status()).ended_at


@pytest.mark.parametrize("retention", [timedelta(0), timedelta(days=1)])
async def test_pruning_removes_only_what_is_old_and_never_reruns_finished_work(cell, retention):
    machine, job, done = (
        await cell.machine(cpu=16),
        await cell.job(count=10),
        await cell.job("done"),
    )
    await cell.place(job, *((index, machine) for index in range(10) if index != 4))
    await cell.place(done, (0, machine))
    for job_id, index in await cell.db.fetch("SELECT job_id, index FROM placement"):
        await cell.end(job_id, index)

    await upkeep.prune(cell.db, upkeep.Retention(retention, retention, retention))
    counts = [
        await cell.db.fetchval(f"SELECT count(*) FROM {t}") for t in ("history", "ledger", "job")
    ]
    assert counts == ([10, 2, 2] if retention else [0, 0, 1])
    assert await cell.waiting_tasks(job) == [4]
    assert await cell.commit(await cell.plan(job, (3, machine))) == ["already_placed"]
