"""The installed program, against a local cell."""

import os
import re
import signal
import subprocess

import pytest

from tests.cells import execute
from tests.commands import PROGRAM, ROOT, cellsched, cellsched_json
from tests.waiting import until


def test_run_prints_the_output_and_exits_with_the_code(client):
    result = cellsched("run", "--", "sh", "-c", "echo hi; echo oops >&2; exit 3", code=3)
    assert (result.stdout, result.stderr) == ("hi\n", "oops\n")


def test_run_passes_bytes_unchanged(client, tmp_path):
    (tmp_path / "blob").write_bytes(blob := os.urandom(5 << 20))
    assert cellsched("run", "cat", "blob", cwd=tmp_path, text=False).stdout == blob


def test_run_sends_its_directory_and_path_and_nothing_else(client, tmp_path):
    tool = tmp_path / "tool"
    tool.write_text('#!/bin/sh\necho "$PWD $GIVEN $PRIVATE" "$@"')
    tool.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:/bin", "PRIVATE": "no"}
    result = cellsched(
        "run", "--env", "GIVEN=a=b", "tool", "--count", "$HOME", cwd=tmp_path, env=env
    )
    assert result.stdout == f"{tmp_path} a=b  --count $HOME\n"


def test_run_of_several_tasks_labels_lines_and_exits_as_the_lowest_failed_one(client):
    command = "printf 'a\\nb'; exit $((CELLSCHED_TASK_INDEX * 5))"
    result = cellsched("run", "--count", 3, "sh", "-c", command, code=5)
    assert sorted(result.stdout.splitlines()) == [
        f"[{n}] {line}" for n in range(3) for line in "ab"
    ]
    assert "1 succeeded, 2 failed" in result.stderr


@pytest.mark.parametrize(
    ("count", "state", "advice"), [(1, "stopped", "Stopped"), (2, "running", "cellsched stop")]
)
def test_ctrl_c_stops_one_task_and_detaches_from_more(client, count, state, advice):
    name = f"interrupted-{count}"
    argv = [
        PROGRAM,
        "run",
        "--name",
        name,
        "--count",
        str(count),
        "sh",
        "-c",
        "echo up; sleep 1000",
    ]
    with subprocess.Popen(
        argv,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        run.stdout.readline()
        run.send_signal(signal.SIGINT)
        assert advice in run.communicate()[1]
    assert (run.returncode, client.status(name).state) == (130, state)


def test_the_example_file_and_every_listing(client):
    path = ROOT / "examples/jobs.yaml"
    clock, _ = cellsched_json("validate", path)
    assert (clock["name"], clock["resources"]) == (
        "clock",
        {
            "cpu_millis": 100,
            "memory_bytes": 32 << 20,
            "disk_bytes": 0,
            "gpu_millis": 0,
            "counters": {},
        },
    )
    assert [job["state"] for job in cellsched_json("submit", path, "--wait")] == [
        "running",
        "succeeded",
    ]
    assert cellsched("logs", "squares", "--task", 7).stdout == "49\n"
    assert cellsched_json("logs", "squares")[3] == {
        "missing": None,
        "index": 3,
        "attempt": 1,
        "stream": "stdout",
        "text": "9\n",
    }
    counts = {"pending": 0, "starting": 0, "running": 0, "succeeded": 20, "failed": 0}
    assert cellsched_json("status", "squares")["tasks"] == counts
    assert cellsched_json("scale", "clock", 2)["count"] == 2
    until(lambda: client.tasks("clock")[0].usage)

    for arguments, word, keys in (
        (["jobs"], "squares", {"name", "run", "state", "tasks"}),
        (
            ["tasks", "clock"],
            "running",
            {"index", "attempt", "machine", "state", "exit_code", "reason"},
        ),
        (["events", "clock"], "started", {"at", "event"}),
        (["events"], "placed", {"at", "event"}),
        (["machines"], "enforcement=", {"name", "state", "capacity", "used", "labels"}),
        (["stats"], "batch", {"scheduler", "tasks_placed", "conflict_fraction", "packing"}),
        (["scheduler", "list"], "service", {"name", "replicas"}),
        (["check"], "ok", {"name", "violations"}),
    ):
        assert word in cellsched(*arguments).stdout
        assert keys <= cellsched_json(*arguments)[0].keys()

    assert "still running" in cellsched("wait", "clock", "--timeout", "0.1", code=1).stderr
    cellsched("stop", "clock")
    assert cellsched_json("wait", "clock", code=1)["state"] == "stopped"


def test_submit_wait_fails_for_a_service_that_cannot_stay_up(client):
    job = "{name: crashing, kind: service, command: exit 4}"
    said = cellsched("submit", "-", "--wait", input=job, code=1).stderr
    assert re.search(r"exited with code 4. See `cellsched logs \S+ --task 0`", said)


def test_a_file_is_accepted_whole_or_not_at_all(client):
    client.submit({"name": "busy", "simulate": "1h"})
    for second in ("{name: busy, command: x}", "{name: typo, comand: x}"):
        cellsched("submit", "-", input=f"- {{name: innocent, command: x}}\n- {second}", code=2)
    assert "innocent" not in [job.name for job in client.jobs()]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["run", "no-such-program"], 127, "Install it"),
        (["run", "\x1b[2J"], 127, "\\x1b[2J"),
        (["run", "sh", "-c", "kill -SEGV $$"], 139, "Segmentation fault"),
        (["run", "--cpu", "64", "true"], 2, "Ask for less"),
        (["run", "--memory", "512", "true"], 2, "512Mi"),
        (["run", "--env", "A", "true"], 2, "KEY=VALUE"),
        (["run", "--timeout", "200ms", "sleep", "1000"], 143, "timeout of 200ms"),
        (["submit", "no-such.yaml"], 2, "Check the path"),
        (["status", "no-such-job"], 2, "cellsched jobs"),
        (["scheduler", "run", "bach"], 2, '"batch"'),
        (["server", "--listen", "7460"], 2, "127.0.0.1:7460"),
        (["up", "--detach", "--cpu", "3"], 1, "cellsched down"),
    ],
)
def test_bad_input_gets_one_message_with_the_next_step(client, arguments, code, message):
    result = cellsched(*arguments, code=code)
    (line,) = result.stderr.splitlines()
    assert message in line
    assert not result.stdout


