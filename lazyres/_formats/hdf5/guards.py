"""Raising an error where HDF5 would give wrong values without one.

A dataset's data may lie in other files: behind an external link, in external storage, or in the
sources of a virtual dataset. HDF5 reads a source that it cannot open as fill values, a file that
has shrunk as zeros, and a file that was overwritten in place at its old offsets.

- Through a file object HDF5 can reach no other file, so `find_self_contained` refuses such data.
- For a local dataset, `LinkedFiles` finds the other files beforehand, and checks them after a read.
- `add_guards` applies those checks to a local `h5_file` and to all that is reached from it.
"""

from __future__ import annotations

import contextlib
import math
import operator
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py

from lazyres._formats.arrays.selection import select
from lazyres._formats.hdf5.file_object import OtherFileNeeded
from lazyres._formats.hdf5.opening import find_dataset, is_about_external_link, open_path
from lazyres._storage.backend import ChangedError, Version, changed_error
from lazyres._storage.location import Location, open_file

# A source may be virtual in turn. Sources that are nested any deeper are taken to lead in a circle.
_MAX_DEPTH = 16
# The file name by which a virtual dataset refers to its own file.
_SAME_FILE = "."


def needs_sources(dataset: h5py.Dataset) -> bool:
    """Whether the dataset is virtual, or has external storage."""
    if dataset.id.get_offset() is not None:  # contiguous data, for which this test is quicker
        return False
    return bool(dataset.is_virtual or dataset.external)


def find_self_contained(file: h5py.File, name: str, file_name: str, depth: int = 0) -> h5py.Dataset:
    """The dataset `name`. It raises `OtherFileNeeded` unless all the data is in this file."""
    try:
        dataset = find_dataset(file, name, file_name)
    except KeyError as error:
        if is_about_external_link(error):
            raise OtherFileNeeded.by(file_name) from None
        raise
    if dataset.external or dataset.id.fileno != file.id.fileno:
        raise OtherFileNeeded.by(file_name)
    if not dataset.is_virtual:
        return dataset

    if depth == _MAX_DEPTH:
        raise OSError(f"{file_name} has a virtual dataset whose sources lead in a circle.")
    plist = dataset.id.get_create_plist()
    if any(plist.get_virtual_filename(i) != _SAME_FILE for i in range(plist.get_virtual_count())):
        raise OtherFileNeeded.by(file_name)
    shapes = {}
    for mapping in _virtual_mappings(dataset):
        if mapping.name not in shapes:
            try:
                source = find_self_contained(file, mapping.name, file_name, depth + 1)
            except KeyError as error:
                raise OSError(f"A virtual dataset lacks its source: {error.args[0]}") from None
            shapes[mapping.name] = source.shape or ()
        mapping.require_fit(shapes[mapping.name], file_name)
    return dataset


# The mappings of a virtual dataset


class _VirtualMapping(NamedTuple):
    """A part of the dataset `name` in `file_name`, which fills a part of a virtual dataset."""

    file_name: str
    name: str
    in_virtual: h5py.h5s.SpaceID
    in_source: h5py.h5s.SpaceID

    def require_fit(self, source_shape: tuple[int, ...], file_name: str) -> None:
        """Refuse a source that has shrunk. Beyond its end, HDF5 would read whatever lies there."""
        corners = _corners_of(self.in_source)
        if corners is None:
            return
        _, last = corners
        if len(last) != len(source_shape) or any(map(operator.ge, last, source_shape)):
            raise OSError(
                f"{self.name!r} in {file_name} has the shape {source_shape}, and a virtual dataset "
                f"reads it up to {last}."
            )


def _virtual_mappings(dataset: h5py.Dataset) -> Iterator[_VirtualMapping]:
    """The mappings whose source must exist. A dataset that is not virtual has none."""
    if not dataset.is_virtual:
        return
    plist = dataset.id.get_create_plist()
    for i in range(plist.get_virtual_count()):
        names = plist.get_virtual_filename(i), plist.get_virtual_dsetname(i)
        # In a name, "%b" stands for 0, 1, 2 and so on, as far as such sources exist. "%%" is "%".
        is_pattern = any("%b" in name.replace("%%", "") for name in names)
        in_virtual = plist.get_virtual_vspace(i)
        if is_pattern or in_virtual.get_select_type() == h5py.h5s.SEL_NONE:
            continue
        file_name, name = (name.replace("%%", "%") for name in names)
        yield _VirtualMapping(file_name, name, in_virtual, plist.get_virtual_srcspace(i))


