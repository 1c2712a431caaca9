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
from lazyres._remote.protocol import MAX_MESSAGE_BYTES
from lazyres._storage.backend import ChangedError
from lazyres._storage.served import FilePage, ServedFolder

# Clients choose the names, so the number of open datasets needs a bound.
_MAX_OPEN_ARRAYS = 4096


class ServedFile(ServedFolder):
    """One HDF5 file, read-only: its datasets, and its bytes as the only file of a folder.

    Every public method here is open to clients.
    """

    def __init__(self, path: str) -> None:
        if not require("h5py", "hdf5").is_hdf5(path):
            raise OSError(f"{path} is not an HDF5 file. Serve the folder that holds it.")
        self._name = os.path.basename(path)
        self._path = os.path.abspath(path)
        self._resolved_path = Path(path).resolve()
        super().__init__(str(self._resolved_path.parent))
        self._cached_array = functools.lru_cache(_MAX_OPEN_ARRAYS)(self._open_array)
        self._first_version: tuple[int, ...] | None = None

    def read(self, name: str, index: Any = ()) -> object:
        """`file[name][index]`. Values of variable length come as lists, not as object arrays."""
        array = self._cached_array(name)
        _check_reply_size(array, name, index)
        value = array[index]
        if isinstance(value, np.ndarray | np.void) and value.dtype.hasobject:
            return value.tolist()
        return value

    def shape(self, name: str) -> tuple[int, ...]:
        return self._cached_array(name).shape

    def list_file_page(self, prefix: str, after: str, listing: str) -> FilePage | None:
        if "/" in prefix:
            return None
        if self._name.startswith(prefix):
            found = self.get_file_range(self._name, 0, 0)
            if found is not None:
                _, size, tag = found
                return {self._name: (size, tag)}, ""
        return {}, ""

    def _resolve(self, path: str) -> Path | None:
        """Overrides the folder's rule, so that no file beside this one is served."""
        return self._resolved_path if path == self._name else None

    def _open_array(self, name: str) -> H5Array:
        """An `H5Array`, since h5py would run one read at a time, under its global lock."""
        if self._first_version is None:
            self._first_version = self._current_version()
        array = H5Array(self._path, name)
        # Each open array keeps its version of the file. If this one opened a newer version, a
        # client might get new labels for the old features.
        if self._current_version() != self._first_version:
            raise ChangedError(
                f"{self._name} has changed since the server first read it. Restart the server."
            )
        return array

    def _current_version(self) -> tuple[int, ...]:
        status = os.stat(self._path)
        return status.st_ino, status.st_size, status.st_mtime_ns


def _check_reply_size(array: H5Array, name: str, index: object) -> None:
    """Refuse a read that is too large to send, before it uses up the server's memory."""
    if array.size * array.dtype.itemsize <= MAX_MESSAGE_BYTES:
        return
    selection = select(index, array.shape)
    if selection is None:
        return
    size = math.prod(selection.counts) * array.dtype.itemsize
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"That part of {name!r} has {size:,} bytes, and a reply cannot be larger than "
            f"{MAX_MESSAGE_BYTES:,}. Read it in pieces."
        )
