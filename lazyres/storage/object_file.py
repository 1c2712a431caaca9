"""An object as a seekable binary file, which fetches about what is read.

A dataset may keep the file that one sample has opened, perhaps inside a `ZipFile`. While that
sample waited in `read`, the next would block on the `ZipFile`'s lock. So a read gives up the turn
only where the file is known to be one sample's. Where it is not, as in `Image.open(path)`, a file
of moderate size is fetched whole as it is opened, which is a wait.
"""

from __future__ import annotations

import contextlib
import errno
import io
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from lazyres.core.state import sole_user
from lazyres.scheduling.sample import current_sample
from lazyres.scheduling.waits import no_yield
from lazyres.storage.backend import RangesIgnored
from lazyres.storage.backends.folder import read_range
from lazyres.storage.copies import MODERATE, KeptCopies, temporary_copy
from lazyres.storage.file import File
from lazyres.system.files import open_descriptor
from lazyres.system.private.python import result_goes_to_with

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
