"""`/metrics`, for Prometheus. They describe the cell, so every server gives the same.

Label values are states, verdicts and the names of schedulers that have run: never a job or a team.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from asyncpg import Record
from fastapi import APIRouter, Response
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from cellsched.cellstate.errors import UnavailableError
from cellsched.cellstate.records import Verdict
from cellsched.cellstate.store.cell import find_schedulers
from cellsched.cellstate.store.exclusions import summarize_exclusions
from cellsched.cellstate.store.samples import REJECTED, Sample, latest_sample
from cellsched.server.requests import Cell

router = APIRouter()

_RESOURCES = {"cpu": ("cores", 1000), "memory": ("bytes", 1), "gpu": ("devices", 1000)}
_COUNTERS = {
    "transactions": ("transactions", "Attempts at a job that made at least one claim."),
    "conflicted": ("conflicted_transactions", "Transactions that lost a claim to a race."),
    "placed": ("tasks_placed", "Claims accepted."),
    "evicted": ("tasks_evicted", "Victims that its claims evicted."),
    "repaired": ("claims_repaired", "Claims moved to another machine just before the commit."),
    "decide_seconds": ("decide_seconds", "Time spent in the policy and on repair."),
}


@router.get("/metrics", include_in_schema=False)
async def metrics(services: Cell) -> Response:
    if not (sample := await latest_sample(services.pool)):
        raise UnavailableError("The cell has not been sampled yet. Try again in a few seconds.")
    exclusions = await summarize_exclusions(services.pool)
    text = generate_latest(_Collector(sample, await find_schedulers(services.pool), exclusions))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Collector:
    sample: Sample
    schedulers: Mapping[str, Record]
    exclusions: Mapping[str, tuple[int, datetime]]

    def collect(self) -> Iterable[Metric]:
        return [*self._cell(), *self._collect_exclusions(), *self._replicas(), *self._work()]

    def _cell(self) -> Iterator[Metric]:
        levels, taken = self.sample.levels, self.sample.at.timestamp()
        machines = {state: levels[state] for state in ("ready", "away", "lost")}
        tasks = {state: levels[state] for state in ("pending", "starting", "running")}
        yield _gauge("sample_timestamp_seconds", "When the cell was last sampled.", taken)
        yield _gauges("machines", "Machines, by state.", "state", machines)
        yield _gauge("machines_draining", "Machines that are being drained.", levels["draining"])
        yield _gauge("jobs_active", "Jobs that have not ended.", levels["jobs"])
        yield _gauges("tasks", "Tasks of active jobs, by state.", "state", tasks)
        for name, (unit, scale) in _RESOURCES.items():
            capacity, used = levels[name] / scale, levels[f"{name}_used"] / scale
            yield _gauge(f"{name}_capacity_{unit}", "What ready and away machines have.", capacity)
            yield _gauge(f"{name}_used_{unit}", "What their tasks are charged.", used)

    def _collect_exclusions(self) -> Iterator[Metric]:
        job_counts = {name: job_count for name, (job_count, _) in self.exclusions.items()}
        expiries = {name: expiry.timestamp() for name, (_, expiry) in self.exclusions.items()}
        yield _gauges("machine_excluding_jobs", "Jobs that avoid it.", "machine", job_counts)
        yield _gauges(
            "machine_exclusion_expiry_timestamp_seconds", "The latest.", "machine", expiries
        )

    def _replicas(self) -> Iterator[Metric]:
        backlogs, known = self.sample.backlogs, self.schedulers
        waiting = {name: backlogs.get(name, 0) for name in known}
        replicas = {name: row["replicas"] for name, row in known.items()}
        errors = {name: row["errors"] for name, row in known.items()}
        # Any submitter can invent a scheduler's name, so those get no label.
        orphans = sum(backlogs.values()) - sum(waiting.values())
        yield _gauge("jobs_without_scheduler", "Waiting jobs whose scheduler is unknown.", orphans)
        yield _gauges("scheduler_waiting_jobs", "Jobs with pending tasks.", "scheduler", waiting)
        yield _gauges("scheduler_replicas", "Replicas heard from just now.", "scheduler", replicas)
        yield _gauges("scheduler_errors", "Errors of its recent replicas.", "scheduler", errors)

    def _work(self) -> Iterator[Metric]:
        counters = {
            key: CounterMetricFamily(f"cellsched_scheduler_{name}", meaning, labels=["scheduler"])
            for key, (name, meaning) in _COUNTERS.items()
        }
        rejected = CounterMetricFamily(
            "cellsched_scheduler_claims_rejected",
            "Claims not placed, by verdict.",
            labels=["scheduler", "reason"],
        )
        waits = SummaryMetricFamily(
            "cellsched_scheduler_wait_seconds",
            "Time from a job's submission to the first attempt at it.",
            labels=["scheduler"],
        )
        for name, totals in self.sample.totals.items():
            for key, counter in counters.items():
                counter.add_metric([name], totals.get(key, 0))
            for verdict in Verdict:
                if verdict is not Verdict.PLACED:
                    rejected.add_metric([name, verdict], totals.get(REJECTED + verdict, 0))
            waits.add_metric([name], int(totals.get("waits", 0)), totals.get("wait_seconds", 0))
        yield from (*counters.values(), rejected, waits)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"cellsched_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"cellsched_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
