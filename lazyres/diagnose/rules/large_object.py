"""`large-object`: a container or array that each worker would copy."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from lazyres.diagnose import fixes
from lazyres.diagnose.inspection import code, graph
from lazyres.diagnose.inspection.graph import Node
from lazyres.diagnose.inspection.handles import handle_of
from lazyres.diagnose.report import Finding

LARGE = 100 * 10**6

_SAMPLE = 2000  # items measured of a container, and of all the containers in it together
_FEWEST = 16
_DEPTH = 50
# An item's references while it is measured: its container's, three here, and a few to spare.
_UNSHARED_REFERENCES = 8


def find(dataset: Any, pickled: dict[int, Any] | None, with_pickling: bool) -> Iterator[Finding]:
    """`pickled` is the bulk that pickling carried, by id, or None if it failed part of the way."""
    scale = _Scale(pickled, with_pickling)
    scale.weigh(Node(dataset), _SAMPLE, is_carried=False)
    for node, size in scale.large:
        yield Finding("large-object", node.path, _message(node, size), _fix(node))


class _Scale:
    """Estimates sizes from a sample of each container's items."""

    def __init__(self, pickled: dict[int, Any] | None, with_pickling: bool) -> None:
        self.pickled, self.with_pickling = pickled, with_pickling
        self.seen: dict[int, Any] = {}
        self.large: list[tuple[Node, float]] = []

    def weigh(self, node: Node, budget: int, is_carried: bool, depth: int = _DEPTH) -> float:
        """The bytes below `node`, without those that have been reported."""
        value, numpy = node.value, sys.modules["numpy"]
        if id(value) in self.seen or not depth or issubclass(type(value), type):
            return 0
        self.seen[id(value)] = value
        if graph.is_opaque(value) and type(value) not in graph.ATOMS:
            return 0
        is_carried = is_carried or self.pickled is None or id(value) in self.pickled
        if issubclass(type(value), numpy.ndarray):
            size = self._array(node, budget, is_carried, depth)
        elif type(value) in graph.ATOMS:
            size = sys.getsizeof(value)
        elif base := graph.container_type(value):
            size, count = base.__sizeof__(value), base.__len__(value)
            size += self._items(node, graph.items(value), count, budget, is_carried, depth)
        else:
            # A tensor adds nothing: workers share its memory under every start method.
            size = 64 + sum(
                self.weigh(Node(item, name, "attribute", node), budget, is_carried, depth - 1)
                for name, item in graph.attributes(value)
            )
            if code.is_dataset(type(value)) or code.own_bases(type(value)) or not node.parent:
                return size
        if size < LARGE or node.public() is not node:
            return size
        self.large.append((node, size))
        return 0

    def _array(self, node: Node, budget: int, is_carried: bool, depth: int) -> float:
        array = node.value
        if array.dtype.hasobject and array.dtype.names is None:
            items = enumerate(array.flat)
            return int(array.nbytes) + self._items(node, items, array.size, budget, True, depth)
        # Forked workers share an array's pages. A memmap was meant not to be in memory at all.
        is_copied = is_carried and (self.with_pickling or _is_memmap(array))
        return array.nbytes if is_copied else 0

    def _items(
        self, node: Node, items: Any, count: int, budget: int, is_carried: bool, depth: int
    ) -> float:
        stride = max(1, count // max(budget, _FEWEST)) | 1  # odd, for lists of alternating parts
        budget = budget * stride // max(1, count) if count > _FEWEST else budget
        is_dict, total = graph.container_type(node.value) is dict, 0.0
        for key, item in itertools.islice(items, 0, None, stride):
            for part in (key, item) if is_dict else (item,):
                references = sys.getrefcount(part)
                size = self.weigh(Node(part, key, "item", node), budget, is_carried, depth - 1)
                # One item stands for `stride` others, unless those are the very same object.
                shared = references > _UNSHARED_REFERENCES
                total += size * (max(1, stride / references) if shared else stride)
        return total


def _is_memmap(value: Any) -> bool:
    return issubclass(type(value), sys.modules["numpy"].memmap)


def _message(node: Node, size: float) -> str:
    start = f"This {type(node.value).__name__} takes about {fixes.size(size)}"
    if _is_memmap(node.value):
        return f"{start}. It pickles its contents, so each spawn or forkserver worker gets a copy."
    if hasattr(type(node.value), "__array_interface__") or type(node.value) in graph.ATOMS:
        return f"{start}, and each spawn or forkserver worker gets a copy."
    return (
        f"{start}, and each worker gets a copy: by pickle under spawn and forkserver, and page by "
        "page under fork, as reading it changes reference counts."
    )


def _fix(node: Node) -> str:
    value, base = node.value, graph.container_type(node.value)
    handle = handle_of(value)
    if handle and handle.reopenable:
        return f"{fixes.comment('Let each worker map the file itself:')}\nlazyres.adopt(dataset)"
    name = str(node.anchor().key).strip("_")
    advice = "Let all workers map that one file:"
    if base and any(code.is_dataset(type(v)) for v in itertools.islice(graph.values(value), 1)):
        advice = "The parts add up. In their class, keep each one's table in a file:"
        return f"{fixes.comment(advice)}\ntable = lazyres.pickle_dict(lambda self: self.table_path)"
    if node.anchor() is not node or node.parent is None:
        return fixes.declare(node, f'lazyres.pickle_dict("{name}.pkl")', advice)
    if issubclass(type(value), sys.modules["numpy"].ndarray) and not value.dtype.hasobject:
        save = f'np.save("{name}.npy", {node.path})'
        field = fixes.lazily(f'np.load("{name}.npy", mmap_mode="r")')
    elif base in (dict, list, tuple, set, frozenset):
        form = {dict: "dict({})", list: "dict(enumerate({}))", tuple: "dict(enumerate({}))"}
        mapping = form.get(base, "dict.fromkeys({})").format(node.path)
        save = f'with open("{name}.pkl", "wb") as file:\n    pickle.dump({mapping}, file)'
        field = f'lazyres.pickle_dict("{name}.pkl")'
        if base in (list, tuple):
            advice = (
                "Let all workers map it. Indexing and len work as before; a loop needs .values():"
            )
    else:
        advice = "Keep it in a file that each worker maps or reads in parts. Fill in the dots:"
        return fixes.declare(node, fixes.lazily(fixes.UNKNOWN), advice)
    return f"{fixes.comment('Save it once:')}\n{save}\n{fixes.declare(node, field, advice)}"
