"""Jobs whose image comes from a server that sends the headers and then nothing."""

import os
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from cellsched.client import UnavailableError
from tests.soak.hosts import HUB_ADDRESS
from tests.waiting import until

_IMAGE_COUNT = 6


class StalledDownloads:
    def __init__(self, stack, client):
        self._client, self._connections, self._calls = client, set(), []
        self.request_count = 0
        # In a thread, since another fault may keep the servers away until the campaign repairs it.
        self._executor = stack.enter_context(ThreadPoolExecutor(1))
        server = socketserver.ThreadingTCPServer((HUB_ADDRESS, 0), self._handle_request)
        server.daemon_threads = True
        self._url = f"http://{HUB_ADDRESS}:{stack.enter_context(server).server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    @contextmanager
    def stall(self):
        jobs = [
            {
                "name": f"download-{len(self._calls)}-{index}",
                "command": "true",
                "resources": {"cpu": "10m", "memory": "64Mi"},
                "image": {"source": f"{self._url}/{index}.tar", "sha256": os.urandom(32).hex()},
            }
            for index in range(_IMAGE_COUNT)
        ]
        self._call_in_background(lambda: self._client.submit_many(jobs))
        yield
        self._call_in_background(lambda: [self._client.stop(job["name"]) for job in jobs])

    def wait_until_cancelled(self):
        for call in self._calls:
            call.result()
        until(lambda: not self._connections, 30)

    def _call_in_background(self, call):
        def try_call():
            with suppress(UnavailableError):
                return call()

        self._calls.append(self._executor.submit(until, try_call, 300))

    def _handle_request(self, connection, *_):
        self._connections.add(connection)
        self.request_count += 1
        with suppress(OSError):
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n")
            while connection.recv(4096):
                pass
        self._connections.remove(connection)
