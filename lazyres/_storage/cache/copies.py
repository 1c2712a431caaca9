"""Whole files in the folder of cached reads, for libraries that need a real file.

A copy is a source of its own: `HASH-copy.SUFFIX` beside the log `HASH-copy.jobs`. So it counts
towards the size, and is evicted as a whole once no job that has used it runs. HASH names a version.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from lazyres._storage.cache.budget import budget_of
from lazyres._storage.cache.jobs import CacheUser, JobLog, add_mark
from lazyres._storage.cache.source import is_copying, reads_folder, stem_of
from lazyres._storage.cache.usage import BLOCK, COPY
from lazyres._storage.cache_folder import CacheSettings, atomic_write, file_lock

# A copy's marks only say which jobs use it. Each account learns the version from the source.
_ANY_USER = CacheUser(account="copy", built_at=0)
# A use is a sign of life for other machines, which is written this often at most.
_SIGN_OF_LIFE_SECONDS = 60
# These mean something else in the folder.
_RESERVED_SUFFIXES = (".jobs", ".data", ".claim", ".removed")


class CachedCopy:
    """The place of one version's copy. Its methods raise `OSError` where the cache fails."""

    def __init__(
        self, cache: CacheSettings, identity: str, url: str, suffix: str, length: int | None
    ) -> None:
        self._size = cache.size
        self._length = length
        self._url = url
        self._folder = reads_folder(cache.folder)
        stem = os.path.join(self._folder, stem_of(identity) + COPY)
        self._log_path = f"{stem}.jobs"
        if suffix.endswith(_RESERVED_SUFFIXES):
            suffix += "_"
        self.path = stem + suffix

    def find(self) -> bool:
        """Whether the copy is there. If so, it is not evicted while this job runs."""
        if not is_sealed(self.path, self._length):
            return False
        self._mark()
        return is_sealed(self.path, self._length)  # another job may have evicted it before the mark

    def make(self, pieces: Callable[[], Iterable[bytes]]) -> None:
        """Make the copy, unless another thread or process is first. `ENOSPC` if it has no room."""
        # The mark comes first, or the lock and the unfinished file could be evicted.
        with self._room_for(0 if os.path.exists(self._log_path) else BLOCK):
            self._mark()
        with file_lock(self.path):
            if not self.find():
                with atomic_write(self.path) as unfinished:
                    with _copying(), unfinished.open("wb") as file:
                        self._write(file, pieces)
                    seal(unfinished)

    def _write(self, file: BinaryIO, pieces: Callable[[], Iterable[bytes]]) -> None:
        """Room counts as taken once the file has that length, and is then written into."""
        length = self._length or 0
        with self._room_for(length):
            file.truncate(length)
        for piece in pieces():
            growth = file.tell() + len(piece) - length
            if growth > 0:
                length += growth
                with self._room_for(growth):
                    file.truncate(length)
            file.write(piece)
        file.truncate()

    def _mark(self) -> None:
        log = JobLog.read(self._log_path)
        if log.size_in_this_job() == 0:
            add_mark(self._log_path, self._url, _ANY_USER, self._size)
        elif time.time() - log.last_used > _SIGN_OF_LIFE_SECONDS:
            os.utime(self._log_path)

    @contextlib.contextmanager
    def _room_for(self, count: int) -> Iterator[None]:
        budget = budget_of(self._folder, self._size)
        if count > 2 * self._size or not budget.take(count):
            raise OSError(errno.ENOSPC, f"The cache has no room for {self._url}")
        try:
            yield
        finally:
            budget.finish_write(count)


@contextlib.contextmanager
def _copying() -> Iterator[None]:
    token = is_copying.set(True)
    try:
        yield
    finally:
        is_copying.reset(token)


def seal(path: str | os.PathLike[str]) -> None:
    """Date a finished copy to a whole second, so that a write to it, or a cut, shows."""
    now = int(time.time())
    os.utime(path, (now, now))


def is_sealed(path: str, length: int | None) -> bool:
    """False if the copy has been moved, removed or written to."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return False
    return status.st_mtime_ns % 10**9 == 0 and length in (None, status.st_size)
