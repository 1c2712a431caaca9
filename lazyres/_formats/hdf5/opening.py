"""Opening files and finding datasets with h5py, with plain errors that name the file."""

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

import h5py

from lazyres._formats.hdf5.file_object import READ_AHEAD, FileObject
from lazyres._os.private.data_libraries import guard_lock_at_fork
from lazyres._storage.file import File

# An error lists this many of a file's names. Each may cost a request, and a file may hold millions.
_MAX_LISTED_NAMES = 30


def open_file_object(
    file_object: FileObject, read_ahead: int = 0, /, **h5py_kwargs: object
) -> h5py.File:
    """Open a plain `h5py.File`, whose reads overlap only inside `file_object.run`.

    Leave it to close with its last reference, since `close` scans all of the process's objects.
    """
    _load_plugins()
    guard_lock_at_fork()
    if h5py_kwargs.get("locking") not in (False, "false"):
        _require_unlocked(file_object.file)
    if file_object.file.size <= READ_AHEAD:
        read_ahead = READ_AHEAD  # one request then fetches the whole file

    def attempt() -> h5py.File:
        file_object.first_block()  # a miss here costs less than one inside HDF5
        return h5py.File(file_object, "r", **h5py_kwargs)

    try:
        file = file_object.run(attempt, read_ahead)
    except OSError as error:
        raise explained(error, file_object.file.name) from error.__cause__
    file_object.is_open = True
    # HDF5 closes its remaining files after Python has ended, and crashes if one is a file object. A
    # forked child always has such files, as it keeps its parent's values. A finalizer runs at exit.
    weakref.finalize(file.id, _close_if_alive, weakref.ref(file.id))
    return file


def _close_if_alive(reference: weakref.ref[h5py.h5f.FileID]) -> None:
    file_id = reference()
    if file_id is not None and file_id.valid:
        h5py.File(file_id).close()


def open_path(path: str, **h5py_kwargs: object) -> h5py.File:
    """Open a local file with HDF5's usual lock, or without one if the file system has no locks.

    All handles of a file in one process must agree on locking. If this began without the lock,
    HDF5 would refuse the program's own `h5py.File(path)`.
    """
    _load_plugins()
    try:
        try:
            return h5py.File(path, "r", **h5py_kwargs)
        except OSError as error:
            if "locking" in h5py_kwargs or not _may_open_without_lock(error):
                raise
        return h5py.File(path, "r", locking=False, **h5py_kwargs)
    except OSError as error:
        raise explained(error, path) from error.__cause__


def _may_open_without_lock(error: OSError) -> bool:
    """Whether the file system has no locks, or the program has the file open without one."""
    if isinstance(error, BlockingIOError):  # a writer holds the lock
        return False
    return "unable to lock" in str(error) or "locking flag" in str(error)


def _require_unlocked(file: File) -> None:
    """Refuse a local file that a writer has locked, since its unwritten rows would read as zeros.

    HDF5 makes this test itself, but cannot make it on a file object.
    """
    if sys.platform == "win32":  # there the writer's lock makes each read fail anyway
        return
    is_on_disk = os.path.isabs(file.identity)
    if not is_on_disk or os.environ.get("HDF5_USE_FILE_LOCKING") in ("FALSE", "0"):
        return
    import fcntl

    try:
        with open(file.identity, "rb", buffering=0) as probe:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _locked_error(file.name) from None
    except OSError:  # the file system has no locks, or the open file has lost its name
        pass


@functools.cache
def _load_plugins() -> None:
    """Register hdf5plugin's filters. A spawned worker does not inherit its parent's import."""
    if importlib.util.find_spec("hdf5plugin") is not None:
        importlib.import_module("hdf5plugin")


def find_dataset(file: h5py.File, name: str, file_name: str) -> h5py.Dataset:
    """The dataset `name`. If there is none, the `KeyError` lists what the file has."""
    try:
        found = file[name]
    except KeyError as error:
        if file.get(name, getlink=True) is not None:
            message = f"{file_name} has {name!r}, but it cannot be opened: {error.args[0]}"
        else:
            message = f"{file_name} has no dataset {name!r}. {_describe_contents(file)}"
        raise KeyError(message) from None
    if not isinstance(found, h5py.Dataset):
        kind = "group" if isinstance(found, h5py.Group) else "datatype"
        contents = _describe_contents(file)
        raise KeyError(f"{name!r} in {file_name} is a {kind}, not a dataset. {contents}")
    return found


def _describe_contents(file: h5py.File) -> str:
    """A sentence with the file's first names, breadth first. A group's name ends in a slash."""
    names: list[str] = []
    groups = deque([("", file)])
    while groups and len(names) <= _MAX_LISTED_NAMES:
        prefix, group = groups.popleft()
        load_names(group.id)
        # One name beyond the limit tells that there are more.
        for key in itertools.islice(group, _MAX_LISTED_NAMES + 1 - len(names)):
            subgroup = _open_subgroup(group, key)
            if subgroup is None:
                names.append(f"{prefix}{key}")
            else:
                names.append(f"{prefix}{key}/")
                groups.append((names[-1], subgroup))
    if len(names) > _MAX_LISTED_NAMES:
        names[-1] = "and more"
    return f"It has: {', '.join(names) or 'nothing'}."


def _open_subgroup(group: h5py.Group, key: str) -> h5py.Group | None:
    """The member `key`, if it is a readable group behind a hard link."""
    with contextlib.suppress(KeyError, OSError, RuntimeError):
        if isinstance(group.get(key, getlink=True), h5py.HardLink):
            member = group[key]
            if isinstance(member, h5py.Group):
                return member
    return None


def load_names(group: h5py.h5g.GroupID, path: bytes = b".") -> None:
    """Have HDF5 read a group's names, so that a listing will find them in memory.

    A listing sorts the names, and HDF5 1.14 crashes if a read fails in the middle of that. This
    pass is unsorted, so it may miss.
    """
    group.links.iterate(lambda name: None, order=h5py.h5.ITER_NATIVE, obj_name=path)


def explained(error: Exception, file_name: str) -> Exception:
    """One of HDF5's errors in plain words, with the file's name. Any other error stays as it is."""
    if not _is_from_hdf5(error):
        return error
    if isinstance(error, BlockingIOError):
        return _locked_error(file_name)
    text = str(error)
    if "already open for write" in text:
        return OSError(
            f"{file_name} is being written, or its writer has died. Wait for the writer. To read "
            f"it while it grows, use h5_file with swmr=True. HDF5 says: {text}"
        )
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, os.strerror(error.errno), file_name)
    if "signature not found" in text:
        return OSError(f"{file_name} is not an HDF5 file: it lacks the format's signature.")
    if "truncated file" in text:
        return OSError(f"{file_name} is cut off. Copy or write it again. HDF5 says: {text}")
    return OSError(f"Cannot read {file_name}, which may be damaged. HDF5 says: {text}")


def is_about_external_link(error: KeyError) -> bool:
    """Whether an older h5py has looked for an external link's file on the local disk, in vain.

    A newer one asks the file object for that file, and so gets `OtherFileNeeded`.
    """
    return "unable to open external file" in str(error)


def _is_from_hdf5(error: Exception) -> bool:
    """False for an error of our `File`, which only passed through h5py and names the file."""
    last_frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return str(last_frame.f_globals.get("__name__")).startswith("h5py.")


def _locked_error(file_name: str) -> BlockingIOError:
    return BlockingIOError(
        errno.EAGAIN,
        f"{file_name} is locked by a program that has it open for writing, so rows may be missing. "
        "Wait until that program has closed the file.",
    )
