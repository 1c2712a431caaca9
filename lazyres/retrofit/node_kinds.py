"""What the planner does with each type of value, and a quick way past data that holds no handle."""

import enum
import functools
import gc
import itertools
import operator
import sys
import threading
import types
from collections.abc import Container
from typing import Any

from lazyres.retrofit.attributes import slots_of
from lazyres.retrofit.handles import recipe_for
from lazyres.retrofit.objects import CONTAINERS, is_dataset, is_opaque, packages_of


class NodeKind(enum.Enum):
    LEAF = enum.auto()
    HANDLE = enum.auto()
    #: It has a `close`, but no recipe knows it and the planner cannot look inside.
    UNKNOWN_HANDLE = enum.auto()
    CONTAINER = enum.auto()
    CALLABLE = enum.auto()
    THREAD_LOCAL = enum.auto()
    DATASET = enum.auto()
    OBJECT = enum.auto()


# `check` looks into these, but `adopt` could not rebuild a thread, an event loop or a DataFrame.
_NOT_ADOPTED = {"threading", "concurrent", "asyncio", "enum", "pathlib", "weakref", "pandas"}
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)
_BUILTIN = {list, tuple, dict}

CHUNK = 4096
_DEPTH = 8
_SMALL = 16


class NodeKinds(dict[type, NodeKind]):
    """The kind of node for each type, worked out at first sight."""

    def __missing__(self, kind: type) -> NodeKind:
        self[kind] = _node_kind_of(kind)
        return self[kind]


def _node_kind_of(kind: type) -> NodeKind:
    if recipe_for(kind):
        return NodeKind.HANDLE
    if is_dataset(kind):
        return NodeKind.DATASET
    is_tensor = issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))
    if is_opaque(kind) or is_tensor:
        return NodeKind.LEAF
    if not _NOT_ADOPTED.isdisjoint(packages_of(kind)):
        return _leaf_kind_of(kind)
    if issubclass(kind, threading.local):
        return NodeKind.THREAD_LOCAL
    if issubclass(kind, CONTAINERS):
        return NodeKind.CONTAINER
    if kind in _CALLABLES:
        return NodeKind.CALLABLE
    if issubclass(kind, type) or not (kind.__dictoffset__ or slots_of(kind)):
        return _leaf_kind_of(kind)
    return NodeKind.OBJECT


def _leaf_kind_of(kind: type) -> NodeKind:
    is_standard = packages_of(kind)[0] in sys.stdlib_module_names  # a generator, an event loop
    has_close = any("close" in vars(base) for base in kind.__mro__)
    return NodeKind.UNKNOWN_HANDLE if has_close and not is_standard else NodeKind.LEAF


def is_plain_data(level: list[Any], node_kinds: NodeKinds, settled: Container[int]) -> bool:
    """True if nothing in or under these values needs a closer look.

    It goes level by level in C loops, twenty times as fast as a walk. `settled` has the ids of the
    values that the planner takes care of anyway.
    """
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    for _ in range(_DEPTH):
        seen = set(map(type, level))
        kinds = {kind for kind in seen if node_kinds[kind] is not NodeKind.LEAF}
        if not kinds:
            return True
        if kinds != seen:
            level = _only(kinds, level)
        if kinds <= _BUILTIN and sum(map(len, level)) <= _SMALL * len(level):
            level = gc.get_referents(*level)
            continue
        # Many items may share one large value, which must not be gone through for each of them.
        by_id = dict(zip(map(id, level), level, strict=True))
        level = list(map(by_id.__getitem__, itertools.filterfalse(settled.__contains__, by_id)))
        kinds = set(map(type, level))
        if any(
            node_kinds[kind] not in (NodeKind.CONTAINER, NodeKind.OBJECT)
            for kind in kinds - {array}
        ):
            return False
        arrays = _only(kinds & {array}, level)
        sizes = map(
            sys.getsizeof, _only({k for k in kinds if node_kinds[k] is NodeKind.CONTAINER}, level)
        )
        if max(sizes, default=0) > 8 * CHUNK or any(map(_holds_objects, arrays)):
            return False
        level = [*gc.get_referents(*level), *map(operator.attrgetter("base"), arrays)]
    return False


_holds_objects = operator.attrgetter("dtype.hasobject")


def _only(kinds: set[Any], values: list[Any]) -> list[Any]:
    matches = map(kinds.__contains__, map(type, values))
    return list(itertools.compress(values, matches)) if kinds else []
