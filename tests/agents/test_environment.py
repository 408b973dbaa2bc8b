"""What a submitted task finds in its environment, and which program it runs."""

import os
import shutil
import socket

import pytest

from cellsched.cellstate.attempts import CAPABILITIES
from cellsched.cellstate.spec import parse_jobs
from cellsched.cellstate.store.assignments import assignment, placements_on
from cellsched.cellstate.store.feed import Feed
from cellsched.cellstate.stored_spec import list_capabilities
from cellsched.cellstate.wire import Hello
from cellsched.transactions import jobs, machines, upkeep
from tests.commands import cellsched
from tests.hosts import supervised
from tests.waiting import until


async def read_assignment(cell, machine_id):
    [row], specs = await placements_on(cell.db, [machine_id])
    return assignment(row, specs, Hello("node", "id", 1, 1, {}, address="192.0.2.7"))


async def test_environment_has_the_request_the_address_and_thread_counts(cell):
    machine_id = await cell.machine()
    resources, env = {"cpu": 1.1, "memory": "64Mi"}, {"MKL_NUM_THREADS": "7"}
    await cell.submit({"name": "job", "command": "true", "resources": resources, "env": env})
    await cell.place((await cell.row())["id"], (0, machine_id))
    expected = {
        "CELLSCHED_RUN": "1",
        "CELLSCHED_ADDRESS": "192.0.2.7",
        "CELLSCHED_CPU_MILLIS": "1100",
        "CELLSCHED_MEMORY_BYTES": "67108864",
        "OMP_NUM_THREADS": "2",
        "MKL_NUM_THREADS": "7",
        "OPENBLAS_NUM_THREADS": "2",
        "PYTHON_CPU_COUNT": "2",
    }
    actual = (await read_assignment(cell, machine_id)).launch.env
    assert {name: actual.get(name) for name in expected} == expected


@pytest.mark.parametrize("command", [["uname"], ["sh", "-c", "uname | cat"], ["./script"]])
def test_run_fails_on_a_machine_without_the_callers_virtualenv(client, tmp_path, command):
    virtualenv, name = tmp_path / "venv", f"job-{os.urandom(4).hex()}"
    (virtualenv / "bin").mkdir(parents=True)
    (virtualenv / "pyvenv.cfg").touch()
    program = shutil.copy("/bin/true", virtualenv / "bin/uname")
    (tmp_path / "script").write_text("#!/usr/bin/env uname\n")
    (tmp_path / "script").chmod(0o755)
    # The machine is kept full until the virtualenv has been removed.
    client.submit({"name": "blocker", "command": "sleep 600", "resources": {"cpu": 16}})
    until(lambda: client.status("blocker").tasks.running)
    env = os.environ | {"PATH": f"{virtualenv}/bin:{os.defpath}"}
    cellsched("run", "--detach", "--name", name, "--", *command, env=env, cwd=tmp_path)
    shutil.rmtree(virtualenv)
    client.stop("blocker")
    job = client.wait(name)
    assert job.exit_code == 127
    assert f'Cannot run "{program}" on local' in job.failure


@pytest.mark.integration
async def test_dynamic_port_that_the_task_could_not_bind_is_refused(open_directory):
    async with supervised(open_directory, use_cgroups=False) as host:
        for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
            with socket.socket(type=kind) as holder:
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind(("127.0.0.1", 0))
                attempt = await host.run("true", chosen_ports=(holder.getsockname()[1],))
            assert attempt.reason == "lost"


async def test_grace_is_capped_and_a_drain_shortens_it(cell):
    machine_id = await cell.machine()
    await cell.submit({"name": "job", "command": "true", "grace": "999d"})
    await cell.place((await cell.row())["id"], (0, machine_id))
    assert (await read_assignment(cell, machine_id)).launch.grace_seconds == 3600
    await cell.db.execute("UPDATE placement SET stop_reason = 'drained'")
    assert (await read_assignment(cell, machine_id)).evicted


async def test_a_drain_deadline_shortens_a_grace_that_has_begun(cell):
    machine_id, job_id = await cell.machine(), await cell.job(grace="1h")
    await cell.place(job_id, (0, machine_id))
    await jobs.stop(cell.db, job_id)
    await machines.drain(cell.db, "m", 3600)
    await upkeep.advance(cell.db)
    assert not (await read_assignment(cell, machine_id)).evicted

    await (feed := Feed(await cell.connect())).read()
    await cell.db.execute("UPDATE machine SET drain_deadline = now()")
    await upkeep.advance(cell.db)
    assert (await read_assignment(cell, machine_id)).evicted
    assert (await feed.read()).machine_ids == {machine_id}, "so the server sends it"
    assert await cell.stopping() == {("job", 0): "stopped"}


def test_run_sends_the_umask_and_rlimits(client):
    command = "sh", "-c", "echo $(umask) $(ulimit -Sn) $(ulimit -Ss)"
    rlimits = "--rlimit", "nofile=2000", "--rlimit", "stack=16Mi"
    assert cellsched("run", *rlimits, "--", *command, umask=0o077).stdout == "0077 2000 16384\n"


@pytest.mark.parametrize(
    ("keys", "capabilities"),
    [
        ({"umask": "022", "kill_mode": "all", "rlimits": {}}, ()),
        ({"umask": "77", "kill_mode": "main"}, ("kill_mode", "umask")),
        ({"rlimits": {"core": 0, "memlock": "unlimited"}}, ("rlimits",)),
    ],
)
def test_process_keys_need_a_capability_only_when_not_default(keys, capabilities):
    [spec] = parse_jobs([{"name": "job", "command": "true"} | keys])
    assert list_capabilities(spec) == capabilities
    assert CAPABILITIES.issuperset(capabilities)
