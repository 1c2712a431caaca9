"""The two fields: `h5_file` and `h5_array`."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

from lazyres.core.resource import LazyResource
from lazyres.fields.builtin import (
    Argument,
    CacheDir,
    CacheSize,
    builtin_field,
    makes_requests,
    with_cache,
    with_hedge,
)
from lazyres.fields.hdf5.array import H5Array
from lazyres.fields.hdf5.opening import load_plugins, open_path
from lazyres.storage.backends.folder import on_its_disk
from lazyres.storage.cache.opening import Cache, open_file
from lazyres.storage.file import File
from lazyres.storage.urls import is_local, local_path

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
    field = builtin_field(
        _open_file, path_or_url, with_hedge(storage_options, hedge), **h5py_kwargs
    )
    return with_cache(field, cache, cache_dir)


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
    field = builtin_field(H5Array, path_or_url, name, with_hedge(storage_options, hedge))
    return with_cache(field, cache, cache_dir)


def open_h5py(file: File, **h5py_kwargs: Any) -> h5py.File:
    """A read-only `h5py.File` whose reads overlap. It need not be closed, but `file` must last."""
    load_plugins()
    from lazyres.fields.hdf5 import objects

    return objects.File(file, **h5py_kwargs)


def _refuse_writing(mode: object) -> None:
    if mode != "r":
        raise ValueError(
            f"h5_file is read-only, so mode={mode!r} is refused: several workers that write one "
            "HDF5 file corrupt it. Write the file before loading starts."
        )


@makes_requests
def _open_file(
    path_or_url: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None,
    mode: str = "r",
    cache: CacheSize = None,
    cache_dir: CacheDir = None,
    **h5py_kwargs: Any,
) -> Generator[h5py.File, None, None]:
    _refuse_writing(mode)
    load_plugins()
    settings = Cache.of(cache, cache_dir)
    if settings or not is_local(path_or_url):
        with open_file(path_or_url, storage_options, settings) as file:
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
            with open_file(path, None, None) as file:
                file.require_version()
            from lazyres.fields.hdf5.local import with_checks

            h5 = with_checks(h5, path)
        yield h5
