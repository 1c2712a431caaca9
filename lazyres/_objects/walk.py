"""Going through the objects that a dataset holds or names, without running any of their code.

`children` gives what one object leads to, `is_skipped` what no search needs, and `walk` visits
each object once. They go by types and raw storage throughout, because a property, a `__getattr__`
or a container's own `__iter__` might build a field, consume a stream or never return.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Protocol, TypeVar

from lazyres._objects import code
from lazyres._objects.bases import FieldBase, StandIn, ValueKeeper, owner_of
from lazyres._objects.code import cached_per_class, is_dataset, package_of_class, packages_of
from lazyres._os.private.python import CACHED_FUNCTION

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
# An OrderedDict keeps its order apart from its dict's, so it comes first.
CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)

# These have no part in a sample, and their files, pipes and sockets are meant to be inherited.
_SKIPPED_PACKAGES = {
    *("logging", "loguru", "structlog", "tqdm", "rich", "wandb", "tensorboard", "tensorboardX"),
    *("multiprocessing", "ray", "unittest", "_pytest"),
}
# The attributes of built-in classes, which are neither in a `__dict__` nor in `__slots__`.
_BUILTIN_ATTRIBUTES = {
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    types.MethodType: ("__self__", "__func__"),
}

#: How one object leads to another:
#:
#:     attribute  `parent.key`
#:     item       `parent[key]`
#:     class      `parent.key`, kept on a class
#:     variable   a global, closure variable or default of a function. It starts a new path.
#:     code       from an object to its class, and from a class to a method
#:     capture    to any other part that no expression names, such as the value in a field's state
Edge = Literal["root", "attribute", "item", "class", "variable", "code", "capture"]
#: Chooses among a container's items, and gives each with its key.
ItemPicker = Callable[[Any], Iterable[tuple[Any, Any]]]

_UNNAMED_EDGES = ("code", "capture")


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """An object and the way to it. `key` is a name, or an item's key or index."""

    value: Any
    key: Any = "dataset"
    edge: Edge = "root"
    parent: Node | None = None

    def lineage(self) -> list[Node]:
        """Return the nodes that the path is made of, outermost first."""
        nodes = [self]
        while nodes[-1].parent and nodes[-1].edge != "variable":
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def anchor(self) -> Node:
        """Return the nearest node that has a name: `dataset.db` for `dataset.db[0]`."""
        node = self
        while node.parent and node.edge in ("item", *_UNNAMED_EDGES):
            node = node.parent
        return node

    @property
    def name(self) -> str:
        """The anchor's name alone: "db" for `dataset.db[0]`, `module.db` and a cached `db()`."""
        return str(self.anchor().key).removesuffix("()").rpartition(".")[2]

    @property
    def path(self) -> str:
        return self.path_from(str(self.lineage()[0].key))

    def path_from(self, root: str) -> str:
        """Return the path, with `root` as the name of its start."""
        return root + "".join(node._step() for node in self.lineage()[1:])

    def _step(self) -> str:
        if self.edge in _UNNAMED_EDGES:
            return ""
        if self.edge != "item":
            return f".{self.key}"
        parts = self.key if type(self.key) is tuple else [self.key]
        if all(type(part) in ATOMS for part in parts):
            return f"[{self.key!r:.60}]"
        return "[...]"  # the `repr` of any other key would run its code


class _Visit(Protocol):
    """A `Node`, or a search's own record of how it has come to an object."""

    @property
    def value(self) -> Any: ...


V = TypeVar("V", bound=_Visit)


