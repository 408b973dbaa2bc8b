"""The manual's examples work, and its links and tables match the product."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.views import SchedulerStats
from cellsched.cli.app import EXAMPLES
from cellsched.cli.ui import _DESKTOP_VARIABLES
from cellsched.lab.traces import read_trace
from cellsched.schedulers.loader import load_policy
from tests.commands import PROGRAM, ROOT, cellsched, cellsched_json
from tests.snapshots import job, machine, snapshot, tasks_per_machine

COMMANDS = {
    line.split()[0] for group in EXAMPLES.values() for lines in group.values() for line in lines
}


def page(name):
    return (ROOT / name).read_text("utf-8")


def example(name, language):
    return re.search(rf"```{language}\n(.*?)```", page(name), re.DOTALL)[1]


def bash(script, cwd):
    env = {**os.environ, **dict.fromkeys(_DESKTOP_VARIABLES, "")}  # or `ui` opens a window
    env["PATH"] = f"{Path(PROGRAM).parent}:{os.defpath}"
    script = f"trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\n{script}"
    return subprocess.run(["bash", "-c", script], cwd=cwd, env=env, capture_output=True, text=True)


def test_the_readmes_scheduler(tmp_path):
    (tmp_path / "emptiest.py").write_text(example("README.md", "python"))
    policy = load_policy(f"{tmp_path}/emptiest.py:Emptiest", {})
    assert tasks_per_machine(policy, snapshot([machine(1), machine(2, cpu=8)]), job()) == {2: 1}


def test_the_readme(home, open_directory):
    (open_directory / "emptiest.py").write_text(example("README.md", "python"))
    (open_directory / "examples").symlink_to(ROOT / "examples")
    text = page("README.md").replace("cellsched compare", "cellsched compare --duration 5m")
    commands = re.findall("^cellsched .*", text, re.MULTILINE)
    script = "\n".join(["trap 'echo failed with $?' ERR", *commands])
    result = bash(script, open_directory)
    marks = re.findall("^hi$|failed with .*", result.stdout, re.MULTILINE)
    assert marks == ["hi", "failed with 3"], result.stderr
    assert f"\n{socket.gethostname()}\n" in result.stdout
    assert (open_directory / "results/report.html").exists()


def test_the_job_file_and_the_client(client):
    assert "3 tasks" in cellsched("validate", "-", input=example("docs/jobs.md", "yaml")).stdout
    exec(example("docs/jobs.md", "python"), {})
    assert client.wait("sweep-9").state == "succeeded"


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("docs/jobs.md", JobSpec.spellings()),
        ("docs/cli.md", COMMANDS),
        ("docs/metrics.md", list(SchedulerStats.__annotations__)[1:]),
    ],
)
def test_every_key_is_documented(name, terms):
    assert not [term for term in terms if f"`{term}" not in page(name)]


@pytest.mark.integration
def test_the_labs_examples(tmp_path):
    exec(example("docs/lab.md", "python"), {})
    (tmp_path / "experiment.yaml").write_text(example("docs/lab.md", "yaml"))
    assert len(cellsched_json("compare", tmp_path / "experiment.yaml", "--workers", 1)) == 8
    (tmp_path / "trace.csv").write_text(example("docs/traces.md", "csv"))
    assert [job.seconds for job in read_trace(tmp_path / "trace.csv", "csv").jobs] == [90, 5400]


def test_every_link_leads_somewhere():
    for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", path.read_text("utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"


@pytest.mark.parametrize("name", ["engineer", "team", "researcher"])
def test_the_tutorials(name, client, tmp_path):
    script = "set -e\n"
    for language, text in re.findall(
        r"```(\w+)\n(.*?)```", page(f"docs/tutorials/{name}.md"), re.S
    ):
        if language == "sh":
            script += text
        elif text.startswith("# "):
            (tmp_path / text.split()[1]).write_text(text)
    result = bash(script, tmp_path)
    assert result.returncode == 0, result.stderr
