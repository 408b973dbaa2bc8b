"""Fake machines: the real agent's link and decisions, with timers in place of processes."""

import asyncio
import gc
import sys
import time
from dataclasses import replace

import uvloop

from cellsched.agents.link import Link
from cellsched.agents.reconciler import Forget, Start, Stop
from cellsched.cellstate.attempts import Attempt, Launch, Reason
from cellsched.cellstate.daemon import start_daemon
from cellsched.cellstate.settings import server_address
from cellsched.cellstate.wire import Heartbeat, Hello, ReadLog

CPU_MILLIS = 32_000
MEMORY_BYTES = 128 << 30
_MACHINES_PER_RACK = 20
_CONNECTIONS_PER_SECOND = 2000


def fake_machines(count: int) -> list[Hello]:
    return [
        Hello(
            f"fake-{number:05}",
            agent_id="fake",
            cpu_millis=CPU_MILLIS,
            memory_bytes=MEMORY_BYTES,
            labels={"zone": "abc"[rack % 3], "rack": f"r{rack}"},
            fake=True,
        )
        for number in range(count)
        for rack in [number // _MACHINES_PER_RACK]
    ]


class FakeHost:
    def __init__(self, urls: list[str], token: str, hello: Hello) -> None:
        self.capabilities = hello.capabilities
        self.link = Link(lambda: (urls, token), hello, self)
        self._running: dict[int, tuple[Attempt, asyncio.TimerHandle]] = {}

    def act(self, action: Start | Stop | Forget) -> None:
        if isinstance(action, Start):
            asyncio.get_running_loop().call_soon(self._start, action.attempt, action.launch)
        elif isinstance(action, Stop):
            asyncio.get_running_loop().call_soon(self._end, action.attempt_id, "stopped")

    def _start(self, attempt: Attempt, launch: Launch) -> None:
        """Sets the timer only now, or in a busy loop the end could be told before the start."""
        attempt = replace(attempt, started_at=time.time(), is_healthy=bool(attempt.check))
        if launch.simulate_seconds is None:
            ending: tuple[float, Reason | None] = 0, "lost"  # a command is never "done" unrun
        elif launch.simulate_seconds > (launch.timeout_seconds or float("inf")):
            ending = launch.timeout_seconds or 0, "timeout"
        else:
            ending = launch.simulate_seconds, None
        timer = asyncio.get_running_loop().call_later(ending[0], self._end, attempt.id, ending[1])
        self._running[attempt.id] = attempt, timer
        self.link.handle(attempt)

    def _end(self, attempt_id: int, reason: Reason | None) -> None:
        if attempt_id in self._running:
            attempt, timer = self._running.pop(attempt_id)
            timer.cancel()
            exit_code = None if reason else 0
            self.link.handle(
                replace(attempt, ended_at=time.time(), exit_code=exit_code, reason=reason)
            )

    def renew(self, stop_at: float, kill_at: float) -> None:
        pass

    def heartbeat(self) -> Heartbeat:
        return Heartbeat()

    def read_log(self, request: ReadLog) -> tuple[int, bytes]:
        return request.offset, b""


async def run_fake_machines(urls: list[str], token: str, count: int) -> None:
    async with asyncio.TaskGroup() as group:
        for number, hello in enumerate(fake_machines(count)):
            group.create_task(FakeHost(urls, token, hello).link.run())
            if number % 100 == 99:
                await asyncio.sleep(100 / _CONNECTIONS_PER_SECOND)


if __name__ == "__main__":
    start_daemon()
    gc.set_threshold(20_000, 10, 10**9)  # walking a million tasks would silence every machine
    uvloop.run(run_fake_machines(*server_address(), int(sys.argv[1])))
