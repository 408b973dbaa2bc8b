"""Output that is incomplete says so, and several tasks' output is streamed by line."""

import pytest

from cellsched.cli.streaming import write_output
from cellsched.client import Client, Output
from tests.commands import cellsched, cellsched_json
from tests.waiting import until


def test_carriage_return_ends_a_prefixed_line(capsysbinary):
    def generate_outputs():
        yield Output(0, 1, "stdout", b"1/2\r2/")
        assert capsysbinary.readouterr().out == b"[0] 1/2\r"
        for data in (b"2\r", b"\nrest"):
            yield Output(0, 1, "stdout", data)

    assert write_output(generate_outputs(), prefixed=True)
    assert capsysbinary.readouterr().out == b"[0] 2/2\r\n[0] rest\n"


@pytest.mark.parametrize(("kept_bytes", "is_complete"), [(1000, False), (100_000, True)])
def test_log_that_its_machine_could_not_write_in_full(client, shared_home, kept_bytes, is_complete):
    """The cell has the last 16Ki, which fills a gap of at most that size."""
    name = f"truncated-{kept_bytes}"
    client.wait(
        client.submit({"name": name, "command": "echo $CELLSCHED_ATTEMPT_ID; seq 20000"}).name
    )
    expected = cellsched("logs", name).stdout
    with open(shared_home / f"agent/logs/{expected.split()[0]}/stdout.0", "r+") as segment:
        segment.truncate(kept_bytes)

    result = cellsched("logs", name, code=0 if is_complete else 1)
    [record] = cellsched_json("logs", name, code=result.returncode)
    if is_complete:
        assert (result.stdout, record["missing"]) == (expected, None)
    else:
        assert result.stdout == expected[:kept_bytes] + expected[-(16 << 10) :]
        assert "without bytes 1,000 to" in record["missing"]


def test_policy_error_text_is_shown_only_to_an_admin(cluster):
    policy = cluster.directory / "failing.py"
    policy.write_text(
        "from cellsched.schedulers import Scheduler\nclass Failing(Scheduler):\n"
        "    def score(self, job, machines):\n        raise KeyError(job.hints['customer'])\n"
    )
    cluster.server(), cluster.fake_machines(1), cluster.scheduler(f"{policy}:Failing")
    job = {"name": "job", "simulate": "1s", "scheduler": "failing", "hints": {"customer": "canary"}}
    cluster.client.submit(job)
    admin = Client(cluster.url, cluster.token("admin", role="admin"))
    until(lambda: "canary" in str(admin.schedulers()))
    assert "canary" not in str(
        Client(cluster.url, cluster.token("other", team="other")).schedulers()
    )
