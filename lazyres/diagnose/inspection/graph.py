"""The objects that a dataset can reach, each with its path. None of their code is run."""

import collections
import contextlib
import functools
import gc
import itertools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lazyres.core.field import StandIn
from lazyres.core.state import FieldState
from lazyres.core.worker import ManagedValue, current_process
from lazyres.diagnose.processes.isolation import callers_stdio
from lazyres.loading import code
from lazyres.retrofit import objects
from lazyres.retrofit.attributes import stored
from lazyres.retrofit.handles import recognise
from lazyres.retrofit.objects import ATOMS, Node, container_type, is_dataset, items, values
from lazyres.retrofit.recipes.base import HandleInfo
from lazyres.system.private.python import CACHED_FUNCTION

MOST_OBJECTS = 200_000  # a second or two
_NEARBY = 200
# Items of one type in one container are much alike. An odd one out has a type of its own.
_ITEMS_OF_A_TYPE = 256
# Attributes that are neither in a `__dict__` nor in `__slots__`.
_MEMBERS = {
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    types.MethodType: ("__func__", "__self__"),
}

_is_opaque = functools.cache(objects.is_opaque)
is_opaque: Callable[[Any], bool] = _is_opaque


def clear_caches() -> None:
    """For a process that lives on after the inspection, and whose modules may change."""
    _is_opaque.cache_clear()
    _globals.cache_clear()


def handle_of(value: object) -> HandleInfo | None:
    if not any(value is file for file in callers_stdio):
        with contextlib.suppress(Exception):  # half built, or a mock that has only the class
            return recognise(value)
    return None


def holds_handle(node: Node) -> bool:
    return any(handle_of(part.value) for part in walk(node, _NEARBY, handle_of))


def public(node: Node) -> Node:
    """This node, or the library's object in whose private attributes it lies."""
    for holder, inner in itertools.pairwise(node.lineage()):
        if inner.edge == "attribute" and is_private(holder.value, inner.key):
            return holder
    return node


def made_by_user(node: Node) -> Node:
    """This node, or the library's object that has it as a part, as a ParquetFile has a `reader`.

    The user has no code that makes such a part, so a fix must replace the whole object.
    """
    node = public(node)
    anchor = node.anchor()
    while anchor.edge == "attribute" and anchor.parent and _is_set_by_library(anchor):
        node = anchor.parent
        anchor = node.anchor()
    return node


def _is_set_by_library(attribute: Node) -> bool:
    import torch

    lineage = attribute.lineage()
    kind = type(lineage[-2].value)
    if is_dataset(kind) or issubclass(kind, torch.nn.Module):
        return False
    # The user's own package may be installed too. It is known by the dataset's classes.
    root = lineage[0]
    own_bases = code.own_bases(type(root.value)) if root.edge == "root" else []
    own_packages = {_package(base) for base in own_bases}
    for base in kind.__mro__:
        functions = [f for member in vars(base).values() for f in code.functions_in(member)]
        if any(attribute.key in code.names_in(function.__code__)[1] for function in functions):
            return code.is_library(base.__module__) and _package(base) not in own_packages
    return False


def _package(kind: type) -> str:
    return objects.packages_of(kind)[0]


def is_private(holder: object, name: str) -> bool:
    import torch

    kind = type(holder)
    is_open = code.own_bases(kind) or is_dataset(kind) or issubclass(kind, torch.nn.Module)
    return name.startswith("_") and not is_open


def attributes(value: Any) -> dict[str, Any]:
    found = stored(value)
    if issubclass(type(value), threading.local):  # it has a dict for each thread
        found |= threading.local.__getattribute__(value, "__dict__")
    for base, names in _MEMBERS.items():
        if issubclass(type(value), base):
            found |= {name: vars(base)[name].__get__(value) for name in names}
    return found


def attribute_nodes(node: Node) -> list[Node]:
    return [Node(item, name, "attribute", node) for name, item in attributes(node.value).items()]


def field_values(node: Node) -> Iterator[tuple[Node, ManagedValue[Any]]]:
    """What an object's fields hold, in this process or in the one that it was forked from."""
    owner = node.value._lazyres_inner if is_stand_in(node.value) else node.value
    for name, state in attributes(owner).items():
        for _, entry in state.all_entries() if type(state) is FieldState else ():
            if (held := entry.current) and owner is node.value:
                yield Node(held.value, name, "attribute", node), held
            elif held:
                yield Node(held.value, node.key, node.edge, node.parent), held


def is_stand_in(value: object) -> bool:
    return issubclass(type(value), StandIn)


def walk(
    root: Node,
    limit: int,
    is_leaf: Callable[[Any], object],
    width: int | None = None,
    built: bool = True,
) -> Iterator[Node]:
    """Up to `limit` objects, each once and by its shortest path.

    With `built`, the values that fields have in this process are among them. With `width`, only
    that many of a container's first items are looked at.
    """
    queue, seen = collections.deque([root]), {id(root.value): root.value}
    classes: set[type] = set()
    process = current_process() if built else None
    while queue:
        node = queue.popleft()
        yield node
        if len(seen) < limit and not is_leaf(node.value):
            own = [value for value, held in field_values(node) if held.process is process]
            for child in itertools.chain(own, _children(node, classes, width)):
                is_skipped = is_opaque(type(child.value)) and not is_stand_in(child.value)
                if id(child.value) not in seen and not is_skipped and not _is_librarys_own(child):
                    seen[id(child.value)] = child.value
                    queue.append(child)


def _is_librarys_own(node: Node) -> bool:
    """Whether a library's object only refers to a global of that library.

    Each xarray file refers to xarray's one cache of open files, most of which are not its own.
    """
    if node.edge != "attribute" or node.parent is None:
        return False
    holder = node.parent.value
    return id(node.value) in _globals(str(type(holder).__module__)) and is_private(holder, node.key)


@functools.cache
def _globals(module: str) -> set[int]:
    return set(map(id, getattr(sys.modules.get(module), "__dict__", {}).values()))


def _children(node: Node, classes: set[type], width: int | None) -> Iterator[Node]:
    value = node.value
    kind: Any = type(value)
    if is_stand_in(value):
        return
    if kind is types.FunctionType or kind is CACHED_FUNCTION:
        yield from _of_function(node, value)
        return
    if issubclass(kind, type):
        kind = value
    else:
        yield from attribute_nodes(node)
        if container_type(value):
            some = itertools.islice(items(value), width) if width else _some_items(value)
            yield from (Node(item, key, "item", node) for key, item in some)
    if kind not in classes:
        classes.add(kind)
        for base in code.own_bases(kind):
            for name, member in vars(base).items():
                if not name.startswith("__") and not hasattr(type(member), "__get__"):
                    yield Node(member, name, "class", node)
        for function in code.methods(kind):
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
        count = sys.maxsize if is_dataset(kind) else _ITEMS_OF_A_TYPE
        found += itertools.islice(itertools.compress(items(container), matches), count)
    return found
