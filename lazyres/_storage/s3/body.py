"""A `get_object` body that goes on where it broke off. botocore retries only up to the headers."""

import functools
import io
from collections.abc import Callable
from typing import Any

from botocore.compat import set_socket_timeout
from botocore.exceptions import ClientError, FlexibleChecksumError

from lazyres._os.private.botocore import raw_stream, set_raw_stream
from lazyres._runtime.errors import add_note
from lazyres._runtime.sample import traffic
from lazyres._runtime.waits import waiting
from lazyres._storage.backend import changed, ranges_ignored, stated_checksum
from lazyres._storage.http.connections import SizedResponse
from lazyres._storage.http.response import NetworkError, range_header, stated_start
from lazyres._storage.retry import RetryState, Transient
from lazyres._storage.s3.direct import as_botocore_error, response_in
from lazyres._storage.s3.retries import status_and_code

_PIECE = 1 << 20
# Each wait costs a sample its turn. So a body up to this size is read along with its headers, and
# small reads of a larger one are served from a buffer.
_SMALL = 1 << 18


def get_object(request: Callable[..., Any], retries: RetryState, url: str) -> Any:
    """`request()`'s result. The stream inside its body is swapped, so botocore still checks it."""
    result = request()
    traffic.get().bytes += result.get("ContentLength", 0)
    if raw_stream(body := result.get("Body")) is None:
        return result
    stream = _ResumingStream(result, request, retries, url)
    body.set_socket_timeout = stream.set_timeout
    if result.get("ContentLength", _SMALL + 1) > _SMALL:
        set_raw_stream(body, io.BufferedReader(stream, _SMALL))
        return result
    headers = stream.response.headers
    with stream:
        data = stream.readall()
    checksum = None if "ContentRange" in result else stated_checksum(headers)
    if checksum and not checksum.matches(data):
        problem = f"{url} does not match its {checksum.algorithm} checksum"
        raise Transient(FlexibleChecksumError(error_msg=problem))
    set_raw_stream(body, io.BytesIO(data))
    return result


class _ResumingStream(io.RawIOBase):
    def __init__(
        self, result: dict[str, Any], request: Callable[..., Any], retries: RetryState, url: str
    ) -> None:
        self.response = response_in(result, retries.timeout)
        self._raw = raw_stream(result["Body"])
        self._request, self._retries, self._url = request, retries, url
        self._etag, length = result.get("ETag"), result.get("ContentLength")
        self._position = self._start = stated_start(self.response.headers)
        #: None for a chunked body.
        self._stop: int | None = None if length is None else self._start + length
        self._is_intact = True

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position - self._start

    def readall(self) -> bytes:
        body = io.BytesIO()  # it grows in place, where a join would need twice the memory
        with waiting():
            body.writelines(iter(functools.partial(self._receive, _PIECE), b""))
        return body.getvalue()

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer), 0
        with waiting():
            while filled < len(view) and (data := self._receive(min(len(view) - filled, _PIECE))):
                view[filled : filled + len(data)] = data
                filled += len(data)
        return filled

    def set_timeout(self, timeout: float | None) -> None:
        if isinstance(self.response, SizedResponse):
            self.response.set_timeout(timeout)
        elif hasattr(self._raw, "release_conn") and not self._raw.closed:  # urllib3's
            set_socket_timeout(self._raw, timeout)

    def close(self) -> None:
        self.response.close()
        super().close()

    def _receive(self, most: int) -> bytes:
        if not self._is_intact:  # what the failed read had received is lost
            raise OSError(f"An earlier read of {self._url} failed. Call get_object again.")
        self._is_intact = False
        while True:
            try:
                data = self.response.read1(most)
                if not data and self._stop not in (None, self._position):
                    raise NetworkError(ConnectionResetError("the connection closed early"))
                break
            except NetworkError as error:
                self._resume(error)
        self._position += len(data)
        if self._stop is None:  # no length was stated, so none has been counted
            traffic.get().bytes += len(data)
        self._retries.reach(self.tell())
        self._is_intact = True
        return data

    def _resume(self, cause: NetworkError) -> None:
        error = as_botocore_error(cause, self._url, in_body=True)
        add_note(error, f"in the body of {self._url}, at byte {self._position}")
        # Without a length, a range cannot be asked for again unless it runs to the object's end.
        has_end = self._stop is not None or self.response.status == 200
        if not (
            self._etag
            and has_end
            and self._retries.wait(Transient(error, timed_out=cause.timed_out))
        ):
            raise error
        try:
            result = self._request(IfMatch=self._etag, **range_header(self._position, self._stop))
        except ClientError as refusal:
            if status_and_code(refusal)[0] in (404, 412, 416):
                raise changed(self._url) from refusal
            raise
        self.response = response_in(result, self._retries.timeout)
        self._raw = raw_stream(result["Body"])
        if result.get("ETag") != self._etag:  # not every server honours If-Match
            raise changed(self._url)
        if stated_start(self.response.headers) != self._position:
            raise ranges_ignored(self._url)
