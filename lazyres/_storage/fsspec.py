"""The backend of every other URL that fsspec knows, chained ones too.

Besides the backend, this module corrects the clients below fsspec where they would hang after a
fork, leave keys out of a listing, leak credentials, or report an outage as a missing file.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import fsspec
from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem, sync
from fsspec.implementations.cached import CachingFileSystem

from lazyres._fields.factory import default_close
from lazyres._os import require
from lazyres._os.private.data_libraries import (
    inherits_find,
    keep_clients_off_global_random,
    limit_read_ahead,
    take_paths_literally,
)
from lazyres._storage.backend import (
    Backend,
    Part,
    TreeBackend,
    Version,
    changed_error,
    leads_out_by_either_slash,
    missing,
)
from lazyres._storage.folder import NOT_A_FILE
from lazyres._storage.http.backend import linked_names
from lazyres._storage.http.pool import Origin
from lazyres._storage.retry import (
    THROTTLING_STATUSES,
    TRANSIENT_STATUSES,
    RetryPolicy,
    RetryState,
    Transient,
)
from lazyres._storage.urls import is_web, without_secrets

# For each protocol, its client's package and the extra that installs the package.
_CLIENTS = {
    "gs": ("gcsfs", "gs"),
    "gcs": ("gcsfs", "gs"),
    "az": ("adlfs", "az"),
    "abfs": ("adlfs", "az"),
    "abfss": ("adlfs", "az"),
    "hf": ("huggingface_hub", "hf"),
}
# The environment variable with which users of zonal buckets turn on gcsfs's gRPC client.
_GRPC_SWITCH = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"
#: A blob that has "true" under one of these names in its metadata stands for a folder.
AZURE_FOLDER_MARKS = ("hdi_isfolder", "Hdi_isfolder", "is_directory")
# fsspec's 5 MB would be wasted on each member of a remote archive that is read shuffled.
_ARCHIVE_READ_AHEAD = 16 << 10
# The options of aiohttp that only the server which the user named may see.
_PRIVATE_OPTIONS = {"headers", "auth", "cookies"}

# What fsspec's filesystems call a file's version or modification time. Cached versions are stored
# in this order.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "md5Hash", "Content-MD5", "blob_id", "CRC", "sha"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify", "created"),
)
# Errors that are worth a retry, as `_class_names` spells them.
_NETWORK_ERRORS = {
    *("builtins.ConnectionError", "builtins.TimeoutError", "asyncio.TimeoutError"),
    *("aiohttp.ClientConnectionError", "aiohttp.ClientPayloadError"),
    *("azure.ServiceRequestError", "azure.ServiceResponseError", "azure.IncompleteReadError"),
    *("google.TransportError", "requests.ConnectionError", "requests.Timeout"),
    *("httpx.TransportError", "httpx2.TransportError"),
}
# `max_failures` would take these for bad samples, so they are raised as built-in errors.
_VAGUE_ERRORS = {
    *("gcsfs.HttpError", "google.TransportError"),
    *("httpx.TransportError", "httpx2.TransportError"),
}
# What Google's and Azure's libraries raise if they cannot get a token.
_LOGIN_ERRORS = {"gcsfs.NonRetryableError", "azure.ClientAuthenticationError"}


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    fs, path = make_filesystem(url, options)
    limit_read_ahead(fs, _ARCHIVE_READ_AHEAD)
    try:
        yield FsspecBackend(fs, path, url, is_folder)
    finally:
        default_close(fs)


def make_filesystem(url: str, options: Mapping[str, Any]) -> tuple[AbstractFileSystem, str]:
    """Give a new filesystem and the URL's path in it. fsspec's cached one would break in a fork."""
    prepare_clients(url)
    options = _guard_redirects(url, options) | {"skip_instance_cache": True}

    def attempt(timeout: float | None) -> Any:
        with classifying(without_secrets(url)):  # an archive's filesystem reads its file at once
            return fsspec.core.url_to_fs(url, **options)

    fs, path = RetryState(RetryPolicy()).run(attempt)
    return fs, path


def prepare_clients(url: str) -> None:
    """Import the clients that a protocol or a URL names, or say which extra to install."""
    protocols = {link.partition("://")[0] for link in url.split("::")}
    for protocol in protocols & _CLIENTS.keys():
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except ImportError:
            require(*_CLIENTS[protocol])
            raise
        keep_clients_off_global_random()
        # gcsfs's default class asks for a bucket's type by gRPC. Once a process has done that, the
        # same call hangs in its forked workers. So the plain class is used, unless the user chose.
        if kind.__module__.startswith("gcsfs.") and _GRPC_SWITCH not in os.environ:
            plain = require("gcsfs.core", "gs").GCSFileSystem
            fsspec.register_implementation(protocol, plain, clobber=True)


class FsspecBackend(TreeBackend):
    """Reads through a filesystem, with that filesystem's timeouts: fsspec has no common ones."""

    must_ask_version = True

    def __init__(self, fs: AbstractFileSystem, path: str, url: str, is_folder: bool) -> None:
        self._fs = fs
        #: The filesystem below fsspec's caches. Only it can tell what the source holds now.
        self._uncached = fs
        while isinstance(self._uncached, CachingFileSystem):
            self._uncached = self._uncached.fs
        self._has_cache = fs is not self._uncached

        self._root = f"{path.rstrip('/')}/" if is_folder and path else path
        self.identity = f"{url.rstrip('/')}/" if is_folder else url
        self.name = without_secrets(self.identity)
        if _is_azure(self._uncached):
            # The account may come from the environment, and each has containers of its own.
            self.identity = f"{self._uncached.service_client.primary_hostname} {self.identity}"
            take_paths_literally(self._uncached)

        is_async = isinstance(fs, AsyncFileSystem)  # only those are thread-safe
        self._lock = contextlib.nullcontext() if is_async else threading.Lock()
        self._range_options = {}
        has_default_cat = type(fs).cat_file is AbstractFileSystem.cat_file
        if has_default_cat and not is_async and not self._has_cache:
            # The default `cat_file` opens a file, which would read megabytes ahead.
            self._range_options["cache_type"] = "none"

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        # There is no conditional read, so only a look afterwards tells which version was read.
        with self._reading(key) as path:
            if start == 0 and stop is None:
                data = bytes(self._fs.cat_file(path))
                return Part(data, self._version(path) if version else Version(len(data), ""))
            # Filesystems disagree about ranges that reach past the end, so the size is needed.
            found = version or self._version(path)
            stop = found.size if stop is None else min(stop, found.size)
            if start >= stop:
                return Part(b"", found)
            data = bytes(self._fs.cat_file(path, start=start, end=stop, **self._range_options))
            return Part(data, self._version(path) if version else found)

    def stat(self, key: str, timeout: float | None) -> Version:
        with self._reading(key) as path:
            return self._version(path)

    def children(self, folder: str, timeout: float | None) -> list[tuple[str, None]]:
        if leads_out_by_either_slash(folder):
            return []
        path = self._path(folder)
        with self._lock, classifying(self.name + folder):
            self._uncached.invalidate_cache(path)
            try:
                names = _names_below(self._uncached, path)
            except NOT_A_FILE:
                if is_web(path):
                    raise missing(self.name + folder) from None
                return []  # in a bucket, a folder without keys does not exist
        # Asked for "a/", a filesystem may list the file "a" or the folder's marker "a/".
        itself = path.rstrip("/")
        return [(name.removeprefix(path), None) for name in names if name.rstrip("/") != itself]

    def is_empty(self, timeout: float | None) -> bool:
        if is_web(self._root) or not self._root:
            return False
        # A listing of a bucket fetches all its keys, so it comes only after this cheaper question.
        try:
            with self._lock:
                self._uncached.invalidate_cache(self._root)
                self._uncached.info(self._root)
        except FileNotFoundError:
            return super().is_empty(timeout)
        except Exception:  # the credentials may allow nothing but reads
            return False
        return False

    def _path(self, key: str) -> str:
        if is_web(self._root):
            return self._root + quote(key)  # unquoted, the key `a#1` would read `a`
        return self._root + key

    def _version(self, path: str) -> Version:
        self._uncached.invalidate_cache(path)
        info = self._uncached.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError(path)
        if info.get("size") is None:
            raise OSError(f"{without_secrets(path)} is not a file of a known size.")
        tags = [str(info[name]) for name in _VERSION_KEYS if name in info]
        return Version(info["size"], repr(tags) if tags else "")

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[str]:
        """Give the key's path, and turn the filesystem's errors into those of a backend."""
        path = self._path(key)
        if leads_out_by_either_slash(key):
            raise missing(self.name + key)
        with self._lock, classifying(self.name + key):
            try:
                yield path
            except NOT_A_FILE:
                # HTTP's `info`, and the `exists` that caches call, take any failure for no file.
                if (self._has_cache or is_web(path)) and self._has_first_byte(path):
                    message = f"Could not read {self.name}{key}, which exists."
                    raise ConnectionError(message) from None
                raise missing(self.name + key) from None
            except BaseException as error:
                if _http_status(error) in (412, 416):  # replaced during the read, or shorter by now
                    raise changed_error(self.name + key) from error
                if self._has_cache:  # half a download would pass for the file
                    Path(self._fs.storage[-1], self._fs.hash_name(path)).unlink(missing_ok=True)
                raise

    def _has_first_byte(self, path: str) -> bool:
        try:
            self._uncached.cat_file(path, start=0, end=1)
        except NOT_A_FILE:
            return False
        return True


