"""How a boto3 client's GETs travel: on lazyres's connections, with a body that resumes.

Those connections save a quarter of a call's CPU. And botocore itself retries only until the
headers have come, so a body that breaks off would be an error.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from botocore import exceptions
from botocore.awsrequest import AWSResponse
from botocore.compat import set_socket_timeout

from lazyres._os.private import botocore as private
from lazyres._runtime.errors import add_note
from lazyres._runtime.sample import traffic
from lazyres._runtime.waits import waiting
from lazyres._storage.assembly import get_of_version
from lazyres._storage.backend import (
    Version,
    changed_error,
    is_same_etag,
    out_of_memory,
    require_memory,
    stated_checksum,
    unsized_limit,
    unsized_too_long,
)
from lazyres._storage.http.connection import (
    ERROR_BODY_BYTES,
    PIECE_BYTES,
    LibraryResponse,
    NetworkError,
    Response,
    SizedResponse,
    encode_get,
    join_fields,
)
from lazyres._storage.http.libraries import limited_pool_classes
from lazyres._storage.http.parts import (
    MAX_BUCKET_PAGE_BYTES,
    ResponsePart,
    check_range,
    range_header,
    read_page,
    stated_start,
)
from lazyres._storage.http.pool import ConnectionPool, Origin, PoolsByOrigin
from lazyres._storage.retry import RetryState, Transient
from lazyres._storage.s3.retries import current_call, status_and_code
from lazyres._storage.urls import without_secrets

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from botocore.awsrequest import AWSPreparedRequest
    from botocore.httpsession import URLLib3Session

#: The parameters or the result of one of boto3's operations.
BotoDict = dict[str, Any]

# Each wait costs a sample its turn. So a body up to this size is read along with its headers, and
# small reads of a larger body are served from a buffer of this size.
_SMALL_BODY = 1 << 18


class DryRunEnded(Exception):
    """Ends a call whose request was prepared only to be looked at."""


class PooledHttpSession:
    """Stands in for a client's HTTP session, and sends its GETs on lazyres's connections.

    Other methods, proxies and client certificates are left to botocore's own session. A handler of
    botocore's `before-send` event could not do this job: every handler runs, so a request that a
    mock has answered would be sent to the real server as well.
    """

    def __init__(self, session: URLLib3Session, config: Any) -> None:
        self._session = session
        self._config = config
        pool_classes = private.pool_classes(session)
        pool_classes.update(limited_pool_classes(pool_classes))
        self._tls: ssl.SSLContext | None = None
        #: A server has None for a pool if only botocore's own session can reach it.
        self.pools = PoolsByOrigin(self._make_pool, on_fork=self._forget_parents_state)

    def __getattr__(self, name: str) -> object:
        return getattr(self._session, name)

    def send(self, request: AWSPreparedRequest) -> AWSResponse:
        """botocore calls this for each attempt."""
        call = current_call.get()
        call.last_request = request
        if call.is_dry_run:
            raise DryRunEnded
        private.set_read_timeout(request, call.retries.timeout)
        if request.method != "GET":
            self.pools.get(Origin.of(urlsplit(request.url)))  # which notices a fork
            return self._session.send(request)
        is_object = request.stream_output
        try:
            response = self._get(request, call.retries.timeout)
            raw = _RawBody(response, without_secrets(request.url), is_object)
        except NetworkError as error:
            raise as_botocore_error(error, request.url) from error.__cause__
        call.has_response = True
        return AWSResponse(request.url, response.status, join_fields(response.fields), raw)  # type: ignore[arg-type]

    def close(self) -> None:
        self.pools.close()
        self._session.close()

    def _forget_parents_state(self) -> None:
        self._tls = None
        self._session.close()

    def _get(self, request: AWSPreparedRequest, timeout: float | None) -> Response:
        url = urlsplit(request.url)
        origin = Origin.of(url)
        pool = self.pools.get(origin)
        if pool is None:
            request.stream_output = True  # or botocore would read the body, however long it is
            answer = self._session.send(request)
            body = answer.raw
            fields = answer.headers.items()
            return LibraryResponse(
                answer.status_code, fields, body, timeout, lambda _: body.release_conn()
            )

        headers = {} if "host" in request.headers else {"Host": origin.host}
        headers["Accept-Encoding"] = "identity"
        for name, value in request.headers.items():
            headers[name] = value.decode("latin-1") if isinstance(value, bytes) else value
        path = f"{url.path}?{url.query}" if url.query else url.path
        return pool.send(encode_get(path, headers), timeout)

    def _make_pool(self, origin: Origin) -> ConnectionPool | None:
        if private.proxy_for(self._session, origin.url) or self._config.client_cert:
            return None
        if not origin.secure:
            return ConnectionPool(origin, None, self._config.connect_timeout)
        if self._tls is None:  # one serves all buckets, each of which may have a host of its own
            self._tls = self._make_tls_context(origin)
        return ConnectionPool(origin, self._tls, self._config.connect_timeout)

    def _make_tls_context(self, origin: Origin) -> ssl.SSLContext:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        bundle = private.ca_bundle(self._session)
        if bundle is None:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
            return tls
        try:
            tls.load_verify_locations(bundle)
        except OSError as error:
            raise exceptions.SSLError(endpoint_url=origin.url, error=error) from error
        return tls


class _RawBody:
    """A `Response` with the methods that botocore uses of urllib3's."""

    def __init__(self, response: Response, name: str, is_object: bool) -> None:
        self.response = response
        self._name = name
        self._whole = b""
        if response.status >= 300:
            self._whole = response.read_start(ERROR_BODY_BYTES)
        elif not is_object:
            self._whole = read_page(response, name, MAX_BUCKET_PAGE_BYTES)

    def stream(self) -> list[bytes]:
        return [self._whole]

    def read(self, most: int | None = None) -> bytes:
        if most is None:  # not for `get_object`, whose body gets a stream of its own
            return read_page(self.response, self._name)
        return self.response.read1(most)

    def close(self) -> None:
        self.response.close()


