"""The file object through which h5py reads a `File`.

It parses just enough of the format to tell what HDF5 will read next. HDF5 still does the real
parsing, so a wrong guess costs a request and cannot change a result.
"""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from lazyres._formats.hdf5.calls import TREE_SIGNATURE, H5pyCall, current_call
from lazyres._storage.blocks import BLOCK_BYTES, Blocks, Range
from lazyres._storage.file import File

T = TypeVar("T")

#: How far to read ahead of a miss in metadata. A group's members mostly follow it in the file.
READ_AHEAD = 64 << 10

_FILE_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# In every version of the superblock, this much includes the sizes of addresses and lengths.
_SUPERBLOCK_START_BYTES = 16

# How an object header begins, in its versions 1 and 2.
_OLD_HEADER = b"\x01\x00"
_NEW_HEADER = b"OHDR\x02"
# HDF5 begins to read an object header with a read of this size, or of what is left of the file.
_HEADER_READ_BYTES = 512
# Ordinary data can look like a header. A part that claims to be larger than this is taken for such.
_MAX_HEADER_PART_BYTES = 16 << 20
# The type of the header message that points at a further part of the header.
_CONTINUATION_MESSAGE = 0x10

# How a node begins, in the B-tree of a group's names and in that of a dataset's chunks.
_GROUP_NODE = TREE_SIGNATURE + b"\x00"
_CHUNK_NODE = TREE_SIGNATURE + b"\x01"
# The signature, the type, the level and the number of children.
_NODE_PREFIX_BYTES = 8
# The default size of a leaf in a group's B-tree, which has eight entries.
_GROUP_LEAF_BYTES = 328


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
    """Inside `run`, remote reads overlap with other samples. Elsewhere they are made in place."""

    def __init__(self, file: File) -> None:
        self.file = file
        #: Set once h5py has opened the file.
        self.is_open = False
        #: Set when the user closes the `h5py.File`.
        self.is_closed = False
        self._blocks = Blocks(file)
        self._addressing = _Addressing()
        self._position = 0
        self._active_reads = 0
        self._reads_collided = False

    def __repr__(self) -> str:
        return self.file.name  # h5py makes this the `filename`

    def run(
        self,
        function: Callable[[], T],
        read_ahead: int | None = 0,
        on_miss: Callable[[H5pyCall], None] | None = None,
    ) -> T:
        """Call `function`, which uses h5py on this file, as an `H5pyCall`. It may be repeated."""
        if not self.file.is_remote or current_call(self._blocks) is not None:
            return function()
        # To h5py a closed file simply has no keys, and another sample may close this one during any
        # wait. So no outcome counts if the file is closed by the end of the call.
        try:
            result = H5pyCall(self._blocks, read_ahead).run(function, on_miss)
        except Exception:
            self._require_not_closed()
            raise
        self._require_not_closed()
        return result

    def run_in_place(self, function: Callable[[], T], read_ahead: int) -> T:
        """Call `function` once, keeping the turn. A failed read is raised even if HDF5 hides it."""
        if not self.file.is_remote or current_call(self._blocks) is not None:
            return function()
        return H5pyCall(self._blocks, read_ahead, in_place=True).attempt(function)

    def run_listing(self, function: Callable[[], T], read_ahead: int = 0, ndim: int = 0) -> T:
        """Like `run`, for a function that walks a whole B-tree. Each level is fetched at once.

        For a B-tree of chunks, `ndim` is that of the dataset.
        """
        return self.run(function, read_ahead, functools.partial(self._prefetch_tree, ndim))

    def first_block(self) -> bytes:
        """The start of the file, which holds the superblock and the first few objects."""
        return self._read_range(0, BLOCK_BYTES, current_call(self._blocks))

    def _require_not_closed(self) -> None:
        if self.is_closed:
            raise ValueError(
                f"{self.file.name} is closed. Samples share an h5_file, so do not close it or use "
                "it in a `with`. After `lazyres.close`, read it from its field again."
            )

    def _prefetch_tree(self, ndim: int, call: H5pyCall) -> None:
        # The nodes lie scattered among the data, so reading ahead would fetch the whole file.
        nodes = call.tree_nodes
        call.tree_nodes = []
        while nodes:
            children = set()
            for node in nodes:
                for start, stop in _child_nodes(node, ndim, self._addressing):
                    if (start, stop) not in call.fetched and stop <= self.file.size:
                        children.add((start, stop))
            ranges = sorted(children)
            call.fetch(ranges, exact=True)
            nodes = [call.fetched[span] for span in ranges]

    # What h5py calls

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self.file.size
        self._position = offset
        return offset

    def readinto(self, buffer: memoryview) -> int:
        view = memoryview(buffer)
        view[:] = self.read(view.nbytes)
        return view.nbytes

    def read(self, size: int) -> bytes:
        start = self._position
        call = current_call(self._blocks)
        # A second greenlet may get here while the first waits in place. By then it has changed the
        # first one's selection in HDF5, so both reads must fail.
        self._active_reads += 1
        self._reads_collided = self._active_reads > 1
        try:
            if not self._reads_collided:
                data = self._read_and_inspect(start, start + size, call)
            if self._reads_collided:
                raise OSError(
                    f"Two greenlets are inside HDF5 with one h5_file of {self.file.name}. Hold a "
                    "lock around each use of a low-level identifier."
                )
        except BaseException as error:
            if call is not None:
                call.note_read_error(error)
            raise
        finally:
            self._active_reads -= 1
        self._position = start + size
        return data.ljust(size, b"\0")  # looking for the signature, HDF5 may read past the end

    def _read_and_inspect(self, start: int, stop: int, call: H5pyCall | None) -> bytes:
        if self.is_open and start == 0 and stop == len(_FILE_SIGNATURE):
            # HDF5 is opening another file, and does so through this same object. It would then read
            # a dataset of the same name from the wrong file, without an error.
            raise OtherFileNeeded.by(self.file.name)
        if self.is_open and stop > self.file.size:
            raise OSError(f"{self.file.name} is cut off: it ends at byte {self.file.size}.")
        data = self._read_range(start, stop, call)
        if call is None:
            return data

        if not self.is_open and data == _FILE_SIGNATURE:
            superblock = self._read_range(start, start + _SUPERBLOCK_START_BYTES, call)
            self._addressing = _parse_superblock(superblock.ljust(_SUPERBLOCK_START_BYTES), start)
        elif stop - start <= _HEADER_READ_BYTES and data.startswith((_OLD_HEADER, _NEW_HEADER)):
            # If a later part of an object header fails to load, HDF5 1.14 keeps the earlier parts
            # as the whole. The object then lacks attributes or members for good, or HDF5 crashes.
            # So any miss must come now, before HDF5 has seen the first part.
            read_part = functools.partial(self._read_and_keep, call)
            _read_whole_header(start, data, self._addressing, read_part)
        return data

    def _read_and_keep(self, call: H5pyCall, start: int, stop: int) -> bytes:
        data = self._read_range(start, stop, call)
        return call.fetched.setdefault((start, stop), data)

    def _read_range(self, start: int, stop: int, call: H5pyCall | None) -> bytes:
        stop = min(stop, self.file.size)
        if start >= stop or not self.file.is_remote:
            return self.file.read(start, stop)
        if call is None:
            call = H5pyCall(self._blocks, read_ahead=None, in_place=True)
        return call.read(start, stop)


