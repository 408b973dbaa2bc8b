"""A plan that takes several calls, against the model, which commits it in one."""

import random
from collections import Counter

import pytest

from cellsched.cellstate.records import Transaction, Verdict
from cellsched.cellstate.shape import Shape
from cellsched.transactions.commit import CLAIMS_PER_CALL, commit
from cellsched.transactions.model import ModelCell, ModelJob, ModelMachine
from tests.cells import GI

SLOT_COUNT = 60


@pytest.mark.parametrize("seed", range(4))
async def test_large_plan_that_loses_races_gets_the_models_verdicts(cell, seed):
    generator, model = random.Random(seed), ModelCell()

    async def add_machine(name):
        machine_id = await cell.machine(name, cpu=SLOT_COUNT, memory=SLOT_COUNT)
        model.machines[machine_id] = ModelMachine(SLOT_COUNT * 1000, SLOT_COUNT * GI, {}, {})
        return machine_id

    async def plan_job(machine_ids, fallbacks):
        count = len(machine_ids)
        job_id = await cell.job(f"job-{len(model.jobs)}", count=count)
        model.jobs[job_id] = ModelJob("batch", Shape.of(1000, GI), count)
        versions = [model.machines[machine_id].version for machine_id in machine_ids]
        return Transaction(job_id, 1, [*range(count)], machine_ids, versions, fallbacks=fallbacks)

    async def commit_to_both(plan):
        verdicts = await commit(cell.db, "batch", plan)
        assert verdicts == model.commit("batch", plan)
        return Counter(verdict for job_verdicts in verdicts for verdict in job_verdicts)

    claimed_ids = [await add_machine(f"claimed-{index}") for index in range(20)]
    spare_ids = [await add_machine(f"spare-{index}") for index in range(3)]
    slots = generator.sample(claimed_ids * SLOT_COUNT, len(claimed_ids) * SLOT_COUNT)
    assert len(slots) > 2 * CLAIMS_PER_CALL
    plan = []
    while slots:
        count = generator.randint(20, 90)
        fallbacks = generator.sample(spare_ids, generator.randint(0, 3))
        plan.append(await plan_job(slots[:count], fallbacks))
        del slots[:count]

    # A rival fills two machines, and a part of three others, after the plan's snapshot.
    rival_counts = zip(generator.sample(claimed_ids, 5), (60, 60, 55, 30, 1), strict=True)
    rival_slots = [machine_id for machine_id, count in rival_counts for _ in range(count)]
    await commit_to_both([await plan_job(rival_slots, [])])

    assert set(await commit_to_both(plan)) == {Verdict.PLACED, Verdict.CONFLICT}
    assert any(transaction.repaired for transaction in plan)
    rows = await cell.db.fetch("SELECT job_id, index, machine_id FROM placement")
    assert set(map(tuple, rows)) == {
        (job_id, index, machine_id)
        for job_id, job in model.jobs.items()
        for index, machine_id in job.placements.items()
    }
