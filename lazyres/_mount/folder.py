"""The mounts of this process, and what a path in one of them leads to."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import posixpath
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, cast

import cloudpickle
from xxhash import xxh3_64_hexdigest

from lazyres._fields.resource import resource
from lazyres._mount.tree import Tree, key_of, list_records, parse_version
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.waits import no_yield
from lazyres._storage.backend import (
    ChangedError,
    NoSuchObject,
    RangesIgnored,
    Version,
    nothing_below,
)
from lazyres._storage.cache.identity import account_of, is_same_for_all_accounts, source_identity
from lazyres._storage.file import File, RemoteFile
from lazyres._storage.location import Location, mounted_roots, open_reader
from lazyres._storage.object_file import SMALL
from lazyres._storage.reader import Reader
from lazyres._storage.urls import without_secrets

#: A mount's root is this and a hash. It has no word of the URL, since code that turns "images"
#: into "labels", or looks for "train", goes through the whole path.
MARK = "lazyres-mount-"
#: The folder that every root is in. Not the working folder's drive, which differs by process.
TOP = "C:\\" if sys.platform == "win32" else "/"
_NAME_LENGTH = len(MARK) + 16
_REMEMBERED_VERSIONS = 10_000
_NO_SECRET = ("anon", "anonymous", "profile", "region_name", "requester_pays")

#: By their roots. Only this package adds to the table, so each of its values is a `Mount`.
mounts = cast("dict[str, Mount]", mounted_roots)


def _root_for(identity: str) -> str:
    return f"{TOP}{MARK}{xxh3_64_hexdigest(identity.encode(errors='surrogatepass'))}"


class Mount:
    #: A digest of its credentials, where those may decide what the URL holds.
    account = ""

    def __init__(
        self, root: str, name: str, source: Location | str, tree: Tree | None = None
    ) -> None:
        self.root, self.name, self._tree = root, name, tree
        #: Where the objects are, or why this worker could not be told.
        self._source = source
        #: Those that the listing has not told, and a request has.
        self._versions: dict[str, Version] = {}
        self._any_reader = cast(Reader, _CurrentReader(self))

    @classmethod
    def of(cls, location: Location) -> Mount:
        mount = cls("", "", location)
        backend = mount.reader.backend
        identity = source_identity(backend, location.options).text
        mount.name, mount.root = backend.name.rstrip("/"), _root_for(identity)
        if not is_same_for_all_accounts(location.url):
            mount.account = account_of(backend, location.url, location.options, "any mount")
        # A web server may show each account its own files, which must not replace another's.
        if mounts.get(mount.root, mount).account != mount.account:
            mount.root = _root_for(identity + mount.account)
        return mount

    @resource
    def reader(self) -> Generator[Reader, None, None]:
        if isinstance(self._source, str):
            raise ResourceError(self._source)
        with open_reader(self._source, is_folder=True) as reader:
            yield reader

    def list(self) -> Tree:
        tree = Tree(list_records(self.reader))
        if not tree:
            raise nothing_below(self.name)
        self._tree = tree
        return tree

    @property
    def tree(self) -> Tree:
        if self._tree is not None:
            return self._tree
        try:  # a spawned worker's script uses the folder before its parent's listing has come
            return self.list()
        except OSError as error:  # which would pass for a missing file
            raise ResourceError(f"Cannot list {self.name}: {error}") from error

    def version(self, path: str, listed: str) -> Version:
        if version := parse_version(listed) or self._versions.get(path):
            return version
        with no_yield():  # or every sample in flight would ask for the same file
            return self._remember(path, self._any_reader.stat(key_of(path, listed)))

    def _remember(self, path: str, version: Version) -> Version:
        if len(self._versions) >= _REMEMBERED_VERSIONS:
            self._versions.clear()
        return self._versions.setdefault(path, version)

    def file(self, path: str, listed: str) -> File:
        version = parse_version(listed) or self._versions.get(path)
        version = version or self._remember(path, self._any_reader.stat(key_of(path, listed)))
        return RemoteFile(self._any_reader, key_of(path, listed), version)

    def file_at(self, path: str) -> File | None:
        """For `open_file`: the file at a whole path, or None if the path is in no mount."""
        place = locate(path)
        return None if place is None else place.file()

    def content(self, path: str, listed: str) -> File | bytes:
        """A small file's bytes, by one request as for `store[key]`. Else the file to read."""
        key = key_of(path, listed)
        version = parse_version(listed) or self._versions.get(path)
        if version is None:
            try:
                if len(data := self._any_reader.read(key, 0, SMALL + 1)) <= SMALL:
                    return data
            except RangesIgnored:
                return self._any_reader.read(key)
        elif version.size <= SMALL:
            data = self._any_reader.read(key) if version.size else b""
            if len(data) != version.size:
                raise _changed(self.name + path)
            return data
        return self.file(path, listed)

    def shown_arguments(self) -> tuple[str, dict[str, object]]:
        """Those of an equal `object_store`, with `...` for whatever may be a secret."""
        assert not isinstance(self._source, str)
        options = self._source.options
        cache = self._source.cache
        shown = {name: value if name in _NO_SECRET else ... for name, value in options.items()}
        if isinstance(endpoint := options.get("endpoint_url"), str):
            shown["endpoint_url"] = without_secrets(endpoint)
        if not self._source.hedge:
            shown["hedge"] = False
        if cache:
            shown.update(cache=cache.size, cache_dir=cache.folder)
        return without_secrets(self._source.url), shown

    def __reduce__(self) -> NoReturn:
        """The options may hold secrets, and an entry of `os.scandir` leads to them."""
        raise TypeError(f"cannot pickle an entry or a file of {self.root}. Keep its path instead.")

    def pack(self) -> tuple[Any, ...]:
        """For `unpack` in a spawned worker. The options must not keep a process from starting."""
        try:
            source: bytes | str = cloudpickle.dumps(self._source)
        except Exception as error:
            source = (
                f"{UNSENT} {self.name}, because its options cannot be pickled: {error}. Give "
                "`mount` plain values, or use forked workers or threads."
            )
        return self.root, self.name, source, self._tree, self.account

    @classmethod
    def unpack(
        cls, root: str, name: str, source: bytes | str, tree: Tree | None, account: str
    ) -> Mount:
        mount = cls(root, name, source if isinstance(source, str) else pickle.loads(source), tree)
        mount.account = account
        return mount