def walk(
    root: V,
    expand: Callable[[V], Iterable[V]],
    *,
    max_objects: int = sys.maxsize,
    max_depth: int = sys.maxsize,
    visited: dict[int, object] | None = None,
) -> Iterator[V]:
    """Yield `root` and all that `expand` leads to, each object once and by its shortest way.

    It expands no further object once it has met `max_objects`. The objects in `visited`, by id, are
    left out, and those that it yields are added. So several walks can share one search.
    """
    if visited is None:
        visited = {}
    queue = collections.deque([(root, 0)])
    queued = {id(root.value)}
    while queue:
        visit, depth = queue.popleft()
        if id(visit.value) in visited:
            continue
        visited[id(visit.value)] = visit.value  # kept alive, or another object could get its id
        yield visit
        if depth < max_depth and len(queued) < max_objects:
            for child in expand(visit):
                if id(child.value) not in queued:
                    queued.add(id(child.value))
                    queue.append((child, depth + 1))


def children(node: Node, pick_items: ItemPicker | None = None) -> Iterator[Node]:
    """Yield what an object holds and what its code names, apart from what `is_skipped`.

    `pick_items` chooses among a container's items, and by default all are taken. The seeds of a
    dataset's generators depend on the keys and the order of these nodes, so both must stay.
    """
    for value, key, edge in _parts(node, pick_items or items):
        if not is_skipped(type(value)):
            yield Node(value, key, edge, node)


def _parts(node: Node, pick_items: ItemPicker) -> Iterable[tuple[object, object, Edge]]:
    value = node.value
    kind = type(value)
    if kind is dict or kind is list or kind is tuple:  # most objects are these, and have only items
        return [(item, key, "item") for key, item in pick_items(value)]
    if issubclass(kind, type):
        return _parts_of_class(value)
    if kind is types.FunctionType or kind is CACHED_FUNCTION:
        return _parts_of_function(value, is_method=node.edge == "code")
    if kind is types.BuiltinMethodType:
        return [(value.__self__, "__self__", "attribute")]
    if not is_lazyres_object(kind):
        return _parts_of_instance(value, pick_items)
    if issubclass(kind, ValueKeeper):
        return [(built, label, "capture") for label, built in value.all_values()]
    if issubclass(kind, StandIn):
        owned = stored_attributes(owner_of(value))
        return [(state, name, "capture") for name, state in owned.items()]
    return []


def _parts_of_instance(value: Any, pick_items: ItemPicker) -> Iterator[tuple[object, object, Edge]]:
    for name, attribute in attributes(value).items():
        yield attribute, name, "attribute"
    yield type(value), "__class__", "code"
    if container_type(value):
        for key, item in pick_items(value):
            yield item, key, "item"


def _parts_of_class(kind: type) -> Iterator[tuple[object, object, Edge]]:
    for base, name in _class_attributes(kind):
        yield vars(base).get(name), name, "class"
    for method in _cached_methods(kind):
        yield method, method.__name__, "code"


def _parts_of_function(function: Any, is_method: bool) -> Iterator[tuple[object, object, Edge]]:
    # A library's variables are its own business, but the user's dataset may be installed too.
    is_own = is_method or not code.is_library(function.__module__)
    if is_own and type(function) is types.FunctionType and not code.is_lazyres_function(function):
        for name, value in code.variables(function):
            yield value, name, "variable"
    yield vars(function).get("__wrapped__"), "__wrapped__", "attribute"


_cached_methods = cached_per_class(code.methods)


@cached_per_class
def _class_attributes(kind: type) -> list[tuple[type, str]]:
    """Return the name of each piece of data on the class or a base, with the class that has it."""
    found = []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if not name.startswith("__") and not hasattr(type(member), "__get__"):
                found.append((base, name))
    return found


def referents(value: Any, longest: int, rows: int) -> list[Any]:
    """Return what the garbage collector sees in an object, for a search that needs no paths.

    Unlike `children`, this reaches into compiled objects. A function's globals are left out. Of a
    container with more than `longest` items, the first `rows` stand for all.
    """
    if type(value) is types.FunctionType:
        return list(code.closure_and_defaults(value).values())
    if length(value) <= longest:
        return gc.get_referents(value)
    return [*itertools.islice(values(value), rows), *attributes(value).values()]


