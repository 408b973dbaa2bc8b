"""Records what a release stores, as a fixture for test_releases.py.

    python -m tests.migrations.record_release /path/to/its/bin/cellsched NAME

Run it as root. The release runs as `nobody`, who has no cgroups, so no host path is recorded.
"""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tarfile
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from cellsched.local.postgres import Postgres
from cellsched.local.process import Process, as_user
from tests.cells import execute
from tests.clusters import free_port
from tests.migrations.release_data import RELEASE_DIRECTORY, read_api, read_visible_values
from tests.waiting import until

USER = pwd.getpwnam("nobody")
SMALL = {"resources": {"cpu": 0.1, "memory": "64Mi"}}
FINISHED_JOBS = [
    {"name": "done", "command": "echo out; echo err >&2; echo kept > file", "labels": {"a": "é"}},
    {"name": "long-output", "command": "seq 10000"},
    {"name": "partly-failed", "command": "exit $CELLSCHED_TASK_INDEX", "count": 3},
    {"name": "failed-dependency", "command": "true", "after": "partly-failed"},
]
ACTIVE_JOBS = [
    {"name": "pending", "command": "echo $KEY", "secrets": {"KEY": "key"}, "scheduler": "later"},
    {"name": "held", "command": "echo released", "after": "pending", "hints": {"x": [1.5, None]}},
    {"name": "nightly", "command": "true", "cron": "@yearly", "timezone": "Europe/Paris"},
    {"name": "after-nightly", "command": "true", "after": "nightly"},
    {"name": "web", "kind": "service", "command": "sleep 9999", "ports": ["http"], "count": 2}
    | {"health": {"command": "true", "interval": "100ms"}, "env": {"VERSION": "2"}}
    | {"update": {"settle": "0s", "linger": "0s"}, "spread": "zone", "timeout": "30d"},
    {"name": "fake-service", "kind": "service", "simulate": "99d", "max_per": {"machine": 1}},
    {"name": "gang", "simulate": "99d", "count": 2, "gang": True, "constraints": {"zone": "a"}},
    {"name": "pod", "kind": "alloc", "resources": {"cpu": 1, "gpu": 1, "fpga": 1, "seat": 1}},
    {"name": "guest", "kind": "service", "command": "sleep 9999", "within": "pod"},
    {"name": "too-wide", "simulate": "99d", "count": 4, "resources": {"cpu": 32}},
]
EXPERIMENT = """\
cell: {snapshot: snapshot.json}
workloads: {batch: {trace: trace.csv, format: csv}}
schedulers: {batch: {replicas: 2}, service: , later: }
duration: 1m
seeds: 2
"""


