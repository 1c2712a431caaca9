"""`ObjectFile`: an object as a file, for Python code."""

from __future__ import annotations

import contextlib
import errno
import io
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import NoReturn, cast

from xxhash import xxh3_64_hexdigest

from lazyres._fields.factory import current_build
from lazyres._os.files import open_descriptor
from lazyres._os.private.python import result_goes_to_with
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import Process, current_process, process_local
from lazyres._runtime.waits import no_yield
from lazyres._storage.backend import RangesIgnored, Version
from lazyres._storage.copies import existing_copy, local_copy, temporary_copy
from lazyres._storage.file import File
from lazyres._storage.folder import read_range

#: So many bytes take a tenth of a request's latency. No read at the start of a file fetches fewer.
SMALL = 256 << 10
# A file of up to this size may well be read whole for one sample.
_MODERATE = 16 << 20
# A read fetches twice as much as has been read in a row before it, within these bounds.
_MIN_READ_AHEAD = 32 << 10
_MAX_READ_AHEAD = 16 << 20
# Two members of an archive follow each other if only headers and padding of this size lie between.
_MEMBER_GAP = 4 << 10
# So many members in a row may be all that a sample wants: a picture, its label and its caption.
_FEW_MEMBERS = 4
# Fetching a member of this size takes less time than a further request.
_CHEAP_MEMBER = 2 << 20
_KEPT_RANGES = 8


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
    #: The process that has called `fileno`. There, the descriptor follows the position.
    _descriptor_user: Process | None = None
    #: Opened with `buffering=0`, so that the position also follows the descriptor, as on a disk.
    is_unbuffered = False

    def __init__(
        self, source: ObjectFile | File | bytes | str, name: str | bytes, for_range: bool = False
    ) -> None:
        """An `ObjectFile` as `source` shares the bytes that it has fetched so far.

        With `for_range`, only a part will be read, so the file is never fetched whole.
        """
        if isinstance(source, str):  # pydicom reopens a file as `type(file)(file.name, "rb")`
            name = source
            source = cast(ObjectFile, open(name, "rb"))  # noqa: SIM115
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
        #: How many of the ranges that `open_range` has fetched have followed each other.
        self._ranges_in_a_row = 0
        #: Tells whether the caller is the file's only user. None if the file has no such user.
        self._is_sole_user: Callable[[], bool] | None = None
        if self._file is not None:
            self._prepare(self._file, for_range)

    def _prepare(self, file: File, for_range: bool) -> None:
        """Find out who uses the file, and fetch all of it if that is best done now."""
        copy = existing_copy(file) if file.size > SMALL and not for_range else None
        if copy is not None:
            with contextlib.suppress(FileNotFoundError):
                self._descriptor = open_descriptor(copy)
        self._is_sole_user = current_build().is_sole_user
        fetch_whole_up_to = SMALL
        sample = current_sample()
        if sample is not None and sample.may_yield:
            if result_goes_to_with("lazyres."):
                opener = weakref.ref(sample)
                self._is_sole_user = lambda: opener() is current_sample()
            elif self._is_sole_user is None:
                fetch_whole_up_to = _MODERATE

        if not for_range and not self.is_local and file.size <= fetch_whole_up_to:
            self._buffer = (file.read(0, file.size), 0)

    @property
    def is_local(self) -> bool:
        """Whether the buffer or a copy holds all the bytes, so that no read makes a request."""
        buffered, _ = self._buffer
        return self._descriptor is not None or len(buffered) == self._size

    @property
    def version(self) -> Version:
        """The version that is read. A file that was given as bytes has their digest as its tag."""
        if self._file is not None:
            return self._file.version
        buffered, _ = self._buffer
        return Version(self._size, xxh3_64_hexdigest(buffered))

    def is_version(self, version: Version) -> bool:
        if self._file is None:
            return version == self.version
        return self._file.is_version(version)

    def open_range(self, start: int, length: int) -> ObjectFile:
        """Open the file again, for a reader of this range, such as an archive's member.

        A range of moderate size is fetched now. That is a wait even if samples share this file.
        """
        other = ObjectFile(self, self.name, for_range=True)
        other._run_start = start
        if other._is_sole_user is None:
            other._is_sole_user = self._is_sole_user
        # A sole user's later reads are waits too, and it may want only a part.
        is_alone = other._is_sole_user is not None and other._is_sole_user()
        most = _CHEAP_MEMBER if is_alone else _MODERATE
        buffered, buffer_start = self._buffer
        buffer_stop = buffer_start + len(buffered)
        stop = min(start + length, self._size)
        if length > most or start >= stop or buffer_start <= start < stop <= buffer_stop:
            return other

        # A sample that reads member after member, as the frames of a clip, fetches ahead. No other
        # sample runs between two of its requests, so the buffer is the one that it has left.
        in_a_row = 1
        if buffer_start <= start <= buffer_stop + _MEMBER_GAP:
            in_a_row += self._ranges_in_a_row
        if in_a_row > _FEW_MEMBERS:
            doublings = min(in_a_row - _FEW_MEMBERS, 16)
            stop += min(max(length, _MEMBER_GAP) << (doublings + 1), _MAX_READ_AHEAD)
        other._buffer = self._fetch(start, stop)
        self._buffer = other._buffer
        self._ranges_in_a_row = in_a_row
        self._free_older_buffers()
        return other

    def _free_older_buffers(self) -> None:
        """A dataset may keep thousands of archives, so only the latest keep their last range."""
        latest = _files_with_ranges()
        latest.append(weakref.ref(self))
        if len(latest) > _KEPT_RANGES:
            oldest = latest.popleft()
            file = oldest()
            if file is not None and oldest not in latest.copy():  # threads may change it
                file.drop_read_ahead()

    def drop_read_ahead(self) -> None:
        """Free the buffer, unless it holds the whole file."""
        if not self.is_local:
            self._buffer = (b"", 0)

    def readable(self) -> bool:
        return self.seekable()

    def seekable(self) -> bool:
        self.tell()  # which raises for a closed file
        return True

    def tell(self) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        if self.is_unbuffered and self._shares_position():
            self._position = os.lseek(self.fileno(), 0, os.SEEK_CUR)
        return self._position

    def _shares_position(self) -> bool:
        return self._descriptor_user is not None and self._descriptor_user is current_process()

    def _move_to(self, position: int) -> None:
        self._position = position
        if self._shares_position():
            os.lseek(self.fileno(), position, os.SEEK_SET)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence value {whence} unsupported")
        origins = (0, self.tell(), self._size)
        position = origins[whence] + operator.index(offset)
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._move_to(position)
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell()
        size = -1 if size is None else operator.index(size)
        data = self._range(start, self._size if size < 0 else start + size)
        self._move_to(start + len(data))
        return data

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size < 0 else size)

    def peek(self, size: int = 0, /) -> bytes:
        start = self.tell()
        if not self._range(start, start + 1):  # which fills the buffer
            return b""
        self._move_to(start)  # on Windows, reading a copy moves its descriptor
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
        with self._keep_turn_if_shared():
            fetched, fetched_start = self._fetch(first_missing, max(stop, first_missing + ahead))
        self._buffer = (fetched, fetched_start)
        return head + fetched[first_missing - fetched_start : stop - fetched_start]

    def _fetch(self, start: int, stop: int) -> tuple[bytes, int]:
        """Fetch bytes that include this range, and say where they start."""
        stop = min(stop, self._size)
        if self._descriptor is not None:
            return read_range(self._descriptor, start, stop), start
        assert self._file is not None
        try:
            return self._file.read(start, stop), start
        except RangesIgnored:
            return self._file.read(0, self._size), 0

    def _keep_turn_if_shared(self) -> contextlib.AbstractContextManager[None]:
        if self._is_sole_user is not None and self._is_sole_user():
            return contextlib.nullcontext()
        return no_yield()

    def fileno(self) -> int:
        """The descriptor of a local copy, which `np.fromfile` and `mmap` need."""
        if self._descriptor is None or not self._shares_position():
            position = self.tell()
            if self._descriptor is None:
                self._descriptor = self._open_copy()
            self._descriptor_user = current_process()
            self._move_to(position)
        return self._descriptor

    def _open_copy(self) -> int:
        file = self._file
        buffered, _ = self._buffer
        if file is None or file.size <= SMALL:  # the buffer holds all of it
            with temporary_copy("", [buffered]) as path:
                return open_descriptor(path)
        fetched = buffered if len(buffered) == file.size else None
        copy = local_copy(file, needed_by="`mmap`, or a use of its descriptor,", fetched=fetched)
        with self._keep_turn_if_shared(), copy as path:
            return open_descriptor(path)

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


@process_local
def _files_with_ranges() -> deque[weakref.ref[ObjectFile]]:
    """The file of each of the latest calls of `open_range`."""
    return deque()
