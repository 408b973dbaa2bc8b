"""Adding a key to the job file changes no stored spec, and reaches only agents that know it."""

import pytest
from pydantic import Field

from cellsched.cellstate import stored_spec
from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.spec_parts import HealthSpec
from cellsched.cellstate.store.assignments import assignment, placements_on
from cellsched.cellstate.stored_spec import encode_spec, fill_defaults, list_capabilities
from cellsched.cellstate.validation import Model
from cellsched.cellstate.wire import Hello
from cellsched.server import fit
from cellsched.transactions import jobs, machines

SERVICE = {"name": "job", "kind": "service", "command": "true", "health": {"command": "true"}}


class Limits(Model):
    files: int = 1024


class LaterHealthSpec(HealthSpec):
    successes: int = 1


class LaterJobSpec(JobSpec):
    niceness: int | None = 3
    limits: Limits = Field(default_factory=Limits)
    health: LaterHealthSpec | None = None


@pytest.mark.parametrize("keys", [{}, {"niceness": 3, "limits": {"files": 1024}}])
def test_later_keys_at_their_defaults_are_not_stored(keys):
    spec = LaterJobSpec.model_validate(SERVICE | keys)
    assert encode_spec(spec) == encode_spec(JobSpec.model_validate(SERVICE))
    assert list_capabilities(spec) == ()


@pytest.mark.parametrize(
    ("keys", "capabilities"),
    [
        ({}, ()),
        ({"niceness": 5}, ("niceness",)),
        ({"niceness": None}, ("niceness",)),
        ({"limits": {"files": 9}}, ("limits", "limits.files")),
        ({"health": {"command": "true", "successes": 2}}, ("health.successes",)),
    ],
)
def test_stored_spec_reads_back_with_every_value(monkeypatch, keys, capabilities):
    monkeypatch.setattr(stored_spec, "JobSpec", LaterJobSpec)
    spec = LaterJobSpec.model_validate(SERVICE | keys)
    restored = fill_defaults(encode_spec(spec))
    assert restored["niceness"] == spec.niceness
    assert restored["limits"] == {"files": spec.limits.files}
    assert restored["health"]["successes"] == spec.health.successes
    assert list_capabilities(spec) == capabilities


async def read_launch(cell, machine_id, hello):
    [row], specs = await placements_on(cell.db, [machine_id])
    return assignment(row, specs, hello).launch


async def test_stored_spec_without_defaulted_keys_launches_and_is_unchanged(cell):
    machine_id = await cell.machine()
    await cell.submit(SERVICE)
    await cell.place((await cell.row())["id"], (0, machine_id))
    await cell.db.execute(
        "UPDATE job_spec SET spec = spec - '{env,max_processes,at_most_once,ports}'::text[]"
    )
    assert (await read_launch(cell, machine_id, Hello("m", "", 1, 1, {}))).max_processes == 4096
    assert [job.action for job in await cell.submit(SERVICE)] == ["unchanged"]


async def test_job_is_placed_and_launched_only_where_its_keys_are_supported(cell):
    old_agent = Hello("old", "id", 4000, 4 << 30, {})
    new_agent = Hello("new", "id", 4000, 4 << 30, {}, capabilities=frozenset({"niceness"}))
    old_id, new_id = await machines.register(cell.db, [old_agent, new_agent])
    spec = LaterJobSpec.model_validate({"name": "job", "command": "true", "niceness": 5})
    await jobs.submit(cell.db, [jobs.Submission([spec])])

    snapshot = await cell.load()
    [job] = snapshot.jobs.values()
    assert list(snapshot.feasible(job).name) == ["new"]
    assert fit.ruled_out(job, snapshot) == (2, {"an agent that supports niceness": 1})
    assert await cell.claim(job.id, (0, old_id)) == ["invalid"]
    await cell.place(job.id, (0, new_id))
    assert (await read_launch(cell, new_id, new_agent)).command == ["/bin/sh", "-c", "true"]
    launch = await read_launch(cell, new_id, old_agent)
    assert (launch.command, launch.refusal[0]) == (None, "lost")
