"""The two kinds of handle that a forked child must release before it can open its own.

lmdb refuses a path that is already open in the process. HDF5 finds the inherited open file and
reuses its descriptor, whose offset the parent shares. Everything else stays untouched.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from lazyres.core.worker import current_process

# Handles sit near the top of a value. These bounds keep a huge table from being walked, which
# would also copy its pages into the child.
_DEPTH = 3
_WIDTH = 4096
_OBJECTS = 50_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, str, bytes, int, float)


def release_inherited_handles() -> None:
    """Release the lmdb and read-only HDF5 handles in the parent's values, once a process."""
    process = current_process()
    if not process.inherited:
        return
    with process.lock:  # a second thread must not reopen while the first is still releasing
        h5py, lmdb = sys.modules.get("h5py"), sys.modules.get("lmdb")
        for held in process.inherited if h5py or lmdb else ():
            for item in itertools.islice(_walk(held.value, _DEPTH), _OBJECTS):
                # A handle that is closed already raises; it needs nothing more.
                with contextlib.suppress(Exception):
                    if lmdb and issubclass(type(item), lmdb.Environment):
                        item.close()
                    elif h5py and issubclass(type(item), h5py.HLObject) and item.file.mode == "r":
                        item.file.close()
        process.inherited = []


def _walk(value: Any, depth: int) -> Iterator[Any]:
    if issubclass(type(value), _OPAQUE):
        return
    yield value
    if depth:
        for child in list(itertools.islice(_children(value), _WIDTH)):
            yield from _walk(child, depth - 1)


def _children(value: Any) -> Iterable[Any]:
    # By type and raw attribute access: no code of the value's own may run in the child.
    if issubclass(type(value), dict):
        return dict.values(value)
    for sequence in (list, tuple):
        if issubclass(type(value), sequence):
            return sequence.__iter__(value)
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    return attributes.values()
