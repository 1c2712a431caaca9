"""Sending a boto3 client's GETs on lazyres's connections, which saves a quarter of each call.

It replaces the client's HTTP session. botocore's `before-send` event would not do: all of its
handlers run, so a request that a mock has answered would be sent to the real server as well.

Where a bucket's GETs go and how they are signed, learnt from a request that botocore made.

Endpoints, addressing styles, regions and redirects stay botocore's business: a template only
repeats its last request for another key. Signing here takes a tenth of botocore's time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import hmac
import re
import ssl
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from botocore import exceptions
from botocore.awsrequest import AWSResponse

from lazyres._os.private import botocore as private
from lazyres._storage.http.connections import (
    ConnectionPool,
    Origin,
    Pools,
    encode_get,
    header_lines,
)
from lazyres._storage.http.response import LibraryResponse, NetworkError, Response, joined
from lazyres._storage.s3.retries import current_retries

_EMPTY_SHA256 = hashlib.sha256().hexdigest()
_NEEDS_NO_QUOTES = re.compile(r"[\w./~-]*", re.ASCII).fullmatch
_SIGV4 = re.compile(r"AWS4-HMAC-SHA256 Credential=.+/\d{8}/([^/]*)/s3/aws4_request,")
_CONDITIONS = (("IfMatch", "if-match"), ("IfNoneMatch", "if-none-match"), ("Range", "range"))
# A request with any other header does something that a template would leave out.
_ORDINARY_HEADERS = {
    *("amz-sdk-invocation-id", "amz-sdk-request", "authorization", "if-match", "if-none-match"),
    *("range", "user-agent", "x-amz-checksum-mode", "x-amz-content-sha256", "x-amz-date"),
    *("x-amz-request-payer", "x-amz-security-token", "x-amzn-trace-id"),
}


class RequestTemplate(NamedTuple):
    origin: Origin
    path: str
    #: The region to sign for; None for anonymous requests.
    region: str | None
    requester_pays: bool
    wants_checksum: bool

    @classmethod
    def of(cls, request: Any, key: str) -> RequestTemplate | None:
        """The template of botocore's prepared GET for `key`, unless it is out of the ordinary."""
        headers = {name.lower(): value for name, value in request.headers.items()}
        url, tail = urlsplit(request.url), _quote(key)
        if url.query or url.username or not url.hostname or not url.path.endswith(f"/{tail}"):
            return None
        if not headers.keys() <= _ORDINARY_HEADERS:
            return None
        region = None
        if authorization := headers.get("authorization"):
            text = authorization.decode() if isinstance(authorization, bytes) else authorization
            if not (found := _SIGV4.match(text)):
                return None
            region = found[1]
        options = "x-amz-request-payer" in headers, "x-amz-checksum-mode" in headers
        return cls(Origin.of(url), url.path.removesuffix(tail), region, *options)

    def request(self, key: str, conditions: dict[str, str], credentials: Any, second: int) -> bytes:
        """The bytes of a GET that is sent at this Unix time. Anonymous ones have no credentials.

        `conditions` are by boto3's names: IfMatch, IfNoneMatch and Range.
        """
        path = self.path + (key if _NEEDS_NO_QUOTES(key) else _quote(key))
        # In the order of their names, as the signature needs them.
        lines, names = f"host: {self.origin.host}\r\n", "host"
        for parameter, name in _CONDITIONS if conditions else ():
            if value := conditions.get(parameter):
                lines, names = f"{lines}{name}: {value}\r\n", f"{names};{name}"
        fixed = _fixed_part(self, credentials, second)
        rest = fixed.lines
        if fixed.signer is not None:  # AWS Signature Version 4, for no query and no body
            names += fixed.names
            listed = lines.replace(": ", ":").replace("\r", "") + fixed.listed
            request = f"GET\n{path}\n\n{listed}\n{names}\n{_EMPTY_SHA256}"
            signature = fixed.signer.copy()
            signature.update(hashlib.sha256(request.encode()).hexdigest().encode())
            rest += f", SignedHeaders={names}, Signature={signature.hexdigest()}"
        return f"GET {path} HTTP/1.1\r\n{lines}{rest}\r\n\r\n".encode("latin-1")


def _quote(key: str) -> str:
    return quote(key, safe="/~")


class _FixedPart(NamedTuple):
    """What all requests of one second have in common."""

    #: The headers as they are sent, up to the middle of `authorization`.
    lines: str
    #: The signed ones as the signature lists them, and their names.
    listed: str = ""
    names: str = ""
    #: Has been given all of the string to sign but the request's hash.
    signer: hmac.HMAC | None = None


@functools.lru_cache(maxsize=16)
def _fixed_part(template: RequestTemplate, credentials: Any, second: int) -> _FixedPart:
    timestamp, is_signed = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second)), bool(credentials)
    optional = {
        "x-amz-checksum-mode": template.wants_checksum and "ENABLED",
        "x-amz-content-sha256": is_signed and _EMPTY_SHA256,
        "x-amz-date": is_signed and timestamp,
        "x-amz-request-payer": template.requester_pays and "requester",
        "x-amz-security-token": is_signed and credentials.token,
    }
    signed = {name: value for name, value in optional.items() if value}
    headers = {**signed, "user-agent": "lazyres"}
    if not is_signed:
        return _FixedPart(header_lines(headers))
    scope = f"{timestamp[:8]}/{template.region}/s3/aws4_request"
    headers["authorization"] = f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}"
    key = f"AWS4{credentials.secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    signer = hmac.new(key, f"AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n".encode(), "sha256")
    listed = "".join(f"{name}:{value}\n" for name, value in signed.items())
    return _FixedPart(header_lines(headers), listed, ";" + ";".join(signed), signer)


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
