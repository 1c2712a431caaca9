"""A `get_object` body that goes on where it broke off. botocore retries only up to the headers."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import urllib3.exceptions
from botocore.compat import set_socket_timeout
from botocore.exceptions import ClientError, ReadTimeoutError, ResponseStreamingError

from lazyres.core.errors import add_note
from lazyres.core.turns import waiting
from lazyres.fields.remote import ChangedError, checked_size, parse_content_range, range_header
from lazyres.fields.retry import Attempts
from lazyres.fields.s3.connections import Answer

_CHUNK = 1 << 20
# Each wait costs a sample its turn. So a body up to this size is read along with its headers, and
# small reads of a larger one are served from a buffer.
_SMALL = 1 << 18
# This much progress earns new attempts: a huge object may break off more than ten times.
_PROGRESS = 1 << 22


def make_resumable(
    response: dict[str, Any], request: Callable[..., Any], attempts: Attempts, url: str
) -> None:
    """Swap the stream inside the body, so that botocore still checks its length and checksum."""
    body: Any = response.get("Body")
    if not hasattr(body, "_raw_stream") or "ContentLength" not in response:
        return
    stream = _Resuming(response, request, attempts, url)
    body.set_socket_timeout = stream.set_timeout
    if response["ContentLength"] > _SMALL:
        body._raw_stream = io.BufferedReader(stream, _SMALL)
    else:
        with stream:
            body._raw_stream = io.BytesIO(stream.readall())


class _Resuming(io.RawIOBase):
    def __init__(
        self, response: dict[str, Any], request: Callable[..., Any], attempts: Attempts, url: str
    ) -> None:
        self.stream = response["Body"]._raw_stream
        self._request, self._attempts, self._url = request, attempts, url
        self._etag = response.get("ETag")
        self._start = (parse_content_range(response.get("ContentRange")) or (0,))[0]
        self._stop: int = self._start + response["ContentLength"]
        self._position = self._renewed_at = self._start
        self._intact = True

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position - self._start

    def readall(self) -> bytes:
        return self._read(self._stop - self._position)

    def readinto(self, buffer: Any) -> int:
        data = self._read(min(len(buffer), self._stop - self._position))
        buffer[: len(data)] = data
        return len(data)

    def set_timeout(self, timeout: float | None) -> None:
        if isinstance(self.stream, Answer):
            self.stream.set_timeout(timeout)
        elif self._position < self._stop:
            set_socket_timeout(self.stream, timeout)

    def close(self) -> None:
        self.stream.close()
        super().close()

    def _read(self, count: int) -> bytes:
        if not self._intact:
            raise OSError(f"An earlier read of {self._url} failed. Call get_object again.")
        if self._position == self._stop:
            self.stream.read()  # an empty body has not freed its connection yet
            return b""
        parts, stop = [], self._position + count
        self._intact = False  # until the end: what a failed read had received is lost
        with waiting():
            while self._position < stop:
                parts.append(self._receive(min(stop - self._position, _CHUNK)))
                self._position += len(parts[-1])
        self._intact = True
        return b"".join(parts)

    def _receive(self, most: int) -> bytes:
        while True:
            try:
                data: bytes = self._read_some(most)
                if data:
                    return data
                raise urllib3.exceptions.ProtocolError("the connection closed early")
            except (urllib3.exceptions.HTTPError, OSError) as error:
                self.stream.close()
                self._resume(error)

    def _read_some(self, most: int) -> Any:
        return getattr(self.stream, "read1", self.stream.read)(most)  # a mock's body has no read1

    def _resume(self, cause: Exception) -> None:
        if self._position - self._renewed_at >= _PROGRESS:
            self._renewed_at = self._position
            self._attempts.renew()
        if not self._etag or not self._attempts.again():
            timed_out = isinstance(cause, urllib3.exceptions.TimeoutError | TimeoutError)
            error = (
                ReadTimeoutError(endpoint_url=self._url, error=cause)
                if timed_out
                else ResponseStreamingError(error=cause)
            )
            add_note(error, f"in the body of {self._url}, at byte {self._position}")
            raise error from cause
        span = range_header(self._position, self._stop)
        try:
            response = self._request(Range=span, IfMatch=self._etag)
        except ClientError as error:
            if status_of(error) in (404, 412, 416):
                raise ChangedError.of(self._url) from error
            raise
        self.stream = response["Body"]._raw_stream
        if response.get("ETag") != self._etag:  # not every server honours If-Match
            raise ChangedError.of(self._url)
        content_range, length = response.get("ContentRange"), response.get("ContentLength", -1)
        checked_size(self._url, self._position, self._stop, content_range, length)


def status_of(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
