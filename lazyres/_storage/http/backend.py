"""A web server. Its index pages are its listings."""

import contextlib
import errno
import gzip
import html
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from lazyres._storage.backend import (
    PAST_THE_END,
    Backend,
    Part,
    TreeBackend,
    Version,
    leads_out,
    missing,
    ranges_ignored,
)
from lazyres._storage.http.client import WebClient, open_client
from lazyres._storage.http.response import (
    NetworkError,
    Response,
    is_settled,
    range_header,
    read_part,
    stated_version,
)
from lazyres._storage.retry import THROTTLING_STATUSES, TIMEOUT, TRANSIENT_STATUSES, Transient
from lazyres._storage.urls import without_secrets

_LINK = re.compile(
    r"""<a\s[^>]*?\bhref=(?:"([^"]*)|'([^']*))|(https?://[^\s"'<>]+)""", re.IGNORECASE
)
_ENCODINGS = ("gzip", "x-gzip", "deflate", "br", "zstd")
# Requests that tell mirrors from a new version. The old ETag fails to come back in one try of 5,000
# with eight mirrors. An ETag that stays the same for the first 16 is taken for a new version.
_MIRROR_PROBES, _STEADY_PROBES = 64, 16
_MIRRORED_KEPT = 4096


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    with open_client(options.get("headers") or {}) as client:
        yield HttpBackend(client, url, is_folder)


class HttpBackend(TreeBackend):
    counts_bytes = True

    def __init__(self, client: WebClient, url: str, is_folder: bool) -> None:
        self._client, self._is_folder = client, is_folder
        self.identity = f"{url.rstrip('/')}/" if is_folder else url
        self.name = without_secrets(self.identity)
        #: Keys, each with two versions that were seen to be served side by side.
        self._mirrored: set[tuple[str, Version, Version]] = set()
        #: False once a 304 has not stated the time, where only that would have told the version.
        self._states_time = True

    def url(self, key: str) -> str:
        return self.identity + quote(key)  # or `a#1` would read `a`

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        headers = range_header(start, stop)
        response = self._send(key, headers, timeout, is_checked=version is not None)
        if response.status == 416:
            response.close()
            return Part(b"", PAST_THE_END)
        # A store's value is what a browser would show. A file's bytes stay as they are stored, to
        # agree with its ranges.
        is_packed = self._is_folder and _encoding(response) in _ENCODINGS
        if is_packed and headers:
            response.close()
            raise ranges_ignored(self.name + key)
        part = read_part(response, self.name + key, start, stop, self._failure)
        if not is_packed:
            return part
        data = _unpacked(part.data, _encoding(response), self.name + key)
        return Part(data, part.version._replace(size=len(data)))

    def stat(self, key: str, timeout: float | None) -> Version:
        version, settled = self._probe(key, timeout)
        if not settled and not self._is_folder:
            time.sleep(1)
            version, _ = self._probe(key, timeout)
        return version

    def confirm(self, key: str, known: Version, timeout: float | None) -> Version:
        if not (_is_strong(known) or self._states_time):
            return self.stat(key, timeout)
        name = "If-Modified-Since" if known.tag == known.changed else "If-None-Match"
        # The range keeps the answer short if the object has changed.
        with self._response(key, {**range_header(0, 1), name: known.tag}, timeout) as response:
            if response.status != 304:
                return _version_in(response)
            response.read()
        # A file that was put back from a backup is older, and so "not modified since" as well.
        stated = response.headers.get("last-modified", "")
        if stated == known.changed or (_is_strong(known) and not stated):
            return known
        self._states_time = bool(stated)
        return self.stat(key, timeout)

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        """Mirrors behind one address may each have an ETag of their own for the same file.

        A file that is rewritten with the old size and time looks alike, but its old ETag never
        comes back.
        """
        if old[:2] == new[:2] and _is_strong(old):  # uploaded again, which a 304 need not tell
            return True
        if not old.changed or (old.size, old.changed) != (new.size, new.changed):
            return False
        if (key, old, new) not in self._mirrored:
            if not self._comes_back(key, old, new):
                return False
            if len(self._mirrored) >= _MIRRORED_KEPT:
                self._mirrored.clear()
            self._mirrored.add((key, old, new))
        return True

    def children(self, folder: str, timeout: float | None) -> Iterator[tuple[str, None]]:
        name = self.name + folder
        with self._response(folder, {}, timeout) as response:
            if "html" not in response.headers.get("content-type", "html"):
                raise OSError(f"{name} cannot be listed: its server sends no page of links.")
            page = _unpacked(response.read(), _encoding(response), name).decode(errors="replace")
        links = map("".join, _LINK.findall(page))
        return ((child, None) for child in linked_names(self.url(folder), links))

    def is_empty(self, timeout: float | None) -> bool:
        return False  # a server may well have files, and no page that links to them

    def _comes_back(self, key: str, old: Version, new: Version) -> bool:
        """Whether the server still has the `old` version, after it has sent the `new` one."""
        # Each on a new connection, since a balancer keeps a connection on one mirror.
        headers = {**range_header(0, 1), "Connection": "close"}
        seen = {new}
        for count in range(1, _MIRROR_PROBES + 1):
            with self._response(key, headers, TIMEOUT) as response:
                version = _version_in(response)
            # Within the second of its last change, a file may still be being written.
            if version.changed != old.changed or version.changed == response.headers.get("date"):
                return False
            if version == old:
                return True
            seen.add(version)
            if count == _STEADY_PROBES and len(seen) == 1:
                return False
        return False

    def _probe(self, key: str, timeout: float | None) -> tuple[Version, bool]:
        """The current version, and whether a further change would be sure to give another."""
        # A GET, not a HEAD: a presigned URL is good for one method only.
        with self._response(key, range_header(0, 1), timeout) as response:
            return _version_in(response), response.status == 416 or is_settled(response.headers)

    @contextlib.contextmanager
    def _response(
        self, key: str, headers: dict[str, str], timeout: float | None
    ) -> Iterator[Response]:
        try:
            with contextlib.closing(self._send(key, headers, timeout)) as response:
                yield response
        except NetworkError as error:
            raise self._failure(error, self.name + key) from None

    def _send(
        self, key: str, headers: dict[str, str], timeout: float | None, is_checked: bool = False
    ) -> Response:
        """A response with a body, 416, or 304 to a condition. Any other outcome is raised."""
        name = self.name + key
        if leads_out(key):
            raise missing(name)
        # An index page may take far longer than an object, and still be on time.
        hedge = self.hedge and not (self._is_folder and key[-1:] in ("", "/"))
        try:
            response = self._client.get(self.url(key), headers, timeout, is_checked, hedge)
            if response.status in (200, 203, 206, 416):
                return response
            if response.status == 304 and any(name.startswith("If-") for name in headers):
                return response
            with contextlib.closing(response):
                response.read()
        except NetworkError as error:
            raise self._failure(error, name) from None
        if response.status in (404, 410):
            raise missing(name)
        if response.status in TRANSIENT_STATUSES:
            outage = ConnectionError(f"Could not read {name}: HTTP {response.status}")
            throttled = response.status in THROTTLING_STATUSES
            raise Transient(outage, throttled=throttled, headers=response.headers)
        code = errno.EACCES if response.status in (401, 403) else errno.EIO
        raise OSError(code, f"The server answered {response.status}", name)

    @staticmethod
    def _failure(cause: NetworkError, name: str) -> Exception:
        error = ConnectionError(f"Could not read {name}: {cause}")
        error.__cause__ = cause
        return error if cause.is_untrusted else Transient(error, timed_out=cause.timed_out)


