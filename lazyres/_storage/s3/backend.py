"""The backend for `s3://` URLs.

A call of boto3 costs over a millisecond of CPU. So where possible a read is a *direct GET*: the
last request that boto3 made, repeated for another key and signed here in a tenth of the time.
Endpoints, addressing styles, regions and credentials stay botocore's business. So does whatever may
need its knowledge: a redirect, refused credentials or signatures, a proxy, a listing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import hmac
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlsplit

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
    RangesIgnored,
    Version,
    missing,
)
from lazyres._storage.http.connection import ERROR_BODY_BYTES, NetworkError, Response, header_lines
from lazyres._storage.http.parts import part_of_response, range_header
from lazyres._storage.http.pool import ConnectionPool, Origin
from lazyres._storage.retry import TRANSIENT_STATUSES, RetryPolicy, RetryState, Transient
from lazyres._storage.s3.listing import BucketLister
from lazyres._storage.s3.retries import ClientCall, backend_error, response_headers, status_and_code
from lazyres._storage.s3.session import S3Session, open_session
from lazyres._storage.s3.transport import BotoDict, DryRunEnded, as_botocore_error, response_of
from lazyres._storage.urls import from_s3fs_names, split_url

if TYPE_CHECKING:
    from botocore.awsrequest import AWSPreparedRequest
    from botocore.credentials import ReadOnlyCredentials

#: A GET's IfNoneMatch and Range, by these names of boto3's.
Conditions = dict[str, str]

# boto3 would get these errors too. Any other error may be the direct GET's own fault.
_FINAL_STATUSES = (304, 404, 416, *TRANSIENT_STATUSES)
# What botocore's parsers raise for a size that is no number, say, or for XML of another shape.
_PARSING_ERRORS = (
    ResponseParserError,
    AttributeError,
    LookupError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)
# A server that keeps refusing direct GETs is still tried once in this many reads.
_MAX_GETS_TO_SKIP = 1000
_REFUSALS_TO_WARN = 3

# The headers of the conditions, in the alphabetical order that a signature needs.
_CONDITION_HEADERS = (("IfNoneMatch", "if-none-match"), ("Range", "range"))
# A request with any other header does something that a template would leave out.
_ORDINARY_HEADERS = {
    *("amz-sdk-invocation-id", "amz-sdk-request", "authorization", "if-none-match"),
    *("range", "user-agent", "x-amz-checksum-mode", "x-amz-content-sha256", "x-amz-date"),
    *("x-amz-request-payer", "x-amz-security-token", "x-amzn-trace-id"),
}
_SIGV4 = re.compile(r"AWS4-HMAC-SHA256 Credential=.+/\d{8}/(?P<region>[^/]*)/s3/aws4_request,")
_NEEDS_NO_QUOTING = re.compile(r"[\w./~-]*", re.ASCII)
_EMPTY_SHA256 = hashlib.sha256().hexdigest()


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    name, root = split_url(url)
    if not root and not is_folder:
        raise ValueError(f"{url} names a bucket. Add the file's key: s3://{name}/key.")
    if is_folder and root and not root.endswith("/"):
        root += "/"
    options = from_s3fs_names(options)
    requester_pays = bool(options.pop("requester_pays", False))
    with open_session(options) as session:
        key = (session, name, requester_pays)
        with shared(key, lambda: _Bucket(session, name, requester_pays)) as bucket:
            yield S3Backend(bucket, root)


class S3Backend(Backend):
    """Errors keep botocore's classes, except for a missing key and a changed object."""

    counts_bytes = True
    pages_at_once = 32

    def __init__(self, bucket: _Bucket, root: str) -> None:
        self._bucket = bucket
        self._root = root
        self.policy = bucket.session.policy
        self.name = f"s3://{bucket.name}/{root}"
        self.identity = f"{bucket.session.client.meta.endpoint_url} {self.name}"

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        # There is no If-Match, since the reader compares the answer's ETag. Some servers want that
        # header with quotes and some without, and a weak ETag matches on none.
        conditions = range_header(start, stop)
        try:
            return self._get(key, start, stop, conditions, timeout)
        except ClientError as error:
            status, _ = status_and_code(error)
            if status != 400 or not version or "Range" in conditions:
                raise
        # A server that refuses a GET of the whole object may still serve it as a range.
        return self.get(key, 0, version.size, version, timeout)

    def stat(self, key: str, timeout: float | None) -> Version:
        try:
            return super().stat(key, timeout)
        except RangesIgnored:  # as for an object that the server unpacks while it sends it
            part = self.get(key, 0, None, None, timeout)
        part.close()
        return part.version

    def confirm(self, key: str, known: Version, timeout: float | None) -> Version:
        # The range keeps the answer short if the object has changed.
        conditions = {**range_header(0, 1), "IfNoneMatch": known.tag}
        try:
            part = self._get(key, 0, 1, conditions, timeout)
        except ClientError as error:
            status, _ = status_and_code(error)
            if status == 304:
                return known
            raise
        except RangesIgnored:
            return self.stat(key, timeout)
        part.close()
        return part.version

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        # A version from a listing has no time, and S3's ETag tells every change.
        return self.is_listed_as(old, new)

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        return self._bucket.lister.page(self._root, prefix, cursor, timeout)

    def is_empty(self, timeout: float | None) -> bool:
        try:
            return super().is_empty(timeout)
        except ClientError:  # the credentials may allow listing only some prefixes, or none
            return False

    def _get(
        self, key: str, start: int, stop: int | None, conditions: Conditions, timeout: float | None
    ) -> Part:
        name = self.name + key
        try:
            response = self._bucket.get(self._root + key, conditions, timeout, self.hedge)
        except (BotoCoreError, ClientError) as error:
            # Fetching credentials may fail with a 404 too, which says nothing about the key.
            if isinstance(error, ClientError) and error.operation_name == "GetObject":
                status, code = status_and_code(error)
                if status == 416:
                    return Part(b"", PAST_THE_END)
                # A gateway that has lost its route answers 404 too, but with a page of its own.
                has_no_body = response_headers(error).get("content-length") == "0"
                if code == "NoSuchKey" or (status == 404 and has_no_body):
                    raise missing(name) from None
            raise backend_error(error, name) from error.__cause__
        return part_of_response(response, name, start, stop, _translate_body_error)


