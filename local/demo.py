"""`cellsched demo`: real jobs on this host, then schedulers racing over fake machines."""

import http.client
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from cellsched.cellstate.errors import CellError
from cellsched.cellstate.views import Invariant, SchedulerStats
from cellsched.client import Client
from cellsched.local.control import Options, throwaway_cell
from cellsched.local.process import CELLSCHED, Process

FAKE_MACHINES = 1000
_RACERS = ("batch", "service", "random-fit")
_JOBS_PER_RACER = 120
_TASKS_PER_JOB = 25
_PATIENCE_SECONDS = 120

_WEB_SERVER = """
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

class Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nhello from a service")

server = TCPServer(("127.0.0.1", 0), Hello)
print(server.server_address[1])
server.serve_forever()
"""
_HOG = "import time; hoard = b'x' * (256 << 20); time.sleep(60)"

Say = Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    enforcement: str
    service_answer: str
    batch_output: list[str]
    hog_reason: str | None
    race_tasks: int
    race_seconds: float
    stats: list[SchedulerStats]
    invariants: list[Invariant]


def run_demo(say: Say) -> Outcome:
    say(f"Starting a throwaway cell: PostgreSQL, this host and {FAKE_MACHINES:,} fake machines.")
    with ExitStack() as stack:
        home, address = stack.enter_context(throwaway_cell(Options(fake_machines=FAKE_MACHINES)))
        env = os.environ | {"CELLSCHED_DATABASE_URL": address.database_url}
        for policy in ("random-fit", "batch"):
            extra = Process(
                f"extra-{policy}", [*CELLSCHED, "scheduler", "run", policy], home.logs, env
            )
            stack.callback(extra.stop)
            extra.start()
        client = stack.enter_context(Client(address.url, address.token))
        enforcement = client.machines()[0].labels["enforcement"]
        answer, output, reason = (
            _service(client, say),
            _batch(client, say),
            _hog(client, say, enforcement),
        )
        tasks, seconds, stats = _race(client, say)
        return Outcome(enforcement, answer, output, reason, tasks, seconds, stats, client.check())


def _until(has_started: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not has_started():
        if time.monotonic() > deadline:
            raise CellError(f"The demo's {what} did not start. Try again on a quieter host.")
        time.sleep(0.05)


def _service(client: Client, say: Say) -> str:
    say("\n1. A service: a real web server, placed by the service scheduler.")
    command, resources = [sys.executable, "-c", _WEB_SERVER], {"cpu": 0.25, "memory": "128Mi"}
    client.submit({"name": "web", "kind": "service", "command": command, "resources": resources})
    _until(lambda: any(client.logs("web")), "web server")
    first_words = next(client.logs("web")).data.decode(errors="replace").strip()
    if not first_words.isdigit():
        raise CellError(f"The demo's web server did not start: {first_words}")
    with closing(http.client.HTTPConnection("127.0.0.1", int(first_words), timeout=10)) as web:
        web.request("GET", "/")
        answer = web.getresponse().read().decode()
    say(f"   GET http://127.0.0.1:{first_words}/ -> {answer}")
    return answer


def _batch(client: Client, say: Say) -> list[str]:
    say("\n2. A batch job of three tasks, placed by the batch scheduler.")
    command = (
        "echo $CELLSCHED_TASK_INDEX squared is $((CELLSCHED_TASK_INDEX * CELLSCHED_TASK_INDEX))"
    )
    resources = {"cpu": 0.25, "memory": "32Mi"}
    client.submit({"name": "squares", "count": 3, "command": command, "resources": resources})
    client.wait("squares", timeout=_PATIENCE_SECONDS)
    lines = [output.data.decode().strip() for output in client.logs("squares")]
    for index, line in enumerate(lines):
        say(f"   [{index}] {line}")
    return lines


def _hog(client: Client, say: Say, enforcement: str) -> str | None:
    say(f"\n3. A task that asks for 64Mi and takes 256Mi. Limits here: {enforcement}.")
    resources = {"cpu": 0.5, "memory": "64Mi"}
    client.submit({"name": "hog", "command": [sys.executable, "-c", _HOG], "resources": resources})
    client.wait("hog", timeout=_PATIENCE_SECONDS)
    (attempt,) = client.tasks("hog")
    say(f"   {attempt.state}, reason {attempt.reason}: {attempt.message}")
    return attempt.reason


def _race(client: Client, say: Say) -> tuple[int, float, list[SchedulerStats]]:
    jobs = [
        {
            "name": f"{scheduler}-{number}",
            "scheduler": scheduler,
            "simulate": "1s",
            "count": _TASKS_PER_JOB,
            "resources": {"cpu": (4, 8, 16)[number % 3], "memory": "16Gi"},
        }
        for number in range(_JOBS_PER_RACER)
        for scheduler in _RACERS
    ]
    tasks = len(jobs) * _TASKS_PER_JOB
    say(f"\n4. A race: {tasks:,} one-second tasks, more than the fake machines hold at once.")
    say("   Each scheduler (batch has two replicas) plans alone; PostgreSQL decides who wins.")
    _until(lambda: sum(each.replicas for each in client.schedulers()) > len(_RACERS), "schedulers")
    began = time.monotonic()
    for submitted in client.submit_many(jobs):
        client.wait(submitted.name, timeout=_PATIENCE_SECONDS)
    seconds = time.monotonic() - began
    say(f"   All finished after {seconds:.1f} s.\n")
    return tasks, seconds, client.stats(since_seconds=seconds + 0.05)
