"""`share`: a list, tuple or dict that is in memory once, however many workers read it.

Even reading a Python object writes its reference count, so a forked worker comes to copy every page
of a list of rows. Here the rows are pickles in shared memory, and each lookup loads one.
"""

from __future__ import annotations

import array
import bisect
import collections
import copy
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from sys import _getframe
from typing import Any, SupportsIndex, TypeVar, overload
from zlib import crc32

import numpy as np

from lazyres._formats.dicts.keys import canonical
from lazyres._formats.dicts.mapping import (
    HUGE_BYTES,
    ReadOnlyMapping,
    check_lookup,
    checked_loop,
    harmless_at,
)
from lazyres._formats.shared_rows import (
    Nested,
    Rows,
    Segment,
    SharedContainer,
    write_rows,
    write_shared,
)
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._stored import stored

K = TypeVar("K")
T = TypeVar("T")

# A dict with no more keys than this is a row or a document, and not a table. Its keys stay in an
# ordinary dict, which is quicker.
_FEW_KEYS = 64


@overload
def share(container: Mapping[K, T]) -> Mapping[K, T]: ...
@overload
def share(container: Sequence[T]) -> Sequence[T]: ...
def share(container: Any) -> Any:
    """A read-only copy of a list, tuple or dict that is in memory once for all workers.

        self.coco = lazyres.share(json.load(file))
        row = self.coco["annotations"][i]

    Large containers inside it are shared in turn, so that lookup loads one row. Each lookup gives
    a new copy of the row. Editing it only to drop it, as `rows[0]["label"] = 1` does, raises.
    """
    if isinstance(container, _WholeOrPart):
        return container._as_whole()
    if not isinstance(container, list | tuple | dict):
        raise TypeError(
            f"share takes a list, tuple or dict, not a {type(container).__name__}. Convert it "
            'first: list(rows), or frame.to_dict("records"). An array or tensor of numbers needs '
            "no sharing."
        )
    return share_again(container, is_whole=True)


@stored
def share_again(container: Any, is_whole: bool) -> SharedContainer:
    """Share an ordinary container. An ordinary pickle of a shared one loads by this call."""
    shared = _Sharing().share(container)
    shared._is_whole = is_whole
    return shared


