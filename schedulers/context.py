"""The time and the randomness that a policy is given."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cellsched.schedulers.shortlist import Shortlist


def _no_shortlist() -> Shortlist:
    return Shortlist(np.random.default_rng(0))


@dataclass(frozen=True)
class Context:
    now: float
    """In seconds, on the clock of `Job.submitted_at`."""
    rng: np.random.Generator
    seconds_left: Callable[[], float] = lambda: float("inf")
    """The time budget. Stop when it is spent: what you claimed counts, and you are called again."""
    shortlist: Shortlist = field(default_factory=_no_shortlist)
    """Where this replica should look first."""
    is_repair: bool = False
    """The job's `tasks` are those that lost their room. Its other claims are in `machine_ids`."""

    @classmethod
    def live(cls, rng: np.random.Generator, budget_seconds: float, **more: Any) -> Context:
        deadline = time.monotonic() + budget_seconds
        return cls(time.time(), rng, lambda: deadline - time.monotonic(), **more)
