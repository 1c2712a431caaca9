"""An object as a seekable binary file, which fetches about what is read.

A dataset may keep the file that one sample has opened, perhaps inside a `ZipFile`. While that
sample waited in `read`, the next would block on the `ZipFile`'s lock. So a read gives up the turn
only where the file is known to be one sample's. Where it is not, as in `Image.open(path)`, a file
of moderate size is fetched whole as it is opened, which is a wait.

Temporary copies of objects, for code that needs a real file.

They lie in the system's temporary folder, so the cache's folder stays within its size. A copy is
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
from typing import Any, NoReturn

from lazyres._fields.state import sole_user
from lazyres._os.files import open_descriptor, remove
from lazyres._os.private.python import result_goes_to_with
from lazyres._runtime.errors import warn_once
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import current_process
from lazyres._runtime.waits import no_yield
from lazyres._storage.backend import RangesIgnored
from lazyres._storage.cache.jobs import is_running, this_process
from lazyres._storage.file import File, OpenFile
from lazyres._storage.folder import read_range

_NAME = re.compile(r"lazyres-copy-(\w+-\d+-\d+)-")
_SUFFIX = re.compile(r'\.[^/\\:*?"<>|\0-\x1f]{0,60}\Z')  # all of ".nii.gz", if Windows allows it
#: A file of up to this size may well be read whole for one sample.
MODERATE = 16 << 20
# What a process keeps besides its newest copy.
_KEPT_FILES, _KEPT_BYTES = 64, 2 << 30


@contextlib.contextmanager
def temporary_copy(name: str, pieces: Iterable[bytes]) -> Iterator[str]:
    """The path of a file that holds `pieces` and has the suffix of `name`, for the block."""
    suffix, process = _SUFFIX.search(name), current_process()
    if (prefix := process.shared.get(temporary_copy)) is None:
        prefix = process.shared[temporary_copy] = f"lazyres-copy-{this_process()}-"
        _remove_abandoned()
    descriptor, path = tempfile.mkstemp(suffix[0] if suffix else "", prefix)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        yield path
    finally:
        if process is current_process():
            _remove_when_closed(process.shared.setdefault(_remove_when_closed, []), path)


def _remove_when_closed(left_open: list[str], newest: str) -> None:
    """Windows keeps a file that the user's library still has open. Each later copy tries again."""
    paths = [newest]
    with contextlib.suppress(IndexError):
        for _ in range(2):  # more than one, so that the list can shrink
            paths.append(left_open.pop(0))
    for path in paths:
        try:
            remove(path)
        except FileNotFoundError:  # the user may have moved it
            pass
        except PermissionError:
            left_open.append(path)


def _remove_abandoned() -> None:
    with os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            if found := _NAME.match(entry.name):
                with contextlib.suppress(OSError):  # it is gone, or another user's
                    if not is_running(found[1], entry.stat().st_mtime):
                        os.unlink(entry)


class KeptCopies:
    """A process's last few copies. `np.load(path, mmap_mode="r")` may well run for each sample."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: With their sizes, from the oldest to the newest.
        self._copies: dict[Hashable, tuple[OpenFile[str], int]] = {}
        self._dropped: set[Hashable] = set()

    @classmethod
    def of_process(cls) -> KeptCopies:
        shared = current_process().shared
        kept: KeptCopies = shared.get(__name__) or shared.setdefault(__name__, cls())
        return kept

    def open(self, file: File) -> int | None:
        """A new descriptor of the file's copy, if one is kept."""
        if kept := self._copies.get((file.identity, file.version)):
            with contextlib.suppress(FileNotFoundError):  # a cleaner of the folder took it
                return open_descriptor(kept[0].value)
        return None

    def add(self, file: File, pieces: Iterable[bytes]) -> int:
        """Make a copy and open it."""
        if (key := (file.identity, file.version)) in self._dropped:
            warn_once(
                "Large remote files are copied to the local disk again and again, because a "
                "library maps them or wants their descriptors. Read them without `mmap_mode`, or "
                "seek to the rows that you need."
            )
        copy = OpenFile(functools.partial(temporary_copy, file.name, pieces))
        with self._lock:
            copies = self._copies
            copies.pop(key, None)
            while len(copies) > _KEPT_FILES or sum(n for _, n in copies.values()) > _KEPT_BYTES:
                if copies.pop(oldest := next(iter(copies)))[1] > MODERATE:
                    self._dropped.add(oldest)
            if file.version.tag:  # or nothing would tell the copy from a new version
                copies[key] = copy, file.size
        return open_descriptor(copy.value)


#: So many bytes take a tenth of a request's latency. No read at the start of a file fetches fewer.
SMALL = 256 << 10
# After a seek, and at most. In between it is twice what has been read in a row.
_LEAST_AHEAD, _MOST_AHEAD = 32 << 10, 16 << 20


