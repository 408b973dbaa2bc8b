"""Google's clusterdata-2011: task events and machine events."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from cellsched.lab.traces.items import Reading, Sizes, TraceJob, Unused
from cellsched.lab.traces.tables import read_table

# What 1.0 stands for in Google's normalised sizes. The trace does not say; only ratios matter.
GOOGLE_CPU_MILLIS, GOOGLE_MEMORY_BYTES = 64_000, 256 << 30

_GOOGLE_TASKS = "time missing job task machine event user class priority cpu memory disk apart"
_SCHEDULE, _ENDINGS = 1, (2, 3, 4, 5, 6)


@dataclass(slots=True)
class _GoogleTask:
    submitted: float
    request: tuple[float, float, str] | None = None
    started: float | None = None
    ended: float | None = None


def read_jobs(path: Path, unused: Unused) -> Reading:
    """Each task's first run. The tasks of a job that are alike last their mean time."""
    tasks: dict[tuple[str | None, str | None], _GoogleTask] = {}
    last = 0.0
    for row in read_table(path, (), _GOOGLE_TASKS.split()):
        micros, event = row.number("time") or 0, row.number("event")
        if micros >= 2**62:  # the trace's mark for "after the end"
            continue
        now = max(micros / 1e6 - 600, 0)  # it starts at 600 s, and 0 means "before"
        last = max(last, now)
        if (task := tasks.get(key := (row.text("job"), row.text("task")))) is None:
            task = tasks[key] = _GoogleTask(now)
        if not task.request and (cpu := row.number("cpu")) and (memory := row.number("memory")):
            serves = (row.number("priority") or 0) >= 9 and row.number("class") in (2, 3)
            task.request = cpu, memory, "service" if serves else "batch"
            if row.number("disk"):
                unused.resources.add("disk")
            if row.number("apart"):
                unused.columns.add("different machines restriction")
        if event == _SCHEDULE and task.started is None:
            task.started = now
        elif event in _ENDINGS and task.ended is None:
            task.ended = now

    alike = defaultdict(list)
    for (job, _), task in tasks.items():
        if not task.request:
            yield "a task with no size"
        elif task.ended is not None and (task.started is None or task.started > task.ended):
            yield "a task that ended before it ran"
        else:
            alike[job, task.request, task.ended is None].append(task)
    for (_, (cpu, memory, kind), _), group in alike.items():
        seconds = fmean(
            (t.ended if t.ended is not None else last) - (t.started or t.submitted) for t in group
        )
        size = cpu * GOOGLE_CPU_MILLIS, memory * GOOGLE_MEMORY_BYTES
        yield TraceJob(min(task.submitted for task in group), seconds, len(group), *size, kind)


def read_machines(path: Path) -> Sizes:
    sizes = {}
    for row in read_table(path, (), ["time", "machine", "event", "platform", "cpu", "memory"]):
        if (cpu := row.number("cpu")) and (memory := row.number("memory")):
            size = math.ceil(cpu * GOOGLE_CPU_MILLIS), math.ceil(memory * GOOGLE_MEMORY_BYTES)
            sizes[row.text("machine")] = *size, {"platform": row.text("platform") or "unknown"}, 0
    return iter(sizes.values())
