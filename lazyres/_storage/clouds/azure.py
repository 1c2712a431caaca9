"""The backend for `az://` and `abfs://`, on Azure's Blob API. A blob's version is its ETag."""

from __future__ import annotations

import base64
import contextlib
import email.utils
import errno
import hmac
import inspect
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree

from fsspec import AbstractFileSystem
from fsspec.asyn import sync
from fsspec.core import strip_protocol

from lazyres._storage.backend import (
    Backend,
    NoSuchObject,
    Page,
    Version,
    leads_out_by_either_slash,
    missing,
    source_absent,
)
from lazyres._storage.clouds.bucket import (
    BucketBackend,
    Description,
    is_packed,
    refusal_error,
    split_bucket,
    unreadable_answer,
)
from lazyres._storage.clouds.settings import shared_login
from lazyres._storage.fsspec import AZURE_FOLDER_MARKS, classifying
from lazyres._storage.http.backend import translate_error
from lazyres._storage.http.client import WebClient, open_client
from lazyres._storage.http.compression import COMPRESSIONS
from lazyres._storage.http.connection import NetworkError, Response
from lazyres._storage.http.parts import range_header, stated_version
from lazyres._storage.retry import RetryPolicy, Transient

# The first version of the API in which a listing can hold every name of a blob.
_API_VERSION = "2021-02-12"
_TOKEN_SCOPE = "https://storage.azure.com/.default"
# A token is renewed this many seconds before it expires, as in Azure's own client.
_TOKEN_MARGIN = 300
# The header of a 401 names the tenant whose tokens the account takes.
_TENANT = re.compile(r"authorization_uri=\"?https://[^/]+/([\w.-]+)")
_VERSION_ID = "?versionid="
_FOLDER_HEADERS = {f"x-ms-meta-{mark.lower()}" for mark in AZURE_FOLDER_MARKS}


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    with shared_login(_Login, url, options) as login, open_client({}) as client:
        has_version_ids = bool(options.get("version_aware")) or _VERSION_ID in url
        backend = AzureBackend(client, login, url, is_folder, has_version_ids)
        seconds = options.get("read_timeout")
        if seconds is not None:
            backend.policy = RetryPolicy().with_users_timeout(seconds)
        yield backend


class _Login:
    """Signs GETs with the credentials that an adlfs filesystem has found. Thread-safe.

    They are a shared key, a shared access signature (SAS), a source of tokens, or nothing.
    """

    def __init__(self, fs: AbstractFileSystem) -> None:
        self._fs = fs
        service = fs.service_client
        self.host: str = service.primary_hostname
        endpoint, _, self._signature = service.url.partition("?")
        self._endpoint: str = endpoint.rstrip("/")
        self._credential = service.credential
        self._lock = threading.Lock()
        self._tenant = ""
        self._token = ""
        #: The time of `time.time` at which to ask for another token.
        self._renewal = -math.inf

    def sign(
        self, path: str, query: Mapping[str, str], headers: Mapping[str, str], name: str
    ) -> tuple[str, dict[str, str]]:
        """Return the URL and the headers of a GET for a path below the account."""
        url = f"{self._endpoint}/{quote(path, safe='/~')}"
        sent = {**headers, "x-ms-version": _API_VERSION}
        signature = getattr(self._credential, "signature", self._signature).lstrip("?")
        if hasattr(self._credential, "get_token"):
            sent["authorization"] = f"Bearer {self._current_token(name)}"
        elif hasattr(self._credential, "account_key"):
            sent["x-ms-date"] = email.utils.formatdate(usegmt=True)
            sent["authorization"] = self._shared_key_header(url, query, sent)
        whole_query = "&".join(filter(None, [urlencode(query, quote_via=quote), signature]))
        return f"{url}?{whole_query}" if whole_query else url, sent

    def follow_challenge(self, challenge: str) -> bool:
        """Take the next token from the tenant that a 401 names. Return whether that may help."""
        named = _TENANT.search(challenge)
        if named is None or not hasattr(self._credential, "get_token"):
            return False
        with self._lock:
            if named[1] != self._tenant:
                self._tenant = named[1]
                self._renewal = -math.inf
        return True

    def _shared_key_header(
        self, url: str, query: Mapping[str, str], headers: Mapping[str, str]
    ) -> str:
        account = self._credential.account_name
        lines = [
            "GET",
            *[""] * 10,  # the standard headers before Range, of which none is sent
            headers.get("Range", ""),
            f"x-ms-date:{headers['x-ms-date']}",
            f"x-ms-version:{headers['x-ms-version']}",
            f"/{account}{urlsplit(url).path}",
            *(f"{name}:{query[name]}" for name in sorted(query)),
        ]
        key = base64.b64decode(self._credential.account_key)
        digest = hmac.digest(key, "\n".join(lines).encode(), "sha256")
        return f"SharedKey {account}:{base64.b64encode(digest).decode()}"

    def _current_token(self, name: str) -> str:
        with self._lock, classifying(name):
            if time.time() >= self._renewal:
                token = sync(self._fs.loop, self._fetch_token)
                self._token = token.token
                # A source may go on giving a token that is about to expire.
                self._renewal = max(token.expires_on - _TOKEN_MARGIN, time.time() + 10)
            return self._token

    async def _fetch_token(self) -> Any:
        tenant = {"tenant_id": self._tenant} if self._tenant else {}
        token = self._credential.get_token(_TOKEN_SCOPE, **tenant)
        return await token if inspect.isawaitable(token) else token


