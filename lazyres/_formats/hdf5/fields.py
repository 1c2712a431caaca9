"""The two fields: `h5_file` and `h5_array`.

`H5Array`, the value of an `h5_array` field.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from lazyres._fields.builtin import Argument, BuiltinOpener
from lazyres._fields.resource import LazyResource
from lazyres._formats.arrays.direct import NO_PLAIN_ROWS, DirectReader
from lazyres._formats.arrays.selection import first_if_whole_rows, select
from lazyres._formats.hdf5.file_object import OtherFileNeeded
from lazyres._formats.hdf5.h5py_reader import Attributes, H5pyReader, LinkedReader
from lazyres._formats.hdf5.opening import load_plugins, open_path
from lazyres._os import require
from lazyres._runtime.waits import no_yield
from lazyres._storage.backend import Version
from lazyres._storage.file import File, ReopenableFile
from lazyres._storage.folder import on_its_disk
from lazyres._storage.location import (
    CacheDir,
    CacheSize,
    Location,
    check_cache_arguments,
    open_file,
)
from lazyres._storage.urls import is_local, local_path
from lazyres._stored import public, stored

_INTEGERS = (int, np.integer)


@public
class H5Array:
    """The value of an `h5_array` field: one version of one dataset, indexed as in h5py.

        row = self.features[i]
        count, attributes = len(self.features), self.features.attrs

    Threads may share it, and results are fresh and writable. Files open and close as needed, so
    thousands of arrays fit under the descriptor limit.
    """

    shape: tuple[int, ...]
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
        # Absolute, because the file may be reopened after the working directory has changed.
        path = local_path(path_or_url) if is_local(path_or_url) else None
        location = Location.of(path or path_or_url, storage_options, cache, cache_dir, hedge)
        # A remote or cached file holds no descriptor itself, and reopening may cost a request.
        opener = _SameVersion(location)
        self._file = ReopenableFile(opener, descriptors=1 if path and cache is None else 0)
        self._direct: DirectReader | None = None
        opened = self._file.get()
        self._label = f"{name!r} in {opened.value.name}"
        reader = H5pyReader(self._file, name)
        self._h5py: H5pyReader | LinkedReader = reader
        linked_path = None
        try:
            with no_yield():
                self.shape, self.dtype, layout = reader.inspect(name, cache_dir)
            if layout is not None:
                self._direct = DirectReader(layout, opened.value.is_remote, self._label)
                reader.close()
        except OtherFileNeeded:
            self.close()
            if not path:
                raise
            linked_path = path
        except BaseException:
            self.close()
            raise
        # Not in the handler: the open file would keep its exception, whose frames keep the owner.
        if linked_path:
            self._h5py = linked = LinkedReader(linked_path, name, self._label)
            self.shape, self.dtype = linked.shape, linked.dtype
        self._rows = self.shape[0] if self._direct and self._direct.has_quick_rows else 0
        self._plain_rows = self._direct.plain_rows() if self._direct else NO_PLAIN_ROWS

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The dataset's attributes, as h5py gives them."""
        return Attributes(self._h5py)

    @property
    def ndim(self) -> int:
        return len(self.shape or ())

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._label} is a scalar, so it has no len(). Read it with [()].")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # as in h5py, also for a scalar or an empty dataset

    def __getitem__(self, index: Any) -> Any:
        # A small local row takes two system calls, so each Python call on the way to it shows.
        count, start, size, shape = self._plain_rows
        if type(index) is int and 0 <= index < count:
            opened, row = self._file.get(), np.empty(shape, self.dtype)
            opened.value.readinto(row, start + index * size)
            return row
        if (direct := self._direct) is not None:
            opened = self._file.get()
            first = first_if_whole_rows(index, len(self.shape)) if type(index) is tuple else index
            if isinstance(first, _INTEGERS) and 0 <= first < self._rows:
                return direct.row(opened.value, int(first))
            if type(first) is slice and self._rows:
                rows = direct.rows(opened.value, range(self._rows)[first])
                if rows is not None:
                    return rows
            if (selection := select(index, self.shape)) is not None:
                return direct.read(opened.value, selection)
        return self._h5py.read(index)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError(f"{self._label} is in a file, so reading it makes a copy.")
        return np.asarray(self[...], dtype)

    def close(self) -> None:
        """Let go of the open files. A later read reopens them."""
        self._h5py.close()
        self._file.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"The open array {self._label} cannot be pickled or copied. Read it from its field "
            "each time, instead of keeping it in another attribute."
        )

    def __repr__(self) -> str:
        return f"<h5_array {self._label}: shape {self.shape}, dtype {self.dtype}>"


class _SameVersion:
    """Opens a file, and insists on the version that it first saw: offsets hold for no other."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._version: Version | None = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[File]:
        with open_file(self._location) as file:
            file.require_version(self._version)
            self._version = file.version
            yield file


if TYPE_CHECKING:
    import h5py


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
    if not callable(mode := h5py_kwargs.get("mode", "r")):
        _refuse_writing(mode)
    check_cache_arguments(cache, cache_dir)
    kwargs = {"cache": cache, "cache_dir": cache_dir, "hedge": hedge, **h5py_kwargs}
    return LazyResource(H5Opener(open_h5_file, (path_or_url, storage_options), kwargs))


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
    return LazyResource(H5Opener(H5Array, (path_or_url, name, storage_options), kwargs))


@stored
class H5Opener(BuiltinOpener):
    """The factory of both fields. It opens a remote or cached file while other samples run."""

    def plan(self, owner: object) -> tuple[object, bool]:
        try:
            arguments = self.resolve(owner)
            is_remote = not is_local(arguments.args[0])
        except Exception:  # the ordinary build raises it again, with the field's name
            return owner, False
        return arguments, is_remote or arguments.kwargs["cache"] is not None


def open_h5py(file: File, **h5py_kwargs: Any) -> h5py.File:
    """A read-only `h5py.File` whose reads overlap. It need not be closed, but `file` must last."""
    load_plugins()
    from lazyres._formats.hdf5 import objects

    return objects.File(file, **h5py_kwargs)


def _refuse_writing(mode: object) -> None:
    if mode != "r":
        raise ValueError(
            f"h5_file is read-only, so mode={mode!r} is refused: several workers that write one "
            "HDF5 file corrupt it. Write the file before loading starts."
        )


@stored
def open_h5_file(
    path_or_url: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None,
    mode: str = "r",
    cache: CacheSize = None,
    cache_dir: CacheDir = None,
    hedge: bool = True,
    **h5py_kwargs: Any,
) -> Generator[h5py.File, None, None]:
    _refuse_writing(mode)
    load_plugins()
    location = Location.of(path_or_url, storage_options, cache, cache_dir, hedge)
    if location.cache or not is_local(path_or_url):
        with open_file(location) as file:
            file.require_version()
            with open_h5py(file, **h5py_kwargs) as h5:
                yield h5
        return
    path = local_path(path_or_url)
    with on_its_disk(path):
        h5 = open_path(path, **h5py_kwargs)
    with h5:
        # SWMR is for a file that grows while it is read. Some drivers take a pattern for a path.
        if not h5.swmr_mode and os.path.isfile(path):
            with open_file(Location.of(path)) as file:
                file.require_version()
            from lazyres._formats.hdf5.local import with_checks

            h5 = with_checks(h5, path)
        yield h5
