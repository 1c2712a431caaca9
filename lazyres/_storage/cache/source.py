"""One source's entries in the cache folder, as one field sees them.

An object has a *head*: its version, the stamp of its last revalidation, and all its bytes if they
are few and were read whole. Any other bytes are kept as *pieces*, which are exactly what was read.
So that a later read of any other range finds them, a piece is named after the aligned *cell* that
it lies in. Cells come in three sizes, and a range uses the smallest that is as long as it is.
"""

import bisect
import contextlib
import functools
import os
import secrets
import struct
import time
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from xxhash import xxh3_64_intdigest as checksum
from xxhash import xxh3_128_intdigest

from lazyres._runtime.scopes import logger
from lazyres._runtime.waits import after_batch
from lazyres._storage.backend import Version
from lazyres._storage.cache.budget import DiskBudget, budget_of
from lazyres._storage.cache.jobs import CacheUser, JobLog, add_mark, is_first_in_job
from lazyres._storage.cache.table import IndexSlot, NewRecord, RecordTable
from lazyres._storage.cache.usage import BLOCK
from lazyres._storage.cache_folder import cache_folder, private_subfolder
from lazyres._storage.file import ReopenableFile

P = ParamSpec("P")
T = TypeVar("T")

#: The subfolder of the cached reads. Its number is the format's version.
FOLDER = "reads-1"
CELL_SIZES = (4 << 10, 32 << 10, 256 << 10)
#: A head holds all of an object that is no larger than this.
MAX_HEAD_DATA = CELL_SIZES[-1]
_HEAD_HEADER = struct.Struct("<QQQ")  # the stamp, and the checksums of the version and of the data
_UINT64 = struct.Struct("<Q")
# The folder may be cleared or damaged at any time, so it is checked this often.
_CHECK_SECONDS = 1
# Objects that are written together take half the CPU time. A group has at most about this much.
_GROUP_OBJECTS = 64
_GROUP_BYTES = 4 << 20

#: True while reads fill a copy in the cache. Their bytes are then not stored a second time.
is_copying = ContextVar("lazyres_is_copying", default=False)


class Head(NamedTuple):
    #: The version as it is stored. A hit on `data` does not need it parsed.
    version_text: bytes
    stamp: int
    #: The whole object, if the head holds it.
    data: bytes | None = None
    #: Where it was found. None for a head that is not written yet.
    slot: IndexSlot | None = None

    @classmethod
    def of(
        cls, version: Version, can_revalidate: bool, stamp: int, data: bytes | None = None
    ) -> "Head":
        flag = "=" if can_revalidate else "?"
        text = f"{flag}{version.size}\0{version.tag}\0{version.changed}"
        return cls(_encode(text), stamp, data)

    @property
    def version(self) -> Version:
        return _parse_version(self.version_text)

    @property
    def can_revalidate(self) -> bool:
        """Whether any other content would have another version, so that comparing them will do."""
        return self.version_text.startswith(b"=")


class Piece(NamedTuple):
    start: int
    stop: int
    slot: IndexSlot