def response_of(result: BotoDict, timeout: float | None) -> Response:
    """Return the response behind a result of `get_object`, whoever has sent the request."""
    raw = private.raw_stream(result["Body"]) or result["Body"]
    if isinstance(raw, _RawBody):
        return raw.response
    metadata = result.get("ResponseMetadata", {})
    headers = metadata.get("HTTPHeaders", {})
    return LibraryResponse(metadata.get("HTTPStatusCode", 200), headers.items(), raw, timeout)


def as_botocore_error(error: NetworkError, url: str, *, in_body: bool = False) -> Exception:
    """Return the error that botocore raises for this failure, which users' `except`s expect."""
    translated = _botocore_class(error, in_body)(endpoint_url=url, error=error.__cause__)
    translated.__cause__ = error.__cause__
    return translated


def _botocore_class(error: NetworkError, in_body: bool) -> type[exceptions.BotoCoreError]:
    if error.connecting:
        if error.timed_out:
            return exceptions.ConnectTimeoutError
        is_tls = isinstance(error.__cause__, ssl.SSLError)
        return exceptions.SSLError if is_tls else exceptions.EndpointConnectionError
    if error.timed_out:
        return exceptions.ReadTimeoutError
    return exceptions.ResponseStreamingError if in_body else exceptions.ConnectionClosedError


@dataclasses.dataclass
class GetObjectCall:
    """A user's call of `get_object`. It is also the `RangeSource` of its body's rest."""

    #: The object's URL.
    name: str
    parameters: BotoDict
    #: Calls the operation with the given parameters, and takes its retries from `retries`.
    send: Callable[[BotoDict], BotoDict]
    retries: RetryState

    def attempt(self, timeout: float | None) -> BotoDict:
        """Return boto3's result. Its body gets a new inner stream, and keeps botocore's checks."""
        result = self.send(self.parameters)
        length = result.get("ContentLength")
        traffic.get().bytes += length or 0
        body = result.get("Body")
        if body is None or private.raw_stream(body) is None:
            return result
        response = response_of(result, self.retries.timeout)
        stream = _ResumingStream(self, response, result.get("ETag", ""), length)
        body.set_socket_timeout = stream.set_timeout
        if length is None or length > _SMALL_BODY:
            private.set_raw_stream(body, io.BufferedReader(stream, _SMALL_BODY))
            return result
        with stream:
            data = stream.readall()
        checksum = None if "ContentRange" in result else stated_checksum(response.headers)
        if checksum and not checksum.matches(data):
            problem = f"{self.name} does not match its {checksum.algorithm} checksum"
            raise Transient(exceptions.FlexibleChecksumError(error_msg=problem))
        private.set_raw_stream(body, io.BytesIO(data))
        return result

    def get(
        self, key: str, start: int, stop: int | None, version: Version, timeout: float | None
    ) -> ResponsePart:
        parameters = dict(self.parameters)
        span = range_header(start, stop)
        if span:
            parameters.update(span)
            parameters.pop("PartNumber", None)  # S3 refuses it beside a range
        try:
            result = self.send(parameters)
        except exceptions.ClientError as refusal:
            status, _ = status_and_code(refusal)
            if status in (404, 412, 416):
                raise changed_error(self.name) from refusal
            raise
        response = response_of(result, self.retries.timeout)
        found = check_range(response, self.name, start, stop)
        return ResponsePart(response, self.name, found, None, _broken_body)

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        return is_same_etag(old.tag, new.tag)


