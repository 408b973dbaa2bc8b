"""The client among proxies and certificates, and the values that it encodes."""

import json
import ssl
import subprocess
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from cellsched.cellstate.sockets import trusted_authorities
from cellsched.client import Client, InputError, UnavailableError, transport
from tests.commands import cellsched
lazy from cellsched.client.http_proxy import find_proxy


@pytest.fixture
def peer(monkeypatch):
    """An HTTP server on loopback that gives `responses` in order, and then an empty list."""
    peer = SimpleNamespace(responses=[], requests=[], delays=[])

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            peer.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
            status, headers = peer.responses.pop(0) if peer.responses else (200, {})
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"[]")

        do_GET = do_POST = do_CONNECT = respond  # noqa: N815

    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    clock = SimpleNamespace(sleep=peer.delays.append, time=lambda: 0)
    monkeypatch.setattr(transport, "time", clock)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as peer.server:
        peer.address = f"127.0.0.1:{peer.server.server_port}"
        peer.client = Client(f"http://{peer.address}", "token")
        threading.Thread(target=peer.server.serve_forever, args=(0.01,)).start()
        yield peer
        peer.server.shutdown()


@pytest.mark.parametrize("status", [408, 429, 502, 504])
def test_a_transient_status_is_retried_with_the_same_idempotency_key(peer, status):
    peer.responses = [(status, {})] * 2
    assert peer.client.submit_many([]) == []
    assert len(peer.requests) == 3
    assert len({request.headers["Idempotency-Key"] for request in peer.requests}) == 1


@pytest.mark.parametrize("retry_after", ["3", "Thu, 01 Jan 1970 00:00:03 GMT"])
def test_retry_after_sets_the_delay_within_retry_seconds(peer, retry_after):
    peer.responses = [(429, {"Retry-After": retry_after})] * 2
    with pytest.raises(UnavailableError, match="HTTP 429"):
        peer.client.jobs()
    assert (peer.delays, len(peer.requests)) == ([3], 2)


def test_the_server_sends_retry_after_with_429(cluster):
    cluster.server("--rate-limit=1")
    client = cluster.connect(retry_seconds=0)
    with pytest.raises(UnavailableError, match="1 requests a second") as error:
        [client.jobs() for _ in range(1000)]
    assert error.value.retry_after_seconds == 1


def test_http_goes_through_the_proxy(peer, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://user:p%40ss@{peer.address}")
    assert Client("http://cell.invalid:7460", "token").machines() == []
    [request] = peer.requests
    assert request.path == "http://cell.invalid:7460/v1/machines"
    assert request.headers["Host"] == "cell.invalid:7460"
    assert request.headers["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"


def test_https_is_tunnelled_and_the_proxy_never_sees_the_token(peer, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", peer.address)
    peer.responses = [(502, {}), (403, {})]
    with pytest.raises(UnavailableError, match=f"through the proxy {peer.address}.* 403"):
        Client("https://cell.invalid:7460", "token").machines()
    assert [request.path for request in peer.requests] == ["cell.invalid:7460"] * 2
    assert "Authorization" not in peer.requests[0].headers


@pytest.mark.parametrize(
    "host", ["127.0.0.2", "localhost", "[::1]", "a.internal.invalid", "192.0.2.7"]
)
def test_loopback_and_no_proxy_hosts_are_not_proxied(peer, monkeypatch, host):
    monkeypatch.setenv("all_proxy", peer.address)
    monkeypatch.setenv("no_proxy", ".internal.invalid, 192.0.2.0/24")
    assert find_proxy(f"http://{host}:7460") is None
    assert find_proxy("http://other.invalid").port == peer.server.server_port


@pytest.mark.integration
def test_a_ca_without_key_usage_is_named_as_the_cause(peer, tmp_path, monkeypatch, request):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        "-subj /CN=ca -keyout ca.pem -out ca.pem",
        "-subj /CN=cell -keyout cell.pem -out cell.pem -CA ca.pem -CAkey ca.pem"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        argv = f"{command} {arguments}".split()
        subprocess.run(argv, cwd=tmp_path, check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "cell.pem")
    peer.server.get_request = lambda: (
        context.wrap_socket(peer.server.socket.accept()[0], server_side=True),
        None,
    )
    monkeypatch.setenv("CELLSCHED_CA_CERT", str(tmp_path / "ca.pem"))
    trusted_authorities.cache_clear()
    request.addfinalizer(trusted_authorities.cache_clear)
    with pytest.raises(UnavailableError, match=r"key usage.*keyUsage=keyCertSign") as error:
        Client(f"https://{peer.address}", "token").machines()
    assert "CELLSCHED_CA_CERT" not in str(error.value)


def test_numpy_values_and_timedeltas_are_accepted(peer):
    job = {
        "count": np.int64(3),
        "gang": np.True_,
        "resources": {"cpu": np.float32(0.1)},
        "timeout": timedelta(minutes=10),
        "grace": np.timedelta64(1500, "ms"),
        "hints": {np.int64(1): np.arange(2)},
    }
    peer.client.submit_many([job])
    assert json.loads(peer.requests[0].body) == [
        {
            "count": 3,
            "gang": True,
            "resources": {"cpu": 0.1},
            "timeout": "600s",
            "grace": "1.5s",
            "hints": {"1": [0, 1]},
        }
    ]


@pytest.mark.parametrize("value", [object(), np.float32("nan"), "\udcff"], ids=range(3))
def test_a_value_that_json_cannot_hold_is_refused_by_its_key(peer, value):
    with pytest.raises(InputError, match=r"Job 2: 'hints\.seeds\.1' "):
        peer.client.submit_many([{}, {"hints": {"seeds": [1, value]}}])


@pytest.mark.parametrize("selector", ["portless", "--label=has=none"])
def test_proxy_refuses_a_job_without_ports(client, selector):
    client.submit({"name": "portless", "simulate": "1h", "labels": {"has": "none"}})
    result = cellsched("proxy", selector, code=2, timeout=30)
    assert 'Job "portless" has no port' in result.stderr
