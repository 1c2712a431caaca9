"""Reading a selection through h5py, with its pieces fetched side by side."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from lazyres.fields.hdf5.calls import Call
from lazyres.fields.hdf5.file_object import AHEAD, FileObject
from lazyres.fields.hdf5.selection import Selection, select

if TYPE_CHECKING:
    import h5py

T = TypeVar("T")

# The pieces stay in memory until the read ends. They may take this much beyond twice its result.
_SPARE_BYTES = 64 << 20
_BYTES_BESIDE_A_PIECE = 4 << 10
_HEAPS = 256


def read_dataset(
    file_object: FileObject, dataset: h5py.Dataset, index: Any, read: Callable[[], T]
) -> T:
    """The result of `read`, which reads `dataset[index]`."""
    is_first_miss = True

    def fetch_pieces(call: Call) -> None:
        nonlocal is_first_miss
        if not is_first_miss:
            return
        is_first_miss = False
        if dataset.dtype.hasobject:  # values of variable length lie in heaps, among the metadata
            call.ahead = AHEAD
        selection = dataset.shape and select(index, dataset.shape)
        if selection and len(pieces := _pieces(dataset, selection)) > 1:
            call.rehearse(pieces)

    return file_object.run(read, None, fetch_pieces)


def _pieces(dataset: h5py.Dataset, selection: Selection) -> list[Callable[[], object]]:
    """Smaller reads that together miss what the selection's would, or the first of those."""
    (runs, *others), counts = selection.runs, selection.counts
    itemsize, row_size = dataset.dtype.itemsize, math.prod(counts[1:])
    room = _SPARE_BYTES + 2 * counts[0] * row_size * itemsize
    rows: Iterable[int | slice] = itertools.chain(*runs)
    if dataset.dtype.hasobject:  # neighbours share a heap, so a few rows find most of them
        rows = itertools.islice(rows, 0, None, counts[0] // _HEAPS + 1)
    elif chunks := dataset.chunks:
        most = room // (math.prod(chunks) * itemsize + _BYTES_BESIDE_A_PIECE)
        corners = itertools.islice(_chunk_corners(selection, chunks), most)
        return [functools.partial(dataset.id.read_direct_chunk, corner) for corner in corners]
    elif counts[1:] == dataset.shape[1:] and all(run.step == 1 for run in runs):
        rows = (slice(run.start, run.stop) for run in runs)  # HDF5 reads each as one range
    rest = [_as_index(axis) for axis in others]
    rows = itertools.islice(rows, room // (row_size * itemsize + _BYTES_BESIDE_A_PIECE))
    return [functools.partial(dataset.__getitem__, (row, *rest)) for row in rows]


def _chunk_corners(selection: Selection, chunk_shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    axes = []
    for runs, size in zip(selection.runs, chunk_shape, strict=True):
        numbers: set[int] = set()
        for run in filter(None, runs):
            if run.step <= size:  # it skips no chunk
                numbers.update(range(run[0] // size, run[-1] // size + 1))
            else:
                numbers.update(position // size for position in run)
        axes.append([number * size for number in sorted(numbers)])
    return itertools.product(*axes)


def _as_index(runs: list[range]) -> Any:
    if len(runs) == 1:
        return slice(runs[0].start, runs[0].stop, runs[0].step)
    return [*itertools.chain(*runs)]
