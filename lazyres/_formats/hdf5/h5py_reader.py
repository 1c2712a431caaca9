"""Reading through h5py: for every layout, type and index that is not read directly.

Reading a selection through h5py, with its pieces fetched side by side.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from lazyres._formats.arrays.selection import Selection, select
from lazyres._formats.hdf5.calls import NOTHING, Call, turn_for_call
from lazyres._formats.hdf5.file_object import AHEAD, FileObject
from lazyres._formats.hdf5.layout import Layout, find_layout
from lazyres._formats.hdf5.linked import LinkedFiles, find_self_contained
from lazyres._formats.hdf5.opening import (
    explained,
    find_dataset,
    load_plugins,
    missing_filters,
    open_file_object,
    open_path,
)
from lazyres._storage.file import MAX_OPEN, File, ReopenableFile
from lazyres._storage.location import CacheDir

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


if TYPE_CHECKING:
    import h5py


class _Opened(NamedTuple):
    file_object: FileObject
    dataset: h5py.Dataset


class H5pyReader:
    """h5py on the array's own `File`, even a local one, so that every read is of one version."""

    def __init__(self, file: ReopenableFile[File], name: str) -> None:
        opened = file.get()
        self._file_name, self._is_remote = opened.value.name, opened.value.is_remote
        self._dataset = ReopenableFile(functools.partial(_open_on_file, file, name))

    def read(self, index: Any) -> Any:
        with self._one_call():
            opened = self._dataset.get()
            file_object, dataset = opened.value
            try:
                return read_dataset(file_object, dataset, index, lambda: dataset[index])
            except OSError as error:
                _raise_explained(error, dataset, self._file_name)

    def ask(self, question: Callable[[h5py.Dataset], T]) -> T:
        with self._one_call():
            opened = self._dataset.get()
            return opened.value.file_object.run(lambda: question(opened.value.dataset))

    def inspect(
        self, name: str, cache_dir: CacheDir
    ) -> tuple[tuple[int, ...], np.dtype[Any], Layout | None]:
        """The dataset's shape, type and layout."""
        opened = self._dataset.get()
        file_object, dataset = opened.value
        try:
            layout = find_layout(dataset, file_object, name, cache_dir)
            return dataset.shape, dataset.dtype, layout
        except (OSError, RuntimeError) as error:
            raise explained(error, self._file_name) from error.__cause__

    def _one_call(self) -> contextlib.AbstractContextManager[None]:
        """Reopening takes requests too, which count as part of the call."""
        return turn_for_call() if self._is_remote else NOTHING

    def close(self) -> None:
        self._dataset.close()


class LinkedReader:
    """h5py on a local path, which HDF5 needs in order to follow references to other files."""

    def __init__(self, path: str, name: str, label: str) -> None:
        self._path = path
        self._dataset = ReopenableFile(functools.partial(_open_on_path, path, name))
        opened = self._dataset.get()
        self.shape, self.dtype = opened.value.shape, opened.value.dtype
        self._files = LinkedFiles(opened.value, path, label)
        self._sources: set[str] = set()

    def read(self, index: Any) -> Any:
        paths = self._files.behind(select(index, self.shape or ()))
        opened = self._dataset.get()
        try:
            return opened.value[index]
        except OSError as error:
            _raise_explained(error, opened.value, self._path)
        finally:
            # HDF5 keeps every source that it has read open, until the dataset closes.
            self._sources |= paths
            if len(self._sources) <= MAX_OPEN // 2:
                self._dataset.set_open_count(len(self._sources))
            else:
                self.close()
            self._files.check(paths)

    def ask(self, question: Callable[[h5py.Dataset], T]) -> T:
        opened = self._dataset.get()
        try:
            return question(opened.value)
        finally:
            self._files.check(self._files.of_header)

    def close(self) -> None:
        self._sources = set()
        self._dataset.close()


class Attributes(Mapping[str, Any]):
    """An array's `attrs`. They hold no file open."""

    def __init__(self, reader: H5pyReader | LinkedReader) -> None:
        self._ask = reader.ask

    def __getitem__(self, name: str) -> Any:
        return self._ask(lambda dataset: dataset.attrs[name])

    def __contains__(self, name: object) -> bool:
        return self._ask(lambda dataset: name in dataset.attrs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ask(lambda dataset: list(dataset.attrs)))

    def __len__(self) -> int:
        return self._ask(lambda dataset: len(dataset.attrs))

    def __reduce__(self) -> NoReturn:
        raise TypeError("An array's attrs cannot be pickled or copied. Keep dict(array.attrs).")

    def __repr__(self) -> str:
        return f"<attributes {list(self)}>"


@contextlib.contextmanager
def _open_on_file(file: ReopenableFile[File], name: str) -> Iterator[_Opened]:
    load_plugins()
    opened = file.get()
    h5 = open_file_object(file_object := FileObject(opened.value))
    try:
        dataset = file_object.run(lambda: find_self_contained(h5, name, opened.value.name))
    except (OSError, RuntimeError) as error:
        raise explained(error, opened.value.name) from error.__cause__
    try:
        yield _Opened(file_object, dataset)
    finally:
        dataset.id.close()  # and with `h5` goes the file's last reference


@contextlib.contextmanager
def _open_on_path(path: str, name: str) -> Iterator[h5py.Dataset]:
    load_plugins()
    with open_path(path) as file:
        dataset = find_dataset(file, name, path)
        try:
            yield dataset
        finally:
            dataset.id.close()  # behind an external link, closing `file` would miss it


def _raise_explained(error: OSError, dataset: h5py.Dataset, file_name: str) -> NoReturn:
    if advice := missing_filters(dataset):
        raise OSError(f"{dataset.name!r} in {file_name} {advice}") from error
    raise explained(error, file_name) from error.__cause__
