"""Keeping cached reads within the sizes that fields state, with no lock and no running total.

Each source has a size, which its log tells. A budget covers the sources of a *similar* size: more
than half its own, and less than twice. It neither counts nor evicts any other. So a small cache
lives beside a large one, thousands of fields share one size even if theirs differ a little, and
all sizes together take less than 1 + 1/2 + 1/4 + ... times the largest.

A process first *claims* room: it states what it may write, as the length of a file of its own.
Then it adds up the claims and the sources, and withdraws if that is too much. Of two processes
that race for the last room, at least one thus sees the other's claim. A claim is a share of the
size, so filling a cache takes about as many scans of the folder for any number of sources.
"""

import contextlib
import math
import os
import re
import threading
import time
from typing import NamedTuple

from lazyres._os.files import open_descriptor
from lazyres._runtime.scopes import ManagedValue, current_process, process_local
from lazyres._storage.cache.jobs import PROCESS_NAME, JobLog, is_running, this_process
from lazyres._storage.cache.usage import BLOCK, SourceFiles, measure_sources, size_on_disk

_CLAIM_NAME = re.compile(rf"({PROCESS_NAME})\.(\d+)\.claim")
# Some disks give a file real space for its whole length, so a claim's length counts in KiB.
_CLAIM_UNIT = 1024
# Other machines take a claim's process for dead after an hour, so it is renewed well before.
_CLAIM_SECONDS = 60
# A job may end and free its room at any time, so a full folder is scanned again this soon.
_FULL_SECONDS = 0.1
# The lock's holder may be collecting garbage that needs h5py's lock, which a thread that reads for
# h5py holds. So that thread gives up after this long, and its entry is not cached.
_LOCK_SECONDS = 10
# From this many sources on, a scan takes about a millisecond, and is worth avoiding.
_MANY_SOURCES = 64


class _Source(NamedTuple):
    files: SourceFiles
    log: JobLog
    #: The `cache` size that it counts towards. 0 if its log tells none.
    size: int
    is_in_this_job: bool


