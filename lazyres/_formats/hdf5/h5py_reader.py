"""Reading a dataset through h5py, for each layout, type and index that `DirectReader` cannot."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import h5py
import numpy as np

from lazyres._formats.arrays.direct import Layout
from lazyres._formats.arrays.selection import Selection, select
from lazyres._formats.hdf5.calls import NULL_CONTEXT, H5pyCall, no_yield_if_locked
from lazyres._formats.hdf5.file_object import READ_AHEAD, FileObject
from lazyres._formats.hdf5.guards import LinkedFiles, find_self_contained
from lazyres._formats.hdf5.layout import find_layout
from lazyres._formats.hdf5.opening import explained, find_dataset, open_file_object, open_path
from lazyres._storage.file import MAX_OPEN, File, ReopenableFile
from lazyres._storage.location import CacheDir

T = TypeVar("T")

# Prefetched pieces stay in memory until the read ends. They may take twice the size of its result,
# and this much more.
_SPARE_PREFETCH_BYTES = 64 << 20
# About what a piece costs beside its data, which limits the number of tiny pieces.
_PIECE_OVERHEAD_BYTES = 4 << 10
# Neighbouring values of variable length share a heap, so this many rows find most of the heaps.
_ROWS_TO_FIND_HEAPS = 256


class DatasetInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: None if only h5py can read the dataset.
    layout: Layout | None


class H5pyReader:
    """Reads through the array's own `File`, even a local one, so that all reads see one version.

    Its methods raise `OtherFileNeeded` if the data lies in another file.
    """

    def __init__(self, file: ReopenableFile[File], name: str) -> None:
        opened = file.get()
        self._name = name
        self._file_name = opened.value.name
        self._is_remote = opened.value.is_remote
        self._dataset = ReopenableFile(functools.partial(_open_on_file, file, name))

    def inspect(self, cache_dir: CacheDir) -> DatasetInfo:
        opened = self._dataset.get()
        file_object, dataset = opened.value
        try:
            layout = find_layout(dataset, file_object, self._name, cache_dir)
            return DatasetInfo(dataset.shape, dataset.dtype, layout)
        except (OSError, RuntimeError) as error:
            raise explained(error, self._file_name) from error.__cause__

    def read(self, index: object) -> Any:
        with self._no_yield_if_locked():
            opened = self._dataset.get()
            file_object, dataset = opened.value
            try:
                return read_with_prefetch(file_object, dataset, index, lambda: dataset[index])
            except OSError as error:
                _raise_read_error(error, dataset, self._file_name)

    def with_attrs(self, function: Callable[[h5py.AttributeManager], T]) -> T:
        """Call `function`, perhaps several times, on the dataset's attributes."""
        with self._no_yield_if_locked():
            opened = self._dataset.get()
            file_object, dataset = opened.value
            return file_object.run(lambda: function(dataset.attrs))

    def close(self) -> None:
        self._dataset.close()

    def _no_yield_if_locked(self) -> contextlib.AbstractContextManager[None]:
        # `H5pyCall` sees to its own fetches, but reopening the file makes a request outside it.
        return no_yield_if_locked() if self._is_remote else NULL_CONTEXT


class LinkedReader:
    """Reads through a local path, which HDF5 needs in order to follow references to other files."""

    def __init__(self, path: str, name: str, label: str) -> None:
        self._path = path
        self._dataset = ReopenableFile(functools.partial(_open_on_path, path, name))
        opened = self._dataset.get()
        self.info = DatasetInfo(opened.value.shape, opened.value.dtype, layout=None)
        self._files = LinkedFiles(opened.value, path, label)
        self._open_paths: set[str] = set()

    def read(self, index: object) -> Any:
        paths = self._files.paths_for(index, self.info.shape)
        opened = self._dataset.get()
        try:
            return opened.value[index]
        except OSError as error:
            _raise_read_error(error, opened.value, self._path)
        finally:
            # HDF5 keeps each source that it has read open until the dataset closes. So a dataset
            # that has taken half of all arrays' descriptors is closed, until its next read.
            self._open_paths |= paths
            if len(self._open_paths) <= MAX_OPEN // 2:
                self._dataset.set_open_count(len(self._open_paths))
            else:
                self.close()
            self._files.require_unchanged(paths)

    def with_attrs(self, function: Callable[[h5py.AttributeManager], T]) -> T:
        """Call `function` on the dataset's attributes."""
        opened = self._dataset.get()
        try:
            return function(opened.value.attrs)
        finally:
            self._files.require_unchanged(self._files.header_paths)

    def close(self) -> None:
        self._open_paths = set()
        self._dataset.close()


