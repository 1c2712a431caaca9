"""S3, and whatever speaks its protocol.

A call of boto3 costs over a millisecond of CPU. So a GET is a *direct GET* where possible: the last
request that boto3 made, repeated for another key. Whatever may need botocore's knowledge goes to
boto3: a redirect, a refusal of the keys or the signature, a proxy, a listing.
"""

from __future__ import annotations

import bisect
import contextlib
import operator
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError, RestXMLParser

from lazyres._fields.factory import shared
from lazyres._os.private.botocore import signing_credentials
from lazyres._runtime.errors import warn_once
from lazyres._storage.backend import (
    PAST_THE_END,
    Backend,
    Page,
    Part,
    StartOver,
    Version,
    changed,
    missing,
)
from lazyres._storage.http.connections import ConnectionPool
from lazyres._storage.http.response import NetworkError, Response, range_header, read_part
from lazyres._storage.retry import TRANSIENT_STATUSES, RetryPolicy, Transient
from lazyres._storage.s3.direct import (
    RequestTemplate,
    as_botocore_error,
    capture_requests,
    response_in,
)
from lazyres._storage.s3.listing import KeyRange
from lazyres._storage.s3.retries import OneAttempt, as_transient, status_and_code
from lazyres._storage.s3.session import S3Session, open_session
from lazyres._storage.urls import from_s3fs_names, split_url

# boto3 would get the same answer. Any other error may be the direct GET's own fault.
_SURE_ERRORS = (304, 404, 412, 416, *TRANSIENT_STATUSES)
_LONGEST_PAUSE = 1000


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    name, root = split_url(url)
    if not root and not is_folder:
        raise ValueError(f"{url} names a bucket. Add the file's key: s3://{name}/key.")
    if is_folder and root and not root.endswith("/"):
        root += "/"
    options = from_s3fs_names(options)
    pays = bool(options.pop("requester_pays", False))
    with (
        open_session(options) as session,
        shared((session, name, pays), lambda: _Bucket(session, name, pays)) as bucket,
    ):
        yield S3Backend(bucket, root)


