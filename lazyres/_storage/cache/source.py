"""One source's entries in the cache folder, as one field sees them.

An object has a *head*: its version, the stamp of its last confirmation, and all its bytes if they
are few and were read whole. Any other bytes are kept as *pieces*, which are exactly what was read.
So that a later read of any other range finds them, a piece is named after the aligned *cell* that
it lies in. Cells come in three sizes, and a range uses the smallest that is as long as it is.
"""

import contextlib
import functools
import os
import secrets
import struct
import tempfile
import time
from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from xxhash import xxh3_64_intdigest as checksum
from xxhash import xxh3_128_intdigest

from lazyres._runtime.scopes import logger
from lazyres._runtime.waits import after_batch
from lazyres._storage.backend import Version
from lazyres._storage.cache.budget import BLOCK, Budget
from lazyres._storage.cache.jobs import Asker, Marks, add_mark, job_token
from lazyres._storage.cache.table import Entry, Slot, Table
from lazyres._storage.cache_folder import cache_folder, private_subfolder
from lazyres._storage.file import ReopenableFile

P = ParamSpec("P")
T = TypeVar("T")

#: Its number is the format's version.
FOLDER = "reads-1"
CELLS = (4 << 10, 32 << 10, 256 << 10)
_HEAD = struct.Struct("<QQQ")  # the stamp, and the checksums of the version and of the data
_SUM = struct.Struct("<Q")
_LOOK_SECONDS = 1
# Objects that are written together take half the CPU time. A group has at most about this much.
_GROUP, _GROUP_BYTES = 64, 4 << 20
# A full cache starts a source anew once this share of it is replaced or damaged entries.
_MOST_WASTE = 0.1


class Head(NamedTuple):
    #: The version as it is stored. A hit on `data` does not need it parsed.
    text: bytes
    stamp: int
    #: The whole object, if the head holds it.
    data: bytes | None = None
    #: Where it was found.
    slot: Slot | None = None

    @classmethod
    def of(cls, version: Version, is_sure: bool, stamp: int, data: bytes | None = None) -> "Head":
        text = f"{'=' if is_sure else '?'}{version.size}\0{version.tag}\0{version.changed}"
        return cls(_encode(text), stamp, data)

    @property
    def version(self) -> Version:
        return _parse(self.text)

    @property
    def is_sure(self) -> bool:
        """Whether any other content would have another version. If not, it cannot be confirmed."""
        return self.text.startswith(b"=")


@functools.lru_cache(64)  # each row of a file asks several times
def _parse(text: bytes) -> Version:
    size, _, rest = text[1:].decode(errors="surrogatepass").partition("\0")
    return Version(int(size), *rest.rsplit("\0", 1))


class Piece(NamedTuple):
    start: int
    stop: int
    slot: Slot


