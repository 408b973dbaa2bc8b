"""Reclamation: what a task is thought to need, given what it asked for and what it uses."""

import math

RECLAIM_AFTER_SECONDS = 300.0
"""A task is charged in full for this long, and afterwards for its peak over as long a time."""
MARGIN = 1.15
_STEPS = 20


def estimate(use: float, request: int) -> int:
    """In twentieths of the request, so that small swings cost the cell no write."""
    steps = min(max(math.ceil(use * MARGIN / request * _STEPS), 1), _STEPS)
    return -(-request * steps // _STEPS)
