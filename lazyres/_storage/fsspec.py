"""Any other URL that fsspec knows, chained ones too.

Keeping the user's headers from other servers where fsspec, and so aiohttp, reads a web server.

aiohttp follows redirects by itself. It sends the target every header that it does not know to be
a secret, and a session's `auth` and `cookies` too.

What the clients of Google Cloud Storage, Azure and the Hub need beyond any fsspec filesystem.
"""

import asyncio
import contextlib
import errno
import os
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import fsspec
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
    changed,
    leads_out,
    missing,
)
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

# For each protocol, its package and the extra that installs it.
_CLIENTS = {
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "az")),
    "hf": ("huggingface_hub", "hf"),
}
_GRPC_SWITCH = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"
_AZURE_FOLDER_MARKS = ("hdi_isfolder", "Hdi_isfolder", "is_directory")


def prepare_clients(url: str) -> None:
    """Import the clients that a protocol or a URL names, or say which extra to install."""
    for protocol in _CLIENTS.keys() & {re.sub("://.*", "", link) for link in url.split("::")}:
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except ImportError:
            require(*_CLIENTS[protocol])
            raise
        keep_clients_off_global_random()
        # gcsfs's default class asks for a bucket's type by gRPC. Once a process has done that, the
        # same call hangs in its forked workers. Users of zonal buckets need it, and set the switch.
        if kind.__module__.startswith("gcsfs.") and _GRPC_SWITCH not in os.environ:
            plain = require("gcsfs.core", "gs").GCSFileSystem
            fsspec.register_implementation(protocol, plain, clobber=True)


def azure_client(fs: Any) -> Any:
    """The Azure SDK's client below an adlfs filesystem, and None for any other filesystem."""
    return fs.service_client if type(fs).__module__.startswith("adlfs.") else None


def list_azure(fs: Any, folder: str) -> list[str]:
    """The paths of all blobs below "container/folder/".

    adlfs's `find` gives nothing where a blob has the folder's name or the container is missing,
    and gives the folder marker "a/" as the file "a".
    """
    container, _, prefix = folder.partition("/")

    async def paths() -> list[str]:
        client = fs.service_client.get_container_client(container)
        return [
            f"{container}/{blob.name}"
            async for blob in client.list_blobs(name_starts_with=prefix, include=["metadata"])
            if not any((blob.metadata or {}).get(mark) == "true" for mark in _AZURE_FOLDER_MARKS)
        ]

    return [path for path in sync(fs.loop, paths) if not path.endswith("/")]


def close_azure(fs: Any) -> None:
    """adlfs keeps its connections until the process ends."""
    asyncio.run_coroutine_threadsafe(fs.service_client.close(), fs.loop)


_PRIVATE_OPTIONS = {"headers", "auth", "cookies"}


