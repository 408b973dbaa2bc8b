"""Services and plug-in policies leave a machine that fails their tasks."""

from tests.waiting import until

POLICY = """
from cellsched.schedulers import Scheduler

class PreferBad(Scheduler):
    def score(self, job, machines):
        return machines.name == "bad"
"""
FAIL_ON_BAD_MACHINE = "test $CELLSCHED_MACHINE = good || exit 1"


def start_machines(cluster):
    cluster.server(), cluster.agent("good"), cluster.agent("bad")
    until(lambda: len(cluster.client.machines()) == 2)


def test_retry_leaves_the_machine_that_a_plugin_prefers(cluster):
    (policy_path := cluster.directory / "policy.py").write_text(POLICY)
    cluster.scheduler(f"{policy_path}:PreferBad", "--name=plugin")
    start_machines(cluster)
    job = {"name": "job", "command": FAIL_ON_BAD_MACHINE, "retries": 1, "scheduler": "plugin"}
    cluster.client.wait(cluster.client.submit(job).name)
    attempts = [(attempt.machine, attempt.state) for attempt in cluster.client.tasks("job")]
    assert attempts == [("bad", "failed"), ("good", "succeeded")]


def test_service_task_restarts_on_another_machine(cluster):
    cluster.scheduler("service")
    start_machines(cluster)
    command = f"{FAIL_ON_BAD_MACHINE}; exec sleep 600"
    cluster.client.submit({"name": "web", "kind": "service", "count": 2, "command": command})
    attempts = until(lambda: len(attempts := cluster.client.tasks("web")) > 2 and attempts)
    assert sorted(attempt.machine for attempt in attempts) == ["bad", "good", "good"]
