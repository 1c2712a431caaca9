"""The items of a shared container, in memory that workers share.

Items are stored as their pickles, one after another, and then a table of offsets. The format of a
converted dict would not do: memory needs no checksums, and that file's 56 bytes for each entry are
more than many a row.

The memory is files without a name, which end with the last process that has them. Nothing in such
a file is ever overwritten, because a worker may still read what its parent has dropped.
"""

from __future__ import annotations

import array
import collections
import copy
import dataclasses
import mmap
import os
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from pickle import loads
from typing import IO, Any, Literal, NamedTuple

from lazyres._fields.values import ReachesWorkers
from lazyres._formats.dicts import values
from lazyres._formats.dicts.values import PICKLED
from lazyres._os.files import pwrite
from lazyres._os.private.multiprocessing import descriptor_for_worker
from lazyres._os.shared_memory import nameless_file
from lazyres._runtime.errors import ResourceError, add_note
from lazyres._runtime.scopes import current_process, process_local

# An item that is a container, and whose pickle would have this many bytes, is shared in turn.
_NESTING_BYTES = 1 << 16
# Only these containers are. An instance of a subclass would lose its attributes.
_NESTABLE = frozenset([list, tuple, dict, collections.OrderedDict, collections.defaultdict])

# A record's first byte is PICKLED, or `_NESTED`, or else the number of a dict's keys: rows mostly
# have the same keys, so those are kept once. The rest of that record is a pickle of the values.
_NESTED = 0xFF
# A dict with more keys is a table, whose keys other rows will not repeat.
_MAX_ROW_KEYS = 256
_ONLY_STR = {str}
# Records are written in chunks of this size, so that they are never in memory twice.
_CHUNK_BYTES = 1 << 20

# Each segment costs descriptors, and a forkserver passes at most 256 to a worker. So data gets its
# own segment only if it has this many bytes, and this fraction of all that is shared. The rest is
# packed into common segments. 100 GB then take some 130 segments.
_OWN_SEGMENT_BYTES = 4 << 20
_OWN_SEGMENT_FRACTION = 16

_segments_by_token: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()
# A worker can take each descriptor only once, so it keeps the segments for later pickles.
_received_segments: list[Segment] = []
_definitions_by_token: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


class SharedContainer(ReachesWorkers):
    """A list, tuple or dict whose items are `Rows`."""

    def unshared(self) -> Any:
        """Return an ordinary container with the same items."""
        raise NotImplementedError


class Nested(NamedTuple):
    """A large container among the items."""

    container: SharedContainer
    #: A row, such as {"image": ..., "label": ...}, loads as an ordinary dict whatever its size.
    is_row: bool

    def load(self) -> object:
        return self.container.unshared() if self.is_row else self.container


@dataclasses.dataclass
class _RowIndex:
    """All that is needed to read the records, apart from the memory that they are in."""

    #: Where the table of offsets lies, counted from the first record, and the type of an offset.
    table_start: int = 0
    table_stop: int = 0
    offset_type: Literal["I", "Q"] = "I"
    #: The keys of dicts, each with the number that starts the records of such dicts.
    key_numbers: dict[tuple[str, ...], int] = dataclasses.field(default_factory=dict)
    #: By position.
    nested: dict[int, Nested] = dataclasses.field(default_factory=dict)
    #: By token: the lambdas, local classes and classes of `__main__` that records name. As part of
    #: this object's pickle they reach a spawned worker, as the items of an ordinary list would.
    definitions: dict[int, object] = dataclasses.field(default_factory=dict)