def _with_table(
    method: Callable[Concatenate["CachedSource", RecordTable, P], T],
) -> Callable[Concatenate["CachedSource", P], T | None]:
    """Pass the table to `method`. The result is None if there is no table, or if the disk fails."""

    @functools.wraps(method)
    def call(self: "CachedSource", /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            table = self._current_table()
            return None if table is None else method(self, table, *args, **kwargs)
        except OSError as error:
            self._warn(error)
            return None

    return call


class CachedSource:
    """Thread-safe. No method raises for a fault of the cache: it warns, and finds or keeps nothing.

    The files are named after `identity`, and `lazyres cache` shows `url`. A source that
    `is_everywhere` is the same on all machines, unlike a path, so their revalidations count too.
    """

    def __init__(
        self, root: str, size: int, identity: str, url: str, user: CacheUser, is_everywhere: bool
    ) -> None:
        self._root = root
        #: The field's `cache`, or a larger one with which this job has opened the same source.
        self._size = size
        self._url = url
        self._user = user
        self._is_everywhere = is_everywhere
        with contextlib.suppress(OSError):  # which the first use meets too, and warns of
            identity = _identity_for_size(reads_folder(root), identity, size)
        self._seed = checksum(_encode(identity))
        self._stem = stem_of(identity)
        opener = functools.partial(_open_table, root, self._stem)
        self._files = ReopenableFile(opener, descriptors=3)
        self._has_warned = False

        # What the last check of the folder found.
        self._folder = ""
        self._path = ""  # of this source's files, without their suffixes
        self._is_usable = False
        self._next_check = 0.0

        #: What to write into an entry that is fetched or revalidated. Read it before the request.
        #: It stays random, so that no job trusts it, if no mark can be added.
        self.stamp = secrets.randbits(64)
        #: An entry that bears one of these is used without a request.
        self.trusted_stamps: frozenset[int] = frozenset()
        #: Equal for fields that may share a download: those that trust the same stamps. They have
        #: one source and one account, and each was built before the request that they share.
        self.sharing_key: Hashable = self.stamp
        self._last_unknown_stamp = 0

        self._discarded_bytes = 0
        #: Summing up the waste reads the whole index, so it waits until this much is discarded.
        self._next_waste_check = -1
        #: The length of the last record that found no room.
        self._refused_length = 0
        #: The whole objects that wait for the rest of their group, by key.
        self._unwritten: dict[str, Head] = {}
        self._unwritten_bytes = 0

        self.has_room()  # the first use of the table adds this job's mark

    def close(self) -> None:
        self._write_group()
        self._files.close()

    # Heads

    @_with_table
    def find_head(self, table: RecordTable, key: str, with_data: bool = True) -> Head | None:
        name, seed = self._name_and_seed(key)
        for slot in table.find(name):
            head = self._load_head(table, slot, seed, with_data)
            if head is not None:
                return head
        return self._unwritten.get(key)

    @_with_table
    def is_trusted(self, table: RecordTable, head: Head) -> bool:
        """Whether the head's stamp is trusted, also if its job has started only just now."""
        if head.stamp not in self.trusted_stamps and head.stamp != self._last_unknown_stamp:
            self._update_stamps(JobLog.read(f"{self._path}.jobs"))
            self._last_unknown_stamp = head.stamp
        return head.stamp in self.trusted_stamps

    @_with_table
    def add_heads(self, table: RecordTable, heads: dict[str, Head]) -> bool:
        """Store each head under its key. False if one found no room."""
        return self._add(table, [self._head_record(table, *item) for item in heads.items()])

    def add_object(self, key: str, head: Head) -> None:
        """Add a head that has its data: at once, or before a concurrent batch is handed over."""
        if is_copying.get():
            return
        self._unwritten[key] = head
        self._unwritten_bytes += len(head.data or b"")
        # While a group is written it counts twice, so it must be a small part of the cache.
        max_bytes = min(_GROUP_BYTES, self._size // 256)
        is_full = len(self._unwritten) >= _GROUP_OBJECTS or self._unwritten_bytes >= max_bytes
        if is_full or not after_batch(self._write_group):
            self._write_group()

    @_with_table
    def set_stamp(self, table: RecordTable, key: str, head: Head, stamp: int) -> None:
        # Another head may have taken the place by now. The stamp is stored XOR the version's
        # checksum, so that it cannot make that head trusted.
        if head.slot is not None:
            _, seed = self._name_and_seed(key)
            masked_stamp = stamp ^ checksum(head.version_text, seed)
            table.overwrite(head.slot.offset, _UINT64.pack(masked_stamp))

    @_with_table
    def discard(self, table: RecordTable, key: str, head: Head) -> None:
        """Drop a head. Its pieces go as reads meet them: their checksums fit no other version."""
        was_there = head.slot is not None and self._discard_slot(table, head.slot)
        if was_there and key == "":  # the source is this one file, so all its pieces are stale
            table.clear()

    def _load_head(
        self, table: RecordTable, slot: IndexSlot, seed: int, with_data: bool
    ) -> Head | None:
        """The head in a slot. If its checksums fail, the slot is freed and the result is None."""
        _, _, text_length, offset, length = slot
        data_start = _HEAD_HEADER.size + text_length
        # Two reads cost less than cutting the data out of one, which would copy it.
        header = table.load(offset, data_start) if data_start <= length else b""
        if len(header) == data_start:
            masked_stamp, text_sum, data_sum = _HEAD_HEADER.unpack_from(header)
            text = header[_HEAD_HEADER.size :]
            if checksum(text, seed) == text_sum:
                stamp = masked_stamp ^ text_sum
                if not with_data:
                    return Head(text, stamp, None, slot)
                data_length = length - data_start
                data = table.load(offset + data_start, data_length) if data_length else b""
                if checksum(data, text_sum) == data_sum:
                    return Head(text, stamp, data or None, slot)
        self._discard_slot(table, slot)
        return None

    def _head_record(self, table: RecordTable, key: str, head: Head) -> NewRecord:
        name, seed = self._name_and_seed(key)
        text = head.version_text
        data = head.data or b""
        text_sum = checksum(text, seed)
        header = _HEAD_HEADER.pack(head.stamp ^ text_sum, text_sum, checksum(data, text_sum))

        def is_covered_by(slot: IndexSlot) -> bool:
            return self._load_head(table, slot, seed, with_data=False) is not None

        return NewRecord(name, len(text), header + text, data, is_covered_by)

    def _write_group(self) -> None:
        self._unwritten_bytes = 0
        heads = {}
        with contextlib.suppress(KeyError):  # other threads add and take meanwhile
            for _ in range(len(self._unwritten)):
                key, head = self._unwritten.popitem()
                heads[key] = head
        if heads:
            self.add_heads(heads)

    # Pieces

    @_with_table
    def find_pieces(
        self, table: RecordTable, key: str, cell_size: int, cell_start: int
    ) -> list[Piece]:
        """The pieces in one cell. They may be of any version."""
        slots = table.find(self._cell_name(key, cell_size, cell_start))
        return [_piece_in(slot, cell_start) for slot in slots]

    @_with_table
    def load_piece(
        self, table: RecordTable, key: str, head: Head, piece: Piece
    ) -> memoryview | None:
        """The piece's bytes, if they are whole and of the head's version."""
        record = memoryview(table.load(piece.slot.offset, piece.slot.length))
        data = record[_UINT64.size :]
        is_whole = len(record) == piece.slot.length
        if is_whole and record[: _UINT64.size] == self._piece_sum(key, head, piece.start, data):
            return data
        self._discard_slot(table, piece.slot)
        return None

    @_with_table
    def discard_range(self, table: RecordTable, key: str, start: int, stop: int) -> None:
        """Drop the pieces in every cell that the range touches."""
        for cell_size in CELL_SIZES:
            for cell_start in range(start - start % cell_size, stop, cell_size):
                for slot in table.find(self._cell_name(key, cell_size, cell_start)):
                    self._discard_slot(table, slot)

    @_with_table
    def add_range(self, table: RecordTable, key: str, head: Head, start: int, data: bytes) -> None:
        """Store `data`, which begins at `start`, as one piece for each cell that it touches."""
        if is_copying.get():
            return
        cell_size = cell_size_for(len(data))
        rest = memoryview(data)
        while rest:
            part = rest[: cell_size - start % cell_size]
            if not self._add(table, [self._piece_record(key, head, cell_size, start, part)]):
                return
            rest = rest[len(part) :]
            start += len(part)

    def _piece_record(
        self, key: str, head: Head, cell_size: int, start: int, data: memoryview
    ) -> NewRecord:
        cell_start = start - start % cell_size

        def is_covered_by(slot: IndexSlot) -> bool:
            piece = _piece_in(slot, cell_start)
            contains_data = piece.start <= start and start + len(data) <= piece.stop
            return contains_data and self.load_piece(key, head, piece) is not None

        name = self._cell_name(key, cell_size, cell_start)
        header = self._piece_sum(key, head, start, data)
        return NewRecord(name, start - cell_start, header, data, is_covered_by)

    def _piece_sum(self, key: str, head: Head, start: int, data: memoryview) -> bytes:
        """A checksum that also ties the piece to its key, its place and its version."""
        # Two contents may share a version that cannot be revalidated. The stamp tells them apart.
        stamp = 0 if head.can_revalidate else head.stamp
        _, seed = self._name_and_seed(key, b"%d %d %s\0" % (start, stamp, head.version_text))
        return _UINT64.pack(checksum(data, seed))

    def _cell_name(self, key: str, cell_size: int, cell_start: int) -> int:
        # UTF-8 has no byte FF, so no head has this name.
        name, _ = self._name_and_seed(key, b"\xff%d %d " % (cell_size, cell_start))
        return name

    def _name_and_seed(self, key: str, prefix: bytes = b"") -> tuple[int, int]:
        """A name for the table, and a seed for checksums, which tells equal names apart."""
        both = xxh3_128_intdigest(prefix + key.encode("utf-8", "surrogatepass"), self._seed)
        return both >> 64, both & 0xFFFF_FFFF_FFFF_FFFF

    # Room

    @_with_table
    def has_room(self, table: RecordTable) -> bool:
        """Whether a record like the last one that was refused would be kept now."""
        length = self._refused_length
        if length > 0:
            budget = self._budget()
            if not budget.take(length):
                self._clear_if_wasteful(table)
                return False
            budget.finish_write(length)
            self._refused_length = 0
        return True

    def _budget(self) -> DiskBudget:
        return budget_of(self._folder, self._size)

    def _add(self, table: RecordTable, records: list[NewRecord]) -> bool:
        """Store the records, or as many as fit. False if one found no room."""
        if table.add(records, self._budget()):
            return True
        if len(records) > 1:
            were_kept = [self._add(table, [record]) for record in records]
            return all(were_kept)
        self._refused_length = records[0].length
        self._clear_if_wasteful(table)
        return False

    def _discard_slot(self, table: RecordTable, slot: IndexSlot) -> bool:
        self._discarded_bytes += slot.length
        return table.discard(slot)

    def _clear_if_wasteful(self, table: RecordTable) -> None:
        if self._discarded_bytes > self._next_waste_check:
            self._next_waste_check = self._discarded_bytes + table.data_size() // 100
            table.clear_if_wasteful(self._budget())

    # The folder

    def _current_table(self) -> RecordTable | None:
        """The open table, or None while the cache cannot be used."""
        if time.monotonic() < self._next_check:
            if not self._is_usable:
                return None
            try:
                table = self._files.get().value
                if table.refresh():
                    return table
            except FileNotFoundError:
                pass
        return self._repair_folder()

    def _repair_folder(self) -> RecordTable | None:
        """Make whatever the folder lacks. Files may have been deleted, moved or overwritten."""
        self._next_check = time.monotonic() + _CHECK_SECONDS
        try:
            self._folder = reads_folder(self._root)
            self._path = os.path.join(self._folder, self._stem)
            self._is_usable = self._ensure_mark()
            return self._ensure_table() if self._is_usable else None
        except OSError:
            self._is_usable = False
            raise

    def _ensure_mark(self) -> bool:
        """Have this field's mark in the log. False if a new source finds no room for its files."""
        path = f"{self._path}.jobs"
        log = JobLog.read(path)
        size_in_log = log.size_in_this_job()
        self._size = max(self._size, size_in_log)
        if size_in_log == self._size and log.trusted_stamps(self._user, from_any_machine=True):
            if time.time() - log.last_used > _CHECK_SECONDS:
                os.utime(path)  # a sign of life for other machines
            self._update_stamps(log)
            return True

        budget = self._budget()
        needed = 0 if log.size else 2 * BLOCK  # for a new source's log and index
        if needed and not budget.take(needed):
            return False
        try:
            log = add_mark(path, self._url, self._user, self._size)
            RecordTable(self._path, create=True).ensure_header()
        finally:
            if needed:
                budget.finish_write(needed)
        self._update_stamps(log)
        return True

    def _ensure_table(self) -> RecordTable:
        try:
            is_current = self._files.get().value.is_at(self._path)
        except FileNotFoundError:
            is_current = False
        if not is_current:
            RecordTable(self._path, create=True)
            self._files.close()  # the next `get` opens the files that are there now
        table = self._files.get().value
        table.ensure_header()
        table.refresh()
        return table

    def _update_stamps(self, log: JobLog) -> None:
        stamps = log.trusted_stamps(self._user, self._is_everywhere)
        if stamps:
            self.trusted_stamps = frozenset(stamps)
            self.sharing_key = self.trusted_stamps
            self.stamp = stamps[-1]

    def _warn(self, error: OSError) -> None:
        # Each epoch's workers would repeat the warning.
        if not self._has_warned and is_first_in_job(self._root):
            logger.warning(
                "Reads go on without the cache where its folder %s fails: %s. Free some space "
                "there, or choose another cache_dir.",
                self._root,
                error,
            )
        self._has_warned = True


def reads_folder(root: str) -> str:
    return str(private_subfolder(cache_folder(root), FOLDER))


def stem_of(identity: str) -> str:
    """The name of a source's files, without their suffixes."""
    return f"{xxh3_128_intdigest(_encode(identity)):032x}"


def _identity_for_size(folder: str, identity: str, size: int) -> str:
    """The source's identity, or one of its own for a field whose size is far from the source's.

    A validation set may have the URL of a training set, and each needs its own space.
    """
    own = f"{identity} under {1 << size.bit_length()}"
    path = os.path.join(folder, stem_of(identity))
    log = JobLog.read(f"{path}.jobs")
    if not log.marks:
        return identity
    stated = log.largest_size()
    if stated == 0:  # an older release stated no sizes
        return own if os.path.getsize(f"{path}.data") >= 2 * size else identity
    if stated >= 2 * size:
        return own
    # If no job has the smaller size any more, the user has raised it, and keeps the entries.
    has_own = os.path.exists(os.path.join(folder, f"{stem_of(own)}.jobs"))
    if 2 * stated <= size and (has_own or log.is_in_use()):
        return own
    return identity


def cell_size_for(length: int) -> int:
    """The smallest cell that is as long as a range, or else the largest."""
    return CELL_SIZES[bisect.bisect_left(CELL_SIZES, length, hi=len(CELL_SIZES) - 1)]


def _open_table(root: str, stem: str) -> contextlib.AbstractContextManager[RecordTable]:
    # Once the folder is deleted, another user may make one in its place. So each open checks it.
    path = os.path.join(reads_folder(root), stem)
    return contextlib.nullcontext(RecordTable(path, create=False))


@functools.lru_cache(64)  # each row of a file asks several times
def _parse_version(text: bytes) -> Version:
    size, _, rest = text[1:].decode(errors="surrogatepass").partition("\0")
    return Version(int(size), *rest.rsplit("\0", 1))


def _piece_in(slot: IndexSlot, cell_start: int) -> Piece:
    start = cell_start + slot.label
    return Piece(start, start + slot.length - _UINT64.size, slot)


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
