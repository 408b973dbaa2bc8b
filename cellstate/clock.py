"""The clock by which servers, agents and supervisors measure leases."""

import time


def read_lease_clock() -> float:
    """The same in every process of a host, and it runs on while the host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
