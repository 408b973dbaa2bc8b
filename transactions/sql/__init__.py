"""The functions that write to a cell."""

from importlib.resources import files

# In this order, since each file uses those before it.
_FILES = """
    common schedulers room quota reservations gangs judge eviction placing fallbacks collisions
    commit allocs jobs services pipelines machines exclusions reports late_successes upkeep
    plans
"""


def scripts() -> list[str]:
    return [files(__name__).joinpath(f"{name}.sql").read_text("utf-8") for name in _FILES.split()]
