"""What machines tell the cell: that they exist, that they live, and how their attempts go."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from datetime import timedelta

from msgspec import json, to_builtins

from cellsched.cellstate.errors import NotFoundError
from cellsched.cellstate.store.database import Database
from cellsched.cellstate.wire import Estimates, Health, Heartbeat, Hello, Report

MESSAGE_CHARACTERS_MAX = 1000

_RECORD_TAILS = """
INSERT INTO log_tail AS old
SELECT DISTINCT ON (id, stream) id, stream, start, data
FROM unnest($1::int[], $2::bigint[], $3::bigint[], $4::int[], $5::text[], $6::bigint[], $7::bytea[])
    AS given (machine_id, id, job_id, index, stream, start, data)
JOIN placement USING (machine_id, id, job_id, index)
ORDER BY id, stream, start + length(data) DESC
ON CONFLICT (attempt_id, stream) DO UPDATE SET start = excluded.start, data = excluded.data
WHERE excluded.start + length(excluded.data) > old.start + length(old.data)
"""


async def register(
    database: Database, machines: Sequence[Hello], *, passive: bool = False
) -> list[int | None]:
    """Each machine's id, or None where another live agent holds its name."""
    given = [
        to_builtins(machine)
        | {"kind": "passive" if passive else "fake" if machine.fake else "real"}
        for machine in machines
    ]
    rows = await database.fetch("SELECT name, agent_id, id FROM register_machines($1)", given)
    ids = {(row["name"], row["agent_id"]): row["id"] for row in rows}
    return [ids.get((machine.name, machine.agent_id)) for machine in machines]


async def mark_away(database: Database, machine_ids: Sequence[int] | None = None) -> None:
    """These machines' agents, or by default all of them, are not connected."""
    await database.execute(
        "SELECT withdraw_machines(array_agg(id), 'away') FROM machine"
        " WHERE kind <> 'passive' AND ($1::int[] IS NULL OR id = ANY ($1))",
        machine_ids,
    )


async def declare_lost(database: Database, machine_ids: Sequence[int]) -> None:
    await database.execute("SELECT withdraw_machines($1, 'lost')", machine_ids)


async def remove_fake_machines(database: Database, keep: Sequence[str]) -> None:
    await database.execute(
        "SELECT withdraw_machines(array_agg(id), 'removed') FROM machine"
        " WHERE kind <> 'real' AND state <> 'removed' AND name <> ALL ($1)",
        keep,
    )


async def drain(database: Database, name: str, deadline_seconds: float | None) -> None:
    """No deadline undrains."""
    deadline = None if deadline_seconds is None else timedelta(seconds=deadline_seconds)
    if "\0" in name or not await database.fetchval("SELECT drain_machine($1, $2)", name, deadline):
        raise NotFoundError(f'There is no machine "{name}". See `cellsched machines`.')


async def record_images(database: Database, machine_id: int, keys: Sequence[str]) -> None:
    await database.execute(
        "WITH news AS (UPDATE machine SET images = $2 WHERE id = $1 AND images <> $2 RETURNING id)"
        " SELECT log_change('{}', ARRAY[id], describes => true) FROM news",
        machine_id,
        {f"image:{key}": "yes" for key in keys},
    )


async def record_health(database: Database, updates: Sequence[tuple[int, Health]]) -> None:
    for machine_id, health in updates:
        problem = health.problem and _storable(health.problem)
        await database.execute("SELECT set_machine_problem($1, $2)", machine_id, problem)


async def record_heartbeats(database: Database, heartbeats: Mapping[int, Heartbeat]) -> set[int]:
    """Returns the machines whose leases were renewed."""
    given = [
        {
            "machine_id": machine_id,
            "host_usage": beat.host,
            "attempt_usage": beat.attempts,
            "attempt_peaks": beat.peaks,
            "attempt_problems": {id: _storable(text) for id, text in beat.problems.items()},
        }
        for machine_id, beat in heartbeats.items()
    ]
    query = "SELECT record_heartbeats($1::text::jsonb)"
    given_up = await database.fetch(query, json.encode(given).decode())
    return heartbeats.keys() - {id for (id,) in given_up}


async def expire_leases(database: Database, lease_seconds: float) -> list[str]:
    """Declare lost the machines that have been silent for a lease, and return their names."""
    rows = await database.fetch("SELECT expire_leases($1)", timedelta(seconds=lease_seconds))
    return [name for (name,) in rows]


async def record_reports(database: Database, reports: Sequence[tuple[int, Report]]) -> None:
    """Record what each machine, given by id, says of its attempts."""
    # Tails go first: once its end is recorded, a machine may forget an attempt.
    if tails := [
        (machine_id, attempt.id, attempt.job_id, attempt.index, stream, start, b64decode(data))
        for machine_id, report in reports
        for attempt in report.attempts
        for stream, (start, data) in (attempt.tails or {}).items()
    ]:
        await database.execute(_RECORD_TAILS, *zip(*tails, strict=True))
    given = [
        {
            "machine_id": machine_id,
            "id": attempt.id,
            "job_id": attempt.job_id,
            "index": attempt.index,
            "started_seconds_ago": _age(report, attempt.started_at),
            "is_healthy": attempt.is_healthy,
            "ended_seconds_ago": _age(report, attempt.ended_at),
            "exit_code": attempt.exit_code,
            "reason": attempt.reason,
            "message": attempt.message and _storable(attempt.message),
            "cpu_seconds": attempt.cpu_seconds,
            "cpu_peak_millis": attempt.cpu_peak_millis,
            "memory_peak_bytes": attempt.memory_peak_bytes,
        }
        for machine_id, report in reports
        for attempt in report.attempts
    ]
    await database.execute("SELECT record_reports($1::text::jsonb)", json.encode(given).decode())


async def record_estimates(database: Database, news: Sequence[tuple[int, Estimates]]) -> None:
    latest = {(machine_id, id): use for machine_id, each in news for id, use in each.needs.items()}
    given = [
        {"machine_id": key[0], "id": key[1], **to_builtins(use)} for key, use in latest.items()
    ]
    await database.execute("SELECT record_estimates($1)", given)


def _storable(message: str) -> str:
    return message[:MESSAGE_CHARACTERS_MAX].replace("\0", "")


def _age(report: Report, moment: float | None) -> float | None:
    """Ages, unlike times, mean the same on every clock."""
    return None if moment is None else max(report.sent_at - moment, 0)
