"""Reading a cache file. Nothing is returned, and nothing is called missing, unchecked."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

import numpy as np

from lazyres.fields.pickles import layout
from lazyres.fields.pickles.layout import BLOCK, CRC, LABEL, LABEL_SIZE, Header, checksum

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; the mmap module has no name for it


def open_table(path: Path, stamp: bytes, source: str) -> Table | None:
    """None if the file is missing, visibly damaged, or made from another version of the source."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        header = Header.unpack(os.read(descriptor, layout.HEADER_SIZE))
        status = os.fstat(descriptor)
        if header is None or header.stamp != stamp or header.size != status.st_size:
            return None
        return Table(_map(descriptor, header.size, path), header, path, status, source)
    finally:
        os.close(descriptor)


def _map(descriptor: int, size: int, path: Path) -> mmap.mmap:
    # Python's mmap keeps a descriptor for each file until 3.13, and thousands of datasets would use
    # them up. An anonymous map has none, so the file is mapped over one.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    if call(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map {path} into memory: {os.strerror(code)}")
    return memory


class Table:
    """One mapped cache file. It is unmapped with its last reference, so never under a reader."""

    def __init__(
        self, memory: mmap.mmap, header: Header, path: Path, status: os.stat_result, source: str
    ) -> None:
        self.path, self.source = path, source
        self.count, self.has_unnamed_keys = header.entry_count, bool(header.has_unnamed_keys)
        self.memory, self._header, self._status = memory, header, status
        buckets = memoryview(memory)[header.buckets : header.block_checks]
        self.buckets, self.modulus = (
            buckets.cast(layout.bucket_type(header.buckets)),
            header.modulus,
        )

    def find(self, name: bytes) -> bytes | None:
        """The record with this name: the stored value, and after its end the name."""
        for position in self.positions(name):
            if (record := self.record(position)).endswith(name):
                return record
        return None

    def positions(self, name: bytes) -> Iterator[int]:
        """The entries whose names have the same CRC as this one."""
        digest = crc32(name)
        bucket = digest % self.modulus
        while start := self._bucket(bucket):
            _, filed, _, position = self._label(start)
            if filed == digest:
                yield position
            bucket += 1

    def record(self, position: int) -> bytes:
        start = self._entry(position)[0]
        stop, _, check, found = self._label(start)
        record = self.memory[start + LABEL_SIZE : stop]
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
        at = self._header.entries + position * layout.ENTRY.size
        return layout.ENTRY_AND_END.unpack_from(self.memory, at)

    def _label(self, start: int) -> tuple[int, ...]:
        label = self.memory[start : start + LABEL_SIZE]
        if len(label) != LABEL_SIZE or layout.sealed(label[: LABEL.size]) != label:
            raise self._damaged()
        return LABEL.unpack_from(label)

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
                self.path.unlink()
        return OSError(
            errno.EIO,
            f"{self.path}, the converted copy of {self.source}, is damaged and has been discarded. "
            "The next run converts the file anew, as does this one after lazyres.close(dataset).",
        )
