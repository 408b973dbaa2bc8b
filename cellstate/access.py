"""Who a token says that its bearer is, and what that allows."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from hashlib import sha256

from cellsched.cellstate.errors import ForbiddenError


class Role(StrEnum):
    READ_ONLY = "read-only"
    """Reads the cell, and one team's jobs."""
    MEMBER = "member"
    """Also submits and manages that team's jobs and secrets."""
    ADMIN = "admin"
    """Also drains machines, and may act for any team."""
    AGENT = "agent"
    """Joins machines to the cell, and nothing else."""


_SUFFICIENT = {
    Role.READ_ONLY: {Role.READ_ONLY, Role.MEMBER, Role.ADMIN},
    Role.MEMBER: {Role.MEMBER, Role.ADMIN},
    Role.ADMIN: {Role.ADMIN},
    Role.AGENT: {Role.AGENT},
}


@dataclass(frozen=True)
class Identity:
    name: str
    role: Role = Role.MEMBER
    team: str = "default"
    run_as: str = "nobody"
    """The OS user that its tasks run as."""
    machine: str | None = None
    """Of an agent: the one name that it may register."""
    expires_at: datetime | None = None

    def may_act_as(self, role: Role) -> bool:
        return self.role in _SUFFICIENT[role]

    def require(self, role: Role) -> None:
        if not self.may_act_as(role):
            raise ForbiddenError(
                f'Token "{self.name}" is {self.role}, and may not do this. Use one of role {role}.'
            )


def digest(secret: str) -> bytes:
    """Only this is stored. Secrets are long and random, so a fast hash is enough."""
    return sha256(secret.encode()).digest()
