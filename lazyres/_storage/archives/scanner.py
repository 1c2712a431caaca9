"""`Scanner`: going once through an archive, in few requests."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator

from lazyres._runtime.waits import gather
from lazyres._storage.file import File

# A request's latency is worth about this many bytes, so a shorter gap is read and not skipped.
_LONGEST_GAP = 2 << 20
# After a skip, the next member may be large too. This much holds its headers.
_AFTER_SKIP = 16 << 10
_LEAST_AHEAD = 1 << 20
# All scans of a process share this much, which is fetched side by side in parts.
_MOST_AHEAD = 64 << 20
_REQUEST_BYTES = 4 << 20

_running: set[Scanner] = set()


class Scanner:
    """A binary file for one thread. The longer it is read in order, the further it reads ahead.

    It is never ahead by more than half of what it has passed, which bounds what a kill wastes.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        #: A disk has no latency to hide, and reads ahead by itself.
        self._is_quick = file.is_on_disk and file.cache is None
        self._position = 0
        self._window = b""
        self._window_start = 0
        #: Where the last skip ended.
        self._run_start = 0
        #: Called before each request.
        self.before_fetch: Callable[[], object] = lambda: None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        _running.add(self)
        try:
            yield
        finally:
            _running.discard(self)
            self._window = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = os.SEEK_SET, /) -> int:
        assert whence == os.SEEK_SET
        self._position = position
        return position

    def read(self, size: int, /) -> bytes:
        data = self.read_at(self._position, size)
        self._position += len(data)
        return data

    def read_at(self, start: int, size: int) -> bytes:
        """Up to `size` bytes, fewer at the file's end."""
        stop = min(start + size, self._file.size)
        if not 0 <= start < stop:
            return b""
        if start < self._window_start or stop > self._window_start + len(self._window):
            self._fetch(start, stop)
        return self._window[start - self._window_start : stop - self._window_start]

    def _fetch(self, start: int, stop: int) -> None:
        self.before_fetch()
        window_stop = self._window_start + len(self._window)
        is_in_order = self._window_start <= start <= window_stop + _LONGEST_GAP
        if self._window and is_in_order and not self._is_quick:
            start = min(start, window_stop)  # so that a cache gets the bytes in between
            most = _MOST_AHEAD // max(len(_running), 1)
            ahead = max(min((start - self._run_start) // 2, most), _LEAST_AHEAD)
        else:
            self._run_start = start
            ahead = _AFTER_SKIP
        self._window = b""  # or two windows would be in memory at once
        stop = min(stop + ahead, self._file.size)
        parts = itertools.pairwise([*range(start, stop, _REQUEST_BYTES), stop])
        self._window = b"".join(
            gather([functools.partial(self._file.read, *part) for part in parts])
        )
        self._window_start = start
