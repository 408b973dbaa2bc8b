"""Run it with: cellsched scheduler run examples/emptiest.py:Emptiest"""

from numpy.typing import ArrayLike

from cellsched.schedulers import Job, Machines, Scheduler


class Emptiest(Scheduler):
    def score(self, job: Job, machines: Machines) -> ArrayLike:
        return machines.free.cpu_millis
