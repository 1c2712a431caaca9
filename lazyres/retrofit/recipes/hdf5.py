"""h5py files, and the groups, datasets and attributes in them."""

from __future__ import annotations

import contextlib
import importlib
import operator
import sys
from typing import Any

from lazyres.retrofit.recipes.base import LOST, SUBCLASS, WRITABLE, Handle, call, lazy
from lazyres.retrofit.recipes.pinned import Pinned, by_descriptor, by_name, by_open_name

# Importing one of these registers compression filters, which a spawned worker would lack.
_PLUGINS = ("hdf5plugin", "bitshuffle.h5")
_LOCKING = {(0, 0): False, (1, 0): True, (1, 1): "best-effort"}


def _locate(file: Any) -> tuple[Pinned | None, str]:
    """The file on disk, and what stands in the way of reopening it."""
    driver = file.driver
    if driver == "sec2":
        # HDF5 looks for linked files beside the name it was given, which may be a symbolic link.
        pinned = by_descriptor(file.id.get_vfd_handle(), file.filename, prefer_name=True)
    elif driver == "stdio":
        pinned = by_open_name(file.filename)
    elif driver == "core":  # read whole and closed, so the size is all that can be compared
        pinned = by_name(file.filename)
        if pinned and pinned.version and pinned.version[0] != file.id.get_filesize():
            pinned = None
    else:
        return None, f"it reads through HDF5's {driver} driver"
    return pinned, WRITABLE if file.mode != "r" else "" if pinned else LOST


def _options(file: Any) -> dict[str, Any]:
    """The arguments of the original open, where they differ from the defaults."""
    h5py = sys.modules["h5py"]
    given = _settings(file.id.get_access_plist())
    default = _settings(h5py.h5p.create(h5py.h5p.FILE_ACCESS))
    options = {name: value for name, value in given.items() if value != default[name]}
    if file.libver[0] != "earliest":
        options["libver"] = file.libver
    if file.swmr_mode:
        options["swmr"] = True
    if file.driver != "sec2":
        options["driver"] = file.driver
    return options


def _settings(plist: Any) -> dict[str, Any]:
    names = [
        "rdcc_nslots",
        "rdcc_nbytes",
        "rdcc_w0",
        "page_buf_size",
        "min_meta_keep",
        "min_raw_keep",
    ]
    settings = dict(
        zip(names, (*plist.get_cache()[1:], *plist.get_page_buffer_size()), strict=True)
    )
    with contextlib.suppress(AttributeError):  # from HDF5 1.12.1
        settings["locking"] = _LOCKING.get(tuple(plist.get_file_locking()))
    return settings


def _describe_file(file: Any) -> Handle | None:
    if not file.id.valid:
        return None
    pinned, why = _locate(file)
    options = _options(file) if pinned else {}
    field = call("lazyres.h5_file", pinned.path if pinned else ..., **options)
    if why or pinned is None or type(file) is not sys.modules["h5py"].File:
        return Handle("an HDF5 file", field, why or SUBCLASS)
    plugins = [name for name in _PLUGINS if name in sys.modules]
    args = (pinned.growing() if file.swmr_mode else pinned, options, plugins)
    # `dataset.file` is a new object each time, around the same identifier.
    return Handle("an HDF5 file", field, reopen=_reopen, args=args, identity=("h5", file.id.id))


def _reopen(pinned: Pinned, options: dict[str, Any], plugins: list[str]) -> Any:
    for plugin in plugins:
        importlib.import_module(plugin)
    with pinned.opening() as path:
        return importlib.import_module("h5py").File(path, "r", **options)


def _describe_member(member: Any) -> Handle | None:
    if not member.id.valid:
        return None
    h5py, file, name = sys.modules["h5py"], member.file, member.name
    pinned, why = _locate(file)
    path = pinned.path if pinned else ...
    if issubclass(type(member), h5py.Dataset):
        kind, field = "an HDF5 dataset", call("lazyres.h5_array", path, name or ...)
    else:
        kind, field = "an HDF5 group", lazy(f"{call('h5py.File', path, 'r')}[{name!r}]")
    if not (name and file.get(name) == member):
        return Handle(kind, field, why or "no path in its file leads to it")
    if type(member) not in (h5py.Dataset, h5py.Group, h5py.Datatype):
        return Handle(kind, field, SUBCLASS)
    return Handle(kind, field, why, reopen=operator.getitem, args=(file, name))


def _describe_attributes(attributes: Any) -> Handle | None:
    if not (identifier := attributes._id).valid:
        return None
    h5py = sys.modules["h5py"]
    file, name = h5py.File(identifier), h5py.h5i.get_name(identifier)
    pinned, why = _locate(file)
    field = lazy(f"{call('h5py.File', pinned.path if pinned else ..., 'r')}[{name!r}].attrs")
    if not name:
        return Handle("HDF5 attributes", field, why or "no path in their file leads to them")
    return Handle("HDF5 attributes", field, why, reopen=_reopen_attributes, args=(file, name))


def _reopen_attributes(file: Any, name: bytes) -> Any:
    return file[name].attrs


def _describe_identifier(identifier: Any) -> Handle | None:
    if not identifier.valid:
        return None
    return Handle("a low-level HDF5 identifier", lazy("..."), "only h5py's own objects are known")


RECIPES = {
    "h5py.File": _describe_file,
    "h5py.HLObject": _describe_member,
    "h5py.AttributeManager": _describe_attributes,
    "h5py.DatasetID": _describe_identifier,
    "h5py.GroupID": _describe_identifier,
}
