"""What teams may use: their bands, their weights, and what is left of their quotas."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cellsched.cellstate.bands import BANDS, band_of
from cellsched.cellstate.shape import Shape

POOL = "*", "*"
"""In place of a team and a band: the counters that the whole cell shares, such as licences."""
UNLIMITED = sys.maxsize


class Team(NamedTuple):
    weight: float = 1.0
    bands: Collection[str] = BANDS
    priority_bands: Collection[str] = BANDS
    """Those in which its priorities count against other teams'."""


NEW_TEAM = Team(bands=BANDS[:2], priority_bands=())


@dataclass
class Quotas:
    free: dict[tuple[str, str], dict[str, int]] = field(default_factory=dict)
    """By team and band. What is not named is not limited."""
    teams: Mapping[str, Team] = field(default_factory=dict)
    other_teams: Team = field(default_factory=Team)
    limits: Mapping[tuple[str, str], Mapping[str, int]] = field(default_factory=dict)

    @property
    def pooled(self) -> Collection[str]:
        return self.free.get(POOL, {}).keys()

    def team(self, name: str) -> Team:
        return self.teams.get(name, self.other_teams)

    def allows(self, team: str, priority: int, shape: Shape) -> int:
        """How many more such tasks may be placed."""
        if BANDS[priority // 100] not in self.teams.get(team, self.other_teams).bands:
            return 0
        if not self.free:
            return UNLIMITED
        limits = self.limiting(team, priority, shape)
        return max(
            min((self.free[key][name] // need for key, name, need in limits), default=UNLIMITED), 0
        )

    def charge(self, team: str, priority: int, shape: Shape, tasks: int) -> None:
        for key, name, need in self.limiting(team, priority, shape):
            self.free[key][name] -= tasks * need

    def limiting(
        self, team: str, priority: int, shape: Shape
    ) -> list[tuple[tuple[str, str], str, int]]:
        """Each quota and resource that such a task counts against, and for how much."""
        keys = [key for key in ((team, band_of(priority)), POOL) if key in self.free]
        demand = shape.demand().items() if keys else ()
        return [(key, name, n) for key in keys for name, n in demand if name in self.free[key]]