class S3Backend(Backend):
    """Errors keep botocore's classes, but for a missing key and a changed object."""

    counts_bytes = True
    pages_at_once = 32

    def __init__(self, bucket: _Bucket, root: str) -> None:
        self._bucket, self._root, self.policy = bucket, root, bucket.session.policy
        self.name = f"s3://{bucket.name}/{root}"
        self.identity = f"{bucket.session.client.meta.endpoint_url} {self.name}"

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        conditions = range_header(start, stop)
        if version and version.tag:
            conditions["IfMatch"] = version.tag
        try:
            return self._get(key, start, stop, conditions, timeout)
        except ClientError as error:
            if status_and_code(error)[0] != 400 or not version or "Range" in conditions:
                raise
        return self.get(key, 0, version.size, version, timeout)  # it may know only ranges

    def confirm(self, key: str, known: Version, timeout: float | None) -> Version:
        # The range keeps the answer short if the object has changed.
        conditions = {**range_header(0, 1), "IfNoneMatch": known.tag}
        try:
            (part := self._get(key, 0, 1, conditions, timeout)).close()
        except ClientError as error:
            if status_and_code(error)[0] != 304:
                raise
            return known
        return part.version

    def _get(
        self,
        key: str,
        start: int,
        stop: int | None,
        conditions: dict[str, str],
        timeout: float | None,
    ) -> Part:
        name = self.name + key
        try:
            response = self._bucket.get(self._root + key, conditions, timeout, self.hedge)
        except (BotoCoreError, ClientError) as error:
            # SSO has a 404 of its own, which says nothing about the key.
            is_from_s3 = getattr(error, "operation_name", "") == "GetObject"
            status, code = status_and_code(error) if is_from_s3 else (0, "")
            if status == 416:
                return Part(b"", PAST_THE_END)
            if status == 412:
                raise changed(name) from error
            # A gateway that has lost its route answers 404 too, but with a page of its own.
            if code == "NoSuchKey" or (status == 404 and _has_no_body(error)):
                raise missing(name) from None
            raise _failure(error, name) from error.__cause__
        return read_part(response, name, start, stop, _broken_body)

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        return old[:2] == new[:2]  # a listing's version has no time, and an ETag says it all

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        keys, wanted = KeyRange.parse(cursor), self._root + prefix
        items, token = self._list_page(wanted, keys, timeout)
        names = [item["Key"] for item in items]
        if cursor and keys.stride and not _is_increasing([keys.after, *names]):
            raise StartOver
        if self._bucket.is_directory:  # it was asked for the whole folder
            items = [item for item in items if item["Key"].startswith(wanted)]
        end = bisect.bisect_right(names, keys.last) if keys.last else len(names)
        is_last = end < len(names) or not token
        if keys.is_guess and 0 < end == len(names):
            # Told to start at a name that is no key, some servers end too early, or give a token
            # that skips a key. So the next page starts at a key, and must repeat this one's last.
            end, token, is_last = end - 1 or 1, "", False
        objects = self._objects(items[:end])
        left_over = next(iter(self._objects(items[end:])), None)
        if is_last:
            return Page(objects, [], (), left_over)
        names = [keys.after, *names[:end]]
        stride = keys.stride if self._bucket.lists_ranges and _is_increasing(names) else 0
        rest = KeyRange(names[-1], keys.last, token, stride)
        # Not after the first page, so that a small bucket costs no further request.
        halves = rest.halves(names, wanted) if cursor and stride and end else ()
        return Page(objects, [rest.cursor], halves, left_over)

    def is_empty(self, timeout: float | None) -> bool:
        try:
            return super().is_empty(timeout)
        except ClientError:  # the keys may be allowed to list only some prefixes, or none
            return False

    def _objects(self, items: Iterable[dict[str, Any]]) -> dict[str, Version | None]:
        return {
            item["Key"][len(self._root) :]: Version(item.get("Size", 0), item.get("ETag", ""))
            for item in items
            if not _is_folder_marker(item)
        }

    def _list_page(self, prefix: str, keys: KeyRange, timeout: float | None) -> tuple[Any, str]:
        """The entries from the start of `keys` on, and the token for the next page, if any."""
        parameters = {"Prefix": prefix}
        if self._bucket.is_directory:  # which takes only whole folders
            parameters["Prefix"] = prefix[: prefix.rfind("/") + 1]
        if keys.token:
            parameters["ContinuationToken"] = keys.token
        elif keys.after:
            parameters["StartAfter"] = keys.after
        name = f"s3://{self._bucket.name}/{prefix}"
        try:
            result = self._bucket.call("ListObjectsV2", parameters, timeout)
        except (BotoCoreError, ClientError) as error:
            is_refusal = isinstance(error, ClientError) and not as_transient(error)
            if is_refusal and "StartAfter" in parameters:  # perhaps only of that
                raise StartOver from None
            raise _failure(error, name) from error.__cause__
        except ResponseParserError:
            result = {}
        # botocore takes any page with the status 200 for a listing, a proxy's error page too.
        is_listing = not result.keys().isdisjoint(("IsTruncated", "KeyCount", "Contents"))
        token = result.get("NextContinuationToken", "") if result.get("IsTruncated") else ""
        if not is_listing or (result.get("IsTruncated") and token in ("", keys.token)):
            problem = f"The server of {self.name} sent a listing that is cut off or not S3's."
            raise Transient(ConnectionError(problem))
        # MinIO may answer StartAfter with an empty last page, though keys follow.
        if "MinIO" in result.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("server", ""):
            self._bucket.lists_ranges = False
        return result.get("Contents", []), token


def _is_increasing(names: list[str]) -> bool:
    return all(map(operator.lt, names, names[1:]))


def _has_no_body(error: Any) -> bool:
    return bool(
        error.response["ResponseMetadata"].get("HTTPHeaders", {}).get("content-length") == "0"
    )


def _is_folder_marker(item: dict[str, Any]) -> bool:
    key: str = item["Key"]
    return key.endswith("/") or (key.endswith("_$folder$") and not item["Size"])


def _failure(error: Exception, name: str) -> Exception:
    error.args = (f"{name}: {error}",)
    return as_transient(error) or error


def _broken_body(error: NetworkError, name: str) -> Exception:
    return _failure(as_botocore_error(error, name, in_body=True), name)


