"""What reading Google's buckets and Azure's containers has in common.

Both keep an object that was uploaded with a `Content-Encoding` as it came. Such an object is
*packed*: its stated size and its ranges are those of the compressed bytes. Users see it unpacked,
so it is fetched whole, and its ranges are cut from memory.
"""

from __future__ import annotations

import abc
import contextlib
import errno
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lazyres._storage.backend import (
    Backend,
    OpenPart,
    Part,
    Version,
    ranges_ignored,
)
from lazyres._storage.http.backend import status_error, translate_error
from lazyres._storage.http.client import WebClient
from lazyres._storage.http.compression import COMPRESSIONS, content_encoding, decompress
from lazyres._storage.http.connection import ERROR_BODY_BYTES, NetworkError, Response
from lazyres._storage.http.parts import (
    MAX_BUCKET_PAGE_BYTES,
    part_of_response,
    range_header,
    read_page,
)
from lazyres._storage.retry import TRANSIENT_STATUSES, Transient

_LONGEST_REASON = 500


class Description(NamedTuple):
    """An object as the service stores it."""

    version: Version
    is_packed: bool


class BucketBackend(Backend):
    """A version's tag is the service's own name for one content: a generation or an ETag."""

    counts_bytes = True

    def __init__(self, client: WebClient, url: str, is_folder: bool) -> None:
        self._client = client
        self.name = f"{url.rstrip('/')}/" if is_folder else url
        self.identity = self.name
        #: The key and content of the packed object whose size or range was asked for last.
        self._unpacked: tuple[str, Part] | None = None

    @abc.abstractmethod
    def _download(
        self, key: str, tag: str, headers: Mapping[str, str], timeout: float | None
    ) -> Response:
        """Ask for the object, of the version `tag` if that is given and the service can choose.

        The response's "etag" header is replaced by its version's tag.
        """

    @abc.abstractmethod
    def _describe(self, key: str, timeout: float | None) -> Description: ...

    @abc.abstractmethod
    def _error_for(self, response: Response, body: str, name: str) -> Exception:
        """Return what to raise for a response with an error's status, whose body starts so."""

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        unpacked = self._kept_content(key, version.tag) if version else None
        if unpacked is not None:
            return Part(unpacked.data[start:stop], unpacked.version)
        tag = "" if version is None or _is_fsspecs(version) else version.tag
        headers = range_header(start, stop)
        if not headers:
            return self._get_whole(key, tag, timeout)

        response = self._download(key, tag, headers, timeout)
        if response.status == 206 and not is_packed(response.headers):
            return part_of_response(response, self.name + key, start, stop, translate_error)
        response.close()
        return self._get_unanswered_range(key, start, stop, timeout)

    def stat(self, key: str, timeout: float | None) -> Version:
        described = self._describe(key, timeout)
        if described.is_packed:
            return self._unpack(key, described.version.tag, timeout).version
        return described.version

    def confirm(self, key: str, known: Version, timeout: float | None) -> Version:
        described = self._describe(key, timeout)
        if not described.is_packed:
            return described.version
        if described.version.tag == known.tag:
            return known
        return self._unpack(key, described.version.tag, timeout).version

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        return self.is_listed_as(old, new) or self.is_listed_as(new, old)

    def is_listed_as(self, known: Version, listed: Version) -> bool:
        tags = re.findall(r"\w+", known.tag) if _is_fsspecs(known) else [known.tag]
        return known.size == listed.size and listed.tag in tags

    def _get_whole(self, key: str, tag: str, timeout: float | None) -> Part:
        name = self.name + key
        # Google would otherwise unpack the object itself, with no length or checksum to verify.
        response = self._download(key, tag, {"accept-encoding": "gzip"}, timeout)
        part = part_of_response(response, name, 0, None, translate_error)
        encoding = content_encoding(response.headers)
        if encoding not in COMPRESSIONS:
            return part
        if encoding in ("br", "zstd"):
            raise OSError(
                f"{name} has the Content-Encoding {encoding}. Upload it with gzip or none."
            )
        data = decompress(part.data, encoding, name)
        return Part(data, part.version._replace(size=len(data)))

    def _get_unanswered_range(
        self, key: str, start: int, stop: int | None, timeout: float | None
    ) -> Part:
        """The service has not sent the range, so the object is packed or ends before it."""
        version, packed = self._describe(key, timeout)
        if packed:
            unpacked = self._unpack(key, version.tag, timeout)
            return Part(unpacked.data[start:stop], unpacked.version)
        if start >= version.size:
            return Part(b"", version)
        if start == 0 and stop is not None and stop >= version.size:
            return self._get_whole(key, version.tag, timeout)
        raise ranges_ignored(self.name + key)

    def _unpack(self, key: str, tag: str, timeout: float | None) -> Part:
        """Return all of a packed object, and keep it for its further ranges."""
        part = self._kept_content(key, tag) or self._get_whole(key, tag, timeout)
        if isinstance(part, OpenPart):
            part.close()
            raise Transient(ConnectionError(f"{self.name}{key} did not come whole."))
        part = Part(part.data, part.version._replace(tag=part.version.tag or tag))
        self._unpacked = (key, part)
        return part

    def _kept_content(self, key: str, tag: str) -> Part | None:
        if self._unpacked is None:
            return None
        kept_key, part = self._unpacked
        return part if (kept_key, part.version.tag) == (key, tag) else None

    def _send(
        self, url: str, headers: Mapping[str, str], timeout: float | None, name: str, hedge: bool
    ) -> Response:
        """Return a response with a body that was asked for, or a 416. Raise any other outcome."""
        try:
            # No redirect is followed, so the credentials in the headers reach no other server.
            response = self._client.send(url, url, headers, timeout, hedge)
            if response.status == 200 or (response.status in (206, 416) and "Range" in headers):
                return response
            body = response.read_start(ERROR_BODY_BYTES).decode(errors="replace")
        except NetworkError as error:
            raise translate_error(error, name) from None
        raise self._error_for(response, body, name)

    def _fetch_page(
        self, url: str, headers: Mapping[str, str], timeout: float | None, name: str
    ) -> bytes:
        response = self._send(url, headers, timeout, name, hedge=False)
        try:
            return read_page(response, name, MAX_BUCKET_PAGE_BYTES)
        except NetworkError as error:
            raise translate_error(error, name) from None


