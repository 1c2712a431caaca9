"""`sample-mismatch`: a `set_epoch` that persistent workers never see.

It is judged by its code. To call it would change the caller's epoch, where that is shared.
"""

import mmap
import sys
from collections.abc import Iterator
from typing import Any

from lazyres.diagnose import loaders
from lazyres.diagnose.advice import Fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.inspection import graph, methods
from lazyres.diagnose.report import Finding, finding
from lazyres.retrofit.objects import ATOMS, Node, packages_of

_MESSAGE = (
    "Its set_epoch changes only this process's copy. Persistent workers keep the one that they "
    "started with, so every epoch is like the first."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    loader, setters = evidence.loader, evidence.inventory.epoch_setters
    keeps_workers = loader is not None and loader.persistent_workers
    if setters and keeps_workers and not evidence.starts_no_processes:
        fix = loaders.changed(Fix.NEW_WORKERS, loader, persistent_workers=False)
        yield finding("sample-mismatch", setters[0], _MESSAGE, fix)


def setters(nodes: list[Node]) -> list[str]:
    """The paths of the objects whose `set_epoch` changes what their other methods read."""
    from torch.utils.data import IterableDataset, Sampler

    # A sampler runs in the main process, unless a stream reads it.
    is_stream = isinstance(nodes[0].value, IterableDataset)
    return [
        node.path
        for node in nodes
        if hasattr(type(node.value), "set_epoch")
        and (is_stream or not issubclass(type(node.value), Sampler))
        and not any(map(_sets_epoch_in_workers, node.lineage()))
        and _is_stale(node.value)
    ]


def _sets_epoch_in_workers(node: Node) -> bool:
    """As a `__getitem__` does that is given the epoch with its index."""
    return "set_epoch" in methods.named(type(node.value), methods.ENTRIES)


def _is_stale(value: Any) -> bool:
    kind, held = type(value), graph.attributes(value)
    named = methods.named(kind, ["set_epoch"])
    # A helper may be entered through any method.
    entries = methods.ENTRIES if any(hasattr(kind, name) for name in methods.ENTRIES) else dir(kind)
    read = methods.named(kind, set(entries) - {"set_epoch", "__init__"})
    used = [held.get(name) for name in named & read if not callable(getattr(kind, name, None))]
    if any(map(_is_shared_memory, used)):
        return False
    if "set_epoch" in named:  # it passes the epoch on, to objects that are judged for themselves
        return any(type(item) in ATOMS for item in used)
    return bool(used)


def _is_shared_memory(value: Any) -> bool:
    if issubclass(type(value), sys.modules["torch"].Tensor):
        return bool(value.is_shared())
    if issubclass(type(value), sys.modules["numpy"].ndarray):
        return value.base is not None and _is_shared_memory(value.base)
    is_map = type(value) in (mmap.mmap, memoryview)
    return is_map or not {"multiprocessing", "_ctypes"}.isdisjoint(packages_of(type(value)))