class ObjectFile(io.BufferedIOBase):
    """Reads a `File`, or all of an object's bytes. It has a position of its own in each process."""

    mode = "rb"
    _file: File | None
    #: The last bytes that were fetched, and where they start.
    _buffer: tuple[bytes, int]
    #: That of a real file with the same bytes, once something has asked for it.
    _descriptor: int | None = None

    def __init__(self, source: ObjectFile | File | bytes, name: Any) -> None:
        """From an open `ObjectFile`, it starts with the bytes that that one has fetched."""
        self.name, self._position = name, 0
        if isinstance(source, bytes):
            self._file, self._buffer = None, (source, 0)
        elif isinstance(source, File):
            self._file, self._buffer = source, (b"", 0)
        else:
            self._file, self._buffer = source._file, source._buffer
        self._size = self._file.size if self._file else len(self._buffer[0])
        self._run_start = 0
        self._is_sole_user: Callable[[], bool] | None = None
        if self._file is not None:
            self._prepare(self._file)

    def _prepare(self, file: File) -> None:
        self._descriptor = KeptCopies.of_process().open(file)
        self._is_sole_user, sample = sole_user.get(), current_sample()
        may_wait = sample is not None and sample.may_yield
        if sample and may_wait and result_goes_to_with("lazyres."):
            opener = weakref.ref(sample)
            self._is_sole_user = lambda: opener() is current_sample()
        most = MODERATE if may_wait and not self._is_sole_user else SMALL
        if self._descriptor is None and len(self._buffer[0]) < file.size <= most:
            self._buffer = file.read(0, file.size), 0

    def readable(self) -> bool:
        return self.seekable()

    def seekable(self) -> bool:
        self.tell()
        return True

    def tell(self) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence value {whence} unsupported")
        if (position := operator.index(offset) + (0, self.tell(), self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        if self._descriptor is not None:  # for whoever reads `fileno()`
            os.lseek(self._descriptor, position, os.SEEK_SET)
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        start, size = self.tell(), -1 if size is None else operator.index(size)
        data = self._range(start, self._size if size < 0 else start + size)
        self._position = start + len(data)
        return data

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size < 0 else size)

    def peek(self, size: int = 0, /) -> bytes:
        if not self._range(start := self.tell(), start + 1):
            return b""
        data, first = self._buffer
        return data[start - first : start - first + io.DEFAULT_BUFFER_SIZE]

    def _range(self, start: int, stop: int) -> bytes:
        (data, first), stop = self._buffer, min(stop, self._size)
        end = first + len(data)
        if start >= stop:
            return b""
        if first <= start and stop <= end:
            return data[start - first : stop - first]
        if not first <= start <= end:
            self._run_start = end = start
            data, first = b"", start
        ahead = max(2 * (end - self._run_start), _LEAST_AHEAD if end else SMALL)
        fetched, at = self._buffer = self._fetch(end, max(stop, end + min(ahead, _MOST_AHEAD)))
        return data[start - first :] + fetched[end - at : stop - at]

    def _fetch(self, start: int, stop: int) -> tuple[bytes, int]:
        if self._descriptor is not None:
            return read_range(self._descriptor, start, min(stop, self._size)), start
        assert self._file is not None
        with self._reading():
            try:
                return self._file.read(start, min(stop, self._size)), start
            except RangesIgnored:
                return self._file.read(0, self._size), 0

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        is_alone = self._is_sole_user is not None and self._is_sole_user()
        return contextlib.nullcontext() if is_alone else no_yield()

    def fileno(self) -> int:
        """`np.fromfile` and `mmap` need a descriptor. It is that of a temporary copy."""
        position, data, file = self.tell(), self._buffer[0], self._file
        if self._descriptor is None:
            if file is None or file.size <= SMALL:
                with temporary_copy("", [data]) as path:
                    self._descriptor = open_descriptor(path)
            elif (descriptor := KeptCopies.of_process().open(file)) is not None:
                self._descriptor = descriptor
            else:
                # Every sample in flight may want this one, and a large copy must be made once.
                with self._reading() if file.size <= MODERATE else no_yield():
                    pieces = [data] if len(data) == file.size else file.pieces()
                    self._descriptor = KeptCopies.of_process().add(file, pieces)
            os.lseek(self._descriptor, position, os.SEEK_SET)
        return self._descriptor

    def close(self) -> None:
        super().close()
        descriptor, self._descriptor, self._buffer = self._descriptor, None, (b"", 0)
        if descriptor is not None:
            os.close(descriptor)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle the open file {self.name!r}")

    def __repr__(self) -> str:
        return f"<remote file name={self.name!r}>"
