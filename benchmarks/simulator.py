"""Times one simulated day of the example experiment, on one core, from its settings to its rows."""

import gc
import statistics
import time
from pathlib import Path
from typing import Any

from cellsched.lab import compare
from cellsched.lab.sweep import load_sweep

RUNS = 3

if __name__ == "__main__":
    example = Path(__file__).parents[1] / "examples/experiments/omega.yaml"
    settings: dict[str, Any] = load_sweep(example).settings | {"sweep": {}, "seeds": 1}
    for machines in (1000, 10_000, 100_000):
        settings["cell"]["machines"], times = machines, []
        for _ in range(RUNS):
            gc.collect()  # the run before this one
            began = time.perf_counter()
            tasks = sum(run["tasks_placed"] for run in compare(settings).per_seed)
            times.append(time.perf_counter() - began)
        print(
            f"a day of {tasks:,} tasks on {machines:7,} machines: {statistics.median(times):.2f} s"
        )