def _broken_body(error: NetworkError, name: str) -> Transient:
    return Transient(as_botocore_error(error, name, in_body=True), timed_out=error.timed_out)


class _ResumingStream(io.RawIOBase):
    """The body of a `get_object`. `length` is None if the body is chunked."""

    def __init__(
        self, call: GetObjectCall, response: Response, etag: str, length: int | None
    ) -> None:
        self._call = call
        self._version = Version(-1, etag)
        self._part = ResponsePart(response, call.name, self._version, None, _broken_body)
        # These three are offsets in the object.
        self._start = stated_start(response.headers)
        self._position = self._start
        self._stop = None if length is None else self._start + length
        # Without a length, the rest can be asked for only if it runs to the object's end.
        self._can_resume = bool(etag) and (length is not None or response.status == 200)
        self._must_resume = False
        self._has_lost_bytes = False

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position - self._start

    def readall(self) -> bytes:
        name = self._call.name
        if self._stop is None:
            most = unsized_limit()
        else:
            most = self._stop - self._position
            require_memory(name, most)
        # A BytesIO grows in place, where a join would need twice the memory.
        with waiting(), io.BytesIO() as body:
            try:
                while data := self._receive(PIECE_BYTES):
                    body.write(data)
                    if body.tell() > most:
                        self._has_lost_bytes = True
                        self._part.close()
                        raise unsized_too_long(name)
            except MemoryError:
                self._has_lost_bytes = True
                raise out_of_memory(name, "this process has too little left") from None
            return body.getvalue()

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        filled = 0
        with waiting():
            while filled < len(view):
                data = self._receive(min(len(view) - filled, PIECE_BYTES))
                if not data:
                    break
                view[filled : filled + len(data)] = data
                filled += len(data)
        return filled

    def set_timeout(self, timeout: float | None) -> None:
        response = self._part.response
        if isinstance(response, SizedResponse):
            response.set_timeout(timeout)
        elif isinstance(response, LibraryResponse):
            is_from_urllib3 = hasattr(response.body, "release_conn")
            if is_from_urllib3 and not response.body.closed:
                set_socket_timeout(response.body, timeout)

    def close(self) -> None:
        self._part.close()
        super().close()

    def _receive(self, most: int) -> bytes:
        # A read that raises loses what it had received, so a later read would leave a hole.
        if self._has_lost_bytes:
            raise OSError(f"An earlier read of {self._call.name} failed. Call get_object again.")
        self._has_lost_bytes = True
        data = self._call.retries.run(functools.partial(self._attempt, most))
        self._position += len(data)
        if self._stop is None:  # no length was stated, so none has been counted
            traffic.get().bytes += len(data)
        self._call.retries.note_progress(self.tell())
        self._has_lost_bytes = False
        return data

    def _attempt(self, most: int, timeout: float | None) -> bytes:
        call = self._call
        if self._must_resume:
            self._part = get_of_version(
                call, "", self._position, self._stop, self._version, timeout
            )
            self._must_resume = False
        try:
            return self._part.read1(most)
        except Transient as failure:
            add_note(failure.error, f"in the body of {call.name}, at byte {self._position}")
            if not self._can_resume:
                raise failure.error from failure.error.__cause__
            self._must_resume = True
            raise
