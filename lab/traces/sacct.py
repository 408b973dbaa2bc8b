"""Slurm's accounting records, as jobs."""

import math
import re
from pathlib import Path

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.shape import WHOLE_GPU
from cellsched.cellstate.spec import TASKS_MAX
from cellsched.cellstate.validation import MEMORY_BYTES_MIN
from cellsched.lab.traces.items import Reading, TraceJob, Unused
from cellsched.lab.traces.sacct_rows import COLUMN_PATTERNS, read_rows
from cellsched.lab.traces.tables import Row, moment, number

_GPU = "gres/gpu"
_ACCOUNTED_TRES = {"cpu", "mem", "node", _GPU, "billing", "energy"}
"""Those that the jobs request, and two that are not resources."""
_UNFINISHED_STATES = "RUNNING", "SUSPENDED", "PENDING"
_NO_DURATION = "unlimited", "partition_limit", "invalid"
_UNIT_FACTORS = {unit: 1024**power for power, unit in enumerate(["", *"KMGTP"])}
_PER_CPU_FLAG_BYTES = 1 << 51
"""Bit 31 of a size in MiB. Slurm once marked memory per CPU with it, and old records keep it."""


def read_jobs(path: Path, unused: Unused) -> Reading:
    records: set[str] = set()
    for index, row in enumerate(read_rows(path)):
        if not index:
            unused.columns.update(row.columns.keys() - COLUMN_PATTERNS.keys())
        job_id, record = row.text("jobid", "jobidraw"), "|".join(row.cells)
        if _is_step(row, job_id):
            yield "a step of a job"
        elif job_id and record in records:  # exports of adjacent periods overlap
            yield "a duplicate record"
        else:
            records.add(record)
            job = _parse_job(row, unused)
            yield from [job] * (1 if isinstance(job, str) else _array_size(job_id or ""))


def _is_step(row: Row, job_id: str | None) -> bool:
    """Without a job id, a step is recognized by the columns that only a job has."""
    if job_id:
        return "." in job_id.partition("[")[0]
    job_columns = [name for name in ("partition", "timelimit", "reqtres") if name in row.columns]
    return bool(job_columns and row.text("submit")) and not row.text(*job_columns)


def _parse_job(row: Row, unused: Unused) -> TraceJob | str:
    submitted, start, end = (row.parsed(_parse_time, name) for name in ("submit", "start", "end"))
    if (seconds := row.number("elapsedraw")) is None:
        seconds = row.parsed(_slurm_seconds, "elapsed")
    if seconds is None and start and end:
        seconds = end - start
    allocated, requested = (row.parsed(_parse_tres, n) or {} for n in ("alloctres", "reqtres"))
    if submitted is None:
        return "no submit time"
    # A job that was cancelled while pending may have its cancellation as its start.
    if ("start" in row.columns and start is None) or (
        "alloctres" in row.columns and not allocated and seconds == 0
    ):
        return "never started"
    is_unfinished = (row.text("state") or "").startswith(_UNFINISHED_STATES)
    if seconds is None or ("end" in row.columns and end is None) or is_unfinished:
        return "no end or elapsed time"

    def get_count(tres: str, allocated_columns: tuple[str, str], column: str) -> float | None:
        """What was allocated, or else what was requested."""
        if (count := allocated.get(tres)) is None:
            count = row.parsed(_slurm_count, *allocated_columns, column)
        return requested.get(tres) if count is None else count

    if not (cpus := get_count("cpu", ("alloccpus", "ncpus"), "reqcpus")):
        return "no CPU count"
    node_count = get_count("node", ("nnodes", "allocnodes"), "reqnodes")
    if node_count is None and "nnodes" in row.columns:
        return "no node count"
    nodes, tres = max(int(node_count or 1), 1), requested | allocated
    unused.resources.update(name for name in tres.keys() - _ACCOUNTED_TRES if tres[name])
    amount, per = (
        (tres["mem"], "") if "mem" in tres else row.parsed(_slurm_memory, "reqmem") or (0, "")
    )
    memory = max(amount * {"c": cpus / nodes, "n": 1, "": 1 / nodes}[per], MEMORY_BYTES_MIN)
    gpu_millis = math.ceil((_count_gpus(allocated) or _count_gpus(requested)) / nodes) * WHOLE_GPU
    limit = row.parsed(_slurm_seconds, "timelimit") or row.parsed(_parse_minutes, "timelimitraw")
    size = 1000 * cpus / nodes, memory
    return TraceJob(
        submitted, seconds, nodes, *size, "batch", limit, gang=nodes > 1, gpu_millis=gpu_millis
    )


def _count_gpus(tres: dict[str, float]) -> float:
    """`gres/gpu` is the total of the typed entries, but a site may track only those."""
    return tres.get(_GPU) or sum(n for name, n in tres.items() if name.startswith(f"{_GPU}:"))


def _parse_tres(text: str) -> dict[str, float]:
    amounts = {}
    for entry in text.split(","):
        name, _, amount = entry.strip().partition("=")
        if not (match := re.fullmatch(r"([\d.]+)([KMGTP]?)", amount)):
            raise InputError(f'"{entry}" is not a TRES entry. Write it like cpu=8,mem=16G.')
        unit = match[2] or ("M" if name == "mem" else "")
        amounts[name] = number(match[1]) * _UNIT_FACTORS[unit]
    return amounts


def _parse_time(text: str) -> float:
    """The standard format, or seconds since the epoch from SLURM_TIME_FORMAT=%s."""
    try:
        return number(text) if re.fullmatch(r"\d{9,11}", text) else moment(text)
    except InputError:
        raise InputError(
            f'"{text}" is not a time like 2024-01-31T09:00:00. Unset SLURM_TIME_FORMAT.'
        ) from None


def _parse_minutes(text: str) -> float | None:
    return None if text.lower() in _NO_DURATION else 60 * number(text)


def _slurm_seconds(text: str) -> float | None:
    if text.lower() in _NO_DURATION:
        return None
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+(?:\.\d+)?)", text)):
        raise InputError(f'"{text}" is not a Slurm duration. Write it like 1-02:30:00.')
    return sum(
        float(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True)
    )


def _slurm_count(text: str) -> float:
    return number(text[:-1]) * 1024 if text.endswith("K") else number(text)


def _slurm_memory(text: str) -> tuple[float, str]:
    """The bytes, and whether they are per CPU ("c"), per node ("n") or for the job ("")."""
    if not (match := re.fullmatch(r"([\d.]*)([KMGTP]?)([cn]?)\??", text)):
        raise InputError(f'"{text}" is not a Slurm size. Write it like 4G or 3000Mc.')
    amount = number(match[1] or "0") * _UNIT_FACTORS[match[2] or "M"]
    if _PER_CPU_FLAG_BYTES < amount < 2 * _PER_CPU_FLAG_BYTES:
        return amount - _PER_CPU_FLAG_BYTES, "c"
    return amount, match[3]


def _array_size(job_id: str) -> int:
    spans = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", job_id.partition("[")[2].partition("%")[0])
    size = sum(len(range(int(a), int(b or a) + 1, int(step or 1))) for a, b, step in spans)
    if size > TASKS_MAX:
        raise InputError(f'"{job_id}" is an array of over {TASKS_MAX:,} jobs. Correct it.')
    return size or 1
