"""Recipes for h5py's files, and for the groups, datasets and attributes in them.

A member has its file as the first argument of its recipe, so a worker reopens the file once for all
of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import operator
import sys
import uuid
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyres._adopt.recipes import (
    LOST,
    SUBCLASS,
    WRITABLE,
    FileIdentity,
    HandleInfo,
    Recipe,
    call,
    file_by_descriptor,
    file_by_name,
    file_by_open_name,
    shown_path,
)
from lazyres._os.private.data_libraries import (
    attributes_owner,
)
from lazyres._stored import stored

if TYPE_CHECKING:
    import h5py


# Importing one of these registers compression filters, which a spawned worker would lack.
_PLUGINS = ("hdf5plugin", "bitshuffle.h5")
_DEFAULT_DRIVERS = ("sec2", "windows")
_CACHE_OPTIONS = ("rdcc_nslots", "rdcc_nbytes", "rdcc_w0")
_PAGE_OPTIONS = ("page_buf_size", "min_meta_keep", "min_raw_keep")
# h5py's `locking`, by what `get_file_locking` returns for it.
_LOCKING = {(0, 0): False, (1, 0): True, (1, 1): "best-effort"}
# Before this version of HDF5, an open file reports the default locking, whatever it was given.
_FIRST_TO_REPORT_LOCKING = (1, 14, 5)
# A forked child inherits this value along with HDF5's identifiers. A spawned one has neither.
_PROGRAM_ID = uuid.uuid4().hex


class _H5Location(NamedTuple):
    """Where an open HDF5 file comes from."""

    file_id: FileIdentity | None
    #: The path for a fix.
    path: str | EllipsisType
    #: Why the file cannot be reopened, if it cannot.
    why: str
    #: As in `HandleInfo`.
    shared: bool


def _locate_h5_file(file: h5py.File) -> _H5Location:
    file_id = None
    why = ""
    if file.driver in _DEFAULT_DRIVERS:
        # HDF5 looks for linked files beside the name it was given, which may be a symbolic link.
        file_id = file_by_descriptor(file.id.get_vfd_handle(), file.filename, prefer_name=True)
    elif file.driver == "stdio":
        file_id = file_by_open_name(file.filename)
    elif file.driver == "core":  # it has read and closed the file, so only the size can be compared
        file_id = file_by_name(file.filename)
        if file_id and file_id.version and file_id.version[0] != file.id.get_filesize():
            file_id = None
    else:
        why = f"it reads through HDF5's {file.driver} driver"
    if not why and file.mode != "r":
        why = WRITABLE
    elif not why and file_id is None:
        why = LOST
    path = file_id.path if file_id else _mounted_path(file)
    return _H5Location(file_id, path or ..., why, shared=not _is_safe_after_fork(file))


def _mounted_path(file: h5py.File) -> str | None:
    from lazyres._mount.libraries import mounted_path_of  # which imports NumPy

    return mounted_path_of(file)


def _is_safe_after_fork(file: h5py.File) -> bool:
    """Whether the file has no descriptor that a forked child would share."""
    if file.driver == "core":
        _, has_backing_store = file.id.get_access_plist().get_fapl_core()
        return file.mode == "r" or not has_backing_store
    if file.driver == "fileobj":
        return bool(_mounted_path(file)) or "BytesIO object" in file.filename
    return False


def _describe_h5_file(file: h5py.File) -> HandleInfo | None:
    if not file.id.valid:
        return None
    file_id, path, why, shared = _locate_h5_file(file)
    options = _h5_options(file, file_id.path) if file_id else {}
    source = call("lazyres.h5_file", path, **options)
    handle = HandleInfo("an HDF5 file", source, why, per=None, shared=shared)
    if why or file_id is None:
        return handle
    if _is_h5_subclass(file):
        return handle.refused(SUBCLASS)

    if file.swmr_mode:
        file_id = file_id.ignoring_changes()
    plugins = [name for name in _PLUGINS if name in sys.modules]
    # `dataset.file` is a new object each time, around the same identifier.
    handle = dataclasses.replace(handle, identity=("h5", file.id.id), shared_in_process=not shared)
    if shared:
        return handle.reopened_by(reopen_h5_file, file_id, options, plugins)
    return handle.reopened_by(reuse_h5_image, _image_token(file.id), file_id, options, plugins)


@stored
def reopen_h5_file(file_id: FileIdentity, options: dict[str, object], plugins: list[str]) -> object:
    for plugin in plugins:
        importlib.import_module(plugin)
    import h5py

    with file_id.opening() as path:
        return h5py.File(path, "r", **options)


@stored
def reuse_h5_image(token: str, *args: Any) -> object:
    """Return the parent's in-memory file to a forked worker. Reopening would load another copy."""
    import h5py

    for identifier in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        if _image_token(identifier) == token:
            return h5py.File(identifier)
    return reopen_h5_file(*args)


