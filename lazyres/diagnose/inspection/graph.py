"""The objects that a dataset can reach, each with its path.

Types and raw storage are used throughout. A property, a `__getattr__` or a container's own
`__iter__` might build a field, consume a stream or never return.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from lazyres.diagnose.inspection import code

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# A logger's handlers are meant to be shared.
_OPAQUE = (types.ModuleType, logging.Logger, logging.Handler)
# Fields, their cells and what `adopt` leaves behind: the values in them never leave their process.
_OURS = ("lazyres.core.", "lazyres.fields.", "lazyres.retrofit.")

# Items of one type in one container are much alike. An odd one out has a type of its own.
_ITEMS_OF_A_TYPE = 256

Place = Literal["root", "attribute", "item", "class", "variable"]


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """An object and the way to it. `key` is a name, or an item's index."""

    value: Any
    key: Any = "dataset"
    place: Place = "root"
    parent: Node | None = None

    def lineage(self) -> list[Node]:
        """The nodes that the path is made of, outermost first."""
        nodes = [self]
        while nodes[-1].parent and nodes[-1].place != "variable":
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    @property
    def path(self) -> str:
        first, *rest = self.lineage()
        return str(first.key) + "".join(node._step() for node in rest)

    def _step(self) -> str:
        if self.place != "item":
            return f".{self.key}"
        parts = self.key if type(self.key) is tuple else [self.key]
        return f"[{self.key!r:.60}]" if all(type(p) in ATOMS for p in parts) else "[...]"

    def public(self) -> Node:
        """This node, or the library's object in whose private parts it lies."""
        for holder, node in itertools.pairwise(self.lineage()):
            if node.place == "attribute" and is_private(holder.value, node.key):
                return holder
        return self

    def anchor(self) -> Node:
        """This node, or the attribute that holds the container it is in."""
        return next(node for node in reversed(self.lineage()) if node.place != "item")


def is_private(holder: object, name: str) -> bool:
    import torch

    kind = type(holder)
    is_open = code.own_bases(kind) or code.is_dataset(kind) or issubclass(kind, torch.nn.Module)
    return name.startswith("_") and not is_open


def container_type(value: object) -> Any:
    return next((base for base in _CONTAINERS if issubclass(type(value), base)), None)


def values(container: Any) -> Iterator[Any]:
    base = container_type(container)
    return iter(dict.values(container) if base is dict else base.__iter__(container))


def items(container: Any) -> Iterator[tuple[Any, Any]]:
    is_dict = container_type(container) is dict
    return iter(dict.items(container)) if is_dict else enumerate(values(container))


def attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind: type = type(value)
    # `object` knows nothing of the dict that a thread-local keeps for the current thread.
    base: Any = threading.local if issubclass(kind, threading.local) else object
    with contextlib.suppress(AttributeError, TypeError):
        stored = base.__getattribute__(value, "__dict__")
        yield from [(name, item) for name, item in dict.items(stored) if type(name) is str]
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            yield name, slot.__get__(value)


@functools.cache
def _slots(kind: type) -> list[tuple[str, Any]]:
    with_members = (functools.partial, collections.defaultdict, types.MethodType)
    return [
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base) or base in with_members
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
        and (not name.startswith("__") or name in ("__self__", "__func__"))
    ]


def is_opaque(value: object) -> bool:
    kind: type = type(value)
    return _is_opaque_type(kind)


@functools.cache
def _is_opaque_type(kind: type) -> bool:
    is_ours = str(kind.__module__).startswith(_OURS) and not issubclass(kind, _CONTAINERS)
    return kind in ATOMS or issubclass(kind, _OPAQUE) or (is_ours and not code.is_dataset(kind))


def walk(
    dataset: object, limit: int, is_leaf: Callable[[Any], object], width: int | None = None
) -> Iterator[Node]:
    """Up to `limit` objects, each once and by its shortest path.

    With `width`, only that many of a container's first items are looked at.
    """
    queue, seen = collections.deque([Node(dataset)]), {id(dataset): dataset}
    classes: set[type] = set()
    while queue:
        node = queue.popleft()
        yield node
        if len(seen) < limit and not is_leaf(node.value):
            for child in _children(node, classes, width):
                if id(child.value) not in seen and not is_opaque(child.value):
                    seen[id(child.value)] = child.value
                    queue.append(child)


def _children(node: Node, classes: set[type], width: int | None) -> Iterator[Node]:
    value = node.value
    kind: Any = type(value)
    if kind is types.FunctionType or kind is functools._lru_cache_wrapper:
        yield from _of_function(node, value)
        return
    if issubclass(kind, type):
        kind = value
    else:
        yield from (Node(item, name, "attribute", node) for name, item in attributes(value))
        if container_type(value):
            some = itertools.islice(items(value), width) if width else _some_items(value)
            yield from (Node(item, key, "item", node) for key, item in some)
    if kind not in classes:
        classes.add(kind)
        for base in code.own_bases(kind):
            for name, member in vars(base).items():
                if not name.startswith("__") and not hasattr(type(member), "__get__"):
                    yield Node(member, name, "class", node)
        for _, function in code.methods(kind):
            yield from _variables(node, function)


def _of_function(node: Node, function: Any) -> Iterator[Node]:
    for plain in code.functions_in(function):
        if not code.is_library(plain.__globals__.get("__name__")):
            yield from _variables(node, plain)
            if type(function) is not types.FunctionType:  # an lru_cache: what it has cached
                yield from (Node(v, f"{node.path}()", "variable", node) for v in _cached(function))


def _cached(function: Any) -> Iterator[Any]:
    for held in gc.get_referents(function)[:_ITEMS_OF_A_TYPE]:
        if held is not vars(function) and not issubclass(type(held), type | types.FunctionType):
            yield from itertools.islice(held.values(), 8) if type(held) is dict else [held]


def _variables(node: Node, function: types.FunctionType) -> Iterator[Node]:
    if not str(function.__globals__.get("__name__")).startswith("lazyres."):
        yield from (Node(value, name, "variable", node) for name, value in code.variables(function))


def _some_items(container: Any) -> Iterable[tuple[Any, Any]]:
    if container_type(container).__len__(container) <= _ITEMS_OF_A_TYPE:
        return list(items(container))
    found: list[tuple[Any, Any]] = []
    # These passes run in C: ten million items take a fraction of a second.
    for kind in sorted(set(map(type, values(container))) - ATOMS, key=type.__repr__):
        matches = map(operator.is_, map(type, values(container)), itertools.repeat(kind))
        count = sys.maxsize if code.is_dataset(kind) else _ITEMS_OF_A_TYPE
        found += itertools.islice(itertools.compress(items(container), matches), count)
    return found