class Rows:
    """Stored items, by their position from 0."""

    def __init__(self, segment: Segment, start: int, index: _RowIndex) -> None:
        _definitions_by_token.update(index.definitions)
        self._segment = segment
        self._start = start
        self._index = index
        self._memory = segment.memory
        self._keys_by_number = list(index.key_numbers)
        table = memoryview(segment.memory)[start + index.table_start : start + index.table_stop]
        self._offsets = table.cast(index.offset_type)
        self._ends = self._offsets[1:]
        self.count = len(self._ends)
        self.total_size = self._offsets[-1]

    def __reduce__(self) -> tuple[object, ...]:
        return Rows, (self._segment, self._start, self._index)

    def load(self, position: int) -> Any:
        start = self._start
        if start:
            record = self._memory[start + self._offsets[position] : start + self._ends[position]]
        else:  # a large container has its own segment, and the sums are a twentieth of a lookup
            record = self._memory[self._offsets[position] : self._ends[position]]
        try:
            kind = record[0]
            if kind == PICKLED:
                return loads(record)
            if kind == _NESTED:
                return self._index.nested[position].load()
            return dict(zip(self._keys_by_number[kind], loads(record[1:])))  # noqa: B905 (slower)
        except Exception as error:
            # A KeyError or an IndexError from unpickling would pass for a missing item.
            raise ResourceError(
                f"Cannot unpickle item {position} of a shared container: {type(error).__name__}: "
                f"{error}. Its classes must be importable in this process."
            ) from error

    def size(self, position: int) -> int:
        return self._ends[position] - self._offsets[position]

    def are_large(self, positions: range) -> bool:
        """Whether these items take roughly as much as a container that is shared in turn."""
        if not positions:
            return False
        low, high = sorted((positions[0], positions[-1]))
        return self._ends[high] - self._offsets[low] >= _NESTING_BYTES * abs(positions.step)


def write_rows(items: Iterable[object], nest: Callable[[Any], Nested] | None = None) -> Rows:
    """Store the items. A large container among them is replaced by what `nest` makes of it."""
    writer = _RowWriter(nest)
    segment, start = write_shared(writer.chunks(items))
    return Rows(segment, start, writer.index)


class _RowWriter(values.Pickler):
    def __init__(self, nest: Callable[[Any], Nested] | None) -> None:
        self.index = _RowIndex()
        self._nest = nest
        self._output = _LimitedOutput()
        super().__init__(self._output, values.PROTOCOL)

    def chunks(self, items: Iterable[object]) -> Iterator[bytearray | memoryview]:
        """Yield the records and then the table of offsets. After that, `index` is complete."""
        offsets = array.array("Q", [0])
        chunk = bytearray()
        chunk_start = 0
        for position, item in enumerate(items):
            try:
                chunk += self._record(position, item)
            except Exception as error:
                add_note(error, f"while sharing item {position}, a {type(item).__name__}")
                raise
            offsets.append(chunk_start + len(chunk))
            if len(chunk) >= _CHUNK_BYTES:
                chunk_start += len(chunk)
                yield chunk
                chunk = bytearray()
        chunk += bytes(-offsets[-1] % 8)  # this aligns the table
        yield chunk
        index = self.index
        index.offset_type = "I" if offsets[-1] < 1 << 32 else "Q"
        table = memoryview(array.array(index.offset_type, iter(offsets))).cast("B")
        index.table_start = chunk_start + len(chunk)
        index.table_stop = index.table_start + len(table)
        yield table

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            is_local = "<" in value.__qualname__
            if is_local or value.__module__ == "__main__":
                token = os.getpid() << 64 | id(value)
                self.index.definitions[token] = value
                if is_local:  # pickle cannot find it by its name
                    return _find_definition, (token,)
            return NotImplemented
        if issubclass(type(value), SharedContainer):  # or each lookup would share it anew
            return copy.copy, (value.unshared(),)
        return super().reducer_override(value)

    def _record(self, position: int, item: Any) -> bytes:
        kind = type(item)
        if self._nest is None:
            return self._pickle(item, sys.maxsize)
        if not issubclass(kind, SharedContainer):
            limit = _NESTING_BYTES if kind in _NESTABLE else sys.maxsize
            number = self._number_of_keys(item) if kind is dict else None
            try:
                if number is None:
                    return self._pickle(item, limit)
                return b"%c%b" % (number, self._pickle(tuple(item.values()), limit))
            except _TooLarge:
                pass
        self.index.nested[position] = self._nest(item)
        return bytes([_NESTED])

    def _pickle(self, value: object, limit: int) -> bytes:
        self.memo = {}  # `clear_memo` would keep the table of the largest row, and wipe all of it
        self._output.restart(limit)
        self.dump(value)
        return values.without_frame(b"".join(self._output.pieces))

    def _number_of_keys(self, row: dict[Any, object]) -> int | None:
        """Return the number that stands for this row's keys, or None if they get none."""
        keys = tuple(row)
        # Only strings will do: 1 equals True and 1.0, and a row must get back the key that it had.
        if len(keys) > _MAX_ROW_KEYS or not _ONLY_STR.issuperset(map(type, keys)):
            return None
        numbers = self.index.key_numbers
        number = numbers.get(keys)
        if number is None and len(numbers) < PICKLED:
            number = numbers[keys] = len(numbers)
        return number


