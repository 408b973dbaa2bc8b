"""Upgrades of a cell that is in use, between real copies of the source."""

import io
import itertools
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from cellsched.cellstate.store.version import SCHEMA_REVISION
from cellsched.client import Client
from cellsched.migrations import upgrade
from tests.clusters import Cluster
from tests.commands import PROGRAM, ROOT, cellsched
from tests.migrations.release_data import RELEASE_DIRECTORY
from tests.waiting import is_alive, pid_in, until

NEXT_MIGRATION = f"""
from alembic import op
revision, down_revision = "9000", "{SCHEMA_REVISION}"
def upgrade():
    op.execute("ALTER TABLE job ADD extra int; ALTER TABLE machine ADD extra int")
"""


class SourceCopy:
    """Another release of cellsched, which runs on this environment's libraries."""

    def __init__(self, directory):
        self.package = directory / "cellsched"
        self.argv = "env", f"PYTHONPATH={directory}", sys.executable, "-P", "-m", "cellsched.cli"

    def edit(self, name, pattern, replacement):
        text, count = re.subn(pattern, replacement, (self.package / name).read_text(), count=1)
        assert count == 1
        (self.package / name).write_text(text)

    def run(self, cluster, *arguments):
        argv = [*self.argv, *arguments]
        return subprocess.run(argv, env=cluster.env(), capture_output=True, text=True, timeout=400)


@pytest.fixture
def next_release(tmp_path):
    release = SourceCopy(tmp_path)
    for marker in ROOT.glob("*/py.typed"):
        shutil.copytree(marker.parent, release.package / marker.parent.name)
    return release


@contextmanager
def submit_continuously(cluster, retry_seconds):
    """Yields a function that waits for more calls. At the end, each job must have run once."""
    names, counter, is_done = [], itertools.count(), threading.Event()

    def submit_until_done():
        with Client(cluster.url, cluster.user_token, retry_seconds=retry_seconds) as client:
            while not is_done.wait(0.02):
                job = client.submit({"name": f"load-{next(counter)}", "simulate": "0s"})
                assert client.status(job.name).run == job.run == 1
                names.append(job.name)

    def wait_for_calls():
        expected_count = len(names) + 10
        until(lambda: len(names) >= expected_count or any(call.done() for call in calls))

    with ThreadPoolExecutor(3) as executor:
        calls = [executor.submit(submit_until_done) for _ in range(3)]
        try:
            wait_for_calls()
            yield wait_for_calls
            wait_for_calls()
        finally:
            is_done.set()
        for call in calls:
            call.result()
    jobs = [cluster.client.wait(name) for name in names]
    assert {(job.run, job.tasks.succeeded) for job in jobs} == {(1, 1)}


def test_changed_functions_are_required_at_start_and_installed_without_interruption(
    cluster, next_release
):
    next_release.edit("transactions/sql/common.sql", r"\nBEGIN\n", r"\nBEGIN -- changed\n")
    refused = next_release.run(cluster, "scheduler", "run", "batch")
    assert refused.returncode == 1
    assert re.search("SQL functions of version .* run `cellsched db upgrade`", refused.stderr)

    processes = cluster.server(), cluster.scheduler(), cluster.fake_machines(1)
    until(cluster.client.schedulers)
    with submit_continuously(cluster, retry_seconds=0) as wait_for_calls:
        assert next_release.run(cluster, "db", "upgrade").returncode == 0
        wait_for_calls()
        upgrade(cluster.database_url)
    assert all(process.is_running() for process in processes)


def test_release_with_a_migration_and_a_new_job_key_fails_no_call_and_rolls_no_service(
    cluster, next_release
):
    (next_release.package / "migrations/versions/9000_next.py").write_text(NEXT_MIGRATION)
    next_release.edit("cellstate/store/version.py", f'"{SCHEMA_REVISION}"', '"9000"')
    next_release.edit("cellstate/spec.py", "(?m)^(?=    gang: )", "    niceness: int = 3\n")
    next_release.edit(
        "cellstate/spec_parts.py", "(?m)^(?=    on_failure: )", "    surge: int = 1\n"
    )
    old_processes = cluster.server(), cluster.scheduler()
    cluster.fake_machines(1), cluster.agent()
    service = {"name": "web", "kind": "service", "command": "sleep 999", "scheduler": "batch"}
    cluster.client.submit(service)
    [task] = cluster.running("web")

    with submit_continuously(cluster, retry_seconds=90):
        assert next_release.run(cluster, "db", "upgrade").returncode == 0
        until(lambda: not any(process.is_running() for process in old_processes))
        assert all("schema 9000" in process.last_words() for process in old_processes)
        cluster.program = next_release.argv
        cluster.server(), cluster.scheduler()

    until(lambda: {machine.state for machine in cluster.client.machines()} == {"ready"})
    assert cluster.client.submit(service).action == "unchanged"
    assert cluster.client.submit(service | {"niceness": 3}).action == "unchanged"
    assert [(each.attempt, each.started_at) for each in cluster.running("web")] == [
        (1, task.started_at)
    ]
    # The agent is of the earlier release, which would ignore the key.
    job = cluster.client.submit({"name": "nice", "command": "true", "niceness": 5})
    assert "needs an agent that supports niceness" in job.warning


@pytest.mark.install
@pytest.mark.parametrize(
    "commit", [path.name.split(".")[0] for path in RELEASE_DIRECTORY.iterdir()]
)
def test_running_release_is_upgraded_under_its_tasks(commit, new_database, tmp_path):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks commit {commit}")
    release, url = SourceCopy(tmp_path), new_database("template0")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(release.package, filter="data")
    subprocess.run(
        ["env", f"CELLSCHED_DATABASE_URL={url}", *release.argv, "db", "upgrade"], check=True
    )

    with Cluster(url, program=release.argv) as cluster:
        *old_processes, old_agent = cluster.server(), cluster.scheduler(), cluster.agent()
        cluster.fake_machines(1)
        pid_path = cluster.directory / "pid"
        cluster.client.submit({"name": "task", "command": f"echo $$ > {pid_path}; exec sleep 999"})
        pid = pid_in(pid_path)
        with submit_continuously(cluster, retry_seconds=90):
            for process in old_processes:
                process.stop()
            cellsched("db", "upgrade", env=cluster.env())
            cluster.program = (PROGRAM,)
            cluster.server(), cluster.scheduler()

        # Under the old agent, and then under a new one with the old supervisor.
        assert cellsched("run", "echo", "hi", env=cluster.env()).stdout == "hi\n"
        old_agent.stop()
        until(lambda: "away" in {machine.state for machine in cluster.client.machines()})
        cluster.agent()
        assert cellsched("run", "echo", "hi", env=cluster.env()).stdout == "hi\n"
        assert release.run(cluster, "status", "task").returncode == 0
        assert (is_alive(pid), len(cluster.client.tasks("task"))) == (True, 1)
