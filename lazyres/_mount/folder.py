"""The mounts of this process, and what a path in one of them leads to."""

from __future__ import annotations

import bisect
import contextlib
import errno
import functools
import os
import pickle
import posixpath
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple, NoReturn, cast

import cloudpickle
from xxhash import xxh3_64_hexdigest

from lazyres._fields.resource import resource
from lazyres._mount.listing import list_tree
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.waits import no_yield
from lazyres._storage.archives.index import IndexTree
from lazyres._storage.backend import (
    Backend,
    ChangedError,
    NoSuchObject,
    RangesIgnored,
    Version,
    nothing_below,
)
from lazyres._storage.cache.identity import account_of, is_same_for_all_accounts, source_identity
from lazyres._storage.cache_folder import CacheSettings
from lazyres._storage.file import File, RemoteFile
from lazyres._storage.location import Location, mounted_roots, open_folder
from lazyres._storage.object_file import SMALL
from lazyres._storage.reader import Reader
from lazyres._storage.tree import Tree, key_of, listed_version

#: A mount's root is named with this and a hash. The name has no word of the URL, because code that
#: turns "images" into "labels", or looks for "train", goes through the whole path.
ROOT_PREFIX = "lazyres-mount-"
#: The folder that every root is in. On Windows, the working folder's drive differs by process.
ROOT_PARENT = "C:\\" if sys.platform == "win32" else "/"
#: How the error begins when a mount's options have no pickle. `check` knows the error by it.
UNSENT_OPTIONS = "A spawned worker cannot read the mount of"
# FFmpeg and GDAL take these for the root too. OpenCV would find no frames, and raise nothing.
_ROOT_AS_URL = (f"file:{ROOT_PARENT}", f"file://{ROOT_PARENT}")
_ROOT_NAME_LENGTH = len(ROOT_PREFIX) + 16
_MAX_REMEMBERED_VERSIONS = 10_000

#: This process's mounts, by their roots. Only this package adds to the table.
mounts = cast("dict[str, Mount]", mounted_roots)


