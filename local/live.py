"""`compare --live`: an experiment's scenario, in real time, on a throwaway cell."""

import asyncio
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from statistics import fmean
from typing import Any

import uvloop

from cellsched.cellstate.bands import PRIORITY_MAX
from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.records import Transaction
from cellsched.cellstate.settings import LocalAddress
from cellsched.cellstate.shape import Shape
from cellsched.cellstate.store import cell as reads
from cellsched.cellstate.store.admin import admin_transaction
from cellsched.cellstate.store.database import Pool, create_pool
from cellsched.cellstate.store.jobs import find_job
from cellsched.cellstate.validation import SECONDS_MAX
from cellsched.cellstate.wire import Hello
from cellsched.client import Client
from cellsched.lab.experiment import Experiment, TaskFailureSpec
from cellsched.lab.measurement import JobSamples, Measurement
from cellsched.lab.runner import Run
from cellsched.lab.scenario import Failure, Scenario, stream
from cellsched.lab.sweep import Sweep
from cellsched.local.control import Options, throwaway_cell
from cellsched.local.fake import FakeHost
from cellsched.local.process import Process
from cellsched.transactions import machines, quotas
from cellsched.transactions.commit import commit

_SETUP_SECONDS = 7
_READY_SECONDS = 300
_SAMPLES = 20
_SIMULATION_ONLY_KEYS = {*TaskFailureSpec.model_fields, "retries"}
_JOB_TIMES = """
SELECT job.scheduler, date_part('epoch', now() - submitted_at) AS age_seconds,
       min(ledger.wait_seconds) AS wait_seconds, min(ledger.placed_seconds) AS placed_seconds
FROM job LEFT JOIN ledger ON ledger.job_id = job.id
WHERE submitted_at > now() - $1::interval GROUP BY job.id
"""
_CLAIM_COUNTS = (
    "SELECT scheduler, sum(claims) FROM ledger WHERE at > now() - $1::interval GROUP BY 1"
)


def estimate_seconds(sweep: Sweep) -> float:
    """Raises if the sweep cannot be run live."""
    experiments = [point.experiment for point in sweep.points]
    if any(each.architecture != "omega" for each in experiments):
        raise InputError('A live cell is always shared-state. Use "architecture: omega".')
    for each in experiments:
        workloads = each.workloads.values()
        if each.teams or any(w.team != "default" or getattr(w, "usage", 1) < 1 for w in workloads):
            raise InputError(
                'A live run has one team, and reclaims nothing. Remove "teams", "team" and "usage".'
            )
        used_keys = {key for spec in each.list_failure_specs() for key in spec.model_fields_set}
        if keys := sorted(used_keys & _SIMULATION_ONLY_KEYS):
            names = ", ".join(f'"{key}"' for key in keys)
            raise InputError(f"A live run injects no task failures. Remove {names}, or --live.")
    if not all(each.duration for each in experiments):
        raise InputError("A live run takes its duration in real time. Give --duration.")
    return sum(each.seeds * ((each.duration or 0) + _SETUP_SECONDS) for each in experiments)


def run_live(runs: list[Run]) -> Iterator[list[Measurement]]:
    """One after another, since runs that shared the host would slow each other."""
    for experiment, inputs, seed in runs:
        scenario = Scenario.draw(experiment, inputs, seed)
        if any(job.team for trace in inputs.traces.values() for job in trace.jobs):
            raise InputError('A live run has one team. Remove the "team" column from the trace.')
        with ExitStack() as stack:
            home, address = stack.enter_context(throwaway_cell(Options()))
            env = os.environ | {"CELLSCHED_DATABASE_URL": address.database_url}
            with admin_transaction(address.database_url) as connection:
                quotas.set_pool(connection, experiment.cell.pool)
            processes = [
                Process(
                    f"lab-{n}",
                    [sys.executable, "-m", "cellsched.local.paced", given],
                    home.logs,
                    env,
                    cwd=os.getcwd(),
                )
                for n, given in enumerate(_replicas(experiment, seed))
            ]
            for process in processes:
                stack.callback(process.stop)
                process.start()
            client = stack.enter_context(Client(address.url, address.token))
            measurements = uvloop.run(_LiveRun(scenario, address, client).run())
            for process in processes:
                if not process.is_running():
                    raise CellError(f"A scheduler died: {process.last_words()}")
        yield measurements


