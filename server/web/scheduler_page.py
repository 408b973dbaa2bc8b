"""The page of schedulers, side by side."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise

from asyncpg import Record
from fastapi import APIRouter, Request, Response

from cellsched.cellstate.stats import LedgerEntry, summarize
from cellsched.cellstate.store.cell import find_schedulers
from cellsched.cellstate.store.samples import (
    COLLISIONS_KEPT,
    LOST_TO,
    REJECTED,
    most_contested,
    work_between,
)
from cellsched.cellstate.views import SchedulerStats
from cellsched.server.requests import Cell
from cellsched.server.web.charts import Chart, History, Window
from cellsched.server.web.rendering import duration, number, percent, render

router = APIRouter()

_SCHEDULERS_MAX = 20
_RANKED = 8
_STEPS_PER_POINT = 4
"""One step alone may hold only a few transactions, whose ratios are noise."""


@dataclass(frozen=True)
class _Scheduler:
    name: str
    replicas: Record | None
    work: Counter[str]
    stats: SchedulerStats
    steps: list[SchedulerStats]
    """One for each sample."""


@router.get("/schedulers")
async def schedulers_page(request: Request, services: Cell, window: Window = "5m") -> Response:
    pool = services.pool
    history, known = await History.read(pool, window), await find_schedulers(pool)
    ran = known.keys() | {name for each in history.samples for name in each.totals}
    awaited = history.samples[-1].backlogs.keys() - ran if history.samples else set()
    names = [*sorted(ran), *sorted(awaited)]
    schedulers = [_follow(name, known.get(name), history) for name in names[:_SCHEDULERS_MAX]]

    def chart(figure: str, label: Callable[[float], str], top_min: float) -> Chart:
        series = {each.name: [getattr(step, figure) for step in each.steps] for each in schedulers}
        return history.chart(series, label, top_min)

    contested_for = min(history.length, COLLISIONS_KEPT)
    return render(
        request,
        "schedulers",
        window=window,
        schedulers=schedulers,
        unlisted=len(names) - len(schedulers),
        conflicts=chart("conflict_fraction", number, top_min=0.1),
        busyness=chart("busyness", percent, top_min=0.1),
        wait=chart("wait_seconds", duration, top_min=0.01),
        backlog=chart("unplaced", number, top_min=4),
        colours={name: f"series-{place % 8}" for place, name in enumerate(names)},
        races=_ranked(schedulers, LOST_TO),
        rejections=_ranked(schedulers, REJECTED),
        contested=await most_contested(pool, datetime.now(UTC) - contested_for, _RANKED),
        contested_seconds=contested_for.total_seconds(),
    )


def _ranked(schedulers: list[_Scheduler], prefix: str) -> list[tuple[int, str, str]]:
    rows = [
        (claims, each.name, key.removeprefix(prefix))
        for each in schedulers
        for key, claims in each.work.items()
        if key.startswith(prefix)
    ]
    return sorted(rows, reverse=True)[:_RANKED]


def _follow(name: str, replicas: Record | None, history: History) -> _Scheduler:
    samples, work, steps = history.samples, Counter[str](), []
    recent = deque[Counter[str]](maxlen=_STEPS_PER_POINT)
    for earlier, later in pairwise(samples[:1] + samples):
        recent.append(work_between(earlier, later, name))
        work += recent[-1]
        steps.append(_stats(name, sum(recent, Counter[str]()), later.backlogs.get(name, 0)))
    backlog = steps[-1].unplaced if steps else 0
    return _Scheduler(name, replicas, work, _stats(name, work, backlog), steps)


def _stats(name: str, work: Counter[str], backlog: int) -> SchedulerStats:
    """From the shortest ledger with the same conflict fraction, busyness and wait."""
    clean = LedgerEntry(1, 1, 0, decide_seconds=0, wait_seconds=None, placed_seconds=None)
    times = {key: work[key] for key in ("decide_seconds", "wait_seconds")}
    ledger = [
        clean._replace(repeats=work["transactions"] - work["conflicted"]),
        clean._replace(repeats=work["conflicted"], conflicts=1),
        clean._replace(repeats=work["waits"], claims=0, **times),
    ]
    seconds = work["replica_seconds"]
    return summarize(
        name, ledger, replica_seconds=seconds, unplaced=backlog, utilization=None, packing=None
    )
