"""A machine that cannot start tasks fails none, and takes none until it has recovered."""

import os
from pathlib import Path

import pytest

from tests.commands import PROGRAM, cellsched
from tests.waiting import until


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a file system")
def test_machine_with_a_full_state_disk_spends_no_retry_and_recovers(cluster):
    if not cluster.has_cgroups:
        pytest.skip("needs cgroups")
    cluster.server(), cluster.scheduler()
    (directory := cluster.directory / "small").mkdir()
    # In a mount namespace of its own. As a unit, it also ends its supervisor.
    script = f'mount -t tmpfs -o size=4m,mode=755 tmpfs {directory} && exec "$@"'
    argv = "unshare", "--mount", "sh", "-c", script, "sh", PROGRAM, "agent", "--as-unit"
    options = f"--state-dir={directory}", "--name=small", "--cpu=4", "--gpus=0"
    agent, client = (
        cluster.start("agent", *argv, *options, token=cluster.agent_token),
        cluster.client,
    )
    until(client.machines)

    filler_path = Path(f"/proc/{agent.pid}/root{directory}/filler")
    with pytest.raises(OSError, match="No space"):
        filler_path.write_bytes(bytes(8 << 20))
    client.submit({"name": "job", "command": "true", "count": 20, "resources": {"memory": "32Mi"}})
    [machine] = until(lambda: [machine for machine in client.machines() if machine.problem])
    assert (machine.state, "of disk free" in machine.problem) == ("away", True)
    assert "of disk free" in cellsched("machines", env=cluster.env()).stdout
    assert "of disk free" in cellsched("doctor", env=cluster.env(), code=1).stdout
    until(lambda: client.status("job").tasks.pending == 20)

    filler_path.unlink()
    assert client.wait("job").tasks.succeeded == 20
    assert {task.state for task in client.tasks("job")} <= {"lost", "succeeded"}
    assert client.machines()[0].problem is None
