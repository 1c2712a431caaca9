"""Reading through h5py: for every layout, type and index that is not read directly."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lazyres.fields.hdf5.handles import MAX_OPEN, Slot
from lazyres.fields.hdf5.linked import LinkedFiles
from lazyres.fields.hdf5.opening import (
    explained,
    find_dataset,
    load_plugins,
    missing_filters,
    open_path,
    open_stream,
)
from lazyres.fields.hdf5.reentry import exclusive
from lazyres.fields.hdf5.selection import select
from lazyres.fields.hdf5.stream import Stream
from lazyres.fields.sources import Source

if TYPE_CHECKING:
    import h5py


class SourceReader:
    """h5py on the array's own source, even a local one, so that every read is of one version."""

    def __init__(self, source: Slot[Source], name: str, file_name: str, is_remote: bool) -> None:
        self._file_name, self._is_remote = file_name, is_remote
        self._dataset = Slot(functools.partial(_open_on_source, source, name, is_remote))

    def read(self, index: Any) -> Any:
        with exclusive(self._is_remote):
            handle = self._dataset.get()
            return _read(handle.value, index, self._file_name)

    def close(self) -> None:
        self._dataset.close()


class LinkedReader:
    """h5py on a local path, which HDF5 needs in order to follow references to other files."""

    def __init__(self, path: str, name: str, label: str) -> None:
        self._path = path
        self._dataset = Slot(functools.partial(_open_on_path, path, name))
        handle = self._dataset.get()
        self.shape, self.dtype = handle.value.shape, handle.value.dtype
        self._files = LinkedFiles(handle.value, path, label)
        self._opened: set[str] = set()

    def read(self, index: Any) -> Any:
        paths = self._files.behind(select(index, self.shape or ()))
        handle = self._dataset.get()
        try:
            return _read(handle.value, index, self._path)
        finally:
            # HDF5 keeps every source that it has read open, until the dataset closes.
            self._opened |= paths
            if len(self._opened) <= MAX_OPEN // 2:
                self._dataset.weigh(len(self._opened))
            else:
                self.close()
            self._files.check(paths)

    def close(self) -> None:
        self._opened = set()
        self._dataset.close()


@contextlib.contextmanager
def _open_on_source(source: Slot[Source], name: str, is_remote: bool) -> Iterator[h5py.Dataset]:
    load_plugins()
    handle = source.get()
    stream = Stream(handle.value, is_remote)
    with contextlib.ExitStack() as stack:
        with stream.reading_ahead():
            file = stack.enter_context(open_stream(stream))
            dataset = find_dataset(file, name, handle.value.name)
        yield dataset


@contextlib.contextmanager
def _open_on_path(path: str, name: str) -> Iterator[h5py.Dataset]:
    load_plugins()
    with open_path(path) as file:
        dataset = find_dataset(file, name, path)
        try:
            yield dataset
        finally:
            dataset.id.close()  # behind an external link, closing `file` would miss it


def _read(dataset: h5py.Dataset, index: Any, file_name: str) -> Any:
    try:
        return dataset[index]
    except OSError as error:
        if advice := missing_filters(dataset):
            raise OSError(f"{dataset.name!r} in {file_name} {advice}") from error
        raise explained(error, file_name) from error.__cause__
