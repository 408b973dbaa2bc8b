"""A policy with an option and outside data: it prefers the machines that hold a job's dataset.

    cellsched scheduler run locality --option catalogue=datasets.json

The catalogue maps each dataset to machine names. A job names its own in `hints: {dataset: ...}`.
"""

import json
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cellsched.schedulers import Job, Machines, Scheduler


class Locality(Scheduler):
    def __init__(self, catalogue: str) -> None:
        self.catalogue = Path(catalogue)

    def refresh(self) -> None:
        self.holders: dict[str, list[str]] = json.loads(self.catalogue.read_bytes())

    def score(self, job: Job, machines: Machines) -> ArrayLike:
        is_local = np.isin(machines.name, self.holders.get(job.hints.get("dataset", ""), []))
        return 2 * is_local + machines.free_share