class _NotPublic(FileNotFoundError):
    """An anonymous reader has asked for a container that is private, or does not exist."""


class AzureBackend(BucketBackend):
    def __init__(
        self, client: WebClient, login: _Login, url: str, is_folder: bool, has_version_ids: bool
    ) -> None:
        super().__init__(client, url, is_folder)
        self._login = login
        #: Whether a key may end in the id of the version that it stands for.
        self._has_version_ids = has_version_ids
        self._container, self._root = split_bucket(strip_protocol(url), url, is_folder)
        # The account may come from the environment, and each has containers of its own.
        self.identity = f"{login.host} {self.identity}"

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        """A cursor is Azure's marker. There is no other way to start in the middle."""
        wanted = self._root + prefix
        query = {"restype": "container", "comp": "list", "include": "metadata"}
        if wanted:
            query["prefix"] = wanted
        if cursor:
            query["marker"] = cursor
        url, headers = self._login.sign(self._container, query, {}, self.name)
        try:
            text = self._fetch_page(url, headers, timeout, self.name)
        except NoSuchObject:
            raise _no_container(self.name) from None

        try:
            blobs, marker = _parse_listing(text)
        except (ElementTree.ParseError, ValueError, LookupError):
            raise unreadable_answer(self.name) from None
        if not all(name.startswith(wanted) for name in blobs):
            raise unreadable_answer(self.name)
        objects = {name[len(self._root) :]: version for name, version in blobs.items()}
        return Page(objects, [marker] if marker else [])

    def is_empty(self, timeout: float | None) -> bool:
        try:
            return super().is_empty(timeout)
        except _NotPublic:  # a container may let anyone read its blobs, but not list them
            return False

    def _download(
        self, key: str, tag: str, headers: Mapping[str, str], timeout: float | None
    ) -> Response:
        name = self.name + key
        if leads_out_by_either_slash(key):  # Azure would follow the step
            raise missing(name)
        blob = self._root + key
        query = {}
        if self._has_version_ids and _VERSION_ID in blob:
            blob, _, version_id = blob.partition(_VERSION_ID)
            query["versionid"] = unquote(version_id)
        url, sent = self._login.sign(f"{self._container}/{blob}", query, headers, name)
        response = self._send(url, sent, timeout, name, self.hedge)

        if any(response.headers.get(header) == "true" for header in _FOLDER_HEADERS):
            response.close()
            raise missing(name)
        # A listing has ETags without their quotes.
        response.headers["etag"] = response.headers.get("etag", "").strip('"')
        response.headers.pop("last-modified", None)
        return response

    def _describe(self, key: str, timeout: float | None) -> Description:
        response = self._download(key, "", range_header(0, 1), timeout)
        if response.status == 416:  # an empty blob has no first byte, and nor has a folder
            response.close()
            response = self._download(key, "", {}, timeout)
        try:
            response.read_start(2)  # which keeps the connection usable
        except NetworkError as error:
            raise translate_error(error, self.name + key) from None
        version = stated_version(response.headers)
        if version.size < 0:
            raise unreadable_answer(self.name + key)
        return Description(version, is_packed(response.headers))

    def _error_for(self, response: Response, body: str, name: str) -> Exception:
        # The body's message is left out, since it may repeat a signature.
        code = response.headers.get("x-ms-error-code", "")
        if code == "ContainerNotFound":
            return _no_container(name)
        if code == "ResourceNotFound":  # all that an anonymous reader learns of a private container
            problem = f"{name} is not found. If it is private, give its credentials."
            return _NotPublic(errno.EIO, problem)
        if code == "PublicAccessNotPermitted":
            return PermissionError(errno.EACCES, "The account allows no anonymous reads", name)
        challenge = response.headers.get("www-authenticate", "")
        if response.status == 401 and self._login.follow_challenge(challenge):
            return Transient(
                PermissionError(errno.EACCES, f"Azure refuses the token: {code}", name)
            )
        return refusal_error(response, code, name)


def _parse_listing(text: bytes) -> tuple[dict[str, Version | None], str]:
    """Return the blobs that are no folders, and the next page's marker or "".

    A packed blob has no version, since its size is not that of its content.
    """
    # Azure sends no DOCTYPE, whose entities could expand a page without limit.
    if b"<!DOCTYPE" in text or b"\0" in text:
        raise ValueError
    page = ElementTree.fromstring(text)
    if page.tag != "EnumerationResults":
        raise ValueError

    blobs: dict[str, Version | None] = {}
    for blob in page.iterfind("Blobs/Blob"):
        parts = {element.tag: element for element in blob}
        properties = {element.tag: element.text or "" for element in parts["Properties"]}
        metadata = {element.tag: element.text for element in parts.get("Metadata", ())}
        name = parts["Name"].text or ""
        if parts["Name"].get("Encoded") == "true":
            name = unquote(name)
        is_folder = any(metadata.get(mark) == "true" for mark in AZURE_FOLDER_MARKS)
        if is_folder or name.endswith("/"):
            continue
        version = Version(int(properties["Content-Length"]), properties["Etag"].strip('"'))
        is_plain = properties.get("Content-Encoding", "").lower() not in COMPRESSIONS
        blobs[name] = version if is_plain else None
    return blobs, page.findtext("NextMarker", "")


def _no_container(name: str) -> FileNotFoundError:
    return source_absent(f"The container of {name} does not exist. Check its spelling.")
