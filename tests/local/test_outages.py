"""Parts of the control plane failing, and the work going on."""

import os
import shutil
import signal
import time
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import psycopg
import pytest

from cellsched.cellstate.store.version import SCHEMA_REVISION
from cellsched.client import Client, UnavailableError
from cellsched.client.patience import patiently
from cellsched.local.postgres import Postgres
from cellsched.local.process import Process
from cellsched.migrations import upgrade
from tests.cells import execute
from tests.clusters import Cluster, free_port, kill
from tests.commands import cellsched, cellsched_json
from tests.replicas import Pair, configure
from tests.waiting import is_alive, pid_in, until

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin")


@pytest.fixture
def stack(open_directory):
    with ExitStack() as stack:
        yield stack


def own_postgres(stack, directory):
    postgres = Postgres(directory, directory.parent)
    stack.callback(postgres.process.stop)
    postgres.start()
    return postgres


def spend_transaction_ids(postgres):
    loop = "FOR n IN 1..10001 LOOP PERFORM txid_current(); COMMIT; END LOOP"
    execute(postgres.url, f"DO $$ BEGIN {loop}; END $$")


def start(cluster, *server_options):
    return cluster.server(*server_options), cluster.scheduler(), cluster.agent()


def sleeper(cluster, name, **more):
    mark = cluster.directory / name
    job = {"name": name, "command": f"echo $$ > {mark}; exec sleep 600", "resources": {"cpu": 0.1}}
    cluster.client.submit(job | more)
    return pid_in(mark)


def runs(client, name="new"):
    patiently(lambda: client.submit({"name": name, "command": "echo hi"}), 30)
    return client.wait(name, timeout=60).state == "succeeded"


def problems(cluster, code=1):
    found = cellsched_json("doctor", env=cluster.env(), code=code)
    return {each["check"]: each["problem"] for each in found if each["problem"]}


def test_a_database_outage_of_three_leases_restarts_no_ordinary_task(
    stack, open_directory, lease_clock
):
    postgres = own_postgres(stack, open_directory / "db")
    upgrade(postgres.url)
    cluster = stack.enter_context(Cluster(postgres.url))
    start(cluster, "--lease=2s")
    pids = {name: sleeper(cluster, name) for name in ("ordinary", "exits")}
    pids["once"] = sleeper(cluster, "once", at_most_once=True)

    postgres.process.stop()
    end = time.monotonic() + 2  # so that the heartbeats are a lease old by the database's clock too
    lease_clock.advance(6)
    os.kill(pids["exits"], signal.SIGKILL)
    with pytest.raises(UnavailableError):
        Client(cluster.url, cluster.user_token, retry_seconds=0).jobs()
    until(lambda: not is_alive(pids["once"]) and time.monotonic() > end)
    postgres.start()

    assert runs(cluster.client)
    assert cluster.client.wait("exits").exit_code == 137
    assert [each.attempt for each in cluster.running("once")] == [2]
    assert [each.attempt for each in cluster.client.tasks("ordinary")] == [1]
    assert is_alive(pids["ordinary"])


def test_every_process_follows_a_failover(stack, open_directory):
    databases = Pair(stack, open_directory)
    cluster = stack.enter_context(Cluster(databases.url))
    start(cluster)
    pid = sleeper(cluster, "old")
    databases.fail_over()
    assert runs(cluster.client)
    assert (is_alive(pid), len(cluster.client.tasks("old"))) == (True, 1)
    cluster.token("made-afterwards")


def test_clients_agents_and_logs_go_through_any_server(cluster, lease_clock):
    servers, urls, client = cluster.servers(2, "--lease=4s"), cluster.url.split(","), cluster.client
    cluster.scheduler()
    agent = cluster.agent()
    patiently(lambda: client.submit({"name": "talker", "command": "seq 20000; exec sleep 600"}))
    for url in urls:
        one = Client(url, cluster.user_token)
        until(lambda: sum(len(each.data) for each in one.logs("talker")) == 108_894)  # noqa: B023

    held = next(n for n, url in enumerate(urls) if url in agent.last_words())
    client = Client(f"{urls[held]},{urls[not held]}", cluster.user_token)
    client.jobs()
    os.kill(servers[held].pid, signal.SIGSTOP)
    assert runs(client, "past-a-frozen-one")
    os.kill(servers[held].pid, signal.SIGCONT)
    kill(servers[not held])
    assert runs(client, "past-a-dead-one")
    assert len(client.tasks("talker")) == 1


