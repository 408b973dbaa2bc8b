"""A database and the commit model, and random steps that are taken on both."""

import random
import time
from collections import Counter

import numpy as np

from cellsched.cellstate.bands import BANDS
from cellsched.cellstate.quotas import NEW_TEAM, POOL, Quotas, Team
from cellsched.cellstate.records import Commit, Conflicts, Reservation, Transaction, Verdict
from cellsched.cellstate.shape import Shape, gpu_counters
from cellsched.schedulers import Context
from cellsched.schedulers.loader import load_policy
from cellsched.schedulers.policy import ask
from cellsched.transactions import jobs, quotas
from cellsched.transactions.commit import commit
from cellsched.transactions.model import ModelCell, ModelJob, ModelMachine
from tests.cells import GI

HOUR = 3600


class Twins:
    def __init__(self, cell, seed):
        self.cell, self.rng, self.seen = cell, random.Random(seed), Counter()
        self.model = ModelCell(quotas=Quotas({}, {"default": Team()}, NEW_TEAM), now=time.time())
        self.limits, self.asks, self.grants = {}, {}, {("default", "batch")}
        self.broken_gangs = {}  # why their members have ended

    def sometimes(self, chance, value, otherwise=None):
        return value if self.rng.random() < chance else otherwise

    def active_jobs(self):
        def is_over(job):
            return not job.placements and job.finished >= set(range(job.count))

        return [id for id, job in self.model.jobs.items() if not job.stopped and not is_over(job)]

    def live_tasks(self):
        return [(id, index) for id, job in self.model.jobs.items() for index in job.placements]

    async def register(self):
        rng = self.rng
        cpu, memory, fake = rng.randint(3, 9), rng.randint(3, 9), rng.random() < 0.05
        labels = rng.choice([{}, {"zone": "a"}, {"zone": "b"}])
        gpus, counters = (
            rng.choice([0, 1, 2, 2]),
            self.sometimes(0.7, {"fpga": rng.randint(1, 3)}, {}),
        )
        name = f"m{rng.randrange(4)}"
        id = await self.cell.machine(name, cpu, memory, fake, False, gpus, counters, **labels)
        machine = self.model.machines.setdefault(id, ModelMachine(0, 0, {}, {}, version=0))
        machine.cpu_millis, machine.memory_bytes = cpu * 1000, memory * GI
        machine.labels, machine.fake, machine.ready = labels, fake, True
        machine.counters = counters | gpu_counters(range(gpus))
        machine.version += 1

    async def lose(self):
        id, machine = self.rng.choice(list(self.model.machines.items()))
        await self.cell.lose(id)
        machine.version += machine.ready
        machine.ready = False
        for job_id, index in self.live_tasks():
            if self.model.jobs[job_id].placements[index] == id:
                self.release(job_id, index, "lost")

    async def submit(self):
        rng, sometimes = self.rng, self.sometimes
        cpu, memory, count = rng.randint(1, 3), rng.randint(1, 3), rng.randint(1, 5)
        constraints = sometimes(0.2, {"zone": rng.choice([["a"], ["a", "b"]])}, {})
        scheduler, simulated = sometimes(0.05, "other", "batch"), rng.random() < 0.05
        priority = rng.choice([0, 100, 100, 150, 200, 250, 300])
        team, gang = sometimes(0.25, "b", "default"), rng.random() < 0.3
        max_per = sometimes(0.25, rng.choice([{"machine": 1}, {"zone": 1}, {"machine": 2}]), {})
        timeout = sometimes(0.4, rng.choice([HOUR // 2, 2 * HOUR]))
        asks = sometimes(0.25, {"gpu": rng.choice([400, 600, 1000, 2000])}, {})
        asks |= sometimes(0.2, {"fpga": 1}, {}) | sometimes(0.15, {"licence": 1}, {})
        ports = sometimes(0.15, {"http": 80}, {})
        id = await self.cell.job(
            f"j{len(self.model.jobs)}",
            cpu,
            memory,
            asks | ({"gpu": f"{asks['gpu']}m"} if "gpu" in asks else {}),
            team,
            count=count,
            scheduler=scheduler,
            constraints=constraints,
            priority=priority,
            gang=gang,
            max_per=max_per,
            ports=ports,
            timeout=timeout and f"{timeout}s",
            **({"simulate": "1s"} if simulated else {}),
        )
        self.asks[id] = asks | ({"port:80": 1} if ports else {})
        sizes, pooled = (cpu * 1000, memory * GI), self.model.quotas.pooled
        shape = Shape.of(*sizes, constraints, simulated, priority, self.asks[id], pooled)
        is_granted = priority >= 200 or (team, BANDS[priority // 100]) in self.grants
        boost = 0 if is_granted else priority % 100
        rules = priority - boost, team, gang, tuple(max_per.items()), timeout or float("inf")
        self.model.jobs[id] = ModelJob(scheduler, shape, count, *rules, priority_boost=boost)

    async def stop_or_scale(self):
        if active := self.active_jobs():
            job = self.model.jobs[id := self.rng.choice(active)]
            job.version += 1
            self.model.reservations.pop(id, None)
            if job.gang or self.rng.random() < 0.4:
                job.stopped = True
                await jobs.stop(self.cell.db, id)
            else:
                job.count = self.rng.randint(1, 8)
                await jobs.scale(self.cell.db, id, job.count)

    async def end(self):
        live = self.live_tasks()
        for id, index in self.rng.sample(live, min(len(live), 2)):
            reason = self.rng.choice([None, None, "error", "lost", "stopped"])
            if self.rng.random() < 0.5:
                await self.cell.report(id, index)
            await self.cell.end(id, index, reason=reason)
            query = (
                "SELECT reason FROM history WHERE (job_id, index) = ($1, $2) ORDER BY attempt DESC"
            )
            self.release(id, index, await self.cell.db.fetchval(query, id, index))

    def release(self, id, index, reason):
        job = self.model.jobs[id]
        self.model.release(id, [index], finished=reason in (None, "error"))
        if job.gang and reason:
            self.broken_gangs.setdefault(id, set()).add(reason)
        if id in self.broken_gangs and not job.placements and not job.stopped:
            self.seen["gang restarted or failed"] += 1
            causes = self.broken_gangs.pop(id)
            has_failed = "error" in causes and not causes & {"lost", "preempted"}
            job.finished = set(range(job.count)) if has_failed else set()

    async def estimate(self):
        if live := self.live_tasks():
            task, cpu, memory = self.rng.choice(live), *self.rng.choices([0, 0.5, 1, 9], k=2)
            await self.cell.estimate(*task, cpu, memory)
            self.model.estimate(task, int(cpu * 1000), int(memory * GI))

    async def administer(self):
        rng, model = self.rng, self.model
        team, band = rng.choice(["default", "b", "b"]), rng.choice(BANDS)
        bands = set(model.quotas.team(team).bands)
        if (action := rng.random()) < 0.15:
            self.cell.administer(quotas.revoke, team, band)
            self.grants.discard((team, band))
            model.quotas.teams[team] = Team(bands=bands - {band})
            self.end_reservations(
                lambda job: (job.team, BANDS[job.priority // 100]) == (team, band)
            )
            return
        if action < 0.5:
            key, limits = POOL, {rng.choice(["licence", "fpga"]): rng.choice([None, 1, 2, 3])}
            self.cell.administer(quotas.set_pool, limits)
        else:
            key, limits = (team, band), {rng.choice(["cpu", "gpu"]): rng.choice([None, 2000, 5000])}
            self.cell.administer(quotas.grant, team, band, limits)
            self.grants.add((team, band))
            model.quotas.teams[team] = Team(bands=bands | {band})
        self.end_reservations(lambda job: key[0] in (job.team, "*"))
        limits = self.limits.get(key, {}) | limits
        self.limits[key] = {name: most for name, most in limits.items() if most is not None}
        model.quotas.free = {key: dict(each) for key, each in self.limits.items() if each}
        for id, job in model.jobs.items():
            job.charges = {index: job.charge_of(index) for index in job.placements}
            split = Shape.of(0, 0, asks=self.asks[id], pooled=model.quotas.pooled)
            job.shape = job.shape._replace(counters=split.counters, pooled=split.pooled)
            model.quotas.charge(job.team, job.priority, job.shape, len(job.placements))

    def end_reservations(self, of):
        for id in [id for id in self.model.reservations if of(self.model.jobs[id])]:
            del self.model.reservations[id]

    def greedy_transaction(self):
        """It pays no heed to any rule, and names every task in the cell as a victim."""
        rng, model = self.rng, self.model

        def seen(row, staleness):
            return row.version - (rng.random() < staleness) if row else 1

        job_id = rng.choice(self.active_jobs()[-6:] * 8 + [rng.randint(1, len(model.jobs) + 1)])
        job, size = model.jobs.get(job_id), rng.randint(0, 4)
        indexes = rng.choices([*range(job.count if job else 1)] * 8 + [-1, 8], k=size)
        if job and job.gang and rng.random() < 0.8:
            indexes = rng.sample(range(job.count), size := job.count)
        machines = rng.choices([*model.machines] * 12 + [9999], k=size)
        transaction = Transaction(job_id, seen(job, 0.03))
        if job and rng.random() < 0.2:
            kept = machines if job.gang else machines[: rng.choice([1, 1, 1, 2])]
            start = self.sometimes(0.6, model.now + HOUR)
            transaction.reservation = Reservation(job_id, 0, job.shape, tuple(kept), start)
            return transaction
        transaction.tasks, transaction.machine_ids = indexes, machines
        transaction.machine_versions = [seen(model.machines.get(id), 0.2) for id in machines]
        devices = {0: [0] * 30 + [1], 1: [1, 2] * 8 + [0, 3, 4], 2: [3] * 8 + [1, 6]}
        transaction.gpus = rng.choices(devices[job.shape.gpu_count if job else 0], k=size)
        victims = [*self.live_tasks(), (job_id, 0), (9999, 0)] * rng.choice([0, 1, 1, 2])
        transaction.victims = rng.sample(victims, len(victims))
        transaction.fallbacks = rng.choices([*model.machines, 9999], k=rng.choice([0, 3]))
        return transaction

    async def commit_greedily(self):
        plan = [self.greedy_transaction() for _ in range(self.rng.randint(1, 4))]
        # A reservation splits a plan into calls, after which the caller's versions are adjusted.
        plan.sort(key=lambda each: not each.reservation)
        conflicts = self.sometimes(0.25, Conflicts.VERSION, Conflicts.FIT)
        await self.commit(plan, conflicts, self.sometimes(0.25, Commit.ATOMIC, Commit.INCREMENTAL))

    async def commit_by_policy(self):
        """What a snapshot lets a policy claim, the commit accepts."""
        snapshot, rng = await self.cell.load(), np.random.default_rng(self.rng.randrange(99))
        waiting = sorted(snapshot.jobs.values(), key=lambda job: -job.priority)
        # Snapshots do not know the labels of machines that are not ready.
        if all(machine.ready for machine in self.model.machines.values()):
            policy = load_policy(self.rng.choice(["batch", "service", "random-fit", "easy"]), {})
            ask(
                policy,
                self.rng.sample(waiting, min(len(waiting), 2)),
                snapshot,
                Context(self.model.now, rng),
            )
            for transaction in snapshot.take_plan():
                if (kept := transaction.reservation) and kept.start:  # far from any task's end
                    transaction.reservation = kept._replace(start=self.model.now + 9 * HOUR)
                assert set(await self.commit([transaction])) <= {Verdict.PLACED}, transaction
                self.seen["planned victims"] += len(transaction.victims)

    async def commit(self, plan, *modes):
        outcomes = await commit(self.cell.db, "batch", plan, *modes)
        expected = self.model.commit("batch", plan, *modes)  # last, since it moves claims in place
        self.seen.update(fell_back=sum(each.repaired for each in plan))
        for transaction, found, wanted in zip(plan, outcomes, expected, strict=True):
            assert found == wanted, (transaction, self.model.jobs.get(transaction.job_id), modes)
        verdicts = [verdict for outcome in expected for verdict in outcome]
        self.seen.update(verdicts)
        self.seen.update(evicted=len(self.model.evicted), reservations=len(self.model.reservations))
        return verdicts

    async def copy_exclusions(self):
        """They are an input of the commit, which the model enforces and does not compute."""
        query = "SELECT id, version, coalesce(excluded_machine_ids, '{}') FROM job"
        for id, version, excluded_ids in await self.cell.db.fetch(query):
            if (job := self.model.jobs[id]).shape.excluded_machine_ids != tuple(excluded_ids):
                job.shape = job.shape._replace(excluded_machine_ids=tuple(excluded_ids))
                job.version = version
                self.model.reservations.pop(id, None)

    async def compare(self):
        db, model = self.cell.db, self.model
        await self.copy_exclusions()
        for row in await db.fetch("SELECT * FROM machine"):
            machine, free = model.machines[row["id"]], dict(row["counters_free"])
            for name, unit in (("cpu", "millis"), ("memory", "bytes")):
                free[name] = row[f"{name}_{unit}"] - row[f"{name}_used_{unit}"]
                free[f"production:{name}"] = (
                    row[f"{name}_{unit}"] - row[f"{name}_production_{unit}"]
                )
            assert row["version"] == machine.version
            assert free == {name: machine.free(name) for name in free}
        rows = await db.fetch("SELECT job_id, index, machine_id, evicted_by IS NULL FROM placement")
        assert set(map(tuple, rows)) == {
            (id, index, machine_id, bool(job.charge_of(index)))
            for id, job in model.jobs.items()
            for index, machine_id in job.placements.items()
        }
        rows = await db.fetch("SELECT team, band, free FROM quota")
        assert {(team, band): free for team, band, free in rows} == model.quotas.free
        rows = await db.fetch("SELECT job_id, machine_ids FROM reservation ORDER BY serial")
        assert [(id, tuple(ids)) for id, ids in rows] == [
            (each.job_id, each.machine_ids)
            for each in sorted(model.reservations.values(), key=lambda each: each.serial)
        ]
