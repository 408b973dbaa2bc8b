"""Limits on HTTP connections. They apply before any token is read, and uvicorn sets none."""

import asyncio
import resource
import socket
from collections import OrderedDict
from typing import ClassVar, override

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_BYTES_MAX = 64 << 10
PIPELINED_REQUESTS_MAX = 16
CONNECTIONS_MAX = 20_000
STALL_TIMEOUT_SECONDS = 60
_PROGRESS_BYTES_MIN = 64 << 10
_CHECKS_PER_TIMEOUT = 12
_HEADER_ERROR = b'{"error":"The request line and headers exceed %dKi."}' % (HEADER_BYTES_MAX >> 10)
_HEADER_RESPONSE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
) % (len(_HEADER_ERROR), _HEADER_ERROR)


class BoundedHttpProtocol(HttpToolsProtocol):
    _open_connections: ClassVar[OrderedDict[BoundedHttpProtocol, None]] = OrderedDict()
    """Least recently answered first. An agent's connection leaves it when it is upgraded."""

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes = self._body_bytes = self._unsent_bytes = self._stalled_checks = 0
        self._schedule_check()
        self._open_connections[self] = None
        # Half of the file descriptors are left for agents and the database.
        file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._open_connections) > min(CONNECTIONS_MAX, file_limit // 2):
            next(each for each in self._open_connections if each._is_waiting_for_client())._abort()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_tracking()
        super().connection_lost(exc)

    @override
    def handle_websocket_upgrade(self) -> None:
        self._stop_tracking()
        # Closing a WebSocket waits until its peer has read everything, which may be never.
        self.transport.get_extra_info("socket").setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_TIMEOUT_SECONDS * 1000
        )
        super().handle_websocket_upgrade()

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        """Counts the bytes since the parser last made progress, so trailers are bounded too."""
        while data and self in self._open_connections and not self.transport.is_closing():
            size = HEADER_BYTES_MAX - self._header_bytes
            part, data = data[:size], data[size:]
            self._header_bytes += len(part)
            super().data_received(part)
            if len(self.pipeline) > PIPELINED_REQUESTS_MAX:
                self._abort()
            elif self._header_bytes >= HEADER_BYTES_MAX:
                self.transport.write(_HEADER_RESPONSE)
                self.transport.close()

    @override
    def on_headers_complete(self) -> None:
        self._header_bytes = self._stalled_checks = 0
        super().on_headers_complete()

    @override
    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self.cycle and not self.cycle.response_complete:  # or the body is being discarded
            self._body_bytes += len(body)
            if self._body_bytes >= _PROGRESS_BYTES_MIN:
                self._body_bytes = self._stalled_checks = 0
        super().on_body(body)

    @override
    def on_response_complete(self) -> None:
        self._stalled_checks = 0
        if self in self._open_connections:
            self._open_connections.move_to_end(self)
        super().on_response_complete()

    @override
    def resume_writing(self) -> None:
        self._stalled_checks = 0
        super().resume_writing()

    def _is_waiting_for_client(self) -> bool:
        cycle, flow = self.cycle, self.flow
        if cycle is None or cycle.response_complete or flow.write_paused:
            return True
        return cycle.more_body and not (flow.read_paused or cycle.waiting_for_100_continue)

    def _schedule_check(self) -> None:
        interval_seconds = STALL_TIMEOUT_SECONDS / _CHECKS_PER_TIMEOUT
        self._timer = self.loop.call_later(interval_seconds, self._check_progress)

    def _check_progress(self) -> None:
        previous_unsent_bytes = self._unsent_bytes
        self._unsent_bytes = self.transport.get_write_buffer_size()
        is_stalled = self._is_waiting_for_client() and self._unsent_bytes >= previous_unsent_bytes
        self._stalled_checks = self._stalled_checks + 1 if is_stalled else 0
        if self._stalled_checks > _CHECKS_PER_TIMEOUT:
            self._abort()
        else:
            self._schedule_check()

    def _abort(self) -> None:
        self._stop_tracking()
        self.transport.abort()  # close() would wait for the client to read

    def _stop_tracking(self) -> None:
        self._timer.cancel()
        self._open_connections.pop(self, None)
