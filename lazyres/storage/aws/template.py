"""Where a bucket's GETs go and how they are signed, learnt from a request that botocore made.

Endpoints, addressing styles, regions and redirects stay botocore's business: a template only
repeats its last request for another key. Signing here takes a tenth of botocore's time.
"""

from __future__ import annotations

import functools
import hashlib
import hmac
import re
import time
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from lazyres.storage.web.connections import Origin, header_lines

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
