"""A real supervisor, given its orders by the test instead of by an agent."""

import asyncio
import itertools
import math
import os
import re
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import pytest

from cellsched.agents.hierarchy import NoCgroupsError, delegated
from cellsched.agents.host import HostSettings, RealHost
from cellsched.agents.images import ImageCache
from cellsched.agents.reconciler import Start, Stop
from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import shut_down
from cellsched.cellstate.attempts import Attempt, Launch
from cellsched.cellstate.wire import ReadLog

MI = 1 << 20


def cgroups_or_skip(stack):
    """Where EXPECTED_CGROUP_VERSION is set, as in CI, a host without cgroups is a failure."""
    expected = os.environ.get("EXPECTED_CGROUP_VERSION")
    try:
        hierarchy = stack.enter_context(delegated())
    except NoCgroupsError as error:
        if expected:
            raise
        pytest.skip(str(error))
    assert expected in (None, "any", str(hierarchy.version))
    return hierarchy


def cgroups_of(hierarchy, state):
    return [Path(path) for path in hierarchy.child(f"cellsched-{state.agent_id()}").paths.values()]


@asynccontextmanager
async def supervised(directory, use_cgroups, expected_log=""):
    """`expected_log` is a pattern for the supervisor's whole log."""
    with ExitStack() as stack:
        hierarchy = cgroups_or_skip(stack) if use_cgroups else None
        host = Host(directory, use_cgroups)
        try:
            await host.attach()
            yield host
        finally:
            await host.detach()
            shut_down(host.state, use_cgroups=use_cgroups)
        if hierarchy:
            assert not any(path.exists() for path in cgroups_of(hierarchy, host.state))
        assert re.fullmatch(expected_log, log := host.state.supervisor_log.read_text(), re.S), log


class Host:
    memory_bytes = 1 << 40

    def __init__(self, directory, use_cgroups):
        self.directory, self.logs, self.use_cgroups = directory, directory / "logs", use_cgroups
        self.logs.mkdir()
        self.state = StateDirectory(directory / "state")
        self.state.create()
        self.attempts, self._ids = {}, itertools.count(1)

    async def attach(self):
        settings = HostSettings(self.logs, 2 * MI, self.memory_bytes, use_cgroups=self.use_cgroups)
        self.real = RealHost(self.state, ImageCache(self.state.images), settings)
        changes = self._changes = self.real.attach()
        self.attempts = {each.id: each for each in await anext(changes)}
        self.real.renew(math.inf, math.inf)

        async def follow():
            async for attempts in changes:
                if isinstance(attempts, list):
                    self.attempts |= {each.id: each for each in attempts}

        self._following = asyncio.create_task(follow())

    @property
    def is_attached(self):
        return not self._following.done()

    async def detach(self):
        self._following.cancel()
        await asyncio.wait([self._following])
        await self._changes.aclose()
        await asyncio.sleep(0)  # lets the socket close

    def start(self, command, cpu_millis=1000, memory=256 * MI, priority=100, watch=(), **launch):
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        launch = {"env": {}, "user": str(os.geteuid()), "workdir": str(self.directory)} | launch
        attempt = Attempt(
            next(self._ids), 1, 0, cpu_millis, memory, priority=priority, **dict(watch)
        )
        self.real.act(Start(attempt, Launch(argv, **launch)))
        return attempt.id

    async def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, self.attempts
            await asyncio.sleep(0.01)
        return value

    async def ended(self, id):
        await self.until(lambda: id in self.attempts and self.attempts[id].ended_at)
        return self.attempts[id]

    async def run(self, command, **options):
        return await self.ended(self.start(command, **options))

    async def stop(self, id):
        self.real.act(Stop(id))
        return await self.ended(id)

    def output(self, id, stream="stdout"):
        return self.real.read_log(ReadLog(0, id, stream, 0))[1].decode()

    async def lines(self, id, count):
        await self.until(lambda: self.output(id).count("\n") >= count)
        return self.output(id).split()
