"""The items of a shared container: their pickles one after another, and then a table of offsets.

Values are pickled as for a converted dict. But this is memory, which needs no checksums, and that
file's 56 bytes for each entry would be more than many a row.

Memory that workers share: files without a name, which end with the last process that has them.

Each file costs descriptors, and a forkserver passes at most 256 to a worker. So only what is large
gets a file of its own, and the rest is packed into common ones. Nothing in a file is ever
overwritten, because a worker may still read what its parent has dropped.
"""

from __future__ import annotations

import array
import collections
import copy
import mmap
import os
import sys
import tempfile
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
from lazyres._runtime.errors import ResourceError, add_note, warn_once
from lazyres._runtime.scopes import current_process

# "Large" is this many bytes, or this part of all that is shared. 100 GB then take some 130 files.
_LARGE_BYTES, _LARGE_PART = 4 << 20, 16

_segments: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()
# A worker can take each descriptor only once, so it keeps them for later pickles.
_received: list[Segment] = []


class Segment:
    """One such file, mapped read-only. It can be pickled only for a worker that is starting."""

    def __init__(self, file: IO[bytes], token: str) -> None:
        self.file, self._token = file, token
        weakref.finalize(self, file.close)
        self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        #: How much of it is filled.
        self.end = 0
        _segments[token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._token, descriptor_for_worker(self.file.fileno()))


def _receive(token: str, descriptor: Any) -> Segment:
    if (segment := _segments.get(token)) is None:
        number = descriptor.detach()
        os.set_inheritable(number, False)
        _received.append(segment := Segment(os.fdopen(number, "rb", buffering=0), token))
    return segment


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # memory that does not count against the size of /dev/shm
        return open(os.memfd_create("lazyres.share"), "r+b")
    return tempfile.TemporaryFile()