class _WholeOrPart(SharedContainer):
    """How a shared container is copied and pickled."""

    #: True if `share` returned it, and False for a part that a lookup or a slice gave.
    _is_whole = False

    def __copy__(self) -> _WholeOrPart:
        return self  # nothing can change it

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        if self._is_whole:
            return self  # a copy of a dataset must not cost the memory again
        # Code that copies a row goes on to edit it, and `row["boxes"][0]["x"] = 0` would be lost
        # if the list were still shared.
        return copy.deepcopy(self.unshared(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if is_pickling_for_worker():
            return super().__reduce_ex__(protocol)
        return share_again, (self.unshared(), self._is_whole)

    def _as_whole(self) -> _WholeOrPart:
        """Return a whole container on the same memory."""
        if self._is_whole:
            return self
        whole = object.__new__(type(self))
        vars(whole).update(vars(self), _is_whole=True)
        return whole


class SharedSequence(_WholeOrPart, Sequence[Any]):
    """A shared list or tuple, or a large slice of one."""

    def __init__(self, rows: Rows, positions: range, is_tuple: bool) -> None:
        self._rows = rows
        self._positions = positions
        self._is_tuple = is_tuple
        #: The indices below this are their own positions. Indexing a range is a tenth of a lookup.
        self._direct_count = len(positions) if positions == range(len(positions)) else 0

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and 0 <= index < self._direct_count:
            row = self._rows.load(index)
        else:
            row = self._look_up_slowly(index)
        caller = _getframe(1)
        if harmless_at(caller.f_lasti) is not caller.f_code:
            check_lookup(caller, row)
        return row

    def __iter__(self) -> Iterator[Any]:
        return checked_loop(map(self._rows.load, self._positions))

    def __reversed__(self) -> Iterator[Any]:
        return checked_loop(map(self._rows.load, reversed(self._positions)))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SharedSequence):
            other_is_tuple = other._is_tuple
        elif isinstance(other, list | tuple):
            other_is_tuple = isinstance(other, tuple)
        else:
            return NotImplemented
        if other_is_tuple != self._is_tuple:
            return NotImplemented
        if other is self:
            return True
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        kind = "tuple" if self._is_tuple else "list"
        return f"<shared {kind} of {len(self)} items>"

    def unshared(self) -> Sequence[Any]:
        return tuple(self) if self._is_tuple else list(self)

    def _look_up_slowly(self, index: Any) -> Any:
        try:
            selected = self._positions[index]
        except IndexError:
            raise IndexError(f"{self!r} has no index {index}.") from None
        except TypeError:
            raise TypeError(f"{self!r} takes an integer or a slice, not {index!r:.60}.") from None
        if type(selected) is int:
            return self._rows.load(selected)
        part = SharedSequence(self._rows, selected, self._is_tuple)
        # `rows[:n]` may be a whole training set, which must stay shared.
        return part if self._rows.are_large(selected) else part.unshared()


class SharedMapping(_WholeOrPart, ReadOnlyMapping):
    """A shared dict."""

    def __init__(
        self,
        positions: dict[Any, int] | _SharedKeys,
        rows: Rows,
        default_factory: Callable[[], object] | None,
    ) -> None:
        super().__init__()
        self._positions = positions
        self._rows = rows
        self._default_factory = default_factory

    def __len__(self) -> int:
        return self._rows.count

    def __getitem__(self, key: Any) -> Any:
        position = self._positions.get(key)
        if position is not None:
            if self._rows.size(position) >= HUGE_BYTES:
                self._count_huge_lookup(position, self._rows.size(position), self._rows.total_size)
            row = self._rows.load(position)
        elif self._default_factory is not None:
            row = self._default_factory()
        else:
            raise KeyError(key)
        caller = _getframe(1)
        if harmless_at(caller.f_lasti) is not caller.f_code:
            check_lookup(caller, row)
        return row

    def get(self, key: Any, default: Any = None) -> Any:
        position = self._positions.get(key)
        if position is None:
            return default
        row = self._rows.load(position)
        caller = _getframe(1)
        if harmless_at(caller.f_lasti) is not caller.f_code:
            check_lookup(caller, row)
        return row

    def __contains__(self, key: object) -> bool:
        return self._positions.get(key) is not None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._positions)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._positions)

    def __eq__(self, other: object) -> bool:
        # The inherited method would load both mappings into memory.
        if not isinstance(other, Mapping):
            return NotImplemented
        if other is self:
            return True
        if len(self) != len(other):
            return False
        return all(key in other and value == other[key] for key, value in self.items())

    def __repr__(self) -> str:
        return f"<shared dict of {len(self)} items>"

    def unshared(self) -> dict[Any, Any]:
        if self._default_factory is None:
            return dict(self.items())
        return collections.defaultdict(self._default_factory, self.items())

    def _values(self) -> Iterator[Any]:
        return map(self._rows.load, range(len(self)))

    def _huge_warning(self, entry: Hashable, size: int) -> str:
        return (
            f"Each lookup of item {entry} of a shared container copies all its "
            f"{size / 1e6:,.0f} MB. Keep a large array or object outside lazyres.share."
        )


