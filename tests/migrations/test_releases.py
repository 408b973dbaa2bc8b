"""What each release stored opens whole. To add a release, run record_release.py."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from unittest.mock import ANY

import psycopg
import pytest

from cellsched.cellstate.snapshot_file import SavedCell
from cellsched.cellstate.store.admin import admin_transaction, read_version
from cellsched.client import Client
from cellsched.lab import compare
from cellsched.lab.results import METRICS
from cellsched.local.postgres import Postgres
from cellsched.migrations import upgrade
from tests.cells import execute
from tests.clusters import Cluster
from tests.commands import PROGRAM, cellsched, cellsched_json
from tests.migrations.catalog import describe_functions, describe_tables
from tests.migrations.release_data import RELEASE_DIRECTORY, Release, read_visible_values
from tests.waiting import until

ARCHIVES = sorted(RELEASE_DIRECTORY.iterdir())
pytestmark = pytest.mark.integration


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.split(".")[0])
def release(request, open_directory):
    return Release(request.param, open_directory / "release")


@contextmanager
def run_postgres(directory):
    postgres = Postgres(directory, directory.parent)
    try:
        postgres.start()
        yield postgres
    finally:
        postgres.process.stop()


def get_version(url):
    with admin_transaction(url, any_schema=True) as connection:
        return read_version(connection)


def test_upgrade_preserves_every_user_visible_value(release, open_directory, new_database):
    with run_postgres(open_directory / "postgres") as postgres:
        release.restore_database(postgres)
        tables = execute(
            postgres.url, "SELECT tablename FROM pg_tables WHERE schemaname = 'cellsched'"
        )
        empty_tables = {name for (name,) in tables if not execute(postgres.url, f"TABLE {name}")}
        assert empty_tables <= {"release_queue"}  # a server empties it at once

        upgrade(postgres.url)
        fresh_url = new_database()
        assert describe_tables(postgres.url) == describe_tables(fresh_url)
        assert describe_functions(postgres.url) == describe_functions(fresh_url)
        with Cluster(postgres.url) as cluster:
            for table, column in (("token", "name"), ("action", "split_part(detail, ' ', 1)")):
                execute(postgres.url, f"DELETE FROM {table} WHERE {column} IN ('agent', 'user')")
            cluster.user_token = release.token  # in place of the two that it just created
            tokens = cellsched_json("token", "list", env=cluster.env())
            cluster.server("--lease=1h")
            differences = release.list_differences(
                read_visible_values(cluster.url, release.token, tokens)
            )
    assert not differences, "\n".join(map(str, differences))


@pytest.mark.skipif(os.geteuid() != 0, reason="the recorded tasks run as nobody")
def test_up_backs_up_and_upgrades_a_home_whose_jobs_then_continue(release, home):
    shutil.copytree(release.directory / "home", home.path)
    with run_postgres(home.postgres) as postgres:
        release.restore_database(postgres)
        old_version = get_version(postgres.url)
        revisions = dict(execute(postgres.url, "SELECT name, revision FROM job"))
    options = "--cpu 8 --memory 16Gi --gpus 2 --resource fpga=2 --fake-machines 3"
    messages = cellsched("up", "--detach", *options.split()).stderr

    with Client(token=cellsched("token", "create", "as-recorded").stdout) as client:
        # Its journals report how `down` ended the tasks, and its logs hold more than the cell does.
        until(lambda: client.status("web").healthy == 2 and len(client.tasks("web")) == 6)
        assert sorted(str(task.reason) for task in client.tasks("web")) == sorted(
            ["updated", "drained", "None"] * 2
        )
        output = b"".join(part.data for part in client.logs("long-output"))
        assert output.split() == [b"%d" % number for number in range(1, 10_001)]
        assert [path.read_text() for path in home.agent.glob("work/*/files/file")] == ["kept\n"] * 2

        jobs = json.loads((release.directory / "jobs.json").read_text())
        resubmitted = [job for job in jobs if job.get("kind") or "nightly" in job["name"]]
        assert {job.action for job in client.submit_many(resubmitted)} == {"unchanged"}
        assert dict(execute(postgres.url, "SELECT name, revision FROM job")) == revisions
        assert client.status("web").rollout.state == "done"
        assert client.rollback("web").rollout.state == "rolling_back"

        with Cluster(postgres.url) as cluster:
            cluster.scheduler("batch", "--name=later")
            assert client.wait("held").state == "succeeded"
        assert [part.data for part in client.logs("pending")] == [b"s3cret\n"]
        assert [check for check in client.check() if check.violations] == []
    cellsched("down")

    if not old_version.is_current:
        [backup] = home.list_backups()
        assert str(backup) in messages
        shutil.rmtree(home.postgres / "data")
        backup.rename(home.postgres / "data")
        with run_postgres(home.postgres) as postgres:
            assert get_version(postgres.url) == old_version
            assert dict(execute(postgres.url, "SELECT name, revision FROM job")) == revisions


def test_snapshot_file_and_saved_results_open_with_the_same_values(release):
    directory = release.directory / "results"
    snapshot = SavedCell.read(directory / "snapshot.json")
    assert snapshot.model_dump(exclude_unset=True) == json.loads(
        (directory / "snapshot.json").read_text()
    )

    results = compare(directory, workers=1)
    assert "Warning" not in str(results.notes)
    for expected, actual in zip(
        json.loads((directory / "summary.json").read_text()), results.rows, strict=True
    ):
        del expected["decide_seconds"]  # measured in real time
        if expected["unplaced"]["mean"]:
            # The release omitted unplaced jobs from this mean; they now count their time so far.
            assert actual["placed_seconds"]["mean"] > expected.pop("placed_seconds")["mean"]
        for key, value in expected.items():
            is_metric = key in METRICS  # which has since gained the field "n"
            assert actual[key] == (value | {"n": ANY} if is_metric else value), key


@pytest.mark.parametrize("release", [RELEASE_DIRECTORY / "5e5b380.tar.zst"], indirect=True)
def test_upgrade_killed_before_its_commit_leaves_the_old_cell_whole(release, open_directory):
    with run_postgres(open_directory / "postgres") as postgres:
        release.restore_database(postgres)
        dump = f"{postgres._binaries}/pg_dump", postgres.url

        def read_dump():
            return re.sub(r"(?m)^\\(un)?restrict .*", "", postgres._run(*dump).stdout)

        before, environment = read_dump(), os.environ | {"CELLSCHED_DATABASE_URL": postgres.url}
        assert "CREATE FUNCTION" in before
        # Its last step reads this table, after it has changed the tables and the functions.
        with psycopg.connect(postgres.url) as blocker:
            blocker.execute("LOCK cellsched.scheduler_role")
            with subprocess.Popen([PROGRAM, "db", "upgrade"], env=environment) as process:
                until(lambda: execute(postgres.url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
                process.kill()
        assert read_dump() == before
        upgrade(postgres.url)
        assert get_version(postgres.url).is_current
