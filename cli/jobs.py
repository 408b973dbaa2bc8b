"""Commands about jobs that have been submitted."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.units import format_amounts, format_bytes, format_cores, format_seconds
from cellsched.cellstate.views import Event, JobStatus, TaskAttempt
from cellsched.cellstate.words import count_of
from cellsched.cli.options import JobName, Json, Labels, OptionalJob, Run, pairs, seconds
from cellsched.cli.printing import ago, print_json, print_rows, say, show
from cellsched.cli.progress import ProgressBar, failure_of, task_summary
from cellsched.cli.streaming import write_output
from cellsched.cli.watching import watchable
from cellsched.client import Client, Output

Limit = Annotated[int, typer.Option(min=1, max=999_999, help="Show at most this many.")]


@watchable
def jobs(label: Labels = None, limit: Limit = 1000, as_json: Json = False) -> None:
    """List jobs: active ones first, then the newest."""
    found = Client().jobs(limit + 1, pairs("--label", label))
    show(
        found[:limit],
        {
            "NAME": lambda job: job.name,
            "RUN": lambda job: job.run or None,
            "KIND": lambda job: job.kind,
            "STATE": lambda job: job.state,
            "SUBMITTED": lambda job: ago(job.submitted_at),
            "TASKS": task_summary,
            "NEXT": _next_run,
        },
        as_json,
        empty="No jobs yet. Try: cellsched run -- echo hello",
        if_any=["NEXT"],
    )
    if len(found) > limit:
        say(f"There are more than these {limit:,}. Raise --limit to see them.")


@watchable
def status(name: JobName, run: Run = None, as_json: Json = False) -> None:
    """Show a job's state, and what it waits for or failed of."""
    job = Client().status(name, run)
    if as_json:
        return print_json(job)
    size = format_amounts(
        {"cpu": job.resources.cpu_millis, "memory": job.resources.memory_bytes, **job.asks}
    )
    lines = {
        "Job": f"{job.name}, {f'run {job.run}' if job.run else 'yet to run'} ({job.kind})",
        "State": job.state,
        "Asks": f"{count_of(job.count, 'task')} of {size}",
        "Peak use": _peak(job),
        "Scheduler": not job.within and f"{job.scheduler}, at priority {job.priority}",
        "Within": job.within,
        "Tasks": task_summary(job) + (f" ({job.stopping:,} stopping)" if job.stopping else ""),
        "Healthy": job.kind == "service" and f"{job.healthy:,} of {job.count:,}",
        "Retiring": job.kind != "batch"
        and job.retiring
        and f"{count_of(job.retiring, 'old task')}, until replaced",
        "Update": job.rollout
        and f"{job.rollout.state.replace('_', ' ')}. {job.rollout.note or ''}",
        "Ran twice": job.overlaps
        and f"{count_of(job.overlaps, 'task')}, placed again after succeeding on a lost machine",
        "Next run": _next_run(job),
        "Skipped": job.schedule and ago(job.schedule.skipped_at),
        "Submitted": ago(job.submitted_at),
        "Ended": job.ended_at and f"{ago(job.ended_at)}, with exit code {job.exit_code}",
        "Waiting": job.waiting,
        "Failure": failure_of(job, run),
    }
    exclusions = [("Excluded", exclusion.describe()) for exclusion in job.exclusions]
    return print_rows([line for line in lines.items() if line[1]] + exclusions)


def _next_run(job: JobStatus) -> str | None:
    if job.schedule and job.schedule.next_at:
        return job.schedule.next_at.astimezone().strftime("%Y-%m-%d %H:%M %Z")
    return f"after {job.schedule.follows}" if job.schedule else None


def _peak(job: JobStatus) -> str | None:
    peaks, asked = vars(job.peak) if job.peak else {}, vars(job.resources)
    return ", ".join(
        format_amounts({name.partition("_")[0]: peak}) + f" ({peak / asked[name]:.0%} of request)"
        for name, peak in peaks.items()
        if peak is not None
    )


