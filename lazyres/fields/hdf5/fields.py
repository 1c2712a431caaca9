"""The two fields: `h5_file` and `h5_array`."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

from lazyres.core.resource import LazyResource
from lazyres.fields.builtin import Argument, builtin_field
from lazyres.fields.hdf5.array import H5Array
from lazyres.fields.hdf5.opening import load_plugins, open_path, open_stream
from lazyres.fields.hdf5.stream import Stream
from lazyres.fields.sources import is_local, local_path, open_source

if TYPE_CHECKING:
    import h5py


def h5_file(
    path_or_url: Argument[str | os.PathLike[str]],
    *,
    storage_options: Argument[Mapping[str, Any] | None] = None,
    **h5py_kwargs: Any,
) -> LazyResource[h5py.File]:
    """A field whose value is a read-only `h5py.File`, on disk or behind a URL.

    h5py reads one thing at a time. For remote rows that overlap, use `h5_array`.
    """
    if not callable(mode := h5py_kwargs.get("mode", "r")):
        _refuse_writing(mode)
    return builtin_field(_open_file, path_or_url, storage_options, **h5py_kwargs)


def h5_array(
    path_or_url: Argument[str | os.PathLike[str]],
    name: Argument[str],
    *,
    storage_options: Argument[Mapping[str, Any] | None] = None,
) -> LazyResource[H5Array]:
    """A field whose value is the dataset `name` of an HDF5 file, indexed as in h5py.

    Rows are read straight from their offsets where the layout allows. Remote reads then overlap
    under `Concurrent`.
    """
    return builtin_field(H5Array, path_or_url, name, storage_options)


def _refuse_writing(mode: object) -> None:
    if mode != "r":
        raise ValueError(
            f"h5_file is read-only, so mode={mode!r} is refused: several workers that write one "
            "HDF5 file corrupt it. Write the file before loading starts."
        )


def _open_file(
    path_or_url: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None,
    mode: str = "r",
    **h5py_kwargs: Any,
) -> Generator[h5py.File, None, None]:
    _refuse_writing(mode)
    load_plugins()
    if is_local(path_or_url):
        with open_path(local_path(path_or_url), **h5py_kwargs) as file:
            yield file
    else:
        with (
            open_source(path_or_url, storage_options) as source,
            open_stream(Stream(source, is_remote=True), **h5py_kwargs) as file,
        ):
            yield file
