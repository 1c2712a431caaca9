"""Reading one bucket: the tuned path first, and boto3 for whatever that does not settle."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from typing import Any, NamedTuple

from botocore.exceptions import BotoCoreError, ClientError

from lazyres.core.turns import waiting
from lazyres.fields.remote import ChangedError, checked_size, range_header
from lazyres.fields.retry import TRANSIENT_STATUSES, Attempts
from lazyres.fields.s3.body import status_of
from lazyres.fields.s3.retries import budget
from lazyres.fields.s3.tuned import TunedPath


class Blob(NamedTuple):
    data: bytes
    etag: str | None
    #: Of the whole object. None when the range starts past its end.
    size: int | None


class Bucket:
    """Thread-safe. A missing key is a `FileNotFoundError`; other errors keep botocore's class."""

    def __init__(self, client: Any, name: str, requester_pays: bool) -> None:
        self.client, self.name = client, name
        self._parameters = {"Bucket": name}
        if requester_pays:
            self._parameters["RequestPayer"] = "requester"
        self._tuned = TunedPath(client, self._parameters)

    def url(self, key: str) -> str:
        return f"s3://{self.name}/{key}"

    def get(
        self, key: str, start: int = 0, stop: int | None = None, etag: str | None = None
    ) -> Blob:
        """A range that is not empty, of one version of an object: `etag`'s, if that is given."""
        span = None if start == 0 and stop is None else range_header(start, stop)
        attempts = Attempts(self.client.retry_policy)
        with waiting():
            try:
                data, found, content_range = self._get(key, span, etag, attempts)
            except (BotoCoreError, ClientError) as error:
                status = status_of(error) if isinstance(error, ClientError) else 0
                if etag and status in (404, 412):
                    raise ChangedError.of(self.url(key)) from error
                if status == 416:
                    return Blob(b"", None, None)
                if isinstance(error, ClientError) and _is_missing_key(error):
                    raise FileNotFoundError(errno.ENOENT, "No such object", self.url(key)) from None
                self._name(error, key)
                raise
        if etag and found != etag:
            raise ChangedError.of(self.url(key))
        if span is None and content_range is None:
            return Blob(data, found, len(data))
        return Blob(data, found, checked_size(self.url(key), start, stop, content_range, len(data)))

    def keys(self, prefix: str) -> Iterator[str]:
        """Every key that starts with `prefix`, less folder markers."""
        pages = self.client.get_paginator("list_objects_v2")
        try:
            for page in pages.paginate(Prefix=prefix, **self._parameters):
                for item in page.get("Contents", ()):
                    key = item["Key"]
                    if not key.endswith("/") and not (
                        key.endswith("_$folder$") and not item["Size"]
                    ):
                        yield key
        except (BotoCoreError, ClientError) as error:
            self._name(error, prefix)
            raise

    def _get(
        self, key: str, span: str | None, etag: str | None, attempts: Attempts
    ) -> tuple[bytes, str | None, str | None]:
        route, refused = self._tuned.find_route(), False
        if route and attempts.is_first_of_several:
            try:
                outcome = self._tuned.get(route, key, span, etag)
            except OSError:
                attempts.again()
            else:
                if outcome and outcome[0].status in (200, 206):
                    headers = outcome[0].headers
                    return outcome[1], headers.get("etag"), headers.get("content-range")
                if outcome and outcome[0].status in TRANSIENT_STATUSES:
                    attempts.again()
                else:
                    refused = True
        result = self._get_through_boto3(key, span, etag, attempts)
        if refused:
            self._tuned.misunderstood(route)
        return result

    def _get_through_boto3(
        self, key: str, span: str | None, etag: str | None, attempts: Attempts
    ) -> tuple[bytes, str | None, str | None]:
        conditions = {name: value for name, value in [("Range", span), ("IfMatch", etag)] if value}
        token = budget.set(attempts)
        try:
            while True:
                try:
                    with self._tuned.following(key):
                        response = self.client.get_object(Key=key, **self._parameters, **conditions)
                    with response["Body"]:
                        data = response["Body"].read()
                    return data, response.get("ETag"), response.get("ContentRange")
                except ChangedError:  # any one version will do, unless the caller has named one
                    if etag or not attempts.again():
                        raise
        finally:
            budget.reset(token)

    def _name(self, error: Exception, key: str) -> None:
        error.args = (f"{self.url(key)}: {error}",)


def _is_missing_key(error: ClientError) -> bool:
    return status_of(error) == 404 and error.response["Error"].get("Code") != "NoSuchBucket"
