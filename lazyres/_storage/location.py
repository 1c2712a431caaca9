"""`Location`, a URL with the settings to read it, and the two functions that open one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol, TypeAlias

from lazyres._fields.builtin import Argument, is_computed
from lazyres._fields.factory import current_build
from lazyres._runtime.sizes import parse_cache_size
from lazyres._storage.archives.archive import Archive
from lazyres._storage.archives.disk import FolderOfArchives
from lazyres._storage.archives.folders import ArchiveFolder, WithArchives, member_at, open_inner
from lazyres._storage.archives.names import cuts_of_url
from lazyres._storage.backend import Backend, NoSuchObject, RangesIgnored, Version
from lazyres._storage.cache.identity import account_of, source_identity
from lazyres._storage.cache.jobs import CacheUser, job_process
from lazyres._storage.cache.reader import CachedReader, DiskFile, DiskFolder
from lazyres._storage.cache.source import CachedSource
from lazyres._storage.cache_folder import CacheSettings, named_folder
from lazyres._storage.file import File, LocalFile, RemoteFile
from lazyres._storage.folder import FolderBackend
from lazyres._storage.reader import Reader
from lazyres._storage.schemes import open_scheme
from lazyres._storage.urls import is_local, is_web, local_path, without_secrets
from lazyres._stored import stored

#: The types of the arguments that all readers of URLs share.
Options: TypeAlias = Mapping[str, Any]
CacheSize: TypeAlias = int | float | str | None
CacheDir: TypeAlias = str | os.PathLike[str] | None

_WEB_URL_WITH_QUERY = re.compile(r"(\w+::)*https?://.*\?", re.IGNORECASE)
_LONGEST_PAGE = 32 << 20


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
    #: Whether the archives below a folder are shown as folders.
    archives: bool = False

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

    def is_plain_path(self) -> bool:
        """Whether any library can open it by its name, and is meant to."""
        if self.cache is not None or not is_local(self.url):
            return False
        return not any(os.path.isfile(start) for start, _ in cuts_of_url(self.url, is_folder=False))


class MountedFolder(Protocol):
    def file_at(self, path: str) -> RemoteFile | None:
        """The file at a path that names the folder's root, or None if the path is outside it."""


#: This process's mounts, by their roots. A path below one looks local, but is on no disk.
mounted_roots: dict[str, MountedFolder] = {}


@contextlib.contextmanager
def open_folder(location: Location, versions: dict[str, Version]) -> Iterator[Reader]:
    """Open a reader of the keys below a folder, which may be an archive or lie in one.

    `versions` has the version that each archive is to have, and gets those that are opened first.
    """
    with ExitStack() as stack:
        reader: Reader
        found = _open_archive(location, versions, stack, is_folder=True)
        if found is None:
            reader = stack.enter_context(open_reader(location, is_folder=True))
        else:
            reader = ArchiveFolder(*found)
        if location.archives:
            if isinstance(reader, ArchiveFolder):
                place = reader.place
            else:
                place = source_identity(reader.backend, location.url, location.options).text
            reader = WithArchives(reader, place, versions)
        yield reader


@contextlib.contextmanager
def open_file(location: Location, known: Version | None = None) -> Iterator[File]:
    """Open the current version of a file, or with no request the `known` one of a remote file.

    With a cache, a local file counts as remote: its reads are waits, and overlap. So does a member
    of an archive. A mounted file is read with its mount's settings, and not with the location's.
    """
    with ExitStack() as stack:
        found = _open_archive(location, {}, stack, is_folder=False)
        if found is not None:
            _, archive, path = found
            yield member_at(archive, path)
        elif (mounted := _find_mounted_file(location.url)) is not None:
            yield mounted
        elif location.cache is None and is_local(location.url):
            yield stack.enter_context(LocalFile.at(local_path(location.url)))
        else:
            yield _open_object(location, known, stack)


def _open_object(location: Location, known: Version | None, stack: ExitStack) -> RemoteFile:
    reader = stack.enter_context(open_reader(location, is_folder=False))
    return RemoteFile(reader, "", known)


