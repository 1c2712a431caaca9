"""What a sweep does with each type of value, and a quick way past data that holds no handle."""

from __future__ import annotations

import collections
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
from lazyres.retrofit.links import Linked


class Role(enum.Enum):
    LEAF = enum.auto()
    HANDLE = enum.auto()
    CONTAINER = enum.auto()
    CALLABLE = enum.auto()
    THREAD_LOCAL = enum.auto()
    DATASET = enum.auto()
    OBJECT = enum.auto()


# Their streams, pipes and sockets are meant to be inherited, or they hold nothing of interest.
_HARMLESS = {
    *("logging", "loguru", "structlog", "tqdm", "rich", "wandb", "tensorboard", "tensorboardX"),
    *("multiprocessing", "threading", "concurrent", "asyncio", "ray"),
    *("enum", "pathlib", "weakref", "pandas", "unittest", "_pytest"),
}
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)
_BUILTIN = {list, tuple, dict}

CHUNK = 4096
_DEPTH = 8
_SMALL = 16


class Roles(dict[type, Role]):
    """The role of each type, worked out at first sight."""

    def __missing__(self, kind: type) -> Role:
        self[kind] = _role_of(kind)
        return self[kind]


def _is_torch(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def _role_of(kind: type) -> Role:
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    if recipe_for(kind):
        return Role.HANDLE
    if _is_torch(kind, "torch.utils.data", "Dataset"):
        return Role.DATASET
    if issubclass(kind, threading.local) and _HARMLESS.isdisjoint(packages):
        return Role.THREAD_LOCAL
    if packages[0] == "lazyres" and not issubclass(kind, Linked | types.SimpleNamespace):
        return Role.LEAF
    if not _HARMLESS.isdisjoint(packages) or _is_torch(kind, "torch", "Tensor"):
        return Role.LEAF
    if issubclass(kind, _CONTAINERS):
        return Role.CONTAINER
    if kind in _CALLABLES:
        return Role.CALLABLE
    if issubclass(kind, type | types.ModuleType) or not (kind.__dictoffset__ or slots_of(kind)):
        return Role.LEAF
    return Role.OBJECT


def is_plain_data(level: list[Any], roles: Roles, settled: Container[int]) -> bool:
    """True if nothing in or under these values needs a closer look.

    It goes level by level in C loops, twenty times as fast as a walk. `settled` has the ids of the
    values that the sweep takes care of anyway.
    """
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    for _ in range(_DEPTH):
        seen = set(map(type, level))
        kinds = {kind for kind in seen if roles[kind] is not Role.LEAF}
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
        if any(roles[kind] not in (Role.CONTAINER, Role.OBJECT) for kind in kinds - {array}):
            return False
        arrays = _only(kinds & {array}, level)
        sizes = map(sys.getsizeof, _only({k for k in kinds if roles[k] is Role.CONTAINER}, level))
        if max(sizes, default=0) > 8 * CHUNK or any(map(_holds_objects, arrays)):
            return False
        level = [*gc.get_referents(*level), *map(operator.attrgetter("base"), arrays)]
    return False


_holds_objects = operator.attrgetter("dtype.hasobject")


def _only(kinds: set[Any], values: list[Any]) -> list[Any]:
    return (
        list(itertools.compress(values, map(kinds.__contains__, map(type, values))))
        if kinds
        else []
    )
