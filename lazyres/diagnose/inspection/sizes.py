"""How much memory a dataset's objects take, estimated from a sample of each container's items."""

import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from lazyres.diagnose.inspection import graph
from lazyres.loading import code
from lazyres.retrofit import objects
from lazyres.retrofit.objects import ATOMS, Node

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
    if issubclass(kind, _CODE) or (graph.is_opaque(kind) and kind not in (str, bytes, bytearray)):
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
    parts = graph.attribute_nodes(node)
    is_open = parts and not any(graph.is_private(value, part.key) for part in parts)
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
        if graph.is_opaque(kind) or graph.handle_of(value):
            return 0
        if base := objects.container_type(value):
            own: int = base.__sizeof__(value)
            return own + self._items(node, objects.items(value), base.__len__(value), budget, depth)
        package = objects.packages_of(kind)[0]
        if package == "polars" and hasattr(kind, "estimated_size"):
            return value.estimated_size() if self._is_copied(value, node) else 0
        parts = graph.attribute_nodes(node)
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
    scales = Scales(lambda array, _: graph.handle_of(array) is None)  # not one that maps a file
    built = [value for node in nodes for value, _ in graph.field_values(node)]
    weighed = {value.path: scales.weigh(value, budget_for(len(built))) for value in built}
    return {path: size for path, size in weighed.items() if size >= LARGE}
