"""Each fault is a context: entering it does the harm, and leaving it repairs what must be."""

import os
import shutil
import signal
from contextlib import contextmanager, suppress

import psutil

from tests.clusters import kill
from tests.replicas import crash
from tests.soak.hosts import shell


@contextmanager
def killed(process):
    process.is_running() and kill(process)
    yield
    process.start()


@contextmanager
def frozen(process):
    process._child.send_signal(signal.SIGSTOP)
    yield
    process._child.send_signal(signal.SIGCONT)


@contextmanager
def supervisor_signalled(host, number):
    if supervisor := host.supervisor():
        supervisor.send_signal(number)
    yield
    with suppress(psutil.NoSuchProcess):
        supervisor and supervisor.resume()


@contextmanager
def partitioned(host):
    shell(f"ip link set {host.name} nomaster")  # packets vanish, and no link goes down
    yield
    shell(f"ip link set {host.name} master hub")


@contextmanager
def fill_disk(directory):
    with (ballast := directory / "ballast").open("wb") as file:
        while free_bytes := shutil.disk_usage(directory).free:
            with suppress(OSError):  # another process took some meanwhile
                os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), free_bytes)
    yield
    ballast.unlink()


@contextmanager
def fail_every_task(host):
    host.failure_marker.touch()
    yield
    host.failure_marker.unlink()


@contextmanager
def flood_api(cell):
    cell.set_flooding(True)
    yield
    cell.set_flooding(False)


@contextmanager
def database_crashed(databases):
    crash(databases.primary)
    yield
    databases.primary.start()


@contextmanager
def failed_over(databases):
    databases.fail_over()
    yield
    databases.rebuild_standby()


def menu(cell, downloads):
    """Each entry: a weight, a name, the part that it occupies, and the fault with its arguments."""
    groups = {
        "server": cell.servers,
        "scheduler": cell.schedulers,
        "agent": [host.agent for host in cell.hosts],
    }
    for kind, processes in groups.items():
        for process in processes:
            yield 10 / len(processes), f"{kind} killed", process.name, killed, process
            yield 14 / len(processes), f"{kind} frozen", process.name, frozen, process
    for host in cell.hosts:
        for name, number in {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}.items():
            part = f"{host.name}-supervisor"
            yield 3, f"supervisor {name}", part, supervisor_signalled, host, number
        yield 4, "partition", f"{host.name}-link", partitioned, host
        yield 2, "log disk full", f"{host.name}-logs", fill_disk, host.logs
        yield 1, "state disk full", f"{host.name}-state", fill_disk, host.state.path
        yield 1, "machine fails every task", "hardware", fail_every_task, host
    yield 2, "download stalled", "download", downloads.stall
    yield 2, "API flooded", "flood", flood_api, cell
    yield 2, "database crashed", "database", database_crashed, cell.databases
    yield 1.5, "standby promoted", "database", failed_over, cell.databases
