"""The objects of a local `h5_file`: h5py's own, with checks where it would give wrong values.

HDF5 reads a missing virtual source as fill values, and a file that is overwritten in place at the
old offsets. Importing this module imports h5py.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import h5py

from lazyres._formats.arrays.selection import select
from lazyres._formats.hdf5.linked import LinkedFiles, needs_sources
from lazyres._storage.backend import changed


def with_checks(file: h5py.File, path: str) -> h5py.File:
    file.__class__ = File
    file._checks = _Checks(file, path)
    return file


class _Checks:
    """What all objects of one open file share."""

    _opened: os.stat_result

    def __init__(self, file: h5py.File, path: str) -> None:
        self._path = path
        #: By the file and the name of their dataset.
        self._sources: dict[tuple[str, str], LinkedFiles] = {}
        self._descriptor: int | None = None
        # Only the default driver has a descriptor, and on Windows its lock keeps writers out. A
        # file that this program has open for writing is shared with that handle, and may change.
        if file.driver == "sec2" and file.mode == "r" and sys.platform != "win32":
            self._descriptor = file.id.get_vfd_handle()
            self._opened = os.fstat(self._descriptor)

    def require_unchanged(self) -> None:
        if self._descriptor is not None:
            now = os.fstat(self._descriptor)
            if now.st_mtime_ns != self._opened.st_mtime_ns or now.st_size != self._opened.st_size:
                raise changed(self._path)

    def sources_of(self, dataset: h5py.Dataset) -> LinkedFiles:
        key = dataset.file.filename, dataset.name
        if key not in self._sources:
            path = os.path.abspath(dataset.file.filename)
            self._sources[key] = LinkedFiles(dataset, path, f"{dataset.name!r} in {path}")
        return self._sources[key]


class LinkedDataset(h5py.Dataset):  # type: ignore[misc]
    """A dataset whose data lies in other datasets or files."""

    _checks: _Checks

    def __getitem__(self, args: Any, *more: Any, **kwargs: Any) -> Any:
        with self._reading(args):
            return super().__getitem__(args, *more, **kwargs)

    def read_direct(self, dest: Any, source_sel: Any = None, dest_sel: Any = None) -> None:
        with self._reading(... if source_sel is None else source_sel):
            super().read_direct(dest, source_sel, dest_sel)

    @contextlib.contextmanager
    def _reading(self, index: Any) -> Iterator[None]:
        sources = self._checks.sources_of(self)
        paths = sources.behind(select(index, self.shape or ()))
        try:
            yield
        finally:
            sources.check(paths)


class Group(h5py.Group):  # type: ignore[misc]
    _checks: _Checks

    def __getitem__(self, name: Any) -> Any:
        return self._adopt(super().__getitem__(name))

    def get(self, name: Any, default: Any = None, *args: Any, **kwargs: Any) -> Any:
        found = super().get(name, None, *args, **kwargs)  # `default` may be of another file
        return default if found is None else self._adopt(found)

    def _adopt(self, found: Any) -> Any:
        if isinstance(found, h5py.HLObject):
            self._checks.require_unchanged()
        if type(found) is h5py.Group:
            found.__class__ = Group
            found._checks = self._checks
        elif type(found) is h5py.Dataset and needs_sources(found):
            found.__class__ = LinkedDataset
            found._checks = self._checks
        return found


class File(h5py.File, Group):  # type: ignore[misc]
    @property
    def file(self) -> File:
        return self  # h5py would make a new one for each member, which costs more than the checks
