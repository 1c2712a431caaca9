"""The file object through which h5py reads a `Source`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from lazyres.fields.hdf5.reentry import waiting_inside_hdf5
from lazyres.fields.sources import Source

# Holds the superblock and the first few object headers, which is all that most files need.
_FIRST_BLOCK = 8 << 10
_LARGEST_BLOCK = 1 << 20
_BLOCKS_KEPT = 16
_SIGNATURE_BYTES = 8


class OtherFileNeeded(OSError):
    """The data is in another file, which HDF5 cannot reach through a file object."""

    @classmethod
    def by(cls, file_name: str) -> OtherFileNeeded:
        return cls(
            f"{file_name} refers to another file, through an external link, external storage or a "
            "virtual dataset. Only a local file's references can be followed. Give the URL of the "
            "file that holds the data."
        )


class Stream:
    """Reads exactly what h5py asks for, except while it is `reading_ahead`."""

    def __init__(self, source: Source, is_remote: bool) -> None:
        self.source, self.is_remote = source, is_remote
        #: Set once h5py has opened the file.
        self.is_open = False
        #: Metadata fetched beforehand, by offset. Each entry serves one read.
        self.prefetched: dict[int, bytes] = {}
        self._position = 0
        self._blocks: list[tuple[int, bytes]] | None = None
        self._log: dict[int, bytes] | None = None
        self._readers, self._is_contended = 0, False

    def __repr__(self) -> str:
        return self.source.name  # h5py makes this the `filename`

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.source.size)[whence]
        return self._position

    def read(self, size: int) -> bytes:
        start = self._position
        if self.is_open and (start, size) == (0, _SIGNATURE_BYTES):
            # HDF5 opens any other file with this same object. It would then read a dataset of the
            # same name from the wrong file, without an error.
            raise OtherFileNeeded.by(self.source.name)
        data = self._read(start, min(start + size, self.source.size))
        if self._log is not None:
            self._log[start] = data
        self._position = start + size
        if len(data) < size and self.is_open:
            raise OSError(f"{self.source.name} is cut off: it ends at byte {self.source.size}.")
        return data.ljust(size, b"\0")  # looking for a signature, HDF5 may read past the end

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        view[:] = self.read(view.nbytes)
        return view.nbytes

    def head(self) -> bytes:
        """The file's first block. It costs no request while reading ahead."""
        return self._read(0, min(_FIRST_BLOCK, self.source.size))

    @contextlib.contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """For metadata, which comes in many small reads that lie close together."""
        outer = self._blocks
        self._blocks = [] if outer is None else outer
        try:
            yield
        finally:
            self._blocks = outer

    @contextlib.contextmanager
    def logging(self) -> Iterator[dict[int, bytes]]:
        """Collect what h5py reads in the block, by offset."""
        self._log = {}
        try:
            yield self._log
        finally:
            self._log = None

    def _read(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        if len(data := self.prefetched.pop(start, b"")) == stop - start:
            return data
        if self._blocks is None:
            return self._fetch(start, stop)
        size = _FIRST_BLOCK
        for offset, block in self._blocks:
            end = offset + len(block)
            if offset <= start and stop <= end:
                return block[start - offset : stop - offset]
            # Only a run that goes on without a gap earns larger blocks. Index nodes that lie
            # between the chunks would otherwise pull in the whole file.
            if offset <= start <= end:
                size = max(size, min(2 * len(block), _LARGEST_BLOCK))
        block = self._fetch(start, min(max(stop, start + size), self.source.size))
        self._blocks[:] = [(start, block), *self._blocks[: _BLOCKS_KEPT - 1]]
        return block[: stop - start]

    def _fetch(self, start: int, stop: int) -> bytes:
        if not self.is_remote:
            return self.source.read(start, stop)
        self._readers += 1
        self._is_contended = self._readers > 1
        try:
            with waiting_inside_hdf5():
                data = b"" if self._is_contended else self.source.read(start, stop)
        finally:
            self._readers -= 1
        if self._is_contended:  # the first reader fails too: the second has changed its selection
            raise OSError(
                f"Two greenlets are reading one h5_file of {self.source.name}, which HDF5 cannot "
                "do. Use h5_array, or hold a lock around each read."
            )
        return data
