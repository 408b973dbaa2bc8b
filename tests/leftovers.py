"""What a local cell might leave behind."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from cellsched.agents.hierarchy import NoCgroupsError, own_hierarchy


def cgroups():
    with suppress(NoCgroupsError):
        return {
            path
            for base in own_hierarchy().paths.values()
            for path in Path(base).glob("cellsched*")
        }
    return set()


def processes_of(directory):
    """Whatever names the directory in its command or environment, or works inside it."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ", "cwd"])
        if str(directory) in str(process.info) and process.pid != os.getpid()
    ]
