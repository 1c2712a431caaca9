"""Listing a bucket in ranges of keys, which can be fetched side by side.

S3 lists in order, from any name on. So any name will do as a cut between two ranges, and a bad
guess only costs a page. Nothing is known of the keys ahead, so a cut is guessed from the last page.
"""

from __future__ import annotations

import bisect
import json
import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from lazyres._storage.backend import UNSPLIT, Page, StartOver, Version, folder_of
from lazyres._storage.retry import Transient
from lazyres._storage.s3.retries import as_transient, backend_error, current_call
from lazyres._storage.s3.transport import BotoDict

if TYPE_CHECKING:
    from botocore.client import BaseClient

# The first cut is this many pages ahead, and each later one is this many times further.
_STRIDE_GROWTH = 4
# Each cut wastes part of a page, so a range with fewer pages is left whole.
_FEWEST_PAGES_TO_CUT = 6
# Where a sample of keys has one byte of a class, other keys are expected to have the rest: digits,
# capitals, small letters, and the later and first bytes of a character in UTF-8.
_BYTE_CLASSES = [
    frozenset(range(first, last + 1))
    for first, last in (b"09", b"AZ", b"az", b"\x80\xbf", b"\xc2\xf4")
]
# Keys come percent-encoded, so XML has nothing to escape in them.
_KEY = re.compile(r"<Key>([^<&\r]+)</Key>")
_ETAG = re.compile(r"<ETag>([^<&\r]+)</ETag>")
_SIZE = re.compile(r"<Size>(\d+)</Size>")


class _ListedObject(TypedDict):
    Key: str
    Size: int
    ETag: str


class BucketLister:
    """Lists one bucket. `list_objects(parameters, timeout)` makes one attempt at ListObjectsV2."""

    def __init__(
        self, bucket: str, list_objects: Callable[[BotoDict, float | None], BotoDict]
    ) -> None:
        self._bucket = bucket
        self._list_objects = list_objects
        #: A directory bucket of S3 Express, or its access point, lists whole folders in no order.
        self._is_directory = bucket.endswith(("--x-s3", "--xa-s3")) or ":s3express:" in bucket
        self._can_cut = not self._is_directory

    def page(self, root: str, prefix: str, cursor: str, timeout: float | None) -> Page:
        """Return a page of the keys that start with `root + prefix`, relative to `root`."""
        wanted = root + prefix
        keys = KeyRange.parse(cursor)
        entries, token = self._fetch(root, wanted, keys, timeout)
        names = [entry["Key"] for entry in entries]
        if cursor and keys.stride and not _is_increasing([keys.after, *names]):
            raise StartOver
        if self._is_directory:  # which was asked for the whole folder
            entries = [entry for entry in entries if entry["Key"].startswith(wanted)]

        # The entries from `end` on are left to another page.
        end = bisect.bisect_right(names, keys.last) if keys.last else len(names)
        is_last_page = end < len(names) or not token
        if keys.is_guess and names and end == len(names):
            # Told to start at a name that is no key, some servers end too early, or give a token
            # that skips a key. So hold back this page's last key, and start the next page after
            # the key before it. The reader checks that this `left_over` key turns up there.
            end = max(end - 1, 1)
            token = ""
            is_last_page = False
        objects = _objects(entries[:end], root)
        left_over = next(iter(_objects(entries[end:], root)), None)
        if is_last_page:
            return Page(objects, [], (), left_over)

        covered = [keys.after, *names[:end]]
        stride = keys.stride if self._can_cut and _is_increasing(covered) else 0
        rest = KeyRange(covered[-1], keys.last, token, stride)
        # There is no cut after the first page, so that a small bucket costs no further request.
        halves = rest.halves(covered, wanted) if cursor and stride and end else ()
        return Page(objects, [rest.cursor], halves, left_over)

    def _fetch(
        self, root: str, prefix: str, keys: KeyRange, timeout: float | None
    ) -> tuple[list[_ListedObject], str]:
        """Return the entries from the start of `keys` on, and the next page's token or ""."""
        parameters = {"Prefix": folder_of(prefix) if self._is_directory else prefix}
        if keys.token:
            parameters["ContinuationToken"] = keys.token
        elif keys.after:
            parameters["StartAfter"] = keys.after
        try:
            result = self._list_objects(parameters, timeout)
        except (BotoCoreError, ClientError) as error:
            is_refusal = isinstance(error, ClientError) and not as_transient(error)
            if is_refusal and "StartAfter" in parameters:  # the server may refuse only that
                raise StartOver from None
            raise backend_error(error, f"s3://{self._bucket}/{prefix}") from error.__cause__
        except ResponseParserError:
            result = {}

        # botocore takes any page with the status 200 for a listing, a proxy's error page too.
        is_listing = any(name in result for name in ("IsTruncated", "KeyCount", "Contents"))
        has_more = result.get("IsTruncated")
        token = result.get("NextContinuationToken", "") if has_more else ""
        if not is_listing or (has_more and token in ("", keys.token)):
            name = f"s3://{self._bucket}/{root}"
            problem = f"The server of {name} sent a listing that is cut off or not S3's."
            raise Transient(ConnectionError(problem))
        # MinIO may answer StartAfter with an empty last page, although keys follow.
        headers = result.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        if "MinIO" in headers.get("server", ""):
            self._can_cut = False
        return result.get("Contents", []), token


def _is_increasing(names: list[str]) -> bool:
    return all(map(operator.lt, names, names[1:]))


