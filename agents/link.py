"""A machine's connection to the server, and the loop that carries out the reconciler's actions."""

import asyncio
import base64
import itertools
import random
import time
from copy import replace
from typing import Protocol

import msgspec
import structlog
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from cellsched.agents.reconciler import Event, Forget, Reconciler, Start, Stop, Tell
from cellsched.cellstate import wire
from cellsched.cellstate.attempts import Attempt
from cellsched.cellstate.clock import read_lease_clock
from cellsched.cellstate.errors import AccessError, CellError, UnavailableError
from cellsched.cellstate.settings import Locate
from cellsched.cellstate.sockets import explain_failure, trusted_authorities

_RECONNECT_SECONDS_MAX = 2.0
_FENCE_SHARES = 0.75, 0.9
"""When, in a lease that is not renewed, `at_most_once` tasks get SIGTERM and SIGKILL."""

log = structlog.get_logger()


class Host(Protocol):
    """Where tasks run. It answers by passing attempts to `Link.handle`."""

    capabilities: frozenset[str]

    def act(self, action: Start | Stop | Forget) -> None: ...
    def renew(self, stop_at: float, kill_at: float) -> None: ...

    def heartbeat(self) -> wire.Heartbeat: ...
    def read_log(self, request: wire.ReadLog) -> tuple[int, bytes]: ...


class Link:
    def __init__(self, locate: Locate, hello: wire.Hello, host: Host) -> None:
        self._locate, self._hello, self._host = locate, hello, host
        self._url = ""
        self._reconciler = Reconciler(hello.cpu_millis, hello.memory_bytes)
        self._untold: dict[int, Attempt] = {}
        self._estimates: dict[int, wire.Use] = {}
        self._untold_estimates: dict[int, wire.Use] = {}
        self._images: wire.Images | None = None
        self._health = wire.Health()
        self._has_news = asyncio.Event()
        self._log = log.bind(machine=hello.name)
        self._failures, self._lease_seconds = 0, 30.0

    def handle(self, event: Event) -> None:
        for action in self._reconciler.step(event, time.time()):
            if isinstance(action, Tell):
                self._untold[action.attempt.id] = action.attempt
                self._has_news.set()
            else:
                self._host.act(action)
            if isinstance(action, Forget):
                self._estimates.pop(action.attempt_id, None)

    def tell(self, news: wire.Estimates | wire.Images | wire.Health) -> None:
        if isinstance(news, wire.Estimates):
            self._estimates |= news.needs
            self._untold_estimates |= news.needs
        elif isinstance(news, wire.Health):
            self._health = news
        else:
            self._images = news
        self._has_news.set()

    async def run(self) -> None:
        """Stay connected for ever. Raises only if a server turns this machine away for good."""
        for turn in itertools.count(random.randrange(1000)):  # which spreads agents over servers
            urls: list[str] = []
            try:
                urls, token = self._locate()
                self._url = urls[turn % len(urls)]
                problem = await self._visit(token)
            except (OSError, WebSocketException, UnavailableError) as error:
                if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                    raise AccessError(
                        f"{self._url} refused the token. Set CELLSCHED_TOKEN to one made with "
                        "`cellsched token create NAME --role agent`."
                    ) from None
                problem = explain_failure(error)
            if self._failures % 30 == 0 and not self._hello.fake:
                self._log.warning("not connected; tasks keep running", url=self._url, why=problem)
            rounds = min(self._failures // (len(urls) or 1), 10)
            pause = min(0.1 * 2**rounds, _RECONNECT_SECONDS_MAX, self._lease_seconds / 10)
            self._failures += 1
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _visit(self, token: str) -> str:
        socket = await connect(
            self._url.replace("http", "ws", 1) + wire.AGENT_PATH,
            additional_headers={"Authorization": f"Bearer {token}"},
            compression=None,
            proxy=None,
            max_size=None,
            ping_interval=None,
            open_timeout=self._patience_seconds,
            ssl=trusted_authorities() if self._url.startswith("https") else None,
        )
        try:
            async with asyncio.timeout(self._patience_seconds) as silence:
                return await self._converse(socket, silence)
        finally:
            socket.transport.abort()  # a frozen server would never answer a goodbye

    @property
    def _patience_seconds(self) -> float:
        """A server that renews nothing for this long is left while there is time for another."""
        return max(self._lease_seconds / 3, 1)

    async def _converse(self, socket: ClientConnection, silence: asyncio.Timeout) -> str:
        """Returns why the conversation ended."""

        def renew(sent_at: float) -> None:
            silence.reschedule(asyncio.get_running_loop().time() + self._patience_seconds)
            self._host.renew(*(sent_at + share * self._lease_seconds for share in _FENCE_SHARES))

        hello_sent_at, speaker = read_lease_clock(), None
        await _send(socket, replace(self._hello, capabilities=self._host.capabilities))
        try:
            async for frame in socket:
                match message := wire.TO_AGENT.decode(frame):
                    case wire.Assignments():
                        self.handle(message)
                    case wire.Renewal():
                        renew(message.sent_at)
                    case wire.ReadLog():
                        offset, data = self._host.read_log(message)
                        encoded = base64.b64encode(data).decode()
                        await _send(socket, wire.LogChunk(message.request, offset, encoded))
                    case wire.Welcome():
                        self._failures, self._lease_seconds = 0, message.lease_seconds
                        renew(hello_sent_at)
                        speaker = asyncio.create_task(self._speak(socket, message))
                        if not self._hello.fake:
                            self._log.info("connected", url=self._url)
                    case wire.Refusal(final=True):
                        raise CellError(message.message)
                    case wire.Refusal():
                        return message.message
        finally:
            if speaker:
                speaker.cancel()
        return "the server closed the connection"

    async def _speak(self, socket: ClientConnection, welcome: wire.Welcome) -> None:
        """Report news at once, gathering what comes during a send, and beat in between."""
        loop = asyncio.get_running_loop()
        next_beat, self._untold_estimates = loop.time(), dict(self._estimates)
        told_images, sent_health = None, wire.Health()
        try:
            while True:
                if loop.time() >= next_beat:
                    next_beat = loop.time() + welcome.heartbeat_seconds
                    await _send(socket, replace(self._host.heartbeat(), sent_at=read_lease_clock()))
                elif self._health != sent_health:  # before the reports of the starts that it failed
                    await _send(socket, sent_health := self._health)
                elif self._images and self._images != told_images:
                    await _send(socket, told_images := self._images)
                elif self._untold_estimates:
                    needs, self._untold_estimates = self._untold_estimates, {}
                    await _send(socket, wire.Estimates(needs))
                elif self._untold:
                    attempt_ids = list(itertools.islice(self._untold, wire.REPORT_ATTEMPTS_MAX))
                    attempts = list(map(self._untold.pop, attempt_ids))
                    await _send(socket, wire.Report(attempts, time.time()))
                else:
                    self._has_news.clear()
                    alarm = loop.call_at(next_beat + 0.002, self._has_news.set)
                    await self._has_news.wait()
                    alarm.cancel()
        except WebSocketException:
            pass  # the reading side sees it too, and reconnects
        except Exception:
            self._log.exception("could not report")
            await socket.close()


async def _send(socket: ClientConnection, message: wire.ToServer) -> None:
    await socket.send(msgspec.json.encode(message), text=True)
