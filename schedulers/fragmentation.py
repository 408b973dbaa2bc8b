"""Placing tasks so that as little GPU as possible is left in pieces that nobody can use.

What can be used is learned from the GPU jobs offered so far. GPU is lost in three ways: a leftover
of a device that later shares do not fill, devices on a machine whose CPU or memory has run out, and
too few whole devices on one machine for a task that needs several.
"""

import numpy as np
from numpy.typing import NDArray

from cellsched.cellstate.machine_table import Ints
from cellsched.cellstate.shape import GPUS_MAX, WHOLE_GPU
from cellsched.schedulers import Context, Job, Machines, Snapshot

Floats = NDArray[np.float64]

_JOBS_REMEMBERED = 4096
_MACHINES_WEIGHED_MAX = 2048
_CHANCES = 32
"""How many later tasks a leftover may hope to be offered."""
_SEVERAL_DEVICES_WEIGHT = 0.25
_TIE = 1e-6


class LeastWaste:
    def __init__(self) -> None:
        self._sizes: dict[int, tuple[int, int, int]] = {}
        self._seen = self._learn_at = 0

    def note(self, job: Job) -> None:
        if job.gpu_millis and job.id not in self._sizes:
            self._sizes[job.id] = job.cpu_millis, job.memory_bytes, job.gpu_millis
            self._seen += 1
            if len(self._sizes) > _JOBS_REMEMBERED:
                del self._sizes[next(iter(self._sizes))]

    def _learn(self) -> None:
        self._learn_at = self._seen + min(self._seen // 4 + 1, 256)
        cpu, memory, gpu = np.array([*self._sizes.values()] or [(1, 1, WHOLE_GPU)], float).T

        # For each leftover: what stays unused if it may take or decline each of the next few tasks.
        sample = np.minimum(gpu, WHOLE_GPU)[_quantiles(gpu, np.ones(len(gpu)), 128)].astype(int)
        shares, times = np.unique(sample, return_counts=True)
        left = np.arange(WHOLE_GPU + 1)
        taken = np.where(left >= shares[:, None], left - shares[:, None], left)
        unused, self._waste = left.astype(float), np.zeros(len(left))
        for _ in range(_CHANCES):
            unused = (times[:, None] * np.minimum(unused, unused[taken])).sum(0) / times.sum()
            self._waste += unused / _CHANCES
        self._waste[WHOLE_GPU] = 0  # any task can use a whole device

        typical = _quantiles(cpu / gpu, gpu, 16)
        self._gpu_per_cpu = (gpu / cpu)[typical, None]
        self._gpu_per_byte = (gpu / memory)[typical, None]
        # By a machine's number of whole devices: the part of the demand that needs more.
        self._too_large = (
            np.array([gpu[gpu > max(whole, 1) * WHOLE_GPU].sum() for whole in range(GPUS_MAX + 1)])
            / gpu.sum()
        )

    def place(self, job: Job, machines: Machines, cell: Snapshot, context: Context) -> None:
        """Claim one task after another, each where it adds the least waste."""
        if self._seen >= self._learn_at:
            self._learn()
        if len(machines) > _MACHINES_WEIGHED_MAX:
            machines = machines[context.rng.permutation(len(machines))[:_MACHINES_WEIGHED_MAX]]
        share, shape = job.shape.gpu_share, job.shape
        # For each amount free on a device: what taking the share adds. Ties go to the tightest.
        rise = np.full(WHOLE_GPU + 1, np.inf)
        leftovers = np.arange(WHOLE_GPU + 1 - share)
        rise[share:] = self._waste[leftovers] - self._waste[share:] + _TIE * leftovers

        costs = self._costs(job, machines, rise)
        while (left := len(cell.unclaimed(job))) and costs[best := costs.argmin()] < np.inf:
            machine = machines[best]
            if cell.within_max_per(job, machine, 1):
                free = machine.free.gpu_devices[:, 0].clip(0)
                devices = rise[free].argsort(kind="stable")[: shape.gpu_count].tolist()
                cell.claim(job, machine, gpus=[devices])
            if left > 1 or job.max_per:
                has_room = cell.room_for(job, machine)[0]
                costs[best] = self._costs(job, machine, rise)[0] if has_room else np.inf

    def _costs(self, job: Job, machines: Machines, rise: Floats) -> Floats:
        free = machines.free
        cpu, memory, devices = free.cpu_millis, free.memory_bytes, free.gpu_devices.clip(0)
        gpu, whole = devices.sum(0), (devices == WHOLE_GPU).sum(0)
        on_device = rise[devices].min(0) if job.gpu_millis else np.zeros(len(machines))
        opened = job.shape.gpu_count * (on_device == rise[WHOLE_GPU])
        after = (
            cpu - job.cpu_millis,
            memory - job.memory_bytes,
            gpu - job.gpu_millis,
            whole - opened,
        )
        stranding = self._stranded(*after) - self._stranded(cpu, memory, gpu, whole)
        fetching = job.image_key is not None and ~machines.has_image(job)
        return on_device + stranding + fetching + _TIE * gpu

    def _stranded(self, cpu: Ints, memory: Ints, gpu: Ints, whole: Ints) -> Floats:
        fed = np.minimum(self._gpu_per_cpu * cpu, self._gpu_per_byte * memory)
        starved = np.maximum(gpu - fed, 0).mean(0)
        return starved + _SEVERAL_DEVICES_WEIGHT * self._too_large[whole] * gpu  # type: ignore[no-any-return]


def _quantiles(values: Floats, weights: Floats, count: int) -> Ints:
    """The positions of `count` values that each stand for an equal part of the weight."""
    order = values.argsort(kind="stable")
    totals = weights[order].cumsum()
    positions: Ints = order[totals.searchsorted((np.arange(count) + 0.5) / count * totals[-1])]
    return positions
