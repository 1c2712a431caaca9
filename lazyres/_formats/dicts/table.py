"""Reading a cache file. Every answer, also that a key is missing, rests on checked bytes.

The cache file's format, version 1, which docs/pickled-dicts.md describes.

Every later release must open these files. A change needs a new version beside this one.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple
from zlib import crc32

import numpy as np

from lazyres._os import files
from lazyres._os.memory import map_over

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


def open_table(path: Path, source_digest: bytes, source: str) -> Table | None:
    """None if the file is missing, visibly damaged, or made from another version of the source."""
    try:
        descriptor = files.open_descriptor(path)
    except FileNotFoundError:
        return None
    try:
        header = Header.unpack(os.read(descriptor, HEADER_SIZE))
        status = os.fstat(descriptor)
        if header is None or header.source_digest != source_digest or header.size != status.st_size:
            return None
        return Table(_map(descriptor, header.size), header, path, status, source)
    finally:
        os.close(descriptor)


def _map(descriptor: int, size: int) -> mmap.mmap:
    if sys.platform == "win32":  # it keeps a handle, of which there is no shortage
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    # Python's mmap keeps a descriptor for each file until 3.13, and thousands of datasets would use
    # them up. An anonymous map has none, so the file is mapped over one.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    map_over(address, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)
    return memory


class Table:
    """One mapped cache file. It is unmapped with its last reference, so never under a reader."""

    def __init__(
        self, memory: mmap.mmap, header: Header, path: Path, status: os.stat_result, source: str
    ) -> None:
        self.path, self.source = path, source
        self.count, self.has_custom_keys = header.entry_count, bool(header.has_custom_keys)
        self.memory, self._header, self._status = memory, header, status
        buckets = memoryview(memory)[header.buckets : header.block_checks]
        self.buckets = buckets.cast(bucket_type(header.buckets))
        self.modulus, self.written_ns = header.modulus, status.st_mtime_ns

    def find(self, index_key: bytes) -> bytes | None:
        """The record of the key with these canonical bytes."""
        for position in self.positions(index_key):
            if (record := self.record(position)).endswith(index_key):
                return record
        return None

    def positions(self, index_key: bytes) -> Iterator[int]:
        """The entries whose index keys have the same CRC as this one."""
        key_crc = crc32(index_key)
        bucket = key_crc % self.modulus
        while start := self._bucket(bucket):
            _, stored_crc, _, position = self._record_header(start)
            if stored_crc == key_crc:
                yield position
            bucket += 1

    def record(self, position: int) -> bytes:
        start = self._entry(position)[0]
        stop, _, check, found = self._record_header(start)
        record = self.memory[start + RECORD_HEADER_SIZE : stop]
        if found != position or checksum(record) != check:
            raise self._damaged()
        return record

    def key(self, position: int) -> bytes:
        _, start, check, stop = self._entry(position)
        stored = self.memory[self._header.keys + start : self._header.keys + stop]
        if not stored or crc32(stored, position) != check:
            raise self._damaged()
        return stored

    def _entry(self, position: int) -> tuple[int, ...]:
        at = self._header.entries + position * ENTRY.size
        return ENTRY_AND_END.unpack_from(self.memory, at)

    def _record_header(self, start: int) -> tuple[int, ...]:
        header = self.memory[start : start + RECORD_HEADER_SIZE]
        fields = header[: RECORD_HEADER.size]
        if len(header) != RECORD_HEADER_SIZE or with_crc(fields) != header:
            raise self._damaged()
        return RECORD_HEADER.unpack_from(header)

    def _bucket(self, bucket: int) -> int:
        each = BLOCK // self.buckets.itemsize
        block = bucket // each
        (check,) = CRC.unpack_from(self.memory, self._header.block_checks + block * CRC.size)
        if crc32(self.buckets[block * each : (block + 1) * each]) != check:
            raise self._damaged()
        return self.buckets[bucket]

    def _damaged(self) -> OSError:
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.stat(), self._status):  # not a newer conversion
                files.remove(self.path)
        return OSError(
            errno.EIO,
            f"{self.path}, the converted copy of {self.source}, is damaged and has been discarded. "
            "The next run converts the file anew, as does this one after lazyres.close(dataset).",
        )
