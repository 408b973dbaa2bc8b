import asyncio

import msgspec
import pytest
from websockets.sync.client import connect

from cellsched.cellstate import wire
from cellsched.cellstate.attempts import Attempt
from cellsched.cellstate.settings import server_address
from cellsched.client import InputError, NotFoundError
from cellsched.server.gate import Gate
from cellsched.server.group_commit import GroupCommit
from tests.requests import request
from tests.waiting import until


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/jobs", b"{nope", 422, "not JSON"),
        ("/v1/jobs", b"[" * 100_000, 422, "not JSON"),
        ("/v1/jobs", b'[{"name": "a", "command": "\\ud800"}]', 422, "not JSON"),
        ("/v1/jobs", b"[7]", 422, "Job 1"),
        ("/v1/jobs?replace=perhaps", b'{"name": "a", "command": "x"}', 422, "true or false"),
        ("/v1/jobs?limit=0", None, 422, "limit"),
        ("/v1/jobs/a%00b", None, 404, "no job"),
        ("/v1/jobs/x?run=99999999999", None, 422, "run"),
        ("/v1/nothing", None, 404, "/openapi.json"),
    ],
    ids=range(9),
)
def test_a_wrong_request_gets_a_message(client, path, body, status, message):
    found, answer = request(path, "POST" if body else "GET", body)
    assert found == status
    assert message in answer["error"]


def test_a_request_sent_again_with_its_key_creates_nothing(client):
    def send(key):
        body = b'{"name": "resent", "simulate": "0s"}'
        return request("/v1/jobs", "POST", body, **{"Idempotency-Key": key})[1][0]["run"]

    assert send("k") == 1
    client.wait("resent")
    assert (send("k"), send("other")) == (1, 2)


def test_a_job_too_large_for_any_machine_waits_with_a_warning_or_is_refused(client):
    job = {"name": "huge", "command": "true", "resources": {"cpu": 64}}
    with pytest.raises(InputError, match=r"needs 64 CPU .* has 16 CPU"):
        client.submit(job, require_fit=True)
    with pytest.raises(NotFoundError):
        client.status("huge")
    assert client.submit(job).warning == client.status("huge").waiting
    picky = {"name": "picky", "command": "true", "constraints": {"zone": ["x", "y"]}}
    assert "zone=x|y" in client.submit(picky).warning
    first, *_, last = client.dry_run(job | {"name": f"huge-{n}"} for n in range(101))
    assert "has 16 CPU" in first.note
    assert "fits no machine" in last.note


def test_a_waiting_job_says_what_it_waits_for(client):
    client.submit({"name": "orphan", "command": "true", "scheduler": "bach"})
    assert 'No scheduler named "bach"' in client.status("orphan").waiting
    client.submit({"name": "crowd", "simulate": "1h", "count": 7, "resources": {"cpu": 32}})
    until(lambda: "No machine has 32 CPU" in client.status("crowd").waiting)


async def test_callers_share_a_write_and_one_bad_item_fails_alone():
    groups = []

    async def invert(numbers):
        groups.append(numbers)
        return [1 / number for number in numbers]

    write = GroupCommit(invert)
    assert await asyncio.gather(*map(write, (1, 2, 4))) == [1, 0.5, 0.25]
    assert groups == [[1, 2, 4]]
    good, bad = await asyncio.gather(write(2), write(0), return_exceptions=True)
    assert (good, type(bad)) == (0.5, ZeroDivisionError)


@pytest.mark.parametrize(
    "news",
    [
        wire.Report([Attempt(2**70, 1, 0, 1, 1, ended_at=0)], 0),
        wire.Report([Attempt(1, 1, 0, 1, 1, tails={"stdout": (0, "a")})], 0),
        wire.Heartbeat(wire.Use(2**70, -1), problems={1: "\0"}),
        wire.Images(["\0"]),
    ],
)
def test_an_agent_that_talks_nonsense_harms_no_other(client, news):
    [url], token = server_address(as_agent=True)
    address, headers = (
        url.replace("http", "ws") + wire.AGENT_PATH,
        {"Authorization": f"Bearer {token}"},
    )
    with connect(address, additional_headers=headers, proxy=None) as socket:
        socket.send(msgspec.json.encode(wire.Hello("odd", "odd", 1, 1, {})).decode())
        assert "welcome" in socket.recv()
        socket.send(msgspec.json.encode(news).decode())
        assert client.wait(client.submit({"name": "fine", "command": ":"}).name).exit_code == 0
    with connect(address, additional_headers=headers, proxy=None) as socket:
        socket.send(msgspec.json.encode(wire.Hello("odd", "odd", 1, 1, {}, protocol=99)).decode())
        assert "protocol 99" in socket.recv()
    with connect(address, additional_headers=headers, proxy=None) as socket:
        socket.send('{"type": "hello", "protocol": 0, "of_another_shape": 1}')
        assert "Install the server's version" in socket.recv()


async def test_request_cancelled_by_the_servers_exit_gets_a_retryable_503():
    has_started, messages = asyncio.Event(), asyncio.Queue()

    async def wait_forever(*_):
        has_started.set()
        await asyncio.Future()

    scope = {"type": "http", "path": "/readyz"}
    request = asyncio.create_task(Gate(wait_forever, None)(scope, None, messages.put))
    await has_started.wait()
    request.cancel()
    await request
    start = messages.get_nowait()
    assert (start["status"], dict(start["headers"])[b"retry-after"]) == (503, b"1")
