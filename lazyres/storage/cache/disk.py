"""Backends for a path that is cached, such as one on a slow network disk.

`cp -p` and `tar` may give new content the old size, modification time and inode. So a version's
`changed` starts with the time of change, which no program can set.
"""

import functools
import os

from lazyres.storage.backend import Backend, Page, Part, Version, changed
from lazyres.storage.backends.folder import FolderBackend, on_its_disk
from lazyres.storage.file import is_same_file
from lazyres.storage.open_files import ReopenableFile
from lazyres.storage.opening import open_file
from lazyres.storage.urls import local_path
from lazyres.system import files

# Of the clock that stamps files. A file system whose times are whole seconds may count in twos.
_TICK_SECONDS = 0.02


class DiskBackend(Backend):
    #: Nodes that share a cache folder may each have a copy of their own at one path.
    inode: int


class DiskFolder(FolderBackend, DiskBackend):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.inode = os.stat(self._root).st_ino

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        before = self._change_time(key)
        data, found, _ = super().get(key, start, stop, version, timeout)
        if not before or before != self._change_time(key):
            raise changed(self.name + key)
        return Part(data, found._replace(changed=before))

    def _change_time(self, key: str) -> str:
        try:
            return str(files.stat(self._root + key).st_ctime_ns)
        except OSError:  # which the read explains
            return ""


class DiskFile(DiskBackend):
    def __init__(self, url: str) -> None:
        self.name = local_path(url)
        self.identity = os.path.realpath(self.name)
        with on_its_disk(self.name):
            self.inode = os.stat(self.name).st_ino
        self._file = ReopenableFile(functools.partial(open_file, self.name))

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        opened = self._file.get()
        file = opened.value
        data = file.read(start, file.size if stop is None else min(stop, file.size))
        return Part(data, file.version)

    def stat(self, key: str, timeout: float | None) -> Version:
        self._file.close()
        return self._file.get().value.version

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        return is_same_file(old, new)

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        raise NotADirectoryError(self.name)


def was_just_changed(version: Version, asked: float) -> bool:
    """Whether the file's clock may not have ticked between its last change and the request."""
    nanoseconds = int(version.changed.split()[0])
    tick = _TICK_SECONDS if nanoseconds % 10**9 else 2
    return abs(asked - nanoseconds / 1e9) < tick
