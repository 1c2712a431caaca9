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
from lazyres.fields.hdf5.file_object import FileObject
from lazyres.storage.cache_folder import atomic_write, cache_folder, file_lock
from lazyres.system.files import open_descriptor

if TYPE_CHECKING:
    import h5py

#: Where a chunk lies, its stored size, and a bit for each filter that its writer skipped.
ENTRY = np.dtype([("offset", "<i8"), ("size", "<u4"), ("skipped", "<u4")])
UNWRITTEN = -1

# Listing fewer takes two rounds of requests, and thousands of shards would litter the folder.
_WORTH_A_FILE = 256
_FORMAT = 2
_SUPERBLOCK_BYTES = 48  # at least
# A damaged offset is capped to fit an entry. It then lies past the file's end, which is an error.
_FAR = 1 << 62


def chunk_index(
    dataset: h5py.Dataset, grid: tuple[int, ...], file_object: FileObject, name: str
) -> np.ndarray[Any, Any]:
    """An `ENTRY` for each chunk of the grid, in C order. The cache can only save time."""
    file = file_object.file
    if math.prod(grid) < _WORTH_A_FILE or not file.version.tag:
        return _list_chunks(dataset, grid, file_object)
    # The version is inside the index file, so that a new version's index replaces the old one.
    # The rest helps where a version tells no more than the second of the last change.
    head = file_object.run(file_object.head)
    key = _digest(_FORMAT, tuple(file.version), dataset.shape, dataset.chunks, head)
    with contextlib.ExitStack() as stack:
        try:
            path = cache_folder() / f"h5-index-{_digest(file.identity, name).hex()[:32]}"
            if (index := _load(path, key)) is not None:
                return index
            stack.enter_context(file_lock(path))
        except OSError as error:
            _warn(file.name, error)
            return _list_chunks(dataset, grid, file_object)
        if (index := _load(path, key)) is None:
            index = _list_chunks(dataset, grid, file_object)
            try:
                with atomic_write(path) as temporary:
                    temporary.write_bytes(_header(key, index.data) + index.tobytes())
            except OSError as error:
                _warn(file.name, error)
        return index


def _list_chunks(
    dataset: h5py.Dataset, grid: tuple[int, ...], file_object: FileObject
) -> np.ndarray[Any, Any]:
    index = np.zeros(grid, ENTRY)
    index["offset"] = UNWRITTEN
    chunk_shape, listed = dataset.chunks, 0

    def record(chunk: Any) -> None:
        nonlocal listed
        place = tuple(map(int.__floordiv__, chunk.chunk_offset, chunk_shape))
        if all(map(int.__lt__, place, grid)):  # a dataset that has shrunk may keep chunks outside
            listed += 1
            index[place] = min(chunk.byte_offset, _FAR), chunk.size, chunk.filter_mask

    def attempt() -> None:
        nonlocal listed
        listed = 0
        dataset.id.chunk_iter(record)

    file_object.run_listing(attempt, chunk_axes=len(grid))
    if not _is_possible(index, listed, dataset):
        raise OSError(
            f"{file_object.file.name} is damaged: the chunk index of {dataset.name!r} lists a "
            "chunk twice, or where no chunk can lie. Copy or write the file again."
        )
    return index.ravel()


def _is_possible(index: np.ndarray[Any, Any], listed: int, dataset: h5py.Dataset) -> bool:
    """The default file format has no checksum on its index, and HDF5 lists whatever it finds."""
    chunks = index[index["offset"] != UNWRITTEN]
    chunks = chunks[chunks["offset"].argsort()]
    starts, sizes = chunks["offset"], chunks["size"]
    if not dataset.id.get_create_plist().get_nfilters():
        sizes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    ends_before = np.append(dataset.file.userblock_size + _SUPERBLOCK_BYTES, starts + sizes)[:-1]
    return len(chunks) == listed and bool((starts >= ends_before).all())


def _load(path: Path, key: bytes) -> np.ndarray[Any, Any] | None:
    """None if the file is missing, damaged or of another version."""
    try:
        with open(path, "rb", opener=open_descriptor) as file:
            data = memoryview(file.read())
    except OSError:
        return None
    body = data[len(_header(key, b"")) :]
    header = _header(key, body)
    return np.frombuffer(body, ENTRY) if data[: len(header)] == header else None


def _header(key: bytes, body: bytes | memoryview) -> bytes:
    return key + zlib.crc32(body).to_bytes(16, "little")  # as wide as an entry, for alignment


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()


def _warn(file_name: str, error: OSError) -> None:
    logger.warning("Each worker will list the chunks of %s anew: %s", file_name, error)
