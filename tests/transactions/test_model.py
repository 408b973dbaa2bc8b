"""The SQL commit and the model, fed the same random histories. A failure names its seed.

A snapshot follows along by deltas, and must equal a fresh load at every step.
"""

import os
from collections import Counter

import pytest

from cellsched.cellstate.delta import EVERY_PLACEMENT
from cellsched.cellstate.records import Verdict
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.store.deltas import DeltaReader
from cellsched.transactions.commit import announce_replica
from tests.cells import BareCell, contents
from tests.transactions.twins import Twins

STEPS = 400
SEEDS = int(os.environ.get("MODEL_SEEDS", "6"))


def tenants(snapshot):
    found = snapshot.placements
    return sorted(zip(found.job_id, found.index, found.machine_id, found.amounts(), strict=True))


@pytest.mark.timeout(200 * SEEDS)
async def test_sql_and_the_model_agree(new_database):
    seen = Counter()
    for seed in range(SEEDS):
        print(f"seed {seed}")
        cell = await BareCell.open(new_database())
        try:
            seen += await live_through_a_history(cell, seed)
        finally:
            await cell.close()
    wanted = {*Verdict, "evicted", "reservations", "planned victims", "gang restarted or failed"}
    assert set(seen) == wanted | {"fell_back"}, "the histories were too tame to show much"


async def live_through_a_history(cell, seed):
    twins, all_jobs = Twins(cell, seed), bool(seed % 2)
    # Planning each read afresh would take most of this test's time.
    observer = BareCell(cell.url)
    observer.db = await cell.connect()
    await observer.db.execute("SET plan_cache_mode = force_generic_plan")
    reader, copy = DeltaReader(observer.db, "batch", all_jobs), Snapshot()
    await announce_replica(cell.db, "0" * 32, "batch", "batch", 0, None, {})
    weights = {
        twins.commit_greedily: 24,
        twins.commit_by_policy: 4,
        twins.end: 9,
        twins.submit: 7,
        twins.estimate: 3,
        twins.register: 3,
        twins.stop_or_scale: 2,
        twins.administer: 1.5,
        twins.lose: 0.3,
    }
    for step in [twins.register] * 4 + twins.rng.choices([*weights], weights.values(), k=STEPS):
        await step()
        await twins.compare()
        assert not await observer.violations()
        wants_placements = twins.rng.random() < 0.3
        copy.apply(await reader.read(EVERY_PLACEMENT if wants_placements else 0))
        fresh = await observer.load(all_jobs=all_jobs)
        assert contents(copy) == contents(fresh)
        assert not wants_placements or tenants(copy) == tenants(fresh)
        assert all(each in tenants(fresh) for each in tenants(copy))
        assert {id: set(job.tasks) for id, job in copy.jobs.items() if job.tasks} == {
            id: waiting
            for id, job in twins.model.jobs.items()
            if job.scheduler == "batch" and not job.stopped
            if (waiting := set(range(job.count)) - job.finished - job.placements.keys())
            if not job.gang or len(waiting) == job.count
        }
    return twins.seen