def _translate_body_error(error: NetworkError, name: str) -> Exception:
    return backend_error(as_botocore_error(error, name, in_body=True), name)


class _Bucket:
    """Makes one attempt at a request, by a direct GET or by boto3. A worker's stores share it."""

    def __init__(self, session: S3Session, name: str, requester_pays: bool) -> None:
        self.session = session
        self.name = name
        self.lister = BucketLister(name, self._list_objects)
        self._parameters = {"Bucket": name}
        if requester_pays:
            self._parameters["RequestPayer"] = "requester"
        self._credentials = signing_credentials(session.client)
        self._lock = threading.Lock()
        self._has_made_dry_run = False
        self._template: RequestTemplate | None = None
        #: How often in a row boto3 has succeeded where a direct GET was refused.
        self._refusals = 0
        #: How many GETs to leave to boto3 before the next direct one.
        self._gets_to_skip = 0

    def get(self, key: str, conditions: Conditions, timeout: float | None, hedge: bool) -> Response:
        """Return a response with the object's bytes, or raise one of botocore's errors."""
        if not self._has_made_dry_run:
            self._make_dry_run()
        template = self._template
        if template is None or self._gets_to_skip > 0:
            self._gets_to_skip = max(self._gets_to_skip - 1, 0)
            return self._get_by_boto3(key, conditions, timeout)
        pool = self.session.http.pools.get(template.origin)
        if pool is None:
            self._warn("it is behind a proxy, or needs a client certificate")
            return self._get_by_boto3(key, conditions, timeout)

        refusals = self._refusals
        credentials = (
            None if template.region is None else self._credentials.get_frozen_credentials()
        )
        request = template.request(key, conditions, credentials, int(time.time()))
        response = self._get_directly(pool, request, timeout, hedge)
        if response is not None:
            self._refusals = 0
            return response
        response = self._get_by_boto3(key, conditions, timeout)
        if refusals == self._refusals:  # of many GETs that were refused at once, one counts
            self._count_refusal()
        return response

    def _get_directly(
        self, pool: ConnectionPool, request: bytes, timeout: float | None, hedge: bool
    ) -> Response | None:
        """Return None if the request was refused in a way that boto3's might not be."""
        client = self.session.client
        try:
            response = pool.send(request, timeout, hedge)
            if response.status in (200, 206):
                return response
            body = response.read_start(ERROR_BODY_BYTES)
        except NetworkError as error:
            raise as_botocore_error(error, client.meta.endpoint_url) from error.__cause__
        if response.status not in _FINAL_STATUSES:
            return None
        answer = {"status_code": response.status, "headers": response.headers, "body": body}
        parsed = RestXMLParser().parse(answer, None)  # type: ignore[arg-type]
        # The type stubs say that `from_code` returns an instance, but it returns a class.
        error_class: Any = client.exceptions.from_code(str(parsed["Error"].get("Code")))
        raise error_class(parsed, "GetObject")

    def _get_by_boto3(self, key: str, conditions: Conditions, timeout: float | None) -> Response:
        return response_of(self._get_object(key, conditions, _one_attempt(timeout)), timeout)

    def _make_dry_run(self) -> None:
        """Take the first template from a request that boto3 prepares and never sends."""
        with self._lock:
            if self._has_made_dry_run:
                return
            call = _one_attempt(timeout=None)
            call.is_dry_run = True
            with contextlib.suppress(DryRunEnded, ClientError):  # a mock may answer with an error
                self._get_object("key", {}, call)
            self._has_made_dry_run = True

    def _get_object(self, key: str, conditions: Conditions, call: ClientCall) -> BotoDict:
        """Call boto3. Its last request, after any redirect, becomes the template."""
        try:
            return self._call("GetObject", {"Key": key, **conditions}, call)
        finally:
            if call.last_request is not None:
                self._template = RequestTemplate.of(call.last_request, key)
                if self._template is None:
                    self._warn("its requests have another signature or further headers")

    def _list_objects(self, parameters: BotoDict, timeout: float | None) -> BotoDict:
        return self._call("ListObjectsV2", parameters, _one_attempt(timeout))

    def _call(self, operation: str, parameters: BotoDict, call: ClientCall) -> BotoDict:
        try:
            return self.session.call(operation, {**self._parameters, **parameters}, call)
        except _PARSING_ERRORS:
            if not call.has_response:
                raise
        name = f"s3://{self.name}/{parameters.get('Key') or parameters.get('Prefix', '')}"
        problem = f"The server of {name} sent an answer that is cut off or not S3's."
        raise Transient(ConnectionError(problem))

    def _count_refusal(self) -> None:
        """Make direct GETs rarer, since a refused one costs its read a second request.

        One refusal is normal, after a redirect or renewed credentials, and so skips nothing.
        """
        exponent = min(self._refusals, 16)
        self._gets_to_skip = min(2**exponent - 1, _MAX_GETS_TO_SKIP)
        self._refusals += 1
        if self._refusals == _REFUSALS_TO_WARN:
            self._warn("its server refuses the requests that lazyres signs")

    def _warn(self, reason: str) -> None:
        warn_once(
            f"s3://{self.name} is read through boto3, at ten times the CPU, because {reason}."
        )


