"""Lists, tuples and dicts that open a handle when it is taken out, and no sooner."""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, ItemsView, Iterable, Iterator, ValuesView
from typing import Any

from lazyres.core.worker import stamp
from lazyres.retrofit.links import Derived, Link, Linked, link_of, resolve

# Up to this length a tuple is put together at each read, so that it is a plain one.
_SHORT_TUPLE = 8

_iterate: Callable[[Any], Iterator[Any]] = iter
_list_item: Callable[[Any, Any], Any] = list.__getitem__


class _Sequence(Linked):
    __slots__ = ()
    plain: Any

    def stored_values(self) -> Iterator[Any]:
        return _iterate(self.plain.__iter__(self))

    def __getitem__(self, index: Any) -> Any:
        item = self.plain.__getitem__(self, index)
        return self._like(item) if type(index) is slice else resolve(item)

    def _like(self, items: Any) -> Any:
        kind: Any = type(self)
        return items if items is NotImplemented else kind(items)

    def __iter__(self) -> Iterator[Any]:
        return map(resolve, self.stored_values())

    def __reversed__(self) -> Iterator[Any]:
        return map(resolve, reversed(list(self.stored_values())))

    def __contains__(self, value: object) -> bool:
        return value in iter(self)

    def __eq__(self, other: object) -> bool:
        return bool(self.plain(self) == other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> Any:
        return self._like(self.plain.__add__(self, other))

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, self.plain):
            return NotImplemented
        return self._like(self.plain.__add__(other, self))

    def __mul__(self, times: Any) -> Any:
        return self._like(self.plain.__mul__(self, times))

    __rmul__ = __mul__

    def index(self, *args: Any) -> int:
        return list(self).index(*args)

    def count(self, value: Any) -> int:
        return list(self).count(value)


class LinkedTuple(_Sequence, tuple[Any, ...]):
    __slots__ = ()
    plain = tuple

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (tuple(self.stored_values()),)


class LinkedList(_Sequence, list[Any]):
    __slots__ = ()
    plain = list

    def __getitem__(self, index: Any) -> Any:
        item = _list_item(self, index)
        try:  # `resolve`, spelled out: every sample of a sharded dataset comes through here
            if type(item) is Link and (cell := item.cell).stamp == stamp.value:
                return cell.value
        except AttributeError:
            pass
        return LinkedList(item) if type(index) is slice else resolve(item)

    def __setitem__(self, index: Any, value: Any) -> None:
        # A shuffle takes handles out and puts them back.
        list.__setitem__(self, index, link_of(value) or value)

    def pop(self, index: Any = -1) -> Any:
        return resolve(list.pop(self, index))

    def remove(self, value: Any) -> None:
        del self[self.index(value)]

    def copy(self) -> LinkedList:
        return LinkedList(self.stored_values())

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        by = key or (lambda value: value)
        list.sort(self, key=lambda item: by(resolve(item)), reverse=reverse)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (), None, self.stored_values()


class _Mapping(Linked):
    __slots__ = ()
    plain: Any

    def stored_values(self) -> Iterator[Any]:
        return _iterate(self.plain.values(self))

    def __getitem__(self, key: Any) -> Any:
        return resolve(self.plain.__getitem__(self, key))

    # While this one is inherited, `dict(self)` and `**self` read the stored values directly.
    def __iter__(self) -> Iterator[Any]:
        return _iterate(self.plain.__iter__(self))

    def get(self, key: Any, default: Any = None) -> Any:
        return resolve(self.plain.get(self, key, default))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return resolve(self.plain.setdefault(self, key, default))

    def pop(self, *args: Any, **kwargs: Any) -> Any:
        return resolve(self.plain.pop(self, *args, **kwargs))

    def popitem(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        key, item = self.plain.popitem(self, *args, **kwargs)
        return key, resolve(item)

    def values(self: Any) -> Any:
        return ValuesView(self)

    def items(self: Any) -> Any:
        return ItemsView(self)

    def copy(self) -> Any:
        return with_values(self, self.stored_values())

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged |= other
        return merged

    def __eq__(self: Any, other: object) -> bool:
        return dict(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), _arguments(self), None, None, iter(self.plain.items(self))


class LinkedDict(_Mapping, dict[Any, Any]):
    plain = dict


class LinkedOrderedDict(_Mapping, OrderedDict[Any, Any]):
    plain = OrderedDict


class LinkedDefaultDict(_Mapping, defaultdict[Any, Any]):
    plain = defaultdict


_LINKED: dict[type, Any] = {
    kind.plain: kind
    for kind in (LinkedTuple, LinkedList, LinkedDict, LinkedOrderedDict, LinkedDefaultDict)
}


def _arguments(mapping: Any) -> tuple[Any, ...]:
    return (mapping.default_factory,) if isinstance(mapping, defaultdict) else ()


def can_rebuild(kind: type) -> bool:
    is_record = issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
    return is_record or kind in _LINKED or issubclass(kind, Linked)


def stored_values(container: Any) -> Iterator[Any]:
    """A container's values as they are stored, without running any code of its class."""
    kind: Any = next(base for base in type(container).__mro__ if _is_builtin(base))
    return _iterate(kind.values(container) if issubclass(kind, dict) else kind.__iter__(container))


def _is_builtin(kind: type) -> bool:
    return kind in _LINKED or kind.__name__ in ("set", "frozenset", "deque")


def with_values(container: Any, values: Iterable[Any]) -> Any:
    """What to store in the place of a container like this one that has these values."""
    values = list(values)
    kind: Any = container.plain if issubclass(type(container), Linked) else type(container)
    if not {Link, Derived}.isdisjoint(map(type, values)):
        if issubclass(kind, tuple) and (kind is not tuple or len(values) <= _SHORT_TUPLE):
            return Derived(_as_tuple, kind, *values)
        kind = _LINKED[kind]
    if issubclass(kind, dict):
        mapping = kind(*_arguments(container))
        mapping.update(zip(container, values, strict=True))
        return mapping
    return tuple.__new__(kind, values) if issubclass(kind, tuple) else kind(values)


def _as_tuple(kind: Any, *values: Any) -> Any:
    return tuple.__new__(kind, values)


def unopened_twin(item: Any, memo: dict[int, Any]) -> Any:
    """`item` with new links in the place of its own, for a shallow copy of its owner."""
    if id(item) not in memo:
        if type(item) is Derived or (type(item) is Link and not item.aliased):
            kind, args, *state = item.__reduce__()
            twins = [unopened_twin(arg, memo) for arg in args]
            if kind is Derived and all(map(operator.is_, twins, args)):
                return item
            memo[id(item)] = kind(*twins)
            vars(memo[id(item)]).update(*state)
        elif issubclass(type(item), Linked):
            values = [unopened_twin(value, memo) for value in item.stored_values()]
            is_same = all(map(operator.is_, values, item.stored_values()))
            memo[id(item)] = item if is_same else with_values(item, values)
    return memo.get(id(item), item)