@contextlib.contextmanager
def _open_on_file(
    file: ReopenableFile[File], name: str
) -> Iterator[tuple[FileObject, h5py.Dataset]]:
    opened = file.get()
    file_name = opened.value.name
    file_object = FileObject(opened.value)
    h5 = open_file_object(file_object)
    try:
        dataset = file_object.run(lambda: find_self_contained(h5, name, file_name))
    except (OSError, RuntimeError) as error:
        raise explained(error, file_name) from error.__cause__
    try:
        yield file_object, dataset
    finally:
        dataset.id.close()  # the file then closes with its last reference, `h5`


@contextlib.contextmanager
def _open_on_path(path: str, name: str) -> Iterator[h5py.Dataset]:
    with open_path(path) as file:
        dataset = find_dataset(file, name, path)
        try:
            yield dataset
        finally:
            dataset.id.close()  # closing `file` would miss a dataset behind an external link


def _raise_read_error(error: OSError, dataset: h5py.Dataset, file_name: str) -> NoReturn:
    plist = dataset.id.get_create_plist()
    codes = [plist.get_filter(i)[0] for i in range(plist.get_nfilters())]
    missing = [str(code) for code in codes if not h5py.h5z.filter_avail(code)]
    if missing:
        raise OSError(
            f"{dataset.name!r} in {file_name} needs HDF5 filter {', '.join(missing)}, which is not "
            "installed. For the common ones, run: pip install hdf5plugin"
        ) from error
    raise explained(error, file_name) from error.__cause__


def read_with_prefetch(
    file_object: FileObject, dataset: h5py.Dataset, index: object, read: Callable[[], T]
) -> T:
    """Call `read`, which reads `dataset[index]`, with its pieces fetched side by side.

    HDF5 reads one chunk or row after another, so each would be a miss and an attempt of its own.
    """
    has_prefetched = False

    def prefetch_once(call: H5pyCall) -> None:
        nonlocal has_prefetched
        if has_prefetched:
            return
        has_prefetched = True
        if dataset.dtype.hasobject:  # values of variable length lie in heaps, among the metadata
            call.read_ahead = READ_AHEAD
        selection = select(index, dataset.shape) if dataset.shape else None
        if selection is None:
            return
        pieces = _split_into_pieces(dataset, selection)
        if len(pieces) > 1:
            call.prefetch(pieces)

    return file_object.run(read, None, prefetch_once)


def _split_into_pieces(dataset: h5py.Dataset, selection: Selection) -> list[Callable[[], object]]:
    """Small reads that together need the selection's bytes, or as many as memory allows."""
    row_runs, *other_runs = selection.runs
    row_count = selection.counts[0]
    row_bytes = math.prod(selection.counts[1:]) * dataset.dtype.itemsize
    budget = _SPARE_PREFETCH_BYTES + 2 * row_count * row_bytes

    if dataset.chunks and not dataset.dtype.hasobject:
        chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
        max_pieces = budget // (chunk_bytes + _PIECE_OVERHEAD_BYTES)
        corners = itertools.islice(_chunk_corners(selection, dataset.chunks), max_pieces)
        return [functools.partial(dataset.id.read_direct_chunk, corner) for corner in corners]

    rows: Iterable[int | slice] = itertools.chain(*row_runs)
    are_rows_whole = selection.counts[1:] == dataset.shape[1:]
    if dataset.dtype.hasobject:
        step = row_count // _ROWS_TO_FIND_HEAPS + 1
        rows = itertools.islice(rows, 0, None, step)
    elif are_rows_whole and all(run.step == 1 for run in row_runs):
        rows = [slice(run.start, run.stop) for run in row_runs]  # HDF5 reads each as one range
    max_pieces = budget // (row_bytes + _PIECE_OVERHEAD_BYTES)
    within_row = [_as_index(runs) for runs in other_runs]
    indexes = [(row, *within_row) for row in itertools.islice(rows, max_pieces)]
    return [functools.partial(dataset.__getitem__, index) for index in indexes]


def _chunk_corners(selection: Selection, chunk_shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The first position of each chunk that the selection touches."""
    starts_by_axis = []
    for runs, chunk_length in zip(selection.runs, chunk_shape, strict=True):
        numbers: set[int] = set()
        for run in runs:
            if run and run.step <= chunk_length:  # the run skips no chunk
                numbers.update(range(run[0] // chunk_length, run[-1] // chunk_length + 1))
            else:
                numbers.update(position // chunk_length for position in run)
        starts_by_axis.append([number * chunk_length for number in sorted(numbers)])
    return itertools.product(*starts_by_axis)


def _as_index(runs: list[range]) -> slice | list[int]:
    if len(runs) == 1:
        return slice(runs[0].start, runs[0].stop, runs[0].step)
    return list(itertools.chain(*runs))
