"""Repair: just before the commit, placing again the claims that have lost their room.

Claims that still fit stay as they are, and the policy is asked only about the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cellsched.cellstate.records import Conflicts, Job, Transaction
from cellsched.cellstate.shape import devices_in
from cellsched.cellstate.snapshot import ClaimError, Snapshot
from cellsched.schedulers.policy import Scheduler, places_by_score

STALE_SECONDS = 0.005
"""A plan on a younger snapshot is sent as it is, since looking again takes about as long."""
LOOKS_MAX = 3
"""A repair that was slow is checked in its turn, but not for ever."""

Ask = Callable[[Job], Sequence[Transaction]]


def repair(
    plan: Sequence[Transaction], cell: Snapshot, ask: Ask, conflicts: Conflicts, policy: Scheduler
) -> int:
    """Mends the plan in place, on a cell that is up to date. Returns how many claims were moved.

    A claim that finds no other room stays, so that the commit counts it as the conflict that it is.
    """
    # Claims may rest on the plan's own evictions and reservations, which only the commit can judge.
    if any(each.victims or each.reservation for each in plan) or not _has_changed(plan, cell):
        return 0
    gangs = policy.repairs_gangs or places_by_score(policy)
    try:
        current = [(each, cell.jobs[each.job_id]) for each in plan if _is_current(each, cell)]
        losses = [_claim_again(each, job, cell, conflicts) for each, job in current]
        cell.take_plan()
        return sum(
            _move(each, lost, job, cell, ask)
            for (each, job), lost in zip(current, losses, strict=True)
            if lost and (gangs or not job.gang)
        )
    finally:
        cell.roll_back()


def charge_repair(plan: Sequence[Transaction], seconds: float) -> None:
    claiming = [each for each in plan if each.tasks]
    for each in claiming:
        each.repair_seconds += seconds / len(claiming)


def _has_changed(plan: Sequence[Transaction], cell: Snapshot) -> bool:
    claimed = cell.with_ids([id for each in plan for id in each.machine_ids])
    seen = [version for each in plan for version in each.machine_versions]
    return bool(claimed.table.version[claimed.rows].tolist() != seen)


def _is_current(claims: Transaction, cell: Snapshot) -> bool:
    job = cell.jobs.get(claims.job_id)
    return job is not None and job.version == claims.job_version and {*claims.tasks} <= {*job.tasks}


def _claim_again(claims: Transaction, job: Job, cell: Snapshot, conflicts: Conflicts) -> list[int]:
    """Takes the room of the claims that would pass, and returns the positions of the others."""

    def passes(part: slice) -> bool:
        machines = cell.with_ids(claims.machine_ids[part])
        versions = machines.table.version[machines.rows].tolist()
        if conflicts is Conflicts.VERSION and versions != claims.machine_versions[part]:
            return False
        gpus = [devices_in(bits) for bits in claims.gpus[part]] or None
        try:
            cell.claim(job, machines, claims.tasks[part], gpus=gpus)
        except ClaimError:
            return False
        return True

    if passes(slice(None)):
        return []
    return [at for at in range(len(claims.tasks)) if not passes(slice(at, at + 1))]


def _move(claims: Transaction, lost: list[int], job: Job, cell: Snapshot, ask: Ask) -> int:
    """The policy sees the job as it would be had the other claims been committed."""
    positions = {claims.tasks[at]: at for at in lost}
    placed = zip(claims.tasks, claims.machine_ids, strict=True)
    kept = [id for task, id in placed if task not in positions]
    cell.jobs[job.id] = rest = replace(
        job,
        tasks=sorted(positions),
        pending=job.pending - len(kept),
        machine_ids=[*job.machine_ids, *kept],
    )
    try:
        moves = next((each for each in ask(rest) if each.tasks and each.job_id == job.id), None)
    finally:
        cell.jobs[job.id] = job
    if moves is None:
        return 0

    gpus = list(claims.gpus)
    for move, task in enumerate(moves.tasks):
        at = positions[task]
        claims.machine_ids[at] = moves.machine_ids[move]
        claims.machine_versions[at] = moves.machine_versions[move]
        if gpus:
            gpus[at] = moves.gpus[move]
    claims.gpus, claims.victims = gpus, moves.victims
    claims.repaired = min(claims.repaired + len(moves.tasks), len(claims.tasks))
    return len(moves.tasks)
