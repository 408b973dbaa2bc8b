"""Submitting jobs that come `after` others or have a `cron`, and firing their schedules."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from graphlib import TopologicalSorter
from typing import Any

from asyncpg import LockNotAvailableError

from cellsched.cellstate.cron import next_time
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.store.database import Database, Pool
from cellsched.cellstate.store.failures import confine_failure
from cellsched.cellstate.stored_spec import encode_spec, fill_defaults
from cellsched.cellstate.views import Submitted
from cellsched.transactions import actions
from cellsched.transactions.jobs import Submission, lock_team, refusal, submit

_DUE = "SELECT * FROM recurrence WHERE next_at <= coalesce($1, now())"
_KNOWN = """
SELECT wanted, root, coalesce(run, 0) AS run, spec, run_as,
       coalesce(spec ->> 'kind', kind) AS kind, coalesce(is_active, false) AS is_active
FROM unnest($2::text[]) AS wanted
LEFT JOIN recurrence ON (team, name) = ($1, wanted)
LEFT JOIN LATERAL (
    SELECT run, kind, ended_at IS NULL AND stopped_at IS NULL FROM job
    WHERE (team, name) = ($1, wanted) ORDER BY run DESC LIMIT 1
) AS latest (run, kind, is_active) ON true
"""
_MEMBERS = """
SELECT name, spec, run_as, actor || ', on schedule' AS actor, EXISTS (
    SELECT FROM job WHERE (team, name) = ($1, recurrence.name) AND ended_at IS NULL
) AS is_active
FROM recurrence WHERE team = $1 AND root = ANY ($2) ORDER BY name
"""
_SCHEDULE = """
INSERT INTO recurrence AS old (team, name, root, spec, run_as, next_at, actor)
VALUES ($1, $2, $3, $4, $5, $6, $7)
ON CONFLICT (team, name) DO UPDATE
SET root = $3, spec = $4, run_as = $5, actor = $7, next_at = CASE
    WHEN (old.spec -> 'cron', old.spec -> 'timezone') = ($4 -> 'cron', $4 -> 'timezone')
    THEN old.next_at ELSE $6 END
"""


async def submit_linked(connection: Database, submission: Submission) -> list[Submitted]:
    """Submit any jobs, within the caller's transaction. Raises, to be rolled back, if refused."""
    team, specs = submission.team, {spec.name: spec for spec in submission.jobs}
    await lock_team(connection, team)
    names = {*specs, *(name for spec in specs.values() for name in spec.after or ())}
    known = {row["wanted"]: row for row in await connection.fetch(_KNOWN, team, names)}
    roots = _roots(submission, known)

    at_once = [spec for spec in specs.values() if spec.name not in roots or submission.now]
    results: dict[str, Submitted] = {}
    if at_once:
        [outcome] = await submit(connection, [replace(submission, jobs=at_once)], roots)
        if isinstance(outcome, Exception):
            raise outcome
        results = {each.name: each for each in outcome}

    now, rows = await connection.fetchval("SELECT now()"), []
    for name, root in roots.items():
        spec, before = specs[name], known[name]
        stored, is_new = encode_spec(spec), before["spec"] is None
        next_at = next_time(spec.cron, spec.timezone, now) if spec.cron else None
        rows.append((team, name, root, stored, submission.run_as, next_at, submission.actor))
        is_same = before["run_as"] == submission.run_as and (
            fill_defaults(before["spec"]) == fill_defaults(encode_spec(spec))
        )
        action: Any = "scheduled" if is_new else "unchanged" if is_same else "updated"
        results.setdefault(name, Submitted(name, before["run"], action))
        if not is_same:
            await actions.record(connection, submission.actor, team, "schedule", job=name)
    await connection.executemany(_SCHEDULE, rows)
    if rows:
        await _require_whole_schedules(connection, team)
    if rows and submission.now:
        await _start_followers(connection, submission, set(roots.values()))
    await _link(connection, team, [spec.name for spec in at_once if spec.after])
    return [results[name] for name in specs]


def _roots(submission: Submission, known: Mapping[str, Any]) -> dict[str, str]:
    """For each of the jobs that is to recur: the cron job that it follows."""
    specs, roots = {spec.name: spec for spec in submission.jobs}, dict[str, str]()
    for name in TopologicalSorter({n: s.after or () for n, s in specs.items()}).static_order():
        if name not in specs:
            continue
        found = {name} if specs[name].cron else set()
        for wanted in specs[name].after or ():
            kind = specs[wanted].kind if wanted in specs else known[wanted]["kind"]
            if kind != "batch":
                problem = f"is a {kind}, which never ends" if kind else "does not exist"
                raise InputError(
                    f'Job "{name}" comes after "{wanted}", which {problem}. '
                    "Name a batch job in this submission or in `cellsched jobs`."
                )
            if submission.now and wanted not in specs and not known[wanted]["run"]:
                raise InputError(f'"{wanted}" has yet to run. Submit it too, or leave out --now.')
            if root := roots.get(wanted) if wanted in specs else known[wanted]["root"]:
                found.add(root)
        if len(found) > 1:
            raise InputError(
                f'Job "{name}" would follow the schedules of both "{min(found)}" and '
                f'"{max(found)}". Give one of them "after" in place of "cron".'
            )
        if found:
            roots[name] = found.pop()
            if known[name]["is_active"] and known[name]["kind"] != "batch":
                raise InputError(f'"{name}" is an active {known[name]["kind"]}. Stop it first.')
    return roots


