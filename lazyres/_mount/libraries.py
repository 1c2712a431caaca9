"""The libraries that open files in C, and are taught to see a mount. None of them is imported."""

import errno
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from lazyres._formats.hdf5.fields import open_h5py
from lazyres._mount.calls import access, refuse_writing
from lazyres._mount.folder import Place
from lazyres._mount.patching import Builtin, Function, Patches, diverted
from lazyres._storage.object_file import temporary_copy

# They say how HDF5 should get at a local file.
_LOCAL_OPTIONS = ("driver", "backing_store", "swmr")


def _on_copy(original: Function, place: Place, *args: Any, **kwargs: Any) -> Any:
    """The library's own answer. A failed request is raised, where `imread` would give None."""
    if not access(place, os.F_OK) or place.find()[1] is None:
        return original(place.given, *args, **kwargs)
    with temporary_copy(place.rest, place.pieces()) as path:
        return original(path, *args, **kwargs)


def _reading_copies(original: Function, keyword: str) -> Function:
    return diverted(original, functools.partial(_on_copy, original), keyword)


def _for_cv2(cv2: Any) -> Patches:
    # Its package imports a C module of the same name, and copies that one's functions.
    originals = {name: getattr(cv2, name, None) for name in ("imread", "imreadmulti")}
    return {
        original: Builtin(_reading_copies(original, "filename"), "cv2", name)
        for name, original in originals.items()
        if original and not isinstance(original, Builtin)
    }


def _for_function(name: str, keyword: str, module: Any) -> Patches:
    original = getattr(module, name, None)
    return {original: _reading_copies(original, keyword)} if original else {}


def _for_h5py(h5py: Any) -> Patches:
    names = list(inspect.signature(h5py.File.__init__).parameters)[2:]  # after `self` and `name`

    def open_mounted(place: Place, self: Any, *values: Any, **options: Any) -> None:
        options.update(zip(names, values, strict=False))
        if options.pop("mode", "r") != "r":
            refuse_writing(place)
        options = {name: value for name, value in options.items() if name not in _LOCAL_OPTIONS}
        opened = open_h5py(place.file(), **options)
        opened._lazyres_mounted = os.fsdecode(place.given)  # for `check` and `adopt`
        vars(self).update(vars(opened), _lazyres_opened=opened)
        if type(self) is h5py.File:  # a subclass keeps its methods, and its reads keep the turn
            self.__class__ = type(opened)

    return {h5py.File.__init__: diverted(h5py.File.__init__, open_mounted, "name", position=1)}


def _for_torch(serialization: Any) -> Patches:
    def load(place: Place, *args: Any, **options: Any) -> Any:
        if options.get("mmap"):
            raise place.error(errno.ENOTSUP, "torch cannot map a file of lazyres.mount. Omit mmap")
        return original(place.given, *args, **options)

    original = serialization.load
    return {original: diverted(original, load, "f")}


#: By the name of the module that each is called with, once that is imported.
PATCHERS: dict[str, Callable[[Any], Patches]] = {
    "cv2": _for_cv2,
    "h5py": _for_h5py,
    # `pandas.read_parquet` calls the first, and `decode_image` the second.
    "pyarrow.parquet": functools.partial(_for_function, "read_table", "source"),
    "torchvision.io.image": functools.partial(_for_function, "read_file", "path"),
}
if sys.platform == "win32":  # where torch may crash when it maps a file that it cannot find
    PATCHERS["torch.serialization"] = _for_torch
