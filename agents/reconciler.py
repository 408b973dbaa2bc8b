"""The agent's decisions: events in, actions out, and no I/O. Real and fake machines share them."""

from dataclasses import dataclass, replace

from cellsched.cellstate.attempts import ANYTHING, Attempt, Launch, Reason
from cellsched.cellstate.wire import Assignment, Assignments


@dataclass(frozen=True)
class Start:
    attempt: Attempt
    launch: Launch


@dataclass(frozen=True)
class Stop:
    attempt_id: int
    hurry: bool = False
    """The cell has given its room away, so its grace is limited."""


@dataclass(frozen=True)
class Forget:
    attempt_id: int


@dataclass(frozen=True)
class Tell:
    """Report to the server. May be lost: a new connection starts with everything told again."""

    attempt: Attempt


Action = Start | Stop | Forget | Tell
Event = Assignments | Attempt


class Reconciler:
    def __init__(self, cpu_millis: int, memory_bytes: int) -> None:
        self._capacity = self._free = cpu_millis, memory_bytes
        self._assigned: dict[int, Assignment] = {}
        self._here: dict[int, Attempt] = {}
        self._waiting: dict[int, Start] = {}
        # Live attempts whose room the cell counts as free; and for each waiting one, those ahead.
        self._overstaying: set[int] = set()
        self._behind: dict[int, set[int]] = {}
        # Out of contact, "not assigned" means nothing, and tasks are left to run.
        self._heard_from_server = False

    def step(self, event: Event, now: float) -> list[Action]:
        """Take in the server's assignments, or an attempt as the host now sees it."""
        if isinstance(event, Attempt):
            self._observe(event)
            touched = [event.id]
        else:
            if event.complete:
                self._assigned, self._heard_from_server = {}, True
            self._assigned.update((each.attempt.id, each) for each in event.changed)
            for attempt_id in event.removed:
                self._assigned.pop(attempt_id, None)
            touched = [*event.removed, *(each.attempt.id for each in event.changed)]
            if event.complete:
                touched = list(dict.fromkeys([*self._here, *self._waiting, *touched]))
        if not self._heard_from_server:
            return []
        removed = set(event.removed) if isinstance(event, Assignments) else set()
        actions = [
            action for each in touched for action in self._reconcile(each, now, each in removed)
        ]
        return actions + self._start_what_fits()

    def _observe(self, attempt: Attempt) -> None:
        before = self._here.get(attempt.id)
        taken = (attempt.ended_at is None) - (before is not None and before.ended_at is None)
        cpu, memory = self._free
        self._free = cpu - taken * attempt.cpu_millis, memory - taken * attempt.memory_bytes
        self._here[attempt.id] = attempt
        if attempt.ended_at is not None:
            self._overstaying.discard(attempt.id)

    def _reconcile(self, attempt_id: int, now: float, is_removed: bool) -> list[Action]:
        assignment, here = self._assigned.get(attempt_id), self._here.get(attempt_id)
        self._waiting.pop(attempt_id, None)
        self._behind.pop(attempt_id, None)
        if here and here.ended_at is None and (assignment is None or assignment.evicted):
            self._overstaying.add(attempt_id)
        if assignment is None:
            if here and here.ended_at is not None:
                del self._here[attempt_id]
                # The cell may have given it up as lost, and still accepts a success.
                is_late = not is_removed and here.reason is None
                return [*([Tell(here)] if is_late else []), Forget(attempt_id)]
            return [Stop(attempt_id, hurry=True)] if here else []
        if here:
            # The cell leaves out the launch of a task that it knows to have started.
            is_known = not (assignment.launch or assignment.stop or here.is_healthy)
            news = here.ended_at is not None or (here.started_at is not None and not is_known)
            stop = assignment.stop and here.ended_at is None
            stops = [Stop(attempt_id, assignment.evicted)] if stop else []
            return [*stops, *([Tell(here)] if news else [])]

        def never_run(reason: Reason, message: str | None = None) -> list[Action]:
            return [Tell(replace(assignment.attempt, ended_at=now, reason=reason, message=message))]

        if assignment.stop:
            return never_run("stopped")
        if assignment.launch is None:
            return never_run("lost", "Its machine no longer has a record of it.")
        if not _fits(assignment.attempt, self._capacity):
            return never_run("lost", "Its machine became too small for it.")
        self._waiting[attempt_id] = Start(assignment.attempt, assignment.launch)
        return []

    def _start_what_fits(self) -> list[Action]:
        """A task that was evicted or given up on may still be exiting, and must not be overlapped.

        Apart from that the cell has found room, if only in what others asked for and do not use.
        """
        starts: list[Action] = []
        for id, start in list(self._waiting.items()):
            if id not in self._behind:
                self._behind[id] = set(self._overstaying)
            if self._may_start(start.attempt, self._behind[id]):
                self._observe(start.attempt)
                starts.append(self._waiting.pop(id))
                del self._behind[id]
        return starts

    def _may_start(self, attempt: Attempt, ahead: set[int]) -> bool:
        if not _fits(attempt, self._free):
            return ahead.isdisjoint(self._overstaying)
        held = {name for each in ahead & self._overstaying for name in self._here[each].holds}
        return ANYTHING not in held and held.isdisjoint(attempt.holds)


def _fits(attempt: Attempt, room: tuple[int, int]) -> bool:
    return attempt.cpu_millis <= room[0] and attempt.memory_bytes <= room[1]
