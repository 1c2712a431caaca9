"""`share`: a list, tuple or dict that is in memory once, however many workers read it.

Even reading a Python object writes its reference count, so a forked worker comes to copy every page
of a list of rows. Here the rows are pickles in shared memory, and each lookup loads one.
"""

from __future__ import annotations

import bisect
import collections
import operator
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from sys import _getframe
from typing import Any, SupportsIndex, TypeVar, overload
from zlib import crc32

import numpy as np

from lazyres._fields.values import ReachesWorkers
from lazyres._formats.dicts.edits import check_lookup, checked_loop, harmless_at
from lazyres._formats.dicts.keys import canonical
from lazyres._formats.shared_rows import Nested, Rows, Segment, Shared, store, write_rows
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._stored import stored

K = TypeVar("K")
T = TypeVar("T")

# Up to this many keys stay in an ordinary dict, which is quicker.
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
    if not isinstance(container, list | tuple | dict | Shared):
        raise TypeError(
            f"share takes a list, tuple or dict, not a {type(container).__name__}. Convert it "
            'first: list(rows), or frame.to_dict("records"). An array or tensor of numbers needs '
            "no sharing."
        )
    if not isinstance(container, Shared):
        return share_again(container, True)
    if not container._is_whole:  # a part, which stays where it is in memory
        part, container = container, object.__new__(type(container))
        vars(container).update(vars(part), _is_whole=True)
    return container


@stored
def share_again(container: Any, is_whole: bool) -> Shared:
    shared = _Sharing().share(container)
    shared._is_whole = is_whole
    return shared


class _Sharing:
    """One call of `share`. A large container that many rows refer to is stored once."""

    def __init__(self) -> None:
        # By id: the container, which keeps that id its own, and its copy once that is finished.
        self._met: dict[int, tuple[Any, Shared | None]] = {}

    def share(self, container: Any) -> Shared:
        if isinstance(container, Shared):
            return container
        if id(container) not in self._met:
            self._met[id(container)] = container, None
            self._met[id(container)] = container, self._copy(container)
        if (shared := self._met[id(container)][1]) is None:
            raise ValueError(
                f"A {type(container).__name__} that contains itself cannot be shared. "
                "Let its rows refer to each other by index or key."
            )
        return shared

    def _copy(self, container: Any) -> Shared:
        # A dict with few keys is a document's sections. Any other container is a table of rows.
        is_table = not isinstance(container, dict) or len(container) > _FEW_KEYS

        def nest(item: Any) -> Nested:
            is_row = is_table and type(item) in (dict, tuple) and len(item) <= _FEW_KEYS
            return Nested(self.share(item), is_row)

        if not isinstance(container, dict):
            rows = write_rows(container, nest)
            return SharedSequence(rows, range(rows.count), isinstance(container, tuple))
        rows = write_rows(map(container.__getitem__, container), nest)
        default = getattr(container, "default_factory", None)
        if isinstance(container, collections.Counter):
            default = int
        elif hasattr(container, "__missing__") and type(container) is not collections.defaultdict:
            raise TypeError(
                f"share cannot keep the __missing__ of a {type(container).__name__}. Give it "
                "dict(container), and handle missing keys where you look them up."
            )
        return SharedMapping(_positions(container), rows, default)


class _Container(Shared):
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if is_pickling_for_worker():
            return super().__reduce_ex__(protocol)
        return share_again, (self._unshared(), self._is_whole)


