"""A virtual dataset's mappings: where their sources are, and whether these still fit."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from lazyres.fields.hdf5.file_object import OtherFileNeeded
from lazyres.fields.hdf5.opening import find_dataset
from lazyres.system.extras import require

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
