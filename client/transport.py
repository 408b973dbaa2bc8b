"""JSON over HTTP, with a kept-alive connection for each thread, and answers turned into views."""

import http.client
import itertools
import json
import os
import re
import select
import ssl
import threading
import time
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from urllib.parse import urlencode, urlsplit

import msgspec

from cellsched.cellstate.errors import (
    AccessError,
    CellError,
    InputError,
    NotFoundError,
    UnavailableError,
)
from cellsched.cellstate.names import checked_name
from cellsched.cellstate.settings import Locate
from cellsched.cellstate.sockets import explain_failure, trusted_authorities
from cellsched.client.encoding import encode_body
from cellsched.client.http_proxy import HttpProxy, find_proxy

_TIMEOUT_SECONDS = 150
_CONNECT_SECONDS = 10.0
_PROBE_SECONDS = 2.0
_RETRY_DELAY_SECONDS_MAX = 0.5
_RETRIED_STATUSES = 408, 429, 502, 503, 504
_TUNNEL_OUTAGE = re.compile(r"Tunnel connection failed: (429|50[234])")
"""http.client reports a proxy's response to CONNECT only as text."""
_ERRORS = {
    401: AccessError,
    403: AccessError,
    404: NotFoundError,
    413: InputError,
    422: InputError,
    431: InputError,
    **dict.fromkeys(_RETRIED_STATUSES, UnavailableError),
}


class Transport:
    def __init__(self, locate: Locate, team: str | None, retry_seconds: float) -> None:
        self._locate, self._retry_seconds = locate, retry_seconds
        self._connections: dict[tuple[int, int], tuple[str, http.client.HTTPConnection]] = {}
        self._headers = {"Cellsched-Team": checked_name(team, "CELLSCHED_TEAM")} if team else {}
        self._urls, self._token = locate()
        self._turn = 0

    @property
    def url(self) -> str:
        return self._urls[self._turn % len(self._urls)]

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1][1].close()

    __del__ = close  # the manual's examples do not close their client

    def call[Record](
        self,
        response_type: type[Record],
        method: str,
        path: str,
        body: object = None,
        **query: object,
    ) -> Record:
        """Retries through a short outage. The idempotency key makes a resent request harmless."""
        parameters = {key: value for key, value in query.items() if value is not None}
        target = f"/v1{path}?{urlencode(parameters, doseq=True)}" if parameters else f"/v1{path}"
        headers, payload = dict(self._headers), None
        if body is not None:
            headers |= {"Content-Type": "application/json", "Idempotency-Key": os.urandom(16).hex()}
            payload = encode_body(body)

        # Only the delays count, since a request may itself wait for a long migration.
        waited_seconds, was_sent = 0.0, False
        for attempt_number in itertools.count(1):
            url, connection = self._connection()
            retry_after_seconds = 0.0
            headers["Authorization"] = f"Bearer {self._token}"
            try:
                self._connect(url, connection)
                was_sent = True
                connection.request(method, urlsplit(url).path + target, payload, headers)
                if len(self._urls) > 1:
                    _await_answer(url, connection)
                response = connection.getresponse()
                content = response.read()
            except (OSError, http.client.HTTPException) as cause:
                error: CellError = self._unreachable(cause, was_sent and method != "GET")
                is_transient = (
                    isinstance(cause, ConnectionError)
                    or (was_sent and not isinstance(cause, TimeoutError))
                    or bool(_TUNNEL_OUTAGE.match(str(cause)))
                )
            except BaseException:
                connection.close()  # it may be midway through an answer
                raise
            else:
                if response.status == 200:
                    return self._decode(content, response_type)
                error = self._decode_error(response.status, content)
                if response.status not in _RETRIED_STATUSES:
                    raise error
                # Without the header, a 503 is about one machine, and the caller decides.
                is_transient = response.status != 503 or "Retry-After" in response.headers
                retry_after_seconds = _parse_retry_after(response.getheader("Retry-After", ""))
            connection.close()
            self._turn += url == self.url  # unless another thread has moved on already
            if attempt_number % len(self._urls) == 0:
                remaining_seconds = self._retry_seconds - waited_seconds
                if not is_transient or remaining_seconds <= 0:
                    break
                if retry_after_seconds > remaining_seconds:
                    break
                backoff_seconds = min(waited_seconds + 0.02, _RETRY_DELAY_SECONDS_MAX)
                time.sleep(delay_seconds := max(backoff_seconds, retry_after_seconds))
                waited_seconds += delay_seconds
        if isinstance(error, UnavailableError):
            error.retry_after_seconds = retry_after_seconds
        raise error

    def _connect(self, url: str, connection: http.client.HTTPConnection) -> None:
        if connection.sock is None:
            connection.connect()
            if len(self._urls) > 1:  # this also takes in the tickets of TLS 1.3
                _probe(url, connection)
            connection.sock.settimeout(_TIMEOUT_SECONDS)  # type: ignore[attr-defined]

    def _connection(self) -> tuple[str, http.client.HTTPConnection]:
        owner = os.getpid(), threading.get_ident()
        if owner not in self._connections or self._connections[owner][1].sock is None:
            self._urls, self._token = self._locate()
            patience = _PROBE_SECONDS if len(self._urls) > 1 else _CONNECT_SECONDS
            self._connections[owner] = (url := self.url), _connection_to(url, patience)
        return self._connections[owner]

    def _decode[Record](self, content: bytes, response_type: type[Record]) -> Record:
        try:
            return msgspec.json.decode(content, type=response_type, strict=False)
        except msgspec.ValidationError as error:
            raise CellError(
                f"Cannot decode the response from {self.url}: {error}. "
                "Install the server's version of cellsched, or correct CELLSCHED_URL."
            ) from None
        except msgspec.DecodeError:
            raise self._decode_error(200, b"") from None

    def _decode_error(self, status: int, content: bytes) -> CellError:
        try:
            message = json.loads(content)["error"]
        except ValueError, KeyError, TypeError:
            message = (
                f"{self.url} gave an answer that is not cellsched's (HTTP {status}). "
                "Check CELLSCHED_URL, and the server's log."
            )
            if status in (*_RETRIED_STATUSES, 407):
                reason = http.client.responses[status]
                message = f"A proxy in front of {self.url} answered HTTP {status} ({reason})."
        return _ERRORS.get(status, CellError)(message)

    def _unreachable(self, error: Exception, may_have_landed: bool) -> UnavailableError:
        cause = explain_failure(error)
        doubt = " The request may have landed: see `cellsched jobs`." if may_have_landed else ""
        route, advice = "", " Start it, or correct CELLSCHED_URL."
        if proxy := find_proxy(self.url):
            route = f" through the proxy {proxy.host}:{proxy.port}"
            advice = " Check both, or add the server to no_proxy."
        if isinstance(error, ssl.SSLCertVerificationError):
            advice = ""
        return UnavailableError(
            f"Cannot reach the server at {' or '.join(self._urls)}{route}: {cause}.{advice}{doubt}"
        )


