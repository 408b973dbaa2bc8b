"""The records that pass from a server through an agent to its supervisor, and back.

The supervisor imports this module, so it uses only the standard library. `wire` states how the
records may change.
"""

from dataclasses import dataclass
from typing import Any, Literal

PROTOCOL_VERSION = 1
CAPABILITIES: frozenset[str] = frozenset({"kill_mode", "rlimits", "umask"})
"""The job keys, of those added since spec format 1, that this agent and supervisor implement."""
GRACE_SECONDS_MAX = 3600.0
FORCED_GRACE_SECONDS_MAX = 300.0
"""After a timeout, and when the machine shuts down."""
DEFAULT_UMASK = 0o022
ANYTHING = "*"
"""What the guest of an alloc holds, since it may be using any of the alloc's counters."""
REQUIRED_PROGRAMS_VARIABLE = "CELLSCHED_REQUIRED_PROGRAMS"
"""Paths, separated by colons, without which the task must not start. It is a variable and not a job
key, so that `run` can still use machines whose agent ignores it."""

Stream = Literal["stdout", "stderr"]
Reason = Literal[
    "error",
    "oom",
    "disk",
    "timeout",
    "unhealthy",
    "start_failed",
    "stopped",
    "preempted",
    "drained",
    "lost",
]


@dataclass(frozen=True, slots=True)
class Launch:
    """How to run a task. A fake machine gets `simulate_seconds` instead of a command."""

    command: list[str] | None
    env: dict[str, str]
    user: str
    team: str = "default"
    workdir: str | None = None
    timeout_seconds: float | None = None
    grace_seconds: float = 10.0
    max_processes: int = 4096
    simulate_seconds: float | None = None
    secret_names: tuple[str, ...] = ()
    """The variables in `env` that hold secrets."""
    chosen_ports: tuple[int, ...] = ()
    """Those whose numbers the job left to the cell."""
    image: dict[str, str | None] | None = None
    """Its source, sha256 and key."""
    volumes: tuple[str, ...] = ()
    root: str | None = None
    """Where the agent has put the image."""
    refusal: tuple[Reason, str | None] | None = None
    """It is not to start, but to end so."""
    kill_mode: str = "all"
    umask: int = DEFAULT_UMASK
    rlimits: dict[str, int | str] | None = None
    """Soft limits by name, each a number or "unlimited"."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One attempt at one task, as its machine knows it. Times are by the machine's clock."""

    id: int
    job_id: int
    index: int
    cpu_millis: int
    memory_bytes: int
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    reason: Reason | None = None
    """Why it ended; None for success."""
    message: str | None = None
    cpu_seconds: float | None = None
    cpu_peak_millis: int | None = None
    memory_peak_bytes: int | None = None
    priority: int = 100
    holds: tuple[str, ...] = ()
    """The names of the devices, ports and other counters that it has some of."""
    at_most_once: bool = False
    disk_bytes: int | None = None
    check: dict[str, Any] | None = None
    """Its health check, with the port as a number."""
    is_healthy: bool = False
    root: str | None = None
    tails: dict[Stream, tuple[int, str]] | None = None
    """The end of each stream so far: its offset, and its bytes in base64."""
