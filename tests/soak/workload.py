"""The client of a campaign: keeps the cell busy, and marks what the cell has told it."""

import itertools
import threading
from contextlib import suppress

from cellsched.client import NotFoundError, UnavailableError

_BACKLOG_TASKS = 1200
_RETRIES = 2
_MARK = (
    'test ! -e "${MARKS%/*}/$CELLSCHED_MACHINE.broken" || exit 1; '
    'mark() { echo "$1 $CELLSCHED_JOB $CELLSCHED_TASK_INDEX $CELLSCHED_ATTEMPT '
    '$CELLSCHED_MACHINE $CORES" >> $MARKS; }; mark start; '
)


def ticking(times):
    return f"for n in $(seq {times}); do sleep 0.25; mark tick; done"


class Workload:
    def __init__(self, client, marks, rng):
        self.client, self._marks, self._rng = client, marks, rng
        self.active, self.names, self.tasks, self.failed = {}, [], 0, []
        self.enough = threading.Event()

    def submit(self, name, count, body, cores=1, **more):
        job = {
            "name": name,
            "count": count,
            "command": f"{_MARK}{body}; mark end",
            "env": {"MARKS": str(self._marks), "CORES": cores},
            "resources": {"cpu": cores, "memory": "64Mi"},
            "workdir": "/",
            "grace": "1s",
        }
        if more.get("kind") != "service":
            job["retries"] = _RETRIES
        self.names.append(name)
        self.client.submit(job | more)
        if more.get("kind") != "service":
            self._mark(f"accepted {name} {count}")
            self.active[name], self.tasks = count, self.tasks + count

    def _mark(self, line):
        with self._marks.open("a") as file:
            file.write(f"{line}\n")

    def run(self, tasks_wanted):
        """Goes on until `enough` is set and as many tasks are accepted, and then until they end."""
        numbers = itertools.count()
        while (wants_more := self.tasks < tasks_wanted or not self.enough.is_set()) or self.active:
            # A request that got no answer was not accepted, though it may have landed.
            with suppress(UnavailableError):
                while wants_more and sum(self.active.values()) < min(_BACKLOG_TASKS, tasks_wanted):
                    self._submit_any(next(numbers))
                self._collect()
            threading.Event().wait(0.2)

    def _submit_any(self, number):
        rng = self._rng
        if rng.random() < 0.15:
            body = ticking(rng.randint(2, 16))
            return self.submit(f"once-{number}", rng.randint(1, 2), body, at_most_once=True)
        body = rng.choice([":", ":", "sleep 0.02", "echo some output"])
        more = {"cores": rng.choice([1, 1, 2, 3]), "priority": rng.choice([100, 100, 100, 99])}
        return self.submit(f"job-{number}", rng.choice([1, 20, 100, 300]), body, **more)

    def _collect(self):
        for name in list(self.active):
            try:
                job = self.client.status(name)
            except NotFoundError:
                del self.active[name]
                continue
            if job.state == "succeeded":
                self._mark(f"succeeded {name}")
            elif job.ended_at:
                self.failed.append(job.failure)
            if job.ended_at:
                del self.active[name]

    def interrupted(self):
        attempts = set()
        for name in self.names:
            with suppress(NotFoundError):
                for each in self.client.tasks(name):
                    if each.state in ("lost", "stopped") or each.reason == "late":
                        attempts.add((name, each.index, each.attempt))
        return attempts