def test_a_dump_restored_into_a_new_cluster_carries_on(stack, open_directory):
    old, new = (own_postgres(stack, open_directory / name) for name in ("old", "new"))
    upgrade(old.url)
    spend_transaction_ids(old)  # so that the dump's are in the new cluster's future
    cluster = stack.enter_context(Cluster(old.url))
    server, scheduler, _ = start(cluster)
    client = cluster.client
    client.set_secret("kept", "value")
    assert runs(client, "done")
    pid = sleeper(cluster, "running")
    waiting = {"name": "waiting", "command": "echo $A", "secrets": {"A": "kept"}, "scheduler": "x"}
    client.submit_many([waiting, {"name": "nightly", "command": ":", "cron": "@yearly"}])
    cluster.running("running")
    before = client.jobs()
    server.stop(), scheduler.stop()

    programs = old._binaries
    command = f"{programs}/pg_dump '{old.url}' | {programs}/psql -v ON_ERROR_STOP=1 '{new.url}'"
    assert old._run("/bin/sh", "-c", command).returncode == 0
    old.process.stop()
    cluster.database_url = new.url
    cluster.server(), cluster.scheduler("batch", "--name=x"), cluster.scheduler()
    assert [(job.name, job.submitted_at) for job in before if job.name != "waiting"] == [
        (job.name, job.submitted_at) for job in client.jobs() if job.name != "waiting"
    ]
    assert client.wait("waiting").state == "succeeded"
    assert [each.data for each in client.logs("waiting")] == [b"value\n"]
    assert runs(client)
    assert (is_alive(pid), len(client.tasks("running")), len(client.tasks("done"))) == (True, 1, 1)


@pytest.mark.skipif(not PGBOUNCER and not os.environ.get("CI"), reason="needs pgbouncer")
def test_through_a_transaction_pooler_jobs_finish_and_one_warning_says_why(
    postgres, new_database, stack, open_directory
):
    direct, port = urlsplit(new_database("template0")), free_port()
    (settings := open_directory / "pgbouncer.ini").write_text(
        f"[databases]\ncell = host={parse_qs(direct.query)['host'][0]} dbname={direct.path[1:]}"
        f" user=cellsched\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
        "unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
        "server_round_robin = 1\n"
    )
    pooler = Process("pooler", [PGBOUNCER, str(settings)], open_directory, user=postgres._user)
    stack.callback(pooler.stop)
    pooler.start()
    until(lambda: "process up" in pooler.log_path.read_text())
    upgrade(url := f"postgresql://cellsched@127.0.0.1:{port}/cell")
    cluster = stack.enter_context(Cluster(url))
    server, scheduler, _ = start(cluster)

    cluster.client.submit({"name": "first", "command": ":", "count": 9})
    cluster.client.submit({"name": "second", "command": ":", "after": "first"})
    assert cluster.client.wait("second").state == "succeeded"
    for part in (server, scheduler):
        assert part.log_path.read_text().count('"warning"') == 1
        assert "pooler" in part.log_path.read_text()
    assert "pooler" in problems(cluster)


def test_doctor_names_each_problem_and_none_in_a_sound_cell(stack, open_directory):
    postgres = own_postgres(stack, open_directory / "db")
    upgrade(postgres.url)
    cluster = stack.enter_context(Cluster(postgres.url))
    *_, agent = start(cluster)
    assert runs(cluster.client)
    expected = set() if cluster.has_cgroups else {"cgroups"}
    assert problems(cluster, code=len(expected)).keys() == expected

    with psycopg.connect(postgres.url, application_name="notebook") as researcher:
        researcher.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        researcher.execute("SELECT FROM cellsched.job")
        spend_transaction_ids(postgres)
        assert runs(cluster.client, "beside-an-old-snapshot")
        configure(postgres, fsync="off")
        cluster.client.submit({"name": "orphan", "command": ":", "scheduler": "absent"})
        cluster.token("neighbour", team="other", run_as=str(os.geteuid()))
        agent.stop()
        found = problems(cluster)
    assert found.keys() - expected == {"fsync", "old snapshots", "schedulers", "agents", "OS users"}
    assert "notebook" in found["old snapshots"]

    execute(postgres.url, "UPDATE alembic_version SET version_num = '9999'")
    assert "schema 9999" in problems(cluster)["schema"]
    for command in ("server", "scheduler run batch", "token list"):
        assert "9999" in cellsched(*command.split(), env=cluster.env(), code=1).stderr
    execute(postgres.url, f"UPDATE alembic_version SET version_num = '{SCHEMA_REVISION}'")
