"""The backend for a web server. Its index pages are its listings."""

import contextlib
import errno
import html
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from lazyres._storage.backend import (
    PAST_THE_END,
    Backend,
    Part,
    TreeBackend,
    Version,
    leads_out,
    missing,
    ranges_ignored,
    unsized_limit,
    unsized_too_long,
)
from lazyres._storage.http.client import WebClient, open_client
from lazyres._storage.http.compression import COMPRESSIONS, content_encoding, decompress
from lazyres._storage.http.connection import ERROR_BODY_BYTES, NetworkError, Response
from lazyres._storage.http.parts import (
    is_settled,
    part_of_response,
    range_header,
    read_page,
    stated_version,
)
from lazyres._storage.retry import THROTTLING_STATUSES, TIMEOUT, TRANSIENT_STATUSES, Transient
from lazyres._storage.urls import without_secrets

# An anchor's target in either kind of quotes or in none, or a bare URL. An anchor with no target
# matches too. Otherwise each "<a " that is never closed would search the rest of the page again.
_LINK = re.compile(
    r"""<a\s[^>]*?(?:\bhref=(?:"([^"]*)|'([^']*)|([^\s>]*))|>|\Z)|(https?://[^\s"'<>]+)""",
    re.IGNORECASE,
)
_USUAL_PORTS = {"http": 80, "https": 443}
# A probe asks for an object's first byte, to learn its version. A HEAD would not do, since a
# presigned URL is good for one method only.
_FIRST_BYTE = range_header(0, 1)
# With eight mirrors, this many probes miss a given mirror once in 5,000 tries.
_MAX_MIRROR_PROBES = 64
# If this many probes all give the same new ETag, there are no mirrors.
_STEADY_PROBES = 16
_MAX_KEPT_MIRRORS = 4096


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    with open_client(options.get("headers") or {}) as client:
        yield HttpBackend(client, url, is_folder)


class HttpBackend(TreeBackend):
    counts_bytes = True

    def __init__(self, client: WebClient, url: str, is_folder: bool) -> None:
        self._client = client
        self._is_folder = is_folder
        self.identity = f"{url.rstrip('/')}/" if is_folder else url
        self.name = without_secrets(self.identity)
        if not _is_well_formed(url):
            raise ValueError(
                f"{self.name} has no valid host and port. In a password, percent-encode / ? and #."
            )
        #: Keys, each with two versions that were seen to be served side by side.
        self._mirrored: set[tuple[str, Version, Version]] = set()
        #: Whether the server repeats Last-Modified in a 304. If not, only a strong ETag confirms.
        self._repeats_time = True

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        name = self.name + key
        headers = range_header(start, stop)
        response = self._send(key, headers, timeout, checks_version=version is not None)
        if response.status == 416:
            response.close()
            return Part(b"", PAST_THE_END)
        # In a folder, Content-Encoding is undone, as a browser would. A single file's bytes stay as
        # they are stored, so that they agree with its ranges.
        if not self._is_folder or content_encoding(response.headers) not in COMPRESSIONS:
            return part_of_response(response, name, start, stop, translate_error)
        if "Range" in headers:
            response.close()
            raise ranges_ignored(name)
        compressed = part_of_response(response, name, start, stop, translate_error)
        data = decompress(compressed.data, content_encoding(response.headers), name)
        return Part(data, compressed.version._replace(size=len(data)))

    def stat(self, key: str, timeout: float | None) -> Version:
        with self._open(key, _FIRST_BYTE, timeout) as response:
            version = _probed_version(response, self.name + key)
        if self._is_folder or response.status == 416 or is_settled(response.headers):
            return version
        # The file was written in this very second, so a further write might keep its version.
        time.sleep(1)
        with self._open(key, _FIRST_BYTE, timeout) as response:
            return _probed_version(response, self.name + key)

    def confirm(self, key: str, known: Version, timeout: float | None) -> Version:
        if not _has_strong_etag(known) and not self._repeats_time:
            return self.stat(key, timeout)
        # Without an ETag, the tag is the Last-Modified time.
        condition = "If-Modified-Since" if known.tag == known.changed else "If-None-Match"
        with self._open(key, {**_FIRST_BYTE, condition: known.tag}, timeout) as response:
            if response.status != 304:
                return _probed_version(response, self.name + key)
            response.read_start(ERROR_BODY_BYTES)
        # A file that was put back from a backup is older, and so "not modified since" as well.
        # Only the same time, or a strong ETag, shows that the file is unchanged.
        modified = response.headers.get("last-modified", "")
        if modified == known.changed or (_has_strong_etag(known) and not modified):
            return known
        self._repeats_time = bool(modified)
        return self.stat(key, timeout)

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        """Whether the versions differ only by the time of an upload, or by their mirror.

        Mirrors behind one address may each have an ETag of their own for the same file. A file that
        is rewritten with the old size and time looks alike, but its old ETag never comes back.
        """
        if (old.size, old.tag) == (new.size, new.tag) and _has_strong_etag(old):
            return True  # the same bytes were uploaded again, so only the time differs
        if not old.changed or (old.size, old.changed) != (new.size, new.changed):
            return False
        if (key, old, new) in self._mirrored:
            return True
        if not self._old_version_comes_back(key, old, new):
            return False
        if len(self._mirrored) >= _MAX_KEPT_MIRRORS:
            self._mirrored.clear()
        self._mirrored.add((key, old, new))
        return True

    def children(self, folder: str, timeout: float | None) -> Iterator[tuple[str, None]]:
        name = self.name + folder
        with self._open(folder, {}, timeout) as response:
            if "html" not in response.headers.get("content-type", "html"):
                raise OSError(f"{name} cannot be listed: its server sends no page of links.")
            page = read_page(response, name).decode(errors="replace")
        links = (link[link.lastindex] for link in _LINK.finditer(page) if link.lastindex)
        return ((child, None) for child in linked_names(self._url(folder), links))

    def is_empty(self, timeout: float | None) -> bool:
        return False  # a server may well have files, and no page that links to them

    def _url(self, key: str) -> str:
        return self.identity + quote(key)  # unquoted, the key `a#1` would read `a`

    def _old_version_comes_back(self, key: str, old: Version, new: Version) -> bool:
        # A load balancer keeps a connection on one mirror, so each probe needs a new connection.
        headers = {**_FIRST_BYTE, "Connection": "close"}
        seen = {new}
        for count in range(1, _MAX_MIRROR_PROBES + 1):
            with self._open(key, headers, TIMEOUT) as response:
                version = _probed_version(response, self.name + key)
            changed_this_second = version.changed == response.headers.get("date")
            if version.changed != old.changed or changed_this_second:
                return False
            if version == old:
                return True
            seen.add(version)
            if count == _STEADY_PROBES and len(seen) == 1:
                return False
        return False

    @contextlib.contextmanager
    def _open(
        self, key: str, headers: Mapping[str, str], timeout: float | None
    ) -> Iterator[Response]:
        """Like `_send`, but close the response, and translate the errors of its body too."""
        try:
            with contextlib.closing(self._send(key, headers, timeout)) as response:
                yield response
        except NetworkError as error:
            raise translate_error(error, self.name + key) from None

    def _send(
        self,
        key: str,
        headers: Mapping[str, str],
        timeout: float | None,
        checks_version: bool = False,
    ) -> Response:
        """Return a response with the object's bytes, a 416, or a 304. Raise any other outcome."""
        if leads_out(key):
            raise missing(self.name + key)
        # An index page may take far longer than an object without being late.
        is_index_page = self._is_folder and key[-1:] in ("", "/")
        hedge = self.hedge and not is_index_page
        try:
            response = self._get_response(key, headers, timeout, checks_version, hedge)
            if response.status in (200, 203, 206, 416):
                return response
            if response.status == 304 and any(header.startswith("If-") for header in headers):
                return response
            response.read_start(ERROR_BODY_BYTES)  # which keeps the connection usable
        except NetworkError as error:
            raise translate_error(error, self.name + key) from None
        raise self._error_for(response, self.name + key)

    def _get_response(
        self,
        key: str,
        headers: Mapping[str, str],
        timeout: float | None,
        checks_version: bool,
        hedge: bool,
    ) -> Response:
        return self._client.get(self._url(key), headers, timeout, checks_version, hedge)

    def _error_for(self, response: Response, name: str) -> Exception:
        return status_error(response, name)