def _image_token(identifier: h5py.h5f.FileID) -> str:
    return f"{_PROGRAM_ID} {identifier.id} {identifier.name!r}"


def _h5_options(file: h5py.File, path: str) -> dict[str, object]:
    """Return the arguments that the file was opened with, where they are not the defaults."""
    import h5py

    given = _access_options(file.id.get_access_plist())
    defaults = _access_options(h5py.h5p.create(h5py.h5p.FILE_ACCESS))
    options = {name: value for name, value in given.items() if value != defaults[name]}
    if file.libver[0] != "earliest":
        options["libver"] = file.libver
    if file.swmr_mode:
        options["swmr"] = True
    if file.driver not in _DEFAULT_DRIVERS:
        options["driver"] = file.driver
    if h5py.version.hdf5_version_tuple >= _FIRST_TO_REPORT_LOCKING or file.driver == "core":
        return options
    # HDF5 refuses to open a file again with other locking, so the one that works is the file's.
    attempts = [options] + [options | {"locking": locking} for locking in _LOCKING.values()]
    for attempt in attempts:
        with contextlib.suppress(OSError, ValueError):
            h5py.File(path, "r", **attempt)
            return attempt
    return options


def _access_options(plist: h5py.h5p.PropFAID) -> dict[str, object]:
    options: dict[str, object] = dict(zip(_CACHE_OPTIONS, plist.get_cache()[1:], strict=True))
    options.update(zip(_PAGE_OPTIONS, plist.get_page_buffer_size(), strict=True))
    if hasattr(plist, "get_file_locking"):  # from HDF5 1.12.1
        options["locking"] = _LOCKING.get(tuple(plist.get_file_locking()))
    return options


def _is_h5_subclass(value: object) -> bool:
    """Whether the class may add state to h5py's. Those of a local `h5_file` only add checks."""
    from lazyres._formats.hdf5.guards import Guarded  # which imports h5py

    kind = type(value)
    return not kind.__module__.startswith("h5py.") and not issubclass(kind, Guarded)


def _describe_h5_member(member: h5py.HLObject) -> HandleInfo | None:
    import h5py

    if not member.id.valid:
        return None
    file = member.file
    name = member.name
    _, path, why, shared = _locate_h5_file(file)
    if issubclass(type(member), h5py.Dataset):
        source = call("lazyres.h5_array", path, name or ...)
        handle = HandleInfo("an HDF5 dataset", source, why, per=None, shared=shared)
    else:
        source = f"{call('h5py.File', path, 'r')}[{name!r}]"
        handle = HandleInfo("an HDF5 group", source, why, shared=shared)
    is_reachable = bool(name) and file.get(name) == member
    if not is_reachable:
        return handle.refused(why or "no path in its file leads to it")
    if _is_h5_subclass(member):
        return handle.refused(SUBCLASS)
    return handle.reopened_by(operator.getitem, file, name)


def _describe_h5_attributes(attributes: h5py.AttributeManager) -> HandleInfo | None:
    import h5py

    identifier = attributes_owner(attributes)
    if not identifier.valid:
        return None
    file = h5py.File(identifier)
    name = h5py.h5i.get_name(identifier)
    file_id, _, why, shared = _locate_h5_file(file)
    source = f"{call('h5py.File', shown_path(file_id), 'r')}[{name!r}].attrs"
    handle = HandleInfo("HDF5 attributes", source, why, shared=shared)
    if not name:
        return handle.refused(why or "no path in their file leads to them")
    return handle.reopened_by(reopen_h5_attributes, file, name)


@stored
def reopen_h5_attributes(file: h5py.File, name: bytes) -> object:
    return file[name].attrs


def _describe_h5_identifier(identifier: Any) -> HandleInfo | None:
    if not identifier.valid:
        return None
    return HandleInfo("a low-level HDF5 identifier", "...", "only h5py's own objects are known")


RECIPES: dict[str, Recipe] = {
    "h5py.File": _describe_h5_file,
    "h5py.HLObject": _describe_h5_member,
    "h5py.AttributeManager": _describe_h5_attributes,
    "h5py.DatasetID": _describe_h5_identifier,
    "h5py.GroupID": _describe_h5_identifier,
}
