"""Times the peers on the cases of placement.py. docs/performance.md says how to install them.

Each driver in peers/ runs its peer in namespaces of its own, where only loopback exists.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import MACHINES

WIDE = f"--machines={MACHINES}", "--jobs=200", "--tasks=100"
NARROW = f"--machines={MACHINES}", "--jobs=3000", "--tasks=1"
SHOWN = "tasks_per_second", "start_latency_ms", "status_cli_ms", "peak_rss_mib"


def main(folder: Path) -> None:
    nomad, kubernetes, sbatch = folder / "nomad/bin", folder / "kube/bin", shutil.which("sbatch")
    cases = {
        "Nomad, 200 jobs of 100": ("nomad_place", nomad, *WIDE),
        "Nomad, the same at GOGC=100": ("nomad_place", nomad, *WIDE, "--gogc=100"),
        "Nomad, 3,000 jobs of 1": ("nomad_place", nomad, *NARROW),
        "Nomad, real tasks": ("nomad_run", nomad),
        "Kubernetes, 200 jobs of 100, backlog": ("kube_place", kubernetes, *WIDE, "--mode=drain"),
        "Kubernetes, 3,000 jobs of 1": ("kube_place", kubernetes, *NARROW, "--mode=e2e"),
        "Kubernetes, the same, backlog": ("kube_place", kubernetes, *NARROW, "--mode=drain"),
        "Slurm, real tasks": ("slurm_run", Path(sbatch or "absent/sbatch").parent),
    }
    for name, (driver, binaries, *options) in cases.items():
        if not Path(str(binaries)).is_dir():
            print(f"{name:40}not installed")
            continue
        argv = [
            sys.executable,
            Path(__file__).with_name("peers") / f"{driver}.py",
            binaries,
            *options,
        ]
        result = json.loads(subprocess.check_output(list(map(str, argv))))
        figures = {key: result[key] for key in SHOWN if key in result}
        print(f"{name:40}{figures if result.get('complete', True) else 'incomplete'}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
