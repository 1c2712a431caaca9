"""Making a `Tree` of a backend's listing, in which every object must have a path of its own.

The allocator keeps most of the memory that a million small strings have taken, even once they are
freed. So only a few thousand records are Python objects at any time.
"""

import dataclasses
import functools
import heapq
import itertools
import mmap
import pickle
import re
import sys
import time
from collections.abc import Iterable, Iterator

from lazyres._formats.share import SharedSequence
from lazyres._formats.shared_rows import write_rows
from lazyres._runtime.waits import gather
from lazyres._storage.archives.folders import ArchiveFolder
from lazyres._storage.reader import Reader
from lazyres._storage.tree import (
    Tree,
    batches,
    first_path,
    key_of,
    listed_version,
    make_pages,
    make_record,
)

# Records are sorted in runs of this length. The merge loads each run a block at a time.
_RECORDS_PER_RUN = 16_384
_RECORDS_PER_BLOCK = 64

_IS_WINDOWS = sys.platform == "win32"
# As on a disk, "a//b" and "a/./b" are the file "a/b".
_NEEDLESS_STEP = re.compile(r"/\.?(?=/)")
# No file's path has an empty name, "." or ".." in it, nor a NUL.
_INVALID_ON_POSIX = r"/\.{0,2}(?:/|\Z)|\0"
# Windows would also split a name at a backslash, take "c:" for a drive, and drop a final dot or
# space.
_INVALID_ON_WINDOWS = _INVALID_ON_POSIX + r"|\\|/[^/]:|[. ](?:/|\Z)"
_INVALID_PATH = re.compile(_INVALID_ON_WINDOWS if _IS_WINDOWS else _INVALID_ON_POSIX)


@dataclasses.dataclass(slots=True)
class _File:
    path: str
    listed: str
    #: Among all files of the tree.
    position: int


def list_tree(reader: Reader) -> Tree:
    """List all objects. Raises unless every object with data has a path of its own."""
    if isinstance(reader, ArchiveFolder) and not _IS_WINDOWS:  # which has fewer valid names
        return reader.tree
    runs = [_sorted_run(records) for records in batches(_records(reader), _RECORDS_PER_RUN)]
    tree = shared_tree(heapq.merge(*map(_read_run, runs)))
    is_shown = _find_shown_files(reader, tree)
    if all(is_shown):
        return tree
    shown = itertools.compress(tree.files(), is_shown)
    return shared_tree(itertools.starmap(make_record, shown))


def shared_tree(records: Iterable[str]) -> Tree:
    """`records` must be sorted. They are stored in shared memory as they come."""
    listed_at = time.time_ns()
    rows = write_rows(make_pages(records))
    pages = SharedSequence(rows, range(rows.count), is_tuple=False)
    return Tree(pages, [first_path(page) for page in pages], listed_at)


def _records(reader: Reader) -> Iterator[str]:
    for key, version in reader.list(""):
        path = f"/{key}"
        listed = f"{version.size} {version.tag}" if version else ""
        # These tests are quicker than the pattern, and nearly every key passes them.
        is_odd = _IS_WINDOWS or "/." in path or "//" in path or "\0" in path or path[-1] == "/"
        if is_odd and _INVALID_PATH.search(path):
            path = _NEEDLESS_STEP.sub("", path)
            if _INVALID_PATH.search(path):
                raise _cannot_show(reader, key, "no path can spell that key")
            listed += f"\1{key}"
        yield make_record(path, listed)


def _sorted_run(records: list[str]) -> mmap.mmap:
    """The records in order, in a memory map, since closing that gives all its memory back."""
    records.sort()
    data = b"".join(map(pickle.dumps, batches(records, _RECORDS_PER_BLOCK)))
    run = mmap.mmap(-1, len(data))
    run.write(data)
    return run


def _read_run(run: mmap.mmap) -> Iterator[str]:
    with run:
        run.seek(0)
        while run.tell() < len(run):
            yield from pickle.load(run)


def _find_shown_files(reader: Reader, tree: Tree) -> bytearray:
    """For each file of the tree: 1, or 0 if it only marks a folder or repeats another.

    Some tools mark the folder "a" with an empty object "a". One with data is an error.
    """
    is_shown = bytearray()
    keys_of_unknown_size = []
    # The earlier files whose paths are a start of the current one, shortest first. Keeping only the
    # last file would not do, since "a.txt" sorts between "a" and "a/b".
    earlier: list[_File] = []
    for position, (path, listed) in enumerate(tree.files()):
        while earlier and not path.startswith(earlier[-1].path):
            earlier.pop()
        if earlier and path.startswith(earlier[-1].path + "/"):
            marker = earlier.pop()
            is_shown[marker.position] = 0
            key = key_of(marker.path, marker.listed)
            version = listed_version(marker.listed)
            if version is None:
                keys_of_unknown_size.append(key)
            else:
                _require_empty(reader, key, version.size)
        elif earlier and path == earlier[-1].path:
            twin = earlier.pop()
            is_shown[twin.position] = 0
            _require_same_key(reader, key_of(path, twin.listed), key_of(path, listed))
        earlier.append(_File(path, listed, position))
        is_shown.append(1)

    versions = gather([functools.partial(reader.stat, key) for key in keys_of_unknown_size])
    for key, asked in zip(keys_of_unknown_size, versions, strict=True):
        _require_empty(reader, key, asked.size)
    return is_shown


def _require_empty(reader: Reader, marker_key: str, size: int) -> None:
    if size > 0:
        raise _cannot_show(reader, marker_key, "a folder has the same name")


def _require_same_key(reader: Reader, first: str, second: str) -> None:
    """A key may be listed twice, as when two of a web server's pages link to it."""
    if first != second:
        raise _cannot_show(reader, second, f"{first!r} has the same path")


def _cannot_show(reader: Reader, key: str, reason: str) -> OSError:
    return OSError(
        f"A mount of {reader.name} cannot show the object {key!r}, because {reason}. "
        "Rename the object, mount a folder that does not hold it, or read the objects with "
        "lazyres.object_store."
    )
