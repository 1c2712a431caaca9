"""Asking h5py where a dataset's bytes lie, so that `DirectReader` can read them without h5py.

Listing many chunks takes many requests. Workers last one epoch, and their parent may never touch
the array, so a long list is kept in a file in the cache folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import operator
import zlib
from pathlib import Path

import h5py
import numpy as np

from lazyres._formats.arrays.direct import CHUNK_ENTRY, UNWRITTEN, ChunkFilter, Layout, chunk_grid
from lazyres._formats.arrays.selection import NumpyArray
from lazyres._formats.hdf5.file_object import FileObject
from lazyres._os.files import open_descriptor
from lazyres._runtime.scopes import logger
from lazyres._storage.cache_folder import atomic_write, cache_folder, file_lock
from lazyres._storage.location import CacheDir

# The index has an entry for each chunk, written or not. This many take 256 MB in each worker.
_MAX_CHUNKS = 1 << 24
# Listing fewer takes two rounds of requests, and thousands of small shards would litter the folder.
_MIN_CHUNKS_TO_SAVE = 256
# Raise this when the layout of an index file changes, so that the old files are rebuilt.
_INDEX_FILE_FORMAT = 2
# No chunk can lie in the superblock, which has at least this size.
_MIN_SUPERBLOCK_BYTES = 48
# A damaged offset is capped to fit an entry. It then lies past the file's end, which is an error.
_MAX_OFFSET = 1 << 62


def find_layout(
    dataset: h5py.Dataset, file_object: FileObject, name: str, cache_dir: CacheDir
) -> Layout | None:
    """The dataset's layout, or None if only h5py can be trusted to read it."""
    if not dataset.shape or not dataset.size or not _is_stored_as_in_memory(dataset):
        return None
    storage = dataset.id.get_create_plist().get_layout()
    layout = None
    if storage == h5py.h5d.CHUNKED:
        layout = _chunked_layout(dataset, file_object, name, cache_dir)
    elif storage == h5py.h5d.CONTIGUOUS:
        # For unwritten data behind a user block, `get_offset` gives a wrong number and not None.
        is_written = dataset.id.get_storage_size() == dataset.nbytes
        if is_written:
            layout = Layout.contiguous(dataset.shape, dataset.dtype, dataset.id.get_offset())

    file = file_object.file
    if layout is not None and layout.end() > file.size:
        raise OSError(
            f"{file.name} is cut off: it has {file.size} bytes, and {name!r} ends "
            f"at byte {layout.end()}. Copy or write it again."
        )
    return layout


def _is_stored_as_in_memory(dataset: h5py.Dataset) -> bool:
    dtype = dataset.dtype
    if dtype.hasobject or dtype.subdtype or dtype.kind not in "biufcSV":
        return False
    # The two differ where HDF5 converts: a float of 24 bits, or a string padded with spaces.
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True))


def _chunked_layout(
    dataset: h5py.Dataset, file_object: FileObject, name: str, cache_dir: CacheDir
) -> Layout | None:
    filters = _find_filters(dataset)
    chunk_count = math.prod(chunk_grid(dataset.shape, dataset.chunks))
    if filters is None or chunk_count > _MAX_CHUNKS or not _can_list_chunks(dataset):
        return None
    # Without a tag, a saved index could not be told from that of another version of the file.
    if chunk_count >= _MIN_CHUNKS_TO_SAVE and file_object.file.version.tag:
        index = _load_or_list_chunks(dataset, file_object, name, cache_dir)
    else:
        index = _list_chunks(dataset, file_object)
    fill = _fill_value(dataset)
    layout = Layout(dataset.shape, dataset.dtype, dataset.chunks, index, filters, fill)
    if filters and _edges_may_be_unfiltered(layout):
        return None
    return layout


def _find_filters(dataset: h5py.Dataset) -> tuple[ChunkFilter, ...] | None:
    """The dataset's filters, or None if `DirectReader` cannot undo one of them."""
    plist = dataset.id.get_create_plist()
    filters = []
    for i in range(plist.get_nfilters()):
        code, _, options, _ = plist.get_filter(i)
        if code == h5py.h5z.FILTER_DEFLATE:
            filters.append(ChunkFilter.GZIP)
        elif code == h5py.h5z.FILTER_SHUFFLE and options == (dataset.dtype.itemsize,):
            filters.append(ChunkFilter.SHUFFLE)
        else:
            return None
    return tuple(filters)


def _fill_value(dataset: h5py.Dataset) -> object:
    plist = dataset.id.get_create_plist()
    is_chosen = plist.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    if is_chosen and plist.get_fill_time() != h5py.h5d.FILL_TIME_NEVER:
        return dataset.fillvalue
    return np.zeros((), dataset.dtype)


def _edges_may_be_unfiltered(layout: Layout) -> bool:
    """Whether the writer may have left the filters off the chunks that reach beyond the array.

    h5py cannot tell of that option. The sign is that all those chunks have their unfiltered size.
    """
    index = layout.index.reshape(chunk_grid(layout.shape, layout.chunk_shape))
    sizes = set()
    for axis, chunk_length in enumerate(layout.chunk_shape):
        if layout.shape[axis] % chunk_length:
            edge = index.take([-1], axis)
            written = edge[edge["offset"] != UNWRITTEN]
            sizes.update(written["size"].tolist())
    return sizes == {layout.chunk_bytes}


