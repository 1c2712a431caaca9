"""What `lazyres serve file.h5` serves."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from lazyres._formats.arrays.selection import select
from lazyres._formats.hdf5.fields import H5Array
from lazyres._os import require
from lazyres._remote.client import MAX_MESSAGE_BYTES
from lazyres._storage.backend import ChangedError
from lazyres._storage.served import ServedFolder


class ServedFile(ServedFolder):
    """One HDF5 file, read-only: its datasets, and its bytes as the only file of a folder.

    Every public method here is open to clients.
    """

    def __init__(self, path: str) -> None:
        if not require("h5py", "hdf5").is_hdf5(path):
            raise OSError(f"{path} is not an HDF5 file. Serve the folder that holds it.")
        self._name, self._file = os.path.basename(path), Path(path).resolve()
        super().__init__(str(self._file.parent))
        # Through H5Array, since h5py would run one read at a time, under its global lock.
        self._array = functools.lru_cache(4096)(self._open_array)
        self._path = os.path.abspath(path)
        self._first_version: tuple[int, int, int] | None = None

    def read(self, name: str, index: Any = ()) -> Any:
        """`file[name][index]`. Values of variable length come as lists, not as object arrays."""
        array = self._array(name)
        # Beforehand: the whole of a large dataset would use up the memory before it was refused.
        is_large = array.size * array.dtype.itemsize > MAX_MESSAGE_BYTES
        if is_large and (selection := select(index, array.shape)):
            size = math.prod(selection.counts) * array.dtype.itemsize
            if size > MAX_MESSAGE_BYTES:
                raise ValueError(
                    f"That part of {name!r} has {size:,} bytes, and a reply cannot be larger than "
                    f"{MAX_MESSAGE_BYTES:,}. Read it in pieces."
                )
        value = array[index]
        has_objects = isinstance(value, np.ndarray | np.void) and value.dtype.hasobject
        return value.tolist() if has_objects else value

    def shape(self, name: str) -> tuple[int, ...]:
        return self._array(name).shape

    def list_file_page(self, prefix: str, after: str, listing: str) -> Any:
        if "/" in prefix:
            return None
        found = self._name.startswith(prefix) and self.get_file_range(self._name, 0, 0)
        return {self._name: found[1:]} if found else {}, ""

    def _open_array(self, name: str) -> H5Array:
        # An open array keeps its version of the file. One that opened a newer version would give,
        # say, new labels for the old features.
        if self._first_version is None:
            self._first_version = self._current_version()
        array = H5Array(self._path, name)
        if self._current_version() != self._first_version:
            raise ChangedError(
                f"{self._name} has changed since the server first read it. Restart the server."
            )
        return array

    def _current_version(self) -> tuple[int, int, int]:
        status = os.stat(self._path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _locate(self, path: str) -> Path | None:
        return self._file if path == self._name else None