# The parts of HDF5's file format that tell where it will read next


class _Addressing(NamedTuple):
    """How a file writes addresses and lengths."""

    #: Addresses count from the superblock, which may follow a user block.
    base: int = 0
    address_bytes: int = 8
    length_bytes: int = 8

    def address_at(self, data: bytes, position: int) -> int:
        return self.base + _unsigned(data, position, self.address_bytes)


class _HeaderFormat(NamedTuple):
    """What the prefix of an object header says about the rest."""

    prefix_bytes: int
    #: The size of all messages in the header's first part.
    message_bytes: int
    #: The size of the checksum that ends each part, and of the signature that begins a later part.
    frame_bytes: int
    #: What precedes each message. It unpacks to the message's type and size.
    message_prefix: struct.Struct


def _parse_superblock(superblock: bytes, position: int) -> _Addressing:
    version = superblock[8]
    address_bytes, length_bytes = superblock[13:15] if version < 2 else superblock[9:11]
    return _Addressing(position, address_bytes, length_bytes)


def _parse_header_prefix(data: bytes) -> _HeaderFormat | None:
    """The format of the object header that `data` begins, or None if it begins none."""
    if data.startswith(_NEW_HEADER) and len(data) > 6:
        flags = data[5]
        position = 6
        if flags & 0x20:  # four timestamps
            position += 16
        if flags & 0x10:  # two limits on the number of attributes
            position += 4
        size_bytes = 1 << (flags & 0x03)
        has_creation_order = flags & 0x04
        return _HeaderFormat(
            prefix_bytes=position + size_bytes,
            message_bytes=_unsigned(data, position, size_bytes),
            frame_bytes=4,
            message_prefix=struct.Struct("<BHx2x" if has_creation_order else "<BHx"),
        )

    # An old header has no signature, but it counts its messages, and pads its prefix with zeros.
    message_count = _unsigned(data, 2, 2)
    if data.startswith(_OLD_HEADER) and message_count > 0 and not any(data[12:16]):
        return _HeaderFormat(
            prefix_bytes=16,
            message_bytes=_unsigned(data, 8, 4),
            frame_bytes=0,
            message_prefix=struct.Struct("<HH4x"),
        )
    return None