def store(chunks: Iterable[bytes | bytearray | memoryview]) -> tuple[Segment, int]:
    """Put these bytes into shared memory, and return where they start."""
    shared = sum(segment.end for ref in _segments.valuerefs() if (segment := ref()))
    large = max(_LARGE_BYTES, shared // _LARGE_PART)
    chunks, head = iter(chunks), bytearray()
    for chunk in chunks:
        head += chunk
        if len(head) >= large:
            break
    else:
        return _pack(head, 4 * large)
    file = _nameless_file()
    try:
        file.write(head)
        del head
        file.writelines(chunks)
        file.flush()
    except BaseException:
        file.close()
        raise
    segment = Segment(file, uuid.uuid4().hex)
    segment.end = len(segment.memory)
    return segment, 0


def _pack(data: bytearray, capacity: int) -> tuple[Segment, int]:
    process = current_process()  # a forked child must not fill its parent's file
    with process.lock:
        segment = process.shared[Segment]() if Segment in process.shared else None
        if segment is None or segment.end + len(data) > len(segment.memory):
            file = _nameless_file()
            file.truncate(capacity)  # it takes memory only where it is written
            segment = Segment(file, uuid.uuid4().hex)
            process.shared[Segment] = weakref.ref(segment)
        start, written = segment.end, 0
        segment.end += len(data) + -len(data) % 8
        # By position: workers share the file's offset, and on Windows they move it as they map it.
        while piece := bytes(data[written : written + _LARGE_BYTES]):
            written += pwrite(segment.file.fileno(), piece, start + written)
    return segment, start


#: A container whose pickle has this many bytes is shared in turn.
LARGE = 1 << 16

# A record's first byte is PICKLED, or NESTED, or else the number of a header: the keys of a dict,
# which are kept once for all rows. The rest of such a record is a pickle of the dict's values.
_NESTED = 0xFF
_HEADER_KEYS, _TEXT = 256, {str}
_CHUNK = 1 << 20
# Inside a container only these are shared in turn. A subclass would lose its attributes.
_PLAIN = frozenset([list, tuple, dict, collections.OrderedDict, collections.defaultdict])
_HUGE_BYTES, _HUGE_LOOKUPS = 1 << 20, 3

_definitions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _definition(token: int) -> Any:
    return _definitions[token]


class Shared(ReachesWorkers):
    """What `share` returns, or a part of that."""

    #: Whether `share` returned it, and not a lookup or a slice.
    _is_whole = False

    def _unshared(self) -> Any:
        """An ordinary container with the same items."""
        raise NotImplementedError

    def __copy__(self) -> Shared:
        return self  # nothing can change it

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # A copy of a dataset must not cost the memory again. But code that copies a row goes on to
        # edit it, and `row["boxes"][0]["x"] = 0` would be lost if the list were still shared.
        return self if self._is_whole else copy.deepcopy(self._unshared(), memo)


class Nested(NamedTuple):
    """A large container among the items."""

    shared: Shared
    #: A row, such as {"image": ..., "label": ...}, is an ordinary dict whatever its size.
    is_row: bool

    def load(self) -> Any:
        return self.shared._unshared() if self.is_row else self.shared


class Rows:
    """Items by position, from 0."""

    def __init__(
        self,
        segment: Segment,
        start: int,
        table: tuple[int, int, Literal["I", "Q"]],
        headers: list[tuple[str, ...]],
        nested: dict[int, Nested],
        definitions: dict[int, Any],
    ) -> None:
        # `definitions` has the lambdas, local classes and classes of `__main__` that records name.
        # As part of this object's pickle they reach a spawned worker as a list's items would.
        _definitions.update(definitions)
        self._arguments = segment, start, table, headers, nested, definitions
        self._memory, self._start = segment.memory, start
        self._headers, self._nested = headers, nested
        begin, end, code = table
        self._offsets = memoryview(segment.memory)[start + begin : start + end].cast(code)
        self._ends = self._offsets[1:]
        self._huge_lookups: dict[int, int] = {}
        self.count = len(self._offsets) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, self._arguments

    def load(self, position: int) -> Any:
        start = self._start
        if start:
            record = self._memory[start + self._offsets[position] : start + self._ends[position]]
        else:  # a large container has its own memory, and the sums would be a twentieth of a lookup
            record = self._memory[self._offsets[position] : self._ends[position]]
        try:
            if (first := record[0]) == PICKLED:
                return loads(record)
            if first == _NESTED:
                return self._nested[position].load()
            return dict(zip(self._headers[first], loads(record[1:])))  # noqa: B905 (slower)
        except Exception as error:
            # Not the error itself: a KeyError or IndexError would pass for a missing item.
            raise ResourceError(
                f"Cannot unpickle item {position} of a shared container: {type(error).__name__}: "
                f"{error}. Its classes must be importable in this process."
            ) from error

    def warn_if_huge(self, position: int) -> None:
        # As in {"names": [...], "features": array}. Among many large samples none stands out.
        size = self._ends[position] - self._offsets[position]
        if size >= _HUGE_BYTES and size >= self._offsets[-1] // 20:
            lookups = self._huge_lookups[position] = self._huge_lookups.get(position, 0) + 1
            if lookups == _HUGE_LOOKUPS:
                warn_once(
                    f"Each lookup of item {position} of a shared container copies all its "
                    f"{size / 1e6:,.0f} MB. Keep a large array or object outside lazyres.share."
                )

    def are_large(self, positions: range) -> bool:
        """Whether these items take about `LARGE` bytes or more."""
        low, high = sorted((positions[0], positions[-1])) if positions else (0, -1)
        return self._offsets[high + 1] - self._offsets[low] >= LARGE * abs(positions.step)


def write_rows(items: Iterable[Any], nest: Callable[[Any], Nested] | None = None) -> Rows:
    """Store the items. A large container among them is replaced by what `nest` makes of it."""
    writer = _Writer(nest)
    segment, start = store(writer.chunks(items))
    return Rows(segment, start, writer.table, [*writer.headers], writer.nested, writer.definitions)


class _TooLarge(Exception):
    pass


class _Output:
    """Takes one item's pickle. A container's ends as soon as it is large, and not after 300 MB."""

    def start(self, is_container: bool) -> None:
        self.pieces: list[Any] = []
        self._room = LARGE if is_container else sys.maxsize

    def write(self, piece: Any) -> None:
        self._room -= len(piece) if type(piece) is bytes else memoryview(piece).nbytes
        if self._room <= 0:
            raise _TooLarge
        self.pieces.append(piece)


class _Writer(values.Pickler):
    table: tuple[int, int, Literal["I", "Q"]]

    def __init__(self, nest: Callable[[Any], Nested] | None) -> None:
        self._output, self._nest = _Output(), nest
        self.headers: dict[tuple[str, ...], int] = {}
        self.nested: dict[int, Nested] = {}
        self.definitions: dict[int, Any] = {}
        super().__init__(self._output, values.PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            is_local = "<" in value.__qualname__
            if is_local or value.__module__ == "__main__":
                self.definitions[token := os.getpid() << 64 | id(value)] = value
            return (_definition, (token,)) if is_local else NotImplemented
        if issubclass(type(value), Shared):  # or each lookup of the row would share it anew
            return copy.copy, (value._unshared(),)
        return super().reducer_override(value)

    def chunks(self, items: Iterable[Any]) -> Iterator[bytearray | memoryview]:
        offsets, chunk, written = array.array("Q", [0]), bytearray(), 0
        for position, item in enumerate(items):
            try:
                chunk += self._record(position, item)
            except Exception as error:
                add_note(error, f"while sharing item {position}, a {type(item).__name__}")
                raise
            offsets.append(written + len(chunk))
            if len(chunk) >= _CHUNK:
                written += len(chunk)
                yield chunk
                chunk = bytearray()
        chunk += bytes(-offsets[-1] % 8)
        yield chunk
        code: Literal["I", "Q"] = "I" if offsets[-1] < 1 << 32 else "Q"
        table = memoryview(array.array(code, iter(offsets))).cast("B")
        self.table = written + len(chunk), written + len(chunk) + len(table), code
        yield table

    def _record(self, position: int, item: Any) -> bytes:
        kind, nest = type(item), self._nest
        if not (nest and issubclass(kind, Shared)):
            header = self._header(item) if kind is dict else None
            value = item if header is None else tuple(item.values())
            try:
                pickled = self._dumps(value, bool(nest) and kind in _PLAIN)
                return pickled if header is None else b"%c%b" % (header, pickled)
            except _TooLarge:
                pass
        assert nest
        self.nested[position] = nest(item)
        return bytes([_NESTED])

    def _dumps(self, value: Any, is_container: bool) -> bytes:
        self.memo = {}  # `clear_memo` would keep the table of the largest row, and wipe all of it
        self._output.start(is_container)
        self.dump(value)
        return values.without_frame(b"".join(self._output.pieces))

    def _header(self, row: dict[Any, Any]) -> int | None:
        keys = tuple(row)
        # Only of text: the key 1 equals True and 1.0, and a row must get back the one that it had.
        if len(keys) > _HEADER_KEYS or not _TEXT.issuperset(map(type, keys)):
            return None
        if (number := self.headers.get(keys)) is None and len(self.headers) < PICKLED:
            number = self.headers[keys] = len(self.headers)
        return number