def _version_in(response: Response) -> Version:
    """From the answer to a request for the first byte."""
    if response.status == 416:
        return PAST_THE_END
    version = stated_version(response.headers)
    if response.status == 206 or version.size < 0:
        size = sum(map(len, response.pieces()))  # which also frees the connection
        return version._replace(size=size) if version.size < 0 else version
    return version


def _is_strong(version: Version) -> bool:
    """Whether its tag is an ETag that any change of the bytes must change."""
    return version.tag != version.changed and not version.tag.startswith("W/")


def _encoding(response: Response) -> str:
    return response.headers.get("content-encoding", "").lower()


def _unpacked(data: bytes, encoding: str, name: str) -> bytes:
    """A server may keep an object compressed, and send it so although nobody asked for that."""
    if encoding.endswith("gzip"):
        return gzip.decompress(data)
    if encoding == "deflate":  # with zlib's header or without
        return zlib.decompress(data, zlib.MAX_WBITS * (1 if data[0] & 15 == 8 else -1))
    if encoding in _ENCODINGS:
        raise OSError(
            f"{name} is compressed as {encoding}. For fsspec to unpack it, pass client_kwargs={{}}."
        )
    return data


def linked_names(url: str, links: Iterator[str]) -> set[str]:
    """The paths below the folder `url` that the links on its index page lead to."""
    here, names = urlsplit(url), set()
    for link in links:
        there = urlsplit(urljoin(url, html.unescape(link)))
        path, folder = unquote(there.path), unquote(here.path)
        if there.hostname == here.hostname and path.startswith(folder) and not there.query:
            names.add(path.removeprefix(folder))
    return {name for name in names if name.strip("/")}
