"""Arguments and options that several commands take."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from cellsched.cellstate.errors import InputError
lazy from cellsched.cellstate.resources import parse_limit
lazy from cellsched.cellstate.units import parse_bytes, parse_cpu_millis, parse_seconds
lazy from cellsched.client import CellError, Client


def _job_names(incomplete: str) -> list[str]:
    try:
        return [job.name for job in Client(retry_seconds=0).jobs()]
    except CellError:
        return []


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="Its name.", autocompletion=_job_names)]
OptionalJob = Annotated[str | None, typer.Argument(metavar="[JOB]", autocompletion=_job_names)]
Labels = Annotated[
    list[str] | None, typer.Option(metavar="K=V", help="Jobs with this label. May be repeated.")
]
Run = Annotated[int | None, typer.Option(min=1, help="Which run; by default the latest.")]
Cpu = Annotated[
    str | None, typer.Option(metavar="CORES", help="CPU to offer; by default all there is.")
]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Memory to offer; by default all there is.")
]
Disk = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Disk to offer; by default all that is free.")
]
Gpus = Annotated[
    int | None, typer.Option(min=0, max=63, help="GPUs to offer; by default nvidia-smi is asked.")
]
Resources = Annotated[
    list[str] | None, typer.Option(metavar="NAME=N", help="A counter to offer. May be repeated.")
]
ReclaimAfter = Annotated[
    str,
    typer.Option(metavar="DURATION", help='When unused room is lent to other tasks, or "never".'),
]
Lease = Annotated[
    str, typer.Option(metavar="DURATION", help="How long a machine may be silent until it is lost.")
]


def positive[Amount: (int, float)](
    option: str, text: str, parse: Callable[[str], Amount]
) -> Amount:
    try:
        if amount := parse(text):
            return amount
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    raise InputError(f"{option}: give more than 0.")


def capacity(cpu: str | None, memory: str | None) -> tuple[int | None, int | None]:
    return (
        None if cpu is None else positive("--cpu", cpu, parse_cpu_millis),
        None if memory is None else positive("--memory", memory, parse_bytes),
    )


def seconds(option: str, text: str) -> float:
    return positive(option, text, parse_seconds)


def lease_seconds(text: str) -> float:
    if (lease := seconds("--lease", text)) < 1:
        raise InputError("--lease: give at least 1s, or healthy machines will be declared lost.")
    return lease


def counters(disk: str | None, resources: Sequence[str] | None) -> dict[str, int]:
    given = pairs("--resource", resources)
    if own := given.keys() & {"cpu", "memory", "gpu"}:
        option = {"gpu": "gpus"}.get(min(own), min(own))
        raise InputError(f"--resource: {min(own)} has an option of its own. Use --{option}.")
    given |= {} if disk is None else {"disk": disk}
    return {name: parse_limit(name, text) for name, text in given.items()}


def reclaim_seconds(text: str) -> float:
    return float("inf") if text == "never" else seconds("--reclaim-after", text)


def pairs(option: str, items: Sequence[str] | None) -> dict[str, str]:
    for item in items or ():
        if "=" not in item[1:]:
            raise InputError(f'{option}: write "{item}" as KEY=VALUE.')
    return dict(item.split("=", 1) for item in items or ())
