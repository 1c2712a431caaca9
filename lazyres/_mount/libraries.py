"""The libraries that open files in C, and are taught to see a mount. None of them is imported."""

import errno
import functools
import inspect
import os
import sys
from types import ModuleType
from typing import Any

from lazyres._mount.archive_objects import patch_tarfile, patch_zipfile
from lazyres._mount.calls import isfile, refuse_writing
from lazyres._mount.folder import MountedPath
from lazyres._mount.patching import BuiltinPatch, Function, Patcher, Patches, diverted
from lazyres._storage.copies import temporary_copy

# These arguments of `h5py.File` say how HDF5 should get at a local file.
_LOCAL_H5PY_OPTIONS = ("driver", "backing_store", "swmr")


def _reading_a_copy(original: Function, keyword: str) -> Function:
    """A patch that downloads a mounted file, and calls `original` on the temporary copy."""

    def read_copy(mounted: MountedPath, *args: Any, **kwargs: Any) -> Any:
        if not isfile(mounted):  # the library gives its own answer, such as None from `imread`
            return original(mounted.given, *args, **kwargs)
        with temporary_copy(mounted.rest, mounted.pieces()) as path:
            return original(path, *args, **kwargs)

    return diverted(original, read_copy, keyword)


def _patch_function(name: str, keyword: str, module: ModuleType) -> Patches:
    original = getattr(module, name, None)
    if original is None:
        return {}
    return {original: _reading_a_copy(original, keyword)}


def _patch_cv2(cv2: ModuleType) -> Patches:
    patches: Patches = {}
    for name in ("imread", "imreadmulti"):
        original = getattr(cv2, name, None)
        # The package imports a C module of the same name and copies its functions. So this runs
        # twice, and the second time finds the patches.
        if original is not None and not isinstance(original, BuiltinPatch):
            patches[original] = BuiltinPatch(_reading_a_copy(original, "filename"), "cv2", name)
    return patches


def _patch_h5py(h5py: ModuleType) -> Patches:
    """Make `h5py.File(path)` give what an `h5_file` field gives."""
    original = h5py.File.__init__
    parameters = list(inspect.signature(original).parameters)[2:]  # after `self` and `name`

    def open_mounted(mounted: MountedPath, self: Any, *args: Any, **options: Any) -> None:
        from lazyres._formats.hdf5.objects import RemoteH5File  # which imports h5py

        options.update(zip(parameters, args, strict=False))
        if options.pop("mode", "r") != "r":
            refuse_writing(mounted)
        for name in _LOCAL_H5PY_OPTIONS:
            options.pop(name, None)
        opened = RemoteH5File(mounted.file(), **options)
        # `__init__` cannot return `opened`, so `self` takes its state, and keeps it alive.
        vars(self).update(vars(opened))
        self._lazyres_opened = opened
        self._lazyres_mounted_path = os.fsdecode(mounted.given)
        if type(self) is h5py.File:  # a subclass keeps its methods, and its reads keep the turn
            self.__class__ = type(opened)

    return {original: diverted(original, open_mounted, "name", position=1)}


def mounted_path_of(h5_file: object) -> str | None:
    """The path with which an `h5py.File` was opened, if that lies in a mount."""
    path: str | None = vars(h5_file).get("_lazyres_mounted_path")
    return path


def _patch_torch_load(serialization: ModuleType) -> Patches:
    original = serialization.load

    def load(mounted: MountedPath, *args: Any, **options: Any) -> Any:
        if options.get("mmap"):
            problem = "torch cannot map a file of lazyres.mount. Omit mmap"
            raise mounted.error(errno.ENOTSUP, problem)
        return original(mounted.given, *args, **options)

    return {original: diverted(original, load, "f")}


#: For each module, the function that gives its patches once it is imported.
PATCHERS: dict[str, Patcher] = {
    "cv2": _patch_cv2,
    "h5py": _patch_h5py,
    "tarfile": patch_tarfile,
    "zipfile": patch_zipfile,
    # `pandas.read_parquet` calls the first, and torchvision's `decode_image` the second.
    "pyarrow.parquet": functools.partial(_patch_function, "read_table", "source"),
    "torchvision.io.image": functools.partial(_patch_function, "read_file", "path"),
}
if sys.platform == "win32":  # there, torch may crash when it maps a file that it cannot find
    PATCHERS["torch.serialization"] = _patch_torch_load
