"""`Tree`: the files of a mount or of an archive, in a form that all workers can share.

A million Python objects would be copied into each worker, so a tree is a few large strings. Each
file is a *record*, "\\0PATH\\0LISTED", with a path such as "/train/7.jpg". The records are
sorted and joined into *pages*. A process keeps only each page's first path.
The start that all paths of a page have in common is stored once, and a "/" stands for it in each.
A folder has no record: it is any start of a path.

LISTED is what the listing told of the file: "SIZE TAG", or nothing if it told no version. If the
object's key is not simply its path, "\\1KEY" follows.

The index of an archive stores these pages, so a change here needs a new version of that format.
"""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeAlias

from lazyres._storage.backend import Version

#: A name in a folder, and LISTED for a file or None for a subfolder. `os.walk` unpacks one for each
#: file, so it is a plain tuple.
Child: TypeAlias = tuple[str, str | None]
#: The common start of a page's paths, and the text of its records.
TreePage: TypeAlias = tuple[str, str]
#: The common start, the rest of each path, and each LISTED.
_SplitPage: TypeAlias = tuple[str, list[str], list[str]]

_FILES_PER_PAGE = 128
_MAX_SPLIT_PAGES = 4
# This character sorts right after "/". So "a0" is the first text after all that start with "a/".
_AFTER_SLASH = "0"


class Pages(Protocol):
    def __getitem__(self, number: int, /) -> TreePage: ...


class Tree:
    """Files and folders. The root's path is empty."""

    def __init__(
        self, pages: Pages, first_paths: list[str], listed_at: int, root: str = ""
    ) -> None:
        self._pages = pages
        self._first_paths = first_paths
        #: A time of `time.time_ns` after which no file has changed.
        self.listed_at = listed_at
        #: The path in the pages of this tree's root.
        self._root = root
        #: By number. A walk keeps coming back to the pages on which its folder begins and ends.
        self._split_pages: dict[int, _SplitPage] = {}

    def __bool__(self) -> bool:
        return self.is_folder("")

    def below(self, folder: str) -> Tree:
        """The tree whose root is this folder."""
        return type(self)(self._pages, self._first_paths, self.listed_at, self._root + folder)

    def file(self, path: str) -> str | None:
        """LISTED of the file at `path`, or None if there is no such file."""
        path = self._root + path
        number = bisect.bisect_right(self._first_paths, path) - 1
        if number < 0:
            return None
        common_start, text = self._pages[number]
        if not path.startswith(common_start):
            return None
        wanted = f"\0/{path[len(common_start) :]}\0"
        found = text.find(wanted)
        if found < 0:
            return None
        start = found + len(wanted)
        next_record = text.find("\0", start)
        return text[start:] if next_record < 0 else text[start:next_record]

    def is_folder(self, path: str) -> bool:
        start = f"{self._root}{path}/"
        # If a file in the folder begins a page, it begins this one. Else all are on the one before.
        number = bisect.bisect_right(self._first_paths, start)
        if number < len(self._first_paths) and self._first_paths[number].startswith(start):
            return True
        if number == 0:
            return False
        common_start, text = self._pages[number - 1]
        return start.startswith(common_start) and f"\0/{start[len(common_start) :]}" in text

    def files(self, start: str = "") -> Iterator[tuple[str, str]]:
        """The path and LISTED of each file, in order, from the path `start` on."""
        if not self._root:
            return self._all_files(start)
        end = self._root + _AFTER_SLASH
        files = self._all_files(self._root + max(start, "/"))
        inside = itertools.takewhile(lambda file: file[0] < end, files)
        return ((path.removeprefix(self._root), listed) for path, listed in inside)

    def _all_files(self, start: str) -> Iterator[tuple[str, str]]:
        first_page = max(bisect.bisect_right(self._first_paths, start) - 1, 0)
        for number in range(first_page, len(self._first_paths)):
            common_start, ends, listed = self._split_page(number)
            whole_path = common_start.__add__
            first = bisect.bisect_left(ends, start, key=whole_path)
            yield from zip(map(whole_path, ends[first:]), listed[first:], strict=True)

    def children(self, folder: str) -> Iterator[Child]:
        prefix = f"{folder}/"
        start = prefix
        while True:
            for path, listed in self.files(start):
                if not path.startswith(prefix):
                    return
                name = path.removeprefix(prefix)
                if "/" in name:
                    break
                yield name, listed
            else:
                return
            # Go on after the subfolder's files, without looking at them.
            subfolder = name.partition("/")[0]
            yield subfolder, None
            start = prefix + subfolder + _AFTER_SLASH

    def _split_page(self, number: int) -> _SplitPage:
        page = self._split_pages.get(number)
        if page is None:
            common_start, text = self._pages[number]
            parts = text.replace("\0/", "\0").split("\0")
            page = (common_start, parts[1::2], parts[2::2])
            if len(self._split_pages) >= _MAX_SPLIT_PAGES:
                self._split_pages.clear()
            self._split_pages[number] = page
        return page


def make_record(path: str, listed: str) -> str:
    return f"\0{path}\0{listed}"


def make_pages(records: Iterable[str]) -> Iterator[TreePage]:
    """`records` must be sorted."""
    return map(_make_page, batches(records, _FILES_PER_PAGE))


def _make_page(records: list[str]) -> TreePage:
    paths = [record.split("\0")[1] for record in (records[0], records[-1])]
    common_start = os.path.commonprefix(paths)  # noqa: RUF071
    return common_start, "".join(records).replace(f"\0{common_start}", "\0/")


def listed_version(listed: str) -> Version | None:
    size, _, tag = listed.partition("\1")[0].partition(" ")
    return Version(int(size), tag) if size else None


def key_of(path: str, listed: str) -> str:
    """The key of the object at `path`."""
    if "\1" in listed:
        return listed.partition("\1")[2]
    return path[1:]


def first_path(page: TreePage) -> str:
    common_start, text = page
    return common_start + text.split("\0", 2)[1][1:]


def batches(records: Iterable[str], size: int) -> Iterator[list[str]]:
    remaining = iter(records)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
