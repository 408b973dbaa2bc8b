import psycopg
import pytest

from cellsched import migrations
from cellsched.cellstate.errors import CellError
from cellsched.cellstate.store.admin import admin_transaction
from cellsched.cellstate.store.database import connect
from cellsched.cellstate.store.tables import metadata
from cellsched.migrations import functions, upgrade
from tests.cells import execute
from tests.migrations.catalog import describe_functions, describe_tables


def test_the_migrations_give_the_declared_schema(new_database):
    migrated, declared = new_database(), new_database("template0")
    execute(migrated, "DROP TABLE alembic_version")
    execute(declared, "CREATE SCHEMA cellsched")
    with admin_transaction(declared, any_schema=True) as connection:
        metadata.create_all(connection)
    assert describe_tables(migrated) == describe_tables(declared)


async def test_upgrading_again_keeps_the_data_and_open_connections_working(cell):
    machine, job = await cell.machine(), await cell.job(count=2)
    await cell.place(job, (0, machine))
    upgrade(cell.url)
    await cell.place(job, (1, machine))
    await cell.end(job, 0)
    await cell.job("another")
    assert (await cell.status()).tasks.succeeded == 1


async def test_a_missing_or_unknown_schema_is_refused(new_database):
    with pytest.raises(CellError, match=r"holds no cell.*db upgrade"):
        await connect(new_database("template0"))
    url = new_database()
    execute(url, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(CellError, match="holds schema 9999"):
        await connect(url)
    with pytest.raises(CellError, match="newer than this cellsched"):
        upgrade(url)
    assert execute(url, "SELECT to_regproc('commit_claims') IS NOT NULL") == [(True,)]


@pytest.fixture
def edit_scripts(monkeypatch):
    def edit(old, new):
        original = functions.scripts()
        assert old in "".join(original)
        edited = [script.replace(old, new) for script in original]
        monkeypatch.setattr(functions, "scripts", lambda: edited)

    return edit


OPERATOR_OBJECTS = """
CREATE INDEX own_index ON job (band_of(priority));
CREATE VIEW public.own_view AS SELECT name, band_of(priority) FROM job;
CREATE FUNCTION own_function() RETURNS text RETURN band_of(0);
"""


async def test_operator_objects_survive_and_follow_a_changed_function(cell, edit_scripts):
    await cell.job()
    execute(cell.url, OPERATOR_OBJECTS)
    edit_scripts("{best-effort,batch,production,monitoring}'::text[])[", "{a,b,c,d}'::text[])[")
    upgrade(cell.url)
    cell.db = await cell.connect()

    assert execute(cell.url, "SELECT *, own_function() FROM public.own_view") == [("job", "b", "a")]
    await cell.db.execute("SET enable_seqscan = off")
    query = "SELECT name FROM job WHERE band_of(priority) = 'b'"
    assert "own_index" in str(await cell.db.fetch(f"EXPLAIN {query}"))
    assert await cell.db.fetchval(query) == "job"


@pytest.mark.parametrize(
    ("statement", "old", "new"),
    [
        (OPERATOR_OBJECTS, "band_of", "get_band"),
        (
            "CREATE TABLE own_table (x estimate[])",
            "TYPE estimate AS (",
            "TYPE estimate AS (x int, ",
        ),
    ],
)
def test_upgrade_that_would_drop_an_operator_object_is_refused(
    new_database, edit_scripts, statement, old, new
):
    execute(url := new_database(), statement)
    before = describe_tables(url), describe_functions(url)
    edit_scripts(old, new)
    with pytest.raises(CellError, match=r"own_.* depends, so nothing was changed"):
        upgrade(url)
    assert (describe_tables(url), describe_functions(url)) == before


def test_renamed_functions_and_changed_types_match_a_fresh_install(new_database, edit_scripts):
    upgraded, fresh = new_database(), new_database("template0")
    edit_scripts("band_of", "get_band")
    edit_scripts("CREATE TYPE claim AS (", "CREATE TYPE claim AS (extra int, ")
    edit_scripts("lock_jobs(ids bigint[])", "lock_jobs(ids bigint[], extra int DEFAULT 0)")
    upgrade(upgraded), upgrade(fresh)
    assert describe_functions(upgraded) == describe_functions(fresh)
    assert "get_band" in str(describe_functions(upgraded))


def test_upgrade_gives_up_on_a_lock_that_another_session_holds(
    new_database, edit_scripts, monkeypatch
):
    monkeypatch.setattr(migrations, "LOCK_TIMEOUT_SECONDS", 0.05)
    edit_scripts("band_of", "get_band")
    with psycopg.connect(url := new_database()) as reader:
        reader.execute("SELECT FROM cellsched.alembic_version")
        with pytest.raises(CellError, match="holds a lock that the upgrade needs"):
            upgrade(url)
