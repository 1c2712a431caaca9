"""From a range to a request's headers, and from the response to a `Part`.

A response whose body is yet to be read, whichever library receives it.
"""

import abc
import http.client
import io
import re
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from lazyres._runtime.sample import traffic
from lazyres._storage.backend import OpenPart, Part, Version, ranges_ignored, stated_checksum
from lazyres._storage.retry import Transient

# A body that comes more slowly for a whole timeout is given up. 256 reads that share a line of
# 10 Mbit/s still get five times as much.
_SLOWEST_BYTES_A_SECOND = 1000
_PIECE_BYTES = 1 << 20


class NetworkError(Exception):
    """A request failed on the way. `__cause__` is the socket's error, or a library's."""

    def __init__(self, cause: BaseException, *, connecting: bool = False) -> None:
        # urllib3 wraps the socket's error, in one whose text may hold the URL's query.
        while not isinstance(cause, OSError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        super().__init__(str(cause) or type(cause).__name__)
        self.__cause__, self.connecting = cause, connecting
        self.timed_out = isinstance(cause, TimeoutError)
        self.is_untrusted = isinstance(cause, ssl.SSLCertVerificationError)


class Pace:
    """Ends a response that only drips, which a timeout on each receive never would."""

    def __init__(self, timeout: float | None) -> None:
        #: Waiting uses up the seconds that are left, and bytes earn them back.
        self._timeout = self._seconds_left = timeout or float("inf")

    def receive(self, receive: Callable[[Any], Any], argument: Any) -> Any:
        """`receive(argument)`, which gives bytes or their number."""
        if self._seconds_left < 0:
            raise TimeoutError(f"it sends less than {_SLOWEST_BYTES_A_SECOND} bytes a second")
        started = time.monotonic()
        result = receive(argument)
        earned = (result if type(result) is int else len(result)) / _SLOWEST_BYTES_A_SECOND
        left = self._seconds_left + earned - (time.monotonic() - started)
        self._seconds_left = min(left, self._timeout)
        return result


class Response(abc.ABC):
    """Its connection is used again if the body is read to its end, and is closed otherwise."""

    status: int
    #: By their names in lower case.
    headers: dict[str, str]
    #: The names and values as they came.
    fields: Iterable[tuple[str, str]]
    #: What `read` had received when it failed.
    received = b""

    @abc.abstractmethod
    def read1(self, most: int) -> bytes:
        """Up to `most` bytes as soon as there are any, b"" at the end, or a `NetworkError`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def pieces(self) -> Iterator[bytes]:
        return iter(lambda: self.read1(_PIECE_BYTES), b"")

    def read(self) -> bytes:
        body = io.BytesIO()  # it grows in place, where a join would need twice the memory
        try:
            body.writelines(self.pieces())
        except NetworkError:
            self.received = body.getvalue()
            raise
        return body.getvalue()

    def read_into(self, target: memoryview) -> int:
        """As `read1`, into the start of `target`."""
        data = self.read1(min(len(target), _PIECE_BYTES))
        target[: len(data)] = data
        return len(data)


def joined(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Headers by name. The values of a name that is repeated are joined, as HTTP defines it."""
    headers: dict[str, str] = {}
    for name, value in fields:
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


class LibraryResponse(Response):
    """A body that `http.client` or urllib3 reads, or a mock's. `release(is_complete)` ends it."""

    def __init__(
        self,
        status: int,
        fields: Iterable[tuple[str, str]],
        body: Any,
        timeout: float | None,
        release: Callable[[bool], object] = bool,
    ) -> None:
        self.status, self.fields = status, list(fields)
        self.headers = joined((name.lower(), value) for name, value in self.fields)
        self._body, self._release, self._pace = body, release, Pace(timeout)
        self._is_open, self._is_complete = True, False

    def read1(self, most: int) -> bytes:
        if self._is_complete:
            return b""
        try:
            data: bytes = self._pace.receive(getattr(self._body, "read1", self._body.read), most)
            if not data and getattr(self._body, "length", None):  # `http.client` lets this pass
                raise http.client.IncompleteRead(b"")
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
        if self._is_open:
            self._is_open = False
            self._body.close()
            self._release(self._is_complete)


_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
# A larger body does not fit a connection's buffer, and is received straight into its place.
_LARGE = 1_000_000


def range_header(start: int, stop: int | None) -> dict[str, str]:
    if start == 0 and stop is None:
        return {}
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"}


def stated_start(headers: Mapping[str, str]) -> int:
    """Where in the object a response's body starts."""
    found = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    return int(found[1]) if found else 0


def stated_version(headers: Mapping[str, str]) -> Version:
    """Its size is -1 if only the length of the body will tell."""
    found = "content-range" in headers and _CONTENT_RANGE.fullmatch(headers["content-range"])
    size = found[2] if found else headers.get("content-length", "")
    modified = headers.get("last-modified", "")
    return Version(int(size) if size.isdecimal() else -1, headers.get("etag") or modified, modified)


def is_settled(headers: Mapping[str, str]) -> bool:
    """Whether a further change would be sure to give another version.

    Last-Modified counts whole seconds, and nginx makes its ETag of it. So a file that was written
    in this very second can change again under the same version.
    """
    _, tag, modified = stated_version(headers)
    date = parsedate_tz(modified)
    is_timed = date and (tag == modified or f"{mktime_tz(date):x}-" in tag)
    return not is_timed or modified != headers.get("date")


def read_part(
    response: Response,
    name: str,
    start: int,
    stop: int | None,
    failure: Callable[[NetworkError, str], Exception],
) -> Part:
    """The body of a 200 or 206. `failure(error, name)` is raised if it breaks off.

    It closes the response, or else leaves that to an `OpenPart`.
    """
    headers = response.headers
    version, is_partial = stated_version(headers), "content-range" in headers
    is_too_much = not is_partial and stop is not None and stop < version.size
    is_misplaced = (version.size < 0 or start != stated_start(headers)) if is_partial else start
    if is_too_much or is_misplaced:
        response.close()
        raise ranges_ignored(name)  # before the body, which may be huge
    checksum = None if is_partial else stated_checksum(headers)
    counts, length = traffic.get(), headers.get("content-length", "")
    announced, started = int(length) if length.isdecimal() else 0, time.monotonic()
    if announced > _LARGE and headers.keys().isdisjoint(("content-encoding", "transfer-encoding")):
        part = _OpenResponse(b"", version, checksum)
        part.response, part.failure = response, lambda error: failure(error, name)
        part.started = started
        # A weak ETag may stay the same although bytes change.
        part.may_split = version.tag[:2] not in ("", "W/") and is_settled(headers)
        return part
    counts.bytes += announced
    try:
        data = response.read()
    except NetworkError as error:
        counts.bytes += len(response.received) - announced
        failed = failure(error, name)
        can_go_on = version.tag and version.size > 0 and "content-encoding" not in headers
        if isinstance(failed, Transient) and response.received and can_go_on:
            failed.received = Part(response.received, version, checksum)
        raise failed from None
    finally:
        response.close()
    _count_receiving(started)
    if not announced:
        counts.bytes += len(data)
    return Part(data, version._replace(size=len(data)) if version.size < 0 else version, checksum)


def _count_receiving(started: float) -> None:
    seconds = time.monotonic() - started
    traffic.get().receiving += seconds


class _OpenResponse(OpenPart):
    response: Response
    failure: Callable[[NetworkError], Exception]
    started: float
    _received = 0

    @property
    def length(self) -> int:
        return int(self.response.headers["content-length"])

    def read_into(self, target: memoryview) -> int:
        try:
            if not (count := self.response.read_into(target)):
                raise NetworkError(ConnectionResetError("the connection closed early"))
            self._received += count
            if self._received == self.length:
                self.response.read1(1)  # a library frees its connection once it has seen the end
                _count_receiving(self.started)
        except NetworkError as error:
            raise self.failure(error) from None
        return count

    def close(self) -> None:
        self.response.close()