def _live_name(experiment: Experiment, scheduler: str) -> str:
    """Apart from the cell's own `batch` and `service`."""
    return f"lab-{list(experiment.schedulers).index(scheduler)}"


def _replicas(experiment: Experiment, seed: int) -> Iterator[str]:
    modes = {
        "conflicts": experiment.conflicts,
        "commit": experiment.commit,
        "reservations": experiment.reservations,
        "techniques": [
            getattr(experiment, key) for key in ("sample", "home_bias", "repair", "fallbacks")
        ],
    }
    for name, spec in experiment.schedulers.items():
        for replica in range(spec.replicas):
            own = {
                "name": _live_name(experiment, name),
                "seed": int(stream(seed, name, replica).integers(2**62)),
            }
            yield json.dumps(vars(spec) | modes | own)


def _job(name: str, scheduler: str, tasks: int, seconds: float, shape: Shape) -> dict[str, Any]:
    resources: dict[str, object] = {"cpu": f"{shape.cpu_millis}m", "gpu": f"{shape.gpu_millis}m"}
    for counter, amount in (("memory", shape.memory_bytes), *shape.counters, *shape.pooled):
        if not counter.startswith("port:"):
            resources[counter] = f"{amount}B" if counter in ("memory", "disk") else amount
    return {
        "name": name,
        "scheduler": scheduler,
        "count": tasks,
        "simulate": f"{min(seconds, SECONDS_MAX):.6f}s",
        "resources": resources,
        "constraints": dict(shape.constraints),
    }


def _traits(traits: Mapping[str, Any]) -> dict[str, Any]:
    """Simulated tasks need no grace."""
    timeout = traits.get("timeout_seconds")
    return (
        {
            key: traits[key]
            for key in ("priority", "gang", "spread", "hints", "labels")
            if key in traits
        }
        | {key: dict(traits.get(key, ())) for key in ("prefer", "max_per")}
        | {"timeout": f"{timeout:.6f}s" if timeout else None, "grace": "0s"}
    )


def _collect_job_samples(jobs: Sequence[Any]) -> dict[str, JobSamples]:
    return {
        metric: JobSamples(
            [job[metric] for job in jobs if job[metric] is not None],
            [job["age_seconds"] for job in jobs if job[metric] is None],
        )
        for metric in ("wait_seconds", "placed_seconds")
    }


