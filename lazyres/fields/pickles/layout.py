"""The cache file's format, version 1, which docs/pickled-dicts.md describes.

Every later release must open these files. A change needs a new version beside this one.
"""

from __future__ import annotations

import struct
import zlib
from typing import NamedTuple

import numpy as np

MAGIC = b"lazydict"
VERSION = 1

#: Where the record starts, the CRC of its name and its checksum. The next entry gives its end.
ENTRY = struct.Struct("=QII")
ENTRY_AND_END = struct.Struct("=QIIQ")
#: Where the stored key starts, and its CRC.
KEY = struct.Struct("=QI")
KEY_AND_END = struct.Struct("=QIQ")
#: A bucket, or a CRC.
WORD = struct.Struct("=I")

#: The index has a CRC for each block of this size, so that a miss checks only what it relied on.
BLOCK = 256
#: From this size on, CRC-32 would take longer than unpickling.
LARGE = 16384
_PAGE = 4096

_HEADER = struct.Struct("=8sII32s8Q")
HEADER_SIZE = 128


class Header(NamedTuple):
    has_unnamed_keys: int
    stamp: bytes
    entry_count: int
    modulus: int
    # Where each part starts. The first two are the index.
    entries: int
    buckets: int
    block_checks: int
    key_entries: int
    keys: int
    size: int

    def pack(self) -> bytes:
        fields = _HEADER.pack(MAGIC, VERSION, *self).ljust(HEADER_SIZE - WORD.size, b"\0")
        return fields + WORD.pack(zlib.crc32(fields))

    @classmethod
    def unpack(cls, data: bytes) -> Header | None:
        """None if this is not an intact header of a version that this release knows."""
        if len(data) != HEADER_SIZE:
            return None
        header = cls(*_HEADER.unpack_from(data)[2:])
        return header if header.pack() == data else None


def checksum(record: bytes | memoryview) -> int:
    if len(record) < LARGE:
        return zlib.crc32(record)
    pages = len(record) // _PAGE
    sums = np.add.reduce(np.ndarray((pages, _PAGE // 8), np.uint64, record), 1)
    return zlib.crc32(record[pages * _PAGE :], zlib.crc32(sums.data))