def _names_below(fs: AbstractFileSystem, folder: str) -> list[str]:
    """List a folder's children, where a subfolder ends in "/", or else all files below it."""
    if is_web(folder):
        return list(linked_names(folder, fs.ls(folder, detail=False)))
    if _is_azure(fs):
        return _list_azure(fs, folder)
    if type(fs).__module__.startswith("gcsfs."):
        return _list_google(fs, folder)
    if not inherits_find(fs):  # a bucket's own `find` lists all its folders at once
        return [name for name in fs.find(folder) if not name.endswith("/")]
    # fsspec's general `find` would leave out the folders that it fails to list.
    names = []
    for info in fs.ls(folder, detail=True):
        name = str(info["name"]).rstrip("/")
        names.append(f"{name}/" if info["type"] == "directory" else name)
    return names


def _is_azure(fs: AbstractFileSystem) -> bool:
    return type(fs).__module__.startswith("adlfs.")


def _list_azure(fs: AbstractFileSystem, folder: str) -> list[str]:
    """List the paths of all blobs below "container/folder/", with Azure's own client.

    adlfs's `find` gives nothing where a blob has the folder's name or the container is missing,
    and gives the folder marker "a/" as the file "a".
    """
    container, _, prefix = folder.partition("/")
    paths = []

    async def collect() -> None:
        client = fs.service_client.get_container_client(container)
        async for blob in client.list_blobs(name_starts_with=prefix, include=["metadata"]):
            metadata = blob.metadata or {}
            is_marked = any(metadata.get(mark) == "true" for mark in AZURE_FOLDER_MARKS)
            if not is_marked and not blob.name.endswith("/"):
                paths.append(f"{container}/{blob.name}")

    sync(fs.loop, collect)
    return paths


