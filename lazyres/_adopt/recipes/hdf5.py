"""h5py files, and the groups, datasets and attributes in them."""

import contextlib
import functools
import importlib
import operator
import sys
import uuid
from typing import Any

from lazyres._adopt.recipes.base import (
    LOST,
    SUBCLASS,
    WRITABLE,
    FileIdentity,
    HandleInfo,
    by_descriptor,
    by_name,
    by_open_name,
    call,
)
from lazyres._os.private import data_libraries as private
from lazyres._stored import stored

# Importing one of these registers compression filters, which a spawned worker would lack.
_PLUGINS = ("hdf5plugin", "bitshuffle.h5")
_CACHE_OPTIONS = ("rdcc_nslots", "rdcc_nbytes", "rdcc_w0")
_PAGE_OPTIONS = ("page_buf_size", "min_meta_keep", "min_raw_keep")
# A forked child has the same, as it has the same HDF5 identifiers. A spawned one has neither.
_PROGRAM = uuid.uuid4().hex
_LOCKING = {(0, 0): False, (1, 0): True, (1, 1): "best-effort"}
# Before this version of HDF5, an open file reports the default locking, whatever it was given.
_TELLS_LOCKING = (1, 14, 5)
_DEFAULT_DRIVERS = ("sec2", "windows")


def _locate(file: Any) -> tuple[FileIdentity | None, str]:
    """The file on disk, and what stands in the way of reopening it."""
    driver = file.driver
    if driver in _DEFAULT_DRIVERS:
        # HDF5 looks for linked files beside the name it was given, which may be a symbolic link.
        file_id = by_descriptor(file.id.get_vfd_handle(), file.filename, prefer_name=True)
    elif driver == "stdio":
        file_id = by_open_name(file.filename)
    elif driver == "core":  # read whole and closed, so the size is all that can be compared
        file_id = by_name(file.filename)
        if file_id and file_id.version and file_id.version[0] != file.id.get_filesize():
            file_id = None
    else:
        return None, f"it reads through HDF5's {driver} driver"
    return file_id, WRITABLE if file.mode != "r" else "" if file_id else LOST


def _is_in_memory(file: Any) -> bool:
    """Whether a forked child can use the file as it is, having no descriptor to share."""
    if file.driver == "core":
        return file.mode == "r" or not file.id.get_access_plist().get_fapl_core()[1]
    is_mounted = _path(file, None) is not ...
    return file.driver == "fileobj" and (is_mounted or "BytesIO object" in file.filename)


def _path(file: Any, file_id: FileIdentity | None) -> Any:
    """For the text of a fix."""
    if file_id is not None:
        return file_id.path
    from lazyres._mount.libraries import mounted_path_of  # which imports NumPy

    return mounted_path_of(file) or ...


def _options(file: Any, path: str) -> dict[str, Any]:
    """The arguments of the original open, where they differ from the defaults."""
    h5py = sys.modules["h5py"]
    given = _settings(file.id.get_access_plist())
    default = _settings(h5py.h5p.create(h5py.h5p.FILE_ACCESS))
    options = {name: value for name, value in given.items() if value != default[name]}
    if file.libver[0] != "earliest":
        options["libver"] = file.libver
    if file.swmr_mode:
        options["swmr"] = True
    if file.driver not in _DEFAULT_DRIVERS:
        options["driver"] = file.driver
    if h5py.version.hdf5_version_tuple < _TELLS_LOCKING and file.driver != "core":
        options |= _locking(path, options)
    return options


def _locking(path: str, options: dict[str, Any]) -> dict[str, Any]:
    """HDF5 refuses to open a file again with other locking, so the one that works is the file's."""
    for locking in [{}, *({"locking": each} for each in _LOCKING.values())]:
        with contextlib.suppress(OSError, ValueError):
            sys.modules["h5py"].File(path, "r", **options | locking)
            return locking
    return {}


def _settings(plist: Any) -> dict[str, Any]:
    settings = dict(zip(_CACHE_OPTIONS, plist.get_cache()[1:], strict=True))
    settings.update(zip(_PAGE_OPTIONS, plist.get_page_buffer_size(), strict=True))
    with contextlib.suppress(AttributeError):  # from HDF5 1.12.1
        settings["locking"] = _LOCKING.get(tuple(plist.get_file_locking()))
    return settings


