"""Reading through h5py: for every layout, type and index that is not read directly."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from lazyres.fields.hdf5.calls import turn_for_call
from lazyres.fields.hdf5.file_object import FileObject
from lazyres.fields.hdf5.greenlets import NOTHING
from lazyres.fields.hdf5.layout import Layout, find_layout
from lazyres.fields.hdf5.linked import LinkedFiles
from lazyres.fields.hdf5.opening import (
    explained,
    find_dataset,
    load_plugins,
    missing_filters,
    open_file_object,
    open_path,
)
from lazyres.fields.hdf5.pieces import read_dataset
from lazyres.fields.hdf5.selection import select
from lazyres.fields.hdf5.virtual import find_self_contained
from lazyres.storage.file import File
from lazyres.storage.open_files import MAX_OPEN, ReopenableFile

if TYPE_CHECKING:
    import h5py


T = TypeVar("T")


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

    def inspect(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any], Layout | None]:
        """The dataset's shape, type and layout."""
        opened = self._dataset.get()
        file_object, dataset = opened.value
        try:
            return dataset.shape, dataset.dtype, find_layout(dataset, file_object, name)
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
