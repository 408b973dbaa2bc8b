"""Plain words for how a job fails to fit a snapshot: ever, or just now."""

import math
from dataclasses import replace

import numpy as np

from cellsched.cellstate.bands import band_of
from cellsched.cellstate.machine_table import EVERY_ROW, Ints
from cellsched.cellstate.machines import Machines
from cellsched.cellstate.quotas import POOL, Quotas
from cellsched.cellstate.records import Job
from cellsched.cellstate.shape import (
    CPU,
    GPU,
    MEMORY,
    PRODUCTION_CPU,
    PRODUCTION_MEMORY,
    WHOLE_GPU,
    WHOLE_JOB,
)
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.units import format_amounts, format_quantity


def asked(job: Job) -> dict[str, int]:
    """What a task asks of its machine, as its owner would say it."""
    pooled = dict(job.shape.pooled)
    return {name: amount for name, amount in job.shape.demand().items() if name not in pooled}


def _at_once(job: Job) -> int:
    return job.count if job.gang else 1


def band_refusal(job: Job, quotas: Quotas) -> str | None:
    if (band := band_of(job.priority)) in quotas.team(job.team).bands:
        return None
    return (
        f'Job "{job.name}" is in the {band} band, which team "{job.team}" has not been granted. '
        f"Change its priority, or have an operator run `cellsched quota set {job.team} {band}`."
    )


def quota_shortage(job: Job, quotas: Quotas, ever: bool = False) -> str | None:
    """With `ever`, only a limit that would be too low even if nothing ran."""
    for key, name, each in quotas.limiting(job.team, job.priority, job.shape):
        limit, free, need = quotas.limits[key][name], quotas.free[key][name], each * _at_once(job)
        if need > (limit if ever else free):
            owner = "The cell has" if key == POOL else f'The {key[1]} quota of team "{key[0]}" is'
            use = "" if ever else f", and {format_quantity(name, limit - free)} of that is in use"
            step = "Ask for less" if ever else "Wait for tasks to end"
            return (
                f'{owner} {format_amounts({name: limit})}{use}; job "{job.name}" needs '
                f"{format_quantity(name, need)}. {step}, or have it raised: see `cellsched quota`."
            )
    return None


def _room_when_empty(job: Job, cell: Snapshot) -> Ints:
    table = cell.machines.table
    return table.room(job.shape, EVERY_ROW, lambda name: table.capacity(name) - table.free(name))


def could_hold(job: Job, cell: Snapshot) -> bool:
    """If the machines were empty."""
    room = _room_when_empty(job, cell)
    return _gang_room(job, cell, room) >= job.count if job.gang else bool(room.any())


def _gang_room(job: Job, cell: Snapshot, room: Ints) -> int:
    return cell.total_room(replace(job, machine_ids=()), room)


def misfit(job: Job, cell: Snapshot) -> str | None:
    """Why the machines could not hold the job even if they were empty."""
    if could_hold(job, cell):
        return None
    table, shape, subject = cell.machines.table, job.shape, f'Job "{job.name}"'
    eligible = cell.machines[table.eligible(shape)]
    if not eligible:
        machine = "fake machine" if shape.simulated else "machine"
        if table.matching(shape.constraints, shape.simulated).any():
            return (
                f"{subject} needs an agent that supports {' and '.join(shape.capabilities)}, and "
                "none is ready. Upgrade a machine's cellsched, drain it, and restart its agent."
            )
        if shape.constraints and table.matching((), shape.simulated).any():
            wanted = " and ".join(f"{key}={'|'.join(values)}" for key, values in shape.constraints)
            return (
                f"{subject} needs a {machine} with {wanted}, and none is ready. "
                "Compare its constraints with the labels in `cellsched machines`."
            )
        command = "up --fake-machines N" if shape.simulated else "agent"
        return f"{subject} needs a {machine}, and none is ready. Add one: `cellsched {command}`."

    room = _room_when_empty(job, cell)
    if not room.any():
        has = _nearest(job, eligible, empty=True)[1]
        if lacking := [name for name, amount in has.items() if not amount and name != GPU]:
            return (
                f'{subject} needs "{lacking[0]}", which no machine that it may use has. Check its '
                f"spelling, or declare it with `agent --resource` or `cellsched quota pool`."
            )
        return (
            f"{subject} needs {format_amounts(asked(job))} per task; the largest machine that it "
            f"may use has {format_amounts(has)}. Ask for less, or add a larger machine."
        )
    total = _gang_room(job, cell, room)
    return (
        f"{subject} is a gang of {job.count:,}, and the machines that it may use could hold "
        f"{total:,} of its tasks. Lower its count or its size, or add machines."
    )


def _amounts(job: Job, machines: Machines, empty: bool) -> dict[str, Ints]:
    """For each thing that the job asks for: the most that one task could have of it."""
    have = machines.capacity if empty else machines.free
    amounts = {name: np.maximum(have[name], 0) for name in asked(job) if name != GPU}
    if job.shape.production:
        for name, own in ((CPU, PRODUCTION_CPU), (MEMORY, PRODUCTION_MEMORY)):
            amounts[name] = np.clip(have[own], 0, amounts[name])
    if job.gpu_millis:
        devices = have.gpu_devices
        whole = WHOLE_GPU * (devices >= WHOLE_GPU).sum(0)
        amounts[GPU] = np.maximum(whole, devices.max(0, initial=0))
    return {name: amounts[name] for name in asked(job)}


def _nearest(job: Job, machines: Machines, empty: bool) -> tuple[str, dict[str, int]]:
    amounts = _amounts(job, machines, empty)
    shares = np.minimum([amounts[name] / need for name, need in asked(job).items()], 1)
    best = np.lexsort((shares.sum(0), shares.min(0)))[-1]
    return machines.name[best], {name: int(column[best]) for name, column in amounts.items()}


