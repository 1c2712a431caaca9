"""Finding the file behind a handle, and making sure later that it is still that file.

A handle's own name may be relative to a folder that the process has left, or belong to another
file by now. So the kernel is asked first, where it tells (Linux), and the name only after that.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

from lazyres.core.errors import ResourceError
from lazyres.system.memory import mapped_files

_DELETED = " (deleted)"
_PROC = "/proc/self" if sys.platform == "linux" else None


class FileIdentity(NamedTuple):
    """One version of one file. The device is left out: it differs between the clients of NFS."""

    path: str
    inode: int
    #: Size and modification time; None for a format that allows a writer beside its readers.
    version: tuple[int, int] | None

    def ignoring_changes(self) -> FileIdentity:
        return self._replace(version=None)

    @contextlib.contextmanager
    def opening(self) -> Iterator[str]:
        """Yields the path. Checks again afterwards, in case the file was swapped meanwhile."""
        self._verify()
        yield self.path
        self._verify()

    def _verify(self) -> None:
        try:
            now = _identify(self.path, os.stat(self.path))
        except FileNotFoundError:
            message = "The file was deleted or moved after the dataset opened it"
            raise FileNotFoundError(errno.ENOENT, message, self.path) from None
        if self not in (now, now.ignoring_changes()):
            raise ResourceError(
                f"{self.path} was changed or replaced after the dataset opened it, so reopening it "
                "could give other data. Create the dataset again."
            )


def _identify(path: str, status: os.stat_result) -> FileIdentity:
    return FileIdentity(path, status.st_ino, (status.st_size, status.st_mtime_ns))


def by_name(name: object) -> FileIdentity | None:
    """The regular file that has this name now."""
    if isinstance(name, str | bytes | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            path = os.fsdecode(name)
            # Not abspath: it would cancel `..` against a symbolic link.
            path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                return _identify(path, status)
    return None


def by_descriptor(
    descriptor: int, name: object, *, prefer_name: bool = False
) -> FileIdentity | None:
    """The file that is open as `descriptor`, if a path still leads to it."""
    names = [_read_link(f"fd/{descriptor}"), name]
    opened = os.fstat(descriptor)
    for file_id in map(by_name, reversed(names) if prefer_name else names):
        if file_id and os.path.samestat(opened, os.stat(file_id.path)):
            return file_id
    return None


def by_open_name(name: str) -> FileIdentity | None:
    """For a library that hides its descriptor: the file of this name that the process has open."""
    if not (_PROC and os.path.isdir(_PROC)):
        return by_name(name)
    paths = {_read_link(f"fd/{descriptor}") or "" for descriptor in os.listdir(f"{_PROC}/fd")}
    if os.path.realpath(name) in paths:
        return by_name(name)
    elsewhere = [path for path in paths if path.endswith(os.sep + os.path.normpath(name))]
    return by_name(elsewhere[0]) if len(elsewhere) == 1 and not os.path.isabs(name) else None


def by_address(address: int, name: object, length: int = 0) -> FileIdentity | None:
    """The file that is mapped at `address`. A whole mapping's `length` saves a search."""
    end = address + length + -length % mmap.PAGESIZE
    path = _read_link(f"map_files/{address:x}-{end:x}")
    if _PROC and not path:
        path = next((path for low, high, path in mapped_files() if low <= address < high), None)
    return None if path and path.endswith(_DELETED) else by_name(path or name)


def _read_link(path: str) -> str | None:
    try:
        return _PROC and os.readlink(f"{_PROC}/{path}")
    except OSError:
        return None
