"""Reading and writing the file that a dict is converted into.

docs/pickled-dicts.md describes the format, which is version 1. Every later release must open these
files, so a change needs a new version beside this one.
"""

from __future__ import annotations

import array
import contextlib
import errno
import mmap
import os
import reprlib
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple
from zlib import adler32, crc32

import numpy as np

from lazyres._formats.dicts import keys, values
from lazyres._formats.dicts.child import on_deep_stack
from lazyres._formats.dicts.loading import Unconvertible
from lazyres._os import files
from lazyres._os.memory import map_over

_MAGIC = b"lazydict"
_VERSION = 1
_HEADER = struct.Struct("=8sII32s7Q")
HEADER_SIZE = 128
_RECORDS_START = HEADER_SIZE
_CRC = struct.Struct("=I")

#: A record is a stored value followed by its index key. Before it stand: where it ends, the CRC of
#: the index key, the record's checksum, its position in the dict, and a CRC of those four. Kept in
#: an index instead, they would cost each lookup another miss in the CPU's cache.
RECORD_HEADER = struct.Struct("=QIII")
RECORD_HEADER_SIZE = RECORD_HEADER.size + _CRC.size
#: From this size on, a record's checksum is quicker through NumPy, which sums it page by page.
LARGE_RECORD = 16384
_PAGE_SIZE = 4096

# For each position: where its record header and its stored key start, and that key's CRC.
_ENTRY = struct.Struct("=QQI")
# The same, and from the next entry where the stored key ends.
_ENTRY_AND_KEY_END = struct.Struct("=QQI8xQ")

# The buckets have a CRC for each block of this size, so that a miss checks only what it relied on.
_BLOCK_SIZE = 256
# Most lookups then end at their first bucket, for 12 bytes a key.
_BUCKETS_PER_KEY = 3
# Reporting the progress after each entry would slow down a dict of small values.
_ENTRIES_PER_REPORT = 256


class _Header(NamedTuple):
    has_custom_keys: int
    source_digest: bytes
    entry_count: int
    modulus: int
    buckets_start: int
    block_checks_start: int
    entries_start: int
    keys_start: int
    file_size: int

    def pack(self) -> bytes:
        fields = _HEADER.pack(_MAGIC, _VERSION, *self)
        return _with_crc(fields.ljust(HEADER_SIZE - _CRC.size, b"\0"))

    @classmethod
    def unpack(cls, data: bytes) -> _Header | None:
        """Return None unless this is an intact header of a version that this release knows."""
        if len(data) != HEADER_SIZE:
            return None
        _magic, _version, *fields = _HEADER.unpack_from(data)
        header = cls(*fields)
        return header if header.pack() == data else None


def open_dict_file(path: Path, source_digest: bytes, source_name: str) -> DictFile | None:
    """Return None if the file is missing, visibly damaged, or of another source or version."""
    try:
        descriptor = files.open_descriptor(path)
    except FileNotFoundError:
        return None
    try:
        header = _Header.unpack(os.read(descriptor, HEADER_SIZE))
        if header is None or header.source_digest != source_digest:
            return None
        status = os.fstat(descriptor)
        if header.file_size != status.st_size:
            return None
        return DictFile(_map(descriptor, header.file_size), header, path, status, source_name)
    finally:
        os.close(descriptor)


class DictFile:
    """A converted dict, mapped. It is unmapped with its last reference, so never under a reader.

    Every answer, also that a key is missing, rests on checked bytes. Damage raises `OSError`.
    """

    def __init__(
        self,
        memory: mmap.mmap,
        header: _Header,
        path: Path,
        status: os.stat_result,
        source_name: str,
    ) -> None:
        self.memory = memory
        self.path = path
        self.status = status
        self.source_name = source_name
        self.count = header.entry_count
        self.modulus = header.modulus
        self.has_custom_keys = bool(header.has_custom_keys)
        buckets = memoryview(memory)[header.buckets_start : header.block_checks_start]
        self.buckets = buckets.cast(_bucket_type(header.buckets_start))
        self._header = header

    def find(self, index_key: bytes) -> bytes | None:
        """Return the record of the key with these canonical bytes."""
        for position in self.positions(index_key):
            record = self.record(position)
            if record.endswith(index_key):
                return record
        return None

    def positions(self, index_key: bytes) -> Iterator[int]:
        """Yield the positions of the entries whose index keys have the same CRC as this one."""
        key_crc = crc32(index_key)
        bucket = key_crc % self.modulus
        while start := self._bucket(bucket):
            _, stored_crc, _, position = self._record_header(start)
            if stored_crc == key_crc:
                yield position
            bucket += 1

    def record(self, position: int) -> bytes:
        start, _, _, _ = self._entry(position)
        stop, _, stored_checksum, stored_position = self._record_header(start)
        record = self.memory[start + RECORD_HEADER_SIZE : stop]
        if stored_position != position or checksum(record) != stored_checksum:
            raise self._discard_as_damaged()
        return record

    def key(self, position: int) -> bytes:
        """Return the stored key, for `keys.load`."""
        _, start, stored_crc, stop = self._entry(position)
        keys_start = self._header.keys_start
        stored_key = self.memory[keys_start + start : keys_start + stop]
        if not stored_key or crc32(stored_key, position) != stored_crc:
            raise self._discard_as_damaged()
        return stored_key

    def _entry(self, position: int) -> tuple[int, ...]:
        offset = self._header.entries_start + position * _ENTRY.size
        return _ENTRY_AND_KEY_END.unpack_from(self.memory, offset)

    def _record_header(self, start: int) -> tuple[int, ...]:
        header = self.memory[start : start + RECORD_HEADER_SIZE]
        fields = header[: RECORD_HEADER.size]
        if len(header) != RECORD_HEADER_SIZE or _with_crc(fields) != header:
            raise self._discard_as_damaged()
        return RECORD_HEADER.unpack_from(header)

    def _bucket(self, bucket: int) -> int:
        """Return the offset of the bucket's record header, or 0 if the bucket is empty."""
        per_block = _BLOCK_SIZE // self.buckets.itemsize
        block = bucket // per_block
        crc_offset = self._header.block_checks_start + block * _CRC.size
        (stored_crc,) = _CRC.unpack_from(self.memory, crc_offset)
        if crc32(self.buckets[block * per_block : (block + 1) * per_block]) != stored_crc:
            raise self._discard_as_damaged()
        return self.buckets[bucket]

    def _discard_as_damaged(self) -> OSError:
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.stat(), self.status):  # a newer conversion must stay
                files.remove(self.path)
        return OSError(
            errno.EIO,
            f"{self.path}, the converted copy of {self.source_name}, is damaged and has been "
            "discarded. The next run converts the file anew, as does this one after "
            "lazyres.close(dataset).",
        )


