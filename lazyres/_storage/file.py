"""`File`: one version of one file, read by byte ranges.

`ReopenableFile` closes and reopens files on demand, so that thousands fit in a few descriptors.
"""

from __future__ import annotations

import abc
import contextlib
import io
import os
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from lazyres._fields.factory import current_build
from lazyres._fields.inherited import release_inherited_handles
from lazyres._os.files import fstat, open_descriptor, pread, preadv
from lazyres._runtime.errors import warn_once
from lazyres._runtime.scopes import ManagedValue, current_process, process_local
from lazyres._storage.backend import Backend, RangesIgnored, Version, changed_error
from lazyres._storage.cache_folder import CacheSettings
from lazyres._storage.folder import on_its_disk, read_range, version_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")

#: The descriptors that all of a process's `ReopenableFile`s may hold. A forked worker inherits as
#: many again from its parent, and the system's limit may be as low as 256.
MAX_OPEN = 48
#: A whole file is read in pieces of this size, beside which a request's latency does not count.
PIECE_BYTES = 32 << 20
# A local file's content is compared at this many places, which are evenly spread over it.
_PROBES = 4
_PROBE_BYTES = 16 << 10


class File(abc.ABC):
    """Every read gives the version that was opened, or raises `ChangedError`. Thread-safe."""

    is_remote: bool
    #: Whether its bytes come from a disk of this machine, however they are read.
    is_on_disk: bool
    #: For messages: free of secrets.
    name: str
    #: Where the file is, for cache keys. It may hold a secret: hash it, never show it.
    identity: str
    version: Version
    size: int
    #: The cache that it is read with, if any.
    cache: CacheSettings | None = None

    @abc.abstractmethod
    def _read(self, start: int, stop: int) -> bytes:
        """Read a range that is not empty and lies within `size`."""

    @abc.abstractmethod
    def is_version(self, version: Version) -> bool:
        """Whether this is the content that an earlier opening saw as `version`."""

    def require_version(self, version: Version | None = None) -> None:
        """Raise `ChangedError` unless the file has this version.

        The default is the version that the field being built has opened before, as in the parent.
        """
        if version is None:
            # A link that was pointed elsewhere has another identity, so a local file goes by name.
            key = self.identity if self.is_remote else self.name
            version = current_build().versions.setdefault(key, self.version)
        if not self.is_version(version):
            raise changed_error(self.name)

    @property
    def content_key(self) -> Hashable:
        """Equal for the openings of one version by one reader, which may share what they read."""
        return weakref.ref(self)

    def read(self, start: int, stop: int) -> bytes:
        """Read exactly this range, or raise if the file is too short."""
        if stop <= start:
            return b""
        data = self._read(start, stop) if stop <= self.size else b""
        if len(data) != stop - start:
            raise OSError(f"{self.name} is cut off: it has no bytes from {start} to {stop}.")
        return data

    def peek(self, start: int, stop: int) -> bytes | None:
        """The range, if a cache has all of it."""
        return None

    def readinto(self, array: NDArray[Any], start: int) -> None:
        """Fill a contiguous NumPy array with the bytes from `start` on."""
        if array.nbytes:
            # Not every NumPy type has a buffer format, but every array can be seen as bytes.
            array.reshape(-1).view("u1").data[:] = self.read(start, start + array.nbytes)

    def pieces(self) -> Iterator[bytes]:
        """Read the whole file, in order. This also works where the server ignores ranges."""
        for start in range(0, self.size, PIECE_BYTES):
            try:
                yield self.read(start, min(start + PIECE_BYTES, self.size))
            except RangesIgnored:
                yield self.read(0, self.size)[start:]
                return


class ObjectReader(Protocol):
    """What a `RemoteFile` needs of a `Reader`."""

    @property
    def backend(self) -> Backend: ...
    @property
    def name(self) -> str: ...
    @property
    def identity(self) -> str: ...
    @property
    def cache(self) -> CacheSettings | None: ...
    def read(self, key: str, start: int, stop: int | None, version: Version) -> bytes: ...
    def peek(self, key: str, start: int, stop: int, version: Version) -> bytes | None: ...
    def stat(self, key: str) -> Version: ...
    def is_same(self, key: str, old: Version, new: Version) -> bool: ...


class RemoteFile(File):
    """An object of a reader. Opening it costs a request, unless a listing has told its version."""

    is_remote = True

    def __init__(self, reader: ObjectReader, key: str = "", version: Version | None = None) -> None:
        self.reader = reader
        self._key = key
        self.name = reader.name + key
        self.identity = reader.identity + key
        self.cache = reader.cache
        self.is_on_disk = reader.backend.is_on_disk
        self.version = version or reader.stat(key)
        self.size = self.version.size
        if self.size and not self.version.tag:
            warn_once(
                f"The server of {self.name} states no ETag and no time of change. If the file is "
                "replaced by one of the same size while it is read, that cannot be noticed."
            )

    def is_version(self, version: Version) -> bool:
        return self.reader.is_same(self._key, version, self.version)

    @property
    def content_key(self) -> Hashable:
        return weakref.ref(self.reader), self._key, self.version

    def peek(self, start: int, stop: int) -> bytes | None:
        if stop > self.size:
            return None  # so that `read` says that the file is cut off
        return self.reader.peek(self._key, start, stop, self.version)

    def _read(self, start: int, stop: int) -> bytes:
        is_whole = stop - start == self.size  # a server states a checksum only without a range
        return self.reader.read(self._key, start, None if is_whole else stop, self.version)


