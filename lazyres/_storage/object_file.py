"""An object as a file: `ObjectFile` for Python code, and temporary copies for all other code.

Copies lie in the system's temporary folder, so the cache's folder stays within its size. A copy is
named after its process. The next process that makes one removes those that a killed one has left.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import operator
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, NoReturn

from lazyres._fields.factory import current_build
from lazyres._os.files import open_descriptor, remove
from lazyres._os.private.python import result_goes_to_with
from lazyres._runtime.errors import warn_once
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import current_process, process_local
from lazyres._runtime.waits import no_yield
from lazyres._storage.backend import RangesIgnored
from lazyres._storage.cache.jobs import is_running, this_process
from lazyres._storage.file import File, OpenFile
from lazyres._storage.folder import read_range

#: So many bytes take a tenth of a request's latency. No read at the start of a file fetches fewer.
SMALL = 256 << 10
# A file of up to this size may well be read whole for one sample.
_MODERATE = 16 << 20
# A read fetches twice as much as has been read in a row before it, within these bounds.
_MIN_READ_AHEAD = 32 << 10
_MAX_READ_AHEAD = 16 << 20

# Its group is the process that made the copy.
_COPY_NAME = re.compile(r"lazyres-copy-(\w+-\d+-\d+)-")
# All of ".nii.gz", as far as Windows allows its characters in a name.
_SUFFIX = re.compile(r'\.[^/\\:*?"<>|\0-\x1f]{0,60}\Z')
# The copies that a process keeps besides its newest one.
_KEPT_FILES = 64
_KEPT_BYTES = 2 << 30


class ObjectFile(io.BufferedIOBase):
    """A seekable binary file that fetches about what is read. Each process has its own position.

    A dataset may keep the file that one sample has opened, perhaps inside a `ZipFile`. While that
    sample waited in `read`, the next would block on the `ZipFile`'s lock. So a read gives up the
    turn only where the file is known to be one sample's. Where that is not known, as in
    `Image.open(path)`, a file of moderate size is fetched whole as it is opened, which is a wait.
    """

    mode = "rb"
    #: None if the buffer has held all the bytes from the start.
    _file: File | None
    #: The last bytes that were fetched, and where they start. Threads replace both in one step.
    _buffer: tuple[bytes, int]
    #: The descriptor of a real file with the same bytes, if there is one.
    _descriptor: int | None = None

    def __init__(self, source: ObjectFile | File | bytes, name: str | bytes) -> None:
        """An `ObjectFile` as `source` shares the bytes that it has fetched so far."""
        self.name = name
        if isinstance(source, bytes):
            self._file = None
            self._buffer = (source, 0)
        elif isinstance(source, File):
            self._file = source
            self._buffer = (b"", 0)
        else:
            self._file = source._file
            self._buffer = source._buffer
        self._size = self._file.size if self._file else len(self._buffer[0])
        self._position = 0
        #: Where the reads began that have followed each other without a gap.
        self._run_start = 0
        #: Tells whether the caller is the file's only user. None if the file has no such user.
        self._is_sole_user: Callable[[], bool] | None = None
        if self._file is not None:
            self._prepare(self._file)

    def _prepare(self, file: File) -> None:
        """Find out who uses the file, and fetch all of it if that is best done now."""
        self._descriptor = kept_copies().open(file)
        self._is_sole_user = current_build().is_sole_user
        fetch_whole_up_to = SMALL
        sample = current_sample()
        if sample is not None and sample.may_yield:
            if result_goes_to_with("lazyres."):
                opener = weakref.ref(sample)
                self._is_sole_user = lambda: opener() is current_sample()
            elif self._is_sole_user is None:
                fetch_whole_up_to = _MODERATE

        buffered, _ = self._buffer
        if self._descriptor is None and len(buffered) < file.size <= fetch_whole_up_to:
            self._buffer = (file.read(0, file.size), 0)

    def readable(self) -> bool:
        return self.seekable()

    def seekable(self) -> bool:
        self.tell()  # which raises for a closed file
        return True

    def tell(self) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence value {whence} unsupported")
        origins = (0, self.tell(), self._size)
        position = origins[whence] + operator.index(offset)
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        if self._descriptor is not None:  # for whoever reads from `fileno()`
            os.lseek(self._descriptor, position, os.SEEK_SET)
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell()
        size = -1 if size is None else operator.index(size)
        data = self._range(start, self._size if size < 0 else start + size)
        self._position = start + len(data)
        return data

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size < 0 else size)

    def peek(self, size: int = 0, /) -> bytes:
        start = self.tell()
        if not self._range(start, start + 1):  # which fills the buffer
            return b""
        buffered, buffer_start = self._buffer
        offset = start - buffer_start
        return buffered[offset : offset + io.DEFAULT_BUFFER_SIZE]

    def _range(self, start: int, stop: int) -> bytes:
        """The bytes `[start:stop]`. What the buffer lacks of them is fetched, with some more."""
        stop = min(stop, self._size)
        if start >= stop:
            return b""
        buffered, buffer_start = self._buffer
        buffer_stop = buffer_start + len(buffered)
        if buffer_start <= start and stop <= buffer_stop:
            return buffered[start - buffer_start : stop - buffer_start]

        if buffer_start <= start <= buffer_stop:
            head = buffered[start - buffer_start :]
        else:
            head = b""
            self._run_start = start
        first_missing = start + len(head)
        least = _MIN_READ_AHEAD if first_missing else SMALL
        ahead = min(max(2 * (first_missing - self._run_start), least), _MAX_READ_AHEAD)
        fetched, fetched_start = self._fetch(first_missing, max(stop, first_missing + ahead))
        self._buffer = (fetched, fetched_start)
        return head + fetched[first_missing - fetched_start : stop - fetched_start]

    def _fetch(self, start: int, stop: int) -> tuple[bytes, int]:
        """Fetch bytes that include this range, and say where they start."""
        stop = min(stop, self._size)
        if self._descriptor is not None:
            return read_range(self._descriptor, start, stop), start
        assert self._file is not None
        with self._keep_turn_if_shared():
            try:
                return self._file.read(start, stop), start
            except RangesIgnored:
                return self._file.read(0, self._size), 0

    def _keep_turn_if_shared(self) -> contextlib.AbstractContextManager[None]:
        if self._is_sole_user is not None and self._is_sole_user():
            return contextlib.nullcontext()
        return no_yield()

    def fileno(self) -> int:
        """The descriptor of a temporary copy, which `np.fromfile` and `mmap` need."""
        position = self.tell()
        if self._descriptor is None:
            self._descriptor = self._open_copy()
            os.lseek(self._descriptor, position, os.SEEK_SET)
        return self._descriptor

    def _open_copy(self) -> int:
        file = self._file
        buffered, _ = self._buffer
        if file is None or file.size <= SMALL:  # the buffer holds all of it
            with temporary_copy("", [buffered]) as path:
                return open_descriptor(path)
        descriptor = kept_copies().open(file)
        if descriptor is not None:
            return descriptor
        pieces = [buffered] if len(buffered) == file.size else file.pieces()
        # Every sample in flight may want the same large file, whose copy must be made only once.
        with no_yield() if file.size > _MODERATE else self._keep_turn_if_shared():
            return kept_copies().add(file, pieces)

    def close(self) -> None:
        super().close()
        self._buffer = (b"", 0)
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle the open file {self.name!r}")

    def __repr__(self) -> str:
        return f"<remote file name={self.name!r}>"


class _KeptCopy(NamedTuple):
    #: The copy lasts as long as this object.
    path: OpenFile[str]
    size: int


class KeptCopies:
    """A process's last few copies. `np.load(path, mmap_mode="r")` may well run for each sample."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: By their files' identities and versions, from the oldest to the newest.
        self._copies: dict[Hashable, _KeptCopy] = {}
        #: The large files whose copies were removed to make room.
        self._evicted: set[Hashable] = set()

    def open(self, file: File) -> int | None:
        """Give a new descriptor of the file's copy, if one is kept."""
        copy = self._copies.get((file.identity, file.version))
        if copy is not None:
            with contextlib.suppress(FileNotFoundError):  # a cleaner of the folder has removed it
                return open_descriptor(copy.path.value)
        return None

    def add(self, file: File, pieces: Iterable[bytes]) -> int:
        """Make a copy of the file from its pieces, and give a descriptor of that."""
        key = (file.identity, file.version)
        if key in self._evicted:
            warn_once(
                "Large remote files are copied to the local disk again and again, because a "
                "library maps them or wants their descriptors. Read them without `mmap_mode`, or "
                "seek to the rows that you need."
            )
        path = OpenFile(functools.partial(temporary_copy, file.name, pieces))
        with self._lock:
            self._copies.pop(key, None)
            self._make_room()
            if file.version.tag:  # without a tag, nothing would tell the copy from a new version
                self._copies[key] = _KeptCopy(path, file.size)
        return open_descriptor(path.value)

    def _make_room(self) -> None:
        copies = self._copies
        while len(copies) > _KEPT_FILES or sum(copy.size for copy in copies.values()) > _KEPT_BYTES:
            oldest = next(iter(copies))
            if copies.pop(oldest).size > _MODERATE:
                self._evicted.add(oldest)


