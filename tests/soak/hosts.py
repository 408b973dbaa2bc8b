"""The cell under test: two of each control process, and agents in network namespaces."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import shut_down
from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.store.admin import admin_transaction
from cellsched.local.process import Process
from cellsched.transactions import tokens
from tests.commands import PROGRAM, ROOT
from tests.replicas import Pair, certificate
from tests.waiting import until

CORES = 16
LEASE_SECONDS = 5
HUB_ADDRESS = "10.77.0.1"
_PORTS = 7460, 7461


def shell(command):
    subprocess.run(command, shell=True, check=True)


@dataclass
class Host:
    name: str
    agent: Process
    state: StateDirectory
    logs: Path

    @property
    def failure_marker(self):
        """Every task of the workload fails on this host while this file exists."""
        return self.state.path.with_suffix(".broken")

    def supervisor(self):
        """A task looks the same until its exec, but is younger."""
        words = {"cellsched.agents.supervisor", str(self.state.path)}
        processes = psutil.process_iter(["cmdline", "create_time"])
        found = [each for each in processes if words.issubset(each.info["cmdline"] or ())]
        return min(found, key=lambda each: each.info["create_time"], default=None)


class Cell:
    def __init__(self, stack, directory):
        self._stack, self.directory = stack, directory
        shell(
            f"ip link set lo up; ip link add hub type bridge; ip addr add {HUB_ADDRESS}/24 dev hub"
        )
        shell("ip link set hub up")
        self.databases = Pair(stack, directory)
        with admin_transaction(self.databases.url) as connection:
            self.token = tokens.create(connection, Identity("soak", Role.ADMIN))
            flood_token = tokens.create(connection, Identity("flood", team="flood"))
            self._agent_token = tokens.create(connection, Identity("hosts", Role.AGENT))
        pem = certificate(directory, HUB_ADDRESS)
        self.url = ",".join(f"https://{HUB_ADDRESS}:{port}" for port in _PORTS)
        os.environ["CELLSCHED_CA_CERT"] = str(pem)

        options = f"--tls-cert={pem}", f"--lease={LEASE_SECONDS}s"
        self.servers = [
            self._start(
                f"server-{port}", PROGRAM, "server", f"--listen={HUB_ADDRESS}:{port}", *options
            )
            for port in _PORTS
        ]
        self.schedulers = [
            self._start(f"{name}-{replica}", PROGRAM, "scheduler", "run", name)
            for name in ("batch", "service")
            for replica in range(2)
        ]
        self.hosts = [self._host(number) for number in range(3)]
        flood_env = os.environ | {"CELLSCHED_URL": self.url, "CELLSCHED_TOKEN": flood_token}
        flood_argv = sys.executable, "-m", "tests.soak.flood"
        self.flood = Process("flood", flood_argv, directory, flood_env, cwd=ROOT)
        stack.callback(self.flood.stop)
        self.flood.start()
        until(self.flood.log_path.read_text)
        self.set_flooding(False)

    def set_flooding(self, is_flooding):
        """The flood is suspended between faults, since starting it takes longer than most last."""
        os.kill(self.flood.pid, signal.SIGCONT if is_flooding else signal.SIGSTOP)
        self.is_flooding = is_flooding

    def restart_fallen(self, but=()):
        """As systemd would: one that finds no database when it starts, exits."""
        for process in (*self.servers, *self.schedulers):
            if process.name not in but and not process.is_running():
                process.start()

    def _start(self, name, *argv):
        settings = {
            "CELLSCHED_DATABASE_URL": self.databases.url,
            "CELLSCHED_URL": self.url,
            "CELLSCHED_TOKEN": self._agent_token,
        }
        process = Process(name, argv, self.directory, os.environ | settings)
        self._stack.callback(process.stop)
        process.start()
        return process

    def _host(self, number):
        name = f"host{number}"
        holder = self._start(f"{name}-network", "unshare", "--net", "sleep", "infinity").pid
        until(lambda: os.readlink(f"/proc/{holder}/ns/net") != os.readlink("/proc/self/ns/net"))
        inside, address = f"nsenter --net --target {holder}", f"10.77.0.{number + 2}"
        shell(f"ip link add {name} master hub up type veth peer eth0 netns {holder}")
        shell(f"{inside} sh -c 'ip addr add {address}/24 dev eth0; ip link set eth0 up'")

        state, logs = StateDirectory(self.directory / name), self.directory / f"{name}-logs"
        for mount_point in (state.path, logs):
            shell(f"mkdir {mount_point}; mount -t tmpfs -o size=64m tmpfs {mount_point}")
            self._stack.callback(shell, f"umount --lazy {mount_point}")
        state.create()
        self._stack.callback(shutil.copy, state.supervisor_log, f"{state.path}-supervisor.log")
        self._stack.callback(shut_down, state, use_cgroups=True)
        options = f"--state-dir={state.path}", f"--log-dir={logs}", f"--address={address}"
        # The workload takes whole cores, so the fraction is always free for the start probes.
        options += f"--cpu={CORES}.9", "--memory=8Gi", "--gpus=0", "--reclaim-after=never"
        agent = self._start(name, *inside.split(), PROGRAM, "agent", f"--name={name}", *options)
        return Host(name, agent, state, logs)
