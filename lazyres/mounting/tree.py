"""A mount's listing, which is in memory once for all workers.

The files are sorted by their paths, such as "/train/7.jpg", and joined into pages of text that are
`share`d. A process has only the first path of each page. A folder is any start of a path.
"""

import bisect
import itertools
import re
import sys
import time
from collections.abc import Iterable, Iterator

from lazyres.core.log import warn_once
from lazyres.fields.pickles.containers import share
from lazyres.storage.backend import Version

_PAGE_FILES = 128
# No path has an empty name, "." or ".." in it, nor a NUL.
_UNSPELLABLE = r"/\.{0,2}(?:/|\Z)|\0"
# Windows would split a name at a backslash, take "c:" for a drive, and drop a final dot or space.
_WINDOWS = sys.platform == "win32"
_unspellable = re.compile(_UNSPELLABLE + r"|\\|/[^/]:|[. ](?:/|\Z)" * _WINDOWS).search


class Tree:
    """A page is "\\0PATH\\0VERSION" for each file. A version is "SIZE TAG", or empty if unknown."""

    #: A walk asks for the same page several times in a row.
    _last_split: tuple[int, tuple[list[str], list[str]]] = -1, ([], [])

    def __init__(self, objects: Iterable[tuple[str, Version | None]], name: str) -> None:
        self.listed_at = time.time_ns()
        self._pages = share(_pages(_records(objects, name)))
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


def parse_version(text: str) -> Version | None:
    size, _, tag = text.partition(" ")
    return Version(int(size), tag) if size else None


def _records(objects: Iterable[tuple[str, Version | None]], name: str) -> list[str]:
    """Sorted, and without the keys that no path leads to."""
    records, folders, hidden = [], set(), []
    for key, version in objects:
        # These tests are quicker than the search.
        path = f"/{key}"
        is_odd = _WINDOWS or "/." in path or "//" in path or "\0" in path or path[-1] == "/"
        if is_odd and _unspellable(path):
            hidden.append(key)
            continue
        folders.add(path.rpartition("/")[0])
        records.append(f"\0{path}\0{version.size} {version.tag}" if version else f"\0{path}\0")
    records.sort()
    for folder in _with_parents(folders):
        at = bisect.bisect_left(records, start := f"\0{folder}\0")
        if at < len(records) and records[at].startswith(start):
            hidden.append(folder[1:])
            del records[at]
    if hidden:
        warn_once(
            f"The mount of {name} leaves out {len(hidden):,} objects, such as {min(hidden)!r}: "
            "no path can spell their keys, or a folder has the same name. "
            "lazyres.object_store reads them."
        )
    return records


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
