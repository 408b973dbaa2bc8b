"""Without a grant, a priority above its band's default counts only within the team."""

import pytest

from cellsched.schedulers.queue import Queue
from cellsched.transactions import quotas
from tests.waiting import until


@pytest.mark.parametrize(
    ("victim_team", "victim_priority", "is_granted", "is_evicted"),
    [
        ("other", 100, False, False),
        ("other", 100, True, True),
        ("other", 99, False, True),
        ("own", 150, False, True),
        ("own", 199, False, False),
    ],
)
async def test_priority_199_evicts(cell, victim_team, victim_priority, is_granted, is_evicted):
    machine_id = await cell.machine(cpu=1)
    if is_granted:
        cell.administer(quotas.grant, "own", "batch", {})
    victim_id = await cell.job("victim", team=victim_team, priority=victim_priority)
    await cell.place(victim_id, (0, machine_id))
    job_id = await cell.job(team="own", priority=199)

    snapshot = await cell.load()
    assert len(snapshot.evictable(snapshot.jobs[job_id])) == is_evicted
    verdicts = await cell.claim(job_id, (0, machine_id), victims=[(victim_id, 0)])
    assert verdicts == ["placed" if is_evicted else "invalid"]


async def test_priority_ranks_within_the_team_and_teams_alternate(cell):
    priorities = {"a1": 100, "a2": 199, "a3": 150, "b1": 100, "b2": 100}
    for name, priority in priorities.items():
        await cell.job(name, team=name[0], priority=priority)
    queue = Queue()
    for job in (await cell.load()).jobs.values():
        queue.put(job)
    assert [job.name for job in queue.ready(0)] == ["a2", "b1", "a3", "b2", "a1"]


def test_team_evicts_its_own_work_and_not_another_teams(cluster):
    cluster.server(), cluster.scheduler(), cluster.fake_machines(1)
    own, other = (cluster.connect(cluster.token(team, team=team)) for team in ("own", "other"))
    job = {"simulate": "1h", "resources": {"cpu": 16}}
    for client in (own, other):
        client.submit(job | {"name": "first"})
        until(lambda client=client: client.status("first").tasks.running)
    own.submit(job | {"name": "urgent", "priority": 199, "count": 2})
    until(lambda: own.status("urgent").tasks.running)
    assert (own.status("urgent").priority, own.status("urgent").tasks.pending) == (199, 1)
    assert [task.reason for task in own.tasks("first") + other.tasks("first")] == [
        "preempted",
        None,
    ]