class _SharedKeys:
    """The position of each key of a large dict, in shared memory.

    From `start` the segment has the sorted CRCs of the keys' canonical bytes, and then the position
    that belongs to each CRC.
    """

    def __init__(self, keys: Rows, segment: Segment, start: int) -> None:
        self._keys = keys
        self._segment = segment
        self._start = start
        table = memoryview(segment.memory)[start : start + 8 * keys.count].cast("I")
        self._crcs = table[: keys.count]
        self._positions = table[keys.count :]

    def __reduce__(self) -> tuple[object, ...]:
        return _SharedKeys, (self._keys, self._segment, self._start)

    def get(self, key: object) -> int | None:
        index_key = canonical(key)
        if index_key is None:
            return self._find_custom(key)
        crcs = self._crcs
        crc = crc32(index_key)
        at = bisect.bisect_left(crcs, crc)
        while at < len(crcs) and crcs[at] == crc:
            position = self._positions[at]
            if self._keys.load(position) == key:
                return position
            at += 1
        return None

    def __iter__(self) -> Iterator[object]:
        return map(self._keys.load, range(self._keys.count))

    def __reversed__(self) -> Iterator[object]:
        return map(self._keys.load, reversed(range(self._keys.count)))

    def _find_custom(self, key: object) -> int | None:
        """A key with an equality of its own may equal any key, so all are tried."""
        key_hash = hash(key)
        for position, candidate in enumerate(self):
            if hash(candidate) == key_hash and candidate == key:
                return position
        return None


class _Sharing:
    """One call of `share`. A large container that many rows refer to is stored once."""

    def __init__(self) -> None:
        #: By id, the containers met so far. Holding them keeps their ids from being used again.
        self._originals: dict[int, object] = {}
        #: By the same ids, the copies that are finished.
        self._copies: dict[int, _WholeOrPart] = {}

    def share(self, container: Any) -> _WholeOrPart:
        if isinstance(container, _WholeOrPart):
            return container
        if id(container) not in self._originals:
            self._originals[id(container)] = container
            self._copies[id(container)] = self._copy(container)
        if id(container) not in self._copies:
            raise ValueError(
                f"A {type(container).__name__} that contains itself cannot be shared. "
                "Let its rows refer to each other by index or key."
            )
        return self._copies[id(container)]

    def _copy(self, container: Any) -> _WholeOrPart:
        # The items of a table are rows. Those of a dict with few keys are a document's sections.
        is_table = not isinstance(container, dict) or len(container) > _FEW_KEYS

        def nest(item: Any) -> Nested:
            is_row = is_table and type(item) in (dict, tuple) and len(item) <= _FEW_KEYS
            return Nested(self.share(item), is_row)

        if not isinstance(container, dict):
            rows = write_rows(container, nest)
            return SharedSequence(rows, range(rows.count), isinstance(container, tuple))
        default_factory = _default_factory(container)
        # Each value is looked up, since a subclass may give others than those that it stores.
        rows = write_rows(map(container.__getitem__, container), nest)
        return SharedMapping(_key_positions(container), rows, default_factory)


def _default_factory(container: dict[Any, Any]) -> Callable[[], object] | None:
    if isinstance(container, collections.Counter):
        return int
    if hasattr(container, "__missing__") and type(container) is not collections.defaultdict:
        raise TypeError(
            f"share cannot keep the __missing__ of a {type(container).__name__}. Give it "
            "dict(container), and handle missing keys where you look them up."
        )
    return getattr(container, "default_factory", None)


def _key_positions(container: dict[Any, Any]) -> dict[Any, int] | _SharedKeys:
    shared = _share_keys(container)
    if shared is not None:
        return shared
    return {key: position for position, key in enumerate(container)}


def _share_keys(container: dict[Any, Any]) -> _SharedKeys | None:
    """Return None if the keys are few, or if one is a custom key, which only a real dict finds."""
    if len(container) <= _FEW_KEYS:
        return None
    crcs = array.array("I")
    for index_key in map(canonical, container):
        if index_key is None:
            return None
        crcs.append(crc32(index_key))
    unsorted = np.frombuffer(crcs, np.uint32)
    positions = unsorted.argsort().astype(np.uint32)
    segment, start = write_shared([unsorted[positions].tobytes(), positions.tobytes()])
    return _SharedKeys(write_rows(container), segment, start)
