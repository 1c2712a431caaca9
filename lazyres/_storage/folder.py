"""A folder, on a local disk or a network file system."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lazyres._os.confined import is_linked_folder, is_special
from lazyres._os.files import open_descriptor, pread
from lazyres._runtime.sample import traffic
from lazyres._storage.backend import (
    Backend,
    Part,
    TreeBackend,
    Version,
    changed,
    leads_out,
    missing,
    nothing_below,
    source_absent,
)
from lazyres._storage.retry import Transient
from lazyres._storage.urls import local_path

_NOT_A_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
# Those of a network file system, and descriptors that other samples will soon give back.
_TRANSIENT = (errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE)


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    yield FolderBackend(url)


class FolderBackend(TreeBackend):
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
        if not (leads_out(key) or is_special(key)):
            with (
                self._unless_missing(key),
                io.FileIO(self._root + key, opener=open_descriptor) as file,
            ):
                found = version_of(os.fstat(file.fileno()))
                end = found.size if stop is None else min(stop, found.size)
                data = read_range(file.fileno(), start, end)
                if found != version_of(os.fstat(file.fileno())):
                    raise changed(self.name + key)
                return Part(data, found)
        raise missing(self.name + key)

    def children(self, folder: str, timeout: float | None) -> Iterator[tuple[str, None]]:
        if is_special(folder) or os.path.isfile(self._root + folder[:-1]):
            return
        with self._unless_missing(folder), os.scandir(self._root + folder) as entries:
            if not folder:
                self._require_disks(folder)
            for entry in entries:
                if entry.is_symlink() and not os.path.exists(entry):
                    # It may stand for a whole folder. A listing that includes it raises there.
                    yield f"{entry.name}/", None
                elif not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                    yield entry.name, None
                elif not (is_linked_folder(entry) and self._leads_back(entry.path, folder)):
                    yield f"{entry.name}/", None

    def _leads_back(self, link: str, folder: str) -> bool:
        """Whether a link's target holds a folder on the way here: the listing would never end."""
        target, way = Path(link).resolve(), (Path(folder), *Path(folder).parents)
        return any(Path(self._root, step).resolve().is_relative_to(target) for step in way)

    @contextlib.contextmanager
    def _unless_missing(self, key: str) -> Iterator[None]:
        """Leave the block quietly if `key` names nothing, unless a disk on its way is gone."""
        try:
            yield
        except _NOT_A_FILE:
            self._require_disks(key)
        except OSError as error:
            if error.errno in _TRANSIENT:
                raise Transient(error) from None
            raise

    def _require_disks(self, key: str) -> None:
        """A disk that is not mounted leaves no folder, an empty one, or links to nothing."""
        if self.is_empty(None):
            raise nothing_below(self._root) from None
        path = Path(self._root, key)
        for link in filter(os.path.islink, (path, *path.parents)):
            if not os.path.exists(link) or (link != path and _is_empty_folder(link)):
                raise source_absent(
                    f"{link} is a link to nothing. Mount the disk of {os.readlink(link)}, or "
                    "remove the link."
                ) from None

    def is_empty(self, timeout: float | None) -> bool:
        return not os.path.isdir(self._root) or _is_empty_folder(self._root)


@contextlib.contextmanager
def on_its_disk(path: str) -> Iterator[None]:
    """Tell a missing file, which may be one bad sample, from a disk that is not mounted."""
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
    """The bytes `[start:stop]` of an open file, or fewer if it ends before."""
    parts = []
    while start < stop and (part := pread(descriptor, min(stop - start, 1 << 30), start)):
        parts.append(part)  # a call for 2 GB or more is cut short, or refused
        start += len(part)
    return b"".join(parts)


def version_of(status: os.stat_result) -> Version:
    return Version(status.st_size, f"{status.st_mtime_ns}:{status.st_ino}")