def _one_attempt(timeout: float | None) -> ClientCall:
    return ClientCall(RetryState(RetryPolicy(timeout=timeout)), is_from_backend=True)


class RequestTemplate(NamedTuple):
    """Where a bucket's GETs go and how they are signed, as learnt from a request of botocore's."""

    origin: Origin
    #: What comes before the key.
    path: str
    #: The region to sign for, or None for anonymous requests.
    region: str | None
    requester_pays: bool
    wants_checksum: bool

    @classmethod
    def of(cls, request: AWSPreparedRequest, key: str) -> RequestTemplate | None:
        """Return the template of botocore's GET for `key`, or None if that GET is unusual."""
        headers = {name.lower(): value for name, value in request.headers.items()}
        url = urlsplit(request.url)
        quoted_key = _quote(key)
        if url.query or url.username or not url.hostname or not url.path.endswith(f"/{quoted_key}"):
            return None
        if headers.keys() - _ORDINARY_HEADERS:
            return None
        region = None
        authorization = headers.get("authorization")
        if authorization:
            text = authorization.decode() if isinstance(authorization, bytes) else authorization
            signature = _SIGV4.match(text)
            if signature is None:
                return None
            region = signature["region"]
        return cls(
            origin=Origin.of(url),
            path=url.path.removesuffix(quoted_key),
            region=region,
            requester_pays="x-amz-request-payer" in headers,
            wants_checksum="x-amz-checksum-mode" in headers,
        )

    def request(
        self, key: str, conditions: Conditions, credentials: ReadOnlyCredentials | None, second: int
    ) -> bytes:
        """Return a GET for this Unix time, signed by AWS Signature Version 4 unless anonymous."""
        path = self.path + (key if _NEEDS_NO_QUOTING.fullmatch(key) else _quote(key))
        # Every read runs this, so the headers are put together as text and never sorted.
        lines = f"host: {self.origin.host}\r\n"
        names = "host"
        if conditions:
            for parameter, name in _CONDITION_HEADERS:
                value = conditions.get(parameter)
                if value:
                    lines += f"{name}: {value}\r\n"
                    names += f";{name}"
        common = _common_headers(self, credentials, second)
        signature = ""
        if common.signer is not None:
            names += common.signed_names
            canonical_headers = lines.replace(": ", ":").replace("\r", "") + common.canonical
            canonical_request = f"GET\n{path}\n\n{canonical_headers}\n{names}\n{_EMPTY_SHA256}"
            signer = common.signer.copy()
            signer.update(hashlib.sha256(canonical_request.encode()).hexdigest().encode())
            signature = f", SignedHeaders={names}, Signature={signer.hexdigest()}"
        return f"GET {path} HTTP/1.1\r\n{lines}{common.lines}{signature}\r\n\r\n".encode("latin-1")


