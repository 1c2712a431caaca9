"""Keeping the folder of cached reads within a size, with no lock and no running total.

A process first *claims* room: it states what it may write, as the length of a file of its own.
Then it adds up all claims and all other files, and withdraws if that is too much. Of two processes
that race for the last room, at least one thus sees the other's claim. A claim is a little larger
than one entry needs, so that most entries are written without scanning the folder.
"""

import contextlib
import math
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator

from lazyres._os.files import disk_space, open_descriptor, remove
from lazyres._runtime.scopes import process_local
from lazyres._storage.cache.jobs import PROCESS_NAME, JobLog, is_running, this_process

BLOCK = 4096
_CLAIM_NAME = re.compile(rf"({PROCESS_NAME})\.\d+\.claim")
# Some disks give a file real space for its whole length, so a claim's length counts in KiB.
_CLAIM_UNIT = 1024
# Other machines take a claim's process for dead after an hour, so it is renewed well before.
_CLAIM_SECONDS = 60
# A job may end and free its room at any time, so a full folder is scanned again this soon.
_FULL_SECONDS = 0.1
# The lock's holder may be collecting garbage that needs h5py's lock, which a thread that reads for
# h5py holds. So that thread gives up after this long, and its entry is not cached.
_LOCK_SECONDS = 10


