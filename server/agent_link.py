"""The server's end of an agent's WebSocket."""

import asyncio
from contextlib import suppress
from itertools import batched
from typing import Any

import msgspec
import structlog
from pydantic import TypeAdapter, ValidationError
from starlette.websockets import WebSocket, WebSocketDisconnect

from cellsched.cellstate import wire
from cellsched.cellstate.access import Identity
from cellsched.cellstate.attempts import PROTOCOL_VERSION
from cellsched.cellstate.errors import TooManyRequestsError
from cellsched.cellstate.resources import COUNTER_NAME
from cellsched.cellstate.shape import GPUS_MAX, gpu_counters
from cellsched.cellstate.store.database import OUTAGES
from cellsched.cellstate.validation import Label
from cellsched.server.group_commit import GroupCommit
from cellsched.server.hub import AgentSession
from cellsched.server.services import Services

TIMEOUT_SECONDS = 60.0
"""For the hello, and for the agent to read each message."""
_HELLO_LENGTH_MAX = 256 << 10
_LABELS = TypeAdapter(list[Label])
_AMOUNT_MAX = 1 << 60
_DEVICES = gpu_counters(range(GPUS_MAX))

log = structlog.get_logger()


async def serve_agent(socket: WebSocket, services: Services) -> None:
    """On any trouble, hang up: the agent reconnects, and both sides say everything again."""
    await socket.accept()
    try:
        frame = await asyncio.wait_for(socket.receive_text(), TIMEOUT_SECONDS)
        if len(frame) > _HELLO_LENGTH_MAX:
            message = f"The agent's hello exceeds {_HELLO_LENGTH_MAX >> 10}Ki. Use fewer --label."
            return await _send(socket, wire.Refusal(message, final=True))
        protocol = msgspec.json.decode(frame, type=wire.Envelope).protocol
        if protocol not in (None, PROTOCOL_VERSION):
            return await _send(socket, wire.Refusal(_describe_mismatch(protocol), final=True))
        if not isinstance(hello := wire.TO_SERVER.decode(frame), wire.Hello):
            return None
        if problem := _problem_with(hello, socket.scope["identity"]):
            await _send(socket, wire.Refusal(problem, final=True))
        elif (machine_id := await services.register(hello)) is None:
            problem = (
                f'The name "{hello.name}" is taken. If by another agent, give this one a --name; '
                "if the other has gone, the name is free once its lease runs out."
            )
            await _send(socket, wire.Refusal(problem, final=False))
        else:
            await _converse(
                socket, AgentSession(machine_id, hello, socket.scope["digest"]), services
            )
    except (WebSocketDisconnect, TimeoutError, TooManyRequestsError, *OUTAGES):
        pass
    except msgspec.DecodeError as error:
        log.warning("an agent sent a malformed message", error=str(error))


def _describe_mismatch(protocol: int) -> str:
    upgrade_step = (
        "Install the server's version of cellsched on this host, and restart the agent."
        if protocol < PROTOCOL_VERSION
        else "Upgrade the servers first: see CHANGELOG.md."
    )
    return f"The agent uses protocol {protocol}, and the server {PROTOCOL_VERSION}. {upgrade_step}"


def _problem_with(hello: wire.Hello, identity: Identity) -> str | None:
    if identity.machine not in (None, hello.name):
        return f'This token is for machine "{identity.machine}". Give the agent that --name.'
    if not (0 < hello.cpu_millis < _AMOUNT_MAX and 0 < hello.memory_bytes < _AMOUNT_MAX):
        return "A machine's CPU or memory is out of range. Check --cpu and --memory."
    for name, amount in hello.counters.items():
        is_device = name in _DEVICES and amount == _DEVICES[name]
        if not (is_device or (COUNTER_NAME.fullmatch(name) and 0 <= amount < _AMOUNT_MAX)):
            return f"A machine cannot have {amount} of {name!r:.70}. Check --gpus and --resource."
    try:
        labels = *hello.labels, *hello.labels.values(), *hello.capabilities
        _LABELS.validate_python([hello.name, hello.agent_id, hello.address, *labels])
    except ValidationError:
        return "A machine's name, address and labels need 1 to 253 characters on one line."
    return None


async def _converse(socket: WebSocket, session: AgentSession, services: Services) -> None:
    session.send(wire.Welcome(services.heartbeat_seconds, services.settings.lease_seconds))
    listening = asyncio.create_task(_listen(socket, session, services))
    listening.add_done_callback(lambda _: session.outbox.shutdown())
    try:
        with services.hub.connected(session), suppress(asyncio.QueueShutDown):
            while True:
                await _send(socket, await session.outbox.get())
    finally:
        listening.cancel()
        # Or this could land after the agent's next registration, and undo that one in turn.
        if not (session.is_outdated or services.hub.is_connected(session.machine_id)):
            await services.mark_away(session.machine_id)
        with suppress(asyncio.CancelledError):
            await listening


async def _listen(socket: WebSocket, session: AgentSession, services: Services) -> None:
    def hang_up_if_unwritten(write: asyncio.Future[None]) -> None:
        if error := write.exception():
            log.warning("could not record an agent's report", error=repr(error))
            session.outbox.shutdown()

    def start_write(write: GroupCommit[Any, None], message: object) -> None:
        """Not awaited, so that a slow write never keeps a heartbeat unread."""
        write((session.machine_id, message)).add_done_callback(hang_up_if_unwritten)

    writers: dict[type, GroupCommit[Any, None]] = {
        wire.Estimates: services.estimate,
        wire.Images: services.record_images,
        wire.Health: services.record_health,
    }
    async for frame in socket.iter_text():
        match message := wire.TO_SERVER.decode(frame):
            case _ if write := writers.get(type(message)):
                start_write(write, message)
            case wire.Report():
                for attempts in batched(message.attempts, wire.REPORT_ATTEMPTS_MAX, strict=False):
                    start_write(services.report, wire.Report(list(attempts), message.sent_at))
            case wire.Heartbeat():
                services.hub.heartbeats[session] = message
            case wire.LogChunk():
                answer = session.log_requests.get(message.request)
                if answer and not answer.done():
                    answer.set_result(message)


async def _send(socket: WebSocket, message: wire.ToAgent) -> None:
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await socket.send_text(msgspec.json.encode(message).decode())
    except RuntimeError:  # Starlette's word for a socket that has already closed
        raise WebSocketDisconnect from None
