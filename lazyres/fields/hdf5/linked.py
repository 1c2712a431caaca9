"""Local datasets whose data is in other files: virtual datasets, external links and storage.

HDF5 reads a source that it cannot open as fill values, and a file that has shrunk as zeros. So the
files are found beforehand, and checked after each read.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from lazyres.fields.hdf5.opening import find_dataset, open_path
from lazyres.fields.hdf5.selection import Selection
from lazyres.fields.hdf5.virtual import DEEPEST, find_source, mappings
from lazyres.storage.backend import ChangedError, Version
from lazyres.storage.opening import open_file

if TYPE_CHECKING:
    import h5py


class _Dependency(NamedTuple):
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
        self._files = list(
            dict.fromkeys([_Dependency(path), *_dependencies(dataset, label, DEEPEST)])
        )
        self._versions = {file.path: _version(file.path) for file in self._files}
        #: The files that lead to the dataset itself, and so to its attributes.
        self.of_header = {path, os.path.abspath(dataset.file.filename)}

    def behind(self, selection: Selection | None) -> set[str]:
        """The files that a selection may read; all of them for None."""
        runs = selection.runs[0] if selection and selection.runs else []
        if not runs or not runs[0]:
            return set(self._versions)
        first, last = runs[0][0], runs[-1][-1]
        return {file.path for file in self._files if file.first <= last and first <= file.last}

    def check(self, paths: set[str]) -> None:
        for path in paths:
            try:
                _version(path, self._versions[path])
            except ChangedError:
                message = f"{path}, which {self._label} needs, has changed since it was opened."
                raise ChangedError(message) from None
            except OSError as error:
                message = f"{self._label} needs {path}: {error.strerror}"
                raise OSError(error.errno, message) from None


def needs_sources(dataset: h5py.Dataset) -> bool:
    """Whether it is virtual, or has external storage."""
    if dataset.id.get_offset() is not None:  # contiguous data, for which this test is quicker
        return False
    return bool(dataset.is_virtual or dataset.external)


def _version(path: str, known: Version | None = None) -> Version:
    # Opened, not only looked at: if HDF5 has just run out of descriptors, so does this.
    with open_file(path) as file:
        file.require_version(known)
        return file.version


def _dependencies(dataset: h5py.Dataset, label: str, depth: int) -> Iterator[_Dependency]:
    if not depth:
        raise OSError(f"{label} is a virtual dataset whose sources lead in a circle.")
    yield _Dependency(os.path.abspath(dataset.file.filename))
    yield from _external_files(dataset, label)
    sources: dict[tuple[str, str], _Source] = {}
    for mapping in mappings(dataset):
        key = mapping.file_name, mapping.name
        if key not in sources:
            sources[key] = _inspect_source(dataset, *key, label, depth)
        with _blaming_source(label):
            mapping.require_fit(sources[key].shape, mapping.file_name)
        yield from (_Dependency(path, *mapping.rows) for path in sources[key].paths)


def _inspect_source(
    dataset: h5py.Dataset, file_name: str, name: str, label: str, depth: int
) -> _Source:
    path = find_source(dataset, file_name)
    if path is None:
        raise FileNotFoundError(
            f"{label} is a virtual dataset, and its source {file_name} is missing. Put it beside "
            "the virtual file, or name its folder in HDF5_VDS_PREFIX."
        )
    with contextlib.ExitStack() as stack:
        with _blaming_source(label):
            source = find_dataset(stack.enter_context(open_path(path)), name, path)
        paths = {
            os.path.abspath(path),
            *(file.path for file in _dependencies(source, label, depth - 1)),
        }
        return _Source(source.shape or (), paths)


@contextlib.contextmanager
def _blaming_source(label: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, OSError) as error:
        problem = error.args[0] if isinstance(error, KeyError) else error
        raise OSError(f"{label} is a virtual dataset with a faulty source: {problem}") from None


def _external_files(dataset: h5py.Dataset, label: str) -> Iterator[_Dependency]:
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
        yield _Dependency(path)
