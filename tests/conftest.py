"""Real parts for every test: a PostgreSQL for the whole run, and a database of its own for each.

Imports are lazy, since the agent's tests also run in a slow virtual machine.
"""

import itertools
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

lazy from cellsched.agents.state import StateDirectory
lazy from cellsched.client import Client
lazy from cellsched.local.control import Options, throwaway_cell
lazy from cellsched.local.home import Home
lazy from cellsched.local.postgres import Postgres
lazy from cellsched.migrations import upgrade
lazy from tests.cells import BareCell, database_named, execute
lazy from tests.clusters import Cluster
lazy from tests.commands import cellsched
lazy from tests.lease_clock import LeaseClock
lazy from tests.leftovers import cgroups, processes_of
lazy from tests.waiting import until

# OpenBLAS would start a thread for each core, which doubles the CPU time of importing NumPy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

_databases = itertools.count()
_INTEGRATION_FIXTURES = {"postgres", "shared_home", "home", "stack", "host", "cgroups"}
_INTEGRATION_EVENTS = {
    "subprocess.Popen",
    "os.fork",
    "os.posix_spawn",
    "_posixsubprocess.fork_exec",
}
_unit_test = SimpleNamespace(is_running=False)


def _forbid_subprocess(event, arguments):
    if _unit_test.is_running and event in _INTEGRATION_EVENTS:
        pytest.fail("A unit test started a process. Add @pytest.mark.integration.")


sys.addaudithook(_forbid_subprocess)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not _INTEGRATION_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker("integration")
    # Each worker gets a contiguous range, so few of them start the shared cell.
    items.sort(key=lambda item: "shared_home" not in item.fixturenames)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    markers = {marker.name for marker in item.iter_markers()}
    _unit_test.is_running = markers.isdisjoint({"integration", "alone", "install", "soak"})
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    _unit_test.is_running = False  # the session's fixtures may end here
    return (yield)


@pytest.fixture(autouse=True)
def _no_other_cell(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("CELLSCHED_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CELLSCHED_HOME", str(tmp_path / "no-cell"))


@pytest.fixture(scope="session")
def postgres():
    with tempfile.TemporaryDirectory(prefix="cellsched-test-") as directory:
        os.chmod(directory, 0o711)
        server = Postgres(Path(directory, "postgres"), Path(directory))
        try:
            server.start()
            execute(
                server.url, "ALTER SYSTEM SET fsync = off"
            )  # tests that crash one make their own
            execute(server.url, "SELECT pg_reload_conf()")
            execute(server.url, "CREATE DATABASE migrated")
            upgrade(database_named(server.url, "migrated"))
            yield server
        finally:
            server.process.stop()


@pytest.fixture
def new_database(postgres):
    names = []

    def create(template="migrated"):
        names.append(f"test_{next(_databases)}")
        execute(postgres.url, f"CREATE DATABASE {names[-1]} TEMPLATE {template}")
        return database_named(postgres.url, names[-1])

    yield create
    for name in names:
        execute(postgres.url, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
async def cell(new_database):
    """A cell with no processes, driven by hand. Its invariants are audited afterwards."""
    cell = await BareCell.open(new_database())
    yield cell
    violations = await cell.violations()
    await cell.close()
    assert not violations


@pytest.fixture
def cluster(new_database):
    """A cell whose processes the test starts and kills. Audited afterwards, like `cell`."""
    with Cluster(new_database()) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    """One local cell, for the tests that only use one. Its host claims 16 cores."""
    options = Options(cpu_millis=16_000, memory_bytes=32 << 30, fake_machines=6, lease_seconds=10)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as monkeypatch:
            LeaseClock(tmp_path_factory.mktemp("clock"), monkeypatch)
            home, _ = stack.enter_context(throwaway_cell(options))
        yield home.path


@pytest.fixture
def client(shared_home, monkeypatch):
    """Points the settings at the shared cell, and stops whatever the test leaves running."""
    monkeypatch.setenv("CELLSCHED_HOME", str(shared_home))
    with Client() as client:
        yield client
        for job in client.jobs():
            if not job.ended_at:
                client.wait(client.stop(job.name).name, timeout=30)
        assert not [each for each in client.check() if each.violations]


@pytest.fixture
def lease_clock(tmp_path, monkeypatch):
    return LeaseClock(tmp_path, monkeypatch)


@pytest.fixture
def open_directory():
    """Unlike `tmp_path`, one that other users can reach."""
    with tempfile.TemporaryDirectory(prefix="cellsched-test-") as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture
def home(open_directory, monkeypatch):
    """Where the test may bring a local cell up. It is taken down, and must leave nothing."""
    monkeypatch.setenv("CELLSCHED_HOME", str(open_directory / "cell"))
    yield Home(open_directory / "cell")
    cellsched("down")
    until(lambda: not processes_of(open_directory))
    for state in open_directory.glob("cell/agent"):
        assert StateDirectory(state).agent_id() not in str(cgroups())
