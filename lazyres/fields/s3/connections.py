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
from collections.abc import Mapping

# Most samples fit, headers included, and then take one copy. Untouched pages cost no memory.
_BUFFER = 1 << 20
# Servers hang up on idle connections. One used this recently is not worth checking.
_FRESH_SECONDS = 1.0


class UnusualAnswer(Exception):
    """Valid HTTP, perhaps, but not the kind that this module reads."""


def encode_get(path: str, headers: Mapping[str, str]) -> bytes:
    lines = [f"GET {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    if not "".join(lines).isprintable():
        raise ValueError("a header holds a control character")
    return "\r\n".join([*lines, "", ""]).encode("ascii")


class _Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.memory = mmap.mmap(-1, _BUFFER, access=mmap.ACCESS_COPY)
        self.buffer = memoryview(self.memory)
        self.used_at = 0.0

    def is_stale(self) -> bool:
        if time.monotonic() - self.used_at < _FRESH_SECONDS:
            return False
        with selectors.PollSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(0))

    def receive(self, into: memoryview) -> int:
        try:
            if count := self.socket.recv_into(into):
                return count
        except BlockingIOError:  # how the kernel reports its timeout
            raise TimeoutError("timed out") from None
        raise ConnectionResetError("the server closed the connection")


class Answer:
    """An answer whose headers have arrived. It gives its connection back when the body ends."""

    def __init__(self, pool: Connections, connection: _Connection) -> None:
        filled, end = 0, -1
        while end < 0:
            if filled == _BUFFER:
                raise UnusualAnswer
            filled += connection.receive(connection.buffer[filled:])
            end = connection.memory.find(b"\r\n\r\n", 0, filled)
        status_line, *lines = str(connection.buffer[:end], "latin-1").split("\r\n")
        #: Name, colon and value of each header, as they came.
        self.fields = [line.partition(":") for line in lines]
        self.headers = headers = {name.lower(): value.strip() for name, _, value in self.fields}
        status, length = status_line[9:12], headers.get("content-length", "")
        known = status.isdecimal() and length.isdecimal() and "transfer-encoding" not in headers
        # The part of the body that came with the headers.
        self._early, self._filled = connection.buffer[end + 4 : filled], filled
        if not known or not status_line.startswith("HTTP/1.") or len(self._early) > int(length):
            raise UnusualAnswer
        self.status, self._left = int(status), int(length)
        self._reusable = status_line[7] == "1" and headers.get("connection", "").lower() != "close"
        self._pool = pool
        self._connection: _Connection | None = connection

    def read(self, most: int | None = None) -> bytes:
        """The rest of the body, or else as `read1`."""
        if most is not None or not self._left or (connection := self._connection) is None:
            return self.read1(most or 0)
        filled, length = len(self._early), self._left
        if filled == length:
            return self._deliver(self._early)
        start = self._filled - filled
        body = connection.buffer[start : start + length]  # goes on where the early part lies
        if len(body) < length:
            body = memoryview(bytearray(length))
            body[:filled] = self._early
        try:
            while filled < length:
                filled += connection.receive(body[filled:])
        except BaseException:
            self.close()
            raise
        return self._deliver(body)

    def read1(self, most: int) -> bytes:
        """Up to `most` bytes of the body, as soon as there are any."""
        if self._left and self._connection is None:
            raise ConnectionAbortedError("the answer was closed before its end")
        if self._early or not self._left or self._connection is None:
            return self._deliver(self._early[:most])
        part = self._connection.buffer[: min(most, self._left)]
        return self._deliver(part[: self._connection.receive(part)])

    def set_timeout(self, seconds: float | None) -> None:
        if self._connection is not None:
            _set_timeout(self._connection.socket, seconds)
            self._reusable = False

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self._pool.give_back(connection, self._reusable and not self._left)

    def _deliver(self, part: memoryview) -> bytes:
        data = bytes(part)
        self._early, self._left = self._early[len(data) :], self._left - len(data)
        if not self._left:
            self.close()
        return data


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

    def send(self, request: bytes) -> Answer:
        connection = self._take()
        try:
            connection.socket.sendall(request)
            return Answer(self, connection)
        except BaseException:
            connection.socket.close()
            raise

    def give_back(self, connection: _Connection, reusable: bool) -> None:
        if reusable:
            connection.used_at = time.monotonic()
            self._idle.append(connection)
        else:
            connection.socket.close()

    def close(self) -> None:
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
