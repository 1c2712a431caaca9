"""A source's records, and the hash table that finds them. Both stay on disk.

The `.data` file only grows, by appends, which the system keeps apart. The `.index` file is levels
of 4, 16, 64, ... buckets of slots. A record's 64-bit *name* picks one bucket in each level by its
upper 24 bits, and its lower 40 bits are the *tag* that the slot holds. A record takes a slot in the
first level that has room, so the table grows without moving anything.

Neither file is mapped: reading a map whose file was cut off kills the process.
"""

import math
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lazyres._os.files import append, open_descriptor, pread, pwrite, stat, try_lock, unlock
from lazyres._runtime.scopes import process_local
from lazyres._storage.cache.budget import DiskBudget
from lazyres._storage.cache.usage import BLOCK

_MAGIC = b"lazyres reads 1\n"  # fills the first slot
_SLOT = struct.Struct("<QQ")  # `label << 40 | tag`, then `offset << 20 | length`
_SLOT_BYTES = _SLOT.size
_EMPTY_SLOT = bytes(_SLOT_BYTES)
_BUCKET_BYTES = 1024
_TAG_BYTES = 5
_TAG_BITS = 8 * _TAG_BYTES
_TAG_MASK = (1 << _TAG_BITS) - 1
_LENGTH_BITS = 20
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1
# Another process locks a slot for as long as one write takes, unless it has been stopped. A writer
# waits these seconds in turn, and then takes another slot.
_PAUSES = (0.0005, 0.005, 0.025)
# A full cache starts a source anew once this share of it is replaced or damaged records.
_MAX_WASTE = 0.1
# For each level: its position in the index, and the mask that picks one of its buckets.
_LEVELS = [(_BUCKET_BYTES * (4**n - 4) // 3, 4**n - 1) for n in range(1, 13)]


class IndexSlot(NamedTuple):
    """A used slot, and where its record lies in the data file."""

    #: Where the slot is in the index.
    position: int
    tag: int
    #: A number below 2**24 that tells records of one name apart.
    label: int
    offset: int
    length: int


class NewRecord(NamedTuple):
    """A record that is to be added: `header`, and then `data`."""

    name: int
    label: int
    header: bytes
    data: bytes | memoryview
    #: Whether the stored record in this slot, which has the same name, makes the new one needless.
    is_covered_by: Callable[[IndexSlot], bool]

    @property
    def length(self) -> int:
        return len(self.header) + len(self.data)


class RecordTable:
    """The two files at `path`. Thread-safe, for one process. They close with the last reference."""

    def __init__(self, path: str, create: bool) -> None:
        self._path = path
        self._descriptors: list[int] = []
        #: Idle descriptors that append to the data file.
        self._appenders: list[int] = []
        flags = os.O_RDWR | (os.O_CREAT if create else 0)
        for suffix in ("data", "index"):
            self._descriptors.append(open_descriptor(f"{path}.{suffix}", flags))
        self._data, self._index = self._descriptors
        self._index_size = 0
        #: The levels that the index reaches into. The largest comes first, as it holds the most.
        self._levels: list[tuple[int, int]] = []
        #: The slots that another writer locked for too long. They are not waited for again.
        self._stuck_slots: set[int] = set()
        self._thread_locks = _thread_locks_of(path)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # `close` is a default argument because `os` may be gone when the interpreter exits.
        for descriptor in (*self._descriptors, *self._appenders):
            close(descriptor)

    def refresh(self) -> bool:
        """Learn of the levels that other processes have added. False if the index is gone."""
        status = os.fstat(self._index)
        size = status.st_size
        if size != self._index_size:
            self._levels = [(start, mask) for start, mask in reversed(_LEVELS) if start < size]
            self._index_size = size
        return size > 0 and status.st_nlink > 0

    def is_at(self, path: str) -> bool:
        """Whether both open files are still the ones that lie at `path`."""
        try:
            has_data = os.path.samestat(os.fstat(self._data), stat(f"{path}.data"))
            has_index = os.path.samestat(os.fstat(self._index), stat(f"{path}.index"))
        except OSError:
            return False
        return has_data and has_index

    def ensure_header(self) -> None:
        """Write a new index's header. If the index holds something else by now, start over."""
        header = pread(self._index, len(_MAGIC), 0)
        if not header:
            pwrite(self._index, _MAGIC, 0)
        elif header != _MAGIC:
            self.clear()

    def clear(self) -> None:
        os.ftruncate(self._index, len(_MAGIC))
        os.ftruncate(self._data, 0)
        pwrite(self._index, _MAGIC, 0)

    def find(self, name: int) -> Iterator[IndexSlot]:
        """The slots that may belong to `name`. Only the records' checksums tell for sure."""
        tag = (name & _TAG_MASK).to_bytes(_TAG_BYTES, "little")
        number = name >> _TAG_BITS
        for level_start, bucket_mask in self._levels:
            start = level_start + (number & bucket_mask) * _BUCKET_BYTES
            bucket = pread(self._index, _BUCKET_BYTES, start)
            if tag in bucket:
                yield from _slots_with_tag(tag, bucket, start)

    def load(self, offset: int, length: int) -> bytes:
        """Bytes of the data file. They may be anything: the caller must check them."""
        return pread(self._data, length, offset)

    def overwrite(self, offset: int, data: bytes) -> None:
        pwrite(self._data, data, offset)

    def discard(self, slot: IndexSlot) -> bool:
        """Free the slot. False if another process has freed or reused it already."""
        expected = _pack_slot(slot.tag, slot.label, slot.offset, slot.length)
        if pread(self._index, _SLOT_BYTES, slot.position) != expected:
            return False
        pwrite(self._index, _EMPTY_SLOT, slot.position)
        return True

    def add(self, records: list[NewRecord], budget: DiskBudget) -> bool:
        """Append the records that are not stored yet. False if there is no room for all of them."""
        length = sum(record.length for record in records)
        if not budget.take(length):
            return False
        try:
            return self._add_with_retries(records, budget)
        finally:
            budget.finish_write(length)

    def data_size(self) -> int:
        return os.fstat(self._data).st_size

    def clear_if_wasteful(self, budget: DiskBudget) -> None:
        """The data file never shrinks, so only starting anew frees the room of stale records."""
        size = self.data_size()
        if size - self._live_bytes() <= size * _MAX_WASTE:
            return  # without a look at the claims, which takes a listing of the whole folder
        # Records that are being written have no slots yet, but their claims cover them. One that
        # is finished in between is counted twice, where the other order would miss it.
        waste = size - sum(budget.claims()) - self._live_bytes()
        if waste > size * _MAX_WASTE:
            self.clear()
            budget.scan_again()

    def _live_bytes(self) -> int:
        """How much of the data file the index leads to."""
        # A damaged slot may point past the end of the data file, and must not count.
        end_of_data = self.data_size() << _LENGTH_BITS
        total = 0
        position = 0
        while block := pread(self._index, 64 * BLOCK, position):
            words = struct.unpack_from(f"<{len(block) // 8}Q", block)
            extents = words[1::2]  # each is `offset << 20 | length`
            total += sum(extent & _LENGTH_MASK for extent in extents if extent < end_of_data)
            position += len(block)
        return total

    def _add_with_retries(self, records: list[NewRecord], budget: DiskBudget) -> bool:
        """Write the records whose slots can be locked, and try the others again after a pause.

        Ranks that read the same keys in the same order meet at the same slot. If the second went
        straight on to the next slot, each would store a copy.
        """
        skipped = self._stuck_slots.copy()
        pauses = list(_PAUSES)
        while True:
            locked: dict[int, NewRecord] = {}
            try:
                busy = self._lock_slots(records, skipped, locked)
                if locked and not self._write(locked, budget):
                    return False
            finally:
                for position in locked:
                    self._unlock(position)
            if not busy:
                return True

            records = [record for _, record in busy]
            if pauses:
                time.sleep(pauses.pop(0))
            else:
                self._stuck_slots.update(position for position, _ in busy)
                skipped |= self._stuck_slots

    def _lock_slots(
        self, records: list[NewRecord], skipped: set[int], locked: dict[int, NewRecord]
    ) -> list[tuple[int, NewRecord]]:
        """Lock a free slot for each record, and put the record in `locked` under its position.

        Returns the records whose slots another writer took first, each after that slot's position.
        """
        busy = []
        for record in records:
            position = self._find_free_slot(record, skipped)
            if position is None:
                continue
            if not self._try_lock(position):
                busy.append((position, record))
                continue
            locked[position] = record
            skipped.add(position)
            if any(pread(self._index, _SLOT_BYTES, position)):  # filled just before the lock
                del locked[position]
                self._unlock(position)
                busy.append((position, record))
        return busy

    def _find_free_slot(self, record: NewRecord, skipped: set[int]) -> int | None:
        """The position for the record's slot. None if a stored record makes it needless."""
        tag = (record.name & _TAG_MASK).to_bytes(_TAG_BYTES, "little")
        number = record.name >> _TAG_BITS
        # Each record starts its search at another slot of the bucket, so that writers rarely meet.
        search_from = (record.name + record.label // 256) * _SLOT_BYTES % _BUCKET_BYTES
        free = None
        for level_start, bucket_mask in _LEVELS:
            if free is not None and level_start >= self._index_size:
                break
            start = level_start + (number & bucket_mask) * _BUCKET_BYTES
            bucket = pread(self._index, _BUCKET_BYTES, start).ljust(_BUCKET_BYTES, b"\0")
            if any(map(record.is_covered_by, _slots_with_tag(tag, bucket, start))):
                return None
            if free is None and _EMPTY_SLOT in bucket:
                free = _find_empty_slot(bucket, start, search_from, skipped)
        return free

    def _write(self, locked: dict[int, NewRecord], budget: DiskBudget) -> bool:
        """Append the records and fill their slots. False if the index has no room to grow.

        The slots come last, so a killed process leaves only bytes that nothing leads to.
        """
        growth = 0  # of the index on disk, in whole blocks
        last = max(locked)
        if last >= self._index_size:
            growth = (last // BLOCK + 1 - math.ceil(self._index_size / BLOCK)) * BLOCK
        if growth and not budget.take(growth):
            return False
        try:
            parts: list[bytes | memoryview] = []
            for record in locked.values():
                parts += [record.header, record.data]
            offset = self._append(parts)
            for position, record in locked.items():
                length = record.length
                slot = _pack_slot(record.name & _TAG_MASK, record.label, offset, length)
                pwrite(self._index, slot, position)
                offset += length
        finally:
            if growth:
                budget.finish_write(growth)
        return True

    def _append(self, parts: list[bytes | memoryview]) -> int:
        """Append to the data file, and return where the parts begin.

        Only the descriptor's position tells that, so no other thread may use it meanwhile.
        """
        try:
            descriptor = self._appenders.pop()
        except IndexError:
            descriptor = open_descriptor(f"{self._path}.data", os.O_WRONLY | os.O_APPEND)
        try:
            return append(descriptor, *parts)
        finally:
            if self._appenders:  # one idle descriptor is enough
                os.close(descriptor)
            else:
                self._appenders.append(descriptor)

    def _try_lock(self, position: int) -> bool:
        """Lock a slot against other threads and processes, without waiting."""
        token = object()
        if self._thread_locks.setdefault(position, token) is not token:
            return False
        try:
            is_locked = try_lock(self._index, position)
        except OSError:
            # Some clusters have no locks between nodes. A race there only loses an entry.
            return True
        if not is_locked:
            del self._thread_locks[position]
        return is_locked

    def _unlock(self, position: int) -> None:
        try:
            unlock(self._index, position)
        except OSError:  # a disk without locks
            pass
        finally:
            del self._thread_locks[position]


@process_local
def _thread_locks_of(path: str) -> dict[int, object]:
    """The slots that threads have locked. The system's locks only keep other processes out."""
    return {}


def _pack_slot(tag: int, label: int, offset: int, length: int) -> bytes:
    return _SLOT.pack(label << _TAG_BITS | tag, offset << _LENGTH_BITS | length)


def _slots_with_tag(tag: bytes, bucket: bytes, bucket_start: int) -> list[IndexSlot]:
    slots = []
    at = bucket.find(tag)
    while 0 <= at <= len(bucket) - _SLOT_BYTES:
        if at % _SLOT_BYTES == 0:  # elsewhere, the same bytes are a part of some offset
            key, extent = _SLOT.unpack_from(bucket, at)
            label = key >> _TAG_BITS
            offset = extent >> _LENGTH_BITS
            length = extent & _LENGTH_MASK
            slots.append(IndexSlot(bucket_start + at, key & _TAG_MASK, label, offset, length))
        at = bucket.find(tag, at + 1)
    return slots


def _find_empty_slot(
    bucket: bytes, bucket_start: int, search_from: int, skipped: set[int]
) -> int | None:
    """The position of an empty slot: at or after `search_from`, or else anywhere in the bucket."""
    for first in (search_from, 0):
        at = bucket.find(_EMPTY_SLOT, first)
        while at >= 0:
            if at % _SLOT_BYTES == 0 and bucket_start + at not in skipped:
                return bucket_start + at
            next_slot = at - at % _SLOT_BYTES + _SLOT_BYTES
            at = bucket.find(_EMPTY_SLOT, next_slot)
    return None
