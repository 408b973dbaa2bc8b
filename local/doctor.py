"""`cellsched doctor`: checks this host, and as much of a cell as the settings reach."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from cellsched.agents.features import ERROR_LABELS, probe_features
from cellsched.agents.hierarchy import NoCgroupsError, writable_hierarchy
from cellsched.cellstate.errors import CellError, SchemaVersionError, UnavailableError
from cellsched.cellstate.settings import database_url, local_address, local_home
from cellsched.cellstate.store.cell import list_machines, list_schedulers
from cellsched.cellstate.store.database import connect
from cellsched.cellstate.store.diagnosis import diagnose
from cellsched.cellstate.views import Finding, MachineStatus, SchedulerStatus
from cellsched.cellstate.words import some_of
from cellsched.client import Client


def examine() -> list[Finding]:
    findings = {each.check: each for each in (_cgroups(), *_database(), *_server())}
    # Without a cell to ask, this host is the only machine.
    if "agents" not in findings:
        local_findings = _check_features({"this host": probe_features(None)[1]})
        findings |= {finding.check: finding for finding in local_findings}
    return list(findings.values())


def _cgroups() -> Finding:
    try:
        writable_hierarchy()
    except NoCgroupsError as error:
        return Finding("cgroups", *_split(error))
    return Finding("cgroups")


def _server() -> Iterator[Finding]:
    if "CELLSCHED_DATABASE_URL" in os.environ and "CELLSCHED_URL" not in os.environ:
        return
    try:
        with Client(retry_seconds=0) as client:
            yield from (Finding("server"), *_parts(client.schedulers(), client.machines()))
    except CellError as error:
        yield Finding("server", *_split(error))


def _database() -> list[Finding]:
    async def ask(url: str) -> list[Finding]:
        connection = await connect(url)
        try:
            findings = [each async for each in diagnose(connection)]
            if await connection.fetchval("SELECT has_table_privilege('replica', 'SELECT')"):
                parts = await list_schedulers(connection), await list_machines(connection)
                findings += _parts(*parts)
            return [Finding("database"), Finding("schema"), *findings]
        finally:
            await connection.close()

    with suppress(UnavailableError):
        if "CELLSCHED_URL" in os.environ and "CELLSCHED_DATABASE_URL" not in os.environ:
            local = local_address(local_home())
            if not local or local.url != os.environ["CELLSCHED_URL"]:
                return []
        url = database_url()
        try:
            return asyncio.run(ask(url))
        except CellError as error:
            check = "schema" if isinstance(error, SchemaVersionError) else "database"
            return [Finding(check, *_split(error))]
    return []


def _parts(
    schedulers: Sequence[SchedulerStatus], machines: Sequence[MachineStatus]
) -> Iterator[Finding]:
    absent = [each.name for each in schedulers if each.waiting_jobs and not each.replicas]
    problem = absent and f"Jobs wait for schedulers that do not run: {some_of(absent)}."
    yield Finding.of(
        "schedulers",
        problem or (not any(each.replicas for each in schedulers) and "No scheduler runs."),
        "Start one with `cellsched scheduler run POLICY --name NAME`.",
    )
    problems = [f"{machine.name}: {machine.problem}" for machine in machines if machine.problem]
    yield Finding.of(
        "machines", " ".join(problems[:3]), "Fix that on the host; it then takes tasks again."
    )
    absent_machines = [each for each in machines if each.state != "ready" and not each.problem]
    silent = [each.name for each in absent_machines if not each.drain_deadline]
    problem = silent and f"These machines' agents are silent: {some_of(silent)}."
    yield Finding.of(
        "agents",
        problem or (not machines and "The cell has no machines."),
        "Start `cellsched agent` there, and read its log. Drain a machine that is gone for good.",
    )
    yield from _check_features({machine.name: machine.labels for machine in machines})


def _check_features(labels_by_machine: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    for key, remedy in ERROR_LABELS.items():
        errors = [
            f"{name} ({labels[key]})" for name, labels in labels_by_machine.items() if key in labels
        ]
        problem = errors and f"The probe failed on {some_of(errors)}."
        yield Finding.of(key.removesuffix("-error"), problem, remedy)


def _split(error: Exception) -> tuple[str, str]:
    """Every error of ours ends with what to do."""
    problem, _, remedy = str(error).rpartition(". ")
    return f"{problem}.", remedy
