"""The cache file's format, version 1, which docs/pickled-dicts.md describes.

Every later release must open these files. A change needs a new version beside this one.
"""

from __future__ import annotations

import struct
import zlib
from typing import Literal, NamedTuple

import numpy as np

MAGIC = b"lazydict"
VERSION = 1

#: A record is a stored value followed by its index key. Before it stand: where it ends, the CRC of
#: the index key, the record's checksum, its position in the dict, and a CRC of those four. Kept in
#: an index instead, they would cost each lookup another miss in the CPU's cache.
RECORD_HEADER = struct.Struct("=QIII")
RECORD_HEADER_SIZE = RECORD_HEADER.size + 4
#: For each position: where its record header and its stored key start, and that key's CRC.
ENTRY = struct.Struct("=QQI")
#: The same, and from the next entry where the stored key ends.
ENTRY_AND_END = struct.Struct("=QQI8xQ")
CRC = struct.Struct("=I")

#: The buckets have a CRC for each block of this size, so that a miss checks only what it relied on.
BLOCK = 256
#: From this size on, a record's checksum is quicker through NumPy.
LARGE = 16384
_PAGE = 4096

_HEADER = struct.Struct("=8sII32s7Q")
HEADER_SIZE = 128


class Header(NamedTuple):
    has_custom_keys: int
    source_digest: bytes
    entry_count: int
    modulus: int
    # Where each part starts. The records come first, right after the header.
    buckets: int
    block_checks: int
    entries: int
    keys: int
    size: int

    def pack(self) -> bytes:
        return with_crc(_HEADER.pack(MAGIC, VERSION, *self).ljust(HEADER_SIZE - CRC.size, b"\0"))

    @classmethod
    def unpack(cls, data: bytes) -> Header | None:
        """None if this is not an intact header of a version that this release knows."""
        if len(data) != HEADER_SIZE:
            return None
        header = cls(*_HEADER.unpack_from(data)[2:])
        return header if header.pack() == data else None


def with_crc(data: bytes) -> bytes:
    return data + CRC.pack(zlib.crc32(data))


def bucket_type(end_of_records: int) -> Literal["I", "Q"]:
    """A bucket holds the offset of a record header, in four bytes where that will do."""
    return "I" if end_of_records < 1 << 32 else "Q"


def checksum(record: bytes) -> int:
    if len(record) < LARGE:
        return zlib.adler32(record)  # faster than a CRC, and it too notices any changed byte
    pages = len(record) // _PAGE
    sums = np.add.reduce(np.ndarray((pages, _PAGE // 8), np.uint64, record), 1)
    return zlib.crc32(record[pages * _PAGE :], zlib.crc32(sums.data))
