"""Health checks, the disk limit and sweeping, under a real supervisor."""

import os
import socket
import time
from types import SimpleNamespace

import pytest

from cellsched.agents.logs import read_log
from cellsched.agents.sweeping import sweep_logs, sweep_work
from tests.hosts import MI, supervised


@pytest.fixture
async def host(open_directory):
    async with supervised(open_directory, use_cgroups=False) as host:
        yield host


def checked(**check):
    defaults = {"port": None, "failures": 2, "start_seconds": 60}
    return {"check": defaults | {"interval_seconds": 0.05, "timeout_seconds": 5} | check}


async def healthy(host, id):
    await host.until(lambda: id in host.attempts and host.attempts[id].is_healthy)


async def test_a_command_runs_as_the_task_does_and_its_failure_ends_it(host):
    check = checked(command=["sh", "-c", "test -e $FLAG"])
    id = host.start("touch well; sleep 600", watch=check, env={"FLAG": "well"})
    await healthy(host, id)
    await host.detach()
    await host.attach()
    (host.directory / "well").unlink()
    ended = await host.ended(id)
    assert (ended.reason, "exited with 1" in ended.message) == ("unhealthy", True)


async def test_a_port_is_healthy_while_it_takes_connections(host):
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as listener:
        id = host.start("sleep 600", watch=checked(port=listener.getsockname()[1]))
        await healthy(host, id)
    assert "refused" in (await host.ended(id)).message


@pytest.mark.parametrize("kind", ["http", "command"])
async def test_a_check_that_hangs_fails(host, kind):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        how = {"http": "/", "port": mute.getsockname()[1]}
        how = how if kind == "http" else {"command": ["sleep", "600"]}
        check = checked(**how, timeout_seconds=0.1, start_seconds=0.3)
        ended = await host.run("sleep 600", watch=check)
    assert (ended.is_healthy, "no answer in 100ms" in ended.message) == (False, True)


async def test_a_task_that_fills_its_directory_is_killed(host):
    fill = (
        "mkdir -p a/b; head -c {} /dev/zero > a/b/file; ln a/b/file again; ln -s /usr big; sleep {}"
    )
    limited = {"watch": {"disk_bytes": 3 * MI}, "workdir": None}
    modest = host.start(fill.format("2M", 600), **limited)
    assert (await host.run(fill.format("4M", 600), **limited)).reason == "disk"
    assert (await host.stop(modest)).reason == "stopped"


async def test_only_old_directories_of_forgotten_attempts_are_swept(host):
    running = host.start("touch mine; echo up; sleep 600", workdir=None)
    await host.lines(running, 1)
    for name in ("7", "8"):
        (host.state.work / name / "deep").mkdir(parents=True)
    (host.state.work / "7/deep/link").symlink_to(host.logs)
    for name in (str(running), "7"):
        os.utime(host.state.work / name, (0, 0))
    sweep_work(host.state, keep_seconds=3600)
    assert {path.name for path in host.state.work.iterdir()} == {str(running), "8"}
    assert host.output(running) == "up\n"


async def test_logs_over_the_total_are_deleted_by_size_and_age(host, monkeypatch):
    running = host.start("head -c 900K /dev/zero; echo; sleep 600")
    await host.until(lambda: host.output(running).endswith("\n"))
    for name, size_bytes, age_seconds in (("7", 1, 9000), ("8", MI, 2000), ("9", MI, 1000)):
        (host.logs / name).mkdir()
        (segment := host.logs / name / "stdout.0").write_bytes(b"x" * size_bytes)
        os.utime(segment, (0, time.time() - age_seconds))
    for total_bytes_max, expected in ((4 * MI, "789"), (2 * MI, "79"), (1, "")):
        disk_usage = SimpleNamespace(total=10 * total_bytes_max)  # the default is a tenth
        monkeypatch.setattr("shutil.disk_usage", lambda path, usage=disk_usage: usage)
        sweep_logs(host.logs, host.state)
        assert {path.name for path in host.logs.iterdir()} == {str(running), *expected}


async def test_running_attempts_logs_are_trimmed_to_the_total(host):
    flood = "seq 200000; until [ -e resume ]; do sleep 0.02; done; seq 200001 400000"
    expected = "".join(f"{number}\n" for number in range(1, 400_001)).encode()
    flood_ids, quiet_id = [host.start(flood) for _ in range(3)], host.start("echo up; sleep 600")
    for attempt_id in flood_ids:
        await host.until(lambda id=attempt_id: read_all(host, id)[1].endswith(b"\n200000\n"))
    await host.lines(quiet_id, 1)
    (host.logs / "9").mkdir()
    (host.logs / "9/stdout.0").write_text("ended")

    sweep_logs(host.logs, host.state, 512 << 10)
    assert (
        384 << 10 < sum(512 * path.stat().st_blocks for path in host.logs.rglob("*")) <= 512 << 10
    )
    assert (host.output(quiet_id), host.output(9)) == ("up\n", "ended")
    for attempt_id in flood_ids:
        offset, data = read_all(host, attempt_id)
        assert data == expected[offset : expected.index(b"200001")]
        assert len(data) > 128 << 10

    (host.directory / "resume").touch()
    for attempt_id in flood_ids:
        await host.ended(attempt_id)
        offset, data = read_all(host, attempt_id)
        assert (offset < expected.index(b"200001"), data) == (True, expected[offset:])


def read_all(host, attempt_id):
    """The offset of the first byte of stdout that is kept, and all bytes from there."""
    start, data = read_log(directory := host.logs / str(attempt_id), "stdout", 0)
    while chunk := read_log(directory, "stdout", start + len(data))[1]:
        data += chunk
    return start, data
