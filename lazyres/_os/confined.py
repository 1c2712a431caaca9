"""Opening a file or a folder below a root, so that no link can lead out of the root.

The caller has resolved the path's links and checked the result. So a link that is met here was put
there since, and might lead anywhere. POSIX goes down from the root one name at a time, and follows
no link. A folder that was found in this way can be opened again by its path, and known by its
inode. Windows cannot go down by names, so it opens the file and then asks where the file lies.

If the root itself has gone, that is an error, and not a folder with no files.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias

from lazyres._os import files

_NOT_FOUND = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# Python gives this Windows error the errno EINVAL, as it does every error that it does not know.
_ERROR_INVALID_NAME = 123

_SPECIAL_ON_WINDOWS = re.compile(
    r"""
    [\\:*?"<>|]           # a separator, a drive, a stream or a wildcard
    | [^/] [. ] (/|$)     # a final dot or space, which Windows drops
    | (^|/)               # a device's name or a lone space, with any suffix
      ( [ ] | (CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) [ ]* )
      (\.|/|$)
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_special(path: str) -> bool:
    """Whether this system would take a part of the path for something other than a file's name."""
    return sys.platform == "win32" and bool(_SPECIAL_ON_WINDOWS.search(path))


def is_linked_folder(entry: os.DirEntry[str]) -> bool:
    """Whether a folder is a link or a junction. It asks the listing, so the folder may be gone."""
    if sys.platform == "win32" and is_link(entry.stat(follow_symlinks=False)):
        return True
    return entry.is_symlink()


def leads_back(root: Path, folder: str, target: Path) -> bool:
    """Whether a link in `folder` to the resolved `target` would lead a listing in a circle.

    That is so if the target holds the folder, or any folder on the way to it from `root`.
    """
    # A folder that is no link lies inside its parent. So it is enough to resolve the last folder,
    # and each one that the way leaves by a link.
    ends = [root / folder]
    step = os.fspath(root)
    for name in Path(folder).parts:
        parent = step
        step = os.path.join(parent, name)
        with _suppress_not_found():
            if is_link(os.lstat(step)):
                ends.append(Path(parent))
    return any(Path(os.path.realpath(end)).is_relative_to(target) for end in ends)


@contextlib.contextmanager
def open_file_below(root: Path, path: Path | None) -> Iterator[int | None]:
    """Give the descriptor of the regular file at `path`, or None if there is no such file."""
    with ExitStack() as on_exit:
        if sys.platform == "win32":
            yield _open_and_confirm(root, path, on_exit)
        else:
            yield _descend(root, path, stat.S_IFREG, on_exit)


@contextlib.contextmanager
def open_folder_below(
    root: Path, path: Path | None, known: os.stat_result | None = None
) -> Iterator[OpenFolder | None]:
    """Give the folder at `path`, for `os.listdir` and `status_in`, or None if there is none.

    `known` is what `status_in` has told of it. With that, its depth does not add to the cost.
    """
    with ExitStack() as on_exit:
        if sys.platform == "win32":
            yield _confirm_folder(root, path)
        else:
            descriptor = _open_known_folder(path, known, on_exit)
            if descriptor is None:
                descriptor = _descend(root, path, stat.S_IFDIR, on_exit)
            yield descriptor


@contextlib.contextmanager
def _suppress_not_found() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_invalid_name = getattr(error, "winerror", None) == _ERROR_INVALID_NAME
        if error.errno not in _NOT_FOUND and not is_invalid_name:
            raise


if sys.platform == "win32":
    import msvcrt

    OpenFolder: TypeAlias = Path

    def status_in(folder: OpenFolder, name: str) -> os.stat_result | None:
        with _suppress_not_found():
            status = os.lstat(folder / name)
            if stat.S_ISREG(status.st_mode):
                # Only this has the time of change. A file that cannot be opened is listed without.
                with contextlib.suppress(PermissionError):
                    return files.stat(folder / name)
            return status
        return None

    def is_link(status: os.stat_result) -> bool:
        is_junction = status.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
        return is_junction or stat.S_ISLNK(status.st_mode)

    def _open_and_confirm(root: Path, path: Path | None, on_exit: ExitStack) -> int | None:
        root.stat()  # raises if the root has gone
        with _suppress_not_found():
            if path is not None and stat.S_ISREG(path.stat().st_mode):
                descriptor = files.open_descriptor(path)
                on_exit.callback(os.close, descriptor)
                if _path_of(descriptor) == path:
                    return descriptor
        return None

    def _confirm_folder(root: Path, path: Path | None) -> Path | None:
        root.stat()
        with _suppress_not_found():
            if path is not None and stat.S_ISDIR(path.stat().st_mode) and path.resolve() == path:
                return path
        return None

    def _path_of(descriptor: int) -> Path:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        name = ctypes.create_unicode_buffer(1 << 15)  # the longest path that Windows has
        if not ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, name, len(name), 0):
            raise ctypes.WinError()
        return Path(name.value.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\"))

else:
    OpenFolder: TypeAlias = int

    def status_in(folder: OpenFolder, name: str) -> os.stat_result | None:
        """The status of a name in a folder, or None if it has gone. A link is not followed."""
        with _suppress_not_found():
            return os.lstat(name, dir_fd=folder)
        return None

    def is_link(status: os.stat_result) -> bool:
        return stat.S_ISLNK(status.st_mode)

    def _open_known_folder(
        path: Path | None, known: os.stat_result | None, on_exit: ExitStack
    ) -> int | None:
        """Open `path` in one step, which may follow links. None unless it is the known folder."""
        if path is None or known is None:
            return None
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            on_exit.callback(os.close, descriptor)
            if os.path.samestat(os.fstat(descriptor), known):
                return descriptor
        return None

    def _descend(root: Path, path: Path | None, file_type: int, on_exit: ExitStack) -> int | None:
        """Open each name from `root` to `path`. Returns the last descriptor, if of `file_type`."""
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        # Only one is open between two steps, and this closes whichever was opened last.
        on_exit.callback(lambda: os.close(descriptor))
        if path is None:
            return None
        names = path.parts[len(root.parts) :]
        with _suppress_not_found():
            for depth, name in enumerate(names, 1):
                # Merely to open a device can have effects, so the type is checked first.
                expected_type = file_type if depth == len(names) else stat.S_IFDIR
                if stat.S_IFMT(os.lstat(name, dir_fd=descriptor).st_mode) != expected_type:
                    return None
                # If a FIFO is swapped in after that check, O_NONBLOCK keeps `open` from waiting.
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
                parent = descriptor
                descriptor = os.open(name, flags, dir_fd=parent)
                os.close(parent)
            if stat.S_IFMT(os.fstat(descriptor).st_mode) == file_type:
                return descriptor
        return None