def guard_redirects(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for fsspec, wherever among them it looks for those of the web server."""
    guarded = dict(options)
    address = url.rpartition("::")[2]
    if is_web(address):
        protocol = urlsplit(address).scheme
        own = guarded.pop(protocol, {})
        if address == url:
            return _guard(address, {**own, **guarded})
        guarded[protocol] = _guard(address, own)
    archive = guarded.get("fo")
    if isinstance(archive, str) and guarded.get("target_options"):
        guarded["target_options"] = guard_redirects(archive, guarded["target_options"])
    return guarded


def _guard(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    session_options = options.get("client_kwargs") or {}
    if _PRIVATE_OPTIONS.isdisjoint([*options, *session_options]):
        return dict(options)
    named = Origin.of(urlsplit(url))
    header_names: set[str] = set()
    cookie_names: set[str] = set()
    for given in (options, session_options):
        header_names.update(dict(given.get("headers") or {}))
        cookie_names.update(dict(given.get("cookies") or {}))
    logins = [options.get("auth"), session_options.get("auth")]
    base: Any = session_options.get("request_class", require("aiohttp", "http").ClientRequest)

    def make_request(method: str, target: Any, **arguments: Any) -> Any:
        if not named.is_same_server(Origin.of(urlsplit(str(target)))):
            headers = arguments["headers"].copy()  # a later redirect may lead back
            for name in header_names:
                headers.popall(name, None)
            arguments["headers"] = headers
            cookies = arguments["cookies"].items()
            arguments["cookies"] = {name: c for name, c in cookies if name not in cookie_names}
            if arguments.get("auth") in logins:
                arguments["auth"] = None
        return base(method, target, **arguments)

    return {**options, "client_kwargs": {**session_options, "request_class": make_request}}


# What fsspec's filesystems call a file's version or modification time.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "md5Hash", "Content-MD5", "blob_id", "CRC", "sha"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify", "created"),
)
# fsspec's 5 MB would be wasted on each member of a remote archive that is read shuffled.
_ARCHIVE_READ_AHEAD = 16 << 10
_NOT_A_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_NETWORK_ERRORS = {
    *("builtins.ConnectionError", "builtins.TimeoutError", "asyncio.TimeoutError"),
    *("aiohttp.ClientConnectionError", "aiohttp.ClientPayloadError"),
    *("azure.ServiceRequestError", "azure.ServiceResponseError", "azure.IncompleteReadError"),
    *("requests.ConnectionError", "requests.Timeout"),
    *("httpx.TransportError", "httpx2.TransportError"),
}
# `max_failures` would take these for bad samples, so they are raised as built-in errors.
_VAGUE_ERRORS = {"gcsfs.HttpError", "httpx.TransportError", "httpx2.TransportError"}


@contextlib.contextmanager
def open_filesystem(url: str, options: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """A new filesystem, as fsspec's cached one breaks in a fork, and the URL's path in it."""

    def attempt(timeout: float | None) -> Any:
        with classifying(without_secrets(url)):  # an archive's filesystem reads its file at once
            return fsspec.core.url_to_fs(url, **{**options, "skip_instance_cache": True})

    prepare_clients(url)
    options = guard_redirects(url, options)
    fs, path = RetryState(RetryPolicy()).run(attempt)
    limit_read_ahead(fs, _ARCHIVE_READ_AHEAD)
    try:
        yield fs, path
    finally:
        (close_azure if azure_client(fs) else default_close)(fs)


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    with open_filesystem(url, options) as (fs, path):
        yield FsspecBackend(fs, path, url, is_folder)


class FsspecBackend(TreeBackend):
    """Timeouts are the filesystem's own: fsspec has no common way to set one."""

    must_ask_version = True

    def __init__(self, fs: Any, path: str, url: str, is_folder: bool) -> None:
        self._fs = self._uncached = fs
        while isinstance(self._uncached, CachingFileSystem):
            self._uncached = self._uncached.fs
        self._root = f"{path.rstrip('/')}/" if is_folder and path else path
        self.identity = f"{url.rstrip('/')}/" if is_folder else url
        self.name = without_secrets(self.identity)
        if client := azure_client(self._uncached):
            # The account may come from the environment, and each has containers of its own.
            self.identity = f"{client.primary_hostname} {self.identity}"
            take_paths_literally(self._uncached)
        is_thread_safe = isinstance(fs, AsyncFileSystem)
        self._lock = contextlib.nullcontext() if is_thread_safe else threading.Lock()
        # The default `cat_file` opens a file, which would read megabytes ahead.
        reads_ahead = type(fs).cat_file is fsspec.AbstractFileSystem.cat_file and not is_thread_safe
        self._exactly = {"cache_type": "none"} if reads_ahead and fs is self._uncached else {}

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        with self._reading(key) as path:
            if start == 0 and stop is None:
                data = bytes(self._fs.cat_file(path))
                return Part(data, self._version(path) if version else Version(len(data), ""))
            # Filesystems disagree about ranges that reach past the end.
            found = version or self._version(path)
            stop = found.size if stop is None else min(stop, found.size)
            if start >= stop:
                return Part(b"", found)
            data = bytes(self._fs.cat_file(path, start=start, end=stop, **self._exactly))
            # There is no conditional read, so only a look afterwards tells which version that was.
            return Part(data, self._version(path) if version else found)

    def stat(self, key: str, timeout: float | None) -> Version:
        with self._reading(key) as path:
            return self._version(path)

    def children(self, folder: str, timeout: float | None) -> Iterator[tuple[str, None]]:
        fs, path, names = self._uncached, self._path(folder), []
        if _leads_out(folder):
            return iter(())
        with self._lock, classifying(self.name + folder):
            fs.invalidate_cache(path)
            try:
                if is_web(path):
                    names = list(linked_names(path, fs.ls(path, detail=False)))
                elif azure_client(fs):
                    names = list_azure(fs, path)
                elif inherits_find(fs):  # which would leave out the folders that it fails to list
                    names = [_listed_name(info) for info in fs.ls(path, detail=True)]
                else:  # all of a bucket's folders at once
                    names = [name for name in fs.find(path) if not name.endswith("/")]
            except _NOT_A_FILE:
                if is_web(path):  # elsewhere an empty folder may well not exist
                    raise missing(self.name + folder) from None
        # Asked for "a/", a filesystem may list the file "a" or the folder's marker "a/".
        names = [name for name in names if name.rstrip("/") != path.rstrip("/")]
        return ((name.removeprefix(path), None) for name in names)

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
        return f"{self._root}{quote(key) if is_web(self._root) else key}"  # or `a#1` reads `a`

    def _version(self, path: str) -> Version:
        self._uncached.invalidate_cache(path)
        info = self._uncached.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError(path)
        if info.get("size") is None:
            raise OSError(f"{without_secrets(path)} is not a file of a known size.")
        marks = [str(info[name]) for name in _VERSION_KEYS if name in info]
        return Version(info["size"], repr(marks) if marks else "")

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[str]:
        path = self._path(key)
        if _leads_out(key):
            raise missing(self.name + key)
        with self._lock, classifying(self.name + key):
            try:
                yield path
            except _NOT_A_FILE:
                if (self._fs is not self._uncached or is_web(path)) and self._is_there(path):
                    message = f"Could not read {self.name}{key}, which exists."
                    raise ConnectionError(message) from None
                raise missing(self.name + key) from None
            except BaseException as error:
                if _status(error) in (412, 416):  # replaced during the read, or shorter by now
                    raise changed(self.name + key) from error
                if self._fs is not self._uncached:  # or half a download would pass for the file
                    Path(self._fs.storage[-1], self._fs.hash_name(path)).unlink(missing_ok=True)
                raise

    def _is_there(self, path: str) -> bool:
        """HTTP's `info`, and the `exists` that caches call, take any failure for a missing file."""
        try:
            self._uncached.cat_file(path, start=0, end=1)
        except _NOT_A_FILE:
            return False
        return True


def _leads_out(key: str) -> bool:
    """Windows takes a backslash for a slash, and any filesystem may have Windows behind it."""
    return leads_out(key.replace("\\", "/"))


def _listed_name(info: Mapping[str, Any]) -> str:
    return str(info["name"]).rstrip("/") + ("/" if info["type"] == "directory" else "")


def _status(error: BaseException) -> int:
    """The HTTP status in an error of aiohttp, the Azure SDK, gcsfs, requests or httpx, or 0."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return 0


@contextlib.contextmanager
def classifying(name: str) -> Iterator[None]:
    """Raise the network's errors as `Transient`. Most filesystems pass on their HTTP client's."""
    try:
        yield
    except Exception as caught:
        _drop_request_headers(caught)
        error: Any = caught
        # HTTP's `info` raises FileNotFoundError for any failure, which is then its cause.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
        if cause and "aiohttp.ClientError" in _kinds(cause) and _status(cause) != 404:
            error = cause
        status, text = _status(error), without_secrets(str(error))
        is_transient = status in TRANSIENT_STATUSES or _NETWORK_ERRORS & _kinds(error)
        if is_transient and "CERTIFICATE_VERIFY_FAILED" not in str(error):
            headers = getattr(getattr(error, "response", error), "headers", None)
            if text != str(error) or _VAGUE_ERRORS & _kinds(error):
                error = ConnectionError(f"Could not read {name}: {text}")
            raise Transient(
                error, throttled=status in THROTTLING_STATUSES, headers=headers
            ) from None
        # gcsfs's 403 is a plain OSError.
        if text.startswith("Forbidden: ") or (status == 401 and _VAGUE_ERRORS & _kinds(error)):
            raise PermissionError(errno.EACCES, text, name) from None
        if text != str(caught) and not isinstance(error, FileNotFoundError):
            raise OSError(text) from None  # without the URL's query, or what posed as missing
        raise


def _drop_request_headers(error: Any) -> None:
    """A client's error keeps its request, and would show or pickle the token in that."""
    for failure in filter(None, (error, error.__cause__)):
        kinds = _kinds(failure)
        if "aiohttp.ClientResponseError" in kinds and failure.request_info:
            sent = failure.request_info
            failure.request_info = type(sent)(sent.url, sent.method, {}, sent.real_url)
            failure.args = failure.request_info, failure.history
        elif "huggingface_hub.HfHubHTTPError" in kinds and failure.response is not None:
            for response in (failure.response, *failure.response.history):
                response.request.headers.pop("authorization", None)


def _kinds(error: BaseException) -> set[str]:
    """Its class and its bases as "package.Class", so that no library need be imported."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}
