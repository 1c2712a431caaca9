"""The objects that a dataset can reach, each with a path that the user can recognise.

This adds to `_objects.walk` what only `check` needs: it looks into thread-locals and into the
caches of functions, and tells a library's private parts from what the user has made.
"""

import contextlib
import dataclasses
import gc
import itertools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lazyres._adopt.handles import recognise
from lazyres._adopt.recipes import HandleInfo
from lazyres._fields.state import FieldState, FieldValue
from lazyres._objects import code, walk
from lazyres._objects.bases import StandIn, owner_of
from lazyres._objects.bytecode import names_in
from lazyres._objects.walk import ATOMS, Node, children, is_opaque, items, length, values
from lazyres._os.children import callers_stdio
from lazyres._os.private.python import CACHED_FUNCTION
from lazyres._runtime.scopes import current_process

#: A search of this many objects takes a second or two.
MOST_OBJECTS = 200_000
# A wrapper keeps its handle near its top.
_OBJECTS_NEAR_TOP = 200
# Items of one type in one container are much alike. An odd one out has a type of its own.
_ITEMS_OF_A_TYPE = 256
# The results of one function are even more alike.
_RESULTS_OF_A_CACHE = 8


def reachable(
    root: Node,
    max_objects: int,
    is_leaf: Callable[[Any], object],
    max_items: int | None = None,
    built: bool = True,
) -> Iterator[Node]:
    """Yield about `max_objects` objects at most, each once and by its shortest path.

    Args:
        is_leaf: True of the objects that it is not to look into.
        max_items: How many of a container's first items count. By default, some of each type do.
        built: Whether the values that fields have built in this process count.
    """
    return walk.walk(root, _Search(is_leaf, max_items, built).expand, max_objects=max_objects)


@dataclasses.dataclass
class _Search:
    """The arguments of one call of `reachable`, and how it goes from an object to its parts."""

    is_leaf: Callable[[Any], object]
    max_items: int | None
    built: bool
    #: The classes and methods that have been gone through.
    seen_code: dict[int, object] = dataclasses.field(default_factory=dict)

    def expand(self, node: Node) -> Iterator[Node]:
        if self.is_leaf(node.value):
            return
        for child in self._parts(node):
            is_wanted = _is_stand_in(child.value) or not is_opaque(type(child.value))
            if is_wanted and not _is_librarys_global(child):
                yield child

    def _parts(self, node: Node) -> Iterator[Node]:
        if self.built:
            for built, held in field_values(node):
                if held.process is current_process():
                    yield built
        if _is_stand_in(node.value):
            return
        yield from self._children_without_code(node)
        for name, value in _thread_local_attributes(node.value).items():
            yield Node(value, name, "attribute", node)
        if type(node.value) is CACHED_FUNCTION and not code.is_library(node.value.__module__):
            for result in _cached_results(node.value):
                yield Node(result, f"{node.path}()", "variable", node)

    def _children_without_code(self, node: Node) -> Iterator[Node]:
        """Yield the children, with what a class or method leads to in the place of that code.

        A finding about a class attribute or a global is about the object whose code uses it.
        """
        for child in children(node, self._pick_items):
            if child.edge == "class":
                if any(child.key in vars(base) for base in code.own_bases(node.value)):
                    yield child
            elif child.edge != "code":
                yield child
            elif id(child.value) not in self.seen_code:
                self.seen_code[id(child.value)] = child.value
                for named in self._children_without_code(child):
                    # A decorated method's `__wrapped__` is among the class's methods itself.
                    if named.edge != "attribute":
                        yield Node(named.value, named.key, named.edge, node)

    def _pick_items(self, container: object) -> Iterable[tuple[Any, Any]]:
        if self.max_items:
            return itertools.islice(items(container), self.max_items)
        if length(container) <= _ITEMS_OF_A_TYPE:
            return list(items(container))
        found: list[tuple[Any, Any]] = []
        # These passes run in C, so ten million items take a fraction of a second.
        kinds = set(map(type, values(container))) - ATOMS
        for kind in sorted(kinds, key=type.__repr__):
            has_kind = map(operator.is_, map(type, values(container)), itertools.repeat(kind))
            count = None if code.is_dataset(kind) else _ITEMS_OF_A_TYPE
            found += itertools.islice(itertools.compress(items(container), has_kind), count)
        return found


