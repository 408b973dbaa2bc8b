"""An attempt's output: from its machine, or else the last part of it that the cell keeps."""

from base64 import b64encode

from asyncpg import Record

from cellsched.cellstate.attempts import Stream
from cellsched.cellstate.errors import UnavailableError
from cellsched.cellstate.store.jobs import find_tail
from cellsched.cellstate.views import LogPart
from cellsched.server.log_relay import read_from_machine
from cellsched.server.services import Services


async def read_log(
    services: Services, attempt: Record, stream: Stream, offset: int, or_kept: bool
) -> LogPart:
    where = attempt["machine_id"], attempt["id"], stream, offset
    chunk = await read_from_machine(services.pool, services.hub, *where)
    if chunk and chunk.base64:
        return LogPart(chunk.offset, chunk.base64)

    start, data = await find_tail(services.pool, attempt["id"], stream)
    if chunk and start + len(data) <= offset and (offset or attempt["state"] != "lost"):
        return LogPart(offset, "")
    # Either the task has written since the read, or its machine failed to keep this part.
    if chunk and not attempt["ended_at"]:
        chunk = await read_from_machine(services.pool, services.hub, *where)
        if chunk and chunk.base64:
            return LogPart(chunk.offset, chunk.base64)
    has_its_end = bool(attempt["ended_at"]) and attempt["state"] != "lost"
    machine = f'machine "{attempt["machine"]}"'
    if not chunk and not or_kept and (start > offset or not has_its_end):
        raise UnavailableError(
            f"The output of task {attempt['index']} is on {machine}, which does not answer. "
            "Try again when its agent is back."
        )
    skipped = f"bytes {offset:,} to {start:,}" if offset else f"its first {start:,} bytes"
    gaps = [skipped] * (start > offset)
    if not has_its_end and (not chunk or attempt["ended_at"]) and (data or stream == "stdout"):
        gaps.append("whatever came last")
    missing = (
        f"This is only the part of {stream} that the cell keeps, without {' and '.join(gaps)}: "
        f"{machine} cannot give the rest."
    )
    kept = b64encode(data[max(offset - start, 0) :]).decode()
    return LogPart(max(start, offset), kept, missing if gaps else None)
