"""The file object through which h5py reads a `File`.

Where HDF5 will read next, as far as what it has just read tells.

HDF5 still does the parsing, so a wrong guess here costs a request and cannot change a result.
"""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from lazyres._formats.hdf5.calls import Call, current_call
from lazyres._storage.blocks import BLOCK_BYTES, Blocks, Range
from lazyres._storage.file import File

SIGNATURE = b"\x89HDF\r\n\x1a\n"
#: HDF5 begins an object header with a read of this size, or of what is left of the file.
HEADER_READ_BYTES = 512
HEADER_STARTS = _OLD_HEADER, _NEW_HEADER = b"\x01\x00", b"OHDR\x02"
_LARGEST_HEADER = 16 << 20
_CONTINUATION = 0x10
# The default size of a group's leaf: eight entries.
_GROUP_LEAF_BYTES = 328


class Addresses(NamedTuple):
    """How one file writes addresses."""

    base: int = 0
    address_size: int = 8
    length_size: int = 8

    @classmethod
    def of(cls, superblock: bytes, base: int) -> Addresses:
        return cls(base, *(superblock[13:15] if superblock[8] < 2 else superblock[9:11]))

    def read_header(self, start: int, first: bytes, read: Callable[[int, int], bytes]) -> None:
        """If an object header starts with `first`, call `read` with the range of each part."""
        if first.startswith(_NEW_HEADER) and len(first) > 6:
            flags = first[5]
            size_at = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10)
            prefix = size_at + (1 << (flags & 3))
            size, frame = _number(first, size_at, prefix - size_at), 4  # a signature, a checksum
            message = struct.Struct("<BHx2x" if flags & 4 else "<BHx")
        elif first.startswith(_OLD_HEADER) and _number(first, 2, 2) and not any(first[12:16]):
            prefix, size, frame, message = 16, _number(first, 8, 4), 0, struct.Struct("<HH4x")
        else:
            return
        seen: set[Range] = set()
        parts = [(start, start + prefix + size + frame, prefix)]
        while parts:
            start, stop, position = parts.pop()
            if (start, stop) in seen or stop - start > _LARGEST_HEADER:
                continue
            seen.add((start, stop))
            part = first if len(seen) == 1 and stop - start <= len(first) else read(start, stop)
            while position + message.size <= min(stop - start, len(part)) - frame:
                kind, size = message.unpack_from(part, position)
                position += message.size
                if kind == _CONTINUATION:
                    address = self.base + _number(part, position, self.address_size)
                    length = _number(part, position + self.address_size, self.length_size)
                    parts.append((address, address + length, frame))
                position += size

    def children(self, node: bytes, chunk_axes: int) -> Iterator[Range]:
        """The nodes below one of a B-tree, which lists a group or chunks in the default format.

        They lie scattered among the data, so reading ahead would fetch the whole file.
        """
        if not node.startswith((b"TREE\x00", b"TREE\x01")) or len(node) < 8:
            return
        of_chunks, level = node[4:6]
        if of_chunks and not level:  # its children are the chunks
            return
        key_size = 8 + 8 * (chunk_axes + 1) if of_chunks else self.length_size
        # After the number of children come the siblings' addresses, then keys and children in turn.
        places = range(
            8 + 2 * self.address_size + key_size, len(node), key_size + self.address_size
        )
        for place in places[: _number(node, 6, 2)]:
            start = self.base + _number(node, place, self.address_size)
            yield start, start + (len(node) if level else _GROUP_LEAF_BYTES)


def _number(data: bytes, start: int, size: int) -> int:
    return int.from_bytes(data[start : start + size], "little")


T = TypeVar("T")

#: How far to read ahead of a group, whose members mostly follow it.
AHEAD = 64 << 10


class OtherFileNeeded(OSError):
    """The data is in another file, which HDF5 cannot reach through a file object."""

    @classmethod
    def by(cls, file_name: str) -> OtherFileNeeded:
        return cls(
            f"{file_name} refers to another file, through an external link, external storage or a "
            "virtual dataset. Only a local file's references can be followed. Give the URL of the "
            "file that holds the data."
        )


