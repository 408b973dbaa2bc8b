"""One team's clients, which send requests as fast as the servers answer and ignore Retry-After.

It speaks HTTP itself, so that its own CPU use takes little from the cell on the same host.
"""

import asyncio
import itertools
import json
import os
import random
import re
from contextlib import suppress
from urllib.parse import urlsplit

import uvloop

from cellsched.cellstate.sockets import trusted_authorities

CONNECTION_COUNT = 200
_JOB_COUNT = 1000
_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


def encode_request(method, path, body=None):
    payload = json.dumps(body) if body else ""
    return (
        f"{method} /v1{path} HTTP/1.1\r\nHost: cell\r\nContent-Length: {len(payload)}\r\n"
        f"Authorization: Bearer {os.environ['CELLSCHED_TOKEN']}\r\n\r\n{payload}"
    ).encode()


def generate_requests(rng):
    """The jobs fit no machine, so that they load the schedulers but take no capacity."""
    for index in range(_JOB_COUNT):
        name, other_name = f"flood-{index}", f"flood-{rng.randint(0, index // 2)}"
        job = {"name": name, "command": "true", "constraints": {"zone": "absent"}}
        yield encode_request("POST", "/jobs?replace=true", [job])
        yield encode_request("GET", f"/jobs/{other_name}")
        paths = "/jobs", "/machines", "/events", "/schedulers", "/check", f"/jobs/{other_name}/why"
        yield encode_request("GET", rng.choice(paths))


async def send_requests(url, context, requests):
    while True:
        with suppress(OSError, EOFError):
            reader, writer = await asyncio.open_connection(url.hostname, url.port, ssl=context)
            try:
                for request in requests:
                    writer.write(request)
                    headers = await reader.readuntil(b"\r\n\r\n")
                    await reader.readexactly(int(_CONTENT_LENGTH.search(headers)[1]))
                    print(headers[9:12].decode(), flush=True)
            finally:
                writer.close()
        await asyncio.sleep(0.1)


async def main():
    urls = itertools.cycle(map(urlsplit, os.environ["CELLSCHED_URL"].split(",")))
    requests = itertools.cycle(generate_requests(random.Random(0)))
    context = trusted_authorities()
    await asyncio.gather(
        *(send_requests(next(urls), context, requests) for _ in range(CONNECTION_COUNT))
    )


if __name__ == "__main__":
    uvloop.run(main())