def _read_whole_header(
    address: int, first_read: bytes, addressing: _Addressing, read: Callable[[int, int], bytes]
) -> None:
    """If `first_read` begins an object header, call `read` for each part that it does not hold."""
    header = _parse_header_prefix(first_read)
    if header is None:
        return
    first_part_bytes = header.prefix_bytes + header.message_bytes + header.frame_bytes
    first_part = (address, address + first_part_bytes)
    pending = [first_part]
    seen: set[Range] = set()
    while pending:
        part = pending.pop()
        start, stop = part
        if part in seen or stop - start > _MAX_HEADER_PART_BYTES:
            continue
        seen.add(part)
        if part == first_part and stop - start <= len(first_read):
            data = first_read
        else:
            data = read(start, stop)

        position = header.prefix_bytes if part == first_part else header.frame_bytes
        end_of_messages = min(stop - start, len(data)) - header.frame_bytes
        while position + header.message_prefix.size <= end_of_messages:
            message_type, size = header.message_prefix.unpack_from(data, position)
            position += header.message_prefix.size
            if message_type == _CONTINUATION_MESSAGE:
                later = addressing.address_at(data, position)
                length_position = position + addressing.address_bytes
                length = _unsigned(data, length_position, addressing.length_bytes)
                pending.append((later, later + length))
            position += size


def _child_nodes(node: bytes, ndim: int, addressing: _Addressing) -> Iterator[Range]:
    """The nodes below a B-tree's node, in the format that HDF5 writes by default."""
    if not node.startswith((_GROUP_NODE, _CHUNK_NODE)) or len(node) < _NODE_PREFIX_BYTES:
        return
    level = node[5]
    child_count = _unsigned(node, 6, 2)
    if node.startswith(_GROUP_NODE):
        key_bytes = addressing.length_bytes
    elif level > 0:
        key_bytes = 8 + 8 * (ndim + 1)  # a chunk's size and filter mask, then its coordinates
    else:
        return  # the children are the chunks themselves
    child_bytes = len(node) if level > 0 else _GROUP_LEAF_BYTES

    # After the prefix come the addresses of two siblings, and then keys and children in turn.
    first_child = _NODE_PREFIX_BYTES + 2 * addressing.address_bytes + key_bytes
    positions = range(first_child, len(node), key_bytes + addressing.address_bytes)
    for position in positions[:child_count]:
        start = addressing.address_at(node, position)
        yield start, start + child_bytes


def _unsigned(data: bytes, start: int, size: int) -> int:
    return int.from_bytes(data[start : start + size], "little")
