"""Priorities, the bands that they fall into, and who may evict whom."""

PRIORITIES = {"best-effort": 0, "batch": 100, "production": 200, "monitoring": 300}
BANDS = tuple(PRIORITIES)
PRODUCTION = PRIORITIES["production"]
PRIORITY_MAX = 399


def band_of(priority: int) -> str:
    return BANDS[priority // 100]


def evicts_below(priority: int) -> int:
    """Production and monitoring spare their own band, so that evictions cannot cascade there."""
    return priority if priority < PRODUCTION else priority // 100 * 100
