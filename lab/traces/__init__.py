"""Public and private workload traces, as jobs and machines. docs/traces.md gives each mapping."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.records import Machine
from cellsched.cellstate.shape import GPUS_MAX, WHOLE_GPU, gpu_counters
from cellsched.cellstate.spec import TASKS_MAX
from cellsched.lab.traces import google, openb, plain, sacct, swf
from cellsched.lab.traces.items import TraceJob, Unused

_FORMATS = {"swf": swf, "google-2011": google, "openb": openb, "sacct": sacct, "csv": plain}


@dataclass(frozen=True)
class Trace:
    jobs: list[TraceJob]
    """In order of submission, with the first at time 0."""
    skipped: dict[str, int]
    unused: Unused


def read_trace(path: Path, format: str) -> Trace:
    jobs, skipped, unused = [], Counter[str](), Unused()
    for item in _FORMATS[format].read_jobs(path, unused):
        if isinstance(item, str):
            skipped[item] += 1
        elif item.seconds < 0:
            skipped["negative run time"] += 1
        elif min(item.tasks, item.cpu_millis, item.memory_bytes) <= 0:
            skipped["no size"] += 1
        elif item.tasks > TASKS_MAX:
            skipped[f"over {TASKS_MAX:,} tasks"] += 1
        elif item.gpu_millis > GPUS_MAX * WHOLE_GPU:
            skipped[f"over {GPUS_MAX} GPUs per task"] += 1
        else:
            jobs.append(item)
    if not jobs:
        reasons = "".join(f" Skipped {count:,}: {reason}." for reason, count in skipped.items())
        raise InputError(f'{path} holds no job.{reasons} Check the file and its "format".')
    jobs.sort(key=lambda job: job.submitted)
    first = jobs[0].submitted
    jobs = [job._replace(submitted=job.submitted - first) for job in jobs]
    return Trace(jobs, dict(skipped), unused)


def read_machines(path: Path, format: str) -> list[Machine]:
    sizes = list(_FORMATS[format].read_machines(path))
    if not sizes:
        raise InputError(f'{path} describes no machine. Check the file and its "format".')
    return [
        Machine(id, f"m{id}", cpu, memory, labels, counters=gpu_counters(range(gpus)))
        for id, (cpu, memory, labels, gpus) in enumerate(sizes)
    ]
