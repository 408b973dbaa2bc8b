"""A supervisor, lease fence or cleanup that hangs or fails."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from cellsched.agents import agent
from cellsched.agents.images import ImageCache
from cellsched.agents.reconciler import Forget
from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import shut_down
from cellsched.cellstate.attempts import Attempt
from cellsched.local import control
from cellsched.local.home import Home
from tests.hosts import MI, supervised
from tests.waiting import is_alive

AT_MOST_ONCE = {"at_most_once": True}


@pytest.fixture
def inject_code(tmp_path, monkeypatch):
    """Runs code at the start of each Python process that is started afterwards."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "sitecustomize.py").write_text


@pytest.fixture
async def host(open_directory):
    async with supervised(open_directory, use_cgroups=False) as host:
        yield host


async def start_task(host, **options):
    """Returns the attempt's id, its pid, and the supervisor."""
    id = host.start("trap '' TERM; echo $$ $PPID; exec sleep 600", **options)
    pid, supervisor_pid = map(int, await host.lines(id, 1))
    await host.until(lambda: id in host.attempts)
    return id, pid, psutil.Process(supervisor_pid)


async def test_frozen_supervisor_is_disconnected_and_then_replaced(host, monkeypatch):
    id, pid, supervisor = await start_task(host, grace_seconds=0)
    supervisor.suspend()
    try:
        monkeypatch.setattr("cellsched.agents.host._MEASURE_SECONDS", 0.01)
        await host.until(lambda: not host.is_attached)
        await host.detach()
        attaching = asyncio.create_task(host.attach())
        await host.until(lambda: not is_alive(supervisor.pid))
        monkeypatch.undo()
        await attaching
    finally:
        if is_alive(supervisor.pid):
            supervisor.resume()
    assert ((await host.ended(id)).reason, is_alive(pid)) == ("lost", False)


async def test_shutdown_resumes_a_suspended_supervisor(host):
    _, pid, supervisor = await start_task(host, grace_seconds=0)
    supervisor.suspend()
    stopping = asyncio.create_task(asyncio.to_thread(shut_down, host.state, use_cgroups=False))
    try:
        await host.until(stopping.done)
    finally:
        if is_alive(supervisor.pid):
            supervisor.resume()
    assert (stopping.result(), is_alive(pid)) == (None, False)


async def test_shutdown_kills_a_supervisor_that_outlasts_its_timeout(host, monkeypatch):
    _, pid, supervisor = await start_task(host, grace_seconds=600)
    monkeypatch.setattr("cellsched.agents.supervisor_link.SHUTDOWN_TIMEOUT_SECONDS", 0)
    stopping = asyncio.create_task(asyncio.to_thread(shut_down, host.state, use_cgroups=False))
    await host.until(lambda: not is_alive(supervisor.pid))
    monkeypatch.undo()
    await stopping
    assert not is_alive(pid)


@pytest.mark.integration
@pytest.mark.timeout(60)
@pytest.mark.parametrize(("handler", "expected"), [("SIG_DFL", "SIGTERM"), ("SIG_IGN", "SIGKILL")])
def test_down_ends_a_suspended_or_hung_cell(tmp_path, monkeypatch, handler, expected):
    (home := Home(tmp_path / "cell")).create()
    program = f"""
import pathlib, signal
from cellsched.local.home import Home
signal.signal(signal.SIGTERM, signal.{handler})
with Home(pathlib.Path("{home.path}")).kept():
    signal.raise_signal(signal.SIGSTOP)
    signal.pause()
"""
    if handler == "SIG_IGN":
        monkeypatch.setattr(control, "_STOP_TIMEOUT_SECONDS", 0.1)
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            os.waitpid(process.pid, os.WUNTRACED)
            assert control.stop(home)
            assert process.wait() == -signal.Signals[expected]
        finally:
            process.kill()


