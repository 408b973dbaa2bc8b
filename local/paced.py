"""A real scheduler process whose policy takes as long to decide as an experiment says."""

import json
import sys
import time
from collections.abc import Sequence

import uvloop

from cellsched.cellstate.daemon import start_daemon
from cellsched.cellstate.records import Commit, Conflicts
from cellsched.cellstate.settings import database_url
from cellsched.schedulers import Context, Job, Scheduler, Snapshot
from cellsched.schedulers.loader import load_policy
from cellsched.schedulers.runtime import Runtime, Settings


def pace(policy: Scheduler, job_seconds: float | None, task_seconds: float) -> None:
    decide = policy.schedule

    def schedule(jobs: Sequence[Job], cell: Snapshot, context: Context) -> None:
        began = time.monotonic()
        decide(jobs, cell, context)
        real = time.monotonic() - began
        unseen = 0 if context.is_repair else len(jobs)
        charged = real if job_seconds is None else job_seconds * unseen
        time.sleep(max(charged + task_seconds * sum(len(job.tasks) for job in jobs) - real, 0))

    vars(policy)["schedule"] = schedule


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    policy = load_policy(given["policy"], given["options"])
    if not given["reservations"]:
        policy.reserve_after_seconds = None
    pace(policy, given["job_time"], given["task_time"])
    modes = Conflicts(given["conflicts"]), Commit(given["commit"])
    named = given["name"], given["policy"]
    settings = Settings(*named, *modes, 86400, given["seed"], *given["techniques"])
    start_daemon()
    uvloop.run(Runtime(policy, settings).run(database_url()))