def _objects(entries: Iterable[_ListedObject], root: str) -> dict[str, Version | None]:
    return {
        entry["Key"][len(root) :]: Version(entry.get("Size", 0), entry.get("ETag", ""))
        for entry in entries
        if not _is_folder_marker(entry)
    }


def _is_folder_marker(entry: _ListedObject) -> bool:
    key = entry["Key"]
    return key.endswith("/") or (key.endswith("_$folder$") and not entry.get("Size"))


class KeyRange(NamedTuple):
    """The keys above `after`, up to and including `last`. As text, it is a listing's cursor."""

    after: str = ""
    #: Empty for the end of the bucket.
    last: str = ""
    #: The server's own name for the place of `after`, once it has given one.
    token: str = ""
    #: How many pages ahead the next cut should be. 0 if the server's order cannot be relied on.
    stride: int = _STRIDE_GROWTH
    #: Whether `after` is a cut, and so most likely no key.
    is_guess: bool = False

    @classmethod
    def parse(cls, cursor: str) -> KeyRange:
        if cursor == UNSPLIT:
            return cls(stride=0)
        return cls(*json.loads(cursor)) if cursor else cls()

    @property
    def cursor(self) -> str:
        return json.dumps(self)

    def halves(self, previous_keys: list[str], prefix: str) -> tuple[str, ...]:
        """Cut this range, which follows those keys, into two cursors. Empty if it seems short."""
        # A server may refuse to start at a name without the prefix, so only the rest is guessed.
        sample = [key[len(prefix) :] for key in (*previous_keys[::32], previous_keys[-1])]
        limit = self.last[len(prefix) :]
        cut = prefix + _guess_key_ahead(sample, limit, self.stride)
        if cut <= self.after or (self.last and cut >= self.last):
            return ()
        stride = self.stride * _STRIDE_GROWTH
        lower = self._replace(last=cut, stride=stride)
        upper = KeyRange(cut, self.last, "", stride, is_guess=True)
        return lower.cursor, upper.cursor


def _guess_key_ahead(sample: list[str], limit: str, pages: int) -> str:
    """Guess the key that is so many pages ahead, or halfway to `limit` if that is nearer.

    `sample` has keys of one page, from its first to its last. They are read as numbers, in which
    each place has the digits that it seems to use. A page from "img/0999" to "img/1999" spans
    1,000, so four pages ahead is "img/5999". The result is "" if `limit` is too near for a cut.
    """
    first = sample[0].encode()
    last = sample[-1].encode()
    # Three places after the common beginning are precise enough for a guess.
    width = len(os.path.commonprefix([first, last])) + 3  # noqa: RUF071

    def padded(key: str) -> bytes:
        return key.encode()[:width].ljust(width)

    known = [*sample, limit] if limit else sample
    places = [_digits_like(set(column)) for column in zip(*map(padded, known), strict=True)]
    position = _to_number(padded(sample[-1]), places)
    page_span = position - _to_number(padded(sample[0]), places)
    end = _to_number(padded(limit), places) if limit else math.prod(map(len, places))
    room = end - position
    if limit and room < _FEWEST_PAGES_TO_CUT * page_span:
        return ""
    guess = _from_number(position + min(pages * page_span, room // 2), places)
    return guess.decode(errors="ignore").rstrip()


def _digits_like(seen: set[int]) -> list[int]:
    """Return in order the bytes that one place of a key may have, given those seen there."""
    classes = [members for members in _BYTE_CLASSES if seen & members]
    return sorted(seen.union(*classes))


def _to_number(name: bytes, places: list[list[int]]) -> int:
    number = 0
    for digits, byte in zip(places, name, strict=True):
        number = number * len(digits) + digits.index(byte)
    return number


def _from_number(number: int, places: list[list[int]]) -> bytes:
    backwards = []
    for digits in reversed(places):
        number, index = divmod(number, len(digits))
        backwards.append(digits[index])
    return bytes(reversed(backwards))


def parse_entries_quickly(client: BaseClient) -> None:
    """Have the entries of the backend's listings parsed in a tenth of botocore's time."""
    # The wildcard puts this hook before botocore's check of a page, which parses all of it too.
    client.meta.events.register("before-parse.*.ListObjectsV2", _take_entries)


def _take_entries(response_dict: BotoDict, customized_response_dict: BotoDict, **_: Any) -> None:
    """Move the entries out of the XML into the result. botocore parses what is left."""
    # A user's own call must get every attribute of an entry.
    if response_dict["status_code"] != 200 or not current_call.get().is_from_backend:
        return
    body: bytes = response_dict["body"]
    start = body.find(b"<Contents>")
    stop = body.rfind(b"</Contents>") + len(b"</Contents>")
    text = body[start:stop].decode("latin-1").replace("&quot;", '"').replace("&#34;", '"')
    keys = _KEY.findall(text)
    sizes = _SIZE.findall(text)
    etags = _ETAG.findall(text)
    # Anything unusual, such as a comment or another element between entries, is left to botocore.
    count = text.count("</Contents><Contents>") + 1
    is_plain = text.isascii() and "<!" not in text and text.count("<Contents") == count
    if is_plain and len(keys) == len(sizes) == len(etags) == count:
        response_dict["body"] = body[:start] + body[stop:]
        customized_response_dict["Contents"] = [
            {"Key": key, "Size": int(size), "ETag": etag}
            for key, size, etag in zip(keys, sizes, etags, strict=True)
        ]