def ruled_out(job: Job, cell: Snapshot) -> tuple[int, dict[str, int]]:
    """How many machines are of its kind, real or fake; and how many of them each need rules out."""
    table, shape, needs = cell.machines.table, job.shape, asked(job)
    passing = {
        f"{key}={'|'.join(values)}": table.matching(((key, values),))
        for key, values in shape.constraints
    }
    passing["a machine that it does not avoid"] = table.matching(
        (), None, (), shape.excluded_machine_ids
    )
    for name in shape.capabilities:
        passing[f"an agent that supports {name}"] = table.matching((), None, (name,))
    for name, column in _amounts(job, cell.machines, empty=False).items():
        words = format_amounts({name: needs[name]}) + (" of memory" if name == MEMORY else "")
        passing[f"{words} free"] = column >= needs[name]
    for key, left in cell.domain_room(job).items():
        passing[f"at most {_limit(job, key)}"] = left[cell.machines.domain(key)] > 0
    unreserved = table.room(shape, EVERY_ROW, cell.adjustment(job, EVERY_ROW))
    passing["room that is not reserved"] = (unreserved > 0) | ~table.fits(shape)
    kindred = table.matching((), shape.simulated)
    counts = {need: int((kindred & ~mask).sum()) for need, mask in passing.items()}
    return int(kindred.sum()), {need: count for need, count in counts.items() if count}


def _limit(job: Job, key: str) -> str:
    most = dict(job.max_per)[key]
    return (
        f"{most:,} running (max_running)" if key == WHOLE_JOB else f"{most:,} per {key} (max_per)"
    )


def crowding(job: Job, cell: Snapshot) -> str | None:
    """Why the job finds no room just now, though it could once machines empty."""
    if cell.feasible(job):
        return None
    table, room = cell.machines.table, cell.room_for(job)
    if len(job.machine_ids) >= dict(job.max_per).get(WHOLE_JOB, math.inf):
        return f"It has reached its limit of {_limit(job, WHOLE_JOB)}."
    if room.any():
        total = cell.total_room(job, room)
        return f"The gang needs room for {job.count:,} tasks at once; there is room for {total:,}."
    if table.room(job.shape, EVERY_ROW, cell.adjustment(job, EVERY_ROW)).any():
        limits = [_limit(job, key) for key, left in cell.domain_room(job).items() if not left.all()]
        unknown = [
            k
            for k, _ in job.max_per
            if k not in ("machine", WHOLE_JOB) and not any(table.label(k)[0])
        ]
        slip = (
            f' No machine has the label "{unknown[0]}"; the key for hosts is "machine".'
            if unknown
            else ""
        )
        return f"It has reached its limit of {' and '.join(limits)}.{slip}"
    if table.fits(job.shape).any():
        return "The only room for it is reserved for a job that has waited longer, or ranks higher."
    has = _amounts(job, cell.machines[table.eligible(job.shape)], empty=False)
    nowhere = {name: need for name, need in asked(job).items() if has[name].max(initial=0) < need}
    is_lent = job.shape.production and table.fits(job.shape._replace(production=False)).any()
    aside = (
        " For production, other production tasks count at their full requests." if is_lent else ""
    )
    return f"No machine has {format_amounts(nowhere or asked(job))} free yet.{aside}"


def way_out(job: Job, cell: Snapshot, by_evicting: bool) -> tuple[str | None, str | None]:
    """The nearest miss, and a change that would let the job start now."""
    table, shape = cell.machines.table, job.shape
    changes, miss = [], None
    if (eligible := cell.machines[table.eligible(shape)]) and not table.fits(shape).any():
        name, has = _nearest(job, eligible, empty=False)
        short = {key: need - has[key] for key, need in asked(job).items() if has[key] < need}
        miss = f'Machine "{name}" lacks {format_amounts(short)}.'
        if all(has[key] for key in short) and not job.gang:
            changes.append(f"asked for only {format_amounts({key: has[key] for key in short})}")
    for constraint in shape.constraints:
        looser = shape._replace(constraints=tuple(c for c in shape.constraints if c != constraint))
        if cell.feasible(replace(job, shape=looser)):
            changes.append(f'had no constraint on "{constraint[0]}"')
    if job.gang and (total := cell.total_room(job, cell.room_for(job))):
        changes.append(f"had a count of {total:,}")
    changes += _in_time(job, cell) + (_outranking(job, cell) if by_evicting else [])
    return miss, f"It would fit now if it {', or '.join(changes)}." if changes else None


def _in_time(job: Job, cell: Snapshot) -> list[str]:
    starts = [each.start for each in cell.binding(job) if each.start]
    seconds = int(min(starts, default=0) - cell.now - job.grace_seconds) - 1
    if seconds > 0 and cell.feasible(replace(job, timeout_seconds=seconds)):
        return [f"had a timeout under {seconds}s"]
    return []


def _outranking(job: Job, cell: Snapshot) -> list[str]:
    for priority in np.unique(cell.placements.priority).tolist():
        if band_of(priority) not in cell.quotas.team(job.team).priority_bands:
            priority = priority // 100 * 100 + 99  # only the next band outranks another team
        higher = replace(job, priority=priority + 1)
        if (
            priority >= job.priority
            and band_of(priority) != "monitoring"
            and not band_refusal(higher, cell.quotas)
        ):
            room = cell.room_for(higher, without=cell.evictable(higher))
            if cell.total_room(job, room) >= _at_once(job):
                return [f"had priority {priority + 1}, which would evict other tasks"]
    return []
