"""A policy tried on a live cell, without committing.

A shadow plans each new job of another scheduler once, as if that scheduler had not placed it. The
commit model then judges the plan against the cell as it has become, and only the ledger is written.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import structlog

from cellsched.cellstate.delta import Delta
from cellsched.cellstate.records import Job, Transaction, Verdict
from cellsched.cellstate.store.database import Connection
from cellsched.cellstate.store.deltas import TASKS_SHOWN_MAX, DeltaReader
from cellsched.cellstate.words import some_of
from cellsched.schedulers.policy import Scheduler
from cellsched.schedulers.runtime import Runtime, Settings
from cellsched.transactions.commit import record_shadow
from cellsched.transactions.model import ModelCell, ModelJob, ModelMachine

log = structlog.get_logger()


class Shadow(Runtime):
    def __init__(self, policy: Scheduler, settings: Settings, of: str) -> None:
        super().__init__(policy, settings)
        self.follows, self.reads_all_jobs = of, True
        self._started_at = time.time()
        self._open: dict[int, Job] = {}
        """The jobs still to be planned, as they really are."""
        self._done: set[int] = set()

    async def take_turn(self, connection: Connection, reader: DeltaReader) -> bool:
        read_at = time.time()
        self._sync(await reader.read())
        with self._as_if_unplaced():
            plan = [each for each in self.planner.plan() if not each.reservation]
        if not plan:
            return self.planner.cut_short
        jobs = [self._open[each.job_id] for each in plan]
        self._sync(await reader.read())
        with self._as_if_unplaced():
            outcomes = self._judge(plan, jobs)

        for each, job in zip(plan, jobs, strict=True):
            names = self.planner.cell.with_ids(each.machine_ids).name.tolist()
            log.info("would place", job=job.name, team=job.team, machines=some_of(names, 20))
        waits = [max(read_at - job.submitted_at, 0) for job in jobs]
        age = time.time() - read_at
        await record_shadow(connection, self.settings.name, plan, outcomes, waits, age)
        active = [self._open.pop(job.id) for job in jobs if job.id in self._open]
        self._done.update(job.id for job in active)
        self._sync(Delta(job_ids=[job.id for job in active], jobs=active))
        # No room was really taken, so nothing may stay blocked on it.
        self.planner.wake(self.planner.cell.machines)
        return True

    def _sync(self, delta: Delta) -> None:
        named = {*self._open, *self._done} if delta.complete else set(delta.job_ids)
        for job_id in named - {job.id for job in delta.jobs}:
            self._open.pop(job_id, None)
            self._done.discard(job_id)
        self.planner.sync(replace(delta, jobs=[self._as_seen(job) for job in delta.jobs]))

    def _as_seen(self, job: Job) -> Job:
        is_new = job.submitted_at >= self._started_at or job.pending or job.id in self._open
        if job.scheduler != self.follows or job.id in self._done or not is_new:
            return replace(job, tasks=())
        self._open[job.id] = job
        tasks = range(job.count)[:TASKS_SHOWN_MAX]
        return replace(job, tasks=tasks, pending=job.count, machine_ids=())

    @contextmanager
    def _as_if_unplaced(self) -> Iterator[None]:
        cell = self.planner.cell
        real = [(cell.with_ids(j.machine_ids).rows.tolist(), j.shape) for j in self._open.values()]
        for rows, shape in real:
            cell.machines.table.adjust(rows, shape.needs(), 1)
        yield
        for rows, shape in real:
            cell.machines.table.adjust(rows, shape.needs(), -1)

    def _judge(self, plan: list[Transaction], jobs: list[Job]) -> list[list[Verdict]]:
        claimed = self.planner.cell.with_ids([id for each in plan for id in each.machine_ids])
        table, model = claimed.table, ModelCell()
        names = {name for job in jobs for name in job.shape.needs(table.devices)}
        for row in claimed.rows.tolist():
            id, _, cpu, memory, labels, fake, counters, capabilities = table.machines[row]
            version = int(table.version[row])
            machine = ModelMachine(
                cpu, memory, labels, counters, fake, version=version, capabilities=capabilities
            )
            machine.charge(
                {name: machine.free(name) - int(table.free(name)[row]) for name in names}
            )
            model.machines[id] = machine
        model.jobs = {job.id: ModelJob.of(job) for job in jobs}
        return model.commit(self.follows, plan, mode=self.settings.commit)