def _unless_broken(
    method: Callable[Concatenate["Source", Table, P], T],
) -> Callable[Concatenate["Source", P], T | None]:
    """Pass the table to `method`. The result is None if there is none, or if the disk fails."""

    @functools.wraps(method)
    def call(self: "Source", /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            table = self._table()
            return None if table is None else method(self, table, *args, **kwargs)
        except OSError as error:
            self._warn(error)
            return None

    return call


class Source:
    """Thread-safe. No method raises for a fault of the cache: it warns, and finds or keeps nothing.

    `identity` names the files, and `name` is for people. A source that `is_everywhere` is the same
    on all machines, unlike a path, so their confirmations count.
    """

    def __init__(
        self, root: str, size: int, identity: str, name: str, asker: Asker, is_everywhere: bool
    ) -> None:
        self._root, self._size, self._name = root, size, name
        self._asker, self._is_everywhere = asker, is_everywhere
        self._seed = checksum(_encode(identity))
        self._stem = f"{xxh3_128_intdigest(_encode(identity)):032x}"
        opener = functools.partial(_open_table, root, self._stem)
        self._files = ReopenableFile(opener, descriptors=3)
        #: These two hold until the next look at the folder.
        self._folder, self._is_usable = "", False
        self._next_look = 0.0
        self._stamp = secrets.randbits(64)  # which no job trusts, in case no mark can be added
        #: Those that an entry may bear to be used without a request.
        self.trusted: frozenset[int] = frozenset()
        self._last_doubted = 0
        #: The bytes that this process has discarded, and beyond how many it next sums up the waste.
        self._discarded, self._next_sum = 0, -1
        #: The length of the last record that found no room.
        self._refused = 0
        #: The whole objects that wait for the rest of their group, by key.
        self._unwritten: dict[str, Head] = {}
        self._unwritten_bytes = 0
        self._has_warned = False
        self.has_room()  # which adds this job's mark

    def close(self) -> None:
        self._write_group()
        if self._folder:
            Budget.of(self._folder, self._size).release()
        self._files.close()

    def stamp(self) -> int:
        """For whatever the source answers to a request that is sent after this call."""
        return self._stamp

    @_unless_broken
    def has_room(self, table: Table) -> bool:
        """Whether an entry like the last that was refused would be kept now."""
        if count := self._refused:
            budget = Budget.of(self._folder, self._size)
            if not budget.take(count):
                self._clear_if_wasteful(table, budget)
                return False
            budget.written(count)
            self._refused = 0
        return True

    @_unless_broken
    def head(self, table: Table, key: str, with_data: bool = True) -> Head | None:
        name, seed = self._hash(key)
        for slot in table.find(name):
            if head := self._load_head(table, slot, seed, with_data):
                return head
        return self._unwritten.get(key)

    @_unless_broken
    def is_trusted(self, table: Table, head: Head) -> bool:
        """As `head.stamp in trusted`, but the stamp may be that of a job which has just started."""
        if head.stamp not in self.trusted and head.stamp != self._last_doubted:
            self._read_marks(Marks.read(f"{self._path}.jobs"))
            self._last_doubted = head.stamp
        return head.stamp in self.trusted

    @_unless_broken
    def add_head(self, table: Table, key: str, head: Head) -> bool:
        return self._add(table, [self._head_entry(table, key, head)])

    def add_object(self, key: str, head: Head) -> None:
        """Add a head that has its data: at once, or before a concurrent batch is handed over."""
        self._unwritten[key] = head
        self._unwritten_bytes += len(head.data or b"")
        # While a group is written it counts twice, so it must be a small part of the cache.
        most = min(_GROUP_BYTES, self._size // 256)
        is_full = len(self._unwritten) >= _GROUP or self._unwritten_bytes >= most
        if is_full or not after_batch(self._write_group):
            self._write_group()

    @_unless_broken
    def restamp(self, table: Table, key: str, head: Head, stamp: int) -> None:
        # Mixed with the checksum, it confirms no other head that may have taken the place by now.
        if head.slot:
            text_sum = checksum(head.text, self._hash(key)[1])
            table.overwrite(head.slot.offset, _SUM.pack(stamp ^ text_sum))

    @_unless_broken
    def discard(self, table: Table, key: str, head: Head) -> None:
        """Its pieces go as they are met, since their checksums fit no other version."""
        if head.slot and self._discard(table, head.slot) and not key:
            table.clear()  # the source is this one file

    @_unless_broken
    def pieces(self, table: Table, key: str, cell: int, start: int) -> list[Piece]:
        """Those in the cell of this size and start. They may be of any version."""
        return [_piece(start, slot) for slot in table.find(self._cell(key, cell, start))]

    @_unless_broken
    def load(self, table: Table, key: str, head: Head, piece: Piece) -> memoryview | None:
        """The piece's bytes, if they are whole and of the head's version."""
        record = memoryview(table.load(piece.slot.offset, piece.slot.length))
        stored, data = record[: _SUM.size], record[_SUM.size :]
        if len(record) == piece.slot.length and stored == self._sum(key, head, piece.start, data):
            return data
        self._discard(table, piece.slot)
        return None

    @_unless_broken
    def add_range(self, table: Table, key: str, head: Head, start: int, data: bytes) -> None:
        cell, rest = cell_for(len(data)), memoryview(data)
        while rest:
            label = start % cell
            part, rest = rest[: cell - label], rest[cell - label :]
            is_enough = functools.partial(self._holds, key, head, start - label, start, len(part))
            name = self._cell(key, cell, start - label)
            entry = Entry(name, label, self._sum(key, head, start, part), part, is_enough)
            if not self._add(table, [entry]):
                return
            start += len(part)

    def _write_group(self) -> None:
        heads, self._unwritten_bytes = [], 0
        with contextlib.suppress(KeyError):  # other threads add and take meanwhile
            for _ in range(len(self._unwritten)):
                heads.append(self._unwritten.popitem())
        if heads:
            self._add_heads(heads)

    @_unless_broken
    def _add_heads(self, table: Table, heads: list[tuple[str, Head]]) -> None:
        self._add(table, [self._head_entry(table, key, head) for key, head in heads])

    def _head_entry(self, table: Table, key: str, head: Head) -> Entry:
        (name, seed), text, data = self._hash(key), head.text, head.data or b""
        text_sum = checksum(text, seed)
        header = _HEAD.pack(head.stamp ^ text_sum, text_sum, checksum(data, text_sum))

        def is_enough(slot: Slot) -> bool:
            return self._load_head(table, slot, seed, with_data=False) is not None

        return Entry(name, len(text), header + text, data, is_enough)

    def _holds(self, key: str, head: Head, cell: int, start: int, length: int, slot: Slot) -> bool:
        piece = _piece(cell, slot)
        is_around = piece.start <= start and start + length <= piece.stop
        return is_around and self.load(key, head, piece) is not None

    def _hash(self, key: str, prefix: bytes = b"") -> tuple[int, int]:
        """A name for the table, and a seed for checksums, which tells equal names apart."""
        both = xxh3_128_intdigest(prefix + key.encode("utf-8", "surrogatepass"), self._seed)
        return both >> 64, both & 0xFFFF_FFFF_FFFF_FFFF

    def _cell(self, key: str, cell: int, start: int) -> int:
        return self._hash(key, b"\xff%d %d " % (cell, start))[0]  # no key has that byte

    def _sum(self, key: str, head: Head, start: int, data: memoryview) -> bytes:
        # The stamp stands in for a version that cannot be relied on.
        stamp = 0 if head.is_sure else head.stamp
        seed = self._hash(key, b"%d %d %s\0" % (start, stamp, head.text))[1]
        return _SUM.pack(checksum(data, seed))

    def _load_head(self, table: Table, slot: Slot, seed: int, with_data: bool) -> Head | None:
        _, _, text_length, offset, length = slot
        end = _HEAD.size + text_length
        # Two reads cost less than cutting the data out of one, which would copy it.
        if end <= length and len(header := table.load(offset, end)) == end:
            stamp, text_sum, data_sum = _HEAD.unpack_from(header)
            if checksum(text := header[_HEAD.size :], seed) == text_sum:
                if not with_data:
                    return Head(text, stamp ^ text_sum, None, slot)
                data = table.load(offset + end, length - end) if end < length else b""
                if checksum(data, text_sum) == data_sum:
                    return Head(text, stamp ^ text_sum, data or None, slot)
        self._discard(table, slot)
        return None

    def _discard(self, table: Table, slot: Slot) -> bool:
        self._discarded += slot.length
        return table.discard(slot)

    def _add(self, table: Table, entries: list[Entry]) -> bool:
        budget = Budget.of(self._folder, self._size)
        if table.add(entries, budget):
            return True
        if len(entries) > 1:
            kept = [self._add(table, [entry]) for entry in entries]  # some may still fit
            return all(kept)
        self._refused = entries[0].length
        self._clear_if_wasteful(table, budget)
        return False

    def _clear_if_wasteful(self, table: Table, budget: Budget) -> None:
        """Replaced entries would otherwise hold their space for as long as the source is in use."""
        if self._discarded > self._next_sum:
            size = table.data_size()
            self._next_sum = self._discarded + size // 100
            # Records that are being written have no slots yet, but their claims cover them.
            if size - budget.claimed() - table.live_bytes() > size * _MOST_WASTE:
                table.clear()
                budget.look_again()

    def _table(self) -> Table | None:
        """Once a second, and when the index is gone, this makes whatever the folder lacks."""
        if time.monotonic() < self._next_look:
            if not self._is_usable:
                return None
            try:
                if (table := self._files.get().value).is_there():
                    return table
            except FileNotFoundError:
                pass
        self._next_look = time.monotonic() + _LOOK_SECONDS
        try:
            self._folder = reads_folder(self._root)
            self._is_usable = self._add_mark(Budget.of(self._folder, self._size))
            return self._checked_table() if self._is_usable else None
        except OSError:
            self._is_usable = False
            raise

    @property
    def _path(self) -> str:
        return os.path.join(self._folder, self._stem)

    def _add_mark(self, budget: Budget) -> bool:
        """Unless it is there. False if the source is new, and there is no room for its files."""
        marks = Marks.read(path := f"{self._path}.jobs")
        if not marks.stamps_for(self._asker, from_any_machine=True):
            needed = 0 if marks.size else 2 * BLOCK
            if needed and not budget.take(needed):
                return False
            try:
                marks = add_mark(path, self._name, self._asker)
                Table(self._path, create=True).check_header()
            finally:
                if needed:
                    budget.written(needed)
        elif time.time() - marks.used > _LOOK_SECONDS:
            os.utime(path)
        self._read_marks(marks)
        return True

    def _checked_table(self) -> Table:
        """Its files may have been deleted, moved or overwritten since the last look."""
        try:
            is_current = self._files.get().value.is_at(self._path)
        except FileNotFoundError:
            is_current = False
        if not is_current:
            Table(self._path, create=True)
            self._files.close()
        table = self._files.get().value
        table.check_header()
        table.is_there()
        return table

    def _read_marks(self, marks: Marks) -> None:
        if stamps := marks.stamps_for(self._asker, self._is_everywhere):
            self.trusted, self._stamp = frozenset(stamps), stamps[-1]

    def _warn(self, error: OSError) -> None:
        if not self._has_warned and _is_first_in_job(self._root):
            logger.warning(
                "Reads go on without the cache where its folder %s fails: %s. Free some space "
                "there, or choose another cache_dir.",
                self._root,
                error,
            )
        self._has_warned = True


def reads_folder(root: str) -> str:
    return str(private_subfolder(cache_folder(root), FOLDER))


def _open_table(root: str, stem: str) -> contextlib.AbstractContextManager[Table]:
    # The folder is checked each time: once it is deleted, another user may make one in its place.
    return contextlib.nullcontext(Table(os.path.join(reads_folder(root), stem), create=False))


def cell_for(length: int) -> int:
    return CELLS[(length > CELLS[0]) + (length > CELLS[1])]


def _piece(cell_start: int, slot: Slot) -> Piece:
    start = cell_start + slot.label
    return Piece(start, start + slot.length - _SUM.size, slot)


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _is_first_in_job(root: str) -> bool:
    """Each epoch's workers would repeat the warning. An empty file elsewhere tells them not to."""
    name = f"lazyres-warned-{checksum(_encode(job_token() + root)):016x}"
    try:
        os.close(os.open(os.path.join(tempfile.gettempdir(), name), os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
