"""Replaces the lease clock of each process that has this directory on PYTHONPATH."""

import os
import time

read_real_clock = time.clock_gettime


def read_clock(clock_id):
    if clock_id == time.CLOCK_BOOTTIME:
        return float(os.readlink(os.environ["TEST_LEASE_CLOCK"]))
    return read_real_clock(clock_id)


time.clock_gettime = read_clock
