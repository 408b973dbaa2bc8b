import sys

import pytest

from cellsched.cellstate.errors import InputError
from cellsched.schedulers.loader import load_policy

POLICIES = """
from cellsched.schedulers import Scheduler

class Mine(Scheduler):
    def __init__(self, weight=1):
        self.weight = 1 / weight

    def score(self, job, machines):
        return 0

class Idle(Scheduler):
    pass
"""


@pytest.fixture(autouse=True)
def _policy_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "mine.py").write_text(POLICIES)
    (tmp_path / "broken.py").write_text("\nimport no_such_module")
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("reference", ["mine.py:Mine", "mine:Mine", "from-a-package"])
def test_a_policy_is_found_by_file_module_or_entry_point(reference, tmp_path):
    metadata = tmp_path / "site" / "team-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: team\nVersion: 1.0")
    (metadata / "entry_points.txt").write_text("[cellsched.schedulers]\nfrom-a-package = mine:Mine")
    sys.path.append(str(metadata.parent))
    assert load_policy(reference, {"weight": 4}).weight == 0.25


@pytest.mark.parametrize(
    ("reference", "options", "message"),
    [
        ("bach", {}, 'Did you mean "batch"'),
        ("mine.py", {}, "Name the class"),
        ("gone.py:Mine", {}, "no file gone.py"),
        ("mine.py:Nine", {}, 'Did you mean "Mine"'),
        ("mine.py:Idle", {}, "decides nothing"),
        ("broken.py:Mine", {}, r"no_such_module.*broken.py, line 2"),
        ("mine.py:Mine", {"wieght": 1}, "Its options .*: weight"),
        ("mine.py:Mine", {"weight": 0}, r"ZeroDivisionError.*mine.py, line 6"),
    ],
)
def test_a_policy_that_cannot_load_says_why(reference, options, message):
    with pytest.raises(InputError, match=message):
        load_policy(reference, options)
