"""A mount's listing, which is in memory once for all workers.

A million Python objects would be copied into each worker, so the listing is a few large strings.
Each file is a *record*, "\\0PATH\\0LISTED", with a path such as "/train/7.jpg". The records are
sorted and joined into *pages*, which are `share`d. A process keeps only each page's first path.
A folder has no record: it is any start of a path.

LISTED is what the listing told of the file: "SIZE TAG", or nothing if it told no version. If the
object's key is not simply its path, "\\1KEY" follows.
"""

import bisect
import functools
import itertools
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from lazyres._formats.share import share
from lazyres._runtime.waits import gather
from lazyres._storage.backend import Version
from lazyres._storage.reader import Reader

#: A name in a folder, and LISTED for a file or None for a subfolder. `os.walk` unpacks one for each
#: file, so it is a plain tuple.
Child: TypeAlias = tuple[str, str | None]
#: The paths and the LISTED texts of records that follow each other.
_Records: TypeAlias = tuple[list[str], list[str]]

_FILES_PER_PAGE = 128
# This character sorts right after "/". So "a0" is the first text after all that start with "a/".
_AFTER_SLASH = "0"
_IS_WINDOWS = sys.platform == "win32"
# As on a disk, "a//b" and "a/./b" are the file "a/b".
_NEEDLESS_STEP = re.compile(r"/\.?(?=/)")
# No file's path has an empty name, "." or ".." in it, nor a NUL.
_INVALID_ON_POSIX = r"/\.{0,2}(?:/|\Z)|\0"
# Windows would also split a name at a backslash, take "c:" for a drive, and drop a final dot or
# space.
_INVALID_ON_WINDOWS = _INVALID_ON_POSIX + r"|\\|/[^/]:|[. ](?:/|\Z)"
_INVALID_PATH = re.compile(_INVALID_ON_WINDOWS if _IS_WINDOWS else _INVALID_ON_POSIX)


class Tree:
    """The files and folders of one listing. The root's path is empty."""

    #: The number and records of the last page that was split. A walk asks for it again and again.
    _last_page: tuple[int, _Records] = (-1, ([], []))

    def __init__(self, records: list[str]) -> None:
        """`records` must be sorted. The list is emptied."""
        self.listed_at = time.time_ns()
        starts = range(0, len(records), _FILES_PER_PAGE)
        self._pages = share(["".join(records[at : at + _FILES_PER_PAGE]) for at in starts])
        records.clear()
        # Made before the records are freed, these few strings would pin the memory around them.
        self._first_paths = [page.split("\0", 2)[1] for page in self._pages]

    def __bool__(self) -> bool:
        return bool(self._first_paths)

    def file(self, path: str) -> str | None:
        """LISTED of the file at `path`, or None if there is no such file."""
        number = bisect.bisect_right(self._first_paths, path) - 1
        if number < 0:
            return None
        page: str = self._pages[number]
        found = page.find(f"\0{path}\0")
        if found < 0:
            return None
        start = found + len(path) + 2
        next_record = page.find("\0", start)
        return page[start:] if next_record < 0 else page[start:next_record]

    def is_folder(self, path: str) -> bool:
        paths, _ = self._first_records(f"{path}/", path + _AFTER_SLASH)
        return bool(paths)

    def children(self, folder: str) -> Iterator[Child]:
        return itertools.chain.from_iterable(self._runs_of_children(folder))

    def _runs_of_children(self, folder: str) -> Iterator[Iterable[Child]]:
        """The folder's children, a page or less at a time. It skips over each subfolder's files."""
        start = f"{folder}/"
        prefix_length = len(start)
        while True:
            paths, listed = self._first_records(start, folder + _AFTER_SLASH)
            if not paths:
                return
            names = [path[prefix_length:] for path in paths]
            if "/" not in "".join(names):
                yield zip(names, listed, strict=True)
                start = f"{paths[-1]}\0"  # the first text after that path
                continue
            file_count = next(number for number, name in enumerate(names) if "/" in name)
            subfolder = names[file_count].partition("/")[0]
            yield [*zip(names[:file_count], listed, strict=False), (subfolder, None)]
            start = f"{folder}/{subfolder}{_AFTER_SLASH}"

    def _first_records(self, start: str, stop: str) -> _Records:
        """The first records with `start <= path < stop`, up to the end of their page."""
        first_page = max(bisect.bisect_right(self._first_paths, start) - 1, 0)
        # `start` may lie after the last path of its page. The records then begin on the next.
        for number in range(first_page, min(first_page + 2, len(self._first_paths))):
            paths, listed = self._split_page(number)
            low = bisect.bisect_left(paths, start)
            if low < len(paths):
                high = bisect.bisect_left(paths, stop)
                return paths[low:high], listed[low:high]
        return [], []

    def _split_page(self, number: int) -> _Records:
        last_number, records = self._last_page
        if last_number != number:
            parts = self._pages[number].split("\0")
            records = (parts[1::2], parts[2::2])
            self._last_page = (number, records)
        return records