class DiskBudget:
    """What one process may write to a folder, for fields of similar `cache` sizes. Thread-safe."""

    def __init__(self, folder: str, size: int) -> None:
        self._folder = folder
        self._size = size
        self._process = this_process()
        self._claim_path: str | None = None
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
        #: What the last scan found, by path.
        self._sources: dict[str, _Source] = {}
        #: The bytes that this process has written so far.
        self._written = 0
        self._next_claim = 0

        # A dataset may open and close a field for each sample, so the claim outlasts its fields.
        process = current_process()
        process.end_at_exit()
        self._release_at_exit = ManagedValue(None, self._release, process)

    def raise_size(self, size: int) -> None:
        self._size = max(self._size, size)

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
            self._written += count
            self._writing.append(count)
            return True
        finally:
            self._lock.release()

    def finish_write(self, count: int) -> None:
        self._writing.remove(count)
        # The bytes are now both in a file and in the claim. If the claim is too small for another
        # such write, this process may stay idle, and others would count them twice meanwhile.
        if self._unused_claim < count:
            self._release()

    def _release(self) -> None:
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

    def claims(self) -> list[int]:
        """The bytes of each claim for a similar size. Those of dead processes are removed."""
        claims = []
        for name in os.listdir(self._folder):
            if not name.endswith(".claim"):
                continue
            path = os.path.join(self._folder, name)
            found = _CLAIM_NAME.fullmatch(name)
            with contextlib.suppress(FileNotFoundError, PermissionError):  # it is being removed
                status = os.lstat(path)
                if found is None or not is_running(found[1], status.st_mtime):
                    os.unlink(path)
                elif _are_similar(int(found[2]), self._size):
                    claims.append(status.st_size * _CLAIM_UNIT)
        return claims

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
        claim = max(count, self._next_claim)
        self._write_claim(claim)

        # Bytes may move from a claim to a file during the scan. With claims first they are counted
        # twice, where the other order would miss them.
        claims = self.claims()
        stored, sources = self._scan()
        # The claims include the new one, but to this process it is room.
        room = self._room(stored, sources) - sum(claims) + claim
        of_other_jobs = [source for source in sources if not source.is_in_this_job]
        self._next_claim = self._claim_size(room + _disk_bytes(of_other_jobs), len(claims))
        if room < claim:
            room += _evict(of_other_jobs, needed=count - room, wanted=claim - room)
        self._free_at_scan = room
        self._is_full = room < count
        if room < claim:
            claim = 0 if self._is_full else max(count, room // 32)
            self._write_claim(claim)
        self._unused_claim = claim

        now = time.monotonic()
        if self._is_full:
            # The scans of a full folder may take 1% of the time at most.
            self._next_scan = now + _FULL_SECONDS + 100 * (now - started)
        else:
            self._next_scan = now + _CLAIM_SECONDS

    def _room(self, stored: int, sources: list[_Source]) -> int:
        """The job's largest similar size bounds the space, and this size all the rest in it."""
        largest = max((source.size for source in sources if source.is_in_this_job), default=0)
        if largest <= self._size:
            return _limit(self._size) - stored
        rest = stored - _disk_bytes([source for source in sources if source.size == largest])
        return min(_limit(largest) - stored, _limit(self._size) - rest)

    def _claim_size(self, available: int, writers: int) -> int:
        """Larger claims save scans, but near the limit they keep room from the other writers."""
        if len(self._sources) < _MANY_SOURCES:
            return min(self._size // 256, available // 32)
        # Old entries may be evicted for a claim, so a process that writes little claims little.
        wanted = max(self._size // 256, self._written)
        return min(wanted, self._size // 32, available // (4 * max(writers, 1)))

    def _write_claim(self, count: int) -> None:
        """Claim the writes in progress, and `count` bytes more."""
        total = sum(self._writing) + count
        old_path = self._claim_path
        new_path = None
        if total > 0:
            new_path = os.path.join(self._folder, f"{self._process}.{self._size}.claim")
            descriptor = open_descriptor(new_path, os.O_WRONLY | os.O_CREAT)
            try:
                os.ftruncate(descriptor, math.ceil(total / _CLAIM_UNIT))
            finally:
                os.close(descriptor)
        self._claim_path = new_path
        if old_path is not None and old_path != new_path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(old_path)

    def _scan(self) -> tuple[int, list[_Source]]:
        """Return the bytes on disk that count towards this budget, and their sources."""
        measured = measure_sources(self._folder)
        self._sources = {files.path: self._with_log(files) for files in measured}
        found = self._sources.values()
        counted = [source for source in found if _are_similar(source.size, self._size)]

        # An older release stated no sizes. What it has left may be a much larger cache.
        unsized = [source for source in found if source.size == 0]
        if _disk_bytes(unsized) < 2 * self._size:
            counted += unsized

        # The folder's own blocks hold the names of other sizes' sources too.
        folder_bytes = size_on_disk(os.stat(self._folder)) * (len(counted) + 1) // (len(found) + 1)
        return _disk_bytes(counted) + folder_bytes, counted

    def _with_log(self, files: SourceFiles) -> _Source:
        """Reading the logs would be most of a scan, so an unchanged one is not read again."""
        known = self._sources.get(files.path)
        if known is not None and known.files.log_time_and_length == files.log_time_and_length:
            return _Source(files, known.log, known.size, known.is_in_this_job)
        log = JobLog.read(f"{files.path}.jobs")
        return _Source(files, log, log.counted_size(), log.size_in_this_job() > 0)


def _limit(size: int) -> int:
    # Data of exactly the size must fit with its headers and its index, which take up to 3%. The
    # manual promises at most 5% more than the size, which also covers two partly used blocks.
    return min(size * 103 // 100, size * 105 // 100 - 2 * BLOCK)


def budget_of(folder: str, size: int) -> DiskBudget:
    """Thousands of fields may each compute a size. They share a budget, with the largest."""
    budget = _budget_for_sizes_from(folder, 1 << (size.bit_length() - 1))
    budget.raise_size(size)
    return budget


@process_local
def _budget_for_sizes_from(folder: str, power_of_two: int) -> DiskBudget:
    return DiskBudget(folder, power_of_two)


def _are_similar(size: int, other: int) -> bool:
    return size < 2 * other and other < 2 * size


def _disk_bytes(sources: list[_Source]) -> int:
    return sum(source.files.disk_bytes for source in sources)


def _evict(sources: list[_Source], needed: int, wanted: int) -> int:
    """Free up to `wanted` bytes of sources that no job uses, oldest first, and return how many.

    Nothing is removed unless that frees the `needed` bytes.
    """
    idle = []
    idle_bytes = 0
    for source in sorted(sources, key=lambda source: source.log.last_used):
        if idle_bytes >= wanted:
            break
        if not source.log.is_in_use():
            idle.append(source.files)
            idle_bytes += source.files.disk_bytes
    if idle_bytes < needed:
        return 0

    freed = 0
    for files in idle:
        freed += files.free(wanted - freed)
    return freed
