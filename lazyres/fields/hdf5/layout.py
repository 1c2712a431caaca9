"""Where a dataset's bytes lie, for the datasets whose bytes are already the answer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lazyres.fields.hdf5.chunk_index import ENTRY, UNWRITTEN, chunk_index
from lazyres.fields.hdf5.file_object import FileObject
from lazyres.fields.hdf5.filters import GZIP, SHUFFLE
from lazyres.system.extras import require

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


def find_layout(dataset: h5py.Dataset, file_object: FileObject, name: str) -> Layout | None:
    """The dataset's layout, or None if only h5py can be trusted to read it."""
    h5d = require("h5py", "hdf5").h5d
    if not dataset.shape or not dataset.size or not _is_stored_as_in_memory(dataset):
        return None
    kind = dataset.id.get_create_plist().get_layout()
    if kind == h5d.CHUNKED:
        layout = _chunked(dataset, file_object, name)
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


def _chunked(dataset: h5py.Dataset, file_object: FileObject, name: str) -> Layout | None:
    shape, dtype, chunk_shape = dataset.shape, dataset.dtype, dataset.chunks
    grid = tuple(-(-length // size) for length, size in zip(shape, chunk_shape, strict=True))
    filters = _filters(dataset)
    if filters is None or math.prod(grid) > _MAX_CHUNKS or not _lists_chunks_rightly(dataset):
        return None
    index = chunk_index(dataset, grid, file_object, name)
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