class _LiveRun:
    def __init__(self, scenario: Scenario, address: LocalAddress, client: Client) -> None:
        self._scenario, self._experiment = scenario, scenario.experiment
        self._address, self._client = address, client
        self._hellos = [
            Hello(
                f"m{m.id}" if m.name == "local" else m.name,
                "fake",
                m.cpu_millis,
                m.memory_bytes,
                dict(m.labels),
                fake=True,
                counters=dict(m.counters),
            )
            for m in scenario.machines
        ]
        self._replicas = {
            _live_name(self._experiment, name): spec.replicas
            for name, spec in self._experiment.schedulers.items()
        }
        self._links: dict[int, asyncio.Task[None]] = {}

    async def run(self) -> list[Measurement]:
        pool = await create_pool(self._address.database_url, size=2)
        try:
            await self._prepare(pool)
            self._began = asyncio.get_running_loop().time()
            failures = [
                asyncio.create_task(self._fail(pool, each)) for each in self._scenario.failures
            ]
            _, measurements = await asyncio.gather(self._submit(), self._measure(pool))
            for task in (*failures, *self._links.values()):
                task.cancel()
        finally:
            pool.terminate()
        return measurements

    async def _until(self, seconds: float) -> None:
        await asyncio.sleep(self._began + seconds - asyncio.get_running_loop().time())

    def _connect(self, machine: int) -> None:
        host = FakeHost([self._address.url], self._address.agent_token, self._hellos[machine])
        self._links[machine] = asyncio.create_task(host.link.run())

    async def _prepare(self, pool: Pool) -> None:
        """Machines, with the residents just where the simulator has them, and then schedulers."""
        self._ids = [id or 0 for id in await machines.register(pool, self._hellos)]
        alike = defaultdict(list)
        for machine, shape, seconds, devices in self._scenario.residents:
            bits = sum(1 << device for device in devices)
            alike[shape._replace(constraints=()), seconds, bits].append(self._ids[machine])
        for number, ((shape, seconds, bits), ids) in enumerate(alike.items()):
            job = _job(f"resident-{number}", "residents", len(ids), seconds, shape)
            self._client.submit(job | {"priority": PRIORITY_MAX})  # nothing evicts a resident
            row = await find_job(pool, "default", f"resident-{number}")
            claims = Transaction(row["id"], 1, list(range(len(ids))), ids, [0] * len(ids))
            claims.gpus = [bits] * len(ids)
            await commit(pool, "residents", [claims])

        since = await pool.fetchval("SELECT now()")
        for machine in range(len(self._hellos)):
            self._connect(machine)
        for _ in range(_READY_SECONDS * 10):
            known = {each.name: each.replicas for each in await reads.list_schedulers(pool)}
            heard = await reads.count_heard_from(pool, since, [])
            if self._replicas.items() <= known.items() and heard >= len(self._hellos):
                return await asyncio.sleep(0.5)  # for the replicas to learn of each other
            await asyncio.sleep(0.1)
        raise CellError("The live cell did not become ready. Try fewer machines or replicas.")

    async def _submit(self) -> None:
        due = []
        arrivals = [each for each in self._scenario.arrivals if each.at < self._scenario.horizon]
        for number, (at, scheduler, tasks, seconds, shape, traits, *_) in enumerate(arrivals):
            job = _job(
                f"job-{number}", _live_name(self._experiment, scheduler), tasks, seconds, shape
            )
            due.append(job | _traits(traits))
            await self._until(at)
            following = arrivals[number + 1].at if number + 1 < len(arrivals) else float("inf")
            if len(due) == 1000 or self._began + following > asyncio.get_running_loop().time():
                await asyncio.to_thread(self._client.submit_many, due)
                due = []

    async def _fail(self, pool: Pool, failure: Failure) -> None:
        await self._until(failure.at)
        if link := self._links.pop(failure.machine, None):
            link.cancel()
            await machines.declare_lost(pool, [self._ids[failure.machine]])
            await self._until(failure.at + failure.seconds)
            self._connect(failure.machine)

    async def _measure(self, pool: Pool) -> list[Measurement]:
        start, end = self._experiment.warmup, self._scenario.horizon
        samples = []
        for sample in range(_SAMPLES):
            await self._until(start + (end - start) * (sample + 0.5) / _SAMPLES)
            samples.append(await reads.cell_figures(pool, only_fake=True))
        utilization, packing = (
            fmean(known) if (known := [v for v in values if v is not None]) else None
            for values in zip(*samples, strict=True)
        )
        await self._until(end)
        for each in await reads.list_schedulers(pool):
            if each.last_error:
                raise InputError(
                    f"A policy failed: {each.last_error}. Try `cellsched scheduler test`."
                )
        window = timedelta(seconds=end - start)
        # One transaction, so that every query sees the same ledger and the same now().
        async with (
            pool.acquire() as connection,
            connection.transaction(isolation="repeatable_read"),
        ):
            found = await reads.scheduler_stats(connection, window, self._replicas)
            claim_counts = {row[0]: row[1] for row in await connection.fetch(_CLAIM_COUNTS, window)}
            jobs = await connection.fetch(_JOB_TIMES, window)
        stats = {each.scheduler: each for each in found}
        return [
            Measurement.from_samples(
                replace(
                    own := stats[_live_name(self._experiment, name)],
                    scheduler=name,
                    utilization=utilization,
                    packing=packing,
                    # The ledger has the time that was charged, which is real only if measured.
                    decide_seconds=None
                    if spec.job_time is not None or spec.task_time
                    else own.decide_seconds,
                ),
                claim_counts.get(own.scheduler, 0),
                _collect_job_samples([job for job in jobs if job["scheduler"] == own.scheduler]),
            )
            for name, spec in self._experiment.schedulers.items()
        ]
