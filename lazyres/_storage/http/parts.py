"""From a range of an object to a request's header, and from the response to a `Part`."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping

from lazyres._runtime.sample import traffic
from lazyres._storage.assembly import BrokenPart, range_length
from lazyres._storage.backend import (
    Checksum,
    OpenPart,
    Part,
    Version,
    ranges_ignored,
    require_memory,
    stated_checksum,
    unsized_limit,
    unsized_too_long,
)
from lazyres._storage.http.compression import decompress
from lazyres._storage.http.connection import NetworkError, Response, parse_length
from lazyres._storage.retry import Transient, parse_date

#: Given a network error and an object's name, it returns what the backend raises for them.
TranslateError = Callable[[NetworkError, str], Exception]

_CONTENT_RANGE = re.compile(r"bytes (?P<first>\d{1,20})-(?P<last>\d{1,20})/(?P<size>\d{1,20})")
# A larger body does not fit a connection's buffer, so it is received straight into its place.
_LARGE_BODY = 1_000_000
# An index page has up to 250 bytes for each file, so this is enough for two million in one folder.
_MAX_PAGE_BYTES = 512 << 20
#: For a bucket's page, whose keys have 20 MB at most. Parsed, it takes ten times its size.
MAX_BUCKET_PAGE_BYTES = 64 << 20


def range_header(start: int, stop: int | None) -> dict[str, str]:
    if stop is not None:
        return {"Range": f"bytes={start}-{stop - 1}"}
    return {"Range": f"bytes={start}-"} if start else {}


def part_of_response(
    response: Response, name: str, start: int, stop: int | None, translate: TranslateError
) -> Part:
    """Read the body of a 200 or 206, which should hold the object's bytes `[start:stop]`.

    A large body is left unread in a `ResponsePart`. In any other case the response is closed.
    """
    headers = response.headers
    version = check_range(response, name, start, stop)
    checksum = None if "content-range" in headers else stated_checksum(headers)
    announced = max(parse_length(headers.get("content-length", "")), 0)
    is_encoded = "content-encoding" in headers
    if announced > _LARGE_BODY and not is_encoded and "transfer-encoding" not in headers:
        part = ResponsePart(response, name, version, checksum, translate)
        # A weak ETag may stay the same although the bytes change.
        is_strong = version.tag != "" and not version.tag.startswith("W/")
        part.may_split = is_strong and is_settled(headers)
        return part

    counts = traffic.get()
    counts.bytes += announced
    started = time.monotonic()
    try:
        data = _read_range(response, name, version, start, stop)
    except NetworkError as error:
        counts.bytes += len(response.received) - announced
        failure = translate(error, name)
        expected = _stated_length(headers)
        has_beginning = 0 < len(response.received) <= expected and not is_encoded
        if has_beginning and isinstance(failure, Transient):
            return BrokenPart(Part(response.received, version, checksum), expected, failure)
        raise failure from None
    finally:
        response.close()
    seconds = time.monotonic() - started
    counts.receiving += seconds
    if not announced:
        counts.bytes += len(data)
    if version.size < 0:
        version = version._replace(size=len(data))
    return Part(data, version, checksum)


def _read_range(
    response: Response, name: str, version: Version, start: int, stop: int | None
) -> bytes:
    """Read the bytes `[start:stop]`. A body that runs on is given up one byte after them."""
    if version.size >= 0:
        most = range_length(version, start, stop)
        require_memory(name, most)
    else:
        most = unsized_limit() if stop is None else min(stop, unsized_limit())
    data = response.read_start(most + 1)
    if len(data) <= most:
        return data
    del data  # or the traceback would keep it
    if version.size >= 0 or most == stop:
        raise ranges_ignored(name)
    raise unsized_too_long(name)


def read_page(response: Response, name: str, most: int | None = None) -> bytes:
    """Return a whole page of a listing, unpacked, and close the response.

    A page that is too long raises `OSError`, and a read that fails raises `NetworkError`.
    """
    if most is None:
        most = _MAX_PAGE_BYTES
    if _stated_length(response.headers) <= most:
        page = response.read_start(most + 1)
        if len(page) <= most:
            encoding = response.headers.get("content-encoding", "")
            return decompress(page, encoding, name, most)
        del page  # or the traceback would keep it
    response.close()
    raise OSError(f"{name} cannot be listed: a page has more than {most:,} bytes.")


def check_range(response: Response, name: str, start: int, stop: int | None) -> Version:
    """Return the object's version, if the response is for its bytes `[start:stop]`.

    A response for other bytes may be huge, so it is closed unread and `RangesIgnored` is raised.
    """
    version = stated_version(response.headers)
    if "content-range" in response.headers:
        fits = version.size >= 0 and stated_start(response.headers) == start
    else:
        fits = start == 0 and (stop is None or stop >= version.size)
    if not fits:
        response.close()
        raise ranges_ignored(name)
    return version


def stated_version(headers: Mapping[str, str]) -> Version:
    """Return the object's version. Its size is -1 if only the length of the body will tell."""
    size = headers.get("content-length", "")
    if "content-range" in headers:
        span = _CONTENT_RANGE.fullmatch(headers["content-range"])
        if span:
            size = span["size"]
    modified = headers.get("last-modified", "")
    return Version(parse_length(size), headers.get("etag") or modified, modified)


