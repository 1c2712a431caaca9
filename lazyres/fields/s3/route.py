"""Where a bucket's GETs go and how they are signed, learnt from a request that botocore made.

Endpoints, addressing styles, regions and redirects stay botocore's business: a route only repeats
its last request for another key. Signing one here takes a tenth of the time.
"""

from __future__ import annotations

import functools
import hashlib
import hmac
import re
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from lazyres.fields.s3.connections import encode_get

_EMPTY_SHA256 = hashlib.sha256().hexdigest()
_SIGV4 = re.compile(r"AWS4-HMAC-SHA256 Credential=.+/\d{8}/([^/]*)/s3/aws4_request,")
# A request with any other header does something that a route would leave out.
_ORDINARY_HEADERS = {
    *("amz-sdk-invocation-id", "amz-sdk-request", "authorization", "if-match", "range"),
    *("user-agent", "x-amz-checksum-mode", "x-amz-content-sha256", "x-amz-date"),
    *("x-amz-request-payer", "x-amz-security-token", "x-amzn-trace-id"),
}


class Origin(NamedTuple):
    secure: bool
    address: tuple[str, int]
    #: The `Host` header, as botocore signs it.
    host: str

    @classmethod
    def of(cls, url: SplitResult) -> Origin:
        secure = url.scheme == "https"
        usual_port = 443 if secure else 80
        address = url.hostname or "", url.port or usual_port
        return cls(secure, address, url.netloc.lower().removesuffix(f":{usual_port}"))

    @property
    def url(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.host}"


class Route(NamedTuple):
    origin: Origin
    path: str
    #: The region to sign for; None for anonymous requests.
    region: str | None
    requester_pays: bool

    @classmethod
    def of(cls, request: Any, key: str) -> Route | None:
        """The route of botocore's prepared GET for `key`, unless it is out of the ordinary."""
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
        path = url.path.removesuffix(tail)
        return cls(Origin.of(url), path, region, "x-amz-request-payer" in headers)

    def request(
        self, key: str, span: str | None, etag: str | None, credentials: Any, timestamp: str
    ) -> bytes:
        """The bytes of a GET. `timestamp` reads 20260131T120000Z."""
        path = self.path + _quote(key)
        # In the order of their names, as the signature needs them.
        headers = {"host": self.origin.host}
        if etag:
            headers["if-match"] = etag
        if span:
            headers["range"] = span
        if self.region is not None:
            headers["x-amz-content-sha256"] = _EMPTY_SHA256
            headers["x-amz-date"] = timestamp
        if self.requester_pays:
            headers["x-amz-request-payer"] = "requester"
        if self.region is not None:
            if credentials.token:
                headers["x-amz-security-token"] = credentials.token
            headers["authorization"] = _sign(path, headers, self.region, credentials, timestamp)
        headers["user-agent"] = "lazyres"
        return encode_get(path, headers)


def _quote(key: str) -> str:
    return quote(key, safe="/~")


def _sign(path: str, headers: dict[str, str], region: str, credentials: Any, timestamp: str) -> str:
    """AWS Signature Version 4 for a GET with no query and no body."""
    names = ";".join(headers)
    listed = "".join([f"{name}:{value}\n" for name, value in headers.items()])
    request = hashlib.sha256(f"GET\n{path}\n\n{listed}\n{names}\n{_EMPTY_SHA256}".encode())
    scope = f"{timestamp[:8]}/{region}/s3/aws4_request"
    message = f"AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n{request.hexdigest()}"
    signature = _signer(credentials.secret_key, scope).copy()
    signature.update(message.encode())
    return (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
        f"SignedHeaders={names}, Signature={signature.hexdigest()}"
    )


@functools.lru_cache(maxsize=16)
def _signer(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
