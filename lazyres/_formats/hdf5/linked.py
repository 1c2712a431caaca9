"""Local datasets whose data is in other files: virtual datasets, external links and storage.

HDF5 reads a source that it cannot open as fill values, and a file that has shrunk as zeros. So the
files are found beforehand, and checked after each read.

A virtual dataset's mappings: where their sources are, and whether these still fit.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from lazyres._formats.arrays.selection import Selection
from lazyres._formats.hdf5.file_object import OtherFileNeeded
from lazyres._formats.hdf5.opening import find_dataset, open_path
from lazyres._os import require
from lazyres._storage.backend import ChangedError, Version
from lazyres._storage.location import Location, open_file

if TYPE_CHECKING:
    import h5py

#: Sources may be virtual in turn. Any deeper, and they are taken to lead in a circle.
DEEPEST = 16
SAME_FILE = "."


class Mapping(NamedTuple):
    file_name: str
    name: str
    #: The selections in the virtual dataset and in the source.
    target: h5py.h5s.SpaceID
    source: h5py.h5s.SpaceID

    @property
    def rows(self) -> tuple[float, float]:
        """The first and the last row of the virtual dataset that it may fill."""
        bounds = _bounds(self.target)
        return (bounds[0][0], bounds[1][0]) if bounds else (0, math.inf)

    def require_fit(self, shape: tuple[int, ...], file_name: str) -> None:
        """Beyond the end of a source that has shrunk, HDF5 reads whatever lies there."""
        if bounds := _bounds(self.source):
            last = bounds[1]
            if len(last) != len(shape) or not all(map(int.__lt__, last, shape)):
                raise OSError(
                    f"{self.name!r} in {file_name} has the shape {shape}, and a virtual dataset "
                    f"reads it up to {last}."
                )


def mappings(dataset: h5py.Dataset) -> Iterator[Mapping]:
    """Those that need their source. With a pattern, the sources that exist decide the shape."""
    plist, nothing = dataset.id.get_create_plist(), require("h5py", "hdf5").h5s.SEL_NONE
    for i in range(plist.get_virtual_count() if dataset.is_virtual else 0):
        names = plist.get_virtual_filename(i), plist.get_virtual_dsetname(i)
        target = plist.get_virtual_vspace(i)
        is_pattern = any("%b" in name.replace("%%", "") for name in names)
        if not is_pattern and target.get_select_type() != nothing:
            file_name, name = (name.replace("%%", "%") for name in names)
            yield Mapping(file_name, name, target, plist.get_virtual_srcspace(i))


def find_self_contained(
    file: h5py.File, name: str, file_name: str, depth: int = DEEPEST
) -> h5py.Dataset:
    """The dataset, if all its data is in this file. Else `OtherFileNeeded` is raised."""
    # Older h5py follows an external link on the local disk, past the stream that would refuse it.
    try:
        dataset = find_dataset(file, name, file_name)
    except KeyError as error:
        if "unable to open external file" in str(error):
            raise OtherFileNeeded.by(file_name) from None
        raise
    if dataset.external or dataset.id.fileno != file.id.fileno:
        raise OtherFileNeeded.by(file_name)
    if not dataset.is_virtual:
        return dataset
    if not depth:
        raise OSError(f"{file_name} has a virtual dataset whose sources lead in a circle.")
    plist = dataset.id.get_create_plist()
    if any(plist.get_virtual_filename(i) != SAME_FILE for i in range(plist.get_virtual_count())):
        raise OtherFileNeeded.by(file_name)
    shapes = {}
    for mapping in mappings(dataset):
        if mapping.name not in shapes:
            try:
                source = find_self_contained(file, mapping.name, file_name, depth - 1)
            except KeyError as error:
                raise OSError(f"A virtual dataset lacks its source: {error.args[0]}") from None
            shapes[mapping.name] = source.shape or ()
        mapping.require_fit(shapes[mapping.name], file_name)
    return dataset


def find_source(dataset: h5py.Dataset, file_name: str) -> str | None:
    """The file that HDF5 will take for a source. The places are in its order."""
    home: str = dataset.file.filename
    if file_name == SAME_FILE:
        return home
    prefixes = [
        *os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep),
        os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()),
    ]
    folders = [*filter(None, prefixes), os.path.dirname(home), ""]
    folders.append(os.path.dirname(os.path.realpath(home)))
    places = [os.path.join(folder, file_name) for folder in folders]
    if os.path.isabs(file_name):
        places += [os.path.join(folder, os.path.basename(file_name)) for folder in folders]
    return next(filter(os.path.isfile, places), None)


def _bounds(space: h5py.h5s.SpaceID) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The corners of a selection; None if it takes all there is, or has no end."""
    h5s = require("h5py", "hdf5").h5s
    if space.get_select_type() != h5s.SEL_HYPERSLABS:
        return None
    numbers = space.get_regular_hyperslab() if space.is_regular_hyperslab() else ()
    return None if any(h5s.UNLIMITED in axes for axes in numbers) else space.get_select_bounds()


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
    with open_file(Location.of(path)) as file:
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
