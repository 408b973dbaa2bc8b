"""Cron jobs and dependencies, with a clock that the test turns."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from cellsched.cellstate.cron import next_time
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.spec import parse_jobs
from cellsched.cellstate.store.database import create_pool
from cellsched.transactions import jobs, pipelines, upkeep

NEW_YORK = "America/New_York"


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.fixture
async def pool(cell):
    pool = await create_pool(cell.url)
    yield pool
    await pool.close()


async def submit(cell, now=False, **specs):
    parsed = parse_jobs([{"name": name, "command": ":", **more} for name, more in specs.items()])
    async with cell.db.transaction():
        return await pipelines.submit_linked(cell.db, jobs.Submission(parsed, now=now))


async def fire(cell, pool):
    await pipelines.fire_due(pool, await cell.db.fetchval("SELECT min(next_at) FROM recurrence"))
    await upkeep.advance(cell.db)


async def finish(cell, name, exit_code=0):
    await cell.place(job_id := (await cell.row(name))["id"], (0, await cell.machine()))
    await cell.end(job_id, 0, exit_code)
    await upkeep.advance(cell.db)


@pytest.mark.parametrize(
    ("cron", "start", "firings"),
    [
        ("30 2 * * *", "2019-03-09", ["03-09 07:30", "03-10 07:00", "03-11 06:30"]),
        ("30 1 * * *", "2019-11-02", ["11-02 05:30", "11-03 05:30", "11-04 06:30"]),
    ],
)
async def test_two_servers_fire_once_a_day_when_the_clocks_change(cell, pool, cron, start, firings):
    await submit(cell, job={"cron": cron, "timezone": NEW_YORK, "overlap": "replace"})
    first = next_time(cron, NEW_YORK, utc(start))
    await cell.db.execute("UPDATE recurrence SET next_at = $1", first)
    fired = []
    for now in (utc(start) + timedelta(minutes=30 * n) for n in range(3 * 48)):
        await asyncio.gather(pipelines.fire_due(pool, now), pipelines.fire_due(pool, now))
        fired += [f"{now:%m-%d %H:%M}"] * ((await cell.row())["run"] - len(fired))
    assert fired == firings


@pytest.mark.parametrize("cron", ["30 1 * * *", "30 2 * * *", "*/20 * * * *", "* 1 * * *"])
@pytest.mark.parametrize("day", ["2019-03-10", "2019-11-03"])
def test_the_next_time_is_always_later(cron, day):
    moments = [utc(day) + timedelta(minutes=7 * n) for n in range(100)]
    following = [next_time(cron, NEW_YORK, moment) for moment in moments]
    assert all(map(datetime.__lt__, moments, following, strict=True))
    assert following == sorted(following)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"cron": "0 0 30 2 *"}, "not a schedule"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "@daily", "timezone": "europe/berlin"}, "Europe/Berlin"),
        ({"timezone": "UTC"}, 'goes with "cron"'),
        ({"cron": "@daily", "kind": "service"}, "a batch job"),
    ],
)
def test_a_wrong_schedule_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        parse_jobs([{"name": "job", "command": ":", **spec}])


async def test_times_that_were_missed_count_as_one(cell, pool):
    await submit(cell, job={"cron": "* * * * *", "overlap": "replace"})
    assert (await cell.status()).run == 0
    for _ in range(2):
        await pipelines.fire_due(pool, utc("2100-01-01"))
    assert (await cell.status()).run == 1


async def test_a_pipeline_repeats_with_its_root_and_skips_while_any_step_runs(cell, pool):
    await submit(cell, root={"cron": "@hourly"}, step={"after": "root"})
    await fire(cell, pool)
    assert (await cell.row("step"))["held"]
    await finish(cell, "root")
    await fire(cell, pool)
    assert (await cell.status("root")).schedule.skipped_at
    await finish(cell, "step")

    await fire(cell, pool)
    await finish(cell, "root", exit_code=1)
    step = await cell.status("step")
    assert (step.run, step.state, step.reason) == (2, "failed", "dependency")


async def test_submitting_a_schedule_again_keeps_its_next_time(cell):
    await submit(cell, job={"cron": "@hourly"})
    await cell.db.execute("UPDATE recurrence SET next_at = $1", utc("2020-01-01"))
    [same], [changed] = [await submit(cell, job={"cron": "@hourly", "count": n}) for n in (1, 2)]
    assert (same.action, changed.action) == ("unchanged", "updated")
    assert (await cell.status()).schedule.next_at == utc("2020-01-01")


async def test_a_step_follows_one_schedule(cell):
    with pytest.raises(InputError, match="both"):
        await submit(cell, a={"cron": "@daily"}, b={"cron": "@daily"}, c={"after": ["a", "b"]})


async def test_a_failure_passes_down_a_chain_and_a_retry_reopens_it(cell):
    await submit(cell, a={}, other={}, b={"after": ["a", "other"]}, c={"after": "b"})
    await finish(cell, "a", exit_code=1)
    await upkeep.advance(cell.db)
    assert (await cell.status("c")).reason == "dependency"

    assert sorted(await jobs.retry(cell.db, (await cell.row("a"))["id"])) == ["a", "b", "c"]
    await finish(cell, "a")
    assert await cell.claim((await cell.row("b"))["id"], (0, 1)) == ["job_changed"]
    for name in ("other", "b", "c"):
        await finish(cell, name)
    assert (await cell.status("c")).state == "succeeded"


async def test_now_also_starts_the_steps_that_were_not_submitted_again(cell):
    await submit(cell, root={"cron": "@daily"}, step={"after": "root"})
    with pytest.raises(InputError, match="yet to run"):
        await submit(cell, now=True, step={"after": "root"})
    await submit(cell, now=True, root={"cron": "@daily"})
    assert (await cell.row("step"))["after_ids"] == [(await cell.row("root"))["id"]]


async def test_a_schedule_is_not_ended_by_accident(cell):
    await submit(cell, root={"cron": "@daily"}, step={"after": "root"})
    with pytest.raises(InputError, match="has a schedule"):
        await submit(cell, root={})
    await cell.submit({"name": "root", "command": ":"}, replace=True)
    assert not await cell.db.fetch("SELECT FROM recurrence")


async def test_an_earlier_run_cannot_be_retried(cell):
    first = await cell.job()
    await finish(cell, "job", exit_code=1)
    await cell.job()
    assert await jobs.retry(cell.db, first) == []