def _corners_of(space: h5py.h5s.SpaceID) -> list[tuple[int, ...]] | None:
    """A selection's first and last position, or None if it takes all there is, or has no end."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return None
    if space.is_regular_hyperslab():
        for by_axis in space.get_regular_hyperslab():  # start, stride, count and block
            if h5py.h5s.UNLIMITED in by_axis:
                return None
    return list(space.get_select_bounds())


# The files behind a local dataset


class _Dependency(NamedTuple):
    """A file, and the rows of the dataset that may depend on it."""

    path: str
    first_row: int = 0
    last_row: float = math.inf


class _VirtualSource(NamedTuple):
    shape: tuple[int, ...]
    #: Its own file, and all that it depends on in turn.
    paths: set[str]


class LinkedFiles:
    """The files that a local dataset depends on, with their versions when it was opened.

    `path` is the file through which the dataset was reached, and `label` names it in errors.
    """

    def __init__(self, dataset: h5py.Dataset, path: str, label: str) -> None:
        self._label = label
        found = [_Dependency(path), *_find_dependencies(dataset, label)]
        self._dependencies = list(dict.fromkeys(found))
        self._versions = {each.path: _version_of(each.path) for each in self._dependencies}
        #: The files that lead to the dataset itself, and so to its attributes.
        self.header_paths = {path, os.path.abspath(dataset.file.filename)}

    def paths_for(self, index: object, shape: tuple[int, ...] | None) -> set[str]:
        """The files that a read of `index` may need. If its rows are unknown, that is all files."""
        selection = select(index, shape) if shape else None
        if selection is None or selection.counts[0] == 0:
            return set(self._versions)
        row_runs = selection.runs[0]
        first = row_runs[0][0]
        last = row_runs[-1][-1]
        return {
            each.path
            for each in self._dependencies
            if each.first_row <= last and first <= each.last_row
        }

    def require_unchanged(self, paths: set[str]) -> None:
        for path in paths:
            try:
                _version_of(path, expected=self._versions[path])
            except ChangedError:
                message = f"{path}, which {self._label} needs, has changed since it was opened."
                raise ChangedError(message) from None
            except OSError as error:
                message = f"{self._label} needs {path}: {error.strerror}"
                raise OSError(error.errno, message) from None


def _version_of(path: str, expected: Version | None = None) -> Version:
    # If HDF5 has just run out of descriptors, it has given fill values. Opening the file then fails
    # too, which a mere `stat` would not.
    with open_file(Location.of(path)) as file:
        file.require_version(expected)
        return file.version


def _find_dependencies(dataset: h5py.Dataset, label: str, depth: int = 0) -> Iterator[_Dependency]:
    if depth == _MAX_DEPTH:
        raise OSError(f"{label} is a virtual dataset whose sources lead in a circle.")
    yield _Dependency(os.path.abspath(dataset.file.filename))
    yield from map(_Dependency, _find_external_storage(dataset, label))

    sources: dict[tuple[str, str], _VirtualSource] = {}
    for mapping in _virtual_mappings(dataset):
        key = (mapping.file_name, mapping.name)
        if key not in sources:
            sources[key] = _inspect_source(dataset, mapping, label, depth)
        source = sources[key]
        with _blaming_source(label):
            mapping.require_fit(source.shape, mapping.file_name)
        corners = _corners_of(mapping.in_virtual)
        rows = [corner[0] for corner in corners or ()]
        for path in source.paths:
            yield _Dependency(path, *rows)


def _find_external_storage(dataset: h5py.Dataset, label: str) -> Iterator[str]:
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    bytes_left = dataset.nbytes
    for file_name, offset, size in dataset.external or ():
        if bytes_left <= 0:  # the later files only reserve room for the dataset to grow
            break
        path = os.path.abspath(os.path.join(prefix, file_name))
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{label} keeps its data in {path}, which is missing.")
        if os.path.getsize(path) < offset + min(size, bytes_left):
            raise OSError(f"{label} keeps its data in {path}, which is cut off.")
        bytes_left -= size
        yield path


def _inspect_source(
    dataset: h5py.Dataset, mapping: _VirtualMapping, label: str, depth: int
) -> _VirtualSource:
    path = _find_source_file(dataset, mapping.file_name)
    if path is None:
        raise FileNotFoundError(
            f"{label} is a virtual dataset, and its source {mapping.file_name} is missing. Put it "
            "beside the virtual file, or name its folder in HDF5_VDS_PREFIX."
        )
    with contextlib.ExitStack() as stack:
        with _blaming_source(label):
            file = stack.enter_context(open_path(path))
            source = find_dataset(file, mapping.name, path)
        paths = {each.path for each in _find_dependencies(source, label, depth + 1)}
        paths.add(os.path.abspath(path))
        return _VirtualSource(source.shape or (), paths)


def _find_source_file(dataset: h5py.Dataset, file_name: str) -> str | None:
    """The file that HDF5 will open for a source. This tries the same places in the same order."""
    virtual_file: str = dataset.file.filename
    if file_name == _SAME_FILE:
        return virtual_file
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    folders = [prefix for prefix in prefixes if prefix]
    folders.append(os.path.dirname(virtual_file))
    folders.append("")  # the working directory
    folders.append(os.path.dirname(os.path.realpath(virtual_file)))

    names = [file_name]
    if os.path.isabs(file_name):  # the files may have been moved together
        names.append(os.path.basename(file_name))
    paths = (os.path.join(folder, name) for name in names for folder in folders)
    return next(filter(os.path.isfile, paths), None)


@contextlib.contextmanager
def _blaming_source(label: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, OSError) as error:
        problem = error.args[0] if isinstance(error, KeyError) else error
        raise OSError(f"{label} is a virtual dataset with a faulty source: {problem}") from None


# The objects of a local `h5_file`


def add_guards(file: h5py.File, path: str) -> None:
    """Make an open file check its version at each lookup, and linked datasets at each read."""
    file.__class__ = GuardedFile
    file._guard = _FileGuard(file, path)


class _FileGuard:
    """The checks that all objects of one open file share."""

    _when_opened: os.stat_result

    def __init__(self, file: h5py.File, path: str) -> None:
        self._path = path
        #: By the dataset's file and name.
        self._linked_files: dict[tuple[str, str], LinkedFiles] = {}
        self._descriptor: int | None = None
        # Only the default driver has a descriptor, and on Windows its lock keeps writers out. If
        # this program also has the file open for writing, HDF5 shares that handle and its changes.
        if file.driver == "sec2" and file.mode == "r" and sys.platform != "win32":
            self._descriptor = file.id.get_vfd_handle()
            self._when_opened = os.fstat(self._descriptor)

    def require_unchanged(self) -> None:
        if self._descriptor is None:
            return
        status = os.fstat(self._descriptor)
        opened = self._when_opened
        if status.st_mtime_ns != opened.st_mtime_ns or status.st_size != opened.st_size:
            raise changed_error(self._path)

    def linked_files(self, dataset: h5py.Dataset) -> LinkedFiles:
        key = (dataset.file.filename, dataset.name)
        if key not in self._linked_files:
            path = os.path.abspath(dataset.file.filename)
            self._linked_files[key] = LinkedFiles(dataset, path, f"{dataset.name!r} in {path}")
        return self._linked_files[key]


class Guarded:
    """A base of the subclasses that only add checks, so that plain h5py can stand in for them."""

    _guard: _FileGuard


class GuardedDataset(h5py.Dataset, Guarded):  # type: ignore[misc]
    """A dataset whose data lies in other datasets or files. Any other stays h5py's own."""

    def __getitem__(self, args: object, *more: object, **kwargs: object) -> Any:
        with self._checking_sources(args):
            return super().__getitem__(args, *more, **kwargs)

    def read_direct(self, dest: object, source_sel: object = None, dest_sel: object = None) -> None:
        index = ... if source_sel is None else source_sel
        with self._checking_sources(index):
            super().read_direct(dest, source_sel, dest_sel)

    @contextlib.contextmanager
    def _checking_sources(self, index: object) -> Iterator[None]:
        files = self._guard.linked_files(self)
        paths = files.paths_for(index, self.shape)
        try:
            yield
        finally:
            files.require_unchanged(paths)


class GuardedGroup(h5py.Group, Guarded):  # type: ignore[misc]
    def __getitem__(self, name: object) -> Any:
        return self._pass_guard_to(super().__getitem__(name))

    def get(self, name: object, default: object = None, *args: object, **kwargs: object) -> Any:
        # `default` may be an object of another file, which must not get this file's guard.
        found = super().get(name, None, *args, **kwargs)
        return default if found is None else self._pass_guard_to(found)

    def _pass_guard_to(self, found: Any) -> Any:
        if isinstance(found, h5py.HLObject):
            self._guard.require_unchanged()
        if type(found) is h5py.Group:
            found.__class__ = GuardedGroup
            found._guard = self._guard
        elif type(found) is h5py.Dataset and needs_sources(found):
            found.__class__ = GuardedDataset
            found._guard = self._guard
        return found


class GuardedFile(h5py.File, GuardedGroup):  # type: ignore[misc]
    @property
    def file(self) -> GuardedFile:
        # h5py would make a new `File` at each lookup of a member, which costs more than the checks.
        return self
