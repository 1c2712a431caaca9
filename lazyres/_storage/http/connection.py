"""HTTP/1.1 on one socket: a GET goes out, and a `Response` comes back.

Every request runs this code, so the usual response is parsed in place and its body is copied once.
"""

from __future__ import annotations

import abc
import contextlib
import http.client
import io
import math
import mmap
import re
import socket
import ssl
import struct
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from lazyres._storage.http.idle import idle_connections
from lazyres._storage.http.libraries import LimitedResponse

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

#: The most that is read at once. It is also the size of a connection's buffer, where most samples
#: fit together with their headers. Pages that are never touched cost no memory.
PIECE_BYTES = 1 << 20
#: How much is read of an error's or a redirect's body. S3's errors have under 10 KB.
ERROR_BODY_BYTES = 64 << 10
# A body that comes more slowly for a whole timeout is given up. 256 reads that share a line of
# 10 Mbit/s still get five times as much.
_MIN_BYTES_PER_SECOND = 1000
# A piece this large shows that the body is flowing, so the next receive is not timed.
_FLOWING_BYTES = 8 << 10
# The kernel reports its own timeout as BlockingIOError.
_NOTHING_RECEIVED = (BlockingIOError, TimeoutError, ssl.SSLWantReadError)
# Python refuses to convert thousands of digits, and no real length has more than this.
_MAX_DIGITS = 20
_FIELD_NAME = re.compile(r"\r\n([^:\r]*):")
# By the first 12 characters of a response. No body follows a 204 or a 304, whatever its length.
_STATUSES_WITH_BODY = {
    f"HTTP/1.1 {status}": status for status in range(200, 600) if status not in (204, 304)
}


class NetworkError(Exception):
    """A request failed on the way. `__cause__` is the socket's error, or a library's."""

    def __init__(self, cause: BaseException, *, connecting: bool = False) -> None:
        # urllib3 wraps the socket's error in its own, whose text may show the URL's query.
        while not isinstance(cause, OSError):
            inner = cause.__cause__ or cause.__context__
            if inner is None:
                break
            cause = inner
        super().__init__(str(cause) or type(cause).__name__)
        self.__cause__ = cause
        self.connecting = connecting
        self.timed_out = isinstance(cause, TimeoutError)
        self.is_untrusted = isinstance(cause, ssl.SSLCertVerificationError)


def encode_get(path: str, headers: Mapping[str, str]) -> bytes:
    # A UnicodeEncodeError holds the whole request with its secrets, so it must not even be a cause.
    with contextlib.suppress(UnicodeEncodeError):
        return f"GET {path} HTTP/1.1\r\n{header_lines(headers)}\r\n\r\n".encode("latin-1")
    raise ValueError("A credential or header holds a character outside Latin-1. Encode it.")


def header_lines(headers: Mapping[str, str]) -> str:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if not "".join(lines).replace("\t", "").isprintable():
        raise ValueError("A credential or header holds a line break. Strip it.")
    return "\r\n".join(lines)


