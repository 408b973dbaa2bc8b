"""Alibaba's openb pod and node lists."""

import math
from pathlib import Path

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.shape import GPUS_MAX, WHOLE_GPU, as_constraints
from cellsched.cellstate.validation import CPU_MILLIS_MIN, MEMORY_BYTES_MIN
from cellsched.lab.traces.items import Reading, Sizes, TraceJob, Unused
from cellsched.lab.traces.tables import Row, read_table

_POD_COLUMNS = (
    *("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli", "gpu_spec", "qos"),
    *("creation_time", "deletion_time", "scheduled_time"),
)
_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")


def read_jobs(path: Path, unused: Unused) -> Reading:
    for row in read_table(
        path, _POD_COLUMNS[:3], known=_POD_COLUMNS, unused_columns=unused.columns
    ):
        if row.number("cpu_milli") is None or row.number("memory_mib") is None:
            yield "unknown CPU or memory"
            continue
        created, began = row.number("creation_time"), row.number("scheduled_time", "creation_time")
        ended = row.number("deletion_time")
        gpus, models = _gpus(path, row, "num_gpu"), row.text("gpu_spec")
        if not gpus and row.number("gpu_milli"):
            gpus = 1
        share = int(row.number("gpu_milli") or WHOLE_GPU) if gpus == 1 else WHOLE_GPU
        if not 0 < share <= WHOLE_GPU:
            raise InputError(f"{path}:{row.line}: gpu_milli is from 0 to 1000. Correct it.")
        yield TraceJob(
            created or 0,
            math.inf if ended is None else ended - (began or 0),
            1,
            max(row.number("cpu_milli") or 0, CPU_MILLIS_MIN),
            max((row.number("memory_mib") or 0) * 2**20, MEMORY_BYTES_MIN),
            "service" if (row.text("qos") or "").upper() == "LS" else "batch",
            gpu_millis=gpus * share,
            constraints=as_constraints({"model": models.split("|")} if models else {}),
        )


def read_machines(path: Path) -> Sizes:
    for row in read_table(path, _NODE_COLUMNS[:3], known=_NODE_COLUMNS):
        cpu, memory = int(row.number("cpu_milli") or 0), int(row.number("memory_mib") or 0) << 20
        if min(cpu, memory) <= 0:
            raise InputError(
                f"{path}:{row.line}: this machine has no CPU or no memory. Correct it."
            )
        labels = {"model": model} if (model := row.text("model")) else {}
        yield cpu, memory, labels, _gpus(path, row, "gpu")


def _gpus(path: Path, row: Row, column: str) -> int:
    if (gpus := row.number(column) or 0) not in range(GPUS_MAX + 1):
        raise InputError(f"{path}:{row.line}: {column} is from 0 to {GPUS_MAX}. Correct it.")
    return int(gpus)
