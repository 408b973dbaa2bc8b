"""One method for each thing that the API can do."""

import base64
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import Any, Self
from urllib.parse import quote

from cellsched.cellstate import views
from cellsched.cellstate.errors import InputError, NotFoundError
from cellsched.cellstate.names import checked_secret_name
from cellsched.cellstate.settings import server_address
from cellsched.client.output import Output, OutputReader
from cellsched.client.patience import patiently
from cellsched.client.transport import Transport

_PAGE_SIZE = 10_000
_LONG_POLL_SECONDS = 20.0


class Client:
    """A cell, found as the CLI finds it. Safe to share between threads.

    Methods raise `CellError` or a subclass. Where `run` is left out, it is the job's latest.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        team: str | None = None,
        *,
        retry_seconds: float = 5.0,
    ) -> None:
        """`url` may list several servers, with commas. Only an admin may name another `team`.

        A call is retried for `retry_seconds` while the server restarts or its database is down.
        """
        self._team = team or os.environ.get("CELLSCHED_TEAM")
        self._transport = Transport(partial(server_address, url, token), self._team, retry_seconds)
        self._call = self._transport.call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def submit(self, job: Mapping[str, Any], **options: bool) -> views.Submitted:
        """Submit a job, given as a job file would give it, with the options of `submit_many`."""
        return self.submit_many([job], **options)[0]

    def submit_many(
        self,
        jobs: Iterable[Mapping[str, Any]],
        *,
        replace: bool = False,
        require_fit: bool = False,
        now: bool = False,
    ) -> list[views.Submitted]:
        """Submit jobs in one request: all are accepted, or none. `now` also runs `cron` jobs."""
        flags = {"replace": replace or None, "require_fit": require_fit or None, "now": now or None}
        return self._call(list[views.Submitted], "POST", "/jobs", _documents(jobs), **flags)

    def dry_run(
        self, jobs: Iterable[Mapping[str, Any]], *, replace: bool = False, now: bool = False
    ) -> list[views.Rehearsal]:
        """What `submit_many` would lead to just now. Changes nothing."""
        flags = {"replace": replace or None, "now": now or None}
        return self._call(list[views.Rehearsal], "POST", "/dry-run", _documents(jobs), **flags)

    def why(self, name: str, run: int | None = None) -> views.Why:
        return self._call(views.Why, "GET", f"{_job(name)}/why", run=run)

    def status(self, name: str, run: int | None = None) -> views.JobStatus:
        return self._call(views.JobStatus, "GET", _job(name), run=run)

    def wait(
        self,
        name: str,
        run: int | None = None,
        timeout: float | None = None,
        on_status: Callable[[views.JobStatus], None] | None = None,
    ) -> views.JobStatus:
        """Wait until one run has ended. Raises `TimeoutError` after `timeout` seconds.

        `on_status` is told how it stands about twice a second.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        job = self.status(name, run)
        while not job.ended_at:
            if on_status:
                on_status(job)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f'Job "{name}" is still {job.state}.')
            poll = partial(
                self._call,
                views.JobStatus,
                "GET",
                _job(name),
                run=job.run,
                wait=min(left, 0.5 if on_status else _LONG_POLL_SECONDS),
            )
            job = patiently(poll, left)
        return job

    def stop(self, name: str, run: int | None = None) -> views.JobStatus:
        """Returns at once. Without `run`, this also ends the job's schedule."""
        return self._call(views.JobStatus, "POST", f"{_job(name)}/stop", run=run)

    def stop_many(self, labels: Mapping[str, str]) -> list[views.JobStatus]:
        """Stop each job that has all of these labels."""
        return self._call(list[views.JobStatus], "POST", "/stop", label=_selector(labels))

    def retry(self, name: str) -> views.JobStatus:
        return self._call(views.JobStatus, "POST", f"{_job(name)}/retry")

    def rollback(self, name: str) -> views.JobStatus:
        revision = self.status(name).revision
        return self._call(views.JobStatus, "POST", f"{_job(name)}/rollback", revision=revision)

    def scale(self, name: str, count: int) -> views.JobStatus:
        return self._call(views.JobStatus, "POST", f"{_job(name)}/scale", {"count": count})

    def jobs(
        self, limit: int = 1000, labels: Mapping[str, str] | None = None
    ) -> list[views.JobStatus]:
        return self._call(
            list[views.JobStatus], "GET", "/jobs", limit=limit, label=_selector(labels)
        )

    def endpoints(
        self, name: str | None = None, labels: Mapping[str, str] | None = None
    ) -> list[views.Endpoint]:
        """Where the healthy tasks of a job, or of the jobs with these labels, can be reached."""
        return self._call(
            list[views.Endpoint], "GET", "/endpoints", job=name, label=_selector(labels)
        )

    def tasks(
        self, name: str, run: int | None = None, index: int | None = None
    ) -> list[views.TaskAttempt]:
        """Every attempt of every task, or of the task with this index."""
        run = self.status(name).run if run is None else run
        page = partial(
            self._call,
            list[views.TaskAttempt],
            "GET",
            f"{_job(name)}/tasks",
            run=run,
            index=index,
            limit=_PAGE_SIZE,
        )
        attempts = last = page()
        while len(last) == _PAGE_SIZE:
            last = page(after_index=last[-1].index, after_attempt=last[-1].attempt)
            attempts += last
        return attempts

    def logs(
        self,
        name: str,
        run: int | None = None,
        index: int | None = None,
        attempt: int | None = None,
    ) -> Iterator[Output]:
        """The output so far of each task's latest attempt."""
        return OutputReader(self, self.status(name, run), index, attempt).read()

    def follow(
        self,
        name: str,
        run: int | None = None,
        index: int | None = None,
        attempt: int | None = None,
        *,
        every_attempt: bool = False,
        on_status: Callable[[views.JobStatus], None] = lambda _: None,
    ) -> Iterator[Output]:
        """Like `logs`, and then on until the job ends. `every_attempt` includes earlier ones."""
        reader = OutputReader(self, self.status(name, run), index, attempt)
        return reader.follow(every_attempt, on_status)

    def read_log(
        self,
        name: str,
        run: int,
        index: int,
        attempt: int,
        stream: str,
        offset: int = 0,
        or_kept: bool = False,
    ) -> tuple[int, bytes, str | None]:
        """The next bytes of one stream; their offset, past `offset` if some were dropped; and what
        is missing, if `or_kept` has settled for the part that the cell keeps.
        """
        path = f"{_job(name)}/tasks/{index}/attempts/{attempt}/{stream}"
        part = self._call(
            views.LogPart, "GET", path, run=run, offset=offset, or_kept=or_kept or None
        )
        return part.offset, base64.b64decode(part.base64), part.missing

    def events(
        self, name: str | None = None, run: int | None = None, limit: int = 100
    ) -> list[views.Event]:
        """The newest events of one job or of the cell, oldest first."""
        path = "/events" if name is None else f"{_job(name)}/events"
        return self._call(list[views.Event], "GET", path, run=run, limit=limit)

    def machines(self) -> list[views.MachineStatus]:
        return self._call(list[views.MachineStatus], "GET", "/machines")

    def drain(self, machine: str, deadline_seconds: float = 3600) -> views.Drain:
        """Returns at once. Like `drain_status` and `undrain`, it needs an admin's token."""
        body = {"deadline_seconds": deadline_seconds}
        return self._call(views.Drain, "POST", f"/drains/{quote(machine)}", body)

    def drain_status(self, machine: str) -> views.Drain:
        return self._call(views.Drain, "GET", f"/drains/{quote(machine)}")

    def undrain(self, machine: str) -> views.Drain:
        return self._call(views.Drain, "DELETE", f"/drains/{quote(machine)}")

    def secrets(self) -> list[views.Secret]:
        return self._call(list[views.Secret], "GET", "/secrets")

    def set_secret(self, name: str, value: str) -> None:
        if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
            raise InputError("A secret is text in UTF-8. Encode anything else in base64.")
        self._call(NoneType, "PUT", _secret(name), value)

    def remove_secret(self, name: str, force: bool = False) -> None:
        self._call(NoneType, "DELETE", _secret(name), force=force or None)

    def quotas(self) -> list[views.QuotaStatus]:
        return self._call(list[views.QuotaStatus], "GET", "/quotas")

    def schedulers(self) -> list[views.SchedulerStatus]:
        return self._call(list[views.SchedulerStatus], "GET", "/schedulers")

    def stats(self, since_seconds: float | None = None) -> list[views.SchedulerStats]:
        return self._call(list[views.SchedulerStats], "GET", "/stats", since_seconds=since_seconds)

    def sign_in_link(self) -> str:
        """A link that signs one browser in to the web view, within five minutes."""
        code = self._call(str, "POST", "/sign-in-codes")
        query = f"?team={self._team}" if self._team else ""
        return f"{self._transport.url}{views.WEB_PATH}/sign-in{query}#{code}"

    def check(self) -> list[views.Invariant]:
        return self._call(list[views.Invariant], "GET", "/check")


def _documents(jobs: Iterable[Mapping[str, Any]]) -> Sequence[object]:
    documents = [dict(job) if isinstance(job, Mapping) else None for job in jobs]
    if None in documents:
        raise InputError("A job is a dict. Give submit() one, and submit_many() a list of them.")
    return documents


def _selector(labels: Mapping[str, str] | None) -> list[str]:
    return [f"{key}={value}" for key, value in (labels or {}).items()]


def _secret(name: str) -> str:
    return f"/secrets/{checked_secret_name(name)}"


def _job(name: str) -> str:
    if not isinstance(name, str):
        raise InputError(f"Give a job's name, not a {type(name).__name__}: use its .name.")
    if not name or "/" in name or not name.isprintable():
        raise NotFoundError(f"There is no job {name!r}. See `cellsched jobs`.")
    return f"/jobs/{quote(name)}"
