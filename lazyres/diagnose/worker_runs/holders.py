"""Which of a dataset's objects is behind a descriptor that a read has used."""

import os
import types
from typing import Any, NamedTuple

from lazyres.diagnose import replacing
from lazyres.diagnose.advice import Advice
from lazyres.diagnose.inspection import graph
from lazyres.diagnose.processes.events import Touched
from lazyres.loading import code
from lazyres.retrofit.objects import Node, container_type, packages_of, values

# Compiled readers of memory, not of files.
_IN_MEMORY = {"builtins", "collections", "array", "mmap", "_io", "re", "numpy", "torch", "pandas"}
_READS = ("__getitem__", "read", "fetch")


class Shared(NamedTuple):
    touched: Touched
    path: str = "dataset"
    fix: Advice | None = None
    #: The holder is the descriptor's number, which means nothing in a spawned worker.
    is_number: bool = False


def holder_of(touched: Touched, nodes: list[Node]) -> Shared:
    """The attribute with its number, else an object that names its file, else a compiled reader."""
    attributes = [part for node in nodes for part in graph.attribute_nodes(node)]
    numbers = [
        part
        for part in attributes
        if type(part.value) is int and part.value == touched.number and _may_be_descriptor(part.key)
    ]
    named = [node for node in nodes if graph.public(node) is not node and _names(node, touched)]
    compiled = [node for node in nodes if not touched.is_socket and _is_compiled_reader(node.value)]
    for found in (numbers, named, compiled):
        if holders := list(dict.fromkeys(map(graph.made_by_user, found))):
            # With several candidates, a fix could replace the wrong one.
            if len({holder.anchor() for holder in holders}) > 1:
                break
            fix = replacing.per_worker(holders[0], replacing.UNKNOWN)
            return Shared(touched, holders[0].path, fix, found is numbers)
    return Shared(touched)


def _may_be_descriptor(name: str) -> bool:
    return any(word in name.lower() for word in ("fd", "file", "desc", "handle"))


def _names(node: Node, touched: Touched) -> bool:
    held = (
        values(node.value) if container_type(node.value) else graph.attributes(node.value).values()
    )
    name = os.path.basename(touched.name)
    return any(type(item) is str and os.path.basename(item) == name for item in held)


def _is_compiled_reader(value: Any) -> bool:
    kind = type(value)
    if code.own_bases(kind) or not _IN_MEMORY.isdisjoint(packages_of(kind)[:-1] or ["builtins"]):
        return False
    methods = [vars(base)[name] for base in kind.__mro__ for name in _READS if name in vars(base)]
    return any(type(method) is not types.FunctionType for method in methods)
