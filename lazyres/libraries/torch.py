"""What torch knows of workers: whether this process is one, and which datasets they have."""

import functools
import gc
import sys
import types
from typing import Any

# A loader's dataset is reached through these, and through other datasets.
_LINKS = (dict, list, tuple, functools.partial, types.CellType)


def is_in_workers(owner: object) -> bool:
    """Whether running worker processes of any loader have a copy of `owner`."""
    if id(owner) not in _in_workers():
        return False
    gc.collect()  # a loader that is garbage ends its workers now
    return id(owner) in _in_workers()


def _in_workers() -> set[int]:
    if "torch.utils.data" not in sys.modules:
        return set()
    children = sys.modules["multiprocessing"].active_children()
    return _datasets_of(frozenset(child.pid for child in children)) if children else set()


@functools.lru_cache(maxsize=1)
def _datasets_of(children: frozenset[int]) -> set[int]:
    """Their ids. The search goes through the whole heap, so it is made once for these children."""
    from lazyres.system.private.torch import datasets_with_workers

    pending = datasets_with_workers()
    found: set[int] = set()
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found.add(id(value))
            pending += filter(_may_lead_to_dataset, _parts(value))
    return found


def _parts(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:
        return list(value.__closure__ or ())
    if type(value) in (dict, list, tuple) and len(value) > 256:
        first = next(iter(value.values() if type(value) is dict else value))
        if not _is_dataset(type(first)):  # a table of rows
            return []
    return gc.get_referents(value)


def _is_dataset(kind: type) -> bool:
    return bool(kind.__dictoffset__) and (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


def _may_lead_to_dataset(value: Any) -> bool:
    kind = type(value)
    if kind in _LINKS or kind is types.FunctionType:
        return True
    if issubclass(kind, type) or str(kind.__module__).startswith("lazyres.core"):
        return False
    return _is_dataset(kind) or str(kind.__module__).startswith("lazyres.loading")