@contextlib.contextmanager
def open_reader(location: Location, *, is_folder: bool) -> Iterator[Reader]:
    """Open a reader of a real folder's keys, or else of a single object, whose key is ""."""
    if is_folder and _WEB_URL_WITH_QUERY.match(location.url):
        name = without_secrets(location.url)
        raise ValueError(f"{name} has a query, so keys cannot follow it. Use `headers=`.")
    with _open_backend(location, is_folder) as backend:
        backend.hedge = location.hedge
        backend.since = location.since
        with reader_for(backend, location) as reader:
            yield reader


def _open_archive(
    location: Location, versions: dict[str, Version], stack: ExitStack, is_folder: bool
) -> tuple[Backend, Archive, str] | None:
    """If the URL leads into archives: the outermost one's backend, the innermost, and the rest."""
    may_be_folder = not (is_folder and _WEB_URL_WITH_QUERY.match(location.url))
    for url, rest in cuts_of_url(location.url, is_folder):
        outer = dataclasses.replace(location, url=url)
        name = without_secrets(url)
        with ExitStack() as attempt:
            known = versions.get(name)
            file = _open_unless_folder(outer, known, attempt, may_be_folder)
            if file is None:
                continue
            backend = file.reader.backend
            place = source_identity(backend, url, location.options).text
            place += file.identity.removeprefix(backend.identity)  # a mounted file's key
            file.require_version(known or file.version)
            archive = Archive(file, place, depth=1, progress=None)
            versions[name] = file.version
            stack.push(attempt.pop_all())
            return backend, *open_inner(archive, rest)
    return None


def _open_unless_folder(
    location: Location, known: Version | None, stack: ExitStack, may_be_folder: bool
) -> RemoteFile | None:
    """A real folder that is named like an archive stays a folder."""
    if is_local(location.url):
        if known is None and not os.path.isfile(location.url):
            return None
        return _find_mounted_file(location.url) or _open_object(location, known, stack)
    if known is not None or not may_be_folder:
        return _open_object(location, known, stack)

    try:
        reader = stack.enter_context(open_reader(location, is_folder=False))
        version = reader.stat("")
    except (NoSuchObject, IsADirectoryError, PermissionError):
        return None  # without the right to list a bucket, a missing key is denied
    is_folder = _is_page(reader, version) if is_web(location.url) else _has_keys(location)
    return None if is_folder else RemoteFile(reader, "", version)


def _is_page(reader: Reader, version: Version) -> bool:
    """For a folder, a web server sends a page of links, and often ignores the range."""
    try:
        start = reader.read("", 0, 64)
    except RangesIgnored:
        if version.size > _LONGEST_PAGE:
            raise
        start = reader.read("")
    return start.lstrip().startswith(b"<")


def _has_keys(location: Location) -> bool:
    """A bucket may have both an object and a folder of one name."""
    uncached = dataclasses.replace(location, cache=None)
    try:
        with open_reader(uncached, is_folder=True) as reader:
            return any(key for key, _ in reader.list(""))
    except Exception:  # each backend has its own error for "no folder" and for "may not list"
        return False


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
        reader.cache = cache._replace(source=identity)
        yield reader


def _find_mounted_file(path: str) -> RemoteFile | None:
    for root, folder in list(mounted_roots.items()):
        # A relative path may lead to the root too, and has only the root's own name in it.
        if os.path.basename(root) in path:
            return folder.file_at(path)
    return None


def _open_backend(location: Location, is_folder: bool) -> AbstractContextManager[Backend]:
    url = location.url
    is_chain = is_folder and "::" in url  # such as "simplecache::/data", which fsspec reads
    if is_local(url) and not is_chain:
        return contextlib.nullcontext(_folder_class(location)(url) if is_folder else DiskFile(url))
    return open_scheme(url, location.options, is_folder)


def _folder_class(location: Location) -> type[FolderBackend]:
    if location.cache is not None:
        return DiskFolder
    return FolderOfArchives if location.archives else FolderBackend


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
