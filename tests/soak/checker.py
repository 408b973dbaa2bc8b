"""Judges a campaign by the marks that its tasks and its client appended to one file.

Their order in the file is the only clock. A line is one of:

    accepted JOB COUNT
    succeeded JOB
    start|tick|end JOB INDEX ATTEMPT MACHINE CORES

An attempt counts as running from its first mark to its last, which is never longer than it ran.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass


@dataclass
class Span:
    machine: str
    cores: int
    first: int
    last: int
    has_ended: bool = False


def check(lines, machine_cores, interrupted):
    """Returns violations by kind, and some totals.

    `interrupted` holds the attempts that the cell stopped or lost touch with. It cannot know that
    such a one went on to finish, and must run it again.
    """
    found, accepted, succeeded = defaultdict(list), {}, set()
    tasks = defaultdict(dict)
    for position, (mark, job, *rest) in enumerate(map(str.split, lines)):
        if mark == "accepted":
            accepted[job] = int(rest[0])
        elif mark == "succeeded":
            succeeded.add(job)
        else:
            index, attempt, machine, cores = int(rest[0]), int(rest[1]), rest[2], int(rest[3])
            attempts = tasks[job, index]
            if mark == "start" and (attempt in attempts or job in succeeded):
                found["finished task rerun"].append((job, index, attempt))
            span = attempts.setdefault(attempt, Span(machine, cores, position, position))
            span.last, span.has_ended = position, span.has_ended or mark == "end"

    for job, count in accepted.items():
        if not all(any(s.has_ended for s in tasks[job, n].values()) for n in range(count)):
            found["accepted job lost"].append(job)

    repeated_tasks, changes = set(), []
    for (job, index), attempts in tasks.items():
        for attempt, span in attempts.items():
            later = [each for number, each in attempts.items() if number > attempt]
            if later and span.has_ended:
                repeated_tasks.add((job, index))
                if (job, index, attempt) not in interrupted:
                    found["finished task rerun"].append((job, index, attempt))
            if job.startswith("once") and any(each.first < span.last for each in later):
                found["at_most_once task ran twice at once"].append((job, index, attempt))
            changes += (span.first, 0, span), (span.last, 1, span)

    load = Counter()
    for position, is_end, span in sorted(changes, key=lambda change: change[:2]):
        load[span.machine] += -span.cores if is_end else span.cores
        if load[span.machine] > machine_cores:
            found["machine overcommitted"].append((span.machine, position))

    totals = {"tasks": len(tasks), "attempts": len(changes) // 2, "ran twice": len(repeated_tasks)}
    return found, totals
