"""Finds a host's NVIDIA GPUs."""

import csv
import os
import shutil
import subprocess
from itertools import takewhile
from typing import NamedTuple

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.shape import GPUS_MAX

_QUERY = "--query-gpu=index,uuid,name,mig.mode.current", "--format=csv,noheader"
_NO_DEVICE_CODE = 6
_TIMEOUT_SECONDS = 60


class Gpu(NamedTuple):
    device: int
    """In the order of the PCI bus, as nvidia-smi counts."""
    model: str = ""
    uuid: str = ""
    has_mig: bool = False


def query_gpus() -> tuple[list[Gpu], str | None]:
    """Returns the GPUs that nvidia-smi lists, and its error if any. One GPU can fail alone."""
    if not (program := shutil.which("nvidia-smi")):
        return [], None
    try:
        result = subprocess.run(
            [program, *_QUERY], capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [], f"nvidia-smi timed out after {_TIMEOUT_SECONDS}s"
    except OSError as error:
        return [], f"nvidia-smi cannot run: {error.strerror}"
    gpus, messages = [], result.stderr.splitlines()
    for row in csv.reader(result.stdout.strip().splitlines(), skipinitialspace=True):
        if len(row) >= 3 and row[0].isdecimal() and row[1].startswith("GPU-"):
            gpus.append(Gpu(int(row[0]), row[2], row[1], row[-1] == "Enabled"))
        else:
            messages.append(", ".join(row))
    if result.returncode == _NO_DEVICE_CODE or not (result.returncode or messages):
        return gpus, None
    return gpus, f"nvidia-smi exited with code {result.returncode}: {' '.join(messages)}"


def select_gpus(listed: list[Gpu], count: int | None) -> list[Gpu]:
    """The GPUs to offer: the listed ones, or the first `count` whether listed or not.

    Only those in CUDA_VISIBLE_DEVICES, if it is set. CUDA cannot use a MIG-enabled GPU whole.
    """
    devices = {} if count is None else {index: Gpu(index) for index in range(GPUS_MAX)}
    devices |= {gpu.device: gpu for gpu in listed}
    gpus = list(devices.values())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        matches = (_find_gpu(gpus, entry.strip()) for entry in visible.split(","))
        # As in CUDA, an invalid entry ends the list.
        gpus = list(dict.fromkeys(filter(None, takewhile(bool, matches))))
    if count is not None and any(gpu.has_mig for gpu in listed):
        gpus = [gpu for gpu in gpus if gpu in listed]
    gpus = [gpu for gpu in gpus if not gpu.has_mig]
    if count is not None and count > len(gpus):
        raise InputError(
            f"--gpus is {count}, but CUDA_VISIBLE_DEVICES and MIG mode leave {len(gpus)} usable. "
            "Lower --gpus."
        )
    return sorted(gpus[:count])


def _find_gpu(gpus: list[Gpu], entry: str) -> Gpu | None:
    if entry.startswith("GPU-"):
        return next((gpu for gpu in gpus if gpu.uuid.startswith(entry)), None)
    return next((gpu for gpu in gpus if str(gpu.device) == entry), None)
