"""Local datasets whose data is in other files: virtual datasets, external links and storage.

HDF5 reads a source that it cannot open as fill values, and a file that has shrunk as zeros. So the
files are found beforehand, and checked after each read.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from lazyres.fields.builtin import require
from lazyres.fields.hdf5.opening import find_dataset, open_path
from lazyres.fields.hdf5.selection import Selection
from lazyres.fields.hdf5.stream import OtherFileNeeded

if TYPE_CHECKING:
    import h5py

_DEEPEST = 16


class _Part(NamedTuple):
    """A file, and the first and last row that may depend on it."""

    path: str
    first: float = 0
    last: float = math.inf


class LinkedFiles:
    """The files behind one dataset, as they were when it was opened."""

    def __init__(self, dataset: h5py.Dataset, path: str, label: str) -> None:
        self._label = label
        self._parts = list(dict.fromkeys([_Part(path), *_parts(dataset, label, _DEEPEST)]))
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


def require_self_contained(dataset: h5py.Dataset, file_name: str, depth: int = _DEEPEST) -> None:
    """Raise `OtherFileNeeded` unless all the data is in the dataset's own file."""
    if not depth:
        raise OSError(f"{file_name} has a virtual dataset whose sources lead in a circle.")
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    if dataset.external or any(source.file_name != "." for source in sources):
        raise OtherFileNeeded.by(file_name)
    for name in {source.dset_name for source in sources if not _is_pattern(source.dset_name)}:
        try:
            source = find_dataset(dataset.file, name.replace("%%", "%"), file_name)
        except KeyError as error:
            raise OSError(f"A virtual dataset lacks its source: {error.args[0]}") from None
        require_self_contained(source, file_name, depth - 1)


def _is_pattern(name: str) -> bool:
    """With a pattern the sources that exist decide the shape, so none can be missing."""
    return "%b" in name.replace("%%", "")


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
    found: dict[tuple[str, str], set[str]] = {}
    for space, file_name, name, _ in dataset.virtual_sources() if dataset.is_virtual else ():
        if _is_pattern(file_name) or _is_pattern(name):
            continue
        key = file_name.replace("%%", "%"), name.replace("%%", "%")
        if key not in found:
            found[key] = _source_files(dataset, *key, label, depth)
        rows = _rows_of(space)
        yield from (_Part(path, *rows) for path in found[key])


def _source_files(
    dataset: h5py.Dataset, file_name: str, name: str, label: str, depth: int
) -> set[str]:
    places = [dataset.file.filename] if file_name == "." else _places(dataset, file_name)
    path = next(filter(os.path.isfile, places), None)
    if path is None:
        raise FileNotFoundError(
            f"{label} is a virtual dataset, and its source {file_name} is missing. Put it beside "
            "the virtual file, or name its folder in HDF5_VDS_PREFIX."
        )
    try:
        with open_path(path) as file:
            parts = _parts(find_dataset(file, name, path), label, depth - 1)
            return {os.path.abspath(path), *(part.path for part in parts)}
    except (KeyError, OSError) as error:
        if str(error).startswith(label):
            raise
        problem = error.args[0] if isinstance(error, KeyError) else error
        raise OSError(f"{label} is a virtual dataset with a faulty source: {problem}") from None


def _places(dataset: h5py.Dataset, file_name: str) -> list[str]:
    """Where HDF5 looks for a virtual dataset's source, in its order."""
    home = dataset.file.filename
    prefixes = [
        *os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep),
        os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()),
    ]
    folders = [*filter(None, prefixes), os.path.dirname(home), ""]
    folders.append(os.path.dirname(os.path.realpath(home)))
    if os.path.isabs(file_name):
        return [file_name, *(os.path.join(f, os.path.basename(file_name)) for f in folders)]
    return [os.path.join(folder, file_name) for folder in folders]


def _rows_of(space: h5py.h5s.SpaceID) -> tuple[float, float]:
    h5s = require("h5py", "hdf5").h5s
    if space.get_select_type() == h5s.SEL_HYPERSLABS:
        numbers = space.get_regular_hyperslab() if space.is_regular_hyperslab() else ()
        if not any(h5s.UNLIMITED in axes for axes in numbers):
            first, last = space.get_select_bounds()
            return first[0], last[0]
    return 0, math.inf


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
