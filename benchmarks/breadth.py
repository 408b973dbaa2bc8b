"""Times each feature at a usual size and at ten times that. No ratio should pass 10 by much."""

import http.client
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import dns.message
import dns.query

from benchmarks.harness import Job, cell, uniform, until
from cellsched.cellstate.settings import LocalAddress
from cellsched.client import Client
from cellsched.lab.traces import read_trace
from cellsched.local.control import Options

PROGRAM = str(Path(sys.executable).with_name("cellsched"))
EXAMPLES = Path(__file__).parents[1] / "examples"


class Round:
    """One cell, with every size multiplied by `times`."""

    def __init__(self, client: Client, address: LocalAddress, folder: Path, times: int) -> None:
        self.client, self.address, self.folder, self.times = client, address, folder, times
        self.seconds: dict[str, float] = {}
        self.env = os.environ | {
            "CELLSCHED_URL": address.url,
            "CELLSCHED_TOKEN": address.token,
            "CELLSCHED_DATABASE_URL": address.database_url,
        }

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - began

    def command(self, name: str, *arguments: object) -> None:
        argv = [PROGRAM, *map(str, arguments)]
        with self.timing(f"CLI: {name}"):
            subprocess.run(argv, env=self.env, check=True, capture_output=True)

    @contextmanager
    def background(self, *arguments: str) -> Iterator[subprocess.Popen[str]]:
        argv = [PROGRAM, *arguments]
        pipes = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen(
            argv, env=self.env, stdout=pipes[0], stderr=pipes[1], text=True
        ) as it:
            yield it
            it.terminate()

    def settle(self) -> None:
        until(lambda: not any(each.waiting_jobs for each in self.client.schedulers()))

    def many_jobs(self) -> None:
        jobs = uniform(700 * self.times, 3, labels={"batch": "a"}, env={"A": "b"})
        lines = ("".join(f"{key}: {json.dumps(job[key])}\n" for key in job) for job in jobs)
        (path := self.folder / "jobs.yaml").write_text("---\n".join(lines))
        self.command("validate 700 jobs", "validate", path)
        self.command("submit 700 jobs", "submit", path)
        self.settle()
        self.command("jobs, 700", "jobs", "--limit", 100_000)
        self.command("stop 700 jobs by label", "stop", "--label", "batch=a")

    def large_job(self) -> None:
        self.client.submit(uniform(1, 7000 * self.times, name="large")[0])
        until(lambda: self.client.status("large-0").tasks.running == 7000 * self.times)
        with self.timing("Python: tasks, 7,000"):
            self.client.tasks("large-0")
        for words in ("tasks large-0", "status large-0", "events", "machines", "stats", "check"):
            self.command(f"{words.split()[0]}, with 7,000 tasks on 300 machines", *words.split())
        self.command("snapshot of the same", "snapshot", self.folder / "cell.json")
        with self.timing("Python: stop 7,000 tasks, and wait"):
            self.client.wait(self.client.stop("large-0").name)

    def pipelines(self) -> None:
        steps = uniform(300 * self.times, 1, name="step", simulate="0s")
        last: Job = {"name": "last", "simulate": "0s", "after": [step["name"] for step in steps]}
        with self.timing("Python: a job after 300 others, to its end"):
            self.client.submit_many([*steps, last])
            self.client.wait("last")
        chain = uniform(10 * self.times, 1, name="link", simulate="0s")
        for before, link in pairwise(chain):
            link["after"] = before["name"]
        with self.timing("Python: a chain of 10 jobs, to its end"):
            self.client.wait(self.client.submit_many(chain)[-1].name)

    def services(self) -> None:
        pace = {"settle": "0s", "linger": "0s"}
        [job] = uniform(1, count := 70 * self.times, "service", "web", ports=["http"], update=pace)
        self.client.submit(job)
        until(lambda: self.client.status("web-0").healthy == count)
        with self.timing("Python: update a service of 70"):
            self.client.submit(job | {"env": {"V": 2}})
            until(lambda: getattr(self.client.status("web-0").rollout, "state", "") == "done")
        host, port = self.address.dns.split(":")
        with self.timing("DNS: 300 questions"):
            for index in range(300 * self.times):
                question = dns.message.make_query(f"{index % count}.web-0.default.cell", "SRV")
                dns.query.udp(question, host, 5, int(port))

    def real_tasks(self) -> None:
        self.command(
            "run, printing 3 MB", "run", "--", "head", "-c", 3 * 10**6 * self.times, "/dev/zero"
        )
        small = "--cpu", "0.1", "--memory", "16Mi"
        self.command("run, 30 tasks", "run", *small, "--count", 30 * self.times, "--", "echo", "hi")
        self.command("submit --wait for a service", "submit", EXAMPLES / "web.yaml", "--wait")
        with self.background("proxy", "web") as proxy:
            assert proxy.stdout
            address = proxy.stdout.readline().strip()
            with self.timing("proxy: 100 connections"):
                for _ in range(100 * self.times):
                    (connection := http.client.HTTPConnection(address)).request("GET", "/")
                    connection.getresponse().read()

    def plug_in(self) -> None:
        with self.background("scheduler", "run", f"{EXAMPLES}/emptiest.py:Emptiest"):
            until(lambda: "emptiest" in str(self.client.schedulers()))
            with self.timing("score plug-in: 2,000 tasks on 300 machines"):
                self.client.submit_many(uniform(20 * self.times, 100, scheduler="emptiest"))
                self.settle()

    def lab(self) -> None:
        rng, rows = random.Random(self.times), range(20_000 * self.times)
        traces = {
            "csv": ["submit,duration,tasks", *(f"{n},{rng.randint(1, 999)},2" for n in rows)],
            "swf": [f"{n} {n} 0 {rng.randint(1, 999)} 2 -1 -1 2 999" + " 1" * 9 for n in rows],
        }
        for kind, lines in traces.items():
            (path := self.folder / f"trace.{kind}").write_text("\n".join(lines))
            with self.timing(f"lab: read 20,000 lines of {kind}"):
                read_trace(path, kind)
        options = "--seeds", 1, "--workers", 1, "--duration", f"{5 * self.times}m"
        self.command("compare, 5 simulated minutes", "compare", *options)


def measure(times: int) -> dict[str, float]:
    options = Options(cpu_millis=8000, fake_machines=300 * times)
    with cell(options) as (client, address), tempfile.TemporaryDirectory() as folder:
        it = Round(client, address, Path(folder), times)
        parts: list[Callable[[], None]] = [it.many_jobs, it.large_job, it.pipelines, it.services]
        for each in (*parts, it.real_tasks, it.plug_in, it.lab):
            each()
        return it.seconds


if __name__ == "__main__":
    usual, tenfold = measure(1), measure(10)
    print(f"{'Seconds, one run each':56}{'usual':>8}{'ten times':>11}{'ratio':>7}")
    for name, seconds in usual.items():
        print(f"{name:56}{seconds:8.2f}{tenfold[name]:11.2f}{tenfold[name] / seconds:7.1f}")
