"""How much memory a dataset's objects take, estimated from a sample of each container's items."""

import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from lazyres._check.graph import attribute_nodes, field_values, handle_of, is_private
from lazyres._objects.code import is_dataset, is_subclass, own_bases, package_of_class, packages_of
from lazyres._objects.walk import ATOMS, Node, container_type, is_opaque, items, length, values

#: From this size on, a copy in each worker is worth a finding.
LARGE_BYTES = 100 * 10**6

# How many items are measured of a container, and of all the containers in it together.
_MOST_ITEMS = 2000
# A container of so few items is measured whole.
_FEW_ITEMS = 16
_MOST_ITEMS_OF_ALL_PIECES = 10 * _MOST_ITEMS
# Far below the recursion limit.
_MAX_DEPTH = 50
# Bytes, for an object without its attributes.
_OBJECT_SIZE = 64
# An item that only its container holds has about four references while it is measured. With many
# more it is probably one object repeated, as in `[row] * 1000`.
_UNSHARED_REFERENCES = 8
_CODE = (type, types.FunctionType, types.MethodType)


def is_arrow_column(kind: type) -> bool:
    """Where pyarrow is installed, pandas 3 keeps text in such buffers, without Python objects."""
    return is_subclass(kind, "pandas.arrays", "ArrowExtensionArray")


def large_field_values(nodes: list[Node]) -> dict[str, float]:
    """Return the size of each large value of these objects' fields, by its path."""
    # Each worker builds such a value anew. Only an array that maps a file is still shared.
    estimator = SizeEstimator(is_copied=lambda array, _: handle_of(array) is None)
    built = [value for node in nodes for value, _ in field_values(node)]
    budget = item_budget(len(built))
    sizes = {value.path: estimator.size_of(value, budget) for value in built}
    return {path: size for path, size in sizes.items() if size >= LARGE_BYTES}


def item_budget(pieces: int) -> int:
    """Return how many items to measure of each of so many pieces of data."""
    share = _MOST_ITEMS_OF_ALL_PIECES // max(1, pieces)
    return max(_FEW_ITEMS, min(_MOST_ITEMS, share))


def data_pieces(node: Node, seen: set[int], depth: int = _MAX_DEPTH) -> Iterator[Node]:
    """Yield the long containers, arrays and tables below `node`, once for each path to them."""
    kind = type(node.value)
    if issubclass(kind, _CODE) or (is_opaque(kind) and kind not in (str, bytes, bytearray)):
        return
    parts = _parts_of_holder(node)
    if parts is None:
        yield node
    elif depth and id(node.value) not in seen:
        seen.add(id(node.value))
        for part in parts:
            yield from data_pieces(part, seen, depth - 1)


def _parts_of_holder(node: Node) -> list[Node] | None:
    """Return the parts of a dataset, a helper or a short list or dict. None for a piece of data."""
    value = node.value
    kind = type(value)
    if container_type(value):
        is_short = length(value) <= _FEW_ITEMS and issubclass(kind, list | dict)
        first_item = next(values(value), None)
        if is_short or is_dataset(type(first_item)):
            return [Node(item, key, "item", node) for key, item in items(value)]
        return None
    if "pandas" in packages_of(kind) or is_subclass(kind, "numpy", "ndarray"):
        return None
    parts = attribute_nodes(node)
    if is_dataset(kind) or own_bases(kind):
        return parts
    # The user could not replace a private part of a library's object, so that counts as one piece.
    if not parts or any(is_private(value, part.key) for part in parts):
        return None
    return parts


class SizeEstimator:
    """Estimates the bytes that a worker's copy of an object takes. It counts each object once.

    Forked workers share the pages of an array of numbers, so `is_copied(array, node)` says
    whether one counts. A tensor never does: workers share it under every start method.
    """

    def __init__(self, is_copied: Callable[[Any, Node], bool]) -> None:
        self._is_copied = is_copied
        self._seen: dict[int, object] = {}

    def size_of(self, node: Node, budget: int = _MOST_ITEMS, depth: int = _MAX_DEPTH) -> float:
        """Return the size of an object and its parts, from about `budget` of their items."""
        value = node.value
        kind = type(value)
        if id(value) in self._seen or not depth or issubclass(kind, _CODE):
            return 0
        self._seen[id(value)] = value
        if kind in ATOMS:
            return sys.getsizeof(value)
        is_array = is_subclass(kind, "numpy", "ndarray")
        if is_array and value.dtype.hasobject and value.dtype.names is None:
            contents = self._size_of_items(node, enumerate(value.flat), value.size, budget, depth)
            return int(value.nbytes) + contents
        if is_array or is_arrow_column(kind):
            return value.nbytes if self._is_copied(value, node) else 0
        if is_opaque(kind) or handle_of(value):
            return 0
        if container_type(value):
            contents = self._size_of_items(node, items(value), length(value), budget, depth)
            return int(container_type(value).__sizeof__(value)) + contents
        package = package_of_class(kind)
        if package == "polars" and hasattr(kind, "estimated_size"):
            return value.estimated_size() if self._is_copied(value, node) else 0
        if package == "pandas":  # its columns are in compiled classes, which have no `__dict__`
            parts = [Node(part, None, "capture", node) for part in gc.get_referents(value)]
        else:
            parts = attribute_nodes(node)
        return _OBJECT_SIZE + sum(self.size_of(part, budget, depth - 1) for part in parts)

    def _size_of_items(
        self, node: Node, pairs: Iterator[tuple[Any, Any]], count: int, budget: int, depth: int
    ) -> float:
        """Measure every nth of a container's `count` items, and scale the result up."""
        stride = max(1, count // max(budget, _FEW_ITEMS))
        if stride % 2 == 0:  # in a list of alternating parts, it would see only one kind
            stride += 1
        if count > _FEW_ITEMS:  # the measured items share the budget
            budget = budget * stride // count
        is_dict = issubclass(type(node.value), dict)
        total = 0.0
        for key, item in itertools.islice(pairs, 0, None, stride):
            for part in (key, item) if is_dict else (item,):
                references = sys.getrefcount(part)
                size = self.size_of(Node(part, key, "item", node), budget, depth - 1)
                # One item stands for `stride` others, unless those are the very same object.
                is_repeated = references > _UNSHARED_REFERENCES
                total += size * (max(1, stride / references) if is_repeated else stride)
        return total
