"""Listing an S3 bucket in ranges of keys, also where its server is only compatible with S3."""

from __future__ import annotations

import bisect
import operator
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypedDict

from botocore.exceptions import BotoCoreError, ClientError

from lazyres._storage.backend import Page, StartOver, Version, folder_of
from lazyres._storage.key_ranges import KeyRange
from lazyres._storage.retry import Transient
from lazyres._storage.s3.retries import as_transient, backend_error, current_call
from lazyres._storage.s3.transport import BotoDict

if TYPE_CHECKING:
    from botocore.client import BaseClient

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

        # botocore takes any page with the status 200 for a listing, a proxy's error page too.
        is_listing = any(name in result for name in ("IsTruncated", "KeyCount", "Contents"))
        entries = result.get("Contents", [])
        has_more = result.get("IsTruncated")
        token = result.get("NextContinuationToken", "") if has_more else ""
        if (
            not is_listing
            or not all(map(_is_entry, entries))
            or (has_more and token in ("", keys.token))
        ):
            name = f"s3://{self._bucket}/{root}"
            problem = f"The server of {name} sent a listing that is cut off or not S3's."
            raise Transient(ConnectionError(problem))
        # MinIO may answer StartAfter with an empty last page, although keys follow.
        headers = result.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        if "MinIO" in headers.get("server", ""):
            self._can_cut = False
        return entries, token


def _is_entry(entry: BotoDict) -> bool:
    """botocore leaves a missing element out, and makes a list of a repeated one."""
    return isinstance(entry.get("Key"), str) and isinstance(entry.get("ETag", ""), str)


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