class Mount:
    """One mounted URL.

    Its methods take a file's `path` below the root, and `listed`, which is the file's entry in the
    listing: "SIZE TAG", or empty if the listing told no version.
    """

    def __init__(
        self, root: str, name: str, location: Location | str, tree: Tree | None = None
    ) -> None:
        self.root = root
        #: The URL, for messages.
        self.name = name
        #: A digest of its credentials, where those may decide what the URL holds.
        self.account = ""
        #: In a spawned worker that could not be sent the location, this is the reason.
        self._location = location
        self._tree = tree
        #: The versions that the listing has not told, and a request has.
        self._versions: dict[str, Version] = {}
        #: Every worker must read the archives that were listed, so these travel with the mount.
        self.archive_versions: dict[str, Version] = {}
        self._reader = _MountReader(self)

    @classmethod
    def of(cls, location: Location) -> Mount:
        """A mount whose root is the same in every process and run."""
        mount = cls("", "", location)
        reader = mount.worker_reader
        backend = reader.backend
        identity = source_identity(backend, location.url, location.options).text
        identity += reader.identity.removeprefix(backend.identity)  # the path inside an archive
        if location.archives:
            identity += " with archives"
        mount.name = reader.name.rstrip("/")
        mount.root = _root_for(identity)
        if not is_same_for_all_accounts(location.url):
            mount.account = account_of(backend, location.url, location.options, "any mount")
        # A web server may show each account its own files, which must not replace another's.
        earlier = mounts.get(mount.root)
        if earlier is not None and earlier.account != mount.account:
            mount.root = _root_for(identity + mount.account)
        return mount

    @resource
    def worker_reader(self) -> Generator[Reader, None, None]:
        if isinstance(self._location, str):
            raise ResourceError(self._location)
        with open_folder(self._location, self.archive_versions) as reader:
            yield reader

    def list_files(self) -> Tree:
        tree = list_tree(self.worker_reader)
        if not tree:
            raise nothing_below(self.name)
        self._tree = tree
        return tree

    @property
    def tree(self) -> Tree:
        if self._tree is not None:
            return self._tree
        # A spawned worker gets no archive's tree. And its script may use any folder before its
        # parent's listing has come.
        try:
            return self.list_files()
        except OSError as error:  # `os.path.exists` would take this for a missing file
            raise ResourceError(f"Cannot list {self.name}: {error}") from error

    def version(self, path: str, listed: str) -> Version:
        version = self._known_version(path, listed)
        if version is not None:
            return version
        with no_yield():  # or every sample in flight would ask for the same file
            return self._fetch_version(path, listed)

    def file(self, path: str, listed: str) -> RemoteFile:
        version = self._known_version(path, listed) or self._fetch_version(path, listed)
        return RemoteFile(self._reader, key_of(path, listed), version)

    def file_at(self, path: str) -> RemoteFile | None:
        """For `open_file`: the file at a whole path, or None if the path is in no mount."""
        mounted = locate(path)
        return None if mounted is None else mounted.file()

    def content(self, path: str, listed: str) -> File | bytes:
        """A small file's bytes, by one request as for `store[key]`. Else the file to read."""
        key = key_of(path, listed)
        version = self._known_version(path, listed)
        if version is None:
            try:
                data = self._reader.read(key, 0, SMALL + 1)
            except RangesIgnored:
                return self._reader.read(key)
            if len(data) <= SMALL:
                return data
        elif version.size <= SMALL:
            data = self._reader.read(key) if version.size else b""
            if len(data) != version.size:
                raise _changed_since_mounting(self.name + path)
            return data
        return self.file(path, listed)

    def _known_version(self, path: str, listed: str) -> Version | None:
        return listed_version(listed) or self._versions.get(path)

    def _fetch_version(self, path: str, listed: str) -> Version:
        version = self._reader.stat(key_of(path, listed))
        if len(self._versions) >= _MAX_REMEMBERED_VERSIONS:
            self._versions.clear()
        return self._versions.setdefault(path, version)

    def __reduce__(self) -> NoReturn:
        # An entry of `os.scandir` leads to its mount, whose options may hold secrets.
        raise TypeError(f"cannot pickle an entry or a file of {self.root}. Keep its path instead.")

    def pack(self) -> Callable[[], Mount]:
        """A picklable function that makes this mount again, for a spawned worker.

        Options without a pickle fail only a read, since that worker may never use the mount.
        """
        location: bytes | str
        try:
            location = cloudpickle.dumps(self._location)
        except Exception as error:
            location = (
                f"{UNSENT_OPTIONS} {self.name}, because its options cannot be pickled: {error}. "
                "Give `mount` plain values, or use forked workers or threads."
            )
        tree = self._tree
        if isinstance(tree, IndexTree):
            tree = None  # the worker maps the same file
        versions = dict(self.archive_versions)
        arguments = (self.root, self.name, location, tree, self.account, versions)
        return functools.partial(_unpack, *arguments)


def _unpack(
    root: str,
    name: str,
    sent: bytes | str,
    tree: Tree | None,
    account: str,
    archive_versions: dict[str, Version],
) -> Mount:
    location = pickle.loads(sent) if isinstance(sent, bytes) else sent
    mount = Mount(root, name, location, tree)
    mount.account = account
    mount.archive_versions = archive_versions
    return mount


class _MountReader:
    """Passes each call to the `Reader` of the worker that makes it, with a mount's own errors.

    An open file may outlive a fork, so it cannot keep the reader of the process that opened it.
    """

    def __init__(self, mount: Mount) -> None:
        self._mount = mount

    @property
    def backend(self) -> Backend:
        return self._mount.worker_reader.backend

    @property
    def name(self) -> str:
        return self._mount.worker_reader.name

    @property
    def identity(self) -> str:
        return self._mount.worker_reader.identity

    @property
    def cache(self) -> CacheSettings | None:
        return self._mount.worker_reader.cache

    def peek(self, key: str, start: int, stop: int, version: Version) -> bytes | None:
        return self._mount.worker_reader.peek(key, start, stop, version)

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        return self._mount.worker_reader.is_same(key, old, new)

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes:
        with self._current_reader() as reader:
            with contextlib.suppress(ChangedError):
                return reader.read(key, start, stop, version)
            # The object has changed or is gone. This call, which bypasses the cache, is made only
            # to raise `NoSuchObject` if it is gone.
            reader.stat_uncached(key)
        raise _changed_since_mounting(f"{self._mount.name}/{key}")

    def stat(self, key: str) -> Version:
        with self._current_reader() as reader:
            return reader.stat(key)

    @contextlib.contextmanager
    def _current_reader(self) -> Iterator[Reader]:
        try:
            yield self._mount.worker_reader
        except NoSuchObject:
            raise
        except FileNotFoundError as error:
            # The whole disk or bucket has vanished, which must not pass for one missing file.
            raise OSError(errno.EIO, f"Cannot read {self._mount.name}: {error}") from error


