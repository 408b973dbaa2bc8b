"""The Standard Workload Format of the Parallel Workloads Archive."""

import math
import re
from contextlib import suppress
from pathlib import Path

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.validation import MEMORY_BYTES_MIN
from cellsched.lab.traces.items import Reading, Sizes, TraceJob, Unused
from cellsched.lab.traces.tables import Row, lines_of

_SWF_COLUMNS = {
    "submit": 1,
    "run": 3,
    "allocated": 4,
    "used memory": 6,
    "requested": 7,
    "estimate": 8,
    "memory": 9,
    "status": 10,
    "preceding job": 16,
}
_PARTIAL_STATUSES = 2, 3, 4
_UNKNOWN_TIME = "unknown submit or run time"


def read_jobs(path: Path, unused: Unused) -> Reading:
    """A preempted job has a record per partial execution, and may also have a summary record."""
    partial_jobs: dict[str, TraceJob] = {}
    summarized_job_numbers, unknown_job_numbers = set(), []
    for line, text in lines_of(path, errors="replace"):
        if text.lstrip(' "').startswith(";"):
            continue
        if len(cells := text.split()) < 18:
            cells = re.split(r"\s*[,;]\s*", text.strip())
        if len(cells) < 18:
            raise InputError(f'{path}:{line}: an SWF row has 18 fields. Check it, and "format".')
        fields, job_number = _parse_fields(Row(path, line, cells, _SWF_COLUMNS)), cells[0]
        submit, run, allocated, used_kib, requested, estimate, kib, status, preceding_job = fields
        if preceding_job > 0:
            unused.columns.add("preceding job number")
        tasks = int(requested if requested > 0 else allocated)
        memory = max((kib if kib > 0 else used_kib) * 1024, MEMORY_BYTES_MIN)
        timeout = estimate if estimate > 0 else None
        job = TraceJob(submit, run, tasks, 1000, memory, "batch", timeout, gang=True)
        if status in _PARTIAL_STATUSES:
            # Only the first partial execution has the submit time.
            if first := partial_jobs.get(job_number):
                is_known = min(first.seconds, run) >= 0
                job = first._replace(seconds=first.seconds + run if is_known else -1)
            partial_jobs[job_number] = job
        elif submit < 0 or run < 0:
            unknown_job_numbers.append(job_number)
        else:
            summarized_job_numbers.add(job_number)
            yield job
    yield from (_UNKNOWN_TIME for each in unknown_job_numbers if each not in partial_jobs)
    for job_number, job in partial_jobs.items():
        if job_number not in summarized_job_numbers:
            yield job if min(job.submitted, job.seconds) >= 0 else _UNKNOWN_TIME


def _parse_fields(row: Row) -> list[float]:
    """-1 for an unknown value. Plain numbers take a fast path, since logs have millions of rows."""
    with suppress(ValueError):
        values = [float(row.cells[index]) for index in _SWF_COLUMNS.values()]
        if math.isfinite(sum(values)):
            return values
    return [-1 if (value := row.number(name)) is None else value for name in _SWF_COLUMNS]


def read_machines(path: Path) -> Sizes:
    """A log may omit MaxProcs if each node has one processor."""
    for key in ("MaxProcs", "MaxNodes"):
        for _, text in lines_of(path, errors="replace"):
            if match := re.match(rf"\W*{key}:\s*(\d{{1,6}})\b", text):
                return iter([(1000, 1 << 40, {}, 0)] * int(match[1]))
    raise InputError(f'{path} has no "; MaxProcs:" line. Describe the cell with "machines".')
