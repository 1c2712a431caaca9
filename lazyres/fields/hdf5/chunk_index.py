"""A dataset's chunk index, listed once and kept in the cache folder.

Workers last one epoch, and the parent may never touch the array, so only a file outlives them.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lazyres.core.worker import logger
from lazyres.fields.cache import cache_folder, locked, published
from lazyres.fields.hdf5.btree import prefetch_tree
from lazyres.fields.hdf5.stream import Stream

if TYPE_CHECKING:
    import h5py

#: Where a chunk lies, its stored size, and a bit for each filter that its writer skipped.
ENTRY = np.dtype([("offset", "<i8"), ("size", "<u4"), ("skipped", "<u4")])
UNWRITTEN = -1

# Listing fewer takes two rounds of requests, and thousands of shards would litter the folder.
_WORTH_A_FILE = 256
_FORMAT = 1


def chunk_index(
    dataset: h5py.Dataset, grid: tuple[int, ...], stream: Stream, name: str
) -> np.ndarray[Any, Any]:
    """An `ENTRY` for each chunk of the grid, in C order. The cache can only save time."""
    if math.prod(grid) < _WORTH_A_FILE:
        return _list_chunks(dataset, grid, stream)
    source = stream.source
    # The version is inside the file, so that a new version's index replaces the old one. The
    # rest helps where a web server tells no version, or only the second of the last change.
    stamp = _digest(_FORMAT, source.version, dataset.shape, dataset.chunks, stream.head())
    with contextlib.ExitStack() as stack:
        try:
            path = cache_folder() / f"h5-index-{_digest(source.identity, name).hex()[:32]}"
            if (index := _load(path, stamp)) is not None:
                return index
            stack.enter_context(locked(path))
        except OSError as error:
            _warn(source.name, error)
            return _list_chunks(dataset, grid, stream)
        if (index := _load(path, stamp)) is None:
            index = _list_chunks(dataset, grid, stream)
            try:
                with published(path) as temporary:
                    temporary.write_bytes(_header(stamp, index.data) + index.tobytes())
            except OSError as error:
                _warn(source.name, error)
        return index


def _list_chunks(
    dataset: h5py.Dataset, grid: tuple[int, ...], stream: Stream
) -> np.ndarray[Any, Any]:
    index = np.zeros(grid, ENTRY)
    index["offset"] = UNWRITTEN
    chunk_shape = dataset.chunks

    def record(chunk: Any) -> None:
        place = tuple(map(int.__floordiv__, chunk.chunk_offset, chunk_shape))
        if all(map(int.__lt__, place, grid)):  # a dataset that has shrunk may keep chunks outside
            index[place] = chunk.byte_offset, chunk.size, chunk.filter_mask

    if stream.is_remote:
        prefetch_tree(dataset, stream)
    dataset.id.chunk_iter(record)
    return index.ravel()


def _load(path: Path, stamp: bytes) -> np.ndarray[Any, Any] | None:
    """None if the file is missing, damaged or of another version."""
    try:
        data = memoryview(path.read_bytes())
    except OSError:
        return None
    body = data[len(_header(stamp, b"")) :]
    header = _header(stamp, body)
    return np.frombuffer(body, ENTRY) if data[: len(header)] == header else None


def _header(stamp: bytes, body: bytes | memoryview) -> bytes:
    return stamp + zlib.crc32(body).to_bytes(16, "little")  # as wide as an entry, for alignment


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()


def _warn(file_name: str, error: OSError) -> None:
    logger.warning("Each worker will list the chunks of %s anew: %s", file_name, error)
