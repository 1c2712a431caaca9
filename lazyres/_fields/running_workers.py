"""Refusing a change to a field's owner while the running workers of any loader have a copy."""

import functools
import gc
import sys
import types

from lazyres._objects.bases import FieldBase
from lazyres._objects.walk import Node, attributes, length, referents, values, walk
from lazyres._runtime.errors import ResourceError

# Besides other datasets, these can lie on the way from a loader to a dataset.
_LINK_CLASSES = (dict, list, tuple, functools.partial, types.FunctionType)
_DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__")
# A longer container is a table of rows, unless it starts with a dataset.
_MAX_ITEMS = 256


def require_no_workers(owner: object, what_happened: str) -> None:
    if id(owner) not in _ids_in_workers():
        return
    gc.collect()  # a loader that is garbage ends its workers now
    if id(owner) in _ids_in_workers():
        raise ResourceError(
            f"{what_happened}, but a loader's workers are running with their own copy of the "
            "dataset, and would go on with the old value. Delete that loader and its iterator "
            "first, or leave out persistent_workers and make the change between epochs."
        )


def _ids_in_workers() -> set[int]:
    if "torch.utils.data" not in sys.modules:
        return set()
    pids = frozenset(child.pid for child in sys.modules["multiprocessing"].active_children())
    return _ids_of_datasets(pids) if pids else set()


@functools.lru_cache(maxsize=1)
def _ids_of_datasets(worker_pids: frozenset[int]) -> set[int]:
    """Finding the loaders takes a scan of the whole heap, so it is done once for these workers."""
    from lazyres._os.private.torch import datasets_with_workers

    roots = map(Node, datasets_with_workers())
    return {id(node.value) for root in roots for node in walk(root, _links)}


def _links(node: Node) -> list[Node]:
    """Return what `node` holds that may lead to a dataset. A table's rows are skipped."""
    holder = node.value
    if length(holder) <= _MAX_ITEMS or _is_dataset_like(type(next(values(holder)))):
        parts = referents(holder, longest=sys.maxsize, rows=0)
    else:  # a dataset that derives from `list` may keep another dataset beside its rows
        parts = list(attributes(holder).values())
    return [Node(part) for part in parts if _may_lead_to_dataset(type(part))]


def _may_lead_to_dataset(kind: type) -> bool:
    return kind in _LINK_CLASSES or _is_dataset_like(kind)


def _is_dataset_like(kind: type) -> bool:
    # A field has a `__getitem__` only to raise a helpful error.
    if issubclass(kind, type | FieldBase) or not kind.__dictoffset__:
        return False
    return any(hasattr(kind, name) for name in _DATASET_METHODS)
