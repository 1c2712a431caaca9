"""The places that store a placeholder and hand out its value: an attribute, and containers.

The containers derive from `list`, `tuple` and the dicts. They open a handle when it is taken out,
and no sooner.
"""

from __future__ import annotations

import inspect
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from types import MemberDescriptorType
from typing import Any

from lazyres._adopt.placeholders import (
    PLACEHOLDERS,
    ComputedValue,
    LazyContainer,
    LazyHandle,
    lazy_handle_of,
    lazy_handles_in,
    resolve,
)
from lazyres._fields.field import Field
from lazyres._fields.inherited import release_inherited_handles
from lazyres._fields.state import FieldState
from lazyres._objects import walk
from lazyres._os.private.python import can_subclass
from lazyres._stored import stored

_MISSING: Any = NotImplemented  # a sentinel that is still itself after a pickle
# Up to this length a tuple is put together at each read, so that the class gets a plain one.
_SHORT_TUPLE = 8


@stored
class Attribute(Field):
    """An ordinary attribute, except that a placeholder in it reads as its value.

    It is a field so that `lazyres.close` and `lazyres.stats` find it.
    """

    def __init__(self, name: str, covered: Any) -> None:
        self.name = name
        #: What the class had under this name: a slot, a default value or a cached property.
        self.covered = covered
        self.closer = None
        self.factory = repr  # never called, and it has no code that reads the owner
        self._bind()

    def _accessors(self) -> tuple[Callable[..., Any], ...]:
        name = self.name
        covered = self.covered
        default = self._default
        if type(covered) is MemberDescriptorType:
            return lambda owner: resolve(covered.__get__(owner)), self._store, covered.__delete__

        def read(owner: object) -> Any:
            try:
                item = owner.__dict__[name]
            except KeyError:
                return default(owner)
            return resolve(item) if type(item) in PLACEHOLDERS else item

        return read, self._store, self._delete

    def _default(self, owner: object) -> Any:
        if self.covered is _MISSING:
            message = f"{type(owner).__name__!r} object has no attribute {self.name!r}"
            raise AttributeError(message) from None
        bind = getattr(type(self.covered), "__get__", None)
        return self.covered if bind is None else bind(self.covered, owner, type(owner))

    def _store(self, owner: object, value: object) -> None:
        # In `self.env = None; self.env = lmdb.open(...)` a child must be rid of the old one.
        release_inherited_handles()
        item = lazy_handle_of(value) or value
        if type(self.covered) is MemberDescriptorType:
            self.covered.__set__(owner, item)
        else:
            walk.instance_dict(owner)[self.name] = item

    def _delete(self, owner: object) -> None:
        release_inherited_handles()
        if walk.instance_dict(owner).pop(self.name, _MISSING) is _MISSING:
            raise AttributeError(self.name)

    def states(self, owner: object) -> list[FieldState]:
        return _states_of(self._handles(owner))

    def states_to_close(self, owner: object) -> list[FieldState]:
        return _states_of(_closed_together(self._handles(owner)))

    def _handles(self, owner: object) -> set[LazyHandle]:
        item = walk.stored_attributes(owner).get(self.name)
        return set(lazy_handles_in([item]))


def _states_of(handles: set[LazyHandle]) -> list[FieldState]:
    return [state for lazy in handles for state in lazy.states()]


def _closed_together(handles: set[LazyHandle]) -> set[LazyHandle]:
    """Return these handles, those opened from them, and the bases that are open only for them."""
    closing: set[LazyHandle] = set()
    pending = list(handles)
    while pending:
        lazy = pending.pop()
        if lazy not in closing:
            closing.add(lazy)
            pending += lazy.dependants
    bases = {base for lazy in closing for base in lazy_handles_in(lazy.args)}
    for base in bases:
        others = set(base.dependants) - closing
        if base.implied and not any(other.open_values() for other in others):
            closing.add(base)
    return closing


def can_replace(owner: object, name: str) -> bool:
    """Whether the owner can get a subclass, and has no property that looks after the attribute."""
    if not can_subclass(type(owner)):
        return False
    covered = type(inspect.getattr_static(type(owner), name, None))
    return covered in (Attribute, MemberDescriptorType) or not hasattr(covered, "__set__")


def install_descriptor(kind: type, name: str) -> None:
    covered = inspect.getattr_static(kind, name, _MISSING)
    if type(covered) is not Attribute:
        setattr(kind, name, Attribute(name, covered))


class _LazySequence(LazyContainer):
    __slots__ = ()
    # The abstract class's methods go through `[]` and iteration, and so see the real handles.
    __contains__: Any = Sequence.__contains__
    __reversed__: Any = Sequence.__reversed__
    index: Any = Sequence.index
    count: Any = Sequence.count

    def __getitem__(self, index: Any) -> Any:
        item = self.plain.__getitem__(self, index)
        if type(item) in PLACEHOLDERS:
            return item.value
        return self._as_lazy(item) if type(index) is slice else item

    def _as_lazy(self, result: Any) -> Any:
        """Convert what an operator of the built-in type has returned."""
        kind: Any = type(self)
        return result if result is NotImplemented else kind(result)

    def __iter__(self) -> Iterator[Any]:
        return map(resolve, walk.values(self))

    def __eq__(self, other: object) -> bool:
        return bool(self.plain(self) == other)

    def __add__(self, other: Any) -> Any:
        return self._as_lazy(self.plain.__add__(self, other))

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, self.plain):
            return NotImplemented
        return self._as_lazy(self.plain.__add__(other, self))

    def __mul__(self, times: Any) -> Any:
        return self._as_lazy(self.plain.__mul__(self, times))

    __rmul__ = __mul__


