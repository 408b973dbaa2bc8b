"""Submitting, stopping and scaling jobs."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice

from msgspec import Raw, json

from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.store.database import Database
from cellsched.cellstate.stored_spec import encode_spec
from cellsched.cellstate.views import Submitted

_REFUSALS = {
    "refused": 'Job "{name}" is still active (run {run}), so nothing was submitted. '
    "Choose another name, stop it first, or submit with --replace.",
    "recurring": 'Job "{name}" has a schedule, so nothing was submitted. To run it once, submit '
    "it as it was with --now. To end its schedule and those after it, add --replace.",
    "key_reused": 'This Idempotency-Key already submitted job "{name}" (run {run}) with other '
    "content, so nothing was submitted. Send a new key with each new request.",
    "locked": 'Another write holds the team\'s lock, so job "{name}" was not submitted.',
}


class TeamLockedError(CellError):
    """The outcome of a submission that `skip_locked` left unwritten."""


@dataclass(frozen=True)
class Submission:
    """Jobs with distinct names, to be accepted together or not at all."""

    jobs: Sequence[JobSpec]
    team: str = "default"
    run_as: str = "nobody"
    replace: bool = False
    key: str | None = None
    """Chosen by the client. A submission that is sent again with its key creates nothing twice."""
    now: bool = False
    """Run jobs that have a schedule at once, as well."""
    actor: str = "unknown"

    def encode_jobs(self) -> Iterator[tuple[JobSpec, dict[str, object]]]:
        specs = [Raw(json.encode(encode_spec(job))) for job in self.jobs]
        digest = None
        if self.key:
            digest = blake2b(json.encode((specs, self.replace)), digest_size=16).hexdigest()
        for job, spec in zip(self.jobs, specs, strict=True):
            keeps_count = "count" not in job.model_fields_set
            yield job, {"spec": spec, "request_digest": digest, "keeps_count": keeps_count}

    def receipt(self, name: str) -> str | None:
        if self.key is None:
            return None
        return blake2b(f"{self.team}/{name}/{self.key}".encode(), digest_size=16).hexdigest()


async def submit(
    database: Database,
    submissions: Sequence[Submission],
    recurring: Container[str] = (),
    *,
    skip_locked: bool = False,
) -> list[list[Submitted] | Exception]:
    """Write many submissions at once. Each gets its own outcome.

    With `replace`, a job that is not `recurring` ends any schedule that its name had.
    """
    outcomes: list[list[Submitted] | Exception] = []
    for wave in _waves(submissions):
        pairs = ((n, each, *pair) for n, each in enumerate(wave) for pair in each.encode_jobs())
        entries = [
            {
                "position": position,
                "request": request,
                "team": submission.team,
                "name": job.name,
                "run_as": submission.run_as,
                "replace": submission.replace,
                "receipt": submission.receipt(job.name),
                "actor": submission.actor,
                **content,
                "recurs": job.name in recurring,
            }
            for position, (request, submission, job, content) in enumerate(pairs)
        ]
        query = "SELECT * FROM submit_jobs($1::text::jsonb, $2)"
        try:
            rows = iter(await database.fetch(query, json.encode(entries).decode(), skip_locked))
        except Exception as error:
            if not outcomes:
                raise
            # Earlier waves are committed, and their callers must hear so.
            return outcomes + [error] * (len(submissions) - len(outcomes))
        for submission in wave:
            results = [
                Submitted(job.name, run, "created" if action == "resent" else action)
                for job, (run, action) in zip(
                    submission.jobs, islice(rows, len(submission.jobs)), strict=True
                )
            ]
            refused = next((each for each in results if each.action in _REFUSALS), None)
            outcomes.append(refusal(refused) if refused else results)
    return outcomes


def _waves(submissions: Sequence[Submission]) -> Iterator[list[Submission]]:
    """Split, in order, so that no call names a job twice."""
    wave: list[Submission] = []
    names: set[tuple[str, str]] = set()
    for submission in submissions:
        own = {(submission.team, job.name) for job in submission.jobs}
        if not names.isdisjoint(own):
            yield wave
            wave, names = [], set()
        wave.append(submission)
        names |= own
    yield wave


def refusal(job: Submitted) -> CellError:
    error_types: dict[str, type[CellError]] = {"locked": TeamLockedError}
    message = _REFUSALS[job.action].format(name=job.name, run=job.run)
    return error_types.get(job.action, InputError)(message)


async def lock_team(connection: Database, team: str) -> None:
    """Until the transaction ends, no other creates a run of the team or changes its schedules."""
    await connection.execute("SELECT lock_teams($1)", [team])


async def stop(database: Database, *job_ids: int) -> None:
    await database.execute("SELECT stop_jobs($1)", job_ids)


async def roll_back(
    database: Database, job_id: int, from_revision: int | None, note: str | None = None
) -> bool:
    """False if the service has no earlier spec, or has been updated since `from_revision`."""
    query = "SELECT roll_back_service($1, $2, $3)"
    return bool(await database.fetchval(query, job_id, from_revision, note))


async def retry(database: Database, job_id: int) -> list[str]:
    """The names of the job, and of those after it that wait for it again."""
    return [name for (name,) in await database.fetch("SELECT retry_job($1)", job_id)]


async def scale(database: Database, job_id: int, count: int) -> bool:
    """False if the job is a gang, has been stopped or has ended."""
    return bool(await database.fetchval("SELECT scale_job($1, $2)", job_id, count))