@process_local
def kept_copies() -> KeptCopies:
    return KeptCopies()


@contextlib.contextmanager
def temporary_copy(name: str, pieces: Iterable[bytes]) -> Iterator[str]:
    """Give the path of a file that holds `pieces` and has the suffix of `name`, for the block."""
    process = current_process()
    suffix = _SUFFIX.search(name)
    descriptor, path = tempfile.mkstemp(suffix[0] if suffix else "", _start_copying())
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        yield path
    finally:
        if process is current_process():  # a child that was forked in the block leaves the copy
            _remove_copy(path)


@process_local
def _start_copying() -> str:
    """Remove the copies of killed processes, and give the prefix for this process's copies."""
    with os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            found = _COPY_NAME.match(entry.name)
            if found:
                with contextlib.suppress(OSError):  # the copy is gone, or is another user's
                    if not is_running(found[1], entry.stat().st_mtime):
                        os.unlink(entry)
    return f"lazyres-copy-{this_process()}-"


def _remove_copy(newest: str) -> None:
    """Remove a copy, and try again to remove two that were in use, so that their list shrinks."""
    in_use = _copies_in_use()
    paths = [newest]
    with contextlib.suppress(IndexError):
        for _ in range(2):
            paths.append(in_use.pop(0))
    for path in paths:
        try:
            remove(path)
        except FileNotFoundError:  # the user has moved it
            pass
        except PermissionError:
            in_use.append(path)


@process_local
def _copies_in_use() -> list[str]:
    """The copies that Windows would not remove, because the user's library still had them open."""
    return []
