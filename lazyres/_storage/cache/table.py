"""A source's records, and the hash table that finds them. Both stay on disk.

The `.data` file only grows, by appends, which the system keeps apart. The `.index` file is levels
of 4, 16, 64, ... buckets. A name has one bucket in each level, and takes a slot in the first that
has room, so the table grows without moving anything. Neither file is mapped: reading a map whose
file was cut off kills the process.
"""

import math
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lazyres._os.files import append, open_descriptor, pread, pwrite, stat, try_lock, unlock
from lazyres._runtime.scopes import current_process
from lazyres._storage.cache.budget import BLOCK, Budget

_MAGIC = b"lazyres reads 1\n"  # in the first slot
_SLOT = struct.Struct("<QQ")  # a label and a tag, then an offset and a length
_SLOT_BYTES, _BUCKET_BYTES = _SLOT.size, 1024
_EMPTY = bytes(_SLOT_BYTES)
_TAG_BITS, _LENGTH_BITS = 40, 20
_TAG, _LENGTH = (1 << _TAG_BITS) - 1, (1 << _LENGTH_BITS) - 1
#: For each level: where it starts, and the mask that picks a bucket from a name's upper 24 bits.
_LEVELS = [(_BUCKET_BYTES * (4**n - 4) // 3, 4**n - 1) for n in range(1, 13)]
# Another process holds a slot for as long as one group's write takes, unless it has been stopped.
_PAUSES = (0.0005, 0.005, 0.025)


class Slot(NamedTuple):
    #: Where it is in the index.
    position: int
    tag: int
    #: A number below 2**24 that tells records of one name apart.
    label: int
    offset: int
    length: int


class Entry(NamedTuple):
    """A record that is to be added: `header`, and then `data`."""

    name: int
    label: int
    header: bytes
    data: bytes | memoryview
    #: Whether a record of the same name makes this one needless.
    is_enough: Callable[[Slot], bool]

    @property
    def length(self) -> int:
        return len(self.header) + len(self.data)


def _pack(tag: int, label: int, offset: int, length: int) -> bytes:
    return _SLOT.pack(label << _TAG_BITS | tag, offset << _LENGTH_BITS | length)


class Table:
    """Thread-safe, for one process. Its files close with its last reference."""

    def __init__(self, path: str, create: bool) -> None:
        self._path = path
        self._descriptors: list[int] = []
        self._appenders: list[int] = []
        for suffix in ("data", "index"):
            flags = os.O_RDWR | (os.O_CREAT if create else 0)
            self._descriptors.append(open_descriptor(f"{path}.{suffix}", flags))
        self._data, self._index = self._descriptors
        self._size = 0
        #: Those that the index reaches into. The largest comes first, as it holds the most.
        self._levels: list[tuple[int, int]] = []
        #: Slots that another writer held for too long. They are not waited for again.
        self._stuck: set[int] = set()
        # The system's locks belong to the whole process, so its threads need these besides.
        self._held: dict[int, object] = current_process().shared.setdefault((__name__, path), {})

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for descriptor in (*self._descriptors, *self._appenders):
            close(descriptor)

    def is_there(self) -> bool:
        """A quick look for each read. It also learns of the levels that others have added."""
        status = os.fstat(self._index)
        if (size := status.st_size) != self._size:
            self._levels = [level for level in reversed(_LEVELS) if level[0] < size]
            self._size = size
        return size > 0 and status.st_nlink > 0

    def is_at(self, path: str) -> bool:
        try:
            return all(
                os.path.samestat(os.fstat(descriptor), stat(f"{path}.{suffix}"))
                for descriptor, suffix in ((self._data, "data"), (self._index, "index"))
            )
        except OSError:
            return False

    def check_header(self) -> None:
        """Start an index that is new, and start over if it is something else by now."""
        header = pread(self._index, len(_MAGIC), 0)
        if not header:
            pwrite(self._index, _MAGIC, 0)
        elif header != _MAGIC:
            self.clear()

    def clear(self) -> None:
        os.ftruncate(self._index, len(_MAGIC))
        os.ftruncate(self._data, 0)
        pwrite(self._index, _MAGIC, 0)

    def find(self, name: int) -> Iterator[Slot]:
        """The slots of a 64-bit name."""
        tag, number = (name & _TAG).to_bytes(5, "little"), name >> _TAG_BITS
        for start, mask in self._levels:
            start += (number & mask) * _BUCKET_BYTES
            bucket = pread(self._index, _BUCKET_BYTES, start)
            if (at := bucket.find(tag)) >= 0:
                yield from _slots_from(at, bucket, start, tag)

    def load(self, offset: int, length: int) -> bytes:
        """Bytes of the data file. They may be anything: the caller must check them."""
        return pread(self._data, length, offset)

    def overwrite(self, offset: int, data: bytes) -> None:
        pwrite(self._data, data, offset)

    def discard(self, slot: Slot) -> bool:
        """Free the slot, unless another process has done so."""
        if pread(self._index, _SLOT_BYTES, slot.position) != _pack(*slot[1:]):
            return False
        pwrite(self._index, _EMPTY, slot.position)
        return True

    def add(self, entries: list[Entry], budget: Budget) -> bool:
        """Append the records that are needed. False if there is no room for all of them.

        Slots are written last, so a killed process leaves only bytes that nothing leads to.
        """
        if not budget.take(length := sum(entry.length for entry in entries)):
            return False
        try:
            passed, pauses = self._stuck.copy(), iter(_PAUSES)
            while True:
                locked: dict[int, Entry] = {}
                try:
                    busy = self._lock_slots(entries, passed, locked)
                    if locked and not self._fill(locked, budget):
                        return False
                finally:
                    for position in locked:
                        self._unlock(position)
                if not (entries := [entry for _, entry in busy]):
                    return True
                # Ranks that read the same keys in the same order meet at the same slot. If this
                # one went straight on to the next, each would store a copy.
                if pause := next(pauses, 0):
                    time.sleep(pause)
                else:
                    self._stuck.update(position for position, _ in busy)
                    passed |= self._stuck
        finally:
            budget.written(length)

    def _lock_slots(
        self, entries: list[Entry], passed: set[int], locked: dict[int, Entry]
    ) -> list[tuple[int, Entry]]:
        """Put the entries in `locked`, by position. Gives those whose slot another writer took."""
        busy = []
        for entry in entries:
            if (position := self._free_position(entry, passed)) is None:
                continue
            if self._try_lock(position):
                locked[position] = entry
                passed.add(position)
                if not pread(self._index, _SLOT_BYTES, position).strip(b"\0"):
                    continue
                del locked[position]
                self._unlock(position)
            busy.append((position, entry))
        return busy

    def _free_position(self, entry: Entry, passed: set[int]) -> int | None:
        """Where the entry's slot goes. None if it needs none."""
        name, label, _, _, is_enough = entry
        tag, number, free = (name & _TAG).to_bytes(5, "little"), name >> _TAG_BITS, None
        first = (name + label // 256) * _SLOT_BYTES % _BUCKET_BYTES
        for start, mask in _LEVELS:
            if free is not None and start >= self._size:
                break
            start += (number & mask) * _BUCKET_BYTES
            bucket = pread(self._index, _BUCKET_BYTES, start).ljust(_BUCKET_BYTES, b"\0")
            if (at := bucket.find(tag)) >= 0 and any(
                map(is_enough, _slots_from(at, bucket, start, tag))
            ):
                return None
            if free is None and _EMPTY in bucket:
                free = _empty_slot(bucket, start, first, passed)
        return free

    def _fill(self, locked: dict[int, Entry], budget: Budget) -> bool:
        growth = 0
        if (last := max(locked)) >= self._size:
            growth = (last // BLOCK + 1 - math.ceil(self._size / BLOCK)) * BLOCK
        if growth and not budget.take(growth):
            return False
        try:
            offset = self._append([part for e in locked.values() for part in (e.header, e.data)])
            for position, entry in locked.items():
                slot = _pack(entry.name & _TAG, entry.label, offset, length := entry.length)
                pwrite(self._index, slot, position)
                offset += length
        finally:
            if growth:
                budget.written(growth)
        return True

    def _append(self, parts: list[bytes | memoryview]) -> int:
        """Gives the offset, which only a descriptor that no other thread uses can tell."""
        try:
            descriptor = self._appenders.pop()
        except IndexError:
            descriptor = open_descriptor(f"{self._path}.data", os.O_WRONLY | os.O_APPEND)
        try:
            return append(descriptor, *parts)
        finally:
            if self._appenders:
                os.close(descriptor)
            else:
                self._appenders.append(descriptor)

    def _try_lock(self, position: int) -> bool:
        """Never waits. Without locks, as between some clusters' nodes, a race can lose an entry."""
        if self._held.setdefault(position, me := object()) is not me:
            return False
        try:
            is_mine = try_lock(self._index, position)
        except OSError:
            return True
        if not is_mine:
            del self._held[position]
        return is_mine

    def _unlock(self, position: int) -> None:
        try:
            unlock(self._index, position)
        except OSError:
            pass
        finally:
            del self._held[position]

    def data_size(self) -> int:
        return os.fstat(self._data).st_size

    def live_bytes(self) -> int:
        """How much of the data file the index leads to."""
        total, start, end = 0, 0, self.data_size() << _LENGTH_BITS
        while block := pread(self._index, 64 * BLOCK, start):
            words = struct.unpack_from(f"<{len(block) // 8}Q", block)
            total += sum(word & _LENGTH for word in words[1::2] if word < end)
            start += len(block)
        return total


def _slots_from(at: int, bucket: bytes, start: int, tag: bytes) -> list[Slot]:
    """The slots with this tag in the bucket at `start`. The tag's bytes first occur `at` there."""
    slots = []
    while 0 <= at <= len(bucket) - _SLOT_BYTES:
        if not at % _SLOT_BYTES:
            a, b = _SLOT.unpack_from(bucket, at)
            slots.append(Slot(start + at, a & _TAG, a >> _TAG_BITS, b >> _LENGTH_BITS, b & _LENGTH))
        at = bucket.find(tag, at + 1)
    return slots


def _empty_slot(bucket: bytes, start: int, first: int, passed: set[int]) -> int | None:
    """The search begins at `first`, so that writers of different names rarely meet."""
    for at in (first, 0):
        while (at := bucket.find(_EMPTY, at)) >= 0:
            if not at % _SLOT_BYTES and start + at not in passed:
                return start + at
            at += _SLOT_BYTES - at % _SLOT_BYTES
    return None
