"""A scheduler's writes: its plans, and its signs of life."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from uuid import UUID

from asyncpg import InsufficientPrivilegeError

from cellsched.cellstate.errors import AccessError
from cellsched.cellstate.records import Commit, Conflicts, Transaction, Verdict
from cellsched.cellstate.store.database import TASKS_CHANNEL, Database

CLAIMS_PER_CALL = 500
"""Large enough to spread a call's fixed cost, small enough that nobody waits long for its locks."""

_HANDOVER = timedelta(seconds=1.1)
"""How long a replica may be silent before the others take its share of the jobs."""
_PARAMETERS = ", ".join(f"${n}" for n in range(1, 20))
_VERDICTS = {verdict.value: verdict for verdict in Verdict}


async def commit(
    database: Database,
    scheduler: str,
    transactions: Sequence[Transaction],
    conflicts: Conflicts = Conflicts.FIT,
    mode: Commit = Commit.INCREMENTAL,
    snapshot_age_seconds: float = 0.0,
) -> list[list[Verdict]]:
    """Commit a plan, in as many calls as its size needs. Returns each transaction's verdicts."""
    outcomes: list[list[Verdict]] = []
    # A call raises the version of each machine it lands on; later calls must not race with it.
    own_bumps: Counter[int] = Counter()
    calls = list(_calls(transactions))
    # A fallback must not take the resources that a later call of this plan claims.
    last_call_by_machine = {
        machine_id: call_index
        for call_index, call in enumerate(calls[1:], 1)
        for each in call
        for machine_id in each.machine_ids
    }
    for call_index, call in enumerate(calls):
        if kept := call[0].reservation:
            arguments = scheduler, kept.job_id, call[0].job_version, kept.machine_ids, kept.start
            await database.execute("SELECT reserve_room($1, $2, $3, $4, $5)", *arguments)
            outcomes.append([])
            continue
        machine_ids = [machine_id for each in call for machine_id in each.machine_ids]
        versions = [version for each in call for version in each.machine_versions]
        if own_bumps:
            versions = [
                seen + own_bumps[id] for id, seen in zip(machine_ids, versions, strict=True)
            ]
        victims = [(n, *victim) for n, each in enumerate(call, 1) for victim in each.victims]
        fallbacks = [
            (n, machine_id)
            for n, each in enumerate(call, 1)
            for machine_id in each.fallbacks
            if last_call_by_machine.get(machine_id, 0) <= call_index
        ]
        [(words, changed_machine_ids)] = await database.fetch(
            f"SELECT * FROM commit_claims({_PARAMETERS})",
            scheduler,
            conflicts is Conflicts.VERSION,
            mode is Commit.ATOMIC,
            snapshot_age_seconds,
            [each.job_id for each in call],
            [each.job_version for each in call],
            [len(each.tasks) for each in call],
            [each.decide_seconds for each in call],
            [index for each in call for index in each.tasks],
            machine_ids,
            versions,
            _devices(call),
            *(zip(*victims, strict=True) if victims else [()] * 3),
            [each.repaired for each in call],
            [each.repair_seconds for each in call],
            *(zip(*fallbacks, strict=True) if fallbacks else [()] * 2),
        )
        own_bumps.update(changed_machine_ids or ())
        verdicts = map(_VERDICTS.__getitem__, words)
        outcomes += [list(islice(verdicts, len(each.tasks))) for each in call]
    if own_bumps:
        # NOTIFY takes one lock for the whole cluster at commit, so it gets its own transaction.
        await database.execute(f"NOTIFY {TASKS_CHANNEL}")
    return outcomes


def _devices(call: Sequence[Transaction]) -> list[int]:
    if not any(each.gpus for each in call):
        return []
    return [bits for each in call for bits in each.gpus or [0] * len(each.tasks)]


def _calls(transactions: Sequence[Transaction]) -> Iterator[list[Transaction]]:
    """A reservation goes alone."""
    call: list[Transaction] = []
    claims = 0
    for transaction in transactions:
        if transaction.reservation and call:
            yield call
            call, claims = [], 0
        call.append(transaction)
        claims += len(transaction.tasks)
        if claims >= CLAIMS_PER_CALL or transaction.reservation:
            yield call
            call, claims = [], 0
    if call:
        yield call


async def record_shadow(
    database: Database,
    scheduler: str,
    transactions: Sequence[Transaction],
    outcomes: Sequence[Sequence[Verdict]],
    wait_seconds: Sequence[float],
    snapshot_age_seconds: float,
) -> None:
    """Enter in the ledger what would have become of a plan."""
    entries = []
    for each, verdicts, wait in zip(transactions, outcomes, wait_seconds, strict=True):
        rejections = Counter(verdicts)
        placed = rejections.pop(Verdict.PLACED, 0)
        entries.append(
            {
                "job_id": each.job_id,
                "claims": len(verdicts),
                "placed": placed,
                "rejections": rejections,
                "decide_seconds": each.decide_seconds,
                "snapshot_age_seconds": snapshot_age_seconds,
                "wait_seconds": wait,
            }
        )
    await database.execute("SELECT record_shadow($1, $2)", scheduler, entries)


async def announce_replica(
    database: Database,
    replica_id: UUID,
    scheduler: str,
    policy: str,
    errors: int,
    last_error: str | None,
    troubles: Mapping[int, str],
) -> list[UUID]:
    """Record that a replica is alive. Returns all the live replicas of its scheduler, in order."""
    news = {"id": str(replica_id), "scheduler": scheduler, "policy": policy, "errors": errors}
    news |= {"last_error": last_error, "troubles": troubles}
    try:
        rows = await database.fetch("SELECT announce_replica($1, $2)", news, _HANDOVER)
    except InsufficientPrivilegeError as error:
        advice = "Use that --name. To shadow another scheduler, use its URL or the cell's own."
        raise AccessError(f"{error}. {advice}") from None
    return [id for (id,) in rows]