def _map(descriptor: int, size: int) -> mmap.mmap:
    if sys.platform == "win32":  # the map keeps a handle, of which there is no shortage
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    # Python's mmap keeps a descriptor for each file until 3.13, and thousands of datasets would use
    # them up. An anonymous map has none, so the file is mapped over one.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    map_over(address, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)
    return memory


def write_dict_file(
    path: Path,
    data: Mapping[Any, Any],
    source_digest: bytes,
    show_progress: Callable[[int], object],
) -> None:
    """Fill the empty file at `path`. `show_progress` gets the number of entries written so far."""
    modulus = (len(data) * _BUCKETS_PER_KEY) | 1
    buckets = array.array("Q", [0]) * (modulus + 1)
    entries = bytearray()
    stored_keys = bytearray()
    has_custom_keys = False
    position = 0
    end = _RECORDS_START
    with path.open("r+b", buffering=1 << 20) as file:
        file.seek(end)
        for key, value in data.items():
            try:
                stored_key, index_key, is_custom = keys.dump(key)
                record = _dump_value(value) + index_key
            except Exception as error:
                if files.shortage(error):
                    raise
                raise Unconvertible(
                    f"the entry {reprlib.repr(key)} cannot be pickled on its own: {error!r}. Save "
                    "the dict without it, or with plain data in its place"
                ) from error
            start = end
            end += RECORD_HEADER_SIZE + len(record)
            key_crc = crc32(index_key)
            file.write(_with_crc(RECORD_HEADER.pack(end, key_crc, checksum(record), position)))
            file.write(record)
            entries += _ENTRY.pack(start, len(stored_keys), crc32(stored_key, position))
            stored_keys += stored_key
            if index_key:
                _insert(buckets, key_crc % modulus, start)
            if is_custom:
                has_custom_keys = True
            position += 1
            if position % _ENTRIES_PER_REPORT == 0:
                show_progress(position)
        show_progress(position)
        entries += _ENTRY.pack(end, len(stored_keys), 0)  # it tells where the last key ends

        buckets_start, block_checks_start = _append_buckets(file, buckets)
        header = _Header(
            has_custom_keys,
            source_digest,
            position,
            modulus,
            buckets_start,
            block_checks_start,
            entries_start=_append(file, entries),
            keys_start=_append(file, stored_keys),
            file_size=file.tell(),
        )
        file.seek(0)
        file.write(header.pack())


def _dump_value(value: object) -> bytes:
    try:
        return values.dump(value)
    except RecursionError:
        return on_deep_stack(lambda: values.dump(value))


def _insert(buckets: array.array[int], bucket: int, record_start: int) -> None:
    while buckets[bucket]:
        bucket += 1
    buckets[bucket] = record_start
    if buckets[-1]:  # a search never wraps around, so the last bucket must be empty to end it
        buckets.append(0)


def _append_buckets(file: BinaryIO, buckets: array.array[int]) -> tuple[int, int]:
    """Write the buckets and then their blocks' CRCs, and return where each part starts."""
    file.write(bytes(-file.tell() % _BLOCK_SIZE))
    data = np.frombuffer(buckets, "Q").astype(_bucket_type(file.tell())).data.cast("B")
    checks = array.array("I")
    for start in range(0, len(data), _BLOCK_SIZE):
        checks.append(crc32(data[start : start + _BLOCK_SIZE]))
    return _append(file, data), _append(file, checks.tobytes())


def _append(file: BinaryIO, part: bytes | bytearray | memoryview) -> int:
    start = file.tell()
    file.write(part)
    return start


def checksum(record: bytes) -> int:
    if len(record) < LARGE_RECORD:
        return adler32(record)  # faster than a CRC, and it too notices any changed byte
    page_count = len(record) // _PAGE_SIZE
    pages = np.ndarray((page_count, _PAGE_SIZE // 8), np.uint64, record)
    page_sums = np.add.reduce(pages, 1)
    return crc32(record[page_count * _PAGE_SIZE :], crc32(page_sums.data))


def _bucket_type(end_of_records: int) -> Literal["I", "Q"]:
    """Return the type of a bucket, which has four bytes where they can hold every offset."""
    return "I" if end_of_records < 1 << 32 else "Q"


def _with_crc(data: bytes) -> bytes:
    return data + _CRC.pack(crc32(data))
