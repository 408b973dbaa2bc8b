"""Taking over the cgroup that the agent was started in."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.hosts import cgroups_or_skip

pytestmark = pytest.mark.integration

PROGRAM = """
import os, sys
from cellsched.agents.hierarchy import NoCgroupsError, delegated
from pathlib import Path

if "unprivileged" in sys.argv:
    os.setuid(65534)
try:
    with delegated() as hierarchy:
        tasks = hierarchy.child("jobs")
        tasks.create()
        print(Path("/proc/self/cgroup").read_text(), hierarchy.limits())
        print(os.listdir(tasks.paths["cpu"]))
        tasks.remove()
except NoCgroupsError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def scope():
    """A fresh child of our own cgroup."""
    with ExitStack() as stack:
        scope = cgroups_or_skip(stack).child(f"cellsched-test-{os.getpid()}")
        stack.callback(scope.remove)
        for path in set(scope.paths.values()):
            os.mkdir(path)
        yield scope


@pytest.fixture
def v2_scope(scope):
    if scope.version != 2:
        pytest.skip("cgroup v1 lets processes and controllers share a cgroup")
    return scope


def inside(scope, *argv):
    joins = "".join(f"echo $$ > {path}/cgroup.procs; " for path in set(scope.paths.values()))
    return ["sh", "-c", f'{joins} exec "$@"', "sh", *argv]


def run_inside(scope, *arguments):
    argv = inside(scope, sys.executable, "-c", PROGRAM, *arguments)
    return subprocess.run(argv, capture_output=True, text=True)


def assert_untouched(scope):
    path = Path(scope.paths["cpu"])
    assert not [child for child in path.iterdir() if child.is_dir()]
    assert not (path / "cgroup.subtree_control").read_text().strip()
    assert (path / "cgroup.type").read_text() == "domain\n"


def test_alone_in_its_cgroup_it_moves_to_a_leaf_and_back(v2_scope):
    result = run_inside(v2_scope)
    assert f"cellsched-test-{os.getpid()}/cellsched-daemons" in result.stdout, result.stderr
    assert "memory.max" in result.stdout
    assert_untouched(v2_scope)


def test_in_a_cgroup_with_strangers_it_refuses_and_changes_nothing(v2_scope):
    with subprocess.Popen(
        inside(v2_scope, "sh", "-c", "echo; exec sleep 1000"), stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        result = run_inside(v2_scope)
        other.kill()
    assert "holds other processes" in result.stderr
    assert "systemd-run" in result.stderr
    assert_untouched(v2_scope)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch users")
def test_in_a_cgroup_that_it_cannot_write_it_refuses(scope):
    assert "is not writable" in run_inside(scope, "unprivileged").stderr


def test_it_offers_no_more_than_its_own_cgroup_allows(scope):
    cpu, memory = (
        ("cpu.max", "memory.max")
        if scope.version == 2
        else ("cpu.cfs_quota_us", "memory.limit_in_bytes")
    )
    Path(scope.paths["cpu"], cpu).write_text("90000")
    Path(scope.paths["memory"], memory).write_text(str(1 << 29))
    assert f"(900.0, {1 << 29})" in run_inside(scope).stdout
