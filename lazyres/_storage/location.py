"""`Location`, a URL with the settings to read it, and the two functions that open one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from lazyres._fields.builtin import Argument, is_computed
from lazyres._fields.factory import current_build
from lazyres._os import require
from lazyres._runtime.sizes import parse_cache_size
from lazyres._storage.backend import Backend, Version
from lazyres._storage.cache.identity import account_of, source_identity
from lazyres._storage.cache.jobs import CacheUser, job_process
from lazyres._storage.cache.reader import CachedReader, DiskFile, DiskFolder
from lazyres._storage.cache.source import CachedSource
from lazyres._storage.cache_folder import CacheSettings, named_folder
from lazyres._storage.file import File, LocalFile, RemoteFile
from lazyres._storage.folder import FolderBackend
from lazyres._storage.reader import Reader
from lazyres._storage.urls import is_local, is_s3, local_path, without_secrets
from lazyres._stored import stored

#: The types of the arguments that all readers of URLs share.
Options: TypeAlias = Mapping[str, Any]
CacheSize: TypeAlias = int | float | str | None
CacheDir: TypeAlias = str | os.PathLike[str] | None

_WEB_URL_WITH_QUERY = re.compile(r"(\w+::)*https?://.*\?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, repr=False)  # the URL and the options may hold secrets
class Location:
    """A path or a URL, with all that the user has said about how to read it."""

    url: str
    #: For the backend: an endpoint, credentials and the like.
    options: Options
    cache: CacheSettings | None
    #: Whether a late GET may be sent a second time.
    hedge: bool
    #: Nothing is used that was last confirmed before this time of `time.perf_counter_ns`.
    since: int

    @classmethod
    def of(
        cls,
        path_or_url: str | os.PathLike[str],
        storage_options: Options | None = None,
        cache: CacheSize = None,
        cache_dir: CacheDir = None,
        hedge: bool = True,
    ) -> Location:
        """Make a location from a field's arguments."""
        options = dict(storage_options or {})
        if not options.pop("hedge", True):  # stored pickles have it there: see `add_hedge`
            hedge = False
        check_cache_arguments(cache, cache_dir)
        settings = None
        if cache is not None:
            settings = CacheSettings(parse_cache_size(cache), str(named_folder(cache_dir)))
        since = current_build().owner_built_at
        return cls(os.fspath(path_or_url), options, settings, hedge, since)


class MountedFolder(Protocol):
    def file_at(self, path: str) -> File | None:
        """The file at a path that names the folder's root, or None if the path is outside it."""


#: This process's mounts, by their roots. A path below one looks local, but is on no disk.
mounted_roots: dict[str, MountedFolder] = {}


@contextlib.contextmanager
def open_reader(location: Location, *, is_folder: bool) -> Iterator[Reader]:
    """Open a reader of the keys below a folder, or else of a single object, whose key is ""."""
    if is_folder and _WEB_URL_WITH_QUERY.match(location.url):
        name = without_secrets(location.url)
        raise ValueError(f"{name} has a query, so keys cannot follow it. Use `headers=`.")
    with _open_backend(location, is_folder) as backend:
        backend.hedge = location.hedge
        backend.since = location.since
        with reader_for(backend, location) as reader:
            yield reader


@contextlib.contextmanager
def open_file(location: Location, known: Version | None = None) -> Iterator[File]:
    """Open the current version of a file, or with no request the `known` one of a remote file.

    With a cache, a local file counts as remote: its reads are waits, and overlap. A mounted file
    is read with its mount's settings, and not with the location's.
    """
    mounted = _find_mounted_file(location.url)
    if mounted is not None:
        yield mounted
    elif location.cache is None and is_local(location.url):
        with LocalFile.at(local_path(location.url)) as file:
            yield file
    else:
        with open_reader(location, is_folder=False) as reader:
            yield RemoteFile(reader, "", known)


@contextlib.contextmanager
def reader_for(backend: Backend, location: Location) -> Iterator[Reader]:
    """Wrap the location's open backend in a reader, which uses the cache if there is one."""
    cache = location.cache
    if cache is None:
        yield Reader(backend)
        return

    identity, is_everywhere = source_identity(backend, location.url, location.options)
    if backend.inode is not None:
        identity += f" {backend.inode}"
    field_id = f"{job_process()} {location.since}"  # equal in all workers of one dataset
    account = account_of(backend, location.url, location.options, field_id)
    user = CacheUser(account, location.since)
    name = backend.name.partition("?")[0]
    source = CachedSource(cache.folder, cache.size, identity, name, user, is_everywhere)
    with contextlib.closing(source):
        reader = CachedReader(backend, source)
        reader.cache = cache
        yield reader


def _find_mounted_file(path: str) -> File | None:
    for root, folder in list(mounted_roots.items()):
        # A relative path may lead to the root too, and has only the root's own name in it.
        if os.path.basename(root) in path:
            return folder.file_at(path)
    return None


def _open_backend(location: Location, is_folder: bool) -> AbstractContextManager[Backend]:
    url = location.url
    is_chain = is_folder and "::" in url  # such as "simplecache::/data", which fsspec reads
    if is_local(url) and not is_chain:
        folder_class = FolderBackend if location.cache is None else DiskFolder
        return contextlib.nullcontext(folder_class(url) if is_folder else DiskFile(url))
    scheme = "s3" if is_s3(url) else url.partition("://")[0].lower()
    open_scheme = _SCHEMES.get(scheme, _open_fsspec)
    return open_scheme(url, location.options, is_folder)


# Each of these imports its backend at the first use, since most need a library that loads slowly.


def _open_s3(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    require("boto3", "s3")
    from lazyres._storage.s3.backend import open_backend

    return open_backend(url, options, is_folder)


def _open_http(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    if options.keys() - {"headers"}:  # any other option is one of aiohttp's, which fsspec uses
        return _open_fsspec(url, options, is_folder)
    from lazyres._storage.http.backend import open_backend

    return open_backend(url, options, is_folder)


def _open_google(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.clouds.google import open_backend

    return open_backend(url, options, is_folder)


def _open_azure(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.clouds.azure import open_backend

    return open_backend(url, options, is_folder)


def _open_hub(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.clouds.hub import open_backend

    return open_backend(url, options, is_folder)


def _open_served(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.served import open_backend

    return open_backend(url, options, is_folder)


def _open_fsspec(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.fsspec import open_backend

    return open_backend(url, options, is_folder)


#: The schemes that have a backend of their own. fsspec reads all others.
_SCHEMES: dict[str, Callable[[str, Options, bool], AbstractContextManager[Backend]]] = {
    "s3": _open_s3,
    "http": _open_http,
    "https": _open_http,
    "gs": _open_google,
    "gcs": _open_google,
    "az": _open_azure,
    "abfs": _open_azure,
    "abfss": _open_azure,
    "hf": _open_hub,
    "lazyres": _open_served,
}


def check_cache_arguments(cache: Argument[CacheSize], cache_dir: Argument[CacheDir]) -> None:
    """Raise for a mistake as the field is declared. A lambda's result is checked at the build."""
    if cache is None and cache_dir is not None and not is_computed(cache_dir):
        raise ValueError(
            "cache_dir has no effect without cache, which turns the cache on and sets its size. "
            'Add one, as in cache="20GB", or leave cache_dir out.'
        )
    if cache is not None and not is_computed(cache):
        parse_cache_size(cache)


@stored
def add_hedge(options: Options | None, hedge: bool) -> Options | None:
    """Only stored pickles call this, to compute the `storage_options` of a file's field."""
    if hedge:
        return options
    return {**(options or {}), "hedge": False}
