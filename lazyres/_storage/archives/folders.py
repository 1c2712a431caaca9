"""The two readers that show members as keys: of one archive, and of all below another reader.

Their `backend` is the one that the outermost archive is read from.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import posixpath
import random
import threading
from collections.abc import Iterable, Iterator

from lazyres._runtime.waits import gather, waiting
from lazyres._storage.archives.archive import Archive
from lazyres._storage.archives.member import MemberFile
from lazyres._storage.archives.names import cuts_of_key, cuts_of_path, is_archive_name
from lazyres._storage.backend import Backend, NoSuchObject, Part, Version, changed_error, missing
from lazyres._storage.file import RemoteFile
from lazyres._storage.progress import Progress
from lazyres._storage.reader import Reader
from lazyres._storage.tree import Tree, listed_version

_INDEXED_AT_ONCE = 16
# Each open archive has a memory map, of which Linux allows 65,530.
_MAX_OPEN_ARCHIVES = 50_000
# ImageNet-21k has 21,841 tars in one.
_MAX_INNER_ARCHIVES = 100_000


def open_inner(archive: Archive, path: str) -> tuple[Archive, str]:
    """Enter the archives that a path in `archive` leads through. Give the last, and the rest."""
    for key, rest in cuts_of_path(path):
        member = archive.member(_key_of(key))
        if member is not None:
            inner = Archive(member, f"{archive.place}/{key}", archive.depth + 1, None)
            return open_inner(inner, rest)
    return archive, path


def member_at(archive: Archive, path: str) -> MemberFile:
    member = archive.member(_key_of(path))
    if member is None:
        raise missing(f"{archive.file.name}/{path}")
    return member


def _key_of(path: str) -> str:
    return posixpath.normpath(f"/{path}").strip("/")


class ArchiveFolder(Reader):
    """The members below a folder of an archive."""

    def __init__(self, backend: Backend, archive: Archive, folder: str = "") -> None:
        super().__init__(backend)
        self.archive = archive
        root = _key_of(folder)
        self._prefix = f"{root}/" if root else ""
        self.name = f"{archive.file.name}/{self._prefix}"
        self.identity = f"{archive.file.identity}/{self._prefix}"
        self.place = f"{archive.place}/{self._prefix}"
        self.cache = archive.file.cache
        self.tree: Tree = archive.tree.below(f"/{self._prefix}"[:-1])

    def read_part(self, key: str, start: int, stop: int | None, version: Version | None) -> Part:
        member = self._member(key, version, keep=(start, stop) != (0, None))
        start, stop, _ = slice(start, stop).indices(member.size)
        return Part(member.read(start, stop), member.version)

    def peek(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes | None:
        if stop is None:
            return None
        return self._member(key, version, keep=True).peek(start, stop)

    def stat(self, key: str) -> Version:
        return self._member(key, None).version

    def stat_uncached(self, key: str) -> Version:
        return self.stat(key)

    def list(self, prefix: str) -> Iterator[tuple[str, Version | None]]:
        for path, listed in self.tree.files(f"/{prefix}"):
            if not path.startswith(prefix, 1):
                return
            yield path[1:], listed_version(listed)

    def is_empty(self) -> bool:
        return not self.tree

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        return old == new

    def _member(self, key: str, version: Version | None, keep: bool = False) -> MemberFile:
        member = None if "\0" in key else self.archive.member(self._prefix + key, keep)
        if version is not None and (member is None or member.version != version):
            raise changed_error(self.archive.file.name)
        if member is None:
            raise missing(self.name + key)
        return member


class WithArchives(Reader):
    """Another reader's keys, with each archive among them as a folder, at any depth.

    An archive is opened at the first use of a key in it. `versions` has the version that each is
    to have, by its identity, and gets those that are opened here first.
    """

    def __init__(self, source: Reader, place: str, versions: dict[str, Version]) -> None:
        super().__init__(source.backend)
        self._source = source
        self._place = place
        self._versions = versions
        self.name = source.name
        self.identity = source.identity
        self.cache = source.cache
        self._depth = source.archive.depth if isinstance(source, ArchiveFolder) else 0
        #: By the keys that have an archive's name. None stands for a real folder, or for nothing.
        self._folders: dict[str, WithArchives | None] = {}
        self._locks: dict[str, threading.Lock] = {}

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes:
        reader, key = self._reader_of(key)
        return reader.read(key, start, stop, version)

    def peek(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes | None:
        if any(folder not in self._folders for folder, _ in cuts_of_key(key)):
            return None  # opening it would be a wait
        with contextlib.suppress(NoSuchObject):
            reader, rest = self._enter(key)
            return reader.peek(rest, start, stop, version)
        return None

    def stat(self, key: str) -> Version:
        reader, key = self._reader_of(key)
        return reader.stat(key)

    def stat_uncached(self, key: str) -> Version:
        reader, key = self._reader_of(key)
        return reader.stat_uncached(key)

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        reader, key = self._reader_of(key)
        return reader.is_same(key, old, new)

    def is_empty(self) -> bool:
        return self._source.is_empty()

    def list(self, prefix: str) -> Iterator[tuple[str, Version | None]]:
        with contextlib.closing(Progress("Indexing", self.name + prefix, "members")) as progress:
            yield from self._list(prefix, progress, set())

    def _list(
        self, prefix: str, progress: Progress, inner_archives: set[str]
    ) -> Iterator[tuple[str, Version | None]]:
        for key, rest in cuts_of_key(prefix):
            folder = self._folder(key, None, progress)
            if folder is not None:
                for inner_key, version in folder._list(rest, progress, inner_archives):
                    yield f"{key}/{inner_key}", version
                return

        archives = {}
        real_folders: set[str] = set()
        for key, version in self._source.list(prefix):
            real_folders.update(folder for folder, _ in cuts_of_key(key))
            if is_archive_name(key):
                archives[key] = version
            else:
                yield key, version
        for key in real_folders & archives.keys():
            self._require_marker(key, archives.pop(key))
        for key in archives.keys() & self._folders.keys():
            if self._folders.get(key) is None:  # it was not there at an earlier look
                self._folders.pop(key, None)
        if self._depth:
            self._count_inner(inner_archives, [self.identity + key for key in archives])

        # Ranks that index at once each take another order, and so share the work.
        keys = random.SystemRandom().sample(sorted(archives), len(archives))
        opens = [functools.partial(self._folder, key, archives[key], progress) for key in keys]
        gather(opens, _INDEXED_AT_ONCE)
        for key in archives:
            yield from self._list(f"{key}/", progress, inner_archives if self._depth else set())

    def _require_marker(self, key: str, version: Version | None) -> None:
        """An empty object may mark the folder of its name."""
        if (version or self._source.stat(key)).size:
            raise OSError(
                f"{self.name}{key} is both an archive and a folder, so `archives=True` cannot "
                "show it. Rename one of them."
            )

    def _count_inner(self, seen: set[str], identities: Iterable[str]) -> None:
        seen.update(identities)
        if len(seen) > _MAX_INNER_ARCHIVES:
            raise OSError(
                errno.EIO,
                f"{self.name} lies in an archive that holds more than {_MAX_INNER_ARCHIVES:,} "
                "others. Unpack the outer one.",
            )

    def _reader_of(self, key: str) -> tuple[Reader, str]:
        """The reader that has the key with no further archive in it, and the key there."""
        reader, rest = self._enter(key)
        return reader._reader_of(rest) if isinstance(reader, WithArchives) else (reader, rest)

    def _enter(self, key: str) -> tuple[Reader, str]:
        for start, rest in cuts_of_key(key):
            folder = self._folders.get(start) or self._folder(start)
            if folder is not None:
                return folder, rest
        if is_archive_name(key):
            raise missing(self.name + key)  # it is a folder
        return self._source, key

    def _folder(
        self, key: str, listed: Version | None = None, progress: Progress | None = None
    ) -> WithArchives | None:
        """The archive with this key, which is opened once for all samples that want it."""
        with contextlib.suppress(KeyError):
            return self._folders[key]
        version = self._versions.get(self.identity + key) or listed
        if version is not None or self._depth:  # an outer archive knows it without a request
            return self._keep(key, self._open(key, version, progress))
        with waiting(), self._locks.setdefault(key, threading.Lock()):  # to ask for the version
            with contextlib.suppress(KeyError):
                return self._folders[key]
            return self._keep(key, self._open(key, None, progress))

    def _keep(self, key: str, folder: WithArchives | None) -> WithArchives | None:
        if len(self._folders) >= _MAX_OPEN_ARCHIVES:
            with contextlib.suppress(RuntimeError):  # another thread has added one meanwhile
                self._folders.pop(next(iter(self._folders)), None)
        return self._folders.setdefault(key, folder)

    def _open(
        self, key: str, version: Version | None, progress: Progress | None
    ) -> WithArchives | None:
        try:
            file = RemoteFile(self._source, key, version)
        except NoSuchObject:
            return None
        if not file.size and any(self._source.list(f"{key}/")):  # it marks a real folder
            return None
        archive = Archive(file, self._place + key, self._depth + 1, progress)
        self._versions[self.identity + key] = file.version
        folder = ArchiveFolder(self.backend, archive)
        return WithArchives(folder, folder.place, self._versions)
