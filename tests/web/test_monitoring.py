"""Samples, collisions, the metrics and the alert rules."""

import re
import subprocess
from datetime import timedelta

from prometheus_client.parser import text_string_to_metric_families

from cellsched.cellstate.access import Role
from cellsched.cellstate.store.cell import scheduler_stats
from cellsched.cellstate.store.samples import latest_sample, read_history, work_between
from cellsched.cellstate.store.search import machine_loads
from cellsched.server.web.machine_map import draw_map
from cellsched.transactions import samples
from tests.commands import ROOT
from tests.waiting import until
from tests.web.browsers import program, request

HOUR = timedelta(hours=1)


async def race(cell, name):
    """Scheduler "slow" loses two claims of three to "quick"."""
    machine = await cell.machine(name, cpu=3, passive=True)
    job = {"simulate": "1h", "team": "private-team"}
    loser = await cell.job(f"private-{name}", count=3, scheduler="slow", **job)
    winner = await cell.job(f"private-{name}-2", cpu=2, scheduler="quick", **job)
    plan = await cell.plan(loser, *((index, machine) for index in range(3)))
    await cell.place(winner, (0, machine))
    verdicts = await cell.commit(plan, "slow", snapshot_age_seconds=60)
    assert verdicts == ["placed", "conflict", "conflict"]


async def let_pass(cell, time):
    for table in ("sample", "ledger", "collision", "change"):
        await cell.db.execute(f"UPDATE {table} SET at = at - $1::interval", time)


async def sample_after(cell, time):
    await let_pass(cell, time)
    await samples.take_sample(cell.db)
    return await latest_sample(cell.db)


async def test_samples_count_each_transaction_once_and_agree_with_the_ledger(cell):
    taken = [await sample_after(cell, HOUR)]
    for name in ("a", "b"):
        await race(cell, name)
        taken.append(await sample_after(cell, timedelta(minutes=1)))
    await samples.take_sample(cell.db)
    assert (await latest_sample(cell.db)).levels == taken[-1].levels

    _, stats = await scheduler_stats(cell.db, HOUR)
    work = work_between(taken[0], taken[2], "slow")
    assert work["transactions"] == stats.transactions == 2
    assert work["conflicted"] == stats.conflicted == 2
    assert work["placed"] == stats.tasks_placed == 2
    assert work["lost_to:quick"] == work["rejected:conflict"] == 4
    assert work_between(taken[1], taken[2], "slow")["lost_to:quick"] == 2
    assert taken[2].levels["cpu_used"] == 6000
    assert taken[2].backlogs == {"slow": 2}


async def test_old_samples_are_thinned_and_a_week_still_reads(cell):
    await samples.take_sample(cell.db)
    await cell.db.execute("""
        INSERT INTO sample SELECT moment, '{}', '{}', '{}'
        FROM sample, generate_series(at - interval '8 days', at - interval '5 s', '5 s') AS moment
        WHERE moment > at - interval '3 hours' OR date_part('second', moment) = 0
    """)
    await samples.prune(cell.db)
    fine, coarse = 2 * HOUR / samples.PERIOD, (samples.KEPT - 2 * HOUR) / samples.COARSE_PERIOD
    assert abs(await cell.db.fetchval("SELECT count(*) FROM sample") - fine - coarse) <= 2
    assert 84 <= len(await read_history(cell.db, samples.KEPT, 2 * HOUR)) <= 86


async def test_a_large_map_has_a_square_for_every_machine(cell):
    await race(cell, "full")
    await cell.lose(await cell.machine("lost"))
    await cell.machine("spare")
    drawn = draw_map(await machine_loads(cell.db) * 250, "cpu")
    assert drawn.counts == {"load-5": 250, "absent": 250, "load-0": 250}
    squares = ["".join(block.paths.values()).split("M")[1:] for block in drawn.blocks]
    assert [len(set(each)) for each in squares] == [100] * 7 + [50]


async def test_promtool_accepts_the_metrics_and_the_rules(cell, served):
    await race(cell, "private-machine")
    await cell.job("stray", scheduler="private-invention")
    url, token = f"{served.url}/metrics", served.token("prometheus", role=Role.READ_ONLY)
    assert request(url).status == 401
    assert request(url, Authorization=f"Bearer {served.agent_token}").status == 403

    def scrape():
        text = request(url, Authorization=f"Bearer {token}").text
        return 'rejected_total{reason="conflict",scheduler="slow"} 2.0' in text and text

    text = until(scrape)
    assert "cellsched_cpu_used_cores 3.0" in text
    assert "private" not in text
    rules = ROOT / "examples/alerts.yml"
    families = {each.name for each in text_string_to_metric_families(text)}
    used = set(re.findall(r"(cellsched_\w+?)(?:_total)?\b", rules.read_text()))
    assert used <= families
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert not [name for name in families if f"`{name.removeprefix('cellsched_')}" not in manual]

    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)
    subprocess.run([program("promtool"), "check", "rules", "--lint-fatal", rules], check=True)
