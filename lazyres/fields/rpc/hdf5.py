"""What `lazyres serve file.h5` serves."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np

from lazyres.fields.builtin import require
from lazyres.fields.hdf5 import H5Array


class ServedFile:
    """The datasets of one HDF5 file, read-only. Every public method here is open to clients."""

    def __init__(self, path: str) -> None:
        if not require("h5py", "hdf5").is_hdf5(path):
            raise OSError(f"{path} is not an HDF5 file.")
        # Through H5Array, since h5py would run one read at a time, under its global lock.
        self._array = functools.lru_cache(4096)(functools.partial(H5Array, os.path.abspath(path)))

    def read(self, name: str, index: Any = ()) -> Any:
        """`file[name][index]`. Values of variable length come as lists, not as object arrays."""
        value = self._array(name)[index]
        return value.tolist() if isinstance(value, np.ndarray) and value.dtype.hasobject else value

    def shape(self, name: str) -> tuple[int, ...]:
        return self._array(name).shape
