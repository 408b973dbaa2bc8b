"""rollback, proxy, endpoints, drain and undrain; and waiting for a service to be up."""

import time
from collections.abc import Callable
from typing import Annotated

import typer
lazy import uvloop

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.views import JobStatus
from cellsched.cellstate.words import count_of
from cellsched.cli.options import JobName, Json, Labels, OptionalJob, pairs, seconds
from cellsched.cli.printing import print_json, say, show
from cellsched.cli.progress import failure_of
from cellsched.cli.watching import watchable
from cellsched.client import Client
from cellsched.client.patience import patiently
lazy from cellsched.cellstate.sockets import listen_on, raise_file_limit
lazy from cellsched.client.proxy import Proxy, backends_of

_POLL_SECONDS = 0.1
_STEADY_SECONDS = 1.0

MachineName = Annotated[str, typer.Argument(metavar="MACHINE")]


def wait_until_up(
    client: Client,
    start: JobStatus,
    wanted: str,
    on_status: Callable[[JobStatus], None] = lambda _: None,
) -> tuple[JobStatus, str | None]:
    """Returns the service, and what went wrong if anything did. `wanted` is its rollout's end."""
    up_since = None
    while True:
        on_status(job := patiently(lambda: client.status(start.name, start.run)))
        rollout = job.rollout
        if job.state == "stopped":
            return job, "was stopped."
        if job.revision != start.revision and rollout and rollout.state in ("rolling", "done"):
            return job, "was updated again meanwhile, so this spec was not rolled out."
        if rollout and rollout.deadline:
            up_since = None
        elif rollout and wanted and rollout.state != wanted:
            outcome = "was rolled back" if rollout.state == "rolled_back" else "paused its update"
            return job, f"{outcome}. {rollout.note or ''}".strip()
        elif job.failure:
            return job, f"is failing. {failure_of(job)}"
        elif job.healthy == job.count and not job.stopping:
            up_since = up_since or time.monotonic()
            if (rollout and wanted) or time.monotonic() - up_since > _STEADY_SECONDS:
                return job, None
        else:
            up_since = None
        time.sleep(_POLL_SECONDS)


def rollback(
    name: JobName,
    wait: Annotated[bool, typer.Option("--wait", help="Until it is healthy.")] = False,
    as_json: Json = False,
) -> None:
    """Roll a service back to the spec that it ran before, at its present count."""
    client, problem = Client(), None
    job = client.rollback(name)
    say(f'Rolling job "{name}" back.')
    if wait:
        job, problem = wait_until_up(client, job, "rolled_back")
    if as_json:
        print_json(job)
    if problem:
        say(f'Job "{name}" {problem}')
        raise typer.Exit(1)


@watchable
def endpoints(name: OptionalJob = None, label: Labels = None, as_json: Json = False) -> None:
    """List where the healthy tasks of services can be reached."""
    show(
        Client().endpoints(name, pairs("--label", label)),
        {
            "JOB": lambda each: each.job,
            "TASK": lambda each: each.index,
            "HOST": lambda each: each.host,
            "PORTS": lambda each: ",".join(f"{k}={n}" for k, n in each.ports.items()) or None,
        },
        as_json,
        empty="No such task is healthy. See `cellsched jobs`.",
    )


def proxy(
    name: OptionalJob = None,
    label: Labels = None,
    port: Annotated[str | None, typer.Option(metavar="NAME", help="Which of its ports.")] = None,
    listen: Annotated[
        str, typer.Option(metavar="[HOST:]PORT", help="0 takes any free port.")
    ] = "127.0.0.1:0",
) -> None:
    """Open a local port that balances connections over a service's healthy tasks.

    It prints its address, and runs until it is interrupted.
    """
    if not name and not label:
        raise InputError("Name a job, or select some with --label.")
    client, labels = Client(), pairs("--label", label)
    jobs = [client.status(name)] if name else client.jobs(labels=labels)
    if jobs and not any(key.startswith("port:") for job in jobs for key in job.asks):
        raise InputError(f'Job "{jobs[0].name}" has no port to connect to. Give it "ports".')
    balancer = Proxy(lambda: backends_of(client.endpoints(name, labels), port), say)
    listener = listen_on(f"127.0.0.1:{listen}" if listen.isdigit() else listen, "--listen")
    print("{}:{}".format(*listener.getsockname()), flush=True)
    raise_file_limit()
    uvloop.run(balancer.serve(listener))


def drain(
    machine: MachineName,
    deadline: Annotated[
        str, typer.Option(metavar="DURATION", help="When whatever is left is stopped.")
    ] = "1h",
    detach: Annotated[bool, typer.Option("--detach", help="Return at once.")] = False,
    as_json: Json = False,
) -> None:
    """Empty a machine: move its services, let its batch tasks finish, and place no more there."""
    client, said = Client(), set[str]()
    state = client.drain(machine, 0 if deadline in ("0", "0s") else seconds("--deadline", deadline))
    try:
        while True:
            for blocker in (each for each in state.blockers if each not in said):
                said.add(blocker)
                say(blocker)
            if detach or not state.tasks or not state.deadline:
                break
            time.sleep(5 * _POLL_SECONDS)
            state = patiently(lambda: client.drain_status(machine))
    except KeyboardInterrupt:
        say(f"\nThe drain goes on. To call it off: cellsched undrain {machine}")
        raise
    if as_json:
        print_json(state)
    if not state.deadline:
        say(f'Machine "{machine}" was undrained meanwhile.')
        raise typer.Exit(1)
    left = f"has {count_of(state.tasks, 'task')} left" if state.tasks else "is empty"
    say(f'Machine "{machine}" {left}. It takes no more until `cellsched undrain {machine}`.')


def undrain(machine: MachineName, as_json: Json = False) -> None:
    """Let a machine take tasks again."""
    state = Client().undrain(machine)
    print_json(state) if as_json else say(f'Machine "{machine}" takes tasks again.')