class _Bucket:
    """Sends one attempt at a request, by a direct GET or by boto3. A worker's stores share it."""

    def __init__(self, session: S3Session, name: str, requester_pays: bool) -> None:
        self.session, self.name = session, name
        #: Whether it is a directory bucket of S3 Express, or an access point of one.
        self.is_directory = name.endswith(("--x-s3", "--xa-s3")) or ":s3express:" in name
        self.lists_ranges = not self.is_directory
        self._parameters = {
            "Bucket": name,
            **({"RequestPayer": "requester"} if requester_pays else {}),
        }
        self._credentials = signing_credentials(session.client)
        self._lock = threading.Lock()
        self._is_prepared = False
        self._template: RequestTemplate | None = None
        #: How often in a row boto3 has succeeded where a direct GET was refused.
        self._rejections = 0
        #: The number of GETs to leave to boto3 before the next direct one.
        self._pause = 0

    def call(self, operation: str, parameters: dict[str, Any], timeout: float | None) -> Any:
        once = OneAttempt(RetryPolicy(timeout=timeout))
        return self.session.call(operation, {**self._parameters, **parameters}, once)

    def get(
        self, key: str, conditions: dict[str, str], timeout: float | None, hedge: bool
    ) -> Response:
        """A response with the object's bytes, or one of botocore's errors."""
        if not self._is_prepared:
            self._prepare()
        template, rejections = self._template, None
        if self._pause > 0:
            self._pause -= 1
        elif template and (pool := self.session.http.pool(template.origin)):
            rejections = self._rejections
            keys = template.region is not None and self._credentials.get_frozen_credentials()
            request = template.request(key, conditions, keys, int(time.time()))
            if response := self._get_directly(pool, request, timeout, hedge):
                self._rejections = 0
                return response
        elif template:
            self._warn("it is behind a proxy, or needs a client certificate")
        result = self._get_by_boto3(key, conditions, timeout)
        # The direct GET was refused and boto3's was not. If many were at once, the first counts.
        if rejections == self._rejections:
            self._record_rejection()
        return response_in(result, timeout)

    def _prepare(self) -> None:
        """Take the first template from a request that boto3 prepares and never sends."""
        with self._lock:
            if not self._is_prepared:
                with contextlib.suppress(ClientError):  # a mock's answer
                    self._get_by_boto3("key", {}, None, dry_run=True)
                self._is_prepared = True

    def _get_directly(
        self, pool: ConnectionPool, request: bytes, timeout: float | None, hedge: bool
    ) -> Response | None:
        """None if boto3 should try."""
        client = self.session.client
        try:
            response = pool.send(request, timeout, hedge)
            if response.status in (200, 206):
                return response
            body = response.read()
        except NetworkError as error:
            raise as_botocore_error(error, client.meta.endpoint_url) from error.__cause__
        if response.status not in _SURE_ERRORS:
            return None
        answer = {"status_code": response.status, "headers": response.headers, "body": body}
        parsed = RestXMLParser().parse(answer, None)  # type: ignore[arg-type]
        raise client.exceptions.from_code(parsed["Error"].get("Code"))(parsed, "GetObject")

    def _get_by_boto3(
        self, key: str, conditions: dict[str, str], timeout: float | None, dry_run: bool = False
    ) -> Any:
        """The request that boto3 sends last, after any redirect, is the template from then on."""
        with capture_requests(dry_run=dry_run) as requests:
            try:
                return self.call("GetObject", {"Key": key, **conditions}, timeout)
            finally:
                if requests:
                    self._template = RequestTemplate.of(requests[-1], key)
                    if self._template is None:
                        self._warn("its requests have another signature or further headers")

    def _record_rejection(self) -> None:
        """One is normal: a redirect, or renewed keys. But if the server never accepts a direct GET,
        each read costs two requests. So they become rarer, and never stop."""
        self._pause = min(2 ** min(self._rejections, 16) - 1, _LONGEST_PAUSE)
        self._rejections += 1
        if self._rejections == 3:
            self._warn("its server refuses the requests that lazyres signs")

    def _warn(self, reason: str) -> None:
        warn_once(
            f"s3://{self.name} is read through boto3, at ten times the CPU, because {reason}."
        )