def stated_start(headers: Mapping[str, str]) -> int:
    """Return where in the object the body starts."""
    span = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    return int(span["first"]) if span else 0


def _stated_length(headers: Mapping[str, str]) -> int:
    """Return the length of the body, or 0 if the headers do not tell it."""
    length = parse_length(headers.get("content-length", ""))
    if length >= 0:
        return length
    span = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    return int(span["last"]) + 1 - int(span["first"]) if span else 0


def is_settled(headers: Mapping[str, str]) -> bool:
    """Whether a further change of the object would be sure to give it another version.

    Last-Modified counts whole seconds, and nginx makes its ETag of it. So a file that was written
    in this very second can change again under the same version.
    """
    _, tag, modified = stated_version(headers)
    date = parse_date(modified)
    if date is None or modified != headers.get("date"):
        return True
    is_made_of_time = tag == modified or f"{int(date):x}-" in tag
    return not is_made_of_time


class ResponsePart(OpenPart):
    """A part whose bytes are still in a response. A read that fails raises the backend's error."""

    response: Response
    _name: str
    _translate: TranslateError
    _length: int
    _started: float
    _received = 0

    def __new__(
        cls,
        response: Response,
        name: str,
        version: Version,
        checksum: Checksum | None,
        translate: TranslateError,
    ) -> ResponsePart:
        self = super().__new__(cls, b"", version, checksum)
        self.response = response
        self._name = name
        self._translate = translate
        self._length = _stated_length(response.headers)
        self._started = time.monotonic()
        return self

    @property
    def length(self) -> int:
        return self._length

    def read1(self, most: int) -> bytes:
        """Return up to `most` bytes as soon as there are any, or b"" at the end."""
        try:
            data = self.response.read1(most)
            self._advance(len(data))
        except NetworkError as error:
            raise self._translate(error, self._name) from None
        return data

    def read_into(self, target: memoryview) -> int:
        try:
            count = self.response.read_into(target)
            self._advance(count)
            if self._received == self._length:
                self.response.read1(1)  # a library frees its connection once it has seen the end
                seconds = time.monotonic() - self._started
                traffic.get().receiving += seconds
        except NetworkError as error:
            raise self._translate(error, self._name) from None
        return count

    def close(self) -> None:
        self.response.close()

    def _advance(self, count: int) -> None:
        if not count and self._received < self._length:
            raise NetworkError(ConnectionResetError("the connection closed early"))
        self._received += count
        if 0 < self._length < self._received:
            self.close()
            raise ranges_ignored(self._name)
