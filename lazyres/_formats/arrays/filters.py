"""The two filters that are undone without h5py: gzip and shuffle."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

# HDF5's numbers for them.
GZIP = 1
SHUFFLE = 2


def decode(
    stored: Any, filters: tuple[int, ...], skipped: int, itemsize: int, size: int
) -> np.ndarray[Any, Any]:
    """A chunk's `size` bytes. Bit i of `skipped` says that the writer left filter i out."""
    data = np.frombuffer(stored, np.uint8)
    for position, code in reversed(list(enumerate(filters))):
        if skipped >> position & 1:
            continue
        if code == GZIP:
            data = np.frombuffer(zlib.decompress(data.data, bufsize=size), np.uint8)
        elif itemsize > 1:
            data = _unshuffle(data, itemsize)
    if len(data) != size:
        raise zlib.error(f"it has {len(data)} bytes instead of {size}")
    return data


def _unshuffle(data: np.ndarray[Any, Any], itemsize: int) -> np.ndarray[Any, Any]:
    count = len(data) // itemsize
    whole = count * itemsize
    result = np.empty_like(data)
    # Plane by plane: several times faster than a transposed copy, whose inner loop is this short.
    for byte in range(itemsize):
        result[byte:whole:itemsize] = data[byte * count : (byte + 1) * count]
    result[whole:] = data[whole:]
    return result
