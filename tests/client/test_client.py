"""Jobs from submission to their end, on a real agent, through the Python client."""

import socket
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from cellsched.cellstate.settings import server_address
from cellsched.client import Client, InputError, NotFoundError
from tests.clusters import free_port
from tests.waiting import until

SLOW_TO_EXIT = """
import signal, socket, sys, time
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), sys.exit()))
print("bound")
time.sleep(1000)
"""


def text(outputs):
    return b"".join(output.data for output in outputs).decode()


def test_each_task_knows_who_it_is(client):
    command = (
        "echo $CELLSCHED_JOB $CELLSCHED_TASK_INDEX/$CELLSCHED_TASK_COUNT $CELLSCHED_ATTEMPT $A"
    )
    client.submit({"name": "who", "command": command, "count": 2, "env": {"A": 5}})
    job = client.wait("who")
    assert (job.state, job.exit_code, job.tasks.succeeded) == ("succeeded", 0, 2)
    assert text(client.logs("who")) == "who 0/2 1 5\nwho 1/2 1 5\n"
    story = [event.event for event in client.events("who") if event.index in (None, 1)]
    assert story == ["job_submitted", "placed", "started", "succeeded", "job_ended"]


def test_a_batch_task_is_retried_and_each_attempt_keeps_its_output(client):
    command = "echo try $CELLSCHED_ATTEMPT; [ $CELLSCHED_ATTEMPT = 2 ]"
    client.submit({"name": "flaky", "command": command, "retries": 3})
    assert text(client.follow("flaky", every_attempt=True)) == "try 1\ntry 2\n"
    assert [each.state for each in client.tasks("flaky")] == ["failed", "succeeded"]
    assert (text(client.logs("flaky")), text(client.logs("flaky", attempt=1))) == (
        "try 2\n",
        "try 1\n",
    )
    with pytest.raises(NotFoundError, match="no attempt 3"):
        text(client.logs("flaky", attempt=3))


def test_a_service_is_restarted_even_when_it_exits_with_0(client):
    client.submit({"name": "brief", "kind": "service", "command": "true"})
    first, second, *_ = until(lambda: len(found := client.tasks("brief")) > 1 and found)
    assert (second.placed_at - first.ended_at).total_seconds() >= 1


@pytest.mark.parametrize("how", ["stop", "update"])
def test_a_successor_binds_the_port_that_its_predecessor_was_slow_to_free(client, how):
    name, command = f"port-{how}", [sys.executable, "-c", SLOW_TO_EXIT, free_port()]
    job = {"name": name, "kind": "service", "command": command}
    client.submit(job)
    until(lambda: text(client.logs(name)))
    if how == "stop":
        client.stop(name)
    run = client.submit(job | {"env": {"VERSION": 2}}).run
    if how == "stop":
        assert (
            "run before it" in (client.status(name).waiting or "")
            or client.status(name, 1).ended_at
        )
    attempt = 1 if how == "stop" else 2
    until(lambda: len(client.tasks(name, run)) >= attempt)
    assert until(lambda: text(client.logs(name, run, attempt=attempt))) == "bound\n"


def test_a_service_spreads_and_scales(client):
    def machines():
        return Counter(each.machine for each in client.tasks("spread") if each.state == "running")

    client.submit({"name": "spread", "kind": "service", "simulate": "1h", "count": 2})
    for count in (2, 6, 0, 12):
        client.scale("spread", count)
        until(lambda: machines().total() == count)  # noqa: B023
        assert max(machines().values(), default=0) == -(-count // 6)


def test_wait_follows_one_run_and_can_time_out(client):
    job = {"name": "twice", "simulate": "1h"}
    client.submit(job)
    with pytest.raises(TimeoutError):
        client.wait("twice", timeout=0.05)
    client.submit(job | {"timeout": "10ms"}, replace=True)
    assert (client.wait("twice", run=1).state, client.wait("twice").state) == ("stopped", "failed")
    assert client.tasks("twice")[0].reason == "timeout"


def test_attempts_are_listed_across_pages(client, monkeypatch):
    monkeypatch.setattr("cellsched.client.client._PAGE_SIZE", 7)
    client.submit({"name": "many", "simulate": "0s", "count": 21})
    client.wait("many")
    assert [each.index for each in client.tasks("many")] == list(range(21))


def test_threads_can_share_a_client(client):
    jobs = [{"name": f"thread-{n}", "simulate": "0s"} for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        ended = list(pool.map(lambda job: client.wait(client.submit(job).name), jobs))
    assert [job.name for job in ended] == [job["name"] for job in jobs]


def test_a_submission_whose_reply_is_lost_is_sent_again_and_runs_once(client):
    [url], token = server_address()

    def relay(listener):
        for delivers_reply in (False, True):
            caller, _ = listener.accept()
            with caller, socket.create_connection(("127.0.0.1", urlsplit(url).port)) as server:
                request = b""
                while not request.endswith(b"}]"):
                    request += caller.recv(65536)
                server.sendall(request)
                reply = b""
                while not reply.endswith((b"}]", b"}")):
                    reply += server.recv(65536)
                if delivers_reply:
                    caller.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        with Client(f"http://127.0.0.1:{listener.getsockname()[1]}", token) as unlucky:
            assert unlucky.submit({"name": "once", "simulate": "1h"}).run == 1
    assert client.status("once").run == 1


def test_the_local_token_is_never_sent_to_another_server(client):
    with pytest.raises(InputError, match="No token"):
        Client("http://127.0.0.1:1")


def test_dry_run_of_an_update_without_count_shows_no_change_of_count(client):
    service = {"name": "scaled", "kind": "service", "simulate": "1h"}
    client.submit(service | {"count": 4})
    [plan] = client.dry_run([service | {"env": {"V": "2"}}])
    assert plan.changes == ['env.V: (none) -> "2"']
