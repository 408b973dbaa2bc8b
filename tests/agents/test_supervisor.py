import asyncio
import signal
import socket
import subprocess
from pathlib import Path
from select import select

import pytest

from cellsched.agents.logs import LogWriter, read_log
from cellsched.agents.reconciler import Forget, Start, Stop
from cellsched.agents.watchdog import Watchdog
from cellsched.cellstate.attempts import Attempt, Launch
from tests.hosts import MI, supervised


@pytest.fixture
async def host(open_directory, monkeypatch):
    monkeypatch.setenv("AGENTS_OWN", "secret")
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    async with supervised(open_directory, use_cgroups=False) as host:
        signal.signal(signal.SIGHUP, before)
        yield host


async def test_a_task_inherits_nothing_of_the_agent(host):
    attempt = await host.run(
        "env; ls /proc/self/fd; cat; grep SigIgn /proc/self/status", env={"A": "é"}
    )
    output = host.output(attempt.id)
    assert "A=é\n" in output
    assert "secret" not in output
    assert "\n0\n1\n2\n3\nSigIgn:" in output
    assert int(output.split()[-1], 16) % 2**31 == 0, "the C library may ignore the two above these"


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [
        ({"command": ["no-such-program"]}, 127, "Install it"),
        ({"command": ["echo {} | wc"]}, 127, "sh -c"),
        ({"command": ["/etc/passwd"]}, 126, "Permission denied"),
        ({"command": "true", "workdir": "/no/such"}, 126, "Cannot enter /no/such"),
        ({"command": "true", "user": "no-such-user"}, None, 'no user "no-such-user"'),
    ],
)
async def test_a_task_that_cannot_start_says_why(host, options, exit_code, message):
    attempt = await host.run(**options)
    assert (attempt.reason, attempt.exit_code, attempt.started_at) == (
        "start_failed",
        exit_code,
        None,
    )
    assert message in attempt.message


async def test_a_flood_of_output_stays_within_the_cap_and_keeps_its_tail(host):
    flood = "head -c 20971520 /dev/zero; printf END"
    attempt = await host.run(f"({flood}) & ({flood}) >&2; wait")
    directory = host.logs / str(attempt.id)
    for stream in ("stdout", "stderr"):
        assert sum(path.stat().st_size for path in directory.glob(f"{stream}.*")) <= 2 * MI
        assert read_log(directory, stream, 0)[0] == 19 * MI
        assert read_log(directory, stream, 20 * MI) == (20 * MI, b"END")


def test_output_that_cannot_be_written_is_dropped_and_shown_as_a_gap(tmp_path):
    directory = tmp_path / "absent" / "1"
    writer = LogWriter(directory, "stdout", cap_bytes=100)
    writer.write(b"lost")
    directory.parent.mkdir()
    writer.write(b"kept")
    writer.close()
    assert read_log(directory, "stdout", 0) == (4, b"kept")


async def test_an_exit_is_kept_until_it_is_forgotten_and_never_runs_again(host):
    attempt = await host.run("echo ran >> marks; exit 7")
    await host.detach()
    await host.attach()
    assert host.attempts == {attempt.id: attempt}
    host.real.act(Start(attempt, Launch(["sh", "-c", "echo ran >> marks"], {}, "nobody")))
    host.real.act(Forget(attempt.id))
    await host.until(lambda: not list(host.state.recall()))
    assert (host.directory / "marks").read_text() == "ran\n"


async def test_a_supervisor_that_leaves_without_answering_is_replaced(host):
    await host.detach()
    (await host.until(lambda: host.state.lock("supervisor"))).close()
    with socket.socket(socket.AF_UNIX) as leaving, host.state.socket_path() as path:
        Path(path).unlink()
        leaving.bind(path)
        leaving.listen()
        attaching = asyncio.create_task(host.attach())
        await host.until(lambda: select([leaving], [], [], 0)[0])
    await attaching
    assert (await host.run("exit 7")).exit_code == 7


@pytest.mark.parametrize("differs", ["boot", "start time"])
@pytest.mark.integration
async def test_a_saved_pid_that_is_now_someone_elses_is_left_alone(open_directory, differs):
    with subprocess.Popen(["sleep", "1000"], start_new_session=True) as bystander:
        try:
            (watchdog := Watchdog("5")).adopt(bystander.pid)
            trace = watchdog.trace()
            trace["identity"][differs == "start time"] = "0"
            async with supervised(open_directory, use_cgroups=False) as host:
                await host.detach()
                (await host.until(lambda: host.state.lock("supervisor"))).close()
                host.state.record(Attempt(5, 1, 0, 1000, MI, started_at=1.0), trace)
                with host.state.journal(5).open("a") as journal:
                    journal.write('\n{"attempt": {"id": 5, "torn')
                await host.attach()
                assert (await host.ended(5)).reason == "lost"
            assert bystander.poll() is None
        finally:
            bystander.kill()


async def test_a_stop_right_after_the_fork_is_not_swallowed(host):
    ids = []
    for _ in range(10):
        ids.append(host.start(["sleep", "1000"]))
        host.real.act(Stop(ids[-1]))
    assert {(await host.ended(id)).exit_code for id in ids} == {143}


async def test_a_task_that_has_exited_keeps_its_result_if_it_is_stopped_afterwards(host):
    wait_for = "until [ -e {} ]; do sleep 0.02; done".format
    leftover = f"trap 'echo left' TERM; touch ready; {wait_for('done')}"
    id = host.start(f"({leftover}) & {wait_for('ready')}", grace_seconds=60)
    await host.lines(id, 1)
    host.real.act(Stop(id))
    await host.run("touch done")
    ended = await host.ended(id)
    assert (ended.exit_code, ended.reason) == (0, None)


async def test_a_task_that_cannot_be_journalled_does_not_start(host):
    host.state.journal(1).symlink_to(host.directory / "no-such" / "journal")
    attempt = await host.run("touch ran")
    assert (attempt.reason, (host.directory / "ran").exists()) == ("start_failed", False)


async def test_no_task_starts_once_the_lease_has_run_out(host):
    host.real.renew(0, 0)
    attempt = await host.run("touch ran")
    assert (attempt.reason, (host.directory / "ran").exists()) == ("lost", False)


async def test_another_cells_task_with_the_same_id_is_left_alone(host, open_directory):
    (directory := open_directory / "other").mkdir()
    async with supervised(directory, use_cgroups=False) as other:
        await host.lines(id := host.start("echo up; sleep 600"), 1)
        assert other.start("echo up; until [ -e done ]; do sleep 0.02; done") == id
        await other.lines(id, 1)
        await host.stop(id)
        (directory / "done").touch()
        assert (await other.ended(id)).exit_code == 0
