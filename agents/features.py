"""Probes a host's optional features when its agent starts, and reports them as labels."""

import os
import subprocess
from typing import Any

from cellsched.agents.gpus import Gpu, query_gpus, select_gpus
from cellsched.agents.sandbox import ISOLATION_OPTIONS, find_bubblewrap

ERROR_LABELS = {
    "gpu-error": "Fix the driver and restart the agent, or pass --gpus N.",
    "bubblewrap-error": "Allow unprivileged user namespaces, and restart the agent.",
}
"""The labels that hold a probe's error, each with its remedy."""
_LABEL_LENGTH_MAX = 253
_TIMEOUT_SECONDS = 30
_NOBODY_ID = 65534


def probe_features(gpu_count: int | None) -> tuple[list[Gpu], dict[str, str]]:
    """Returns the GPUs to offer, and the labels."""
    listed, error = ([], None) if gpu_count == 0 else query_gpus()
    gpus = select_gpus(listed, gpu_count)
    labels = _probe_bubblewrap()
    if error and gpu_count is None:
        labels["gpu-error"] = error
    if len({gpu.model for gpu in gpus}) == 1 and gpus[0].model:
        labels["gpu-model"] = gpus[0].model
    return gpus, {key: _format_label(value) for key, value in labels.items()}


def _probe_bubblewrap() -> dict[str, str]:
    """Runs it as an unprivileged user, as tasks do."""
    if not (program := find_bubblewrap()):
        return {}
    mounts = "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"
    argv = [program, *ISOLATION_OPTIONS, *mounts, "--", "/bin/sh", "-c", ":"]
    user: Any = {"user": _NOBODY_ID, "group": _NOBODY_ID} if os.geteuid() == 0 else {}
    try:
        result = subprocess.run(
            argv, capture_output=True, cwd="/", env={}, timeout=_TIMEOUT_SECONDS, **user
        )
    except subprocess.TimeoutExpired:
        return {"bubblewrap-error": f"bwrap timed out after {_TIMEOUT_SECONDS}s"}
    except OSError as error:
        return {"bubblewrap-error": f"bwrap cannot run: {error.strerror}"}
    if result.returncode:
        message = result.stderr.decode(errors="replace")
        return {"bubblewrap-error": f"bwrap exited with code {result.returncode}: {message}"}
    return {"bubblewrap": "yes"}


def _format_label(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return printable[:_LABEL_LENGTH_MAX].rstrip(" .:")