class _TooLarge(Exception):
    pass


class _LimitedOutput:
    """Takes one item's pickle, and stops the pickler at a limit instead of after 300 MB."""

    def __init__(self) -> None:
        self.restart(0)

    def restart(self, limit: int) -> None:
        self.pieces: list[bytes] = []
        self._room = limit

    def write(self, piece: bytes) -> None:
        # A large array comes as a buffer, which has no length in bytes.
        self._room -= len(piece) if type(piece) is bytes else memoryview(piece).nbytes
        if self._room <= 0:
            raise _TooLarge
        self.pieces.append(piece)


def _find_definition(token: int) -> object:
    return _definitions_by_token[token]


class Segment:
    """A file without a name, mapped read-only. It can be pickled only for a starting worker."""

    def __init__(self, file: IO[bytes], token: str) -> None:
        weakref.finalize(self, file.close)
        self.file = file
        self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.used_bytes = 0
        self._token = token
        _segments_by_token[token] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _receive_segment, (self._token, descriptor_for_worker(self.file.fileno()))


def _receive_segment(token: str, passed_descriptor: Any) -> Segment:
    segment = _segments_by_token.get(token)
    if segment is None:
        descriptor = passed_descriptor.detach()
        os.set_inheritable(descriptor, False)
        segment = Segment(os.fdopen(descriptor, "rb", buffering=0), token)
        _received_segments.append(segment)
    return segment


def write_shared(chunks: Iterable[bytes | bytearray | memoryview]) -> tuple[Segment, int]:
    """Put these bytes into shared memory, and return where they start."""
    own_segment_bytes = max(_OWN_SEGMENT_BYTES, _total_used_bytes() // _OWN_SEGMENT_FRACTION)
    remaining = iter(chunks)
    head = bytearray()
    for chunk in remaining:
        head += chunk
        if len(head) >= own_segment_bytes:
            break
    else:
        return _common_segment().append(head, capacity=4 * own_segment_bytes)
    file = nameless_file("lazyres.share")
    try:
        file.write(head)
        del head  # it may be gigabytes, and the rest is still to be made
        file.writelines(remaining)
        file.flush()
    except BaseException:
        file.close()
        raise
    segment = Segment(file, uuid.uuid4().hex)
    segment.used_bytes = len(segment.memory)
    return segment, 0


def _total_used_bytes() -> int:
    # `valuerefs` makes a copy, so another thread may add a segment meanwhile.
    segments = [reference() for reference in _segments_by_token.valuerefs()]
    return sum(segment.used_bytes for segment in segments if segment is not None)


class _CommonSegment:
    """The segment that small containers are packed into. It ends with the last of them."""

    def __init__(self) -> None:
        self._current: Callable[[], Segment | None] = lambda: None

    def append(self, data: bytearray, capacity: int) -> tuple[Segment, int]:
        """Return where `data` starts. If it does not fit, a segment of `capacity` is begun."""
        with current_process().lock:
            segment = self._current()
            if segment is None or segment.used_bytes + len(data) > len(segment.memory):
                file = nameless_file("lazyres.share")
                file.truncate(capacity)  # it takes memory only where it is written
                segment = Segment(file, uuid.uuid4().hex)
                self._current = weakref.ref(segment)
            start = segment.used_bytes
            padding = -len(data) % 8
            segment.used_bytes += len(data) + padding
            # By position: workers share the file's offset, and on Windows mapping moves it.
            written = 0
            while piece := bytes(data[written : written + _CHUNK_BYTES]):
                written += pwrite(segment.file.fileno(), piece, start + written)
        return segment, start


@process_local
def _common_segment() -> _CommonSegment:
    """Each process has its own, since a forked child must not fill its parent's."""
    return _CommonSegment()