# Listing the chunks


def _can_list_chunks(dataset: h5py.Dataset) -> bool:
    """False where HDF5's list of chunks is known to be wrong, or is not available."""
    # In the newer file format, chunks get wrong coordinates if a later axis alone is unlimited.
    if dataset.maxshape[0] is not None and dataset.maxshape.count(None) == 1:
        return False
    # Older libraries leave the user block out of the offsets.
    if dataset.file.userblock_size and h5py.version.hdf5_version_tuple < (1, 14, 4):
        return False
    return hasattr(dataset.id, "chunk_iter")


def _list_chunks(dataset: h5py.Dataset, file_object: FileObject) -> NumpyArray:
    """A `CHUNK_ENTRY` for each chunk of the grid, in C order."""
    chunk_shape = dataset.chunks
    grid = chunk_grid(dataset.shape, chunk_shape)
    index = np.zeros(grid, CHUNK_ENTRY)
    index["offset"] = UNWRITTEN
    listed_count = 0

    def record(chunk: h5py.h5d.StoreInfo) -> None:
        # This runs for each of up to millions of chunks, and `map` is quicker than a loop.
        nonlocal listed_count
        place = tuple(map(operator.floordiv, chunk.chunk_offset, chunk_shape))
        if all(map(operator.lt, place, grid)):  # a shrunk dataset may keep chunks outside its grid
            listed_count += 1
            index[place] = (min(chunk.byte_offset, _MAX_OFFSET), chunk.size, chunk.filter_mask)

    def attempt() -> None:
        nonlocal listed_count
        listed_count = 0
        dataset.id.chunk_iter(record)

    file_object.run_listing(attempt, ndim=len(grid))

    # The default file format has no checksum on its index, and HDF5 lists whatever it finds there.
    written = index[index["offset"] != UNWRITTEN]
    if len(written) != listed_count or _chunks_overlap(written, dataset):
        raise OSError(
            f"{file_object.file.name} is damaged: the chunk index of {dataset.name!r} lists a "
            "chunk twice, or where no chunk can lie. Copy or write the file again."
        )
    return index.ravel()


def _chunks_overlap(chunks: NumpyArray, dataset: h5py.Dataset) -> bool:
    """Whether a chunk begins inside another chunk, or before the end of the superblock."""
    chunks = chunks[chunks["offset"].argsort()]
    starts = chunks["offset"]
    has_filters = dataset.id.get_create_plist().get_nfilters() > 0
    sizes = chunks["size"] if has_filters else math.prod(dataset.chunks) * dataset.dtype.itemsize
    end_of_superblock = dataset.file.userblock_size + _MIN_SUPERBLOCK_BYTES
    previous_ends = np.append(end_of_superblock, starts + sizes)[:-1]
    return bool((starts < previous_ends).any())


# The index file: a key that tells the version, a checksum of the entries, and the entries


def _load_or_list_chunks(
    dataset: h5py.Dataset, file_object: FileObject, name: str, cache_dir: CacheDir
) -> NumpyArray:
    """Like `_list_chunks`, but one worker lists for all. An unusable cache costs only time."""
    file = file_object.file
    # The key is inside the index file and not in its name, so that a new version's index replaces
    # the old one. A version may tell only the second of the last change, so the key has more parts.
    first_block = file_object.run(file_object.first_block)
    version = tuple(file.version)
    key = _digest(_INDEX_FILE_FORMAT, version, dataset.shape, dataset.chunks, first_block)
    index_name = f"h5-index-{_digest(file.identity, name).hex()[:32]}"

    with contextlib.ExitStack() as stack:
        try:
            path = cache_folder(cache_dir) / index_name
            index = _load_index(path, key)
            if index is None:
                stack.enter_context(file_lock(path))
                index = _load_index(path, key)  # the lock's last holder may have saved it
        except OSError as error:
            _warn_of_unusable_cache(file.name, error)
            return _list_chunks(dataset, file_object)
        if index is not None:
            return index

        index = _list_chunks(dataset, file_object)
        try:
            with atomic_write(path) as temporary:
                temporary.write_bytes(_index_header(key, index.data) + index.tobytes())
        except OSError as error:
            _warn_of_unusable_cache(file.name, error)
        return index


def _load_index(path: Path, key: bytes) -> NumpyArray | None:
    """The saved index, or None if its file is missing, damaged or of another version."""
    try:
        with open(path, "rb", opener=open_descriptor) as file:
            data = memoryview(file.read())
    except OSError:
        return None
    header_bytes = len(key) + CHUNK_ENTRY.itemsize
    entries = data[header_bytes:]
    if data[:header_bytes] != _index_header(key, entries):
        return None
    return np.frombuffer(entries, CHUNK_ENTRY)


def _index_header(key: bytes, entries: memoryview) -> bytes:
    # The checksum is as wide as an entry, so that the entries after it are aligned.
    return key + zlib.crc32(entries).to_bytes(CHUNK_ENTRY.itemsize, "little")


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()


def _warn_of_unusable_cache(file_name: str, error: OSError) -> None:
    logger.warning("Each worker will list the chunks of %s anew: %s", file_name, error)
