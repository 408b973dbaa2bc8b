"""A granted scheduler can read the cell and commit its own claims, and nothing else."""

import asyncio
import os

import asyncpg
import pytest

from cellsched.cellstate.delta import EVERY_PLACEMENT
from cellsched.cellstate.errors import UnavailableError
from cellsched.cellstate.store.database import connect
from cellsched.cellstate.store.deltas import DeltaReader
from cellsched.cellstate.store.tables import metadata
from cellsched.migrations import upgrade
from cellsched.transactions import upkeep
from cellsched.transactions.commit import commit
from tests.cells import execute
from tests.commands import PROGRAM, cellsched
from tests.waiting import until


def grant(url, name, command="grant"):
    env = os.environ | {"CELLSCHED_DATABASE_URL": url}
    return cellsched("scheduler", command, name, env=env).stdout.strip()


@pytest.fixture
async def granted(cell):
    connection = await connect(grant(cell.url, "mine"))
    yield connection
    connection.terminate()


async def test_it_commits_only_as_itself_also_after_an_upgrade(cell, granted):
    machine = await cell.machine()
    own, other = await cell.job("own", scheduler="mine"), await cell.job("other")
    upgrade(cell.url)
    assert await commit(granted, "mine", [await cell.plan(own, (0, machine))]) == [["placed"]]
    assert await commit(granted, "mine", [await cell.plan(other, (0, machine))]) == [["invalid"]]
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await commit(granted, "batch", [await cell.plan(other, (0, machine))])
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await granted.execute("SELECT reserve_room('batch', $1, 1, $2, NULL)", other, [machine])
    delta = await DeltaReader(granted, "mine", all_jobs=True).read(EVERY_PLACEMENT)
    assert (len(delta.jobs), len(delta.placements)) == (2, 1)


async def test_it_writes_no_table_and_reads_nothing_private(cell, granted):
    async def may(statement):
        try:
            await granted.execute(statement)
        except asyncpg.InsufficientPrivilegeError:
            return False
        return True

    readable = set()
    for table in metadata.tables.values():
        assert not await may(f"DELETE FROM {table.name}")
        assert not await may(f"SELECT FROM {table.name} FOR UPDATE")
        readable |= {table.name} if await may(f"SELECT count(*) FROM {table.name}") else set()
    assert readable == {
        *("machine", "job", "task", "placement", "reservation"),
        *("team", "quota", "change", "change_horizon", "function_version"),
    }
    assert not await may("SELECT agent_id FROM machine")
    assert not await may("CREATE TABLE cellsched.mine ()")
    functions = await granted.fetch(
        "SELECT proname FROM pg_proc WHERE pronamespace = 'cellsched'::regnamespace"
        " AND has_function_privilege(oid, 'EXECUTE')"
    )
    assert {name for (name,) in functions} == {
        *("commit_claims", "reserve_room", "announce_replica", "record_shadow")
    }


async def test_it_cannot_sit_on_the_commits_locks(cell, granted):
    machine, own = await cell.machine(), await cell.job("own", scheduler="mine")
    await granted.execute("BEGIN; SET idle_in_transaction_session_timeout = 0")
    await commit(granted, "mine", [await cell.plan(own, (0, machine))])
    await cell.place(await cell.job("other", cpu=4), (0, machine))


async def test_it_is_cut_off_if_it_disarms_that_timeout(cell, granted):
    machine, own = await cell.machine(), await cell.job("own", scheduler="mine")
    await granted.execute("BEGIN")
    await commit(granted, "mine", [await cell.plan(own, (0, machine))])
    await granted.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    async with asyncio.timeout(30):
        while not granted.is_closed():
            await upkeep.end_squatters(cell.db)
            await asyncio.sleep(0.1)
    await cell.place(await cell.job("other", cpu=4), (0, machine))


async def test_it_cannot_spoil_others_commits_or_its_own_revocation(cell, granted, postgres):
    machine, own = await cell.machine(), await cell.job("own", scheduler="mine")
    assert not await granted.fetchval(
        "SELECT reserve_room('mine', $1, 1, $2, NULL)", own, [[machine]]
    )
    role = await granted.fetchval("SELECT session_user")
    execute(postgres.url, f"SET ROLE {role}; SELECT lo_create(0)")
    grant(cell.url, "mine", "revoke")
    assert not await cell.db.fetchval("SELECT has_schema_privilege($1, 'cellsched', 'USAGE')", role)


def test_a_scheduler_and_its_shadow_run_on_it_until_it_is_revoked(cluster):
    cluster.server(), cluster.fake_machines(1)
    url = grant(cluster.database_url, "mine")
    run = "env", f"CELLSCHED_DATABASE_URL={url}", PROGRAM, "scheduler", "run"
    mine = cluster.start("mine", *run, "batch", "--name=mine")
    shadow = cluster.start("shadow", *run, "service", "--name=mine", "--shadow")
    until(lambda: len(cluster.client.schedulers()) == 2)
    cluster.client.submit({"name": "job", "simulate": "1h", "scheduler": "mine"})
    until(lambda: [each.tasks_placed for each in cluster.client.stats()] == [1, 1])
    assert (
        'granted scheduler "mine", not "batch"'
        in cellsched(*run[3:], "batch", code=1, env={"CELLSCHED_DATABASE_URL": url}).stderr
    )

    assert '"machines": "fake-00000"' in shadow.log_path.read_text()

    grant(cluster.database_url, "mine", "revoke")
    until(lambda: not (mine.is_running() or shadow.is_running()))
    assert "grant its role again" in mine.last_words()


async def test_granting_again_ends_the_old_login(cell):
    old, new = grant(cell.url, "mine"), grant(cell.url, "mine")
    await (await connect(f"{new}&connect_timeout=5")).close()
    with pytest.raises(UnavailableError):
        await connect(old)


async def test_scheduler_role_cannot_read_a_new_or_an_unlisted_column(cell, granted):
    role = await granted.fetchval("SELECT session_user")
    execute(cell.url, f"ALTER TABLE job ADD later text; GRANT SELECT (pace) ON job TO {role}")
    upgrade(cell.url)
    for column in ("later", "pace", "revision", "rollout_note"):
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await granted.execute(f"SELECT {column} FROM job")
