"""The backend for `hf://`, which reads the Hugging Face Hub as a web server.

The Hub rations two kinds of request, in windows of five minutes: calls of its API, and *resolving*
a file to a signed URL on its CDN. So only a listing calls the API, and a file is resolved once.
"""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem

from lazyres._os import require
from lazyres._storage.backend import (
    Backend,
    NoSuchObject,
    Page,
    Version,
    folder_of,
    is_same_etag,
    leads_out,
    source_absent,
)
from lazyres._storage.clouds.bucket import reading_json, refusal_error
from lazyres._storage.clouds.settings import shared_login
from lazyres._storage.clouds.targets import Target, shared_slot
from lazyres._storage.http.backend import HttpBackend, translate_error
from lazyres._storage.http.client import WebClient, open_client
from lazyres._storage.http.connection import ERROR_BODY_BYTES, NetworkError, Response
from lazyres._storage.http.parts import MAX_BUCKET_PAGE_BYTES, read_page
from lazyres._storage.retry import THROTTLING_STATUSES

_URL = re.compile(
    r"""hf://
    (?:(?P<kind>datasets|models|spaces|kernels|buckets)/)?
    (?P<id>[\w.-]+(?:/[\w.-]+|(?=@)))
    (?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?
    (?:/(?P<path>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_NEXT_PAGE_QUERY = re.compile(r'<[^<>?]*\?([^<>]*)>; *rel="next"')
_BROWSERS_PATH = re.compile(r"(tree|blob|resolve)/main/")
_ABSENT_CODES = ("RepoNotFound", "RevisionNotFound", "BucketNotFound")
# All that an anonymous reader is told of a repository that is private or does not exist.
_ABSENT_MESSAGE = "Invalid username or password."
# In a worker's own memory. Any others are found again among those that the workers share.
_MAX_KEPT_TARGETS = 4096


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    with shared_login(_Login, url, options) as login:
        place = _Place.of(url, login.endpoint)
        headers = login.headers()
        with open_client(headers) as client:
            backend = HubBackend(client, place, is_folder)
            backend.name = f"{url.rstrip('/')}/" if is_folder else url
            backend.login = headers.get("authorization", "")
            yield backend


class _Login:
    """The settings of an `HfFileSystem`."""

    def __init__(self, fs: AbstractFileSystem) -> None:
        self.endpoint: str = fs.endpoint
        self._token_option = fs.token

    def headers(self) -> dict[str, str]:
        token = require("huggingface_hub.utils", "hf").get_token_to_send(self._token_option)
        return {"authorization": f"Bearer {token}"} if token else {}


class _Place(NamedTuple):
    """A path in a repository or a bucket."""

    #: The URLs of the top folder, for reading and for listing.
    files_url: str
    tree_url: str
    path: str

    @classmethod
    def of(cls, url: str, endpoint: str) -> _Place:
        parts = _URL.fullmatch(url)
        if parts is None:
            raise ValueError(f"{url} is not of the form hf://datasets/user/name/path.")
        kind = parts["kind"] or "models"
        revision = "/" + quote(unquote(parts["revision"] or "main"), safe="")
        if kind == "buckets":
            revision = ""
        endpoint = endpoint.rstrip("/")
        home = parts["id"] if kind == "models" else f"{kind}/{parts['id']}"
        return cls(
            files_url=f"{endpoint}/{home}/resolve{revision}",
            tree_url=f"{endpoint}/api/{kind}/{parts['id']}/tree{revision}",
            path=(parts["path"] or "").rstrip("/"),
        )


class HubBackend(HttpBackend):
    """A listed version has all of a file's hashes. A read's ETag is usually one of them."""

    lists_readable_versions = False

    def __init__(self, client: WebClient, place: _Place, is_folder: bool) -> None:
        super().__init__(client, f"{place.files_url}/{quote(place.path)}", is_folder)
        client.signs_ranges = True
        self._tree_url = place.tree_url
        self._root = f"{place.path}/" if place.path else ""
        #: By their files' URLs.
        self._targets: dict[str, Target] = {}

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        """A cursor is the query of the Hub's link to the next page."""
        if leads_out(prefix):
            return Page({}, [])
        folder = (self._root + folder_of(prefix)).rstrip("/")
        url = f"{self._tree_url}/{quote(folder, safe='')}" if folder else self._tree_url
        try:
            text, link = self._fetch_page(f"{url}?{cursor or 'recursive=true'}", timeout)
        except NoSuchObject:
            if cursor:
                raise OSError(f"{self.name}{prefix} was removed while it was listed.") from None
            if not prefix and _BROWSERS_PATH.match(self._root):
                raise _browsers_address(self.name) from None
            return Page({}, [])

        with reading_json(self.name):
            objects = {
                entry["path"].removeprefix(self._root): _listed_version(entry)
                for entry in json.loads(text)
                if entry["type"] == "file" and entry["path"].startswith(self._root + prefix)
            }
        # Only the link's query is used, since a mirror's link may name the Hub itself.
        return Page(objects, _NEXT_PAGE_QUERY.findall(link)[:1])

    def is_empty(self, timeout: float | None) -> bool:
        return Backend.is_empty(self, timeout)

    def is_listed_as(self, known: Version, listed: Version) -> bool:
        has_hash = any(is_same_etag(known.tag, tag) for tag in listed.tag.split())
        return has_hash and known.size == listed.size

    def _fetch_page(self, url: str, timeout: float | None) -> tuple[bytes, str]:
        """Return a page of a listing, and its `Link` header."""
        _require_online(self.name)
        try:
            response = self._client.follow_redirects(url, {}, timeout, hedge=False)
            if response.status == 200:
                page = read_page(response, self.name, MAX_BUCKET_PAGE_BYTES)
                return page, response.headers.get("link", "")
            response.read_start(ERROR_BODY_BYTES)
        except NetworkError as error:
            raise translate_error(error, self.name) from None
        raise self._error_for(response, self.name)

    def _get_response(
        self,
        key: str,
        headers: Mapping[str, str],
        timeout: float | None,
        checks_version: bool,
        hedge: bool,
    ) -> Response:
        """Send a GET to where the file was resolved to, by this worker or by another."""
        _require_online(self.name + key)
        url = self._url(key)
        known = self._targets.get(url)
        wants_current = "Range" not in headers and not checks_version  # as `store[key]` does
        if wants_current and known is None:  # most likely a loose file, which no other worker reads
            return self._resolve(url, headers, timeout, hedge)

        while True:
            if known and not wants_current and (checks_version or known.is_recent()):
                response = self._get_at(known, url, headers, timeout, hedge)
                if response is not None:
                    return response
            # A dataset that is built later must not get an earlier one's content.
            with shared_slot(f"{self.since} {self.login} {url}") as slot:
                if wants_current or not _is_newer(slot.target, known):
                    response = self._resolve(url, headers, timeout, hedge)
                    slot.target = self._targets.get(url)
                    return response
            known = slot.target  # which another worker has resolved since
            self._keep(url, known)

    def _get_at(
        self,
        target: Target,
        url: str,
        headers: Mapping[str, str],
        timeout: float | None,
        hedge: bool,
    ) -> Response | None:
        """Return None if the file must be resolved again."""
        if target.has_failed:
            return None
        response = self._client.get_at_target(url, target.url, headers, timeout, hedge)
        if response and response.status >= 500 and response.status not in THROTTLING_STATUSES:
            target.has_failed = True  # the Hub may name another server for the next attempt
        return response

    def _resolve(
        self, url: str, headers: Mapping[str, str], timeout: float | None, hedge: bool
    ) -> Response:
        response = self._client.follow_redirects(url, headers, timeout, hedge)
        target = Target(self._client.kept_target(url) or url, time.time())
        self._keep(url, target if response.status < 400 else None)
        return response

    def _keep(self, url: str, target: Target | None) -> None:
        self._targets.pop(url, None)
        if len(self._targets) >= _MAX_KEPT_TARGETS:
            self._targets.clear()
        if target is not None:
            self._targets[url] = target

    def _error_for(self, response: Response, name: str) -> Exception:
        message = response.headers.get("x-error-message", "")
        if response.headers.get("x-error-code") in _ABSENT_CODES or message == _ABSENT_MESSAGE:
            return source_absent(
                f"The repository or revision of {name} is not found. Check that the URL reads "
                "hf://datasets/user/name/path. For a private one, log in or pass `token`."
            )
        if response.status == 404 and not self._is_folder and _BROWSERS_PATH.match(self._root):
            return _browsers_address(name)
        return refusal_error(response, message, name)


def _is_newer(shared: Target | None, own: Target | None) -> bool:
    return shared is not None and (own is None or shared.resolved_at > own.resolved_at)


def _listed_version(entry: Mapping[str, Any]) -> Version | None:
    if not isinstance(entry.get("size"), int):
        return None
    large_file = entry.get("lfs") or {}
    hashes = [entry.get("oid"), entry.get("xetHash"), large_file.get("oid")]
    return Version(entry["size"], " ".join(filter(None, hashes)))


def _browsers_address(name: str) -> FileNotFoundError:
    return source_absent(
        f"{name} is not found. Leave out the `tree/main`, `blob/main` or `resolve/main` that a "
        "browser's address has."
    )


def _require_online(name: str) -> None:
    if require("huggingface_hub.constants", "hf").HF_HUB_OFFLINE:
        raise ConnectionError(f"Could not read {name}, because HF_HUB_OFFLINE is set.")
