"""Kept connections to one server, and the usual response, read straight from the socket."""

from __future__ import annotations

import contextlib
import functools
import http.client
import io
import mmap
import re
import socket
import ssl
import struct
import sys
import threading
import time
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult

from lazyres._runtime.scopes import current_process
from lazyres._storage.http.hedging import Hedging
from lazyres._storage.http.response import LibraryResponse, NetworkError, Pace, Response

#: The size to give a library's pool. It allocates nothing; the usual 10 would drop connections.
MAX_CONNECTIONS = 1024
# Most samples fit, headers included, and then take one copy. Untouched pages cost no memory.
_BUFFER = 1 << 20
# After a piece this large the response is not dripping, and the next receive need not be timed.
_NO_DRIP = 8 << 10
# The first is also how the kernel reports its timeout.
_NOTHING_YET = (BlockingIOError, TimeoutError, ssl.SSLWantReadError)
_FIELD_NAME = re.compile(r"\r\n([^:\r]*):")
# Those with a body. After a 204 or a 304 none follows, whatever the length says.
_STATUSES = {f"HTTP/1.1 {code}": code for code in range(200, 600) if code not in (204, 304)}


class Origin(NamedTuple):
    secure: bool
    address: tuple[str, int]
    #: The `Host` header, as botocore signs it.
    host: str

    @classmethod
    def of(cls, url: SplitResult) -> Origin:
        secure = url.scheme == "https"
        usual_port = 443 if secure else 80
        host = url.netloc.rpartition("@")[2].lower().removesuffix(f":{usual_port}")
        address = url.hostname or "", url.port or usual_port
        return cls(secure, address, host if host.isascii() else host.encode("idna").decode())

    @property
    def url(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.host}"

    def is_same_server(self, target: Origin) -> bool:
        """Whether `target` is this origin, or its host after the usual move from http to https."""
        host, port = self.address
        if port == 80 and not self.secure and target.secure:
            return target.address == (host, 443)
        return target == self


def header_lines(headers: Mapping[str, object]) -> str:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if not "".join(lines).replace("\t", "").isprintable():
        raise ValueError("A credential or header holds a line break. Strip it.")
    return "\r\n".join(lines)


def encode_get(path: str, headers: Mapping[str, str]) -> bytes:
    with contextlib.suppress(UnicodeEncodeError):  # which would hold the whole request
        return f"GET {path} HTTP/1.1\r\n{header_lines(headers)}\r\n\r\n".encode("latin-1")
    raise ValueError("A credential or header holds a character outside Latin-1. Encode it.")


class ConnectionPool:
    """As many connections to one server as have been in use at once. Thread-safe."""

    def __init__(self, origin: Origin, tls: ssl.SSLContext | None, timeout: float | None) -> None:
        self._address, self._tls, self._connect_timeout = origin.address, tls, timeout
        self._idle: list[Connection] = []
        self._hedging = Hedging()

    def send(self, request: bytes, timeout: float | None, hedge: bool = False) -> Response:
        """The response to a GET, as soon as its headers have arrived, or a `NetworkError`."""
        self._hedging.requests += hedge
        if connection := self._take_idle():
            try:
                return self._exchange(connection, request, timeout, hedge)
            except NetworkError as error:
                # Servers hang up on idle connections, which says nothing about the next request.
                if error.timed_out or connection.last_piece:
                    raise
        try:
            connection = self._connect(self._address, self._connect_timeout)
        except OSError as error:
            raise NetworkError(error, connecting=True) from error
        return self._exchange(connection, request, timeout, hedge)

    def clear(self) -> None:
        while connection := self._take_idle():
            connection.socket.close()

    def _exchange(
        self, connection: Connection, request: bytes, timeout: float | None, hedge: bool
    ) -> Response:
        # The socket's own timeout tells when the request is late, so one on time costs no call.
        delay = self._hedging.delay
        wait = delay if hedge and (timeout is None or delay < timeout) else timeout
        try:
            connection.send(request, timeout, wait)
            started = time.monotonic()
            if not (filled := connection.receive_within(wait)):
                if wait == timeout:
                    raise TimeoutError("timed out")
                again = functools.partial(self._send_again, connection, request, timeout)
                connection, filled = self._hedging.first_answer(connection, started, timeout, again)
            seconds = time.monotonic() - started
            response = SizedResponse.parse(connection, filled) or connection.parse_any(filled)
        except BaseException as error:
            connection.socket.close()
            if isinstance(error, OSError | http.client.HTTPException):
                raise NetworkError(error) from error
            raise
        if hedge:
            self._hedging.record(seconds, response.status)
        return response

    def _send_again(
        self, first: Connection, request: bytes, timeout: float | None, seconds: float
    ) -> Connection:
        # To the same address: the first answer would wait for a name server, which has no timeout.
        connection = self._take_idle() or self._connect(first.socket.getpeername()[:2], seconds)
        try:
            connection.send(request, timeout, seconds)
        except BaseException:
            connection.socket.close()
            raise
        return connection

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _connect(self, address: tuple[str, int], timeout: float | None) -> Connection:
        with contextlib.ExitStack() as unless_ready:
            sock = unless_ready.enter_context(socket.create_connection(address, timeout))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls is not None:
                sock = self._tls.wrap_socket(sock, server_hostname=self._address[0])
            connection = Connection(sock, self._idle)
            unless_ready.pop_all()
        return connection


