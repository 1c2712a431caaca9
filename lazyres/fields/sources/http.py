"""A file on a web server, read with range requests."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import tempfile
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import urllib3

from lazyres.core.shared import shared
from lazyres.core.turns import waiting
from lazyres.fields.remote import (
    ChangedError,
    checked_size,
    follow_gevents_ssl,
    parse_content_range,
    range_header,
    without_secrets,
)
from lazyres.fields.retry import MAX_CONNECTIONS, TRANSIENT_STATUSES, Attempts, Policy
from lazyres.fields.sources.base import Source

T = TypeVar("T")

_ONLY_REDIRECTS = urllib3.Retry(total=None, connect=False, read=False, other=0, redirect=10)


@contextlib.contextmanager
def open_http(url: str, headers: Mapping[str, str]) -> Iterator[Source]:
    parts = urlsplit(url)
    bypass = urllib.request.proxy_bypass(parts.hostname or "")
    proxy = None if bypass else urllib.request.getproxies().get(parts.scheme)
    bundle = os.environ.get("REQUESTS_CA_BUNDLE")  # OpenSSL reads SSL_CERT_FILE by itself

    def connect() -> urllib3.PoolManager:
        follow_gevents_ssl()
        options: dict[str, Any] = {"maxsize": MAX_CONNECTIONS, "ca_certs": bundle}
        if not proxy:
            return urllib3.PoolManager(**options)
        login = urllib3.make_headers(proxy_basic_auth=_login(proxy))
        return urllib3.ProxyManager(proxy, proxy_headers=login, **options)

    with shared(("http", proxy, bundle), connect, urllib3.PoolManager.clear) as connections:
        login = urllib3.make_headers(basic_auth=_login(url))
        yield HttpSource(connections, url, {**login, **headers})


def _login(url: str) -> str | None:
    parts = urlsplit(url)
    return unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None


class HttpSource(Source):
    def __init__(self, connections: urllib3.PoolManager, url: str, headers: dict[str, str]) -> None:
        self._connections, self._headers = connections, headers
        self.name, self.identity = without_secrets(url), url
        # A GET, not a HEAD: a presigned URL is good for one method only.
        self.size, self.version, self._has_ranges = self._get(range_header(0, 1), self._probe)

    def stream(self, *, whole: bool = False) -> io.RawIOBase:
        if self._has_ranges or not whole:
            return super().stream()
        return self._get(None, self._download)

    def _read(self, start: int, stop: int) -> bytes:
        def read(response: Any) -> bytes:
            self._check_version(response)
            content_range = response.headers.get("Content-Range")
            length = stop - start if content_range else self.size
            checked_size(self.name, start, stop, content_range, length)
            return bytes(response.read())

        return self._get(range_header(start, stop), read)

    def _probe(self, response: Any) -> tuple[int, str, bool]:
        if response.status == 206:
            response.read()  # so that the connection is kept
        return *self._stat(response), response.status == 206

    def _stat(self, response: Any) -> tuple[int, str]:
        headers = response.headers
        span = parse_content_range(headers.get("Content-Range"))
        if not span and "Content-Length" not in headers:
            raise OSError(f"The server of {self.name} does not give its size. Use a local copy.")
        size = span[2] if span else 0 if response.status == 416 else int(headers["Content-Length"])
        return size, f"{size}:{headers.get('ETag') or headers.get('Last-Modified')}"

    def _check_version(self, response: Any) -> None:
        if self._stat(response)[1] != self.version:
            raise ChangedError.of(self.name)

    def _download(self, response: Any) -> io.RawIOBase:
        self._check_version(response)
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(response, file)
            file.seek(0)
            return io.FileIO(os.dup(file.fileno()))

    def _get(self, span: str | None, consume: Callable[[Any], T]) -> T:
        attempts = Attempts(Policy())
        with waiting():
            while True:
                timed_out = False
                try:
                    with self._request(span, attempts.timeout) as response:
                        if response.status in (200, 206, 416):
                            return consume(response)
                        if response.status not in TRANSIENT_STATUSES:
                            raise self._refusal(response.status)
                        failure = f"HTTP {response.status}"
                except urllib3.exceptions.HTTPError as error:
                    # MaxRetryError's own text has the URL's query, which may be a signature.
                    failure = str(getattr(error, "reason", None) or error)
                    timed_out = isinstance(error, urllib3.exceptions.ReadTimeoutError)
                if "CERTIFICATE_VERIFY_FAILED" in failure or not attempts.again(timed_out):
                    raise ConnectionError(f"Could not read {self.name}: {failure}")

    @contextlib.contextmanager
    def _request(self, span: str | None, timeout: float | None) -> Iterator[Any]:
        response = self._connections.request(
            "GET",
            self.identity,
            headers={**self._headers, **({"Range": span} if span else {})},
            timeout=timeout,
            retries=_ONLY_REDIRECTS,
            preload_content=False,
            decode_content=False,
        )
        try:
            yield response
        finally:
            response.close()  # hangs up only if the body is unread
            response.release_conn()

    def _refusal(self, status: int) -> OSError:
        code = {404: errno.ENOENT, 410: errno.ENOENT, 401: errno.EACCES, 403: errno.EACCES}
        return OSError(code.get(status, errno.EIO), f"The server answered {status}", self.name)