class Recorder:
    def __init__(self, program, directory):
        self.program, self.directory = program, directory
        self.env = {"PATH": os.defpath, "HOME": str(directory)}
        self.env["CELLSCHED_HOME"] = str(directory / "home")

    def run(self, command, stdin=None):
        options = {"env": self.env, "cwd": self.directory, "input": stdin, **as_user(USER)}
        argv = [self.program, *command.split()]
        return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    def submit(self, *jobs):
        self.run("submit -", json.dumps([SMALL | job for job in jobs]))

    def wait_for_job(self, name, condition):
        until(lambda: condition(json.loads(self.run(f"status {name} --json"))))

    def populate_cell(self):
        self.run("quota set research production --cpu 64")
        self.run("quota weight research 2")
        self.run("quota pool seat 3")
        self.run("token create ci --team research --expires 900d")
        self.run("scheduler grant later")
        self.run("secret set key", "s3cret")
        self.run("ui --print")
        self.submit(*FINISHED_JOBS, {"name": "stopped", "command": "true", "scheduler": "none"})
        self.run("stop stopped")
        self.wait_for_job("failed-dependency", lambda job: job["ended_at"])
        self.submit(FINISHED_JOBS[0])
        web = next(job for job in ACTIVE_JOBS if job["name"] == "web")
        self.submit(web | {"env": {"VERSION": "1"}})
        self.wait_for_job("web", lambda job: job["healthy"] == 2)
        self.submit(*ACTIVE_JOBS[:-1])
        self.wait_for_job("web", lambda job: job["rollout"]["state"] == "done")
        self.wait_for_job("guest", lambda job: job["tasks"]["running"])
        self.submit(ACTIVE_JOBS[-1])
        self.wait_for_job("too-wide", lambda job: job["tasks"]["running"])
        (self.directory / "jobs.json").write_text(json.dumps([SMALL | job for job in ACTIVE_JOBS]))

    def record_results(self):
        self.run("snapshot snapshot.json")
        (self.directory / "trace.csv").write_text("submit,duration,tasks\n0,5,3\n1,5,2\n")
        (self.directory / "experiment.yaml").write_text(EXPERIMENT)
        self.run("compare experiment.yaml --out results --workers 1")
        for name in ("snapshot.json", "trace.csv"):
            (self.directory / name).rename(self.directory / "results" / name)

    def record_database(self, token):
        """With only a server running, so that nothing changes between the reads and the dump."""
        home, url = self.directory / "home", f"http://127.0.0.1:{free_port()}"
        postgres = Postgres(home / "postgres", self.directory)
        self.env["CELLSCHED_DATABASE_URL"] = postgres.url
        argv = [self.program, "server", "--listen", url.removeprefix("http://")]
        server = Process("server", argv, self.directory, self.env, USER)
        try:
            postgres.start()
            # `down` leaves no rows of these kinds.
            job = "SELECT id, '{1}' FROM job WHERE name = 'too-wide'"
            execute(postgres.url, f"INSERT INTO reservation (job_id, machine_ids) {job}")
            execute(postgres.url, "INSERT INTO collision VALUES (now(), 'batch', 'service', 1, 2)")
            values = "gen_random_uuid(), now(), 1, '[]', '[]'"
            execute(postgres.url, f"INSERT INTO log_request VALUES ({values})")
            server.start()
            until(lambda: "listening" in server.log_path.read_text())
            until(lambda: not any(row["replicas"] for row in read_api(url, token, "/schedulers")))
            values = read_visible_values(url, token, json.loads(self.run("token list --json")))
            recorded = {"token": token, "at": datetime.now(UTC).isoformat(), "values": values}
            (self.directory / "recorded.json").write_text(json.dumps(recorded, indent=1))
            server.stop()
            dump = postgres._run(
                f"{postgres._binaries}/pg_dumpall", "--dbname", postgres.url
            ).stdout
        finally:
            server.stop()
            postgres.process.stop()
        # The owner's role exists already, and only recent versions of psql know \restrict.
        skipped = "CREATE ROLE cellsched;", "\\restrict", "\\unrestrict"
        lines = [line for line in dump.split("\n") if not line.startswith(skipped)]
        (self.directory / "database.sql").write_text("\n".join(lines))
        for path in (*home.glob("postgres*"), *home.glob("logs/*")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def record(self, archive_path):
        options = "--cpu 8 --memory 16Gi --disk 1Gi --gpus 2 --resource fpga=2 --fake-machines 3"
        self.run(f"up --detach {options}")
        try:
            self.populate_cell()
            self.record_results()
            database_url = json.loads((self.directory / "home/cell.json").read_text())[
                "database_url"
            ]
            until(lambda: execute(database_url, "SELECT 1 FROM sample"))
            token = self.run("token create reader --role admin").strip()
        finally:
            self.run("down")
        self.record_database(token)
        with tarfile.open(archive_path, "w:zst", level=19) as archive:
            for name in ("home", "database.sql", "recorded.json", "jobs.json", "results"):
                archive.add(self.directory / name, name, filter=exclude_figures)


def exclude_figures(member):
    return None if member.name.endswith((".png", ".svg", ".html")) else member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="release-", dir="/tmp") as temporary_directory:
        os.chown(temporary_directory, USER.pw_uid, USER.pw_gid)
        recorder = Recorder(sys.argv[1], Path(temporary_directory))
        recorder.record(RELEASE_DIRECTORY / f"{sys.argv[2]}.tar.zst")