class SharedSequence(_Container, Sequence[Any]):
    """A shared list or tuple, or a large slice of one."""

    def __init__(self, rows: Rows, positions: range, is_tuple: bool) -> None:
        self._rows, self._positions, self._is_tuple = rows, positions, is_tuple
        #: How many indices are their own positions. Indexing a range is a tenth of a lookup.
        self._direct_count = len(positions) if positions == range(len(positions)) else 0

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and 0 <= index < self._direct_count:
            row = self._rows.load(index)
        else:
            row = self._look_up(index)
        caller = _getframe(1)
        if harmless_at(caller.f_lasti) is not caller.f_code:
            check_lookup(caller, row)
        return row

    def _look_up(self, index: Any) -> Any:
        try:
            position = self._positions[index]
        except IndexError:
            raise IndexError(f"{self!r} has no index {index}.") from None
        except TypeError:
            raise TypeError(f"{self!r} takes an integer or a slice, not {index!r:.60}.") from None
        if type(position) is int:
            return self._rows.load(position)
        # `rows[:n]` may be a whole training set, which must stay shared.
        part = SharedSequence(self._rows, position, self._is_tuple)
        return part if self._rows.are_large(position) else part._unshared()

    def __iter__(self) -> Iterator[Any]:
        return checked_loop(map(self._rows.load, self._positions))

    def __reversed__(self) -> Iterator[Any]:
        return checked_loop(map(self._rows.load, reversed(self._positions)))

    def __eq__(self, other: Any) -> bool:
        is_tuple = other._is_tuple if type(other) is SharedSequence else isinstance(other, tuple)
        if not isinstance(other, list | tuple | SharedSequence) or is_tuple != self._is_tuple:
            return NotImplemented
        return other is self or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        return f"<shared {'tuple' if self._is_tuple else 'list'} of {len(self)} items>"

    def _unshared(self) -> Any:
        return tuple(self) if self._is_tuple else list(self)


class SharedMapping(_Container, Mapping[Any, Any]):
    """A shared dict."""

    def __init__(
        self, positions: dict[Any, int] | _KeyIndex, rows: Rows, default: Callable[[], Any] | None
    ) -> None:
        self._positions, self._rows, self._default = positions, rows, default

    def __len__(self) -> int:
        return self._rows.count

    def __getitem__(self, key: Any) -> Any:
        if (position := self._positions.get(key)) is not None:
            self._rows.warn_if_huge(position)
            row = self._rows.load(position)
        elif self._default is None:
            raise KeyError(key)
        else:
            row = self._default()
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

    def values(self) -> ValuesView[Any]:
        return SharedValues(self)

    def items(self) -> ItemsView[Any, Any]:
        return SharedItems(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        same = (key in other and value == other[key] for key, value in self.items())
        return other is self or (len(self) == len(other) and all(same))

    def __repr__(self) -> str:
        return f"<shared dict of {len(self)} items>"

    def _unshared(self) -> Any:
        items = self.items()
        return collections.defaultdict(self._default, items) if self._default else dict(items)


@stored
class SharedValues(ReachesWorkers, ValuesView[Any]):
    _mapping: SharedMapping

    def __iter__(self) -> Iterator[Any]:
        return checked_loop(map(self._mapping._rows.load, range(len(self))))


@stored
class SharedItems(ReachesWorkers, ItemsView[Any, Any]):
    _mapping: SharedMapping

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping, self._mapping.values(), strict=True)


def _positions(container: dict[Any, Any]) -> dict[Any, int] | _KeyIndex:
    # A key with an equality of its own has no canonical bytes, and only a real dict can find it.
    if len(container) > _FEW_KEYS and all(map(canonical, container)):
        crcs = np.fromiter((crc32(canonical(key) or b"") for key in container), np.uint32)
        order = crcs.argsort().astype(np.uint32)
        segment, start = store([crcs[order].tobytes(), order.tobytes()])
        return _KeyIndex(write_rows(container), segment, start)
    return {key: position for position, key in enumerate(container)}


class _KeyIndex:
    """A dict's keys in shared memory, with the sorted CRCs of their canonical bytes."""

    def __init__(self, keys: Rows, segment: Segment, start: int) -> None:
        self._arguments, self._keys = (keys, segment, start), keys
        table = memoryview(segment.memory)[start : start + 8 * keys.count].cast("I")
        self._crcs, self._order = table[: keys.count], table[keys.count :]

    def __reduce__(self) -> tuple[Any, ...]:
        return _KeyIndex, self._arguments

    def get(self, key: object) -> int | None:
        if (index_key := canonical(key)) is None:
            wanted = hash(key)  # it may equal any key, so all are tried
            return next((i for i, k in enumerate(self) if hash(k) == wanted and k == key), None)
        crcs, crc = self._crcs, crc32(index_key)
        at = bisect.bisect_left(crcs, crc)
        while at < len(crcs) and crcs[at] == crc:
            if self._keys.load(self._order[at]) == key:
                return self._order[at]
            at += 1
        return None

    def __iter__(self) -> Iterator[Any]:
        return map(self._keys.load, range(self._keys.count))

    def __reversed__(self) -> Iterator[Any]:
        return map(self._keys.load, reversed(range(self._keys.count)))