def linked_names(url: str, links: Iterable[str]) -> set[str]:
    """Return the paths below the folder `url` that the links on its index page lead to."""
    folder = urlsplit(url)
    folder_path = unquote(folder.path)
    server = _host_and_port(folder)
    names = set()
    for link in links:
        try:
            target = urlsplit(urljoin(url, html.unescape(link)))
            is_on_server = _host_and_port(target) == server
        except ValueError:  # a malformed link, such as "http://[host]/", leads to no file
            continue
        path = unquote(target.path)
        if is_on_server and path.startswith(folder_path) and not target.query:
            names.add(path.removeprefix(folder_path))
    return {name for name in names if name.strip("/") and not leads_out(name)}


def _host_and_port(url: SplitResult) -> tuple[str | None, int | None]:
    """Return where a URL leads, or raise `ValueError` if it is malformed or not of the web.

    The usual port is None, since a page that is served by https may link to its files by http.
    """
    if url.scheme not in _USUAL_PORTS:
        raise ValueError(url.scheme)
    port = url.port
    return url.hostname, None if port == _USUAL_PORTS[url.scheme] else port


def _is_well_formed(url: str) -> bool:
    try:
        _host_and_port(urlsplit(url))
    except ValueError:  # whose text may show a part of a password
        return False
    return True


def translate_error(cause: NetworkError, name: str) -> Exception:
    """Return what a backend raises for a request that failed on the way."""
    error = ConnectionError(f"Could not read {name}: {cause}")
    error.__cause__ = cause
    return error if cause.is_untrusted else Transient(error, timed_out=cause.timed_out)


def status_error(response: Response, name: str) -> Exception:
    """Return what a backend raises for a response that has an error's status."""
    status = response.status
    if status in (404, 410):
        return missing(name)
    if status in TRANSIENT_STATUSES:
        error = ConnectionError(f"Could not read {name}: HTTP {status}")
        return Transient(error, throttled=status in THROTTLING_STATUSES, headers=response.headers)
    code = errno.EACCES if status in (401, 403) else errno.EIO
    return OSError(code, f"The server answered {status}", name)


def _probed_version(response: Response, name: str) -> Version:
    """Return the version in the answer to a request for the first byte."""
    if response.status == 416:
        return PAST_THE_END
    version = stated_version(response.headers)
    if version.size < 0:
        return version._replace(size=_count_body(response, name))
    # Reading the one byte keeps the connection usable. A 200 has the whole file, so it is skipped.
    if response.status == 206:
        response.read_start(ERROR_BODY_BYTES)
    return version


def _count_body(response: Response, name: str) -> int:
    most = unsized_limit()
    size = 0
    for piece in response.pieces():
        size += len(piece)
        if size > most:
            raise unsized_too_long(name)
    return size


def _has_strong_etag(version: Version) -> bool:
    """Whether the tag is an ETag that any change of the bytes must change."""
    return version.tag != version.changed and not version.tag.startswith("W/")