def make_record(path: str, listed: str) -> str:
    return f"\0{path}\0{listed}"


def listed_version(listed: str) -> Version | None:
    size, _, tag = listed.partition("\1")[0].partition(" ")
    return Version(int(size), tag) if size else None


def key_of(path: str, listed: str) -> str:
    """The key of the object that the mount shows at `path`."""
    if "\1" in listed:
        return listed.partition("\1")[2]
    return path[1:]


def list_records(reader: Reader) -> list[str]:
    """Sorted records for a `Tree`. Raises unless every object with data has a path of its own."""
    source = reader.backend.name
    records = []
    folders = set()
    respelled_paths = []
    for key, version in reader.list(""):
        path = f"/{key}"
        listed = f"{version.size} {version.tag}" if version else ""
        # These tests are quicker than the pattern, and nearly every key passes them.
        is_odd = _IS_WINDOWS or "/." in path or "//" in path or "\0" in path or path[-1] == "/"
        if is_odd and _INVALID_PATH.search(path):
            path = _NEEDLESS_STEP.sub("", path)
            if _INVALID_PATH.search(path):
                raise _cannot_show(source, key, "no path can spell that key")
            listed += f"\1{key}"
            respelled_paths.append(path)
        folders.add(path.rpartition("/")[0])
        records.append(make_record(path, listed))
    records.sort()

    for path in respelled_paths:
        keys = [_key_and_version(records[index])[0] for index in _indices_of(records, path)]
        if len(keys) > 1:
            raise _cannot_show(source, keys[1], f"{keys[0]!r} has the same path")
    return _without_folder_markers(reader, records, folders)


def _without_folder_markers(reader: Reader, records: list[str], folders: set[str]) -> list[str]:
    """Some tools mark the folder "a" with an empty object "a". One with data is an error."""
    markers = {index for folder in _with_parents(folders) for index in _indices_of(records, folder)}
    versions = dict(_key_and_version(records[index]) for index in sorted(markers))
    unknown = [key for key, version in versions.items() if version is None]
    asked = gather([functools.partial(reader.stat, key) for key in unknown])
    versions.update(zip(unknown, asked, strict=True))
    for key, version in versions.items():
        if version is not None and version.size > 0:
            raise _cannot_show(reader.backend.name, key, "a folder has the same name")
    return [record for index, record in enumerate(records) if index not in markers]


def _indices_of(records: list[str], path: str) -> range:
    """Where the records with this path lie in the sorted list."""
    first = bisect.bisect_left(records, f"\0{path}\0")
    return range(first, bisect.bisect_left(records, f"\0{path}\1", first))


def _key_and_version(record: str) -> tuple[str, Version | None]:
    _, path, listed = record.split("\0")
    return key_of(path, listed), listed_version(listed)


def _cannot_show(source: str, key: str, reason: str) -> OSError:
    return OSError(
        f"A mount of {source} cannot show the object {key!r}, because {reason}. Rename the object, "
        "mount a folder that does not hold it, or read the objects with lazyres.object_store."
    )


def _with_parents(folders: set[str]) -> set[str]:
    found: set[str] = set()
    for folder in folders:
        while folder and folder not in found:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return found