def _has_own_state(handle: object) -> bool:
    """Any subclass may. Those of a local `h5_file` only add checks."""
    from lazyres._formats.hdf5.guards import Guarded  # which imports h5py

    kind = type(handle)
    return not (kind.__module__.startswith("h5py.") or issubclass(kind, Guarded))


def _describe_file(file: Any) -> HandleInfo | None:
    if not file.id.valid:
        return None
    file_id, why = _locate(file)
    options = _options(file, file_id.path) if file_id else {}
    source = call("lazyres.h5_file", _path(file, file_id), **options)
    shared = not _is_in_memory(file)
    describe = functools.partial(HandleInfo, "an HDF5 file", source, per=None, shared=shared)
    if why or file_id is None or _has_own_state(file):
        return describe(why or SUBCLASS)
    plugins = [name for name in _PLUGINS if name in sys.modules]
    args = (file_id.ignoring_changes() if file.swmr_mode else file_id, options, plugins)
    # `dataset.file` is a new object each time, around the same identifier.
    describe = functools.partial(describe, identity=("h5", file.id.id))
    if shared:
        return describe(reopen=reopen_h5_file, args=args)
    return describe(reopen=_reuse_image, args=(_token(file.id), *args), shared_in_process=True)


def _reuse_image(token: str, *args: Any) -> Any:
    """A forked worker has its parent's image of the file. To reopen it would load another."""
    h5py = importlib.import_module("h5py")
    for opened in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        if _token(opened) == token:
            return h5py.File(opened)
    return reopen_h5_file(*args)


def _token(identifier: Any) -> str:
    return f"{_PROGRAM} {identifier.id} {identifier.name!r}"


@stored
def reopen_h5_file(file_id: FileIdentity, options: dict[str, Any], plugins: list[str]) -> Any:
    for plugin in plugins:
        importlib.import_module(plugin)
    with file_id.opening() as path:
        return importlib.import_module("h5py").File(path, "r", **options)


def _describe_member(member: Any) -> HandleInfo | None:
    if not member.id.valid:
        return None
    h5py, file, name = sys.modules["h5py"], member.file, member.name
    file_id, why = _locate(file)
    path = _path(file, file_id)
    if issubclass(type(member), h5py.Dataset):
        source = call("lazyres.h5_array", path, name or ...)
        describe = functools.partial(HandleInfo, "an HDF5 dataset", source, per=None)
    else:
        source = f"{call('h5py.File', path, 'r')}[{name!r}]"
        describe = functools.partial(HandleInfo, "an HDF5 group", source)
    describe = functools.partial(describe, shared=not _is_in_memory(file))
    if not (name and file.get(name) == member):
        return describe(why or "no path in its file leads to it")
    if _has_own_state(member):
        return describe(SUBCLASS)
    return describe(why, reopen=operator.getitem, args=(file, name))


def _describe_attributes(attributes: Any) -> HandleInfo | None:
    if not (identifier := private.attributes_owner(attributes)).valid:
        return None
    h5py = sys.modules["h5py"]
    file, name = h5py.File(identifier), h5py.h5i.get_name(identifier)
    file_id, why = _locate(file)
    source = f"{call('h5py.File', file_id.path if file_id else ..., 'r')}[{name!r}].attrs"
    describe = functools.partial(
        HandleInfo, "HDF5 attributes", source, shared=not _is_in_memory(file)
    )
    if not name:
        return describe(why or "no path in their file leads to them")
    return describe(why, reopen=reopen_h5_attributes, args=(file, name))


@stored
def reopen_h5_attributes(file: Any, name: bytes) -> Any:
    return file[name].attrs


def _describe_identifier(identifier: Any) -> HandleInfo | None:
    if not identifier.valid:
        return None
    return HandleInfo("a low-level HDF5 identifier", "...", "only h5py's own objects are known")


RECIPES = {
    "h5py.File": _describe_file,
    "h5py.HLObject": _describe_member,
    "h5py.AttributeManager": _describe_attributes,
    "h5py.DatasetID": _describe_identifier,
    "h5py.GroupID": _describe_identifier,
}
