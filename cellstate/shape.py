"""What a task needs, as named amounts.

Every resource of a machine is an integer under a name. All but the four below are its counters:
"disk", each GPU device ("gpu:0", in thousandths), each port ("port:80"), and any that it declares.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from cellsched.cellstate.bands import PRODUCTION

CPU, MEMORY = "cpu", "memory"
PRODUCTION_CPU, PRODUCTION_MEMORY = "production:cpu", "production:memory"
"""Production requests have sums of their own, which reclamation never lowers."""
GPU, DISK = "gpu", "disk"
DYNAMIC_PORTS = "port:*"
WHOLE_JOB = "\tcell"
"""`max_running`, as a key of `max_per`: no machine can have this label, so all are one domain."""
WHOLE_GPU = 1000
GPUS_MAX = 63

Constraints = tuple[tuple[str, tuple[str, ...]], ...]
Counters = tuple[tuple[str, int], ...]


class Shape(NamedTuple):
    """All that decides whether a task fits on a machine, and in its quota."""

    cpu_millis: int
    memory_bytes: int
    constraints: Constraints = ()
    simulated: bool = False
    production: bool = False
    gpu_millis: int = 0
    """A share of one device, or a number of whole ones."""
    counters: Counters = ()
    pooled: Counters = ()
    """The counters that it takes from the cell, not from its machine."""
    capabilities: tuple[str, ...] = ()
    """The job keys that its machine's agent must have declared."""
    excluded_machine_ids: tuple[int, ...] = ()
    """The machines that its job avoids, since its tasks failed there."""

    @classmethod
    def of(
        cls,
        cpu_millis: int,
        memory_bytes: int,
        constraints: Mapping[str, Sequence[str]] | None = None,
        simulated: bool = False,
        priority: int = 0,
        asks: Mapping[str, int] | None = None,
        pooled: Collection[str] = (),
        capabilities: Sequence[str] | None = None,
        excluded_machine_ids: Sequence[int] | None = None,
    ) -> Self:
        wanted = as_constraints(constraints) if constraints else ()
        plain = cpu_millis, memory_bytes, wanted, simulated, priority >= PRODUCTION
        if not (asks or capabilities or excluded_machine_ids):
            return cls(*plain)
        asks = asks or {}
        named = sorted(item for item in asks.items() if item[0] != GPU)
        own = tuple(item for item in named if item[0] not in pooled)
        shared = tuple(item for item in named if item[0] in pooled)
        selection = tuple(capabilities or ()), tuple(excluded_machine_ids or ())
        return cls(*plain, asks.get(GPU, 0), own, shared, *selection)

    @property
    def eligibility_key(self) -> tuple[Constraints, bool, tuple[str, ...], tuple[int, ...]]:
        """Equal for shapes that may run on the same machines."""
        return self.constraints, self.simulated, self.capabilities, self.excluded_machine_ids

    @property
    def gpu_count(self) -> int:
        return -(-self.gpu_millis // WHOLE_GPU)

    @property
    def gpu_share(self) -> int:
        """What it takes of each of its devices."""
        return min(self.gpu_millis, WHOLE_GPU)

    def holds(self, devices: Iterable[int] = ()) -> dict[str, int]:
        """The counters that it takes from its machine."""
        return dict(self.counters) | {f"{GPU}:{device}": self.gpu_share for device in devices}

    def needs(self, devices: Iterable[int] = ()) -> dict[str, int]:
        """All that it takes from its machine."""
        needs = {CPU: self.cpu_millis, MEMORY: self.memory_bytes}
        if self.production:
            needs |= {PRODUCTION_CPU: self.cpu_millis, PRODUCTION_MEMORY: self.memory_bytes}
        return needs | self.holds(devices) if self.counters or self.gpu_millis else needs

    def demand(self) -> dict[str, int]:
        """What it counts for in a quota."""
        gpu = {GPU: self.gpu_millis} if self.gpu_millis else {}
        sizes = {CPU: self.cpu_millis, MEMORY: self.memory_bytes}
        return sizes | gpu | dict(self.counters + self.pooled)


def implied_amount(name: str) -> int:
    """What a machine has of a counter that it never declared."""
    return 5000 if name == DYNAMIC_PORTS else int(name.startswith("port:"))


def gpu_counters(devices: Iterable[int]) -> dict[str, int]:
    return {f"{GPU}:{device}": WHOLE_GPU for device in devices}


def devices_among(names: Iterable[str]) -> list[int]:
    return sorted(int(name[4:]) for name in names if name.startswith(f"{GPU}:"))


def devices_in(bits: int) -> list[int]:
    return [device for device in range(bits.bit_length()) if bits >> device & 1]


def as_constraints(choices: Mapping[str, Sequence[str]]) -> Constraints:
    return tuple(sorted([(key, tuple(values)) for key, values in choices.items()]))


def satisfies(labels: Mapping[str, str], constraints: Constraints) -> bool:
    return all(labels.get(key) in values for key, values in constraints)
