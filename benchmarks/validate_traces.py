"""Sets the lab beside published results on two public traces. See docs/validation.md.

The argument is a folder with swf/KTH-SP2_log.swf and Alibaba's lists in openb/.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cellsched.cellstate.errors import InputError
from cellsched.lab import compare, pack
from cellsched.schedulers import Job, Machines, Scheduler

# jad-darrous/predictsim, commit 174c453: the mean bounded slowdown.
BACKFILLING = {"EASY": (False, 92.58), "EASY, shortest backfilled first": (True, 69.41)}
SLOWDOWN_TOLERANCE = 0.02
# Weng et al., "Beware of Fragmentation" (USENIX ATC 2023): per cent of the GPUs allocated.
PACKING = {
    "default": {"Random": 87.47, "BestFit": 93.08, "FGD": 95.39},
    "gpuspec33": {"Random": 86.46, "BestFit": 93.09, "FGD": 94.55},
}
PACKING_TOLERANCE = 0.3


class BestFit(Scheduler):
    """As that paper defines it, against the largest node of the trace."""

    def score(self, job: Job, machines: Machines) -> ArrayLike:
        cpu_left = machines.free.cpu_millis - job.cpu_millis
        gpu_left = machines.free.gpu_millis - job.gpu_millis
        return np.asarray(100 * (1 - 0.5 * cpu_left / 128_000 - 0.5 * gpu_left / 8000), int)


def backfilling(traces: Path) -> bool:
    trace, agrees = {"trace": traces / "swf/KTH-SP2_log.swf", "format": "swf"}, True
    instant = {"policy": "easy", "job_time": "0s", "task_time": "0s", "options": {}}
    experiment = {"cell": trace, "workloads": {"batch": trace}, "schedulers": {"batch": instant}}
    sweep = {"schedulers.batch.options.shortest_first": [each for each, _ in BACKFILLING.values()]}
    rows = compare(experiment | {"sweep": sweep}, seeds=1).rows
    print("| Policy | Ours | Published |\n|---|---|---|")
    for (name, (_, theirs)), row in zip(BACKFILLING.items(), rows, strict=True):
        ours = row["bounded_slowdown"]["mean"]
        agrees &= abs(ours - theirs) <= SLOWDOWN_TOLERANCE
        print(f"| {name} | {ours:.2f} | {theirs} |", flush=True)
    return agrees


def packing(traces: Path) -> bool:
    agrees = True
    print("\n| Pod list | Policy | Ours | Published |\n|---|---|---|---|")
    for pods, published in PACKING.items():
        experiment: dict[str, Any] = {
            "cell": {"trace": traces / "openb/openb_node_list_gpu_node.csv", "format": "openb"},
            "workloads": {
                "pods": {"trace": traces / f"openb/openb_pod_list_{pods}.csv", "format": "openb"}
            },
            "schedulers": {"pods": {}},
        }
        rows = pack(experiment, ["random-fit", BestFit, "batch"], demand=1.3, seeds=10)
        for (name, theirs), row in zip(published.items(), rows, strict=True):
            ours, error = 100 * row["gpu"]["mean"], 100 * row["gpu"]["ci95"]
            agrees &= ours >= theirs if name == "FGD" else abs(ours - theirs) <= PACKING_TOLERANCE
            label = f"`{row['point']['policy']}` beside {name}" if name != "BestFit" else name
            print(f"| {pods} | {label} | {ours:.2f} ±{error:.2f} | {theirs} |", flush=True)
    return agrees


if __name__ == "__main__":
    try:
        if not all([backfilling(Path(sys.argv[1])), packing(Path(sys.argv[1]))]):
            sys.exit("A figure disagrees with the published one.")
    except InputError as error:
        sys.exit(f"{error} docs/validation.md says where to get the traces.")