@pytest.mark.integration
async def test_grace_is_capped_after_a_timeout_and_at_shutdown(open_directory, inject_code):
    inject_code("import cellsched.cellstate.attempts as a; a.FORCED_GRACE_SECONDS_MAX = 0.1")
    async with supervised(open_directory, use_cgroups=False) as host:
        _, pid, supervisor = await start_task(host, grace_seconds=90)
        attempt = await host.run("trap '' TERM; sleep 600", grace_seconds=90, timeout_seconds=0.2)
        assert attempt.reason == "timeout"
        supervisor.terminate()
        await host.until(lambda: not is_alive(pid))


@pytest.mark.integration
async def test_at_most_once_task_never_runs_without_the_fence(
    open_directory, tmp_path, inject_code
):
    failures = tmp_path / "failures"
    inject_code(f"""
import os, sys
if "cellsched.agents.fuse" in sys.orig_argv and os.path.exists("{failures}"):
    print("failed", file=open("{failures}", "a"), flush=True)
    os._exit(1)
""")
    async with supervised(open_directory, use_cgroups=False) as host:
        id, pid, supervisor = await start_task(host, watch=AT_MOST_ONCE, grace_seconds=0)

        def find_fence():
            return next((child for child in supervisor.children() if child.pid != pid), None)

        (first_fence := find_fence()).kill()
        second_fence = await host.until(lambda: (fence := find_fence()) != first_fence and fence)
        await host.run("true")  # the supervisor has finished the restart
        assert is_alive(pid)

        failures.touch()
        second_fence.kill()
        assert ((await host.ended(id)).reason, is_alive(pid)) == ("lost", False)
        ids = [host.start("touch ran", watch=AT_MOST_ONCE) for _ in range(30)]
        assert {(await host.ended(id)).reason for id in ids} == {"start_failed"}
        assert not (host.directory / "ran").exists()
        assert len(failures.read_text().split()) < 8


def test_only_at_most_once_journals_are_synced(tmp_path, monkeypatch):
    (state := StateDirectory(tmp_path)).create()
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    state.record(Attempt(1, 1, 0, 1000, MI), {})
    state.record(Attempt(2, 1, 0, 1000, MI, at_most_once=True), {})
    assert synced == [str(state.journal(2)), str(state.journal(2).parent)]


@pytest.mark.integration
async def test_failing_order_does_not_end_the_supervisor(open_directory):
    expected_log = "Traceback.*IsADirectoryError.*"
    async with supervised(open_directory, use_cgroups=False, expected_log=expected_log) as host:
        attempt = await host.run("true")
        host.state.journal(attempt.id).unlink()
        host.state.journal(attempt.id).mkdir()
        host.real.act(Forget(attempt.id))
        assert (await host.run("exit 7")).exit_code == 7
        host.state.journal(attempt.id).rmdir()


async def test_cleanup_continues_after_an_error(tmp_path):
    (state := StateDirectory(tmp_path)).create()
    settings = agent.Settings("host", tmp_path, tmp_path / "missing", 2, {}, keep_work_seconds=0.01)
    sweeping = asyncio.create_task(agent._sweep(settings, state, ImageCache(state.images)))
    for name in ("1", "2"):
        (directory := state.work / name).mkdir()
        while directory.exists() and not sweeping.done():
            await asyncio.sleep(0.01)
    assert sweeping.cancel()


@pytest.mark.integration
def test_fence_whose_ready_message_was_never_read_exits_cleanly(tmp_path):
    parent_end, child_end = socket.socketpair()
    argv = [sys.executable, "-m", "cellsched.agents.fuse", tmp_path, "0"]
    with child_end, subprocess.Popen(argv, stdin=child_end) as fence, parent_end:
        assert parent_end.recv(1, socket.MSG_PEEK)
    assert fence.returncode == 0


@pytest.mark.integration
@pytest.mark.parametrize(("module", "expected_code"), [("fuse", 0), ("image_fetch", 1)])
def test_child_whose_parent_died_during_its_start_exits_cleanly(tmp_path, module, expected_code):
    parent_end, child_end = socket.socketpair()
    parent_end.close()
    with child_end:
        argv = [sys.executable, "-m", f"cellsched.agents.{module}", tmp_path, "0"]
        result = subprocess.run(argv, stdin=child_end, stdout=child_end, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (expected_code, b"")
