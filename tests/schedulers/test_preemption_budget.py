from dataclasses import replace

import numpy as np

from cellsched.cellstate.placements import Placements
from cellsched.cellstate.snapshot import Snapshot
from cellsched.schedulers import Context, Scheduler
from tests.snapshots import delta, job, machine


class Indifferent(Scheduler):
    def score(self, job, machines):
        return 0


def test_a_policy_that_has_spent_its_budget_still_preempts_for_one_task():
    urgent_job = job(1, count=2, cpu=4, priority=150)
    # The lowest priority alone frees too little, so a second priority must be tried too.
    victims = [(job(2, cpu=1, priority=0), 1), (job(3, cpu=3, priority=100), 1)]
    victims += [(job(4, cpu=4, priority=101), 2)]
    placements = Placements.from_rows(
        Placements.row(victim, 0, machine_id, 0.0, victim.shape.needs())
        for victim, machine_id in victims
    )
    cell = Snapshot()
    full_cell = delta([machine(1), machine(2)], [urgent_job], {1: 4, 2: 4})
    cell.apply(replace(full_cell, placements=placements))

    context = Context(0.0, np.random.default_rng(0), seconds_left=lambda: 0)
    Indifferent().schedule([urgent_job], cell, context)
    plan = [(each.machine_ids, sorted(each.victims)) for each in cell.take_plan()]
    assert plan == [([1], [(2, 0), (3, 0)])]
