"""The plug-in API, the built-in policies, and the runtime that drives any of them.

Policies compute; the runtime commits. A policy gets its time and randomness passed in and does no
I/O outside `refresh`, so the same class runs in a live cell and in a unit test.
"""

from cellsched.cellstate.machines import Machines
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.records import Job
from cellsched.cellstate.snapshot import ClaimError, Snapshot
from cellsched.schedulers.context import Context
from cellsched.schedulers.policy import Scheduler
from cellsched.schedulers.preemption import preempt
from cellsched.schedulers.reserving import reserve

__all__ = [
    "ClaimError",
    "Context",
    "Job",
    "Machines",
    "Placements",
    "Scheduler",
    "Snapshot",
    "preempt",
    "reserve",
]