class Pools:
    """A pool for each server, which `make(origin)` makes at first use. Thread-safe."""

    def __init__(self, make: Callable[[Origin], Any], on_fork: Callable[[], object] = bool) -> None:
        self._make, self._on_fork = make, on_fork
        self._process, self._lock = current_process(), threading.Lock()
        self._pools: dict[Origin, Any] = {}

    def get(self, origin: Origin) -> Any:
        # A store that was kept outside its field reaches a forked worker with open connections.
        # Two processes on one connection would get each other's responses.
        if self._process is not (process := current_process()):
            with process.lock:
                if self._process is not process:
                    self._on_fork()
                    self._pools, self._lock, self._process = {}, threading.Lock(), process
        if origin not in self._pools:
            with self._lock:  # or each sample of the first batch would load the CA bundle
                if origin not in self._pools:
                    self._pools[origin] = self._make(origin)
        return self._pools[origin]

    def close(self) -> None:
        for pool in filter(None, list(self._pools.values())):
            pool.clear()


class Connection:
    def __init__(self, sock: socket.socket, idle: list[Connection]) -> None:
        self.socket, self._idle = sock, idle
        self.memory = mmap.mmap(-1, _BUFFER, access=mmap.ACCESS_COPY)
        self.buffer = memoryview(self.memory)
        self._timeout: float | None = None
        self._wait: float | None = -1.0
        self._pace: Pace | None = None
        #: The size of the last piece of this exchange's response, if any has arrived.
        self.last_piece: int | None = None

    def send(self, request: bytes, timeout: float | None, wait: float | None) -> None:
        """`wait` is the socket's own timeout at first, and `timeout` the silence to bear in all."""
        self._timeout, self._pace, self.last_piece = timeout, None, None
        if wait != self._wait:
            self._set_wait(wait)
        self.socket.sendall(request)

    def receive_within(self, seconds: float | None) -> int:
        """Receive the start of the response into the buffer. 0 if none has come in time."""
        if seconds != self._wait:
            self._set_wait(seconds)
        try:
            count = self.socket.recv_into(self.buffer)
        except _NOTHING_YET:
            return 0
        if not count:
            raise ConnectionResetError("the server closed the connection")
        self.last_piece = count
        return count

    def receive(self, into: memoryview, may_end: bool = False) -> int:
        """Receive more of the response."""
        if self.last_piece is None or self.last_piece >= _NO_DRIP:
            count = self._receive(into)
        else:
            self._pace = self._pace or Pace(self._timeout)
            count = self._pace.receive(self._receive, into)
        if not count and not may_end:
            raise ConnectionResetError("the server closed the connection")
        self.last_piece = count
        return count

    def set_timeout(self, seconds: float | None) -> None:
        self._timeout, self._pace = seconds, None
        self._set_wait(seconds)

    def _receive(self, into: memoryview) -> int:
        try:
            return self.socket.recv_into(into)
        except _NOTHING_YET:
            if self._wait == self._timeout:
                raise TimeoutError("timed out") from None
        self._set_wait(self._timeout)  # that was only the time after which a request is hedged
        return self._receive(into)

    def _set_wait(self, seconds: float | None) -> None:
        """Leave the socket's timeout to the kernel where that works: not under TLS or gevent.

        Python's own polls before each call. That gives up the GIL twice, and with dozens of
        threads each time is a context switch.
        """
        self._wait, sock = seconds, self.socket
        if type(sock).__module__ == "socket" and sys.platform == "linux" and seconds != 0:
            microseconds = max(int(seconds * 1e6), 1) if seconds else 0
            sock.settimeout(None)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                sock.setsockopt(
                    socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 10**6))
                )
        else:
            sock.settimeout(seconds)

    def release(self, is_reusable: bool) -> None:
        if is_reusable:
            self._idle.append(self)
        else:
            self.socket.close()

    def parse_any(self, filled: int) -> Response:
        """A chunked body, one that ends with the connection, or headers that came in pieces."""
        file = io.BufferedReader(_Replay(self, self.buffer[:filled]))
        sock: Any = types.SimpleNamespace(makefile=lambda mode: file)
        (body := http.client.HTTPResponse(sock)).begin()
        while body.status < 200:  # such as 103 Early Hints: the real response follows
            vars(body)["fp"] = None  # or it would close the file
            (body := http.client.HTTPResponse(sock)).begin()
        if body.status == 304:  # `http.client` would wait for the chunks that its headers name
            body.chunked = False
        return LibraryResponse(
            body.status,
            body.getheaders(),
            body,
            None,
            lambda is_complete: self.release(is_complete and not body.will_close),
        )


