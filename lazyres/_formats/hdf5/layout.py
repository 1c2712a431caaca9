"""Where a dataset's bytes lie, for the datasets whose bytes are already the answer.

A dataset's chunk index, listed once and kept in the cache folder.

Workers last one epoch, and the parent may never touch the array, so only a file outlives them.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lazyres._formats.arrays.filters import GZIP, SHUFFLE
from lazyres._formats.hdf5.file_object import FileObject
from lazyres._os import require
from lazyres._os.files import open_descriptor
from lazyres._runtime.scopes import logger
from lazyres._storage.cache_folder import atomic_write, cache_folder, file_lock
from lazyres._storage.location import CacheDir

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
    dataset: h5py.Dataset,
    grid: tuple[int, ...],
    file_object: FileObject,
    name: str,
    cache_dir: CacheDir,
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
            path = cache_folder(cache_dir) / f"h5-index-{_digest(file.identity, name).hex()[:32]}"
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


if TYPE_CHECKING:
    import h5py

# The index has an entry for each chunk, written or not. This many take 256 MB in each worker.
_MAX_CHUNKS = 1 << 24


@dataclass(frozen=True)
class Layout:
    """A grid of chunks. Contiguous data is a grid of one."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_shape: tuple[int, ...]
    grid: tuple[int, ...]
    #: An `ENTRY` for each chunk, in C order.
    index: np.ndarray[Any, Any]
    filters: tuple[int, ...] = ()
    #: What an unwritten chunk reads as.
    fill: Any = None


def find_layout(
    dataset: h5py.Dataset, file_object: FileObject, name: str, cache_dir: CacheDir
) -> Layout | None:
    """The dataset's layout, or None if only h5py can be trusted to read it."""
    h5d = require("h5py", "hdf5").h5d
    if not dataset.shape or not dataset.size or not _is_stored_as_in_memory(dataset):
        return None
    kind = dataset.id.get_create_plist().get_layout()
    if kind == h5d.CHUNKED:
        layout = _chunked(dataset, file_object, name, cache_dir)
    # Behind a user block, `get_offset` gives a wrong number instead of None for unwritten data.
    elif kind == h5d.CONTIGUOUS and dataset.id.get_storage_size() == dataset.nbytes:
        index = np.array([(dataset.id.get_offset(), 0, 0)], ENTRY)
        layout = Layout(dataset.shape, dataset.dtype, dataset.shape, (1,) * dataset.ndim, index)
    else:
        return None
    if layout is not None and _end(layout) > (file := file_object.file).size:
        raise OSError(
            f"{file.name} is cut off: it has {file.size} bytes, and {name!r} ends "
            f"at byte {_end(layout)}. Copy or write it again."
        )
    return layout


def _is_stored_as_in_memory(dataset: h5py.Dataset) -> bool:
    dtype = dataset.dtype
    if dtype.hasobject or dtype.subdtype or dtype.kind not in "biufcSV":
        return False
    # Unequal where HDF5 converts: a float of 24 bits, padding bits, a string padded with spaces.
    return bool(dataset.id.get_type() == require("h5py", "hdf5").h5t.py_create(dtype, logical=True))


def _chunked(
    dataset: h5py.Dataset, file_object: FileObject, name: str, cache_dir: CacheDir
) -> Layout | None:
    shape, dtype, chunk_shape = dataset.shape, dataset.dtype, dataset.chunks
    grid = tuple(-(-length // size) for length, size in zip(shape, chunk_shape, strict=True))
    filters = _filters(dataset)
    if filters is None or math.prod(grid) > _MAX_CHUNKS or not _lists_chunks_rightly(dataset):
        return None
    index = chunk_index(dataset, grid, file_object, name, cache_dir)
    layout = Layout(shape, dtype, chunk_shape, grid, index, filters, _fill(dataset))
    return None if filters and _edges_may_be_unfiltered(layout) else layout


def _filters(dataset: h5py.Dataset) -> tuple[int, ...] | None:
    plist = dataset.id.get_create_plist()
    pipeline = [plist.get_filter(i) for i in range(plist.get_nfilters())]
    for code, _, options, _ in pipeline:
        if code != GZIP and (code, options) != (SHUFFLE, (dataset.dtype.itemsize,)):
            return None
    return tuple(code for code, *_ in pipeline)


def _lists_chunks_rightly(dataset: h5py.Dataset) -> bool:
    """False where HDF5's list of chunks is known to be wrong, or cannot be had."""
    # In the newer file format, chunks get wrong coordinates when a later axis alone is unlimited.
    if dataset.maxshape[0] is not None and dataset.maxshape.count(None) == 1:
        return False
    # Older libraries leave the user block out of the offsets.
    version = require("h5py", "hdf5").version.hdf5_version_tuple
    if dataset.file.userblock_size and version < (1, 14, 4):
        return False
    return hasattr(dataset.id, "chunk_iter")


def _edges_may_be_unfiltered(layout: Layout) -> bool:
    """A writer may exempt partial chunks from the filters. h5py does not tell, but sizes hint."""
    index = layout.index.reshape(layout.grid)
    edges = [
        index.take([-1], axis).ravel()
        for axis, size in enumerate(layout.chunk_shape)
        if layout.shape[axis] % size
    ]
    sizes = {size for edge in edges for size in edge["size"][edge["offset"] != UNWRITTEN].tolist()}
    return sizes == {math.prod(layout.chunk_shape) * layout.dtype.itemsize}


def _fill(dataset: h5py.Dataset) -> Any:
    h5d, plist = require("h5py", "hdf5").h5d, dataset.id.get_create_plist()
    is_chosen = plist.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    if is_chosen and plist.get_fill_time() != h5d.FILL_TIME_NEVER:
        return dataset.fillvalue
    return np.zeros((), dataset.dtype)


def _end(layout: Layout) -> int:
    written = layout.index[layout.index["offset"] != UNWRITTEN]
    plain = math.prod(layout.chunk_shape) * layout.dtype.itemsize
    return int((written["offset"] + (written["size"] if layout.filters else plain)).max(initial=0))
