"""The server and agent commands enforce their HTTP and log limits."""

import socket
from urllib.parse import urlsplit

from cellsched.cellstate.settings import server_address
from tests.waiting import until


def test_server_refuses_oversized_headers(client):
    url = urlsplit(server_address()[0][0])
    request = b"GET /healthz HTTP/1.1\r\nHost: x\r\nX-Padding: ".ljust(64 << 10, b"x")
    with socket.create_connection((url.hostname, url.port), timeout=30) as connection:
        connection.sendall(request)
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_agent_deletes_logs_over_its_total(cluster):
    log_directory = cluster.directory / "logs"
    (segment := log_directory / "7/stdout.0").parent.mkdir(parents=True)
    segment.write_bytes(bytes(2 << 20))
    cluster.agent("host", f"--log-dir={log_directory}", "--log-total-size=1Mi")
    until(lambda: not segment.exists())
