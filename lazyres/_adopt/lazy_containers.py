"""Lists, tuples and dicts that open a handle when it is taken out, and no sooner."""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any

from lazyres._adopt.placeholders import (
    PLACEHOLDERS,
    ComputedValue,
    LazyContainer,
    LazyHandle,
    lazy_handle_of,
    resolve,
)
from lazyres._objects import walk as objects
from lazyres._stored import stored

# Up to this length a tuple is put together at each read, so that it is a plain one.
_SHORT_TUPLE = 8


class _Sequence(LazyContainer):
    __slots__ = ()
    # The abstract classes' methods go through `[]` and iteration, and so see the real handles.
    __contains__: Any = Sequence.__contains__
    __reversed__: Any = Sequence.__reversed__
    index: Any = Sequence.index
    count: Any = Sequence.count

    def __getitem__(self, index: Any) -> Any:
        item = self.plain.__getitem__(self, index)
        if type(item) in PLACEHOLDERS:
            return item.value
        return self._like(item) if type(index) is slice else item

    def _like(self, items: Any) -> Any:
        kind: Any = type(self)
        return items if items is NotImplemented else kind(items)

    def __iter__(self) -> Iterator[Any]:
        return map(resolve, objects.values(self))

    def __eq__(self, other: object) -> bool:
        return bool(self.plain(self) == other)

    def __add__(self, other: Any) -> Any:
        return self._like(self.plain.__add__(self, other))

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, self.plain):
            return NotImplemented
        return self._like(self.plain.__add__(other, self))

    def __mul__(self, times: Any) -> Any:
        return self._like(self.plain.__mul__(self, times))

    __rmul__ = __mul__


@stored
class LazyTuple(_Sequence, tuple[Any, ...]):
    __slots__ = ()
    plain = tuple

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (tuple(objects.values(self)),)


@stored
class LazyList(_Sequence, list[Any]):
    __slots__ = ()
    plain = list
    remove: Any = MutableSequence.remove

    def __getitem__(self, index: Any) -> Any:
        item = list.__getitem__(self, index)  # by name: a sharded dataset does this for each sample
        return LazyList(item) if type(index) is slice else resolve(item)

    def __setitem__(self, index: Any, value: Any) -> None:
        # A shuffle takes handles out and puts them back.
        list.__setitem__(self, index, lazy_handle_of(value) or value)

    def pop(self, index: Any = -1) -> Any:
        return resolve(list.pop(self, index))

    def copy(self) -> LazyList:
        return LazyList(objects.values(self))

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        by = key or (lambda value: value)
        list.sort(self, key=lambda item: by(resolve(item)), reverse=reverse)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (), None, objects.values(self)


class _Mapping(LazyContainer):
    __slots__ = ()
    values: Any = Mapping.values
    items: Any = Mapping.items

    def __getitem__(self, key: Any) -> Any:
        return resolve(self.plain.__getitem__(self, key))

    # Without an `__iter__` of ours, `dict(self)` and `**self` would copy the placeholders.
    def __iter__(self) -> Any:
        return self.plain.__iter__(self)

    def get(self, key: Any, default: Any = None) -> Any:
        return resolve(self.plain.get(self, key, default))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return resolve(self.plain.setdefault(self, key, default))

    def pop(self, *args: Any, **kwargs: Any) -> Any:
        return resolve(self.plain.pop(self, *args, **kwargs))

    def popitem(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        key, item = self.plain.popitem(self, *args, **kwargs)
        return key, resolve(item)

    def copy(self) -> Any:
        return with_values(self, objects.values(self))

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged |= other
        return merged

    def __eq__(self: Any, other: object) -> bool:
        return dict(self) == other

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), _arguments(self), None, None, iter(self.plain.items(self))


@stored
class LazyDict(_Mapping, dict[Any, Any]):
    plain = dict


@stored
class LazyOrderedDict(_Mapping, OrderedDict[Any, Any]):
    plain = OrderedDict


@stored
class LazyDefaultDict(_Mapping, defaultdict[Any, Any]):
    plain = defaultdict


_LAZY: dict[type, Any] = {
    kind.plain: kind for kind in (LazyTuple, LazyList, LazyDict, LazyOrderedDict, LazyDefaultDict)
}


def _arguments(mapping: Any) -> tuple[Any, ...]:
    return (mapping.default_factory,) if isinstance(mapping, defaultdict) else ()


def can_rebuild(kind: type) -> bool:
    is_record = issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
    return is_record or kind in _LAZY or issubclass(kind, LazyContainer)


def with_values(container: Any, values: Iterable[Any]) -> Any:
    """What to store in the place of a container like this one that has these values."""
    values = list(values)
    kind: Any = container.plain if issubclass(type(container), LazyContainer) else type(container)
    if not set(PLACEHOLDERS).isdisjoint(map(type, values)):
        if issubclass(kind, tuple) and (kind is not tuple or len(values) <= _SHORT_TUPLE):
            return ComputedValue(make_tuple, kind, *values)
        kind = _LAZY[kind]
    if issubclass(kind, dict):
        mapping = kind(*_arguments(container))
        mapping.update(zip(container, values, strict=True))
        return mapping
    return tuple.__new__(kind, values) if issubclass(kind, tuple) else kind(values)


@stored
def make_tuple(kind: Any, *values: Any) -> Any:
    return tuple.__new__(kind, values)


def unopened_copy(item: Any, memo: dict[int, Any]) -> Any:
    """`item` with new placeholders in the place of its own, for a shallow copy of its owner."""
    if id(item) not in memo:
        if type(item) is LazyHandle and not item.aliased:
            memo[id(item)] = item.with_args(lambda arg: unopened_copy(arg, memo))
        elif type(item) is ComputedValue:
            args = [unopened_copy(arg, memo) for arg in item.args]
            is_same = all(map(operator.is_, args, item.args))
            memo[id(item)] = item if is_same else ComputedValue(item.function, *args)
        elif issubclass(type(item), LazyContainer):
            values = [unopened_copy(value, memo) for value in objects.values(item)]
            is_same = all(map(operator.is_, values, objects.values(item)))
            memo[id(item)] = item if is_same else with_values(item, values)
    return memo.get(id(item), item)
