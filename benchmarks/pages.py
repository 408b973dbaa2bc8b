"""Times every page of the web view on a cell of 10,000 machines and 500,000 live tasks.

`python -m benchmarks.pages [TASKS_PER_JOB]`. One job has 50,000 of the tasks, and the others have
100 each unless told otherwise.
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.request import OpenerDirector, ProxyHandler, Request, build_opener

from benchmarks.harness import cell, placement_rate, uniform
from cellsched.cellstate.settings import LocalAddress
from cellsched.cellstate.store.database import connect
from cellsched.local.control import Options

MACHINES, TASKS, LARGE_JOB_TASKS = 10_000, 500_000, 50_000
REQUESTS = 10

PAGES = [
    "/ui/",
    "/ui/?window=7d&by=memory",
    "/ui/jobs",
    "/ui/jobs?q=no-such-job",
    "/ui/jobs?show=failing",
    "/ui/jobs/job-0",
    "/ui/jobs/job-0/events",
    "/ui/jobs/job-0/tasks/0",
    "/ui/jobs/large-0",
    "/ui/jobs/large-0/events",
    "/ui/jobs/waiting",
    "/ui/machines",
    "/ui/machines?q=zone%3Dc+09",
    "/ui/machines/fake-05000",
    "/ui/schedulers",
    "/ui/schedulers?window=7d",
    "/ui/sign-in",
    "/metrics",
]

# A cell that has been up for a week, and whose schedulers have been colliding.
_AGE = """
INSERT INTO sample
SELECT moment, levels, backlogs, totals
FROM (SELECT * FROM sample ORDER BY at DESC LIMIT 1) AS last, LATERAL (
    SELECT generate_series(at - interval '2 hours', at, '5 s')
    UNION SELECT generate_series(date_trunc('hour', at) - interval '7 days', at, '5 min')
) AS past (moment)
ON CONFLICT DO NOTHING;
INSERT INTO collision (loser, winner, machine_id, claims)
SELECT 'batch', 'service', id, 1 FROM machine, generate_series(1, 10);
"""


async def _age(database_url: str) -> None:
    connection = await connect(database_url)
    await connection.execute(_AGE)
    await connection.execute("VACUUM ANALYZE")
    await connection.close()


@contextmanager
def large_cell(tasks_per_job: int = 100) -> Iterator[LocalAddress]:
    with cell(Options(fake_machines=MACHINES, passive=True)) as (client, address):
        jobs = uniform((TASKS - LARGE_JOB_TASKS) // tasks_per_job, tasks_per_job)
        placement_rate([client], uniform(1, LARGE_JOB_TASKS, name="large") + jobs, per_request=500)
        # More than any rack can hold, so that some of it waits for room.
        waiting = {"resources": {"cpu": 32}, "constraints": {"rack": "r0"}, "simulate": "1h"}
        client.submit(waiting | {"name": "waiting", "count": 100})
        asyncio.run(_age(address.database_url))
        yield address


def sign_in(address: LocalAddress) -> OpenerDirector:
    browser = build_opener(ProxyHandler({}))
    headers = {"Content-Type": "application/json", "Cellsched-Session": "none"}
    body = json.dumps({"token": address.token}).encode()
    with browser.open(Request(f"{address.url}/ui/calls/session", body, headers)) as response:
        browser.addheaders = [("Cellsched-Session", json.load(response))]
    browser.addheaders.append(("Authorization", f"Bearer {address.token}"))  # for /metrics
    return browser


def milliseconds(browser: OpenerDirector, url: str) -> float:
    began = time.perf_counter()
    with browser.open(url) as response:
        response.read()
    return (time.perf_counter() - began) * 1000


def time_pages(address: LocalAddress) -> None:
    browser = sign_in(address)
    print(f"Milliseconds: the first request, then the median and the slowest of {REQUESTS} more.")
    for page in PAGES:
        first, *rest = (milliseconds(browser, address.url + page) for _ in range(REQUESTS + 1))
        print(f"{page:32}{first:7.0f}{statistics.median(rest):7.0f}{max(rest):7.0f}", flush=True)


if __name__ == "__main__":
    with large_cell(*map(int, sys.argv[1:2])) as address:
        time_pages(address)
