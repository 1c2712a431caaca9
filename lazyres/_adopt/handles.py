"""Telling what is a handle, and what may hold one. No backend is imported, and no user code runs.

`recognise` describes one value, and `NodeKinds` sorts the types for the planner. `is_plain_data`
is a quick way past large data, and `handles_outside` looks at globals and class attributes.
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

from lazyres._adopt.recipes import HandleInfo, Recipe, clients, files, hdf5, lmdb
from lazyres._objects import walk
from lazyres._objects.bytecode import names_in
from lazyres._objects.code import (
    is_dataset,
    is_subclass,
    methods,
    package_of_class,
    packages_of,
)

#: The planner takes a long container in chunks of this many items, each tested by `is_plain_data`.
CHUNK_ITEMS = 4096
# `is_plain_data` leaves deeper data, and a container larger than a chunk, to the planner.
_MAX_PLAIN_DEPTH = 8
_MAX_PLAIN_BYTES = 8 * CHUNK_ITEMS
# Containers of up to this many items are gone through whole, even if one occurs many times.
_FEW_ITEMS = 16

# By "package.Class": the modules in between move from one release of a library to the next.
_RECIPES: dict[str, Recipe] = {**clients.RECIPES, **files.RECIPES, **hdf5.RECIPES, **lmdb.RECIPES}
# `check` looks into these, but `adopt` could not rebuild a thread, an event loop or a DataFrame.
_NOT_ADOPTED = {"threading", "concurrent", "asyncio", "enum", "pathlib", "weakref", "pandas"}
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)


def recognise(value: object) -> HandleInfo | None:
    """Describe `value` if it is an open handle. Closed ones and standard streams are not."""
    recipe = recipe_for(type(value))
    return None if recipe is None else recipe(value)


def recipe_for(kind: type) -> Recipe | None:
    """Return the function that describes instances of `kind`, if they can be handles at all."""
    return _recipe_by_names(tuple((base.__module__, base.__name__) for base in kind.__mro__))


# By names, because a cache by class would keep an adopted class and its fields alive.
@functools.lru_cache(maxsize=1024)
def _recipe_by_names(bases: tuple[tuple[object, str], ...]) -> Recipe | None:
    for module, name in bases:
        package = str(module).partition(".")[0]
        recipe = _RECIPES.get(f"{package}.{name}")
        if recipe is not None:
            return recipe
    return None


class NodeKind(enum.Enum):
    """How the planner treats the values of one type."""

    LEAF = enum.auto()
    #: It has a recipe, which tells whether a value is an open handle.
    HANDLE = enum.auto()
    #: It has a `close`, but no recipe knows it and the planner cannot look inside.
    UNKNOWN_HANDLE = enum.auto()
    CONTAINER = enum.auto()
    CALLABLE = enum.auto()
    THREAD_LOCAL = enum.auto()
    DATASET = enum.auto()
    OBJECT = enum.auto()


class NodeKinds(dict[type, NodeKind]):
    """The `NodeKind` of each type, worked out at first sight."""

    def __missing__(self, kind: type) -> NodeKind:
        self[kind] = _node_kind_of(kind)
        return self[kind]


def _node_kind_of(kind: type) -> NodeKind:
    if recipe_for(kind):
        return NodeKind.HANDLE
    if is_dataset(kind):
        return NodeKind.DATASET
    if walk.is_opaque(kind) or is_subclass(kind, "torch", "Tensor"):
        return NodeKind.LEAF
    if not _NOT_ADOPTED.isdisjoint(packages_of(kind)):
        return _leaf_or_unknown(kind)
    if issubclass(kind, threading.local):
        return NodeKind.THREAD_LOCAL
    if issubclass(kind, walk.CONTAINERS):
        return NodeKind.CONTAINER
    if kind in _CALLABLES:
        return NodeKind.CALLABLE
    has_attributes = kind.__dictoffset__ or walk.slots_of(kind)
    if issubclass(kind, type) or not has_attributes:
        return _leaf_or_unknown(kind)
    return NodeKind.OBJECT


def _leaf_or_unknown(kind: type) -> NodeKind:
    if package_of_class(kind) in sys.stdlib_module_names:  # a generator has a `close` too
        return NodeKind.LEAF
    has_close = any("close" in vars(base) for base in kind.__mro__)
    return NodeKind.UNKNOWN_HANDLE if has_close else NodeKind.LEAF


def is_plain_data(level: list[Any], node_kinds: NodeKinds, settled: Container[int]) -> bool:
    """Whether nothing in or under these values needs the planner's closer look.

    It goes level by level in `map` and `filter`, whose C loops are twenty times as fast as a walk.
    `settled` has the ids of the values that the planner takes care of anyway.
    """
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    for _ in range(_MAX_PLAIN_DEPTH):
        present = set(map(type, level))
        kinds = {kind for kind in present if node_kinds[kind] is not NodeKind.LEAF}
        if not kinds:
            return True
        if kinds != present:
            level = _of_types(kinds, level)
        if kinds <= {list, tuple, dict} and sum(map(len, level)) <= _FEW_ITEMS * len(level):
            level = gc.get_referents(*level)
            continue

        # Many items may share one large value, which must not be gone through for each of them.
        by_id = dict(zip(map(id, level), level, strict=True))
        unsettled_ids = itertools.filterfalse(settled.__contains__, by_id)
        level = list(map(by_id.__getitem__, unsettled_ids))
        kinds = set(map(type, level))
        container_types = {kind for kind in kinds if node_kinds[kind] is NodeKind.CONTAINER}
        object_types = {kind for kind in kinds if node_kinds[kind] is NodeKind.OBJECT}
        array_types = kinds & {ndarray}
        if kinds != container_types | object_types | array_types:
            return False
        sizes = map(sys.getsizeof, _of_types(container_types, level))
        if max(sizes, default=0) > _MAX_PLAIN_BYTES:
            return False
        arrays = _of_types(array_types, level)
        if any(map(operator.attrgetter("dtype.hasobject"), arrays)):
            return False
        # The garbage collector does not see an array's base, which may be a memmap.
        level = [*gc.get_referents(*level), *map(operator.attrgetter("base"), arrays)]
    return False


def _of_types(kinds: set[Any], values: list[Any]) -> list[Any]:
    if not kinds:
        return []
    matches = map(kinds.__contains__, map(type, values))
    return list(itertools.compress(values, matches))


def handles_outside(dataset: object, declared: Set[str]) -> Iterator[tuple[str, HandleInfo]]:
    """Yield the shared handles that a dataset's methods reach by a global or through a class.

    Each comes with the name of its place. `declared` has the attributes that will become fields.
    """
    for place, value in dict(_named_outside(dataset, declared)).items():
        items = [value]
        if walk.container_type(value):
            items = list(itertools.islice(walk.values(value), _FEW_ITEMS))
        for item in items:
            handle = recognise(item)
            if handle is not None and handle.shared:
                yield place, handle
                break


def _named_outside(dataset: object, declared: Set[str]) -> Iterator[tuple[str, object]]:
    own_attributes = walk.stored_attributes(dataset).keys() | declared
    functions = methods(type(dataset), installed=True)
    for function in functions:  # the list grows
        names = names_in(function.__code__)
        if "getpid" in names.attributes:  # it reopens by hand, as in `if pid != os.getpid():`
            continue
        yield from _members(type(dataset), names.attributes - own_attributes)
        for name in sorted(names.globals & function.__globals__.keys()):
            value = function.__globals__[name]
            if issubclass(type(value), type | types.ModuleType):  # as in `Clients.s3`
                yield from _members(value, names.attributes)
            elif type(value) is not types.FunctionType:
                yield f"The global {name}", value
            elif value.__globals__ is function.__globals__ and value not in functions:
                functions.append(value)  # a helper in the same module


def _members(holder: type | types.ModuleType, names: Set[str]) -> Iterator[tuple[str, object]]:
    """Yield what a class or a module has under these names."""
    namespaces = holder.__mro__ if isinstance(holder, type) else (holder,)
    found = {}
    for namespace in reversed(namespaces):
        for name in names & vars(namespace).keys():
            found[name] = vars(namespace)[name]
    for name in sorted(found):
        yield f"{holder.__name__}.{name}", found[name]


def is_reopened_by_hand(owner: object, name: str) -> bool:
    """Whether a method looks after the attribute, as in `if self.pid != os.getpid(): self.db =`."""
    for method in methods(type(owner), installed=True):
        if {"getpid", name} <= names_in(method.__code__).attributes:
            return True
    return False
