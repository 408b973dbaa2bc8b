"""A cell's database, driven through the real transactions but with no process around it."""

import psycopg

from cellsched.cellstate.attempts import Attempt
from cellsched.cellstate.delta import EVERY_PLACEMENT
from cellsched.cellstate.records import Transaction
from cellsched.cellstate.shape import gpu_counters
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.spec import parse_jobs
from cellsched.cellstate.store.admin import admin_transaction
from cellsched.cellstate.store.audit import check_invariants
from cellsched.cellstate.store.database import connect
from cellsched.cellstate.store.deltas import DeltaReader
from cellsched.cellstate.store.jobs import find_job, job_status
from cellsched.cellstate.wire import Estimates, Hello, Report, Use
from cellsched.transactions import jobs, machines, upkeep
from cellsched.transactions.commit import commit

GI = 1 << 30


def database_named(url, name):
    return url.replace("/postgres?", f"/{name}?")


def execute(url, statement):
    with psycopg.connect(url, autocommit=True, options="-c search_path=cellsched") as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def contents(snapshot):
    found = snapshot.machines
    names = "cpu", "memory", "production:cpu", "production:memory", "gpu:0", "fpga", "port:80"
    columns = [column.tolist() for column in (found.table.version, *map(found.table.free, names))]
    return found.table.machines, columns, snapshot.jobs, snapshot.quotas, snapshot.reservations


class BareCell:
    def __init__(self, url):
        self.url, self._connections = url, []

    @classmethod
    async def open(cls, url):
        cell = cls(url)
        cell.db = await cell.connect()
        return cell

    async def connect(self):
        self._connections.append(await connect(self.url))
        return self._connections[-1]

    async def close(self):
        for connection in self._connections:
            connection.terminate()

    async def violations(self):
        invariants = await check_invariants(self.db)
        return {each.name: each.violations for each in invariants if each.violations}

    async def machine(
        self, name="m", cpu=4, memory=16, fake=False, passive=False, gpus=0, counters=(), **labels
    ):
        counters = dict(counters) | gpu_counters(range(gpus))
        size = int(cpu * 1000), memory * GI
        hello = Hello(name, "agent", *size, labels, fake or passive, counters, f"{name}.example")
        return (await machines.register(self.db, [hello], passive=passive))[0]

    async def submit(self, *documents, **options):
        submission = jobs.Submission(parse_jobs(documents), **options)
        return (await jobs.submit(self.db, [submission]))[0]

    async def job(self, name="job", cpu=1, memory=1, asks=(), team="default", **spec):
        work = {} if "simulate" in spec or spec.get("kind") == "alloc" else {"command": "true"}
        resources = {"cpu": cpu, "memory": f"{memory}Gi", **dict(asks)}
        await self.submit({"name": name, "resources": resources, **work, **spec}, team=team)
        return (await self.row(name, team))["id"]

    async def row(self, name="job", team="default"):
        return await find_job(self.db, team, name)

    def administer(self, change, *arguments):
        with admin_transaction(self.url) as connection:
            change(connection, *arguments)

    async def estimate(self, job_id, index, cpu, memory):
        query = "SELECT machine_id, id FROM placement WHERE (job_id, index) = ($1, $2)"
        machine_id, id = await self.db.fetchrow(query, job_id, index)
        news = Estimates({id: Use(int(cpu * 1000), int(memory * GI))})
        await machines.record_estimates(self.db, [(machine_id, news)])

    async def reserve(self, job_id, *machine_ids, start=None, scheduler="batch"):
        version = await self.db.fetchval("SELECT version FROM job WHERE id = $1", job_id)
        query = "SELECT reserve_room($1, $2, $3, $4, $5)"
        return await self.db.fetchval(query, scheduler, job_id, version, machine_ids, start)

    async def stopping(self):
        query = """SELECT name, index, stop_reason FROM placement JOIN job ON job.id = job_id
                   WHERE stop_reason IS NOT NULL"""
        return {(name, index): reason for name, index, reason in await self.db.fetch(query)}

    async def status(self, name="job"):
        return job_status(await self.row(name))

    async def plan(self, job_id, *claims, **more):
        """A transaction of (task, machine) claims, with the versions as they are now."""
        version = "SELECT version FROM {} WHERE id = $1"
        return Transaction(
            job_id,
            await self.db.fetchval(version.format("job"), job_id) or 0,
            [task for task, _ in claims],
            [machine for _, machine in claims],
            [await self.db.fetchval(version.format("machine"), id) or 0 for _, id in claims],
            **more,
        )

    async def commit(self, transaction, scheduler="batch", **modes):
        return (await commit(self.db, scheduler, [transaction], **modes))[0]

    async def claim(self, job_id, *claims, **more):
        scheduler = await self.db.fetchval("SELECT scheduler FROM job WHERE id = $1", job_id)
        return await self.commit(await self.plan(job_id, *claims, **more), scheduler)

    async def place(self, job_id, *claims, **more):
        assert set(await self.claim(job_id, *claims, **more)) == {"placed"}

    async def report_of(self, job_id, index, **news):
        row = await self.db.fetchrow(
            "SELECT * FROM placement WHERE job_id = $1 AND index = $2", job_id, index
        )
        attempt = Attempt(row["id"], job_id, index, 0, 0, **{"started_at": 0.0} | news)
        return row["machine_id"], Report([attempt], sent_at=0.0)

    async def report(self, job_id, index, **news):
        await machines.record_reports(self.db, [await self.report_of(job_id, index, **news)])

    async def end(self, job_id, index, exit_code=0, reason=None):
        reason = reason or ("error" if exit_code else None)
        await self.report(job_id, index, ended_at=0.0, exit_code=exit_code, reason=reason)

    async def lose(self, machine_id):
        await machines.declare_lost(self.db, [machine_id])
        await upkeep.advance(self.db)

    async def skip_backoff(self):
        await self.db.execute("UPDATE task SET ready_at = now()")
        await upkeep.advance(self.db)

    async def load(self, scheduler="batch", all_jobs=False):
        snapshot = Snapshot()
        snapshot.apply(await DeltaReader(self.db, scheduler, all_jobs).read(EVERY_PLACEMENT))
        return snapshot

    async def waiting_tasks(self, job_id, scheduler="batch"):
        job = (await self.load(scheduler)).jobs.get(job_id)
        return list(job.tasks) if job else []
