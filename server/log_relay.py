"""Reads a log from its agent, through the database if that agent is on another server."""

import asyncio
import uuid
from contextlib import suppress

from cellsched.cellstate.attempts import Stream
from cellsched.cellstate.store.database import LOGS_CHANNEL, Pool
from cellsched.cellstate.wire import LogChunk
from cellsched.server.hub import Hub
from cellsched.server.team_slots import wait_without_slot

_PATIENCE_SECONDS = 5.0
_ASK = f"""
INSERT INTO log_request (id, machine_id, question)
SELECT $1, id, $3 FROM machine WHERE id = $2 AND (state = 'ready' OR problem IS NOT NULL)
RETURNING pg_notify('{LOGS_CHANNEL}', '')
"""
_COLLECT = "DELETE FROM log_request WHERE id = $1 AND answer IS NOT NULL RETURNING answer"
_OPEN = "SELECT * FROM log_request WHERE answer IS NULL AND at > now() - $1 * interval '1s'"


async def read_from_machine(
    pool: Pool, hub: Hub, machine_id: int, *question: *tuple[int, Stream, int]
) -> LogChunk | None:
    """Takes an attempt's id, a stream and an offset. None if the machine does not answer."""
    if hub.is_connected(machine_id):
        return await wait_without_slot(hub.read_log(machine_id, *question))
    if not await pool.fetch(_ASK, request := uuid.uuid4(), machine_id, question):
        return None
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            pause = 0.002
            while not (answer := await pool.fetchval(_COLLECT, request)):
                await wait_without_slot(asyncio.sleep(pause := min(pause * 1.5, 0.1)))
            return LogChunk(0, *answer)
    return None


async def answer_other_servers(pool: Pool, hub: Hub) -> None:
    async def answer(id: uuid.UUID, machine_id: int, question: tuple[int, Stream, int]) -> None:
        if chunk := await hub.read_log(machine_id, *question):
            query = "UPDATE log_request SET answer = $2 WHERE id = $1"
            await pool.execute(query, id, (chunk.offset, chunk.base64))

    rows = await pool.fetch(_OPEN, _PATIENCE_SECONDS)
    await asyncio.gather(*(answer(row["id"], row["machine_id"], row["question"]) for row in rows))
