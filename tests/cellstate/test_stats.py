from datetime import timedelta

import numpy as np

from cellsched.cellstate.stats import LedgerEntry, Room, packing, summarize, utilization
from cellsched.cellstate.store.cell import scheduler_stats


def test_the_formulas():
    ledger = [
        LedgerEntry(10, 10, 0, 3.0, wait_seconds=6.0, placed_seconds=9.0, repeats=3),
        LedgerEntry(10, 6, 4, 1.0, wait_seconds=6.0, placed_seconds=None),
        LedgerEntry(0, 0, 0, 1.0, wait_seconds=None, placed_seconds=None),
    ]
    stats = summarize(
        "s",
        ledger,
        replica_seconds=20,
        unplaced=1,
        utilization=utilization(Room(4, 4, 1, 1)),
        packing=0,
    )
    assert (stats.tasks_placed, stats.transactions, stats.conflicted) == (36, 4, 1)
    assert (stats.conflict_fraction, stats.conflict_rate, stats.claims_rejected) == (
        1 / 3,
        0.25,
        0.1,
    )
    assert (stats.busyness, stats.decide_seconds, stats.utilization) == (0.25, 1.0, 0.75)
    assert (stats.wait_seconds, stats.placed_seconds) == (3.0, 3.0)


def test_what_is_undefined_is_none():
    stats = summarize("s", [], replica_seconds=0, unplaced=0, utilization=None, packing=None)
    assert {value for value in vars(stats).values() if not isinstance(value, int)} == {"s", None}


def test_packing_counts_only_room_that_half_a_machine_fits_in():
    assert packing(Room(4, 8, np.array([4, 3, 3]), np.array([8, 8, 3]))) == 6 / 10


async def test_a_live_ledger_gives_each_scheduler_its_own_figures(cell):
    machine = await cell.machine(cpu=4)
    winner, loser = await cell.job("w", cpu=3), await cell.job("l", cpu=3, scheduler="other")
    stale = await cell.plan(loser, (0, machine))
    await cell.place(winner, (0, machine))
    await cell.commit(stale, "other")
    await cell.end(winner, 0)
    await cell.place(loser, (0, machine))

    batch, other = await scheduler_stats(cell.db, timedelta(hours=1))
    assert (batch.transactions, batch.conflicted, batch.tasks_placed) == (1, 0, 1)
    assert (other.transactions, other.conflict_fraction, other.claims_rejected) == (2, 1.0, 0.5)
    assert 0 < other.wait_seconds < other.placed_seconds
