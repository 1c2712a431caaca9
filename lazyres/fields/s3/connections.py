"""Keep-alive connections for the one exchange that matters: a GET answered with a known length.

`http.client` spends more time parsing an answer's headers than the tuned path spends in all.
"""

from __future__ import annotations

import mmap
import selectors
import socket
import ssl
import struct
import sys
import time
from typing import NamedTuple

# Most samples fit, headers included, and then take one copy. Untouched pages cost no memory.
_BUFFER = 1 << 20
# Servers hang up on idle connections. One used this recently is not worth checking.
_FRESH_SECONDS = 1.0


class Answer(NamedTuple):
    status: int
    etag: str | None
    content_range: str | None
    body: bytes


class UnusualAnswer(Exception):
    """Valid HTTP, perhaps, but not the kind that this module reads."""


class _Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.buffer = memoryview(mmap.mmap(-1, _BUFFER, access=mmap.ACCESS_COPY))
        self.used_at = 0.0

    def is_stale(self) -> bool:
        if time.monotonic() - self.used_at < _FRESH_SECONDS:
            return False
        with selectors.PollSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(0))

    def receive(self, into: memoryview) -> int:
        if count := self.socket.recv_into(into):
            return count
        raise ConnectionResetError("the server closed the connection")

    def exchange(self, request: bytes) -> tuple[Answer, bool]:
        """Returns the answer, and whether the connection may be used again."""
        self.socket.sendall(request)
        buffer, filled, end = self.buffer, 0, -1
        while end < 0:
            if filled == _BUFFER:
                raise UnusualAnswer
            filled += self.receive(buffer[filled:])
            end = buffer.obj.find(b"\r\n\r\n", 0, filled)  # type: ignore[attr-defined]
        status_line, *lines = str(buffer[:end], "latin-1").split("\r\n")
        headers = {n.lower(): v.strip() for n, _, v in [line.partition(":") for line in lines]}
        status, length = status_line[9:12], headers.get("content-length", "")
        known = status.isdecimal() and length.isdecimal() and "transfer-encoding" not in headers
        start = end + 4
        if not known or not status_line.startswith("HTTP/1.") or filled > start + int(length):
            raise UnusualAnswer
        stop = start + int(length)
        if stop > _BUFFER:
            buffer = memoryview(bytearray(stop))
            buffer[:filled] = self.buffer[:filled]
        while filled < stop:
            filled += self.receive(buffer[filled:stop])
        body = bytes(buffer[start:stop])
        reusable = status_line[7] == "1" and headers.get("connection", "").lower() != "close"
        return Answer(
            int(status), headers.get("etag"), headers.get("content-range"), body
        ), reusable


def _set_timeout(sock: socket.socket, seconds: float | None) -> None:
    """Leave the timeout to the kernel where that works: not under TLS or gevent.

    Python's own polls before each call. That gives up the GIL twice, and with dozens of threads
    each time is a context switch.
    """
    if seconds and type(sock).__module__ == "socket" and sys.platform == "linux":
        interval = struct.pack("ll", *divmod(max(int(seconds * 1e6), 1), 1_000_000))
        sock.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            sock.setsockopt(socket.SOL_SOCKET, option, interval)
    else:
        sock.settimeout(seconds)


class Connections:
    """As many connections to one server as have been in use at once. Thread-safe."""

    def __init__(
        self,
        address: tuple[str, int],
        tls: ssl.SSLContext | None,
        connect_timeout: float | None,
        read_timeout: float | None,
    ) -> None:
        self._address, self._tls = address, tls
        self._connect_timeout, self._read_timeout = connect_timeout, read_timeout
        self._idle: list[_Connection] = []
        self._closed = False

    def exchange(self, request: bytes) -> Answer:
        connection, reusable = self._take(), False
        try:
            answer, reusable = connection.exchange(request)
            return answer
        finally:
            if reusable and not self._closed:
                connection.used_at = time.monotonic()
                self._idle.append(connection)
            else:
                connection.socket.close()

    def close(self) -> None:
        self._closed = True
        while connection := self._pop():
            connection.socket.close()

    def _pop(self) -> _Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _take(self) -> _Connection:
        while connection := self._pop():
            if not connection.is_stale():
                return connection
            connection.socket.close()
        sock = socket.create_connection(self._address, self._connect_timeout)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls is not None:
                sock = self._tls.wrap_socket(sock, server_hostname=self._address[0])
            _set_timeout(sock, self._read_timeout)
        except BaseException:
            sock.close()
            raise
        return _Connection(sock)