def split_bucket(path: str, url: str, is_folder: bool) -> tuple[str, str]:
    """Split "bucket/a/b" into the bucket, and the text that keys follow."""
    bucket, _, root = path.partition("/")
    if not bucket or not (root or is_folder):
        scheme = url.partition("://")[0]
        raise ValueError(f"{url} is not of the form {scheme}://bucket/key.")
    if is_folder and root:
        root = root.rstrip("/") + "/"
    return bucket, root


def is_packed(headers: Mapping[str, str]) -> bool:
    return content_encoding(headers) in COMPRESSIONS


def refusal_error(response: Response, reason: str, name: str) -> Exception:
    """Like `status_error`, with the service's own words where the status alone tells too little."""
    status = response.status
    if status == 404 or status in TRANSIENT_STATUSES:
        return status_error(response, name)
    code = errno.EACCES if status in (401, 403) else errno.EIO
    return OSError(code, f"The server answered {status}. {reason[:_LONGEST_REASON]}".strip(), name)


def unreadable_answer(name: str) -> Transient:
    """For a page with the status 200 that the service cannot have written, such as a proxy's."""
    problem = f"The server of {name} sent an answer that is cut off, or is not the service's."
    return Transient(ConnectionError(problem))


@contextlib.contextmanager
def reading_json(name: str) -> Iterator[None]:
    """Raise one error for all that text of another shape than the service's may cause."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise unreadable_answer(name) from None


def _is_fsspecs(version: Version) -> bool:
    """Whether a version was learnt through fsspec, as a cache may have it. Its tag is a list."""
    return version.tag.startswith("[")