#: The start of the error's text, by which `check` knows it.
UNSENT = "A spawned worker cannot read the mount of"


class _CurrentReader:
    """Stands for the reader of whichever worker asks. An open file may outlive a fork."""

    def __init__(self, mount: Mount) -> None:
        self._mount = mount

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mount.reader, name)

    def read(self, key: str, *arguments: Any) -> bytes:
        with self._asking() as reader:
            with contextlib.suppress(ChangedError):
                return reader.read(key, *arguments)
            Reader(reader.backend).stat(key)  # past the cache. It raises for a deleted object.
        raise _changed(f"{self._mount.name}/{key}")

    def stat(self, key: str) -> Version:
        with self._asking() as reader:
            return reader.stat(key)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Reader]:
        """A disk that has vanished must not pass for one missing file."""
        try:
            yield self._mount.reader
        except NoSuchObject:
            raise
        except FileNotFoundError as error:
            raise OSError(errno.EIO, f"Cannot read {self._mount.name}: {error}") from error


def _changed(name: str) -> ChangedError:
    return ChangedError(
        f"{name} has changed since it was mounted. Leave it alone during a run, or call "
        "lazyres.mount again to list the new version."
    )


class Place(NamedTuple):
    """A path that starts in a mount."""

    mount: Mount
    #: What follows the root: nothing, or a slash and more.
    rest: str
    #: The whole path, as the caller wrote it.
    given: str | bytes

    def error(self, code: int, text: str = "") -> OSError:
        return OSError(code, text or os.strerror(code), self.given)

    def find(self) -> tuple[str, str | None]:
        """Its plain path in the tree, and a file's listed version or else None for a folder."""
        tree, path = self.mount.tree, ""
        if (listed := tree.file(self.rest)) is not None:
            return self.rest, listed
        if tree.is_folder(self.rest):
            return self.rest, None
        for name in self.rest.split("/")[1:]:  # as a kernel does: "missing/../a" leads nowhere
            if listed is not None:
                raise self.error(errno.ENOTDIR)
            if name == ".." and path:
                path = path.rpartition("/")[0]
            elif name not in ("", "."):
                listed = tree.file(path := f"{path}/{name}")
                if listed is None and not tree.is_folder(path):
                    raise self.error(errno.ENOENT)
        return path, listed

    def find_file(self) -> tuple[str, str]:
        path, listed = self.find()
        if listed is None:
            raise self.error(errno.EISDIR)
        return path, listed

    def file(self) -> File:
        return self.mount.file(*self.find_file())

    def content(self) -> File | bytes:
        return self.mount.content(*self.find_file())

    def pieces(self) -> Iterable[bytes]:
        return [content] if isinstance(content := self.content(), bytes) else content.pieces()


def locate(path: str | bytes) -> Place | None:
    """None for a path that is in no mount."""
    text = path if isinstance(path, str) else os.fsdecode(path)
    if (start := text.find(MARK)) < 0 or "\0" in text:
        return None
    if text[:start] != TOP and not _leads_to_top(text[:start]):
        return None
    text = text[start:]
    if sys.platform == "win32":  # which resolves ".." in the text, whatever exists
        text = text.replace("\\", "/")
        text = posixpath.normpath(text) + "/" * text.endswith("/")
    mount, rest = mounts.get(TOP + text[:_NAME_LENGTH]), text[_NAME_LENGTH:]
    return Place(mount, rest, path) if mount and rest[:1] in ("", "/") else None


def _leads_to_top(start: str) -> bool:
    """As from `os.path.relpath`, with a doubled slash, or on Windows with any drive or none."""
    return start[-1:] in ("", "/", os.sep) and not os.path.basename(os.path.realpath(start))
