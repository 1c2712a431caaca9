"""One version of one file, read by byte ranges.

Files that reopen on demand, so that thousands of arrays fit in a few descriptors.

`pool` does the same with leases, but a lease costs more than reading a small row. Here eviction
only drops a reference, and a file closes when the last read that uses it has returned.
"""

import abc
import contextlib
import io
import os
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from lazyres._fields.inherited import release_inherited_handles
from lazyres._fields.state import opened_versions
from lazyres._os.files import fstat, pread, preadv
from lazyres._runtime.errors import warn_once
from lazyres._runtime.scopes import ManagedValue, current_process
from lazyres._storage.backend import RangesIgnored, Version, changed
from lazyres._storage.folder import read_range, version_of
from lazyres._storage.reader import Reader

T = TypeVar("T")
Opener = Callable[[], contextlib.AbstractContextManager[T]]

# A forked worker also inherits as many from its parent, and the limit may be as low as 256.
MAX_OPEN = 48


class OpenFile(Generic[T]):
    """`value` stays open while this object lives, so keep it in a variable during a read."""

    def __init__(self, opener: Opener[T]) -> None:
        release_inherited_handles()
        stack = contextlib.ExitStack()
        self.value = stack.enter_context(opener())
        self.process = current_process()
        self.process.end_at_exit()
        managed = ManagedValue(self.value, stack.close, self.process)
        weakref.finalize(self, managed.release).atexit = False


class ReopenableFile(Generic[T]):
    """Stays open until the files that were opened after it hold `MAX_OPEN` descriptors.

    One that holds no descriptor, as a remote file does not, is never closed to make room.
    """

    def __init__(self, opener: Opener[T], descriptors: int = 1) -> None:
        self._opener, self._descriptors = opener, descriptors
        self._open: OpenFile[T] | None = None

    def get(self) -> OpenFile[T]:
        opened = self._open
        if opened is None or opened.process is not current_process():
            # Racing threads may each open one. All but the last close after their read.
            opened = self._open = OpenFile(self._opener)
            if self._descriptors:
                self.set_open_count(self._descriptors)
        return opened

    def set_open_count(self, descriptors: int) -> None:
        """Record how many descriptors it holds now, and close the oldest files to make room."""
        process, evicted = current_process(), []
        with process.lock:
            counts = process.shared.setdefault(ReopenableFile, OrderedDict())
            counts.pop(weakref.ref(self), None)
            counts[weakref.ref(self)] = descriptors
            while sum(counts.values()) > MAX_OPEN:
                evicted.append(counts.popitem(last=False)[0]())
        for file in filter(None, evicted):  # outside the lock: closing takes h5py's
            file.close()

    def close(self) -> None:
        with (process := current_process()).lock:
            process.shared.get(ReopenableFile, {}).pop(weakref.ref(self), None)
        self._open = None


_PIECE_BYTES = 32 << 20  # large enough that a request's latency does not count
_SAMPLES, _SAMPLE_BYTES = 4, 16 << 10


class File(abc.ABC):
    """Every read gives the version that was opened, or raises `ChangedError`. Thread-safe."""

    is_remote: bool
    #: For messages: free of secrets.
    name: str
    #: Where the file is, for cache keys. It may hold a secret: hash it, never show it.
    identity: str
    version: Version
    size: int

    @abc.abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...

    @abc.abstractmethod
    def is_version(self, version: Version) -> bool:
        """Whether this is the content that an earlier opening saw as `version`."""

    def require_version(self, version: Version | None = None) -> None:
        """Insist on `version`, or else on the one that the field being built has in the parent."""
        # A local file goes by its name: a link that was pointed elsewhere has another identity.
        place = self.identity if self.is_remote else self.name
        if not self.is_version(version or opened_versions().setdefault(place, self.version)):
            raise changed(self.name)

    @property
    def content_key(self) -> Hashable:
        """Equal for the openings of one version by one reader, which may share what they read."""
        return weakref.ref(self)

    def read(self, start: int, stop: int) -> bytes:
        """Exactly this range."""
        if stop <= start:
            return b""
        data = self._read(start, stop) if stop <= self.size else b""
        if len(data) != stop - start:
            raise OSError(f"{self.name} is cut off: it has no bytes from {start} to {stop}.")
        return data

    def peek(self, start: int, stop: int) -> bytes | None:
        """The range, if a cache has all of it."""
        return None

    def readinto(self, array: Any, start: int) -> None:
        """Fill a contiguous NumPy array with the bytes from `start` on."""
        if array.nbytes:
            # Not every NumPy type has a buffer format, but every array can be seen as bytes.
            array.reshape(-1).view("u1").data[:] = self.read(start, start + array.nbytes)

    def pieces(self) -> Iterator[bytes]:
        """The whole file, in order. This also works where the server ignores ranges."""
        for start in range(0, self.size, _PIECE_BYTES):
            try:
                yield self.read(start, min(start + _PIECE_BYTES, self.size))
            except RangesIgnored:
                yield self.read(0, self.size)[start:]
                return


