"""Opening files and finding datasets with h5py, with errors that name the file.

Refusing a file that a writer has locked: the rows that it has yet to write read as zeros.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import importlib.util
import itertools
import os
import sys
import traceback
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from lazyres._formats.hdf5.file_object import AHEAD, FileObject
from lazyres._os import require
from lazyres._os.private.data_libraries import guard_lock_at_fork
from lazyres._storage.file import File


def locked(path: str) -> BlockingIOError:
    return BlockingIOError(
        errno.EAGAIN,
        f"{path} is locked by a program that has it open for writing, so rows may be missing. "
        "Wait until that program has closed the file.",
    )


def require_unlocked(file: File) -> None:
    """Test the lock as HDF5 does, which it cannot where lazyres reads the bytes for it."""
    # On Windows the writer's lock makes each read fail anyway.
    if sys.platform == "win32" or not os.path.isabs(file.identity):
        return
    if os.environ.get("HDF5_USE_FILE_LOCKING") in ("FALSE", "0"):
        return
    import fcntl

    try:
        with open(file.identity, "rb", buffering=0) as probe:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise locked(file.name) from None
    except OSError:  # the file system has no locks, or the file is open and has lost its name
        pass


if TYPE_CHECKING:
    import h5py

# Each object in a listing may cost a request, and a file may hold millions.
_LISTED = 30


@functools.cache
def load_plugins() -> None:
    """Register hdf5plugin's filters. A spawned worker does not inherit the parent's import."""
    require("h5py", "hdf5")
    if importlib.util.find_spec("hdf5plugin") is not None:
        importlib.import_module("hdf5plugin")


def open_file_object(file_object: FileObject, ahead: int = 0, /, **h5py_kwargs: Any) -> h5py.File:
    """h5py's own `File`, whose reads overlap only inside `file_object.run`.

    It is best left to close with its last reference: `close` scans all of the process's objects.
    """
    open_file = require("h5py", "hdf5").File
    guard_lock_at_fork()
    if h5py_kwargs.get("locking") not in (False, "false"):
        require_unlocked(file_object.file)

    def attempt() -> h5py.File:
        file_object.head()  # a miss here costs less than one inside HDF5
        return open_file(file_object, "r", **h5py_kwargs)

    try:
        file = file_object.run(attempt, AHEAD if file_object.file.size <= AHEAD else ahead)
    except OSError as error:
        raise explained(error, file_object.file.name) from error.__cause__
    file_object.is_open = True
    # HDF5 closes what is left after Python has ended, and crashes on a file object. That would be
    # the fate of a forked child, which keeps its parent's values.
    weakref.finalize(file.id, _close_if_alive, weakref.ref(file.id))  # also runs at exit
    return file


def _close_if_alive(reference: weakref.ref[h5py.h5f.FileID]) -> None:
    if identifier := reference():
        require("h5py", "hdf5").File(identifier).close()


def open_path(path: str, **h5py_kwargs: Any) -> h5py.File:
    """Open with HDF5's usual lock if the file system has locks, else without.

    Without comes second, because HDF5 then refuses the program's own `h5py.File(path)`: all
    handles of one file in a process must agree on locking.
    """
    open_file = functools.partial(require("h5py", "hdf5").File, path, "r", **h5py_kwargs)
    try:
        if "locking" not in h5py_kwargs:
            try:
                return open_file()
            except BlockingIOError:
                raise
            except OSError as error:
                if not any(sign in str(error) for sign in ("unable to lock", "locking flag")):
                    raise
            return open_file(locking=False)
        return open_file()
    except OSError as error:
        raise explained(error, path) from error.__cause__


def explained(error: Exception, file_name: str) -> Exception:
    """One of HDF5's errors in plain words, with the file's name. Other errors stay as they are."""
    if not _is_from_hdf5(error):
        return error
    text = str(error)
    if isinstance(error, BlockingIOError):
        return locked(file_name)
    if "already open for write" in text:
        return OSError(
            f"{file_name} is being written, or its writer has died. Wait for the writer. To read "
            f"it while it grows, use h5_file with swmr=True. HDF5 says: {text}"
        )
    if number := getattr(error, "errno", None):
        return OSError(number, os.strerror(number), file_name)
    if "signature not found" in text:
        return OSError(f"{file_name} is not an HDF5 file: it lacks the format's signature.")
    if "truncated file" in text:
        return OSError(f"{file_name} is cut off. Copy or write it again. HDF5 says: {text}")
    return OSError(f"Cannot read {file_name}, which may be damaged. HDF5 says: {text}")


def _is_from_hdf5(error: Exception) -> bool:
    """As opposed to an error of lazyres's `File`, which passed through h5py and names the file."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return bool(frame.f_globals.get("__name__", "").startswith("h5py."))


def find_dataset(file: h5py.File, name: str, file_name: str) -> h5py.Dataset:
    try:
        found = file[name]
    except KeyError as error:
        if file.get(name, getlink=True) is not None:
            problem = f"has {name!r}, but it cannot be opened: {error.args[0]}"
            raise KeyError(f"{file_name} {problem}") from None
        raise KeyError(f"{file_name} has no dataset {name!r}. {_contents(file)}") from None
    if not isinstance(found, require("h5py", "hdf5").Dataset):
        kind = type(found).__name__.lower()
        raise KeyError(f"{name!r} in {file_name} is a {kind}, not a dataset. {_contents(file)}")
    return found


def load_names(group: h5py.h5g.GroupID, path: bytes = b".") -> None:
    """Have HDF5 read a group's list of names, so that listing them will find it in memory.

    The listing itself must not miss: it sorts the names, and HDF5 1.14 crashes if it fails midway.
    """
    unsorted = require("h5py", "hdf5").h5.ITER_NATIVE
    group.links.iterate(lambda name: None, order=unsorted, obj_name=path)


def _contents(file: h5py.File) -> str:
    h5py = require("h5py", "hdf5")
    names: list[str] = []
    groups = deque([("", file)])
    while groups and len(names) <= _LISTED:
        prefix, group = groups.popleft()
        load_names(group.id)
        for key in itertools.islice(group, _LISTED + 1 - len(names)):
            names.append(f"{prefix}{key}")
            with contextlib.suppress(KeyError, OSError, RuntimeError):
                is_here = isinstance(group.get(key, getlink=True), h5py.HardLink)
                if is_here and isinstance(child := group[key], h5py.Group):
                    names[-1] += "/"
                    groups.append((names[-1], child))
    more = ", and more" if len(names) > _LISTED else ""
    return f"It has: {', '.join(names[:_LISTED]) or 'nothing'}{more}."


def missing_filters(dataset: h5py.Dataset) -> str:
    """Advice on the dataset's filters that this process lacks; empty if it has them all."""
    plist, h5z = dataset.id.get_create_plist(), require("h5py", "hdf5").h5z
    codes = [plist.get_filter(i)[0] for i in range(plist.get_nfilters())]
    if missing := [str(code) for code in codes if not h5z.filter_avail(code)]:
        return (
            f"needs HDF5 filter {', '.join(missing)}, which is not installed. "
            "For the common ones, run: pip install hdf5plugin"
        )
    return ""
