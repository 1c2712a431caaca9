"""A forked child leaves its parent's values alone, but for handles that would block its own.

This finds the objects in those values. `RELEASERS` know which of them to release.
"""

import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from lazyres.core.worker import current_process
from lazyres.libraries.h5py import release_h5py_files
from lazyres.libraries.lmdb import release_lmdb_environments

RELEASERS = (release_h5py_files, release_lmdb_environments)

# Handles sit near the top of a value. These bounds keep a huge table from being walked, which
# would also copy its pages into the child.
_DEPTH = 3
_WIDTH = 4096
_OBJECTS = 50_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, str, bytes, int, float)


def release_inherited_handles() -> None:
    """Call this before opening anything. It acts once in a process."""
    process = current_process()
    if not process.inherited:
        return
    with process.lock:  # a second thread must not reopen while the first is still releasing
        for release in RELEASERS:
            walks = (_walk(held.value, _DEPTH) for held in process.inherited)
            release(item for walk in walks for item in itertools.islice(walk, _OBJECTS))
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
