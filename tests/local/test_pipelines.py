"""Pipelines, caps and labels, through the commands."""

from collections import Counter

import pytest

from cellsched.client import InputError
from tests.commands import ROOT, cellsched, cellsched_json, on_a_terminal
from tests.waiting import until


def test_the_nightly_example_reruns_only_the_ten_that_failed(client, tmp_path):
    text = (ROOT / "examples/nightly.yaml").read_text().replace("~/nightly", str(tmp_path))
    obstacles = [tmp_path / f"square.{index}" for index in range(7, 1000, 100)]
    for path in obstacles:
        path.mkdir()
    cellsched("submit", "-", "--now", "--wait", input=text, code=2)  # sh's, for a redirection
    square, total = client.status("square"), client.status("total")
    assert (square.tasks.succeeded, square.tasks.failed) == (990, 10)
    assert (total.state, total.reason, client.tasks("total")) == ("failed", "dependency", [])
    assert "retry square" in cellsched("retry", "total", code=2).stderr

    for path in obstacles:
        path.rmdir()
    assert "10 tasks to run. After it: total." in cellsched("retry", "square", "--wait").stderr
    assert cellsched("logs", "total").stdout == f"{sum(n * n for n in range(1001))}\n"
    attempts = Counter(each.index for each in client.tasks("square"))
    assert [index for index, n in attempts.items() if n > 1] == list(range(7, 1000, 100))

    listed = cellsched_json("jobs", "--label", "pipeline=nightly")
    assert [each["schedule"]["follows"] for each in listed] == ["prepare"] * 3
    cellsched("stop", "--label", "pipeline=nightly")
    assert not any(job.schedule for job in client.jobs())


def test_no_more_than_max_running_tasks_run_at_once(client):
    client.submit({"name": "capped", "simulate": "50ms", "count": 12, "max_running": 3})
    assert client.wait("capped").state == "succeeded"
    tasks = client.tasks("capped")
    at_once = [sum(t.placed_at <= each.placed_at < t.ended_at for t in tasks) for each in tasks]
    assert max(at_once) == 3

    client.submit({"name": "capped", "simulate": "1h", "count": 2, "max_running": 1})
    until(lambda: "max_running" in client.status("capped").waiting)


def test_stop_by_label_spares_other_jobs(client):
    for name, labels in {"x1": {"a": "1", "b": "2"}, "x2": {"a": "1"}}.items():
        client.submit({"name": name, "simulate": "1h", "labels": labels})
    assert [job["name"] for job in cellsched_json("stop", "--label=a=1", "--label=b=2")] == ["x1"]
    assert client.status("x2").state != "stopped"
    cellsched("stop", code=2)


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        ({"p": "nothing"}, "does not exist"),
        ({"p": "p"}, "circle"),
        ({"p": "q", "q": "p"}, "circle"),
    ],
)
def test_unknown_names_and_cycles_are_refused(client, jobs, message):
    with pytest.raises(InputError, match=message):
        client.submit_many({"name": n, "simulate": "0s", "after": on} for n, on in jobs.items())
    assert not {"p", "q"} & {job.name for job in client.jobs()}


def test_a_terminal_shows_progress_and_a_pipe_does_not(client):
    arguments = "run", "--count", "2", "--", "sh", "-c", "echo hi; sleep 0.5"
    assert "[." not in cellsched(*arguments).stderr
    shown = on_a_terminal(*arguments)
    assert "....] 0/2" in shown
    lines = [line.rpartition("\x1b[K")[2] for line in shown.split("\r\n")]
    assert sorted(lines[:2]) == ["[0] hi", "[1] hi"]
