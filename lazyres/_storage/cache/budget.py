"""Keeping the folder of cached reads within a size, with no lock and no running total.

A process first *claims* room: it states what it may write, as the length of a file of its own.
Then it adds up all claims and all other files, and withdraws if that is too much. Of two processes
that race for the last room, at least one thus sees the other's claim. A claim is a little larger
than one entry needs, so that most entries are written without a look at the folder.
"""

import contextlib
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator

from lazyres._os.files import disk_space, open_descriptor, remove
from lazyres._runtime.scopes import current_process
from lazyres._storage.cache.jobs import Marks, is_running, this_process

BLOCK = 4096
_CLAIM_UNIT = 1024  # bytes for each of a claim file, which would take real space on some disks
_CLAIM = re.compile(r"(\w+-\d+-\d+)\.\d+\.claim")
# Well within the time after which other machines take a claim's process for dead.
_CLAIM_SECONDS = 60
_FULL_SECONDS, _LOCK_SECONDS = 0.1, 10


class Budget:
    """One process's account with a folder, for fields of one `cache` size. Thread-safe."""

    def __init__(self, folder: str, size: int) -> None:
        self._folder, self._path = folder, os.path.join(folder, f"{this_process()}.{size}.claim")
        # Entries have headers and an index, so data of exactly `size` needs a little more. The
        # blocks are for the folder above, and for a file's last block, which is rarely full.
        self._limit = min(size * 103 // 100, size * 105 // 100 - 2 * BLOCK)
        self._lock = threading.Lock()
        #: The claim is at least the sum of these: what is being written, and what still may be.
        self._writing: list[int] = []
        self._left = 0
        #: What was free at the last look. It holds, and so does `_left`, until `_expires`.
        self._room, self._expires = 0, 0.0
        self._is_full = False

    @classmethod
    def of(cls, folder: str, size: int) -> "Budget":
        shared, key = current_process().shared, (__name__, folder, size)
        budget: Budget = shared.get(key) or shared.setdefault(key, cls(folder, size))
        return budget

    def take(self, count: int) -> bool:
        """Whether `count` bytes may be written. If so, call `written` afterwards."""
        # Not for ever: the holder may be collecting garbage that needs h5py's lock, which this
        # thread holds while it reads for h5py.
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return False
        try:
            may_get_more = not self._is_full or count <= self._room
            if time.monotonic() > self._expires or (count > self._left and may_get_more):
                self._renew(count)
            if count > self._left:
                return False
            self._left -= count
            self._writing.append(count)
            return True
        finally:
            self._lock.release()

    def written(self, count: int) -> None:
        self._writing.remove(count)
        if self._left < count:  # or others would count these bytes twice while this process idles
            self.release()

    def release(self) -> None:
        """Give back the room that is not being written to, unless a thread is taking some."""
        if self._lock.acquire(blocking=False):
            try:
                self._left = 0
                with contextlib.suppress(OSError):
                    self._claim(0)
            finally:
                self._lock.release()

    def look_again(self) -> None:
        """This process has freed room, which the next entry should find."""
        self._expires = 0.0

    def claimed(self, by_running_only: bool = False) -> int:
        """The sum of all claims. Looking for those of dead processes also removes them."""
        total = 0
        for name, status in _files(self._folder, claims=True):
            found = _CLAIM.fullmatch(name)
            if found and (not by_running_only or is_running(found[1], status.st_mtime)):
                total += status.st_size * _CLAIM_UNIT
            else:
                with contextlib.suppress(OSError):  # another process is removing it
                    os.unlink(os.path.join(self._folder, name))
        return total

    def _renew(self, count: int) -> None:
        started, self._left = time.monotonic(), 0
        wanted = max(count, min(self._limit // 256, self._room // 32))
        self._claim(wanted)
        room = self._free(by_running_only=not self._expires) + wanted
        if room < count:
            room = self._make_room(count - wanted) + wanted
        self._is_full, self._room = room < count, room
        if room < wanted:
            wanted = 0 if self._is_full else count
            self._claim(wanted)
        self._left, now = wanted, time.monotonic()
        # A full cache is looked at again soon, since a job may end, but for 1% of the time at most.
        pause = _FULL_SECONDS + 100 * (now - started)
        self._expires = now + (pause if self._is_full else _CLAIM_SECONDS)

    def _claim(self, count: int) -> None:
        if not (total := sum(self._writing) + count):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
            return
        descriptor = open_descriptor(self._path, os.O_WRONLY | os.O_CREAT)
        try:
            os.ftruncate(descriptor, -(-total // _CLAIM_UNIT))
        finally:
            os.close(descriptor)

    def _free(self, by_running_only: bool) -> int:
        # Claims first. Bytes that move from a claim to a file meanwhile are then counted twice,
        # where the other order would miss them.
        taken = self.claimed(by_running_only) + source_sizes(self._folder).total()
        return self._limit - taken - _on_disk(os.stat(self._folder))

    def _make_room(self, needed: int) -> int:
        """Remove idle sources, oldest first, if that frees `needed` bytes. Gives what is free."""
        free, idle = self._free(by_running_only=True), []
        for source, size in source_sizes(self._folder).items():
            marks = Marks.read(os.path.join(self._folder, f"{source}.jobs"))
            if not marks.is_in_use():
                idle.append((marks.used, source, size))
        if free + sum(size for _, _, size in idle) < needed or free >= needed:
            return free
        for _, source, size in sorted(idle):
            if free < needed:
                remove_source(self._folder, source)
                free += size
        return self._free(by_running_only=False)


def source_sizes(folder: str) -> Counter[str]:
    """The disk space that each source takes, by the start of its files' names."""
    sizes: Counter[str] = Counter()
    for name, status in _files(folder, claims=False):
        sizes[name.partition(".")[0]] += _on_disk(status)
    return sizes


def remove_source(folder: str, source: str) -> None:
    # In this order, a job that finds the index gone never reopens the old data.
    for name in sorted(name for name in _names(folder) if name.partition(".")[0] == source):
        with (
            contextlib.suppress(FileNotFoundError),
            open(os.path.join(folder, name), "rb+", opener=open_descriptor) as file,
        ):
            remove(file.name)
            file.truncate(0)  # or its space would stay taken while any process has it open


def _names(folder: str) -> list[str]:
    return [name for name in os.listdir(folder) if not name.endswith(".removed")]  # see `remove`


def _files(folder: str, claims: bool) -> Iterator[tuple[str, os.stat_result]]:
    for name in _names(folder):
        if name.endswith(".claim") == claims:
            with contextlib.suppress(FileNotFoundError):
                yield name, os.lstat(os.path.join(folder, name))


def _on_disk(status: os.stat_result) -> int:
    # The length counts too: some file systems report blocks late, and holes get filled.
    return max(-(-status.st_size // BLOCK) * BLOCK, disk_space(status))
