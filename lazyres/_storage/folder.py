"""The backend of a folder on a local disk or a network file system.

A disk that is not mounted looks like missing files. That must not pass for a few bad samples, so
each missing file makes this module look at the folders on the way to it.
"""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path

from lazyres._os.confined import is_linked_folder, is_special, leads_back
from lazyres._os.files import open_descriptor, pread
from lazyres._runtime.sample import traffic
from lazyres._storage.backend import (
    Part,
    TreeBackend,
    Version,
    changed_error,
    leads_out,
    missing,
    nothing_below,
    source_absent,
)
from lazyres._storage.retry import Transient
from lazyres._storage.urls import local_path

#: The errors that say that a path names no file.
NOT_A_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
# A network file system's failures, and a lack of descriptors, which other samples soon give back.
_TRANSIENT_ERRNOS = (errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE)
# Systems cut short or refuse a single read of 2 GB or more.
_MAX_READ_BYTES = 1 << 30


class FolderBackend(TreeBackend):
    is_on_disk = True

    def __init__(self, url: str) -> None:
        self.name = f"{url.rstrip('/')}/"
        self._root = os.path.join(local_path(url), "")
        self.identity = os.path.join(os.path.realpath(self._root), "")
        if not os.path.isdir(self._root):
            raise source_absent(f"No such folder: {self._root}. Is its disk mounted?")

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        traffic.get().local_reads += 1
        if leads_out(key) or is_special(key):
            raise missing(self.name + key)
        path = self._root + key
        with self._suppress_missing(key), io.FileIO(path, opener=open_descriptor) as file:
            found = version_of(os.fstat(file.fileno()))
            end = found.size if stop is None else min(stop, found.size)
            data = read_range(file.fileno(), start, end)
            if found != version_of(os.fstat(file.fileno())):
                raise changed_error(self.name + key)
            return Part(data, found)
        raise missing(self.name + key)

    def children(self, folder: str, timeout: float | None) -> Iterator[tuple[str, None]]:
        if is_special(folder) or os.path.isfile(self._root + folder[:-1]):
            return
        with self._suppress_missing(folder), os.scandir(self._root + folder) as entries:
            if not folder:
                self._require_disks(folder)
            for entry in entries:
                if entry.is_symlink():
                    # A link to nothing may stand for a whole folder, whose listing then raises.
                    is_folder = os.path.isdir(entry) or not os.path.exists(entry)
                else:
                    is_folder = entry.is_dir()

                if not is_folder:
                    yield entry.name, None
                elif not self._leads_back(entry, folder):
                    yield f"{entry.name}/", None

    def is_empty(self, timeout: float | None) -> bool:
        return not os.path.isdir(self._root) or _is_empty_folder(self._root)

    def _leads_back(self, entry: os.DirEntry[str], folder: str) -> bool:
        """Whether an entry of `folder` links to a folder above it, so a listing would never end."""
        if not is_linked_folder(entry) or not os.path.exists(entry):
            return False
        return leads_back(Path(self._root), folder, Path(entry.path).resolve())

    @contextlib.contextmanager
    def _suppress_missing(self, key: str) -> Iterator[None]:
        """Leave the block quietly if `key` names nothing, unless a disk on its way is gone."""
        try:
            yield
        except NOT_A_FILE:
            self._require_disks(key)
        except OSError as error:
            if error.errno in _TRANSIENT_ERRNOS:
                raise Transient(error) from None
            raise

    def _require_disks(self, key: str) -> None:
        """Raise at the signs of an unmounted disk: no root, an empty one, or a link to nothing."""
        if self.is_empty(None):
            raise nothing_below(self._root) from None
        path = Path(self._root, key)
        for link in filter(os.path.islink, (path, *path.parents)):
            leads_to_mount_point = link != path and os.path.exists(link) and _is_empty_folder(link)
            if leads_to_mount_point or not os.path.exists(link):
                raise source_absent(
                    f"{link} is a link to nothing. Mount the disk of {os.readlink(link)}, or "
                    "remove the link."
                ) from None


@contextlib.contextmanager
def on_its_disk(path: str) -> Iterator[None]:
    """If the block does not find `path`, tell a missing file from a disk that is not mounted."""
    try:
        yield
    except FileNotFoundError:
        folder = os.path.dirname(os.path.realpath(path))
        if not os.path.isdir(folder) or _is_empty_folder(folder):
            raise source_absent(
                f"No such file: {path}. There is nothing in {folder}. Is its disk mounted?"
            ) from None
        raise


def _is_empty_folder(path: str | Path) -> bool:
    try:
        with os.scandir(path) as entries:
            return next(entries, None) is None
    except (NotADirectoryError, PermissionError):
        return False


def read_range(descriptor: int, start: int, stop: int) -> bytes:
    """Read the bytes `[start:stop]` of an open file, or fewer if the file ends before."""
    parts = []
    while start < stop:
        part = pread(descriptor, min(stop - start, _MAX_READ_BYTES), start)
        if not part:
            break
        parts.append(part)
        start += len(part)
    return b"".join(parts)


def version_of(status: os.stat_result) -> Version:
    return Version(status.st_size, f"{status.st_mtime_ns}:{status.st_ino}")
