"""The two kinds of handle that a forked child must release before it can open its own.

lmdb refuses a path that is already open in the process. HDF5 finds the inherited open file and
reuses its descriptor, whose offset the parent shares. Everything else stays untouched.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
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

_MAP_FIXED = 0x10  # the mmap module has no name for it


def release_inherited_handles() -> None:
    """Release the lmdb and read-only HDF5 handles in the parent's values, once a process."""
    process = current_process()
    if not process.inherited:
        return
    with process.lock:  # a second thread must not reopen while the first is still releasing
        h5py, lmdb = sys.modules.get("h5py"), sys.modules.get("lmdb")
        items = [
            item
            for held in (process.inherited if h5py or lmdb else ())
            for item in itertools.islice(_walk(held.value, _DEPTH), _OBJECTS)
        ]
        if h5py:
            _close_hdf5(h5py, [item for item in items if issubclass(type(item), h5py.HLObject)])
        if lmdb:
            for item in items:
                if issubclass(type(item), lmdb.Environment):
                    with contextlib.suppress(lmdb.Error):  # closed already
                        _detach_lock_table(item.path())
                        item.close()
        process.inherited = []


def _close_hdf5(h5py: Any, handles: list[Any]) -> None:
    """`File.close` in one pass. Each call of it scans every open identifier."""
    h5f, h5i = h5py.h5f, h5py.h5i
    files = {file.id.id: file for file in (h.file for h in handles if h) if file.mode == "r"}
    if not files:
        return
    members = []
    for identifier in h5f.get_obj_ids(types=h5f.OBJ_ALL & ~h5f.OBJ_FILE):
        with contextlib.suppress(Exception):  # a type that belongs to no file
            if h5i.get_file_id(identifier).id in files:
                members.append(identifier)
    for identifier in [*members, *(file.id for file in files.values())]:
        while identifier.valid:
            h5i.dec_ref(identifier)


def _detach_lock_table(path: str) -> None:
    """Give this process a private copy of an lmdb environment's table of readers.

    Closing an environment frees the slots of its open transactions, and those are the parent's.
    """
    names = (os.path.join(path, "lock.mdb"), f"{path}-lock")
    tables = {os.fsencode(os.path.realpath(name)) for name in names}
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps.read().splitlines():
            span, *_, name = line.split(maxsplit=5)
            if name in tables:
                start, end = (int(address, 16) for address in span.split(b"-"))
                table = ctypes.string_at(start, end - start)
                if libc.mmap(start, end - start, access, flags, -1, 0) == start:
                    ctypes.memmove(start, table, len(table))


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
