"""The backend for `gs://`, on Google's JSON API. An object's version is its generation."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from fsspec import AbstractFileSystem

from lazyres._os.private.data_libraries import has_client_certificate
from lazyres._storage import fsspec
from lazyres._storage.backend import (
    Backend,
    NoSuchObject,
    Page,
    StartOver,
    Version,
    missing,
    source_absent,
)
from lazyres._storage.clouds.bucket import (
    BucketBackend,
    Description,
    reading_json,
    refusal_error,
    split_bucket,
    unreadable_answer,
)
from lazyres._storage.clouds.settings import shared_login
from lazyres._storage.http.client import WebClient, open_client
from lazyres._storage.http.compression import COMPRESSIONS
from lazyres._storage.http.connection import Response
from lazyres._storage.key_ranges import KeyRange
from lazyres._storage.retry import RetryPolicy, Transient

# The end of a URL that names one generation of an object, as gcsfs and gcloud spell it.
_GENERATION = re.compile(r"(?:#|\?generation=)(\d+)\Z")
# An object's whole description has a kilobyte, of which these parts are needed.
_FIELDS = "name,size,generation,contentEncoding"
# gcsfs renews a token minutes before it expires, so it need not be asked for every request.
_SECONDS_BETWEEN_LOGINS = 10.0


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    with shared_login(_Login, url, options) as login:
        if login.needs_gcsfs():
            with fsspec.open_backend(url, options, is_folder) as backend:
                yield backend
        else:
            with open_client({}) as client:
                has_generations = bool(options.get("version_aware") or _GENERATION.search(url))
                yield GoogleBackend(client, login, url, is_folder, has_generations)


class _Login:
    """The settings of a gcsfs filesystem, and its current credentials. Thread-safe."""

    def __init__(self, fs: AbstractFileSystem) -> None:
        self.fs = fs
        self._lock = threading.Lock()
        self._headers: dict[str, str] = {}
        #: The time of `time.monotonic` until which the headers are used.
        self._expiry = -math.inf

    def needs_gcsfs(self) -> bool:
        """Whether the user has asked for a way to connect that only the filesystem itself knows."""
        kind = type(self.fs)
        if kind.__module__ != "gcsfs.core":  # the class with gRPC, or one of the user's own
            return True
        has_session_options = bool(self.fs.session_kwargs.keys() - {"trust_env"})
        return has_session_options or has_client_certificate(self.fs)

    def headers(self, name: str) -> dict[str, str]:
        if time.monotonic() >= self._expiry:
            with self._lock:
                if time.monotonic() >= self._expiry:
                    self._headers = self._fetch_headers(name)
                    self._expiry = time.monotonic() + _SECONDS_BETWEEN_LOGINS
        return self._headers

    def expire(self) -> None:
        self._expiry = -math.inf

    def _fetch_headers(self, name: str) -> dict[str, str]:
        headers: dict[str, str] = {}
        try:
            with fsspec.classifying(name):
                self.fs.credentials.apply(headers)
        except PermissionError as error:  # gcsfs reports an outage of the token's server alike
            raise Transient(error) from None
        return headers


class GoogleBackend(BucketBackend):
    pages_at_once = 32

    def __init__(
        self, client: WebClient, login: _Login, url: str, is_folder: bool, has_generations: bool
    ) -> None:
        super().__init__(client, url, is_folder)
        self._login = login
        #: Whether a key may end in the generation that it stands for.
        self._has_generations = has_generations
        bucket, self._root = split_bucket(url.partition("://")[2].lstrip("/"), url, is_folder)

        fs = login.fs
        endpoint = fs.base.removesuffix("/storage/v1/").rstrip("/")
        objects = f"storage/v1/b/{quote(bucket, safe='')}/o"
        self._objects_url = f"{endpoint}/{objects}"
        self._downloads_url = f"{endpoint}/download/{objects}"
        #: The end of every query.
        self._payer = ""
        if fs.requester_pays:
            project = fs.requester_pays if isinstance(fs.requester_pays, str) else fs.project
            self._payer = f"&userProject={quote(project or '', safe='')}"
        if isinstance(fs.requests_timeout, int | float):
            self.policy = RetryPolicy().with_users_timeout(fs.requests_timeout)

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        """Google's offsets take a `KeyRange` from `after` on, and up to but without `last`.

        So a key that equals a cut is in the upper half, where on S3 it is in the lower.
        """
        wanted = self._root + prefix
        keys = KeyRange.parse(cursor)
        listed, token = self._fetch_listing(wanted, keys, timeout)
        names = list(listed)
        if keys.stride and not _lie_in_order(names, keys):
            raise StartOver
        if keys.after and not keys.is_guess:  # the page before has ended with this key
            listed.pop(keys.after, None)
        objects = {
            name[len(self._root) :]: None if packed else version
            for name, (version, packed) in listed.items()
            if not name.endswith("/")
        }
        if not token:
            return Page(objects, [])

        # A token holds only for the same query. It is needed where no later key is known to start
        # from, since Google may send a page without any.
        if not keys.stride or not listed:
            return Page(objects, [keys._replace(token=token).cursor])
        rest = KeyRange(names[-1], keys.last, "", keys.stride)
        # There is no cut after the first page, so that a small bucket costs no further request.
        halves = rest.halves(names, wanted) if cursor else ()
        return Page(objects, [rest.cursor], halves)

    def _fetch_listing(
        self, prefix: str, keys: KeyRange, timeout: float | None
    ) -> tuple[dict[str, Description], str]:
        """Return a page's objects by their whole names, and the next page's token or ""."""
        query = {
            "prefix": prefix,
            "startOffset": keys.after,
            "endOffset": keys.last,
            "pageToken": keys.token,
            "fields": f"kind,nextPageToken,items({_FIELDS})",
            "prettyPrint": "false",
        }
        given = {name: value for name, value in query.items() if value}
        url = f"{self._objects_url}?{urlencode(given, quote_via=quote)}{self._payer}"
        try:
            text = self._fetch_page(url, self._login.headers(self.name), timeout, self.name)
        except NoSuchObject:
            raise _no_bucket(self.name) from None

        with reading_json(self.name):
            page = json.loads(text)
            items = page.get("items") or ()
            listed = {item["name"]: _description(item) for item in items}
            is_listing = page["kind"] == "storage#objects"
            if is_listing and all(name.startswith(prefix) for name in listed):
                return listed, str(page.get("nextPageToken") or "")
        raise unreadable_answer(self.name)

    def _download(
        self, key: str, tag: str, headers: Mapping[str, str], timeout: float | None
    ) -> Response:
        name = self.name + key
        path, generation = self._locate(key)
        generation = generation or tag
        url = f"{self._downloads_url}/{path}?alt=media{self._payer}"
        if generation:
            url += f"&generation={generation}"
        sent = {**self._login.headers(name), **headers}
        response = self._send(url, sent, timeout, name, self.hedge)
        # Google's ETag also changes with the metadata, and a listing has no such time.
        response.headers["etag"] = response.headers.get("x-goog-generation", generation)
        response.headers.pop("last-modified", None)
        return response

    def _describe(self, key: str, timeout: float | None) -> Description:
        name = self.name + key
        path, generation = self._locate(key)
        url = f"{self._objects_url}/{path}?fields={_FIELDS}{self._payer}"
        if generation:
            url += f"&generation={generation}"
        text = self._fetch_page(url, self._login.headers(name), timeout, name)
        with reading_json(name):
            return _description(json.loads(text))

    def _locate(self, key: str) -> tuple[str, str]:
        """Return the object's name as a step of a URL, and the generation that the user named."""
        name = self._root + key
        generation = ""
        named = _GENERATION.search(name) if self._has_generations else None
        if named:
            name = name[: named.start()]
            generation = named[1]
        if name in (".", ".."):  # which no object is called, and a server would take for a step
            raise missing(self.name + key)
        return quote(name, safe=""), generation

    def _error_for(self, response: Response, body: str, name: str) -> Exception:
        # A download's error is plain text, and any other is JSON.
        reason = body
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            reason = str(json.loads(body)["error"]["message"])
        if response.status == 404 and "bucket does not exist" in reason:
            return _no_bucket(name)
        if response.status == 401 and "Invalid Credentials" in reason:
            # Google says so for a token that has expired, and now and then for a good one.
            self._login.expire()
            return Transient(PermissionError(errno.EACCES, "Google refuses the token", name))
        return refusal_error(response, reason, name)


def _description(item: Mapping[str, Any]) -> Description:
    version = Version(int(item["size"]), str(item.get("generation", "")))
    if version.size < 0 or not re.fullmatch(r"\d*", version.tag):
        raise ValueError
    return Description(version, item.get("contentEncoding", "").lower() in COMPRESSIONS)


def _lie_in_order(names: list[str], keys: KeyRange) -> bool:
    """Whether the server has kept to the range, and sorted it. Some emulators do neither."""
    if not names:
        return True
    is_inside = names[0] >= keys.after and (not keys.last or names[-1] < keys.last)
    return is_inside and names == sorted(names)


def _no_bucket(name: str) -> FileNotFoundError:
    return source_absent(f"The bucket of {name} does not exist. Check its spelling.")