def join_fields(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the headers by name. The values of a repeated name are joined, as HTTP defines."""
    headers: dict[str, str] = {}
    for name, value in fields:
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def parse_length(header: str) -> int:
    """Return the number in a header such as `Content-Length`, or -1 if it is none."""
    return int(header) if header.isdecimal() and len(header) <= _MAX_DIGITS else -1


class KeptConnections:
    """The idle connections to one server. Thread-safe."""

    def __init__(self) -> None:
        self._newest_last: list[Connection] = []
        self.of_process = idle_connections()

    def add(self, connection: Connection) -> None:
        self.of_process.add(connection)
        self._newest_last.append(connection)

    def add_unanswered(self, connection: Connection) -> None:
        """Keep a connection whose request a hedge has overtaken, and use it last.

        By then its answer has usually come, and skipping that costs far less than a TLS handshake.
        """
        connection.has_unwanted_response = True
        self.of_process.add(connection)
        self._newest_last.insert(0, connection)

    def take(self) -> Connection | None:
        while connection := self._pop():
            if not connection.has_unwanted_response or connection.skip_response():
                return connection
            connection.socket.close()
        return None

    def forget(self, connection: Connection) -> None:
        with contextlib.suppress(ValueError):
            self._newest_last.remove(connection)

    def clear(self) -> None:
        """Close them all, as after any timeout.

        A NAT that forgets one idle connection, or a lost front end, silences the others too. Each
        retry would take the next of them, while a new connection would be answered at once.
        """
        while connection := self._pop():
            connection.socket.close()

    def _pop(self) -> Connection | None:
        while True:
            try:
                connection = self._newest_last.pop()
            except IndexError:
                return None
            if self.of_process.take(connection):
                return connection


class Connection:
    """A socket and its receive buffer. Between uses it is one of `kept`."""

    def __init__(self, sock: socket.socket, kept: KeptConnections) -> None:
        self.socket = sock
        self._kept = kept
        self.memory = mmap.mmap(-1, PIECE_BYTES, access=mmap.ACCESS_COPY)
        self.buffer = memoryview(self.memory)
        #: How many bytes the latest receive gave. It is 0 until a response begins.
        self.last_count = 0
        #: If so, the next request would get the answer to the last one.
        self.has_unwanted_response = False
        #: The seconds of silence after which the current request fails.
        self._timeout: float | None = None
        #: Shorter than `_timeout` while a request may be hedged. It is -1 until it is first set.
        self._socket_timeout: float | None = -1.0
        self._speed: _MinimumSpeed | None = None

    def send(self, request: bytes, timeout: float | None, socket_timeout: float | None) -> None:
        self._timeout = timeout
        self._speed = None
        self.last_count = 0
        if socket_timeout != self._socket_timeout:
            self._set_socket_timeout(socket_timeout)
        self.socket.sendall(request)

    def receive_first(self, seconds: float | None) -> bool:
        """Receive the start of the response into the buffer. Return whether it came in time."""
        if seconds != self._socket_timeout:
            self._set_socket_timeout(seconds)
        try:
            self.last_count = self.socket.recv_into(self.buffer)
        except _NOTHING_RECEIVED:
            return False
        if not self.last_count:
            raise ConnectionResetError("the server closed the connection")
        return True

    def receive(self, target: memoryview, may_end: bool = False) -> int:
        """Receive more of the response into `target`, and return the number of bytes."""
        try:
            if self.last_count >= _FLOWING_BYTES:
                count = self._receive(target)
            else:
                if self._speed is None:
                    self._speed = _MinimumSpeed(self._timeout)
                self._speed.before_receive()
                count = self._receive(target)
                self._speed.after_receive(count)
        except TimeoutError:
            self._kept.clear()
            raise
        if not count and not may_end:
            raise ConnectionResetError("the server closed the connection")
        self.last_count = count
        return count

    def has_small_response(self) -> bool:
        """Whether the response that has begun is small enough to be left unread, and skipped."""
        response = _parse_usual(self)
        return response is not None and response.unreceived <= PIECE_BYTES

    def skip_response(self) -> bool:
        """Drop the response to the last request, without waiting. Return whether all had come."""
        try:
            response = _parse_usual(self) if self.receive_first(0) else None
            if response is None or response.unreceived > PIECE_BYTES:
                return False
            left = response.unreceived
            while left > 0 and self.receive_first(0):
                left -= self.last_count
        except OSError:
            return False
        self.has_unwanted_response = left != 0
        return left == 0

    def set_timeout(self, seconds: float | None) -> None:
        self._timeout = seconds
        self._speed = None
        self._set_socket_timeout(seconds)

    def release(self, is_reusable: bool) -> None:
        if is_reusable:
            self._kept.add(self)
        else:
            self.socket.close()

    def close(self) -> None:
        """Close a connection that has been idle for too long, and let its buffer be freed."""
        self._kept.forget(self)
        self.socket.close()

    def _receive(self, target: memoryview) -> int:
        try:
            return self.socket.recv_into(target)
        except _NOTHING_RECEIVED:
            if self._socket_timeout == self._timeout:
                raise TimeoutError("timed out") from None
        # Only the short timeout for hedging has passed, and a body that has begun is not hedged.
        self._set_socket_timeout(self._timeout)
        return self._receive(target)

    def _set_socket_timeout(self, seconds: float | None) -> None:
        """Leave the timeout to the kernel where that works: on Linux, without TLS or gevent.

        With Python's own timeout, a socket polls before each call. That gives up the GIL twice,
        and with dozens of threads each time is a context switch.
        """
        self._socket_timeout = seconds
        is_plain = sys.platform == "linux" and type(self.socket).__module__ == "socket"
        if not is_plain or seconds == 0:
            self.socket.settimeout(seconds)
            return
        microseconds = 0 if seconds is None else max(int(seconds * 1e6), 1)  # 0 means no timeout
        timeval = struct.pack("ll", *divmod(microseconds, 10**6))
        self.socket.settimeout(None)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)


class _MinimumSpeed:
    """Ends a body that comes a few bytes at a time, which a timeout on each receive never would.

    Waiting uses up the timeout's seconds, and received bytes earn them back.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout or math.inf
        self._seconds_left = self._timeout
        self._started = 0.0

    def before_receive(self) -> None:
        if self._seconds_left < 0:
            raise TimeoutError(f"it sends less than {_MIN_BYTES_PER_SECOND} bytes a second")
        self._started = time.monotonic()

    def after_receive(self, count: int) -> None:
        waited = time.monotonic() - self._started
        earned = count / _MIN_BYTES_PER_SECOND
        self._seconds_left = min(self._seconds_left - waited + earned, self._timeout)


def parse_response(connection: Connection) -> Response:
    """Return the response whose start `receive_first` has put in the connection's buffer."""
    return _parse_usual(connection) or _parse_with_library(connection)


def _parse_usual(connection: Connection) -> SizedResponse | None:
    filled = connection.last_count
    head_end = connection.memory.find(b"\r\n\r\n", 0, filled)
    if head_end < 0:
        return None
    # The split gives the status line, and then names and values in turn.
    head = _FIELD_NAME.split(str(connection.buffer[:head_end], "latin-1"))
    names = head[1::2]
    values = list(map(str.strip, head[2::2]))
    headers = dict(zip(map(str.lower, names), values))  # noqa: B905 (`strict` is slow to pass)
    if len(headers) < len(names):  # a name is repeated, as Google's Vary is in every response
        headers = join_fields(zip(map(str.lower, names), values))  # noqa: B905
    status = _STATUSES_WITH_BODY.get(head[0][:12])
    body_length = parse_length(headers.get("content-length", ""))
    if status is None or body_length < 0 or "transfer-encoding" in headers:
        return None
    body_start = head_end + 4
    if filled - body_start > body_length:
        return None  # there are bytes after the body
    fields = zip(names, values)  # noqa: B905
    return SizedResponse(status, headers, fields, connection, body_start, body_length)


def _parse_with_library(connection: Connection) -> Response:
    """Have `http.client` parse an unusual response: a chunked one, say, or a head in pieces."""
    file = io.BufferedReader(_ConnectionFile(connection))
    sock = cast(socket.socket, types.SimpleNamespace(makefile=lambda mode: file))
    parsed = LimitedResponse(sock)
    parsed.begin()
    if parsed.status == 304:  # its headers may name chunks, which `http.client` would wait for
        parsed.chunked = False

    def release(is_complete: bool) -> None:
        connection.release(is_complete and not parsed.will_close)

    # No timeout, since the connection itself checks the body's speed.
    return LibraryResponse(parsed.status, parsed.getheaders(), parsed, None, release)


class _ConnectionFile(io.RawIOBase):
    """A connection as a file, which begins with what `receive_first` has received."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._received = io.BytesIO(connection.buffer[: connection.last_count])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        count = self._received.readinto(buffer)
        return count or self._connection.receive(memoryview(buffer), may_end=True)


class Response(abc.ABC):
    """A response whose body is yet to be read. A read that fails raises `NetworkError`.

    Its connection is used again if the body is read to its end, and is closed otherwise.
    """

    status: int
    #: By their names in lower case.
    headers: dict[str, str]
    #: The headers' names and values as they came. They may be iterated only once.
    fields: Iterable[tuple[str, str]]
    #: What `read_start` had received when it failed.
    received = b""

    @abc.abstractmethod
    def read1(self, most: int) -> bytes:
        """Return up to `most` bytes as soon as there are any, or b"" at the end."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def pieces(self) -> Iterator[bytes]:
        return iter(lambda: self.read1(PIECE_BYTES), b"")

    def read_start(self, most: int) -> bytes:
        """Return the body, or only its first `most` bytes, and close the response."""
        # A BytesIO grows in place, where a join would need twice the memory.
        with contextlib.closing(self), io.BytesIO() as body:
            while body.tell() < most:
                try:
                    piece = self.read1(min(most - body.tell(), PIECE_BYTES))
                except NetworkError:
                    self.received = body.getvalue()
                    raise
                if not piece:
                    break
                body.write(piece)
            return body.getvalue()

    def read_into(self, target: memoryview) -> int:
        """Like `read1`, but put the bytes at the start of `target` and return their number."""
        data = self.read1(min(len(target), PIECE_BYTES))
        target[: len(data)] = data
        return len(data)


class SizedResponse(Response):
    """The usual response: its head came at once, and states the body's length."""

    def __init__(
        self,
        status: int,
        headers: dict[str, str],
        fields: Iterable[tuple[str, str]],
        connection: Connection,
        body_start: int,
        body_length: int,
    ) -> None:
        self.status = status
        self.headers = headers
        self.fields = fields
        #: None once the response is closed.
        self._connection: Connection | None = connection
        #: The connection's `buffer[_start:_filled]` has the next bytes of the body.
        self._start = body_start
        self._filled = connection.last_count
        #: How many bytes of the body the caller has not been given.
        self._left = body_length

    @property
    def unreceived(self) -> int:
        return self._left - (self._filled - self._start)

    def read_start(self, most: int) -> bytes:
        connection = self._connection
        if connection is None or self._left > min(most, PIECE_BYTES):
            return super().read_start(most)
        data = self._whole_body(connection)
        self._left = 0
        self.close()
        return data

    def _whole_body(self, connection: Connection) -> bytes:
        start = connection.buffer[self._start : self._filled]
        if len(start) == self._left:
            return bytes(start)
        # Under TLS the start is at most one 16 KB record. The rest goes straight into the result,
        # since the buffers of a hundred connections push each other out of the processor's cache.
        result = io.BytesIO(bytes(self._left))  # which hands its bytes over without a copy
        count = len(start)
        with result.getbuffer() as body:
            body[:count] = start
            try:
                while count < self._left:
                    with body[count:] as rest:  # or a traceback would keep `result` from closing
                        count += connection.receive(rest)
            except OSError as error:
                self.received = bytes(body[:count])
                self.close()
                raise NetworkError(error) from error
        return result.getvalue()

    def read1(self, most: int) -> bytes:
        connection = self._connection
        if connection is None:
            if self._left:
                raise NetworkError(ConnectionAbortedError("the response was closed before its end"))
            return b""
        if self._left and self._start == self._filled:
            self._filled = self._receive(connection, connection.buffer[: self._left])
            self._start = 0
        data = bytes(connection.buffer[self._start : min(self._start + most, self._filled)])
        self._start += len(data)
        self._left -= len(data)
        if not self._left:
            self.close()
        return data

    def read_into(self, target: memoryview) -> int:
        is_buffered = self._start < self._filled
        if self._connection is None or is_buffered or len(target) > self._left:
            return super().read_into(target)
        count = self._receive(self._connection, target)
        self._left -= count
        return count

    def set_timeout(self, seconds: float | None) -> None:
        if self._connection is not None:
            self._connection.set_timeout(seconds)

    def close(self) -> None:
        connection = self._connection
        if connection is not None:
            self._connection = None
            will_close = self.headers.get("connection", "").lower() == "close"
            connection.release(not self._left and not will_close)

    def _receive(self, connection: Connection, target: memoryview) -> int:
        try:
            return connection.receive(target)
        except OSError as error:
            self.close()
            raise NetworkError(error) from error


class LibraryResponse(Response):
    """A response whose `body` is a file of `http.client`, of urllib3, or of a user's mock.

    Closing it calls `release`, which is told whether the body was read to its end.
    """

    def __init__(
        self,
        status: int,
        fields: Iterable[tuple[str, str]],
        body: Any,
        timeout: float | None,
        release: Callable[[bool], object] | None = None,
    ) -> None:
        self.status = status
        self.fields = list(fields)
        self.headers = join_fields((name.lower(), value) for name, value in self.fields)
        self.body = body
        self._release = release
        self._speed = _MinimumSpeed(timeout)
        self._is_open = True
        self._is_complete = False

    def read1(self, most: int) -> bytes:
        if self._is_complete:
            return b""
        try:
            read = getattr(self.body, "read1", self.body.read)
            self._speed.before_receive()
            data: bytes = read(most)
            self._speed.after_receive(len(data))
            # `http.client` takes a connection that closes early for the end of the body.
            if not data and getattr(self.body, "length", None):
                raise http.client.IncompleteRead(b"")
            if len(data) > most:  # it takes a negative size for no limit
                raise http.client.HTTPException("a chunk has an invalid size")
        except MemoryError:
            raise
        except Exception as error:  # each library has classes of its own
            self.close()
            raise NetworkError(error) from error
        if not data:
            self._is_complete = True
            self.close()
        return data

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self.body.close()
        if self._release is not None:
            self._release(self._is_complete)
