"""Releasing the inherited handles that would keep a forked child from opening its own.

A child leaves the values of its parent's fields alone, with two exceptions:

- HDF5 notices that a file is open already, and reuses the inherited descriptor. The parent shares
  that descriptor's offset, so their reads would disturb each other.
- lmdb refuses a path that is open in the process. For the same reason, threads share one
  environment.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from lazyres._objects.code import is_subclass
from lazyres._objects.walk import Node, container_type, is_skipped, stored_attributes, values, walk
from lazyres._os.memory import make_private, mapped_files
from lazyres._runtime.scopes import current_process, logger

# Handles sit near the top of a value. These bounds keep a huge table from being walked, which
# would also copy its pages into the child.
_MAX_DEPTH = 3
_MAX_ITEMS = 4096
_MAX_OBJECTS = 50_000


class ReopeningFile:
    """An h5py file of lazyres's that closes while it is unused, and reopens at any use."""

    def is_idle(self) -> bool:
        """Whether HDF5 holds nothing of the file at present."""
        raise NotImplementedError


def release_inherited_handles() -> None:
    """Call this before opening anything. It acts once in a process."""
    process = current_process()
    if not process.inherited:
        return
    with process.lock:  # a second thread must not reopen while the first is still releasing
        release_handles(_objects_in(held.value for held in process.inherited))
        process.inherited = []


def release_handles(objects: Iterable[object]) -> None:
    """Close the HDF5 files and lmdb environments among these inherited objects."""
    if sys.modules.get("h5py") is None and sys.modules.get("lmdb") is None:
        return  # before `objects` starts a walk that could find nothing
    h5py_objects = []
    environments = []
    for value in objects:
        if is_subclass(type(value), "h5py", "HLObject"):
            h5py_objects.append(value)
        elif is_subclass(type(value), "lmdb", "Environment"):
            environments.append(value)
    _close_h5py_files(h5py_objects)
    for environment in environments:
        close_inherited(environment)


def process_wide_types() -> tuple[type, ...]:
    """Return the classes of the handles that a process can open only once.

    They are for `issubclass`, not for `is`: after a mount, lmdb's name holds a stand-in.
    """
    environment = getattr(sys.modules.get("lmdb"), "Environment", None)
    return () if environment is None else (environment,)


def _objects_in(field_values: Iterable[object]) -> Iterator[object]:
    for value in field_values:
        for node in walk(Node(value), _contents, max_objects=_MAX_OBJECTS, max_depth=_MAX_DEPTH):
            yield node.value


def _contents(node: Node) -> list[Node]:
    """Return what an object stores. A handle that its code only names is not the field's."""
    contents = list(stored_attributes(node.value).values())
    if container_type(node.value):
        contents += itertools.islice(values(node.value), _MAX_ITEMS)
    return [Node(value) for value in contents if not is_skipped(type(value))]


def _close_h5py_files(h5py_objects: list[Any]) -> None:
    """Close the files in one pass, since each `File.close` would scan every open identifier."""
    files = _files_to_close(h5py_objects)
    if not files:
        return
    h5f = sys.modules["h5py"].h5f
    h5i = sys.modules["h5py"].h5i
    members = []
    for identifier in h5f.get_obj_ids(types=h5f.OBJ_ALL & ~h5f.OBJ_FILE):
        with contextlib.suppress(Exception):  # a data type may belong to no file
            if h5i.get_file_id(identifier).id in files:
                members.append(identifier)
    for identifier in [*members, *files.values()]:
        while identifier.valid:
            h5i.dec_ref(identifier)


def _files_to_close(h5py_objects: list[Any]) -> dict[int, Any]:
    """Return the `FileID` of each open, read-only file that these objects are in, by its number."""
    files = {}
    for handle in h5py_objects:
        if issubclass(type(handle), ReopeningFile) and handle.is_idle():
            continue  # any question to h5py would reopen it
        if not handle:  # it is closed
            continue
        file = handle.file
        # The core driver's file is all in memory, which the child would have to load again.
        if file.mode == "r" and file.driver != "core":
            files[file.id.id] = file.id
    return files


def close_inherited(environment: Any, path: str | None = None) -> None:
    """Close the parent's lmdb environment in this child, if that is safe.

    Closing frees the entries of its transactions in lmdb's table of readers. Those entries are the
    parent's, so a writer could then overwrite what the parent is reading. The child therefore
    closes the environment against a private copy of the table, or if there are no readers.
    """
    try:
        path = path or environment.path()
        readers = environment.info()["num_readers"]
    except sys.modules["lmdb"].Error:  # it is closed already
        return
    if _make_reader_table_private(path) or not readers:
        environment.close()
    else:
        logger.warning(
            "This process cannot safely close its parent's lmdb at %s, so lmdb may refuse to open "
            "it again. Call lazyres.close(dataset) before workers start, or spawn them.",
            path,
        )


def _make_reader_table_private(path: str) -> bool:
    # The second name is that of an environment with `subdir=False`.
    tables = [os.path.join(path, "lock.mdb"), f"{path}-lock"]
    if any(map(make_private, tables)):
        return True
    # lmdb keeps a relative path as it was given, which leads nowhere after a `chdir`. If only one
    # mapped file ends with that path, it is the table.
    endings = tuple(f"/{os.path.normpath(table).replace('../', '')}" for table in tables)
    candidates = {file for *_, file in mapped_files() if file.endswith(endings)}
    return len(candidates) == 1 and make_private(candidates.pop())
