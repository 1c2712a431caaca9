"""`H5Array`, the value of an `h5_array` field."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from lazyres.core.turns import keeping_turn
from lazyres.fields.builtin import require
from lazyres.fields.hdf5.direct import DirectReader
from lazyres.fields.hdf5.handles import Slot
from lazyres.fields.hdf5.layout import find_layout
from lazyres.fields.hdf5.library import LinkedReader, SourceReader
from lazyres.fields.hdf5.opening import explained, open_stream
from lazyres.fields.hdf5.reentry import exclusive
from lazyres.fields.hdf5.selection import first_if_whole_rows, select
from lazyres.fields.hdf5.stream import OtherFileNeeded, Stream
from lazyres.fields.hdf5.virtual import find_self_contained
from lazyres.fields.remote import ChangedError
from lazyres.fields.sources import Source, is_local, local_path, open_source

_INTEGERS = (int, np.integer)


class H5Array:
    """One version of one HDF5 dataset, indexed as in h5py. Thread-safe.

    Results are fresh and writable. Files open and close as needed, so thousands of arrays fit
    under the descriptor limit.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        name: str,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, (str, bytes)):
            raise TypeError(f"The dataset's name must be a string, not {name!r}.")
        require("h5py", "hdf5")
        # Absolute, because the file may be reopened after the working directory has changed.
        path = local_path(path_or_url) if is_local(path_or_url) else None
        # A remote source holds no descriptor of its own, and reopening it would cost a request.
        self._source = Slot(_SameVersion(path or path_or_url, storage_options), 1 if path else 0)
        self._direct: DirectReader | None = None
        self._library: SourceReader | LinkedReader
        handle = self._source.get()
        self._label = f"{name!r} in {handle.value.name}"
        try:
            with keeping_turn(), exclusive(is_remote=not path):
                self._inspect(Stream(handle.value, is_remote=not path), name)
        except OtherFileNeeded:
            self._source.close()
            if not path:
                raise
            self._library = linked = LinkedReader(path, name, self._label)
            self.shape, self.dtype = linked.shape, linked.dtype
        except BaseException:
            self._source.close()
            raise
        self._rows = self.shape[0] if self._direct and self._direct.has_quick_rows else 0

    def _inspect(self, stream: Stream, name: str) -> None:
        file_name = stream.source.name
        with stream.reading_ahead(), open_stream(stream) as file:
            try:
                dataset = find_self_contained(file, name, file_name)
                self.shape, self.dtype = dataset.shape, dataset.dtype
                layout = find_layout(dataset, stream, name)
            except (OSError, RuntimeError) as error:
                raise explained(error, file_name) from error.__cause__
        if layout is not None:
            self._direct = DirectReader(layout, stream.is_remote, self._label)
        self._library = SourceReader(self._source, name, file_name, stream.is_remote)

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
        if (direct := self._direct) is not None:
            first = first_if_whole_rows(index, len(self.shape)) if type(index) is tuple else index
            if isinstance(first, _INTEGERS) and 0 <= first < self._rows:
                handle = self._source.get()
                return direct.row(handle.value, int(first))
            if type(first) is slice and self._rows:
                handle = self._source.get()
                if (rows := direct.rows(handle.value, range(self._rows)[first])) is not None:
                    return rows
            if (selection := select(index, self.shape)) is not None:
                handle = self._source.get()
                return direct.read(handle.value, selection)
        return self._library.read(index)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError(f"{self._label} is in a file, so reading it makes a copy.")
        return np.asarray(self[...], dtype)

    def close(self) -> None:
        """Let go of the open files. A later read reopens them."""
        self._library.close()
        self._source.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"The open array {self._label} cannot be pickled or copied. Read it from its field "
            "each time, instead of keeping it in another attribute."
        )

    def __repr__(self) -> str:
        return f"<h5_array {self._label}: shape {self.shape}, dtype {self.dtype}>"


class _SameVersion:
    """Opens a source, and insists on the version that it first saw: offsets hold for no other."""

    def __init__(
        self, path_or_url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
    ) -> None:
        self._arguments = path_or_url, storage_options
        self._version: str | None = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[Source]:
        with open_source(*self._arguments) as source:
            if self._version not in (None, source.version):
                raise ChangedError.of(source.name)
            self._version = source.version
            yield source