def _list_google(fs: AbstractFileSystem, folder: str) -> list[str]:
    """List the paths of all objects below "bucket/folder/", with gcsfs's own connections.

    gcsfs's `find` ends in silence after ten million objects, and keeps all that it has listed.
    """
    bucket, _, prefix = folder.partition("/")
    paths = []
    tokens: set[str | None] = set()
    token = None
    while token not in tokens:
        tokens.add(token)
        page = fs.call("GET", "b/{}/o", bucket, prefix=prefix, pageToken=token, json_out=True)
        paths += [f"{bucket}/{item['name']}" for item in page.get("items", ())]
        token = page.get("nextPageToken")
        if not token:
            return [path for path in paths if not path.endswith("/")]
    raise OSError(f"The listing of gs://{folder} leads round in a circle.")


def _guard_redirects(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `_guard_web_options` wherever fsspec looks for the options of a web server."""
    guarded = dict(options)
    last_link = url.rpartition("::")[2]
    if is_web(last_link):
        protocol = urlsplit(last_link).scheme
        under_protocol = guarded.pop(protocol, {})
        if last_link == url:  # without a chain, all options are the web server's
            return _guard_web_options(url, {**under_protocol, **guarded})
        guarded[protocol] = _guard_web_options(last_link, under_protocol)
    archive = guarded.get("fo")
    if isinstance(archive, str) and guarded.get("target_options"):
        guarded["target_options"] = _guard_redirects(archive, guarded["target_options"])
    return guarded


def _guard_web_options(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Add a request class that sends the user's headers, cookies and login only to `url`'s server.

    aiohttp follows redirects by itself. It sends the target every header that it does not know to
    be a secret, and a session's `auth` and `cookies` too.
    """
    session_options = options.get("client_kwargs") or {}
    if _PRIVATE_OPTIONS.isdisjoint([*options, *session_options]):
        return dict(options)
    named_server = Origin.of(urlsplit(url))
    header_names: set[str] = set()
    cookie_names: set[str] = set()
    logins = []
    for given in (options, session_options):
        header_names.update(dict(given.get("headers") or {}))
        cookie_names.update(dict(given.get("cookies") or {}))
        logins.append(given.get("auth"))
    request_class = session_options.get("request_class", require("aiohttp", "http").ClientRequest)

    def make_request(method: str, target: object, **arguments: Any) -> object:
        if not named_server.is_same_server(Origin.of(urlsplit(str(target)))):
            headers = arguments["headers"].copy()  # a later redirect may lead back, and need them
            for name in header_names:
                headers.popall(name, None)
            arguments["headers"] = headers
            cookies = arguments["cookies"]
            arguments["cookies"] = {
                name: cookie for name, cookie in cookies.items() if name not in cookie_names
            }
            if arguments.get("auth") in logins:
                arguments["auth"] = None
        return request_class(method, target, **arguments)

    return {**options, "client_kwargs": {**session_options, "request_class": make_request}}


@contextlib.contextmanager
def classifying(name: str) -> Iterator[None]:
    """Raise the network's errors as `Transient`, and let no error show a secret.

    Most filesystems pass on the errors of their HTTP client.
    """
    try:
        yield
    except Exception as caught:
        _drop_request_headers(caught)
        error = _real_error(caught)
        text = without_secrets(str(error))
        status = _http_status(error)
        is_vague = bool(_VAGUE_ERRORS & _class_names(error))

        if _is_transient(error):
            headers = getattr(getattr(error, "response", error), "headers", None)
            if is_vague or text != str(error):
                error = ConnectionError(f"Could not read {name}: {text}")
            throttled = status in THROTTLING_STATUSES
            raise Transient(error, throttled=throttled, headers=headers) from None
        is_forbidden_by_google = text.startswith("Forbidden: ")  # a plain OSError in gcsfs
        has_no_token = bool(_LOGIN_ERRORS & _class_names(error))
        if is_forbidden_by_google or has_no_token or (status == 401 and is_vague):
            raise PermissionError(errno.EACCES, text, name) from None
        # The caught error shows a URL's query, or only poses as a missing file.
        if text != str(caught) and not isinstance(error, FileNotFoundError):
            raise OSError(text) from None
        raise


def _real_error(error: Exception) -> Exception:
    """The failure behind a FileNotFoundError, which HTTP's `info` raises for any, else `error`."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError) or not isinstance(cause, Exception):
        return error
    if "aiohttp.ClientError" in _class_names(cause) and _http_status(cause) != 404:
        return cause
    return error


def _is_transient(error: Exception) -> bool:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    return _http_status(error) in TRANSIENT_STATUSES or bool(_NETWORK_ERRORS & _class_names(error))


def _http_status(error: BaseException) -> int:
    """The HTTP status in an error of aiohttp, the Azure SDK, gcsfs, requests or httpx, or 0."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code", "code"):
            status = getattr(holder, name, None)
            if isinstance(status, int):
                return status
    return 0


def _drop_request_headers(error: Any) -> None:
    """Clear the request that a client's error keeps, or it would show or pickle the token."""
    for failure in (error, error.__cause__):
        classes = _class_names(failure)
        if "aiohttp.ClientResponseError" in classes and failure.request_info:
            sent = failure.request_info
            failure.request_info = type(sent)(sent.url, sent.method, {}, sent.real_url)
            failure.args = (failure.request_info, failure.history)
        elif "huggingface_hub.HfHubHTTPError" in classes and failure.response is not None:
            for response in (failure.response, *failure.response.history):
                response.request.headers.pop("authorization", None)


def _class_names(error: object) -> set[str]:
    """An error's class and its bases as "package.Class", so that no library need be imported."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}
