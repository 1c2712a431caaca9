"""Opening what lies below a root, by a path whose links have been resolved already.

A link on the way has then been put there since, and might lead anywhere. So POSIX goes down from
the root one name at a time, and follows none. Windows cannot, and asks an open file where it is.
"""

import contextlib
import ctypes
import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lazyres._os import files

_NOT_FOUND = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_INVALID_NAME = 123  # of Windows. Its errno is that of every failure that Python does not know.
# Windows takes these for separators, drives, streams, wildcards or devices, and drops a final dot.
_SPECIAL_ON_WINDOWS = re.compile(
    r'[\\:*?"<>|]|[^/][. ](/|$)|(^|/)( |(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) *)'
    r"(\.|/|$)",
    re.IGNORECASE,
)


def is_special(path: str) -> bool:
    """Whether this system would take a part of this path for something other than a file's name."""
    return sys.platform == "win32" and bool(_SPECIAL_ON_WINDOWS.search(path))


def is_linked_folder(entry: os.DirEntry[str]) -> bool:
    """From the listing alone, so the folder may have gone meanwhile."""
    on_windows = sys.platform == "win32" and is_link(entry.stat(follow_symlinks=False))
    return on_windows or entry.is_symlink()


@contextlib.contextmanager
def open_below(root: Path, place: Path | None, kind: int) -> Iterator[Any]:
    """A file's descriptor, or a folder for `listdir` and `status_in`. None if it is no such kind.

    A root that has gone is an error, and not a folder with no files.
    """
    with contextlib.ExitStack() as opened:
        yield _open(root, place, kind, opened)


@contextlib.contextmanager
def _unless_not_found() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_FOUND and getattr(error, "winerror", 0) != _INVALID_NAME:
            raise


if sys.platform == "win32":
    import msvcrt

    def _open(root: Path, place: Path | None, kind: int, opened: contextlib.ExitStack) -> Any:
        root.stat()
        with _unless_not_found():
            if place and stat.S_IFMT(place.stat().st_mode) == kind:
                if kind == stat.S_IFDIR:
                    return place if place.resolve() == place else None
                opened.callback(os.close, descriptor := files.open_descriptor(place))
                return descriptor if _path_of(descriptor) == place else None
        return None

    def _path_of(descriptor: int) -> Path:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        name = ctypes.create_unicode_buffer(1 << 15)
        if not ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, name, len(name), 0):
            raise ctypes.WinError()
        return Path(name.value.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\"))

    def status_in(folder: Any, name: str) -> os.stat_result | None:
        with _unless_not_found():
            status = os.lstat(folder / name)
            with contextlib.suppress(PermissionError):  # it is listed, though it cannot be read
                return files.stat(folder / name) if stat.S_ISREG(status.st_mode) else status
            return status
        return None

    def is_link(status: os.stat_result) -> bool:
        is_junction = status.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
        return is_junction or stat.S_ISLNK(status.st_mode)

else:

    def _open(root: Path, place: Path | None, kind: int, opened: contextlib.ExitStack) -> Any:
        opened.callback(os.close, descriptor := os.open(root, os.O_RDONLY | os.O_DIRECTORY))
        names = place.parts[len(root.parts) :] if place else ()
        with _unless_not_found():
            for depth, name in enumerate(names, 1):
                # Merely to open a device can have effects. And if a FIFO is swapped in after this
                # check, O_NONBLOCK keeps `open` from waiting for its writer.
                mode = os.lstat(name, dir_fd=descriptor).st_mode
                if stat.S_IFMT(mode) != (kind if depth == len(names) else stat.S_IFDIR):
                    return None
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
                opened.callback(os.close, descriptor := os.open(name, flags, dir_fd=descriptor))
            if place and stat.S_IFMT(os.fstat(descriptor).st_mode) == kind:
                return descriptor
        return None

    def status_in(folder: Any, name: str) -> os.stat_result | None:
        with _unless_not_found():
            return os.lstat(name, dir_fd=folder)
        return None

    def is_link(status: os.stat_result) -> bool:
        return stat.S_ISLNK(status.st_mode)
