"""Reading a cache file. Nothing is returned, and nothing is called missing, unchecked."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias
from zlib import crc32

import numpy as np

from lazyres.fields.pickles.layout import (
    BLOCK,
    ENTRY,
    ENTRY_AND_END,
    HEADER_SIZE,
    KEY,
    KEY_AND_END,
    LARGE,
    WORD,
    Header,
    checksum,
)

#: A value's pickle, and after its end the name of its key.
Record: TypeAlias = bytes | memoryview

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; the mmap module has no name for it
_unpack_entry, _ENTRY_SIZE = ENTRY_AND_END.unpack_from, ENTRY.size


def open_table(path: Path, stamp: bytes, source: str) -> Table | None:
    """None if the file is missing, visibly damaged, or made from another version of the source."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        header, status = Header.unpack(os.read(descriptor, HEADER_SIZE)), os.fstat(descriptor)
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
        self._memory, self._view = memory, memoryview(memory)
        self._header, self._status = header, status
        self._buckets = self._view[header.buckets : header.block_checks].cast("I")
        self._modulus = header.modulus
        self._entry_zero = header.entries - ENTRY.size  # a bucket counts entries from 1

    def find(self, name: bytes) -> Record | None:
        """The record with this name, if there is one."""
        # A record that has the right name and checksum proves itself, however it was reached. So
        # the index is taken on trust first, and checked only when that finds nothing.
        digest, memory = crc32(name), self._memory
        bucket = digest % self._modulus
        try:
            while number := self._buckets[bucket]:
                at = self._entry_zero + number * _ENTRY_SIZE
                start, filed, check, stop = _unpack_entry(memory, at)
                if filed == digest:
                    if stop - start < LARGE:
                        record = memory[start:stop]
                        if crc32(record) == check and record.endswith(name):
                            return record
                    else:
                        large = self._view[start:stop]
                        if checksum(large) == check and large[-len(name) :] == name:
                            return large
                bucket += 1
        except (IndexError, struct.error):
            pass
        for position in self.positions(name):
            self.record(position)
        return None

    def positions(self, name: bytes) -> Iterator[int]:
        """The entries whose names have the same CRC as this one."""
        digest = crc32(name)
        bucket = digest % self._modulus
        while True:
            self._check_index(self._header.buckets + bucket * WORD.size)
            if not (number := self._buckets[bucket]):
                return
            at = self._entry_zero + number * ENTRY.size
            self._check_index(at)
            if ENTRY.unpack_from(self._memory, at)[1] == digest:
                yield number - 1
            bucket += 1

    def record(self, position: int) -> Record:
        at = self._header.entries + position * ENTRY.size
        start, _, check, stop = _unpack_entry(self._memory, at)
        record = self._view[start:stop]
        if not record or checksum(record) != check:
            raise self._damaged()
        return record

    def key(self, position: int) -> bytes:
        header = self._header
        at = header.key_entries + position * KEY.size
        start, check, stop = KEY_AND_END.unpack_from(self._memory, at)
        stored = self._memory[header.keys + start : header.keys + stop]
        if not stored or crc32(stored, position) != check:
            raise self._damaged()
        return stored

    def _check_index(self, at: int) -> None:
        """Check the block that holds this bucket or entry. Neither ever spans two."""
        header = self._header
        block = (at - header.entries) // BLOCK
        start = header.entries + block * BLOCK
        (check,) = WORD.unpack_from(self._memory, header.block_checks + block * WORD.size)
        if crc32(self._memory[start : min(start + BLOCK, header.block_checks)]) != check:
            raise self._damaged()

    def _damaged(self) -> OSError:
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.stat(), self._status):  # not a newer conversion
                self.path.unlink()
        return OSError(
            errno.EIO,
            f"{self.path}, the converted copy of {self.source}, is damaged and has been discarded. "
            "The next run converts the file anew, as does this one after lazyres.close(dataset).",
        )
