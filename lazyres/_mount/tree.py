"""A mount's listing, which is in memory once for all workers.

The files are sorted by their paths, such as "/train/7.jpg", and joined into pages of text that are
`share`d. A process has only the first path of each page. A folder is any start of a path.
"""

import bisect
import functools
import itertools
import re
import sys
import time
from collections.abc import Iterable, Iterator

from lazyres._formats.share import share
from lazyres._runtime.waits import gather
from lazyres._storage.backend import Version
from lazyres._storage.reader import Reader

_PAGE_FILES = 128
# As on a disk, "a//b" and "a/./b" are the file "a/b".
_NEEDLESS_STEP = re.compile(r"/\.?(?=/)")
# No file's path has an empty name, "." or ".." in it, nor a NUL.
_UNSPELLABLE = r"/\.{0,2}(?:/|\Z)|\0"
# Windows would split a name at a backslash, take "c:" for a drive, and drop a final dot or space.
_WINDOWS = sys.platform == "win32"
_unspellable = re.compile(_UNSPELLABLE + r"|\\|/[^/]:|[. ](?:/|\Z)" * _WINDOWS).search


class Tree:
    """A page is "\\0PATH\\0VERSION" for each file. A version is "SIZE TAG", or empty if unknown.

    If the object's key is not simply its path, "\\1KEY" follows the version.
    """

    #: A walk asks for the same page several times in a row.
    _last_split: tuple[int, tuple[list[str], list[str]]] = -1, ([], [])

    def __init__(self, records: list[str]) -> None:
        self.listed_at = time.time_ns()
        self._pages = share(_pages(records))
        records.clear()
        # Only now that the records are freed, or these few strings would pin their memory.
        self._firsts = [page.split("\0", 2)[1] for page in self._pages]

    def __bool__(self) -> bool:
        return bool(self._firsts)

    def file(self, path: str) -> str | None:
        """The file's version as text, or None if there is no such file."""
        if number := bisect.bisect_right(self._firsts, path):
            page = self._pages[number - 1]
            if (start := page.find(f"\0{path}\0")) >= 0:
                start += len(path) + 2
                return page[start : end if (end := page.find("\0", start)) >= 0 else None]
        return None

    def is_folder(self, path: str) -> bool:
        """The root's path is empty."""
        return bool(self._page_from(f"{path}/", f"{path}0")[0])

    def children(self, folder: str) -> Iterator[tuple[str, str | None]]:
        """Each name in the folder, with what `file` gives for it."""
        return itertools.chain.from_iterable(self._runs_of_children(folder))

    def _runs_of_children(self, folder: str) -> Iterator[Iterable[tuple[str, str | None]]]:
        start, length = f"{folder}/", len(folder) + 1
        while True:
            paths, versions = self._page_from(start, f"{folder}0")
            names = [path[length:] for path in paths]
            if not names:
                return
            if "/" not in "".join(names):
                yield zip(names, versions, strict=True)
                start = f"{paths[-1]}\0"
                continue
            count = next(number for number, name in enumerate(names) if "/" in name)
            subfolder = names[count].partition("/")[0]
            yield [*zip(names[:count], versions, strict=False), (subfolder, None)]
            start = f"{folder}/{subfolder}0"

    def _page_from(self, start: str, stop: str) -> tuple[list[str], list[str]]:
        """The first paths in this range, if any, and their versions. "a0" follows all of "a/"."""
        first = max(bisect.bisect_right(self._firsts, start) - 1, 0)
        for number in range(first, min(first + 2, len(self._firsts))):
            paths, versions = self._split(number)
            low, high = bisect.bisect_left(paths, start), bisect.bisect_left(paths, stop)
            if low < len(paths):
                return paths[low:high], versions[low:high]
        return [], []

    def _split(self, number: int) -> tuple[list[str], list[str]]:
        if (last := self._last_split)[0] != number:
            fields = self._pages[number].split("\0")
            last = self._last_split = number, (fields[1::2], fields[2::2])
        return last[1]


def record(path: str, listed: str) -> str:
    return f"\0{path}\0{listed}"


def parse_version(listed: str) -> Version | None:
    size, _, tag = listed.partition("\1")[0].partition(" ")
    return Version(int(size), tag) if size else None


def key_of(path: str, listed: str) -> str:
    """The key of the object that the mount shows at `path`."""
    if "\1" in listed:
        return listed.partition("\1")[2]
    return path[1:]


def list_records(reader: Reader) -> list[str]:
    """For a `Tree`: sorted. It raises unless every object that holds data has a path of its own."""
    name = reader.backend.name
    records, folders, respelled = [], set(), []
    for key, version in reader.list(""):
        path = f"/{key}"
        listed = f"{version.size} {version.tag}" if version else ""
        # These tests are quicker than the search.
        is_odd = _WINDOWS or "/." in path or "//" in path or "\0" in path or path[-1] == "/"
        if is_odd and _unspellable(path):
            path = _NEEDLESS_STEP.sub("", path)
            if _unspellable(path):
                raise _cannot_show(name, key, "no path can spell that key")
            listed += f"\1{key}"
            respelled.append(path)
        folders.add(path.rpartition("/")[0])
        records.append(record(path, listed))
    records.sort()
    for path in respelled:
        places = _places(records, path)
        if len(places) > 1:
            first, second = (_object_in(records[at])[0] for at in places[:2])
            raise _cannot_show(name, second, f"{first!r} has the same path")
    markers = {at for folder in _with_parents(folders) for at in _places(records, folder)}
    _require_no_data(reader, [records[at] for at in sorted(markers)])
    return [kept for at, kept in enumerate(records) if at not in markers]


def _places(records: list[str], path: str) -> range:
    """Where the records of this path are."""
    first = bisect.bisect_left(records, f"\0{path}\0")
    return range(first, bisect.bisect_left(records, f"\0{path}\1", first))


def _object_in(text: str) -> tuple[str, Version | None]:
    _, path, listed = text.split("\0")
    return key_of(path, listed), parse_version(listed)


def _require_no_data(reader: Reader, markers: list[str]) -> None:
    """Some tools mark the folder "a" with an empty object "a". Only such a one may be left out."""
    versions = dict(map(_object_in, markers))
    unknown = [key for key, version in versions.items() if version is None]
    asked = gather([functools.partial(reader.stat, key) for key in unknown])
    versions.update(zip(unknown, asked, strict=True))
    for key, version in versions.items():
        if version and version.size:
            raise _cannot_show(reader.backend.name, key, "a folder has the same name")


def _cannot_show(name: str, key: str, reason: str) -> OSError:
    return OSError(
        f"A mount of {name} cannot show the object {key!r}, because {reason}. Rename the object, "
        "mount a folder that does not hold it, or read the objects with lazyres.object_store."
    )


def _pages(records: list[str]) -> list[str]:
    starts = range(0, len(records), _PAGE_FILES)
    return ["".join(records[start : start + _PAGE_FILES]) for start in starts]


def _with_parents(folders: set[str]) -> set[str]:
    found: set[str] = set()
    for folder in folders:
        while folder and folder not in found:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return found
