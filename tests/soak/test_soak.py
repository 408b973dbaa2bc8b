"""A short campaign, and proof that its checker can fail."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2"),
]


def campaign(*options):
    argv = [sys.executable, "-m", "tests.soak", "--starts=0", *options]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)


def test_a_fault_of_each_kind_breaks_nothing():
    result = campaign("--faults=19", "--tasks=600")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_checker_catches_each_planted_fault():
    result = campaign("--plant", "--faults=0", "--tasks=1")
    assert {line.partition(":")[0] for line in result.stdout.splitlines()[2:]} >= {
        "accepted job lost",
        "machine overcommitted",
        "finished task rerun",
        "task placed after its success was recorded",
        "at_most_once task ran twice at once",
    }, result.stdout + result.stderr
