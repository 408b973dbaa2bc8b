"""The next steps in replacing a service's tasks, for an update or a drain. No I/O, and no memory:
all that it needs is in the cell, so any server may take any step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

FAILURES_MAX = 3
_ROOM_PATIENCE_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Copy:
    """One of the service's placements. Its times are ages, in seconds."""

    id: int
    index: int
    is_current: bool = True
    is_draining: bool = False
    is_stopping: bool = False
    healthy: float | None = None
    retired: float | None = None
    withdrawn: float | None = None
    has_ports: bool = True


@dataclass(frozen=True)
class Service:
    count: int
    max_unavailable: int
    settle_seconds: float
    linger_seconds: float
    is_rolling: bool = False
    ran_before: int = 0
    """How many tasks ran when the update began. It need not make more run than that."""
    can_fit: bool = True
    """False if no machine could ever hold a task of the new spec."""
    is_paused: bool = False
    may_overlap: bool = True


@dataclass
class Steps:
    withdraw: list[int] = field(default_factory=list)
    stop: list[int] = field(default_factory=list)
    retire: list[int] = field(default_factory=list)
    reinstate: list[int] = field(default_factory=list)
    is_rolled_out: bool = False


def steer(service: Service, copies: Sequence[Copy]) -> Steps:
    def is_outdated(copy: Copy) -> bool:
        return service.is_rolling and not copy.is_current

    def is_settled(copy: Copy) -> bool:
        return copy.healthy is not None and (
            copy.healthy >= service.settle_seconds or not copy.is_current
        )

    def is_staying(copy: Copy) -> bool:
        return not copy.is_stopping and copy.withdrawn is None

    def is_ready(successor: Copy) -> bool:
        return is_staying(successor) and is_settled(successor) and not is_outdated(successor)

    steps, staying = Steps(), list(filter(is_staying, copies))
    serving = {copy.index for copy in staying if is_settled(copy)}
    successors = {copy.index: copy for copy in copies if copy.retired is None}
    retiring = {copy.index for copy in copies if copy.retired is not None}
    covered = {copy.index for copy in staying if copy.retired is not None}  # by an older copy
    wanted = min(service.count, max(service.ran_before, 1)) if service.is_rolling else service.count
    spare = len(serving) - (wanted - service.max_unavailable)

    for copy in copies:
        linger_seconds = service.linger_seconds if copy.has_ports else 0
        if copy.withdrawn is not None and copy.withdrawn >= linger_seconds and not copy.is_stopping:
            steps.stop.append(copy.id)

    for copy in staying:
        must_go, successor = copy.is_draining or is_outdated(copy), successors.get(copy.index)
        if copy.retired is not None:
            is_overdue = copy.retired >= _ROOM_PATIENCE_SECONDS
            if successor and is_ready(successor) and (copy.is_draining or not service.is_paused):
                steps.withdraw.append(copy.id)
            elif successor is None and not must_go:
                steps.reinstate.append(copy.id)
            elif successor is None and is_overdue and spare > 0 and len(serving) > 1:
                # Its successor may want the very quota that it holds. The last one is never risked.
                steps.withdraw.append(copy.id)
                serving.discard(copy.index)
                spare -= 1
        elif not must_go or (is_outdated(copy) and not service.can_fit):
            continue
        elif copy.healthy is None:
            steps.stop.append(copy.id)
        elif service.may_overlap and (copy.is_draining or not service.max_unavailable):
            if copy.index not in retiring and len(retiring) < max(service.max_unavailable, 1):
                steps.retire.append(copy.id)
                retiring.add(copy.index)
            elif copy.index in covered and is_outdated(copy):
                steps.withdraw.append(copy.id)
        elif spare > 0:
            steps.withdraw.append(copy.id)
            spare -= 1

    renewed = sum(is_settled(copy) for copy in staying if copy.retired is None)
    steps.is_rolled_out = (
        service.is_rolling and all(copy.is_current for copy in copies) and renewed >= wanted
    )
    return steps