class DiskBudget:
    """What one process may write to a folder, for all fields of one `cache` size. Thread-safe."""

    def __init__(self, folder: str, size: int) -> None:
        self._folder = folder
        self._claim_path = os.path.join(folder, f"{this_process()}.{size}.claim")
        # Data of exactly `size` must fit with its headers and its index, which take up to 3%. The
        # manual promises at most 5% more than `size`, which also covers two partly used blocks.
        self._limit = min(size * 103 // 100, size * 105 // 100 - 2 * BLOCK)
        self._lock = threading.Lock()
        #: The lengths of the writes in progress.
        self._writing: list[int] = []
        #: The bytes of this process's claim that no write has taken yet.
        self._unused_claim = 0
        #: The bytes that were free in the folder at the last scan.
        self._free_at_scan = 0
        self._is_full = False
        #: When the folder must be scanned again, by `time.monotonic`. 0 before the first scan.
        self._next_scan = 0.0

    def take(self, count: int) -> bool:
        """Whether `count` bytes may be written. If so, call `finish_write` afterwards."""
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return False
        try:
            if self._needs_new_claim(count):
                self._renew_claim(count)
            if count > self._unused_claim:
                return False
            self._unused_claim -= count
            self._writing.append(count)
            return True
        finally:
            self._lock.release()

    def finish_write(self, count: int) -> None:
        self._writing.remove(count)
        # The bytes are now both in a file and in the claim. If the claim is too small for another
        # such write, this process may stay idle, and others would count them twice meanwhile.
        if self._unused_claim < count:
            self.release()

    def release(self) -> None:
        """Give back the room that is not being written to, unless a thread is taking some."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._unused_claim = 0
            with contextlib.suppress(OSError):
                self._write_claim(0)
        finally:
            self._lock.release()

    def scan_again(self) -> None:
        """Have the next `take` scan the folder, since this process has freed room there."""
        self._next_scan = 0.0

    def claimed_bytes(self, remove_dead: bool = False) -> int:
        """The sum of all processes' claims, optionally after removing those of dead processes."""
        total = 0
        for name, status in _files(self._folder, claims=True):
            found = _CLAIM_NAME.fullmatch(name)
            if found is None or (remove_dead and not is_running(found[1], status.st_mtime)):
                with contextlib.suppress(OSError):  # another process is removing it
                    os.unlink(os.path.join(self._folder, name))
            else:
                total += status.st_size * _CLAIM_UNIT
        return total

    def _needs_new_claim(self, count: int) -> bool:
        if time.monotonic() > self._next_scan:
            return True
        if count <= self._unused_claim:
            return False
        # In a full folder, only a write that fits into what was left is worth a scan.
        return not self._is_full or count <= self._free_at_scan

    def _renew_claim(self, count: int) -> None:
        """Claim `count` bytes and some more, or as much of that as the folder has room for."""
        started = time.monotonic()
        self._unused_claim = 0
        # Many workers hold claims at once, so each takes only a small share of what is free.
        claim = max(count, min(self._limit // 256, self._free_at_scan // 32))
        self._write_claim(claim)

        # A scan counts the new claim as taken, but to this process it is room.
        room = self._free_bytes(remove_dead=not self._next_scan) + claim
        if room < count:
            room = self._evict_idle_sources(count - claim) + claim
        self._free_at_scan = room
        self._is_full = room < count
        if room < claim:
            claim = 0 if self._is_full else count
            self._write_claim(claim)
        self._unused_claim = claim

        now = time.monotonic()
        if self._is_full:
            # The scans of a full folder may take 1% of the time at most.
            self._next_scan = now + _FULL_SECONDS + 100 * (now - started)
        else:
            self._next_scan = now + _CLAIM_SECONDS

    def _write_claim(self, count: int) -> None:
        """Claim the writes in progress, and `count` bytes more."""
        total = sum(self._writing) + count
        if total == 0:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._claim_path)
            return
        descriptor = open_descriptor(self._claim_path, os.O_WRONLY | os.O_CREAT)
        try:
            os.ftruncate(descriptor, math.ceil(total / _CLAIM_UNIT))
        finally:
            os.close(descriptor)

    def _free_bytes(self, remove_dead: bool) -> int:
        # Bytes may move from a claim to a file during the scan. With claims first they are counted
        # twice, where the other order would miss them.
        claimed = self.claimed_bytes(remove_dead)
        stored = source_sizes(self._folder).total()
        return self._limit - claimed - stored - _size_on_disk(os.stat(self._folder))

    def _evict_idle_sources(self, needed: int) -> int:
        """Remove sources that no job uses, oldest first, and return the bytes that are then free.

        Nothing is removed unless that leaves `needed` bytes free.
        """
        free = self._free_bytes(remove_dead=True)
        sizes = source_sizes(self._folder)
        last_used: dict[str, float] = {}
        for source in sorted(sizes):
            log = JobLog.read(os.path.join(self._folder, f"{source}.jobs"))
            if not log.is_in_use():
                last_used[source] = log.last_used
        idle_bytes = sum(sizes[source] for source in last_used)
        if free >= needed or free + idle_bytes < needed:
            return free

        for source in sorted(last_used, key=last_used.__getitem__):
            if free >= needed:
                break
            remove_source(self._folder, source)
            free += sizes[source]
        return self._free_bytes(remove_dead=False)


@process_local
def budget_of(folder: str, size: int) -> DiskBudget:
    return DiskBudget(folder, size)


def source_sizes(folder: str) -> Counter[str]:
    """The disk space that each source takes, by the stem that its files' names share."""
    sizes: Counter[str] = Counter()
    for name, status in _files(folder, claims=False):
        sizes[name.partition(".")[0]] += _size_on_disk(status)
    return sizes


def remove_source(folder: str, source: str) -> None:
    names = [name for name in _names(folder) if name.partition(".")[0] == source]
    # ".data" sorts before ".index", so a job that finds the index gone never reopens the old data.
    for name in sorted(names):
        with (
            contextlib.suppress(FileNotFoundError),
            open(os.path.join(folder, name), "rb+", opener=open_descriptor) as file,
        ):
            remove(file.name)
            file.truncate(0)  # or its space would stay taken while any process has it open


def _names(folder: str) -> list[str]:
    # On Windows, `remove` gives this suffix to a file that another process still has open.
    return [name for name in os.listdir(folder) if not name.endswith(".removed")]


def _files(folder: str, claims: bool) -> Iterator[tuple[str, os.stat_result]]:
    """The name and status of each claim, or else of each other file."""
    for name in _names(folder):
        if name.endswith(".claim") == claims:
            with contextlib.suppress(FileNotFoundError):
                yield name, os.lstat(os.path.join(folder, name))


def _size_on_disk(status: os.stat_result) -> int:
    # Some file systems report blocks late, and an index's holes get filled. So the length counts.
    length_in_blocks = math.ceil(status.st_size / BLOCK)
    return max(length_in_blocks * BLOCK, disk_space(status))