@stored
class LazyTuple(_LazySequence, tuple[Any, ...]):
    __slots__ = ()
    plain = tuple

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (tuple(walk.values(self)),)


@stored
class LazyList(_LazySequence, list[Any]):
    __slots__ = ()
    plain = list
    remove: Any = MutableSequence.remove

    def __getitem__(self, index: Any) -> Any:
        # Quicker than the inherited method, as a list of shards is indexed for each sample.
        item = list.__getitem__(self, index)
        return LazyList(item) if type(index) is slice else resolve(item)

    def __setitem__(self, index: Any, value: Any) -> None:
        # A shuffle takes handles out and puts them back, and each must get its placeholder again.
        list.__setitem__(self, index, lazy_handle_of(value) or value)

    def pop(self, index: Any = -1) -> Any:
        return resolve(list.pop(self, index))

    def copy(self) -> LazyList:
        return LazyList(walk.values(self))

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        def key_of_value(item: object) -> Any:
            value = resolve(item)
            return value if key is None else key(value)

        list.sort(self, key=key_of_value, reverse=reverse)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (), None, walk.values(self)


class _LazyMapping(LazyContainer):
    __slots__ = ()
    values: Any = Mapping.values
    items: Any = Mapping.items

    def __getitem__(self, key: object) -> Any:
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
        return with_values(self, walk.values(self))

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged |= other
        return merged

    def __eq__(self: Any, other: object) -> bool:
        return dict(self) == other

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), _constructor_args(self), None, None, walk.items(self)


@stored
class LazyDict(_LazyMapping, dict[Any, Any]):
    plain = dict


@stored
class LazyOrderedDict(_LazyMapping, OrderedDict[Any, Any]):
    plain = OrderedDict


@stored
class LazyDefaultDict(_LazyMapping, defaultdict[Any, Any]):
    plain = defaultdict


_LAZY_TYPES: dict[type, type] = {
    kind.plain: kind for kind in (LazyTuple, LazyList, LazyDict, LazyOrderedDict, LazyDefaultDict)
}


def _constructor_args(mapping: object) -> tuple[object, ...]:
    return (mapping.default_factory,) if isinstance(mapping, defaultdict) else ()


def can_rebuild(kind: type) -> bool:
    """Whether `with_values` takes containers of this class."""
    if kind in _LAZY_TYPES or issubclass(kind, LazyContainer):
        return True
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple and not kind.__dictoffset__


def with_values(container: Any, values: Iterable[object]) -> Any:
    """Return what to store in the place of a container like this one that has these values."""
    values = list(values)
    kind: Any = container.plain if issubclass(type(container), LazyContainer) else type(container)
    has_placeholders = not set(PLACEHOLDERS).isdisjoint(map(type, values))
    if has_placeholders:
        is_named_tuple = issubclass(kind, tuple) and kind is not tuple
        if is_named_tuple or (kind is tuple and len(values) <= _SHORT_TUPLE):
            return ComputedValue(make_tuple, kind, *values)
        kind = _LAZY_TYPES[kind]
    if issubclass(kind, dict):
        mapping = kind(*_constructor_args(container))
        mapping.update(zip(container, values, strict=True))
        return mapping
    return tuple.__new__(kind, values) if issubclass(kind, tuple) else kind(values)


@stored
def make_tuple(kind: type[tuple[object, ...]], *values: object) -> tuple[object, ...]:
    return tuple.__new__(kind, values)


def unopened_copy(item: Any, memo: dict[int, object]) -> object:
    """Return `item` with new placeholders in the place of its own, for a shallow copy of its owner.

    `memo` has the copies so far, by the id of the original.
    """
    if id(item) in memo:
        return memo[id(item)]
    twin: object = item
    if type(item) is LazyHandle and not item.aliased:
        twin = item.with_args(lambda argument: unopened_copy(argument, memo))
    elif type(item) is ComputedValue:
        args = [unopened_copy(argument, memo) for argument in item.args]
        if not are_same(args, item.args):
            twin = ComputedValue(item.function, *args)
    elif issubclass(type(item), LazyContainer):
        values = [unopened_copy(value, memo) for value in walk.values(item)]
        if not are_same(values, walk.values(item)):
            twin = with_values(item, values)
    memo[id(item)] = twin
    return twin


def are_same(first: Iterable[object], second: Iterable[object]) -> bool:
    """Whether both have the very same objects. `==` would run their code."""
    return all(map(operator.is_, first, second))