class FileObject:
    """A remote file's reads overlap inside `run`. Anywhere else they are made in place."""

    def __init__(self, file: File) -> None:
        self.file = file
        #: Set once h5py has opened the file.
        self.is_open = False
        #: Set when its `h5py.File` is closed.
        self.is_closed = False
        self._blocks, self._addresses, self._position = Blocks(file), Addresses(), 0
        self._readers, self._is_contended = 0, False

    def __repr__(self) -> str:
        return self.file.name  # h5py makes this the `filename`

    def run(
        self,
        function: Callable[[], T],
        ahead: int | None = 0,
        on_miss: Callable[[Call], None] | None = None,
    ) -> T:
        """Call `function`, which uses h5py on this file and may be repeated. See `Call`."""
        if not self.file.is_remote or current_call(self._blocks):
            return function()
        try:
            result = Call(self._blocks, ahead).run(function, on_miss)
        except Exception:
            self._require_unclosed()
            raise
        self._require_unclosed()
        return result

    def _require_unclosed(self) -> None:
        # To h5py a closed file has no keys, and another sample may close it during any wait.
        if self.is_closed:
            raise ValueError(
                f"{self.file.name} is closed. Samples share an h5_file, so do not close it or use "
                "it in a `with`. After `lazyres.close`, read it from its field again."
            )

    def run_in_place(self, function: Callable[[], T], ahead: int) -> T:
        """Call `function` once, keeping the turn, and raise any read that fails."""
        if not self.file.is_remote or current_call(self._blocks):
            return function()
        result: T = Call(self._blocks, ahead, in_place=True).attempt(function)
        return result

    def run_listing(self, function: Callable[[], T], ahead: int = 0, chunk_axes: int = 0) -> T:
        """As `run`, for a walk through a whole B-tree. That is fetched a level at a time."""
        return self.run(function, ahead, functools.partial(self._fetch_tree, chunk_axes))

    def _fetch_tree(self, chunk_axes: int, call: Call) -> None:
        nodes, call.nodes = call.nodes, []
        while nodes:
            below = {span for node in nodes for span in self._addresses.children(node, chunk_axes)}
            ranges = sorted(s for s in below if s not in call.kept and s[1] <= self.file.size)
            call.fetch(ranges, exact=True)
            nodes = [call.kept[span] for span in ranges]

    def head(self) -> bytes:
        """The file's first block, which holds the superblock and the first few objects."""
        return self._read(0, BLOCK_BYTES, current_call(self._blocks))

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def read(self, size: int) -> bytes:
        start, call = self._position, current_call(self._blocks)
        self._readers += 1
        self._is_contended = self._readers > 1
        try:
            data = b"" if self._is_contended else self._read_for_hdf5(start, size, call)
            if self._is_contended:  # both fail, as the second has changed the first one's selection
                raise OSError(
                    f"Two greenlets are inside HDF5 with one h5_file of {self.file.name}. Hold a "
                    "lock around each use of a low-level identifier."
                )
        except BaseException as error:
            if call:
                call.fail(error)
            raise
        finally:
            self._readers -= 1
        self._position = start + size
        return data.ljust(size, b"\0")  # looking for a signature, HDF5 may read past the end

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        view[:] = self.read(view.nbytes)
        return view.nbytes

    def _read_for_hdf5(self, start: int, size: int, call: Call | None) -> bytes:
        if self.is_open and (start, size) == (0, len(SIGNATURE)):
            # HDF5 opens any other file with this same object. It would then read a dataset of the
            # same name from the wrong file, without an error.
            raise OtherFileNeeded.by(self.file.name)
        if self.is_open and start + size > self.file.size:
            raise OSError(f"{self.file.name} is cut off: it ends at byte {self.file.size}.")
        data = self._read(start, start + size, call)
        if call and not self.is_open and data == SIGNATURE:
            self._addresses = Addresses.of(self._read(start, start + 16, call).ljust(16), start)
        elif call and size <= HEADER_READ_BYTES and data.startswith(HEADER_STARTS):
            # If a later part of an object header fails to load, HDF5 1.14 keeps the earlier ones as
            # the whole. The object then lacks attributes or members for good, or HDF5 crashes. So
            # the miss has to come now, before it has seen any.
            self._addresses.read_header(start, data, functools.partial(self._keep, call))
        return data

    def _keep(self, call: Call, start: int, stop: int) -> bytes:
        return call.kept.setdefault((start, stop), self._read(start, stop, call))

    def _read(self, start: int, stop: int, call: Call | None) -> bytes:
        stop = min(stop, self.file.size)
        if start >= stop or not self.file.is_remote:
            return self.file.read(start, stop)
        return (call or Call(self._blocks, None, in_place=True)).read(start, stop)
