"""The lab: the policy classes that run live, compared in virtual time.

An experiment and a seed decide everything but measured times, so results repeat exactly, on any
number of workers. No database is involved: commits go through the in-memory model.
"""

from cellsched.lab.packing import pack
from cellsched.lab.results import Results
from cellsched.lab.runner import compare

__all__ = ["Results", "compare", "pack"]