@cached_per_class
def is_skipped(kind: type) -> bool:
    """Whether objects of this class hold nothing that any search looks for."""
    if kind in ATOMS or issubclass(kind, types.ModuleType):
        return True
    if is_dataset(kind):
        return False
    # Each of xarray's objects refers to this cache, which has every open file of the process.
    if package_of_class(kind) == "xarray" and kind.__name__ == "LRUCache":
        return True
    return not _SKIPPED_PACKAGES.isdisjoint(packages_of(kind))


@cached_per_class
def is_lazyres_object(kind: type) -> bool:
    """Whether the class is lazyres's, and not one that takes the place of a user's container."""
    if issubclass(kind, (*CONTAINERS, types.SimpleNamespace)) or is_dataset(kind):
        return False
    return package_of_class(kind) == "lazyres"


@cached_per_class
def is_opaque(kind: type) -> bool:
    """Whether a search for what workers get may stop here. A field's values never reach them."""
    return is_skipped(kind) or is_lazyres_object(kind)


def attributes(value: object) -> dict[str, Any]:
    """Return the `stored_attributes`, after those of a partial, a method or a defaultdict."""
    builtin = _builtin_attributes(type(value))
    if not builtin:
        return stored_attributes(value)
    found = {name: descriptor.__get__(value) for name, descriptor in builtin.items()}
    return found | stored_attributes(value)


@cached_per_class
def _builtin_attributes(kind: type) -> dict[str, Any]:
    for base, names in _BUILTIN_ATTRIBUTES.items():
        if issubclass(kind, base):
            return {name: vars(base)[name] for name in names}
    return {}


def stored_attributes(owner: object) -> dict[str, Any]:
    """Return what is in an object's `__dict__` and `__slots__`, with placeholders unresolved."""
    entries = list(dict.items(instance_dict(owner)))  # in one step: another thread may add one
    found = {name: value for name, value in entries if type(name) is str}
    found.update(slot_values(owner))
    return found


def instance_dict(owner: object) -> dict[str, Any]:
    """Return the object's real `__dict__`, or a new empty one if it has none."""
    if not type(owner).__dictoffset__:
        return {}
    try:
        entries: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return entries if issubclass(type(entries), dict) else {}


def slot_values(owner: object) -> dict[str, Any]:
    found = {}
    for name, descriptor in slots_of(type(owner)).items():
        try:
            found[name] = descriptor.__get__(owner)
        except AttributeError:  # the slot is not set
            continue
    return found


@cached_per_class
def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    """Return the descriptors of a class's `__slots__`, also those that a field has covered."""
    slots: dict[str, types.MemberDescriptorType] = {}
    for base in kind.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in list(vars(base).items()):
            descriptor = member.covered if issubclass(type(member), FieldBase) else member
            if type(descriptor) is types.MemberDescriptorType:
                slots.setdefault(name, descriptor)
    return slots


def container_type(value: object) -> Any:
    """Return the one of `CONTAINERS` that the value is an instance of, or None."""
    return _container_base(type(value))


@cached_per_class
def _container_base(kind: type) -> Any:
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def length(value: object) -> int:
    """Return the number of a container's items, and 0 for any other object."""
    base = _container_base(type(value))
    return 0 if base is None else int(base.__len__(value))


def values(container: Any) -> Iterator[Any]:
    """Iterate over a container's items, or a dict's values."""
    base = _container_base(type(container))
    read: Callable[[Any], Iterable[Any]] = base.values if issubclass(base, dict) else base.__iter__
    return iter(read(container))


def items(container: Any) -> Iterator[tuple[Any, Any]]:
    """Iterate over a container's items with their positions, or a dict's with their keys."""
    base = _container_base(type(container))
    if issubclass(base, dict):
        pairs: Iterable[tuple[Any, Any]] = base.items(container)
        return iter(pairs)
    return enumerate(base.__iter__(container))
