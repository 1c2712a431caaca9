"""Local datasets whose data is in other files: virtual datasets, external links and storage.

HDF5 reads a source that it cannot open as fill values, and a file that has shrunk as zeros. So the
files are found beforehand, and checked after each read.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from lazyres.fields.hdf5.opening import find_dataset, open_path
from lazyres.fields.hdf5.selection import Selection
from lazyres.fields.hdf5.virtual import DEEPEST, find_source, mappings

if TYPE_CHECKING:
    import h5py


class _Part(NamedTuple):
    """A file, and the first and last row that may depend on it."""

    path: str
    first: float = 0
    last: float = math.inf


class _Source(NamedTuple):
    shape: tuple[int, ...]
    paths: set[str]


class LinkedFiles:
    """The files behind one dataset, as they were when it was opened."""

    def __init__(self, dataset: h5py.Dataset, path: str, label: str) -> None:
        self._label = label
        self._parts = list(dict.fromkeys([_Part(path), *_parts(dataset, label, DEEPEST)]))
        self._stamps = {part.path: _stamp(part.path) for part in self._parts}

    def behind(self, selection: Selection | None) -> set[str]:
        """The files that a selection may read; all of them for None."""
        runs = selection.runs[0] if selection and selection.runs else []
        if not runs or not runs[0]:
            return set(self._stamps)
        first, last = runs[0][0], runs[-1][-1]
        return {part.path for part in self._parts if part.first <= last and first <= part.last}

    def check(self, paths: set[str]) -> None:
        for path in paths:
            try:
                is_same = _stamp(path) == self._stamps[path]
            except OSError as error:
                message = f"{self._label} needs {path}: {error.strerror}"
                raise OSError(error.errno, message) from None
            if not is_same:
                raise OSError(
                    f"{path}, which {self._label} needs, has changed since it was opened."
                )


def _stamp(path: str) -> tuple[int, int, int]:
    # Opened, not only looked at: if HDF5 has just run out of descriptors, so does this.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parts(dataset: h5py.Dataset, label: str, depth: int) -> Iterator[_Part]:
    if not depth:
        raise OSError(f"{label} is a virtual dataset whose sources lead in a circle.")
    yield _Part(os.path.abspath(dataset.file.filename))
    yield from _external_parts(dataset, label)
    sources: dict[tuple[str, str], _Source] = {}
    for mapping in mappings(dataset):
        key = mapping.file_name, mapping.name
        try:
            if key not in sources:
                sources[key] = _inspect_source(dataset, *key, label, depth)
            mapping.require_fit(sources[key].shape, mapping.file_name)
        except (KeyError, OSError) as error:
            if str(error).startswith(label):
                raise
            problem = error.args[0] if isinstance(error, KeyError) else error
            raise OSError(f"{label} is a virtual dataset with a faulty source: {problem}") from None
        yield from (_Part(path, *mapping.rows) for path in sources[key].paths)


def _inspect_source(
    dataset: h5py.Dataset, file_name: str, name: str, label: str, depth: int
) -> _Source:
    path = find_source(dataset, file_name)
    if path is None:
        raise FileNotFoundError(
            f"{label} is a virtual dataset, and its source {file_name} is missing. Put it beside "
            "the virtual file, or name its folder in HDF5_VDS_PREFIX."
        )
    with open_path(path) as file:
        source = find_dataset(file, name, path)
        paths = {os.path.abspath(path), *(part.path for part in _parts(source, label, depth - 1))}
        return _Source(source.shape or (), paths)


def _external_parts(dataset: h5py.Dataset, label: str) -> Iterator[_Part]:
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    left = dataset.nbytes
    for file_name, offset, size in dataset.external or ():
        if left <= 0:
            break
        path = os.path.abspath(os.path.join(prefix, file_name))
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{label} keeps its data in {path}, which is missing.")
        if os.path.getsize(path) < offset + min(size, left):
            raise OSError(f"{label} keeps its data in {path}, which is cut off.")
        left -= size
        yield _Part(path)
