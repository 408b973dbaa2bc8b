"""run, submit, validate and schema."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from cellsched.cellstate.attempts import DEFAULT_UMASK, REQUIRED_PROGRAMS_VARIABLE
from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.views import JobStatus, Rehearsal, Submitted
from cellsched.cellstate.words import count_of, some_of
from cellsched.cli.jobs import conclude
from cellsched.cli.options import Json, pairs
from cellsched.cli.printing import print_json, print_rows, say
from cellsched.cli.programs import list_required_programs, resolve_command
from cellsched.cli.progress import ProgressBar, failure_of
from cellsched.cli.services import wait_until_up
from cellsched.cli.streaming import write_output
from cellsched.client import Client
lazy from cellsched.cellstate.jobfile import read_jobs
lazy from cellsched.cellstate.json_schema import json_schema
lazy from cellsched.cellstate.spec import JobSpec
lazy from cellsched.cellstate.units import format_amounts
lazy from cellsched.lab.experiment import Experiment

_QUIET_SECONDS = 2.0
_SHOWN_MAX = 8

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="Job files; - is stdin.")]


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    name: Annotated[str | None, typer.Option(help="By default the program's, made unique.")] = None,
    count: Annotated[int, typer.Option(min=1, help="How many tasks.")] = 1,
    cpu: Annotated[str, typer.Option(metavar="CORES", help="Per task: 0.5 or 500m.")] = "1",
    memory: Annotated[str, typer.Option(metavar="SIZE", help="Per task.")] = "1Gi",
    gpu: Annotated[str, typer.Option(metavar="DEVICES", help="Per task: 0.25 of one, or 2.")] = "0",
    priority: Annotated[str, typer.Option(help="A band's name, or 0 to 399.")] = "batch",
    scheduler: Annotated[str, typer.Option(help="The scheduler that places it.")] = "batch",
    env: Annotated[list[str] | None, typer.Option(metavar="K=V", help="May be repeated.")] = None,
    rlimit: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="A soft limit, such as nofile=4096.")
    ] = None,
    workdir: Annotated[Path | None, typer.Option(help="By default this directory.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="Per attempt.")] = None,
    retries: Annotated[int, typer.Option(min=0, help="Further attempts for a failed task.")] = 0,
    max_running: Annotated[int | None, typer.Option(min=1, help="How many tasks at once.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print its name and return.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not the output.")] = False,
) -> None:
    """Run a command in the cell, stream its output, and exit with its code."""
    try:
        directory = os.path.abspath(workdir or ".")
    except FileNotFoundError:
        raise InputError("This directory no longer exists. Change to another.") from None
    search_path = ":".join(each for each in os.get_exec_path() if "$" not in each)
    variables = {"PATH": search_path} | pairs("--env", env)
    command = resolve_command(command, variables["PATH"], directory)
    if programs := list_required_programs(command, variables["PATH"], directory):
        variables.setdefault(REQUIRED_PROGRAMS_VARIABLE, ":".join(programs))
    job = {
        "name": name or _unique_name(command[0]),
        "command": command,
        "count": count,
        "resources": {"cpu": cpu, "memory": memory, "gpu": gpu},
        "priority": priority,
        "scheduler": scheduler,
        "env": variables,
        "workdir": directory,
        "timeout": timeout,
        "retries": retries,
        "max_running": max_running,
    }
    # Only when they differ from the default, which older servers and agents also support.
    os.umask(umask := os.umask(0o077))
    if umask != DEFAULT_UMASK:
        job["umask"] = f"{umask:04o}"
    if rlimit:
        job["rlimits"] = pairs("--rlimit", rlimit)
    client = Client()
    submitted = client.submit(job, require_fit=not detach)
    if detach:
        _warn([submitted])
        return print_json(submitted) if as_json else print(submitted.name)

    name, number = submitted.name, submitted.run
    try:
        with ProgressBar() as bar:
            explain = _explain_waits(bar)
            outputs = client.follow(name, number, every_attempt=True, on_status=explain)
            is_whole = as_json or write_output(outputs, count > 1, before_each=bar.wipe)
            ended = client.wait(name, number, on_status=explain)
        if not is_whole and not ended.exit_code:
            raise CellError(
                f'Job "{name}" succeeded, but part of its output is missing here. '
                "Have the command write large output to a file."
            )
        return conclude(ended, as_json, quietly=count == 1)
    except KeyboardInterrupt:
        if count == 1:
            with suppress(CellError, KeyboardInterrupt):
                client.stop(name, number)
                say(f'\nStopped job "{name}".')
                raise typer.Exit(130) from None
        say(f"\nThe job runs on. To stop it: cellsched stop {name}")
        raise typer.Exit(130) from None
    except BrokenPipeError:
        say(f"The job runs on. To stop it: cellsched stop {name}")
        raise


def _unique_name(program: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(program).name)[:40].strip("-")
    return f"{stem or 'job'}-{os.urandom(4).hex()}"


def _explain_waits(bar: ProgressBar) -> Callable[[JobStatus], None]:
    began, said = time.monotonic(), set()

    def explain(job: JobStatus) -> None:
        stuck = (
            job.state == "pending" or job.kind == "service"
        ) and time.monotonic() - began > _QUIET_SECONDS
        if stuck and job.waiting and job.waiting not in said:
            said.add(job.waiting)
            bar.wipe()
            say(f"Waiting: {job.waiting}")
        bar.show(job)

    return explain


def submit(
    files: Files,
    wait: Annotated[
        bool, typer.Option("--wait", help="Until batch jobs end and services are healthy.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Stop an active job of the same name.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show where they would go, and submit nothing.")
    ] = False,
    now: Annotated[bool, typer.Option("--now", help="Also run cron jobs at once.")] = False,
    as_json: Json = False,
) -> None:
    """Submit the jobs in files: all of them, or none."""
    documents, specs = read_jobs(files)
    client = Client()
    if dry_run:
        rehearsals = client.dry_run(documents, replace=replace, now=now)
        return print_json(rehearsals) if as_json else _show_rehearsals(rehearsals)
    results = client.submit_many(documents, replace=replace, now=now)
    _warn(results)
    if not as_json:
        print_rows(
            [(each.name, f"run {each.run}" if each.run else None, each.action) for each in results]
        )
    if not wait:
        return print_json(results) if as_json else None

    statuses, exit_code = [], 0
    services = {spec.name: client.status(spec.name) for spec in specs if spec.kind != "batch"}
    for spec, result in zip(specs, results, strict=True):
        if spec.kind == "batch" and result.action not in ("created", "replaced"):
            say(f'Job "{spec.name}" runs on its schedule. To run it at once, add --now.')
            job, code = client.status(spec.name), 0
        else:
            job, code = _wait_for(client, result, services.get(spec.name))
        statuses.append(job)
        exit_code = exit_code or code
    if as_json:
        print_json(statuses)
    raise typer.Exit(exit_code)


def _show_rehearsals(rehearsals: list[Rehearsal]) -> None:
    rows = []
    for each in rehearsals:
        hosts = [f"{name} ({tasks})" for name, tasks in each.machines.items()]
        facts = [
            *each.changes,
            each.stops and f"{count_of(each.stops, 'present task')} would be stopped",
            hosts
            and f"{count_of(sum(each.machines.values()), 'task')} on {some_of(hosts, _SHOWN_MAX)}",
            *(f"evicting {victim}" for victim in each.evicts[:_SHOWN_MAX]),
            each.evicts[_SHOWN_MAX:] and f"and {len(each.evicts) - _SHOWN_MAX:,} more",
            each.waiting and f"{count_of(each.waiting, 'task')} would wait",
            each.note,
        ]
        rows.append((each.name, f"would be {each.action}"))
        rows += [("", f"  {fact}") for fact in facts if fact]
    print_rows(rows)
    say("Nothing was submitted.")


def _wait_for(
    client: Client, submitted: Submitted, service: JobStatus | None
) -> tuple[JobStatus, int]:
    """Returns the job, and an exit code for it."""
    name, run = submitted.name, submitted.run
    with ProgressBar() as bar:
        if service is None:
            job = client.wait(name, run, on_status=_explain_waits(bar))
            problem = job.exit_code and f"{job.state}. {failure_of(job)}"
        else:
            wanted = "done" if submitted.action == "updated" else ""
            job, problem = wait_until_up(client, service, wanted, _explain_waits(bar))
    if problem:
        say(f'Job "{name}" {problem}')
    return job, job.exit_code or int(bool(problem))


def _warn(results: list[Submitted]) -> None:
    warnings = [each.warning for each in results if each.warning]
    for warning in warnings[:5]:
        say(f"Warning: {warning} Until then it waits.")
    if len(warnings) > 5:
        say(f"Warning: the same goes for {count_of(len(warnings) - 5, 'other job')}.")


def validate(files: Files, as_json: Json = False) -> None:
    """Check job files, and show how they are understood. Needs no cell."""
    _, specs = read_jobs(files)
    if as_json:
        return print_json([spec.model_dump() for spec in specs])
    rows: list[Any] = [
        (
            spec.name,
            spec.kind,
            f"{count_of(spec.count, 'task')} of {format_amounts(spec.shape().demand())}",
        )
        for spec in specs
    ]
    return print_rows(rows)


def schema(kind: Annotated[Literal["job", "experiment"], typer.Argument()]) -> None:
    """Print the JSON Schema of a job file or an experiment file, for your editor."""
    print_json(json_schema(JobSpec | list[JobSpec] if kind == "job" else Experiment))