class _ProxiedConnection(http.client.HTTPConnection):
    """Plain HTTP through a proxy, which takes absolute URLs. Most allow CONNECT only for TLS."""

    def __init__(self, server: str, proxy: HttpProxy, timeout: float) -> None:
        super().__init__(proxy.host, proxy.port, timeout)
        self._server, self._proxy = server, proxy

    def putrequest(self, method: str, url: str, *flags: bool, **named_flags: bool) -> None:
        super().putrequest(method, f"http://{self._server}{url}", *flags, **named_flags)
        for name, value in self._proxy.headers.items():
            self.putheader(name, value)


def _connection_to(url: str, timeout: float) -> http.client.HTTPConnection:
    try:
        host, proxy = urlsplit(url).netloc, find_proxy(url)
        if not url.startswith("https"):
            if proxy:
                return _ProxiedConnection(host, proxy, timeout)
            return http.client.HTTPConnection(host, timeout=timeout)
        address = (proxy.host, proxy.port) if proxy else (host, None)
        connection = http.client.HTTPSConnection(
            *address, timeout=timeout, context=trusted_authorities()
        )
        if proxy:
            connection.set_tunnel(host, headers=proxy.headers)
        return connection
    except (http.client.InvalidURL, ValueError) as error:
        raise InputError(f"CELLSCHED_URL is wrong: {error}. Correct it.") from None


def _await_answer(url: str, connection: http.client.HTTPConnection) -> None:
    """A slow answer and a frozen server look alike, so meanwhile ask it something easy."""
    (poller := select.poll()).register(connection.sock, select.POLLIN)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not poller.poll(1000 * _PROBE_SECONDS) and time.monotonic() < deadline:
        with closing(_connection_to(url, _PROBE_SECONDS)) as probe:
            _probe(url, probe)


def _probe(url: str, connection: http.client.HTTPConnection) -> None:
    connection.request("GET", f"{urlsplit(url).path}/healthz")
    response = connection.getresponse()
    response.read()
    if response.status != 200 or response.will_close:
        raise ConnectionError(f"HTTP {response.status}")


def _parse_retry_after(value: str) -> float:
    """In seconds, from either of the header's forms. 0 if it is absent or malformed."""
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return 0