async def _require_whole_schedules(connection: Database, team: str) -> None:
    """An update of some jobs must not leave the others in a circle, or without their root."""
    rows = await connection.fetch(
        "SELECT name, root, spec -> 'after' FROM recurrence WHERE team = $1", team
    )
    roots = {name: root for name, root, _ in rows}
    sorter = TopologicalSorter({name: after or () for name, _, after in rows})
    for name, root, after in rows:
        if {roots[each] for each in after or () if each in roots} != ({root} - {name}):
            raise InputError(
                f'That would cut job "{name}" off from its schedule. Submit it too, or stop it.'
            )
    try:
        sorter.prepare()
    except ValueError as error:
        circle = " > ".join(error.args[1][:20])
        raise InputError(f'Jobs would wait for each other: {circle}. Change an "after".') from None


async def _link(connection: Database, team: str, names: list[str]) -> None:
    if names:
        await connection.execute("SELECT link_dependencies($1, $2)", team, names)


async def unschedule(database: Database, team: str, name: str) -> list[str]:
    """The names of the job, if it had a schedule, and of those that came after it."""
    await lock_team(database, team)  # or a firing could start what is being stopped
    return sorted(row[0] for row in await database.fetch("SELECT unschedule($1, $2)", team, [name]))


async def fire_due(pool: Pool, now: datetime | None = None) -> None:
    """Start a run of each schedule whose time has come. Times that were missed count as one."""
    locked_teams = set()
    for team, name, *_ in await pool.fetch(_DUE, now):
        if team not in locked_teams:
            with confine_failure("schedule", f"{team}/{name}"):
                try:
                    await _fire_if_due(pool, team, name, now)
                except LockNotAvailableError:  # its schedules stay due, for the next call
                    locked_teams.add(team)


async def _fire_if_due(pool: Pool, team: str, name: str, now: datetime | None) -> None:
    async with pool.acquire() as connection, connection.transaction():
        await connection.execute("SET LOCAL lock_timeout = '1s'")
        await lock_team(connection, team)
        if root := await connection.fetchrow(
            f"{_DUE} AND (team, name) = ($2, $3)", now, team, name
        ):
            await _fire(connection, root, now or await connection.fetchval("SELECT now()"))


async def _fire(connection: Database, root: Any, now: datetime) -> None:
    team, spec = root["team"], fill_defaults(root["spec"])
    members = await connection.fetch(_MEMBERS, team, [root["name"]])
    skips = spec["overlap"] == "skip" and any(each["is_active"] for each in members)
    next_at = next_time(spec["cron"], spec["timezone"], now)
    await connection.execute(
        "UPDATE recurrence SET next_at = $3, skipped_at = $4 WHERE (team, name) = ($1, $2)",
        *(team, root["name"], next_at, now if skips else None),
    )
    if not skips:
        await _start(connection, Submission([], team, replace=True), members)


async def _start_followers(connection: Database, submission: Submission, roots: set[str]) -> None:
    """The scheduled jobs that come after those submitted, and were not submitted themselves."""
    members = {row["name"]: row for row in await connection.fetch(_MEMBERS, submission.team, roots)}
    after = {name: row["spec"].get("after", ()) for name, row in members.items()}
    started, followers = {spec.name for spec in submission.jobs}, []
    for name in TopologicalSorter(after).static_order():
        if name not in started and not started.isdisjoint(after.get(name, ())):
            started.add(name)
            followers.append(members[name])
    await _start(connection, submission, followers)


async def _start(connection: Database, submission: Submission, members: list[Any]) -> None:
    shared = {"request": 0, "team": submission.team, "replace": submission.replace, "recurs": True}
    entries = [
        {"position": position, "receipt": submission.receipt(each["name"]), **shared, **each}
        for position, each in enumerate(members)
    ]
    outcomes = await connection.fetch("SELECT * FROM submit_jobs($1)", entries)
    for each, (run, action) in zip(members, outcomes, strict=True):
        if action == "refused":
            raise refusal(Submitted(each["name"], run, action))
    await _link(connection, submission.team, [each["name"] for each in members])
