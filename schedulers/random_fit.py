"""`random-fit`: the placement algorithm of the Omega paper."""

from cellsched.schedulers import Context, Job, Scheduler, Snapshot, preempt


class RandomFit(Scheduler):
    """Puts each task on a machine, and GPUs, drawn uniformly from those where it fits.

    It packs badly, but two schedulers seldom want the same machine. It ignores `prefer`.
    """

    repairs_gangs = True

    def place(self, job: Job, cell: Snapshot, context: Context) -> None:
        wanted = len(cell.unclaimed(job))
        machines = cell.sample(job, wanted, context.rng)
        if job.gang and len(machines) < wanted:
            pass
        elif not job.gpu_millis:
            cell.claim(job, machines)
        else:
            for machine in map(machines.__getitem__, range(len(machines))):
                roomy = (machine.free.gpu_devices[:, 0] >= job.shape.gpu_share).nonzero()[0]
                cell.claim(
                    job, machine, gpus=[context.rng.permutation(roomy)[: job.shape.gpu_count]]
                )
        if len(machines) < wanted:
            preempt(job, cell, context)