def _cached_results(function: Any) -> Iterator[object]:
    """Yield some keys and results of an `lru_cache`, which only the garbage collector can see."""
    for held in gc.get_referents(function)[:_ITEMS_OF_A_TYPE]:
        if held is vars(function) or issubclass(type(held), type | types.FunctionType):
            continue
        if type(held) is dict:  # a cache without `maxsize` keeps its results here
            yield from itertools.islice(held.values(), _RESULTS_OF_A_CACHE)
        else:
            yield held


def _is_librarys_global(node: Node) -> bool:
    """Whether this private attribute of a library's object only refers to a global of its module.

    Each xarray file refers to xarray's one cache of open files, most of which are not its own.
    """
    if node.edge != "attribute" or node.parent is None:
        return False
    holder = node.parent.value
    if not is_private(holder, node.key):
        return False
    module = sys.modules.get(str(type(holder).__module__))
    return id(node.value) in map(id, walk.instance_dict(module).values())


def _is_stand_in(value: object) -> bool:
    return issubclass(type(value), StandIn)


def attributes(value: object) -> dict[str, Any]:
    """Return an object's attributes as they are stored. A thread-local gives this thread's."""
    return walk.attributes(value) | _thread_local_attributes(value)


def _thread_local_attributes(value: Any) -> dict[str, Any]:
    if not issubclass(type(value), threading.local):
        return {}
    return dict(threading.local.__getattribute__(value, "__dict__"))


def attribute_nodes(node: Node) -> list[Node]:
    return [Node(value, name, "attribute", node) for name, value in attributes(node.value).items()]


def field_values(node: Node) -> Iterator[tuple[Node, FieldValue]]:
    """Yield what an object's fields hold, in this process or in the one it was forked from."""
    is_stand_in = _is_stand_in(node.value)
    owner = owner_of(node.value) if is_stand_in else node.value
    for name, state in walk.stored_attributes(owner).items():
        if type(state) is not FieldState:
            continue
        for _, entry in state.all_entries():
            held = entry.current
            if held is None:
                continue
            if is_stand_in:  # the user knows the value under the stand-in's own path
                yield Node(held.value, node.key, node.edge, node.parent), held
            else:
                yield Node(held.value, name, "attribute", node), held


def handle_of(value: object) -> HandleInfo | None:
    """Describe `value` if it is an open handle, other than the caller's standard streams."""
    if any(value is stream for stream in callers_stdio):
        return None
    with contextlib.suppress(Exception):  # it may be half built, or a mock that has only the class
        return recognise(value)
    return None


def holds_handle(node: Node) -> bool:
    return any(handle_of(part.value) for part in reachable(node, _OBJECTS_NEAR_TOP, handle_of))


def is_private(holder: object, name: str) -> bool:
    """Whether this is a private attribute of a library's object, which the user has not set."""
    kind = type(holder)
    return name.startswith("_") and not code.own_bases(kind) and not _holds_users_parts(kind)


def _holds_users_parts(kind: type) -> bool:
    """Whether even a library's object of this class has parts that the user has made."""
    return code.is_dataset(kind) or code.is_subclass(kind, "torch.nn", "Module")


def public_holder(node: Node) -> Node:
    """Return this node, or the library's object in whose private attributes it lies."""
    for holder, inner in itertools.pairwise(node.lineage()):
        if inner.edge == "attribute" and is_private(holder.value, inner.key):
            return holder
    return node


def made_by_user(node: Node) -> Node:
    """Return this node, or the library's object that it is a part of, as of a `ParquetFile`.

    The user has no code that makes such a part, so a fix must replace the whole object.
    """
    node = public_holder(node)
    anchor = node.anchor()
    while anchor.edge == "attribute" and anchor.parent and _is_set_by_library(anchor):
        node = anchor.parent
        anchor = node.anchor()
    return node


def _is_set_by_library(attribute: Node) -> bool:
    """Whether the first class whose methods name this attribute is a library's."""
    lineage = attribute.lineage()
    kind = type(lineage[-2].value)
    if _holds_users_parts(kind):
        return False
    # The user's own package may be installed too. It is known by the dataset's classes.
    root = lineage[0]
    own_bases = code.own_bases(type(root.value)) if root.edge == "root" else []
    own_packages = set(map(code.package_of_class, own_bases))
    for base in kind.__mro__:
        methods = itertools.chain.from_iterable(map(code.functions_in, vars(base).values()))
        if any(attribute.key in names_in(method.__code__).attributes for method in methods):
            is_users = code.package_of_class(base) in own_packages
            return code.is_library(base.__module__) and not is_users
    return False