@pytest.mark.parametrize(
    "command", ["jobs", "run true", "agent", "server", "scheduler run batch", "db upgrade"]
)
@pytest.mark.integration
def test_with_no_cell_every_command_says_how_to_get_one(command):
    assert "cellsched up" in cellsched(*command.split(), code=1).stderr


@pytest.mark.parametrize(
    "command", ["server --listen 127.0.0.1:0", "scheduler run batch", "db upgrade", "token list"]
)
@pytest.mark.integration
def test_an_unreachable_database_is_named_without_its_password(command, monkeypatch):
    monkeypatch.setenv("CELLSCHED_DATABASE_URL", "postgresql://user:hunter2@127.0.0.1:1/cell")
    (line,) = cellsched(*command.split(), code=1).stderr.splitlines()
    assert "127.0.0.1:1/cell" in line
    assert "hunter2" not in line


def test_check_exits_with_1_for_a_damaged_cell(cluster):
    cluster.server()
    cluster.client.submit({"name": "job", "command": "true", "count": 2})
    execute(cluster.database_url, "UPDATE job SET next_index = 1")
    assert "BROKEN  No task is lost" in cellsched("check", env=cluster.env(), code=1).stdout
    execute(cluster.database_url, "UPDATE job SET next_index = 0")


def test_run_and_logs_exit_with_1_when_the_output_was_rotated(cluster):
    cluster.scheduler()
    cluster.agent("host", "--log-size", "1Ki")
    cluster.server()
    until(cluster.client.machines)
    result = cellsched("run", "head", "-c", "1000000", "/dev/zero", env=cluster.env(), code=1)
    assert "part of its output is missing" in result.stderr
    [job] = cluster.client.jobs()
    assert "were dropped" in cellsched("logs", job.name, env=cluster.env(), code=1).stderr


def test_output_that_cannot_be_written_is_an_error_without_a_traceback(client):
    with open("/dev/full", "w") as full:
        options = {"capture_output": False, "stdout": full, "stderr": subprocess.PIPE}
        assert "No space left" in cellsched("machines", code=1, **options).stderr