@watchable
def why(name: JobName, run: Run = None, as_json: Json = False) -> None:
    """Say what holds a job back, and what would let it start."""
    client = Client()
    found = client.why(name, run)
    if as_json:
        return print_json(found)
    if not found.reasons:
        job = client.status(name, found.run)
        state = f"{'has' if job.ended_at else 'is'} {job.state}"
        return say(f'Nothing holds job "{name}" back: it {state}. {failure_of(job, run)}'.strip())
    print_rows([(reason,) for reason in found.reasons])
    start = found.expected_start and found.expected_start.astimezone()
    of = count_of(found.machines, "ready machine")
    details = [
        *((f"Needs {cause}", f"rules out {n:,} of {of}") for cause, n in found.ruled_out.items()),
        ("Nearest miss", found.nearest_miss),
        ("To start now", found.advice),
        ("Jobs ahead", found.jobs_ahead),
        ("Room by", start and start.strftime("%m-%d %H:%M:%S, as the timeouts in its way tell")),
    ]
    if details := [line for line in details if line[1]]:
        print()
        print_rows(details)
    return None


@watchable
def tasks(name: JobName, run: Run = None, as_json: Json = False) -> None:
    """List every attempt of a job's tasks, with what it uses or used."""

    def cpu(attempt: TaskAttempt) -> str | None:
        if attempt.usage:
            return format_cores(attempt.usage.cpu_millis)
        return None if attempt.cpu_seconds is None else format_seconds(attempt.cpu_seconds)

    def memory(attempt: TaskAttempt) -> str | None:
        amount = attempt.usage.memory_bytes if attempt.usage else attempt.memory_peak_bytes
        return None if amount is None else format_bytes(amount)

    show(
        Client().tasks(name, run),
        {
            "TASK": lambda each: each.index,
            "ATTEMPT": lambda each: each.attempt,
            "MACHINE": lambda each: each.machine,
            "STATE": lambda each: each.state,
            "EXIT": lambda each: each.exit_code,
            "REASON": lambda each: each.reason,
            "CPU": cpu,
            "MEMORY": memory,
            "STARTED": lambda each: ago(each.started_at),
            "GPUS": lambda each: ",".join(map(str, each.gpus)) or None,
            "PORTS": lambda each: ",".join(f"{k}={n}" for k, n in each.ports.items()) or None,
        },
        as_json,
        empty=f"No task has been placed. See: cellsched why {name}",
        if_any=("REASON", "GPUS", "PORTS"),
    )


