"""From a range to a request's headers, and from the response to a `Part`."""

import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz

from lazyres.scheduling.counts import traffic
from lazyres.storage.backend import OpenPart, Part, Version, ranges_ignored
from lazyres.storage.checksums import stated_checksum
from lazyres.storage.retry import Transient
from lazyres.storage.web.response import NetworkError, Response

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