class MountedPath(NamedTuple):
    """A path that starts in a mount."""

    mount: Mount
    #: What follows the root: nothing, or a slash and more.
    rest: str
    #: The whole path, as the caller wrote it.
    given: str | bytes

    def error(self, code: int, text: str = "") -> OSError:
        return OSError(code, text or os.strerror(code), self.given)

    def find(self) -> tuple[str, str | None]:
        """The plain path in the tree, and a file's `listed` text or else None for a folder."""
        tree = self.mount.tree
        listed = tree.file(self.rest)
        if listed is not None or tree.is_folder(self.rest):
            return self.rest, listed
        parent, _, name = self.rest.rpartition("/")
        if name not in ("", ".", "..") and tree.is_folder(parent):
            raise self.error(errno.ENOENT)

        # The path has steps such as "..", or leads nowhere. A kernel follows one step at a time,
        # so that "missing/../a" and "file/" are not found.
        steps = self.rest.split("/")
        names = [""]  # the root's
        for step in steps:
            if step == ".." and len(names) > 1:
                self._require_folder(names)
                names.pop()
            elif step not in ("", "."):
                names.append(step)
        path = "/".join(names)
        listed = None if steps[-1] in ("", ".") else tree.file(path)
        if listed is None:
            self._require_folder(names)
        return path, listed

    def _require_folder(self, names: list[str]) -> None:
        """Raise as a kernel would, at the first of these steps that is not a folder."""
        tree = self.mount.tree

        def is_no_folder(count: int) -> bool:
            return not tree.is_folder("/".join(names[:count]))

        if not is_no_folder(len(names)):
            return
        # Trying each step in turn would make a search of a deep folder quadratic.
        count = bisect.bisect_left(range(len(names)), True, key=is_no_folder)
        is_file = tree.file("/".join(names[:count])) is not None
        raise self.error(errno.ENOTDIR if is_file else errno.ENOENT)

    def file(self) -> RemoteFile:
        return self.mount.file(*self._find_file())

    def content(self) -> File | bytes:
        return self.mount.content(*self._find_file())

    def pieces(self) -> Iterable[bytes]:
        """The file's bytes, in parts that fit into memory."""
        content = self.content()
        return [content] if isinstance(content, bytes) else content.pieces()

    def _find_file(self) -> tuple[str, str]:
        path, listed = self.find()
        if listed is None:
            raise self.error(errno.EISDIR)
        return path, listed


def locate(path: str | bytes) -> MountedPath | None:
    """The mount that a path starts in, with the rest of the path. None if there is none."""
    text = path if isinstance(path, str) else os.fsdecode(path)
    start = text.find(ROOT_PREFIX)
    if start < 0 or "\0" in text or not _is_root_parent(text[:start]):
        return None
    text = text[start:]
    if sys.platform == "win32":
        text = _normalise_as_windows(text)
    mount = mounts.get(ROOT_PARENT + text[:_ROOT_NAME_LENGTH])
    rest = text[_ROOT_NAME_LENGTH:]
    if mount is None or rest[:1] not in ("", "/"):
        return None
    return MountedPath(mount, rest, path)


def _is_root_parent(folder: str) -> bool:
    """Whether `folder` is the file system's root, however spelled: "../..", "//" or any drive."""
    if folder == ROOT_PARENT or folder in _ROOT_AS_URL:
        return True
    ends_a_step = folder[-1:] in ("", "/", os.sep)
    return ends_a_step and os.path.basename(os.path.realpath(folder)) == ""


def _normalise_as_windows(path: str) -> str:
    """Windows takes both slashes, and resolves ".." in the text whatever exists."""
    path = path.replace("\\", "/")
    normal = posixpath.normpath(path)
    return f"{normal}/" if path.endswith("/") else normal


def _root_for(identity: str) -> str:
    digest = xxh3_64_hexdigest(identity.encode(errors="surrogatepass"))
    return f"{ROOT_PARENT}{ROOT_PREFIX}{digest}"


def _changed_since_mounting(name: str) -> ChangedError:
    return ChangedError(
        f"{name} has changed since it was mounted. Leave it alone during a run, or call "
        "lazyres.mount again to list the new version."
    )
