"""What `adopt` and `check` share as they go through a dataset: paths, containers, what to skip.

Types and raw storage are used throughout. A property, a `__getattr__` or a container's own
`__iter__` might build a field, consume a stream or never return.
"""

from __future__ import annotations

import collections
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from lazyres._objects.code import is_dataset as is_dataset

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
# An OrderedDict keeps its order apart from its dict's, so it comes first.
CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)
# The files, pipes and sockets of these packages are meant to be inherited.
_HARMLESS = {
    *("logging", "loguru", "structlog", "tqdm", "rich", "wandb", "tensorboard", "tensorboardX"),
    *("multiprocessing", "ray", "unittest", "_pytest"),
}


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """An object and the way to it. `key` is a name, or an item's index."""

    value: Any
    key: Any = "dataset"
    #: How `parent` leads here. A "variable" is a global or a closure's, and starts a new path. A
    #: "capture" is the inside of a function or a partial, which no expression names.
    edge: Literal["root", "attribute", "item", "class", "variable", "capture"] = "root"
    parent: Node | None = None

    def lineage(self) -> list[Node]:
        """The nodes that the path is made of, outermost first."""
        nodes = [self]
        while nodes[-1].parent and nodes[-1].edge != "variable":
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def anchor(self) -> Node:
        """This node, or the attribute that holds the container or function it is in."""
        return next(n for n in reversed(self.lineage()) if n.edge not in ("item", "capture"))

    @property
    def name(self) -> str:
        """The anchor's name alone: "db" for `dataset.db[0]`, `module.db` and a cached `db()`."""
        return str(self.anchor().key).removesuffix("()").rpartition(".")[2]

    @property
    def path(self) -> str:
        return self.path_from(str(self.lineage()[0].key))

    def path_from(self, root: str) -> str:
        return root + "".join(node._step() for node in self.lineage()[1:])

    def _step(self) -> str:
        if self.edge != "item":
            return "" if self.edge == "capture" else f".{self.key}"
        parts = self.key if type(self.key) is tuple else [self.key]
        return f"[{self.key!r:.60}]" if all(type(p) in ATOMS for p in parts) else "[...]"


def package_of(namespace: dict[str, Any]) -> str:
    """Return the top-level package of the module that has these globals."""
    return str(namespace.get("__name__")).partition(".")[0]


def packages_of(kind: type) -> list[str]:
    return [str(base.__module__).partition(".")[0] for base in kind.__mro__]


def is_opaque(kind: type) -> bool:
    """Whether there is no need to look into objects of this type."""
    packages = packages_of(kind)
    # Fields and placeholders: the values in them never leave their process.
    is_ours = packages[0] == "lazyres" and not issubclass(
        kind, (*CONTAINERS, types.SimpleNamespace)
    )
    is_harmless = issubclass(kind, types.ModuleType) or not _HARMLESS.isdisjoint(packages)
    # Each of xarray's objects refers to this cache, which has every open file of the process.
    is_harmless |= packages[0] == "xarray" and kind.__name__ == "LRUCache"
    return (kind in ATOMS or is_ours or is_harmless) and not is_dataset(kind)


def container_type(value: object) -> Any:
    for base in CONTAINERS:
        if issubclass(type(value), base):
            return base
    return None


def values(container: Any) -> Iterator[Any]:
    base = container_type(container)
    read: Callable[[Any], Iterable[Any]] = base.values if issubclass(base, dict) else base.__iter__
    return iter(read(container))


def items(container: Any) -> Iterator[tuple[Any, Any]]:
    base = container_type(container)
    return iter(base.items(container)) if issubclass(base, dict) else enumerate(values(container))