class LocalFile(File):
    """Reads a kept descriptor, with no reader between: a small row takes only a few µs.

    `cp -p` and `tar` may give new content the old size, modification time and inode. The change
    time then moves, but so it does with a harmless `chown -R`. So after a new change time, a
    checksum of a few places in the content decides. `Version.changed` holds both, as the text
    "CTIME CHECKSUM".
    """

    is_remote = False
    is_on_disk = True

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self.name = str(file.name)
        self.identity = os.path.realpath(self.name)
        status = fstat(file.fileno())
        self.version = self._version_at(status)
        self.size = status.st_size
        #: The last change time at which the content was found to be `version`.
        self._ctime_ns = status.st_ctime_ns

    @classmethod
    @contextlib.contextmanager
    def at(cls, path: str) -> Iterator[LocalFile]:
        """Keep the file at `path` open for the block."""
        with on_its_disk(path):
            file = io.FileIO(path, opener=open_descriptor)
        with file:
            yield cls(file)

    def is_version(self, version: Version) -> bool:
        return is_same_file(version, self.version)

    def readinto(self, array: NDArray[Any], start: int) -> None:
        descriptor = self._file.fileno()
        if not preadv or preadv(descriptor, (array,), start) != array.nbytes:
            super().readinto(array, start)
            return
        # This repeats the first test of `_require_unchanged`, to spare each row a call.
        status = fstat(descriptor)
        if status.st_ctime_ns != self._ctime_ns or status.st_size != self.size:
            self._require_unchanged()

    def _read(self, start: int, stop: int) -> bytes:
        data = read_range(self._file.fileno(), start, stop)
        self._require_unchanged()
        return data

    def _require_unchanged(self) -> None:
        status = fstat(self._file.fileno())
        if status.st_ctime_ns != self._ctime_ns or status.st_size != self.size:
            if not self.is_version(self._version_at(status)):
                raise changed_error(self.name)
            self._ctime_ns = status.st_ctime_ns

    def _version_at(self, status: os.stat_result) -> Version:
        last_start = max(status.st_size - _PROBE_BYTES, 0)
        starts = {last_start * number // (_PROBES - 1) for number in range(_PROBES)}
        checksum = 0
        for start in sorted(starts):
            checksum = zlib.crc32(pread(self._file.fileno(), _PROBE_BYTES, start), checksum)
        return version_of(status)._replace(changed=f"{status.st_ctime_ns} {checksum}")


def is_same_file(old: Version, new: Version) -> bool:
    """Whether two versions of a `LocalFile` differ in nothing but the change time."""
    if (old.size, old.tag) != (new.size, new.tag):
        return False
    _, old_checksum = old.changed.split()
    _, new_checksum = new.changed.split()
    return old_checksum == new_checksum


class OpenFile(Generic[T]):
    """`value` stays open while this object lives, so keep the object in a variable for a read."""

    def __init__(self, opener: Callable[[], AbstractContextManager[T]]) -> None:
        release_inherited_handles()
        stack = contextlib.ExitStack()
        self.value = stack.enter_context(opener())
        self.process = current_process()
        self.process.end_at_exit()
        managed = ManagedValue(self.value, stack.close, self.process)
        finalizer = weakref.finalize(self, managed.release)
        finalizer.atexit = False  # at exit the process releases its values, in the right order


class ReopenableFile(Generic[T]):
    """A file that stays open until those opened after it hold `MAX_OPEN` descriptors.

    A file that holds no descriptor, such as a remote one, is never closed to make room.

    `lazyres.pool` also limits open files, but borrowing from it costs more than reading a small
    row. Here closing only drops a reference, and the file ends once its last read has returned.
    """

    def __init__(
        self, opener: Callable[[], AbstractContextManager[T]], descriptors: int = 1
    ) -> None:
        self._opener = opener
        self._descriptors = descriptors
        self._open: OpenFile[T] | None = None

    def get(self) -> OpenFile[T]:
        opened = self._open
        if opened is None or opened.process is not current_process():
            # Racing threads may each open the file. All copies but the last close after one read.
            opened = OpenFile(self._opener)
            self._open = opened
            if self._descriptors:
                self.set_open_count(self._descriptors)
        return opened

    def set_open_count(self, descriptors: int) -> None:
        """Record how many descriptors this file holds, and close the oldest files to make room."""
        counts = _descriptor_counts()
        evicted = []
        with current_process().lock:
            counts.pop(weakref.ref(self), None)
            counts[weakref.ref(self)] = descriptors
            while sum(counts.values()) > MAX_OPEN:
                oldest, _ = counts.popitem(last=False)
                evicted.append(oldest())
        for file in evicted:  # outside the lock, since closing may take h5py's lock
            if file is not None:
                file.close()

    def close(self) -> None:
        with current_process().lock:
            _descriptor_counts().pop(weakref.ref(self), None)
        self._open = None


@process_local
def _descriptor_counts() -> OrderedDict[weakref.ref[ReopenableFile[Any]], int]:
    """The open files with the descriptors that each holds, from the oldest to the newest."""
    return OrderedDict()
