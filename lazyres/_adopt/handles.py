"""Handles in globals and class attributes. `adopt` changes one instance, so it refuses them.

What the planner does with each type of value, and a quick way past data that holds no handle.

Telling which values are handles. No backend is imported, and no `__getattr__` is run.
"""

import enum
import functools
import gc
import itertools
import operator
import sys
import threading
import types
from collections.abc import Container, Iterator, Set
from typing import Any

from lazyres._adopt.recipes import clients, files, hdf5, lmdb
from lazyres._adopt.recipes import clients as filesystems
from lazyres._adopt.recipes import files as archives
from lazyres._adopt.recipes import files as memmaps
from lazyres._adopt.recipes.base import HandleInfo, Recipe
from lazyres._objects import walk as objects
from lazyres._objects.bytecode import names_in
from lazyres._objects.code import is_dataset, methods, packages_of
from lazyres._objects.walk import CONTAINERS, is_opaque, slots_of, stored_attributes

# By "package.Class": the modules in between move from one release of a library to the next.
_RECIPES: dict[str, Recipe] = {
    **archives.ARCHIVE_RECIPES,
    **clients.RECIPES,
    **files.FILE_RECIPES,
    **filesystems.FILESYSTEM_RECIPES,
    **hdf5.RECIPES,
    **lmdb.RECIPES,
    **memmaps.MEMMAP_RECIPES,
}


def recognise(value: object) -> HandleInfo | None:
    """What `value` is, if it is an open handle. Closed ones and standard streams are not."""
    recipe = recipe_for(type(value))
    return None if recipe is None else recipe(value)


@functools.lru_cache(maxsize=1024)
def _by_names(names: tuple[tuple[object, str], ...]) -> Recipe | None:
    keys = (f"{str(module).partition('.')[0]}.{name}" for module, name in names)
    return next((_RECIPES[key] for key in keys if key in _RECIPES), None)


def recipe_for(kind: type) -> Recipe | None:
    """The function that describes instances of `kind`, if they can be handles at all."""
    return _by_names(tuple((base.__module__, base.__name__) for base in kind.__mro__))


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


def shared_outside(dataset: object, declared: Set[str]) -> Iterator[str]:
    """A line for each handle that the dataset's methods reach by a global or through a class.

    `declared` names the attributes that are about to become fields.
    """
    for path, value in dict(_named_by(dataset, declared)).items():
        for item in _with_items(value):
            if (handle := recognise(item)) and handle.shared:
                yield (
                    f"{path} holds {handle.kind}, which is not the instance's, so forked workers "
                    "would share it. Where it is assigned, wrap the code that makes it: "
                    "lazyres.per_worker(lambda: ...)."
                )
                break


def is_reopened_by_hand(owner: object, name: str) -> bool:
    """As in `if self.pid != os.getpid(): self.db = ...`."""
    named = (
        names_in(method.__code__).attributes for method in methods(type(owner), installed=True)
    )
    return any({"getpid", name} <= attributes for attributes in named)


def _with_items(value: object) -> list[object]:
    if objects.container_type(value) is None:
        return [value]
    return list(itertools.islice(objects.values(value), 16))


def _named_by(dataset: object, declared: Set[str]) -> Iterator[tuple[str, Any]]:
    kind, own = type(dataset), stored_attributes(dataset).keys() | declared
    functions = methods(kind, installed=True)
    for function in functions:
        variables, attributes = names_in(function.__code__)
        if "getpid" in attributes:  # as in `if pid != os.getpid():`, where it reopens by hand
            continue
        yield from _attributes(kind, attributes - own)
        for name in sorted(variables & function.__globals__.keys()):
            value = function.__globals__[name]
            if issubclass(type(value), type | types.ModuleType):  # `Boto.s3_client`
                yield from _attributes(value, attributes)
            elif not _is_function(value):
                yield f"The global {name}", value
            elif value.__globals__ is function.__globals__ and value not in functions:
                functions.append(value)  # a helper in the same module


def _is_function(member: object) -> bool:
    return type(member) is types.FunctionType


def _attributes(holder: Any, names: Set[str]) -> Iterator[tuple[str, Any]]:
    bases = holder.__mro__[::-1] if isinstance(holder, type) else [holder]
    found = {name: vars(base)[name] for base in bases for name in names & vars(base).keys()}
    return ((f"{holder.__name__}.{name}", found[name]) for name in sorted(found))
