"""The fields `h5_file` and `h5_array`, and `H5Array`, the value of the second.

Declaring a field must not import h5py, so the modules that need it are imported at the first open.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from lazyres._fields.builtin import Argument
from lazyres._fields.resource import LazyResource
from lazyres._formats.arrays.base import ArrayInFile, FileOpener, SameVersionOpener
from lazyres._formats.arrays.direct import DirectReader
from lazyres._formats.hdf5.file_object import OtherFileNeeded
from lazyres._os import require
from lazyres._runtime.waits import no_yield
from lazyres._storage.file import ReopenableFile
from lazyres._storage.folder import on_its_disk
from lazyres._storage.location import (
    CacheDir,
    CacheSize,
    Location,
    Options,
    check_cache_arguments,
    open_file,
)
from lazyres._storage.urls import is_local, local_path
from lazyres._stored import public, stored

if TYPE_CHECKING:
    import h5py

    from lazyres._formats.hdf5.h5py_reader import H5pyReader, LinkedReader


def h5_file(
    path_or_url: Argument[str | os.PathLike[str]],
    *,
    storage_options: Argument[Mapping[str, Any] | None] = None,
    cache: Argument[CacheSize] = None,
    cache_dir: Argument[CacheDir] = None,
    hedge: Argument[bool] = True,
    **h5py_kwargs: Any,
) -> LazyResource[h5py.File]:
    """A field whose value is a read-only `h5py.File`, on disk or behind a URL.

        file = lazyres.h5_file(lambda self: self.path)

    Remote reads of groups, attributes and datasets overlap under `Concurrent`. `cache`, `cache_dir`
    and `hedge` are as for `object_store`. `path_or_url` is the file, and `storage_options` are the
    options of `object_store` for a URL. `h5py_kwargs` go to `h5py.File`.
    """
    mode = h5py_kwargs.get("mode", "r")
    if not callable(mode):  # a lambda's result is checked when the file is opened
        _refuse_writing(mode)
    check_cache_arguments(cache, cache_dir)
    kwargs = {"cache": cache, "cache_dir": cache_dir, "hedge": hedge, **h5py_kwargs}
    return LazyResource(FileOpener(open_h5_file, (path_or_url, storage_options), kwargs))


def h5_array(
    path_or_url: Argument[str | os.PathLike[str]],
    name: Argument[str],
    *,
    storage_options: Argument[Mapping[str, Any] | None] = None,
    cache: Argument[CacheSize] = None,
    cache_dir: Argument[CacheDir] = None,
    hedge: Argument[bool] = True,
) -> LazyResource[H5Array]:
    """A field whose value is the dataset `name` of an HDF5 file, indexed as in h5py.

        features = lazyres.h5_array("s3://my-bucket/train.h5", "features", cache="20GB")

    Rows are read straight from their offsets where the layout allows. Remote reads overlap under
    `Concurrent`. `cache`, `cache_dir` and `hedge` are as for `object_store`. `path_or_url` is the
    file, and `storage_options` are the options of `object_store` for a URL.
    """
    check_cache_arguments(cache, cache_dir)
    kwargs = {"cache": cache, "cache_dir": cache_dir, "hedge": hedge}
    return LazyResource(FileOpener(H5Array, (path_or_url, name, storage_options), kwargs))


# The value of an `h5_file`


@stored
def open_h5_file(
    path_or_url: str | os.PathLike[str],
    storage_options: Options | None,
    mode: str = "r",
    cache: CacheSize = None,
    cache_dir: CacheDir = None,
    hedge: bool = True,
    **h5py_kwargs: object,
) -> Generator[h5py.File, None, None]:
    _refuse_writing(mode)
    require("h5py", "hdf5")
    location = Location.of(path_or_url, storage_options, cache, cache_dir, hedge)
    if location.is_plain_path():
        yield from _open_local_h5_file(local_path(path_or_url), h5py_kwargs)
        return
    from lazyres._formats.hdf5.objects import RemoteH5File

    with open_file(location) as file:
        file.require_version()
        with RemoteH5File(file, **h5py_kwargs) as h5:
            yield h5


def _open_local_h5_file(
    path: str, h5py_kwargs: dict[str, object]
) -> Generator[h5py.File, None, None]:
    from lazyres._formats.hdf5.guards import add_guards
    from lazyres._formats.hdf5.opening import open_path

    with on_its_disk(path):
        h5 = open_path(path, **h5py_kwargs)
    with h5:
        # With SWMR a file may grow while it is read, and for some drivers `path` is only a pattern.
        # Any other file must be the version that the worker's parent has opened, and stay so.
        if not h5.swmr_mode and os.path.isfile(path):
            with open_file(Location.of(path)) as file:
                file.require_version()
            add_guards(h5, path)
        yield h5


def _refuse_writing(mode: object) -> None:
    if mode != "r":
        raise ValueError(
            f"h5_file is read-only, so mode={mode!r} is refused: several workers that write one "
            "HDF5 file corrupt it. Write the file before loading starts."
        )


# The value of an `h5_array`


@public
class H5Array(ArrayInFile):
    """The value of an `h5_array` field: one version of one dataset, indexed as in h5py.

        row = self.features[i]
        count, attributes = len(self.features), self.features.attrs

    Threads may share it, and results are fresh and writable. Files open and close as needed, so
    thousands of arrays fit under the descriptor limit.
    """

    dtype: np.dtype[Any]

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        name: str,
        storage_options: Mapping[str, Any] | None = None,
        cache: CacheSize = None,
        cache_dir: CacheDir = None,
        hedge: bool = True,
    ) -> None:
        if not isinstance(name, (str, bytes)):
            raise TypeError(f"The dataset's name must be a string, not {name!r}.")
        require("h5py", "hdf5")
        from lazyres._formats.hdf5.h5py_reader import H5pyReader, LinkedReader

        open_own_file = SameVersionOpener(
            Location.of(path_or_url, storage_options, cache, cache_dir, hedge)
        )
        self._file = ReopenableFile(open_own_file, open_own_file.descriptors)
        opened = self._file.get()
        self._label = f"{name!r} in {opened.value.name}"

        reader = H5pyReader(self._file, name)
        self._h5py_reader: H5pyReader | LinkedReader = reader
        try:
            # Listing the chunks takes a lock, on which the next sample would block with the turn.
            with no_yield():
                info = reader.inspect(cache_dir)
        except BaseException as error:
            self.close()
            if not (is_local(path_or_url) and isinstance(error, OtherFileNeeded)):
                raise
            info = None
        if info is None:
            # Opened inside the handler, the file would keep the error, whose frames keep the owner.
            self._h5py_reader = LinkedReader(open_own_file.location.url, name, self._label)
            info = self._h5py_reader.info

        self.shape = info.shape
        self.dtype = info.dtype
        self._direct: DirectReader | None = None
        if info.layout is not None:
            self._direct = DirectReader(info.layout, opened.value.is_remote, self._label)
            reader.close()  # it reopens for attributes, or for an unusual index

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The dataset's attributes, as h5py gives them."""
        return _ArrayAttributes(self._h5py_reader)

    def __getitem__(self, index: Any) -> Any:
        direct = self._direct
        if direct is not None:
            opened = self._file.get()
            # A small local row takes two system calls, so even a call of `direct.read` would show.
            if type(index) is int and 0 <= index < direct.contiguous_rows:
                row = np.empty(direct.row_shape, self.dtype)
                opened.value.readinto(row, direct.first_offset + index * direct.row_bytes)
                return row
            value = direct.read(opened.value, index)
            if value is not None:
                return value
        return self._h5py_reader.read(index)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def close(self) -> None:
        """Let go of the open files. A later read reopens them."""
        self._h5py_reader.close()
        self._file.close()

    def __repr__(self) -> str:
        return f"<h5_array {self._label}: shape {self.shape}, dtype {self.dtype}>"


class _ArrayAttributes(Mapping[str, Any]):
    """An array's `attrs`. Unlike h5py's, they keep no file open."""

    def __init__(self, reader: H5pyReader | LinkedReader) -> None:
        self._reader = reader

    def __getitem__(self, name: str) -> Any:
        return self._reader.with_attrs(lambda attrs: attrs[name])

    def __contains__(self, name: object) -> bool:
        return self._reader.with_attrs(lambda attrs: name in attrs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.with_attrs(list))

    def __len__(self) -> int:
        return self._reader.with_attrs(len)

    def __reduce__(self) -> NoReturn:
        raise TypeError("An array's attrs cannot be pickled or copied. Keep dict(array.attrs).")

    def __repr__(self) -> str:
        return f"<attributes {list(self)}>"
