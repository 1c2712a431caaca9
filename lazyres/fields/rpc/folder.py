"""What `lazyres serve FOLDER` serves. `storage/backends/served.py` is its client."""

import bisect
import functools
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from lazyres.rpc.server import ReadOnlyObject
from lazyres.storage.backend import changed, leads_out
from lazyres.storage.backends.folder import read_range
from lazyres.system.confined import is_link, is_special, open_below, status_in
from lazyres.system.files import fstat

MAX_READ_BYTES = 4 << 20
# A page also ends by time, since a cold network disk takes milliseconds for each name.
PAGE_NAMES, _PAGE_SECONDS = 10_000, 1.0

_Version = tuple[int, str]


class ServedFolder(ReadOnlyObject):
    """The regular files below a folder, read-only. Every public method here is open to clients."""

    def __init__(self, root: str) -> None:
        self._root = Path(root).resolve(strict=True)
        # Or each page of a folder with a million files would read and sort them all again.
        self._names = functools.lru_cache(8)(self._read_names)

    def get_file_range(
        self, path: str, start: int, stop: int | None
    ) -> tuple[bytes, int, str] | None:
        """The first few MB of `[start:stop]`, and the file's size and tag. None for no file."""
        place = self._locate(path)
        with open_below(self._root, place, stat.S_IFREG) as file:
            if file is None:
                return None
            size, tag = _version(fstat(file))
            end = min(size, start + MAX_READ_BYTES, size if stop is None else stop)
            data = read_range(file, start, end)
            if (size, tag) != _version(fstat(file)):
                raise changed(path)
            return data, size, tag

    def list_file_page(
        self, prefix: str, after: str, listing: str
    ) -> tuple[dict[str, _Version], str] | None:
        """Files whose paths start with `prefix`, and the next page's `after`, or "" at the end.

        `listing` is any text that only the pages of one listing share. None for no such folder.
        """
        folder = prefix[: prefix.rfind("/") + 1]
        with open_below(self._root, self._locate(folder), stat.S_IFDIR) as descriptor:
            if descriptor is None:
                return None
        files: dict[str, _Version] = {}
        deadline = 0.0
        for count, (path, version) in enumerate(self._walk(folder, prefix, after, listing), 1):
            # From the first name on. If reading a huge folder counted, its pages would hold one.
            deadline = deadline or time.monotonic() + _PAGE_SECONDS
            if version:
                files[path] = version
            if count == PAGE_NAMES or time.monotonic() > deadline:
                return files, path
        return files, ""

    def _walk(
        self, folder: str, prefix: str, after: str, listing: str
    ) -> Iterator[tuple[str, _Version | None]]:
        """The paths that follow `after`, a folder's after its content. Only files have versions."""
        if (place := self._locate(folder)) is None:
            return
        names = self._names(place, listing)
        last, is_unfinished, _ = after[len(folder) :].partition("/")
        first = (bisect.bisect_left if is_unfinished else bisect.bisect_right)(names, last)
        with open_below(self._root, place, stat.S_IFDIR) as descriptor:
            if descriptor is None:
                return
            for name in names[first:]:
                if (path := folder + name).startswith(prefix):
                    status = status_in(descriptor, name)
                    if status and is_link(status):
                        status = self._follow(path)
                    if status and stat.S_ISDIR(status.st_mode):
                        yield from self._walk(f"{path}/", prefix, after * (name == last), listing)
                    yield (
                        path,
                        _version(status) if status and stat.S_ISREG(status.st_mode) else None,
                    )

    def _read_names(self, place: Path, listing: str) -> list[str]:
        with open_below(self._root, place, stat.S_IFDIR) as descriptor:
            names = [] if descriptor is None else os.listdir(descriptor)
        return sorted(name for name in names if not is_special(name))

    def _follow(self, link: str) -> os.stat_result | None:
        """The status of a link's target. None if the link leads round in a circle.

        A link that cannot be served is an error: without it, the listing would lack data.
        """
        target = self._locate(link)
        status = None
        if target is not None:
            # If the target holds a folder on the way here, the listing would never end.
            way = (Path(os.path.realpath(self._root / step)) for step in Path(link).parents)
            if any(step.is_relative_to(target) for step in way):
                return None
            with open_below(self._root, target.parent, stat.S_IFDIR) as folder:
                if folder is not None:
                    status = status_in(folder, target.name)
        if status is None or is_link(status):
            raise PermissionError(
                f"the link {link!r} leads to nothing. Restore its target, or remove the link"
            )
        return status

    def _locate(self, path: str) -> Path | None:
        """Where a client's path leads, with its links resolved. None if it is no file's name."""
        if leads_out(path) or path.startswith("/"):
            raise PermissionError("a path cannot be absolute or contain `..`")
        if is_special(path):
            raise PermissionError(
                "the server runs on Windows, where a path cannot hold a backslash, a drive, a "
                "stream or a device's name. Put `/` between its folders"
            )
        if "\0" in path:
            return None
        try:
            place = Path(os.path.realpath(os.path.join(self._root, path)))
        except ValueError:  # a character that the file system cannot encode
            return None
        if not place.is_relative_to(self._root):
            raise PermissionError(
                f"a link leads out of the served folder, at {path!r}. Serve a folder that holds "
                "its target too, or remove the link"
            )
        return place


def _version(status: os.stat_result) -> _Version:
    # With the change time, since `cp -p` may give new content the old size, time and inode.
    return status.st_size, f"{status.st_mtime_ns}:{status.st_ino}:{status.st_ctime_ns}"