def logs(
    name: JobName,
    task: Annotated[int | None, typer.Option(min=0, help="Only the task with this index.")] = None,
    attempt: Annotated[int | None, typer.Option(min=1, help="By default the latest.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    run: Run = None,
    as_json: Json = False,
) -> None:
    """Print a job's stdout and stderr, each to its own. Exits 1 if a part is missing."""
    client = Client()
    job = client.status(name, run)
    outputs = (client.follow if follow else client.logs)(name, job.run, task, attempt)
    if as_json:
        is_complete = _print_output_as_json(outputs)
    else:
        is_complete = write_output(outputs, prefixed=job.count > 1 and task is None)
        if job.state == "pending" and not follow:
            say(f"Waiting: {job.waiting}")
    raise typer.Exit(0 if is_complete else 1)


def _print_output_as_json(outputs: Iterable[Output]) -> bool:
    """Returns whether nothing was missing."""
    streams: dict[tuple[int, int, str], list[Output]] = {}
    for output in outputs:
        streams.setdefault((output.index, output.attempt, output.stream), []).append(output)
        if output.missing:
            say(f"Warning: task {output.index}: {output.missing}")
    records = [
        dict(zip(("index", "attempt", "stream"), key, strict=True))
        | {"text": b"".join(part.data for part in parts).decode(errors="replace")}
        | {"missing": " ".join(part.missing for part in parts if part.missing) or None}
        for key, parts in streams.items()
    ]
    print_json(records)
    return not any(record["missing"] for record in records)


def wait(
    name: JobName,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Give up after this long.")
    ] = None,
    run: Run = None,
    as_json: Json = False,
) -> None:
    """Wait for a job to end, and exit with the code of its lowest failed task."""
    limit = None
    if timeout is not None:
        is_bare = timeout.replace(".", "", 1).isdigit()  # seconds, as for timeout(1)
        limit = seconds("--timeout", f"{timeout}s" if is_bare else timeout)
    try:
        with ProgressBar() as bar:
            job = Client().wait(name, run, limit, bar.show if sys.stderr.isatty() else None)
        conclude(job, as_json, run)
    except TimeoutError as error:
        raise CellError(f"{error} It was not stopped; see `cellsched status {name}`.") from None


def conclude(job: JobStatus, as_json: bool, run: int | None = None, quietly: bool = False) -> None:
    """Exit as the job did. `quietly` leaves out what the exit code alone already says."""
    if as_json:
        print_json(job)
    ordinary = job.state == "succeeded" or (job.failure or "").endswith(f"code {job.exit_code}.")
    if not (quietly and ordinary):
        say(f'Job "{job.name}" {job.state} ({task_summary(job)}). {failure_of(job, run)}'.strip())
    raise typer.Exit(job.exit_code or 0)


def stop(
    name: OptionalJob = None, label: Labels = None, run: Run = None, as_json: Json = False
) -> None:
    """Stop a job: SIGTERM, and SIGKILL after its grace. `wait` returns when it has gone.

    This also ends its schedule, if it has one, unless you name the --run.
    """
    if (name is None) == (not label) or (label and run):
        raise InputError("Name one job, or else select jobs with --label.")
    client = Client()
    stopped = (
        client.stop_many(pairs("--label", label)) if name is None else [client.stop(name, run)]
    )
    if as_json:
        return print_json(stopped if label else stopped[0])
    for job in stopped:
        if job.state == "stopped":
            exiting = f"; {count_of(job.stopping, 'task')} still to exit" if job.stopping else ""
            say(f'Stopped job "{job.name}"{exiting}.')
        elif not job.affected:
            say(f'Job "{job.name}" had already {job.state}.')
        if job.affected:
            say(f"No longer on a schedule: {', '.join(job.affected)}. Submit again to resume.")
    return None if stopped else say("No active job has those labels.")


def retry(
    name: JobName,
    wait: Annotated[
        bool, typer.Option("--wait", help="Until it and the jobs after it have ended.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run again the tasks that did not succeed, and then the jobs that come after this one."""
    client = Client()
    job = client.retry(name)
    others = [each for each in job.affected if each != name]
    after = f" After it: {', '.join(others)}." if others else ""
    say(f'Job "{name}" has {count_of(job.count - job.tasks.succeeded, "task")} to run.{after}')
    if wait:
        ended = [client.wait(each) for each in (name, *others)]
        conclude(next((each for each in ended if each.exit_code), ended[0]), as_json)
    elif as_json:
        print_json(job)


def scale(
    name: JobName,
    count: Annotated[int, typer.Argument(metavar="N", min=0, help="The new number of tasks.")],
    as_json: Json = False,
) -> None:
    """Change a job's number of tasks. Those with an index of N or more are stopped."""
    job = Client().scale(name, count)
    print_json(job) if as_json else say(f'Scaled job "{name}" to {count_of(job.count, "task")}.')


@watchable
def events(
    name: OptionalJob = None,
    limit: Limit = 100,
    run: Run = None,
    as_json: Json = False,
) -> None:
    """List the latest events of a job, or of the whole cell."""

    def task(event: Event) -> str | None:
        return None if event.index is None else f"{event.index} #{event.attempt}"

    show(
        Client().events(name, run, limit),
        {
            "TIME": lambda event: event.at.astimezone().strftime("%m-%d %H:%M:%S"),
            "EVENT": lambda event: event.event,
            "JOB": lambda event: event.job,
            "TASK": task,
            "MACHINE": lambda event: event.machine,
            "BY": lambda event: event.by,
            "DETAIL": lambda event: event.detail or "",
        },
        as_json,
        empty="No events yet.",
        if_any=("JOB", "TASK", "MACHINE", "BY"),
    )