def _quote(key: str) -> str:
    return quote(key, safe="/~")


class _CommonHeaders(NamedTuple):
    """The headers that all of a template's requests have in common during one second."""

    #: As they are sent. If they are signed, they end in the first half of `authorization`.
    lines: str
    #: The signed ones as the canonical request has them, and their names, each after a ";".
    canonical: str = ""
    signed_names: str = ""
    #: It has been fed all of the string to sign but its end, the hash of the canonical request.
    signer: hmac.HMAC | None = None


@functools.lru_cache(maxsize=16)
def _common_headers(
    template: RequestTemplate, credentials: ReadOnlyCredentials | None, second: int
) -> _CommonHeaders:
    headers = {}
    if template.wants_checksum:
        headers["x-amz-checksum-mode"] = "ENABLED"
    if template.requester_pays:
        headers["x-amz-request-payer"] = "requester"
    if credentials is None:
        return _CommonHeaders(header_lines({**headers, "user-agent": "lazyres"}))

    timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
    headers["x-amz-content-sha256"] = _EMPTY_SHA256
    headers["x-amz-date"] = timestamp
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    signed = sorted(headers)
    canonical = "".join(f"{name}:{headers[name]}\n" for name in signed)
    signed_names = "".join(f";{name}" for name in signed)

    scope = f"{timestamp[:8]}/{template.region}/s3/aws4_request"
    signing_key = f"AWS4{credentials.secret_key}".encode()
    for part in scope.split("/"):
        signing_key = hmac.digest(signing_key, part.encode(), "sha256")
    signer = hmac.new(signing_key, f"AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n".encode(), "sha256")

    headers["user-agent"] = "lazyres"
    headers["authorization"] = f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}"
    return _CommonHeaders(header_lines(headers), canonical, signed_names, signer)