class _Replay(io.RawIOBase):
    """A connection as a file, which first gives what has been received already."""

    def __init__(self, connection: Connection, received: memoryview) -> None:
        self._connection, self._received = connection, io.BytesIO(received)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._received.readinto(buffer) or self._connection.receive(buffer, may_end=True)


class SizedResponse(Response):
    """The usual response: its headers came at once, and state the body's length."""

    @classmethod
    def parse(cls, connection: Connection, filled: int) -> SizedResponse | None:
        end = connection.memory.find(b"\r\n\r\n", 0, filled)
        parts = _FIELD_NAME.split(str(connection.buffer[:end], "latin-1")) if end > 0 else [""]
        names, values = parts[1::2], [*map(str.strip, parts[2::2])]
        headers = dict(zip(map(str.lower, names), values))  # noqa: B905
        status, length = _STATUSES.get(parts[0][:12]), headers.get("content-length", "")
        if not status or not length.isdecimal() or "transfer-encoding" in headers:
            return None
        self = cls(connection, end + 4, filled, int(length))
        self.status, self.headers, self.fields = status, headers, zip(names, values)  # noqa: B905
        # A repeated header, or more bytes than the length says, is not the usual.
        return self if len(headers) == len(names) and filled - end - 4 <= self._left else None

    def __init__(self, connection: Connection, start: int, filled: int, length: int) -> None:
        self._connection: Connection | None = connection
        # The buffer has the next bytes of the body from `_start` to `_filled`.
        self._start, self._filled, self._left = start, filled, length

    def read(self) -> bytes:
        if (connection := self._connection) is None:
            return self.read1(0)
        start, length, filled = self._start, self._left, self._filled - self._start
        body = connection.buffer[start : start + length]  # so that the rest lands behind the start
        if len(body) < length:
            return super().read()
        try:
            while filled < length:
                filled += connection.receive(body[filled:])
        except OSError as error:
            self.received = bytes(body[:filled])
            self.close()
            raise NetworkError(error) from error
        data, self._left = bytes(body), 0
        self.close()
        return data

    def read_into(self, target: memoryview) -> int:
        connection = self._connection
        if connection is None or self._start < self._filled or len(target) > self._left:
            return super().read_into(target)
        try:
            count = connection.receive(target)
        except OSError as error:
            self.close()
            raise NetworkError(error) from error
        self._left -= count
        return count

    def read1(self, most: int) -> bytes:
        if (connection := self._connection) is None:
            if self._left:
                raise NetworkError(ConnectionAbortedError("the response was closed before its end"))
            return b""
        if self._left and self._start == self._filled:
            try:
                self._start, self._filled = 0, connection.receive(connection.buffer[: self._left])
            except OSError as error:
                self.close()
                raise NetworkError(error) from error
        data = bytes(connection.buffer[self._start : min(self._start + most, self._filled)])
        self._start, self._left = self._start + len(data), self._left - len(data)
        if not self._left:
            self.close()
        return data

    def set_timeout(self, seconds: float | None) -> None:
        if self._connection is not None:
            self._connection.set_timeout(seconds)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.release(
                not self._left and self.headers.get("connection", "").lower() != "close"
            )