class RemoteFile(File):
    """Opening it costs a request, unless a listing has told its `version`."""

    is_remote = True

    def __init__(self, reader: Reader, key: str = "", version: Version | None = None) -> None:
        self._reader, self._key = reader, key
        self.name, self.identity = reader.backend.name + key, reader.backend.identity + key
        self.version = version or reader.stat(key)
        self.size = self.version.size
        if self.size and not self.version.tag:
            warn_once(
                f"The server of {self.name} states no ETag and no time of change. If the file is "
                "replaced by one of the same size while it is read, that cannot be noticed."
            )

    def is_version(self, version: Version) -> bool:
        return self._reader.is_same(self._key, version, self.version)

    def peek(self, start: int, stop: int) -> bytes | None:
        if stop > self.size:
            return None  # so that `read` says that the file is cut off
        return self._reader.peek(self._key, start, stop, self.version)

    def _read(self, start: int, stop: int) -> bytes:
        is_whole = stop - start == self.size  # only then does a server state its checksum
        return self._reader.read(self._key, start, None if is_whole else stop, self.version)

    @property
    def content_key(self) -> Hashable:
        return weakref.ref(self._reader), self._key, self.version


class LocalFile(File):
    """Reads a kept descriptor, with no reader between: a small row takes only a few µs.

    `cp -p` and `tar` may give new content the old size, modification time and inode. The change
    time then moves, but so it does with a harmless `chown -R`. Samples of the content decide.
    """

    is_remote = False

    def __init__(self, file: io.FileIO) -> None:
        self._file, self.name = file, str(file.name)
        self.identity = os.path.realpath(self.name)
        status = fstat(file.fileno())
        self.version, self.size = self._version_at(status), status.st_size
        self._changed = status.st_ctime_ns

    def is_version(self, version: Version) -> bool:
        return is_same_file(version, self.version)

    def readinto(self, array: Any, start: int) -> None:
        descriptor = self._file.fileno()
        if not preadv or preadv(descriptor, (array,), start) != array.nbytes:
            super().readinto(array, start)
        elif (now := fstat(descriptor)).st_ctime_ns != self._changed or now.st_size != self.size:
            self._check_version()

    def _read(self, start: int, stop: int) -> bytes:
        data = read_range(self._file.fileno(), start, stop)
        self._check_version()
        return data

    def _check_version(self) -> None:
        status = fstat(self._file.fileno())
        if status.st_ctime_ns != self._changed or status.st_size != self.size:
            if not self.is_version(self._version_at(status)):
                raise changed(self.name)
            self._changed = status.st_ctime_ns

    def _version_at(self, status: os.stat_result) -> Version:
        """Its `changed` is the change time, a space, and the checksum of the samples."""
        last, check = max(status.st_size - _SAMPLE_BYTES, 0), 0
        for start in sorted({last * i // (_SAMPLES - 1) for i in range(_SAMPLES)}):
            check = zlib.crc32(pread(self._file.fileno(), _SAMPLE_BYTES, start), check)
        return version_of(status)._replace(changed=f"{status.st_ctime_ns} {check}")


def is_same_file(old: Version, new: Version) -> bool:
    """Whether two versions of a `LocalFile` differ in nothing but the change time."""
    return old[:2] == new[:2] and old.changed.split()[1] == new.changed.split()[1]
