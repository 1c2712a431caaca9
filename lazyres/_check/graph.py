"""How much memory a dataset's objects take, estimated from a sample of each container's items.

Which of a class's methods a worker enters, and what they change.

The objects that a dataset can reach, each with its path. None of their code is run.
"""

import ast
import collections
import contextlib
import functools
import gc
import inspect
import itertools
import operator
import sys
import textwrap
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lazyres._adopt.attributes import stored_attributes
from lazyres._adopt.handles import recognise
from lazyres._adopt.recipes.base import HandleInfo
from lazyres._fields.field import StandIn
from lazyres._fields.state import FieldState
from lazyres._objects import code
from lazyres._objects import walk as objects
from lazyres._objects.code import PARENT_ONLY, functions_in, names_in
from lazyres._objects.walk import ATOMS, Node, container_type, is_dataset, items, values
from lazyres._os.children import callers_stdio
from lazyres._os.private.python import CACHED_FUNCTION
from lazyres._runtime.scopes import ManagedValue, current_process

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
    found = stored_attributes(value)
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


_CHANGES = {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse"}
_CHANGES |= {"update", "setdefault", "move_to_end"}
#: The methods through which a worker enters a dataset, a transform or a sampler.
ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__", "forward")


def reached(kind: type, entries: Iterable[str]) -> list[types.FunctionType]:
    """The methods of these names, and those of the same class that they name in turn."""
    names, found = list(entries), []
    for name in names:
        for base in kind.__mro__:
            for function in functions_in(vars(base).get(name)):
                found.append(function)
                names += names_in(function.__code__)[1] - {*names, *PARENT_ONLY}
    return found


def named(kind: type, entries: Iterable[str]) -> set[str]:
    """The attributes that those methods name."""
    return {name for function in reached(kind, entries) for name in names_in(function.__code__)[1]}


def changes_in_place(function: types.FunctionType, name: str) -> bool:
    """Whether it has `x.name[key] = ...`, `x.name.append(...)`, `shuffle(x.name)` or the like."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return False
    changed: list[ast.expr] = []
    for node in ast.walk(tree):
        if (isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)) or (
            isinstance(node, ast.Attribute) and node.attr in _CHANGES
        ):
            changed.append(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("shuffle"):
            changed += node.args
    return any(ast.unparse(target).partition("[")[0].split(".")[-1] == name for target in changed)


LARGE = 100 * 10**6

_SAMPLE = 2000  # items measured of a container, and of all the containers in it together
_FEWEST = 16
_DEPTH = 50
# An item that only its container holds has about four references while it is measured. With many
# more it is probably one object repeated, as in `[row] * 1000`.
_UNSHARED_REFERENCES = 8
_CODE = (type, types.FunctionType, types.MethodType)


def is_arrow_column(kind: type) -> bool:
    """Where pyarrow is installed, pandas 3 keeps text in such buffers, without Python objects."""
    arrays = sys.modules.get("pandas.arrays")
    return issubclass(kind, getattr(arrays, "ArrowExtensionArray", ()))


def pieces(node: Node, seen: set[int], depth: int = _DEPTH) -> Iterator[Node]:
    """The data below `node`: its long containers, arrays and tables, each by every name it has."""
    kind = type(node.value)
    if issubclass(kind, _CODE) or (is_opaque(kind) and kind not in (str, bytes, bytearray)):
        return
    if (parts := _parts(node)) is None:
        yield node
    elif depth and id(node.value) not in seen:
        seen.add(id(node.value))
        for part in parts:
            yield from pieces(part, seen, depth - 1)


def _parts(node: Node) -> list[Node] | None:
    """What a holder of data holds: a dataset, a helper or a short document. None for data."""
    value, kind = node.value, type(node.value)
    if base := objects.container_type(value):
        is_short = base.__len__(value) <= _FEWEST and issubclass(base, list | dict)
        if is_short or objects.is_dataset(type(next(objects.values(value), None))):
            return [Node(item, key, "item", node) for key, item in objects.items(value)]
        return None
    if "pandas" in objects.packages_of(kind) or issubclass(kind, sys.modules["numpy"].ndarray):
        return None
    parts = attribute_nodes(node)
    is_open = parts and not any(is_private(value, part.key) for part in parts)
    return parts if is_open or objects.is_dataset(kind) or code.own_bases(kind) else None


class Scales:
    """Weighs objects, each only once.

    Forked workers share the pages of an array of numbers, so `is_copied(array, node)` says
    whether one counts. A tensor never does: workers share it under every start method.
    """

    def __init__(self, is_copied: Callable[[Any, Node], bool]) -> None:
        self._is_copied = is_copied
        self._seen: dict[int, Any] = {}

    def weigh(self, node: Node, budget: int = _SAMPLE, depth: int = _DEPTH) -> float:
        value, kind = node.value, type(node.value)
        if id(value) in self._seen or not depth or issubclass(kind, _CODE):
            return 0
        self._seen[id(value)] = value
        if kind in ATOMS:
            return sys.getsizeof(value)
        if issubclass(kind, sys.modules["numpy"].ndarray):
            if value.dtype.hasobject and value.dtype.names is None:
                items = enumerate(value.flat)
                return int(value.nbytes) + self._items(node, items, value.size, budget, depth)
            return value.nbytes if self._is_copied(value, node) else 0
        if is_arrow_column(kind):
            return value.nbytes if self._is_copied(value, node) else 0
        if is_opaque(kind) or handle_of(value):
            return 0
        if base := objects.container_type(value):
            own: int = base.__sizeof__(value)
            return own + self._items(node, objects.items(value), base.__len__(value), budget, depth)
        package = objects.packages_of(kind)[0]
        if package == "polars" and hasattr(kind, "estimated_size"):
            return value.estimated_size() if self._is_copied(value, node) else 0
        parts = attribute_nodes(node)
        if package == "pandas":  # its columns are in compiled classes, which have no `__dict__`
            parts = [Node(item, None, "capture", node) for item in gc.get_referents(value)]
        return 64 + sum(self.weigh(part, budget, depth - 1) for part in parts)

    def _items(self, node: Node, items: Any, count: int, budget: int, depth: int) -> float:
        stride = max(1, count // max(budget, _FEWEST)) | 1  # odd, for lists of alternating parts
        budget = budget * stride // max(1, count) if count > _FEWEST else budget
        is_dict, total = issubclass(type(node.value), dict), 0.0
        for key, item in itertools.islice(items, 0, None, stride):
            for part in (key, item) if is_dict else (item,):
                references = sys.getrefcount(part)
                size = self.weigh(Node(part, key, "item", node), budget, depth - 1)
                # One item stands for `stride` others, unless those are the very same object.
                shared = references > _UNSHARED_REFERENCES
                total += size * (max(1, stride / references) if shared else stride)
        return total


def budget_for(count: int) -> int:
    """The items to measure of each of so many pieces."""
    return max(_FEWEST, min(_SAMPLE, 10 * _SAMPLE // max(1, count)))


def of_fields(nodes: list[Node]) -> dict[str, float]:
    """By path, the large values of these objects' fields. Each worker builds one like it."""
    scales = Scales(lambda array, _: handle_of(array) is None)  # not one that maps a file
    built = [value for node in nodes for value, _ in field_values(node)]
    weighed = {value.path: scales.weigh(value, budget_for(len(built))) for value in built}
    return {path: size for path, size in weighed.items() if size >= LARGE}
