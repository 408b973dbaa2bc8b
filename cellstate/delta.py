"""What a reader of the cell hands to a snapshot."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from cellsched.cellstate.bands import PRIORITY_MAX
from cellsched.cellstate.machine_table import Usage
from cellsched.cellstate.placements import Placements
from cellsched.cellstate.quotas import Quotas
from cellsched.cellstate.records import Job, Machine, Reservation

EVERY_PLACEMENT = PRIORITY_MAX + 1
"""Placements are read when some job's priority is under a given one. This one reads them always."""
Used = Mapping[int, tuple[int, int]]
"""Millicores and bytes, by machine id."""
TeamUse = Mapping[tuple[str, int], Sequence[int]]
"""By team and priority: the millicores, bytes and GPU thousandths that its live tasks asked for."""


@dataclass(frozen=True)
class Delta:
    """What changed since the last one. An id that is named but has no record is gone."""

    complete: bool = False
    """Everything is here, and replaces whatever the reader had."""
    described_ids: Collection[int] = ()
    machines: Sequence[Machine] = ()
    usage: Usage = field(default_factory=Usage)
    job_ids: Collection[int] = ()
    jobs: Sequence[Job] = ()
    # Each of these is whole, or None if it was not read.
    quotas: Quotas | None = None
    reservations: Mapping[int, Reservation] | None = None
    team_use: TeamUse | None = None
    placements: Placements | None = None
    """Of every machine that has changed since placements were last read."""

    @classmethod
    def of(
        cls, machines: Sequence[Machine], jobs: Sequence[Job] = (), used: Used | None = None
    ) -> Self:
        """A whole cell that was not read from a database."""
        taken = [(each, *used[each.id]) for each in machines if each.id in used] if used else []
        usage = Usage(
            [each.id for each, _, _ in taken],
            [1] * len(taken),
            [each.cpu_millis - cpu for each, cpu, _ in taken],
            [each.memory_bytes - memory for each, _, memory in taken],
            [each.cpu_millis for each, _, _ in taken],
            [each.memory_bytes for each, _, _ in taken],
        )
        return cls(complete=True, machines=machines, usage=usage, jobs=jobs)
