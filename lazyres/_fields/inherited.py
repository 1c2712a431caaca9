"""A forked child leaves its parent's values alone, but for handles that would block its own.

This finds the objects in those values. `RELEASERS` know which of them to release.

lmdb refuses a path that is already open in the process.

So threads share an environment, and a forked child must close the ones that it has inherited.

HDF5 finds a file that a forked child has inherited, and reuses its descriptor.

The parent shares that descriptor's offset, so the child must close the file before it opens it.
"""

import contextlib
import itertools
import logging
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from lazyres._os.memory import make_private, mapped_files
from lazyres._runtime.scopes import current_process


def release_h5py_files(objects: Iterable[Any]) -> None:
    """Close the read-only files, in one pass: each `File.close` scans every open identifier."""
    if (h5py := sys.modules.get("h5py")) is None:
        return
    h5f, h5i = h5py.h5f, h5py.h5i
    handles = [item for item in objects if issubclass(type(item), h5py.HLObject)]
    handles = [item for item in handles if not getattr(item, "_lazyres_is_idle", False)]
    read_only = (file for file in (h.file for h in handles if h) if file.mode == "r")
    # The core driver's file is all in memory, which the child would have to load again.
    files = {file.id.id: file for file in read_only if file.driver != "core"}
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


def process_wide_types() -> tuple[type, ...]:
    environment = getattr(sys.modules.get("lmdb"), "Environment", None)
    return () if environment is None else (environment,)


def release_lmdb_environments(objects: Iterable[Any]) -> None:
    if kinds := process_wide_types():
        for env in [item for item in objects if issubclass(type(item), kinds)]:
            close_inherited(env)


def close_inherited(env: Any, path: str | None = None) -> None:
    # Closing frees the places of its transactions in the table of readers, and they are the
    # parent's: a writer could then overwrite what the parent is reading. So the child closes it
    # against a private copy of the table, or not at all.
    try:
        path, readers = path or env.path(), env.info()["num_readers"]
    except sys.modules["lmdb"].Error:  # closed already
        return
    tables = os.path.join(path, "lock.mdb"), f"{path}-lock"
    if any(map(make_private, tables)) or _after_chdir(tables) or not readers:
        env.close()
    else:
        logging.getLogger("lazyres").warning(
            "This process cannot safely close its parent's lmdb at %s, so lmdb may refuse to open "
            "it again. Call lazyres.close(dataset) before workers start, or spawn them.",
            path,
        )


def _after_chdir(tables: Iterable[str]) -> bool:
    """lmdb keeps a relative path as it was given. The one mapped file that ends so is its table."""
    endings = tuple(f"/{os.path.normpath(table).replace('../', '')}" for table in tables)
    found = {path for *_, path in mapped_files() if path.endswith(endings)}
    return len(found) == 1 and make_private(found.pop())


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
