"""Reading a cache file. Every answer, also that a key is missing, rests on checked bytes."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

import numpy as np

from lazyres.fields.pickles import layout
from lazyres.fields.pickles.layout import BLOCK, CRC, RECORD_HEADER, RECORD_HEADER_SIZE, Header
from lazyres.system import files
from lazyres.system.memory import map_over


def open_table(path: Path, source_digest: bytes, source: str) -> Table | None:
    """None if the file is missing, visibly damaged, or made from another version of the source."""
    try:
        descriptor = files.open_descriptor(path)
    except FileNotFoundError:
        return None
    try:
        header = Header.unpack(os.read(descriptor, layout.HEADER_SIZE))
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
        self.buckets = buckets.cast(layout.bucket_type(header.buckets))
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
        if found != position or layout.checksum(record) != check:
            raise self._damaged()
        return record

    def key(self, position: int) -> bytes:
        _, start, check, stop = self._entry(position)
        stored = self.memory[self._header.keys + start : self._header.keys + stop]
        if not stored or crc32(stored, position) != check:
            raise self._damaged()
        return stored

    def _entry(self, position: int) -> tuple[int, ...]:
        at = self._header.entries + position * layout.ENTRY.size
        return layout.ENTRY_AND_END.unpack_from(self.memory, at)

    def _record_header(self, start: int) -> tuple[int, ...]:
        header = self.memory[start : start + RECORD_HEADER_SIZE]
        fields = header[: RECORD_HEADER.size]
        if len(header) != RECORD_HEADER_SIZE or layout.with_crc(fields) != header:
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
