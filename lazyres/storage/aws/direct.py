"""Sending a boto3 client's GETs on lazyres's connections, which saves a quarter of each call.

It replaces the client's HTTP session. botocore's `before-send` event would not do: all of its
handlers run, so a request that a mock has answered would be sent to the real server as well.
"""

import contextlib
import ssl
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from botocore import exceptions
from botocore.awsrequest import AWSResponse

from lazyres.storage.aws.retries import current_retries
from lazyres.storage.web.connections import ConnectionPool, Origin, Pools, encode_get
from lazyres.storage.web.response import LibraryResponse, NetworkError, Response, joined
from lazyres.system.private import botocore as private

_capture: ContextVar[tuple[list[Any], bool] | None] = ContextVar("lazyres_capture", default=None)


class _DryRun(Exception):
    """Stops a request that was made only to be looked at."""


@contextlib.contextmanager
def capture_requests(*, dry_run: bool) -> Iterator[list[Any]]:
    """Collect the requests for objects that leave boto3 in the block. A mock's never do."""
    requests: list[Any] = []
    token = _capture.set((requests, dry_run))
    try:
        with contextlib.suppress(_DryRun):
            yield requests
    finally:
        _capture.reset(token)


class DirectHttpSession:
    """Leaves to botocore's own session all other methods, proxies and client certificates."""

    def __init__(self, session: Any, config: Any) -> None:
        self._session, self._config = session, config
        self._pools = Pools(self._make_pool, on_fork=session.close)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def pool(self, origin: Origin) -> ConnectionPool | None:
        """None where only botocore's own session will do."""
        pool: ConnectionPool | None = self._pools.get(origin)
        return pool

    def send(self, request: Any) -> Any:
        """What botocore calls for each attempt."""
        if request.stream_output and (capture := _capture.get()):
            capture[0].append(request)
            if capture[1]:
                raise _DryRun
        url, timeout = urlsplit(request.url), current_retries.get().timeout
        origin = Origin.of(url)
        if (pool := self.pool(origin)) is None or request.method != "GET":
            private.set_read_timeout(request, timeout)
            return self._session.send(request)
        headers = {} if "host" in request.headers else {"Host": origin.host}
        headers["Accept-Encoding"] = "identity"
        for name, value in request.headers.items():
            headers[name] = value.decode("latin-1") if isinstance(value, bytes) else value
        message = encode_get(f"{url.path}?{url.query}" if url.query else url.path, headers)
        try:
            response = pool.send(message, timeout)
            raw = _RawBody(response, is_streamed=request.stream_output and response.status < 300)
        except NetworkError as error:
            raise as_botocore_error(error, request.url) from error.__cause__
        return AWSResponse(request.url, response.status, joined(response.fields), raw)  # type: ignore[arg-type]

    def close(self) -> None:
        self._pools.close()
        self._session.close()

    def _make_pool(self, origin: Origin) -> ConnectionPool | None:
        if private.proxy_for(self._session, origin.url) or self._config.client_cert:
            return None
        if not origin.secure:
            return ConnectionPool(origin, None, self._config.connect_timeout)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if (bundle := private.ca_bundle(self._session)) is None:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        else:
            try:
                tls.load_verify_locations(bundle)
            except OSError as error:  # as botocore reports it, and not remembered: it may pass
                raise exceptions.SSLError(endpoint_url=origin.url, error=error) from error
        return ConnectionPool(origin, tls, self._config.connect_timeout)


class _RawBody:
    """What botocore needs of a urllib3 response."""

    def __init__(self, response: Response, is_streamed: bool) -> None:
        self.response, self.close = response, response.close
        self._whole = b"" if is_streamed else response.read()

    def stream(self) -> list[bytes]:
        return [self._whole]

    def read(self, most: int | None = None) -> bytes:
        return self.response.read() if most is None else self.response.read1(most)


def response_in(result: dict[str, Any], timeout: float | None) -> Response:
    """The response behind a result of `get_object`, whoever has sent the request."""
    raw = private.raw_stream(result["Body"]) or result["Body"]
    if isinstance(raw, _RawBody):
        return raw.response
    metadata = result.get("ResponseMetadata", {})
    headers = metadata.get("HTTPHeaders", {})
    return LibraryResponse(metadata.get("HTTPStatusCode", 200), headers.items(), raw, timeout)


def as_botocore_error(error: NetworkError, url: str, *, in_body: bool = False) -> Exception:
    """The class that botocore raises for this failure. Programs have `except` clauses for those."""
    kind: Any = exceptions.ResponseStreamingError if in_body else exceptions.ConnectionClosedError
    if error.timed_out:
        kind = exceptions.ConnectTimeoutError if error.connecting else exceptions.ReadTimeoutError
    elif error.connecting:
        is_tls = isinstance(error.__cause__, ssl.SSLError)
        kind = exceptions.SSLError if is_tls else exceptions.EndpointConnectionError
    translated: Exception = kind(endpoint_url=url, error=error.__cause__)
    translated.__cause__ = error.__cause__
    return translated
