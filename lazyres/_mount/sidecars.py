"""The further files that a library opens beside the one that it is given, by their paths."""

import posixpath
import re

from lazyres._mount.folder import MountedPath
from lazyres._mount.local import paths_from

# GDAL takes a raster's position, mask, overviews and metadata from these, and misses them in
# silence. The ones that end in "w" are world files, such as ".tfw".
_OF_RASTER = re.compile(
    r"(\.(xml|aux|ovr|msk|rrd|hdr|prj|wld|tab|imd|rpb|rpc|stx|sta|clr|\w{2,4}w)|_rpc\.txt)\Z",
    re.IGNORECASE,
)
# Analyze and NIfTI may keep a header and its voxels in a pair of files.
_OF_PAIR = re.compile(r"\.(hdr|img)(\.gz)?\Z", re.IGNORECASE)
# A header of MetaImage or NRRD names its voxels' files. Its group is that entry and all after it.
_DATA_FILES = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)(.*)", re.MULTILINE | re.DOTALL)
_MAX_HEADER_BYTES = 256 << 10


def of_raster(mounted: MountedPath) -> list[str]:
    path, _ = mounted.find()
    stem, _ = posixpath.splitext(path)
    starts = [f"{stem}.", f"{stem}_rpc.", f"{stem}_RPC."]
    beside = [other for start in starts for other in paths_from(mounted.mount, start)]
    return [other for other in beside if other != path and _OF_RASTER.search(other)]


def of_medical_image(mounted: MountedPath) -> list[str]:
    path, _ = mounted.find()
    pair = _OF_PAIR.search(path)
    if pair is not None:
        return list(filter(_OF_PAIR.search, paths_from(mounted.mount, path[: pair.start() + 1])))
    if not path.lower().endswith((".mhd", ".nhdr")):
        return []
    with open(mounted.given, "rb") as header:
        entry = _DATA_FILES.search(header.read(_MAX_HEADER_BYTES))
    lines = entry[1].decode(errors="replace").splitlines() if entry else []

    found: list[str] = []
    for line in lines:  # one name, a list with one on each line, or a pattern such as "slice%03d"
        name, percent, _ = line.strip().partition("%")
        start = posixpath.normpath(posixpath.join(posixpath.dirname(path), f"{name}*"))[:-1]
        if percent:
            found += paths_from(mounted.mount, start)
        elif mounted.mount.tree.file(start) is not None:
            found.append(start)
    return found
