"""Where HDF5 will read next, as far as what it has just read tells.

HDF5 still does the parsing, so a wrong guess here costs a request and cannot change a result.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lazyres.storage.blocks import Range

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
