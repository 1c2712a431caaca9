"""`CachedReader`: a `Reader` that keeps what it reads, and asks the source only what it must.

A read finds the key's head, revalidates it unless its stamp is trusted, and takes the bytes from
the head or its pieces. What is missing is fetched and stored. A path, such as one on a slow network
disk, is cached through the two backends at the end of this file.
"""

import functools
import io
import math
import os
import time
from collections.abc import Iterator

from lazyres._os import files
from lazyres._runtime.sample import traffic
from lazyres._runtime.waits import waiting
from lazyres._storage.backend import (
    PAST_THE_END,
    Backend,
    ChangedError,
    Page,
    Part,
    RangesIgnored,
    Version,
    changed_error,
)
from lazyres._storage.cache.downloads import Download, downloads_in_progress, fetch_once
from lazyres._storage.cache.source import (
    CELL_SIZES,
    MAX_HEAD_DATA,
    CachedSource,
    Head,
    Piece,
    cell_size_for,
)
from lazyres._storage.file import LocalFile, ReopenableFile, is_same_file
from lazyres._storage.folder import FolderBackend, on_its_disk
from lazyres._storage.reader import Reader, is_rereading
from lazyres._storage.retry import parse_date
from lazyres._storage.urls import local_path

# Each label of 8 bytes would cost a request, and several times its size on disk. So a shorter
# range is widened to multiples of this.
_SHORTEST_RANGE = 256
# How far a web server's clock may be ahead of this machine's.
_CLOCK_SKEW_SECONDS = 60
# The resolution of the clock that stamps files, where their times are finer than seconds.
_TICK_SECONDS = 0.02
# A range is most likely in the size of cell that it would be stored in, so that size comes first.
_LOOKUP_ORDERS = {
    first: [first, *(size for size in CELL_SIZES if size != first)] for first in CELL_SIZES
}


class CachedReader(Reader):
    """A hit is no wait, so the sample keeps its turn. Equal misses share one download."""

    def __init__(self, backend: Backend, source: CachedSource) -> None:
        super().__init__(backend)
        self._source = source
        self._uncached = Reader(backend)
        self._is_disk = isinstance(backend, DiskBackend)
        #: The key and head of the last `stat`. A `File` reads that version again and again.
        self._last_stat: tuple[str, Head] | None = None

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes:
        request = (self._source.sharing_key, key, start, stop, version)
        # A download that ends just after the lookup has missed would be found in neither place.
        download: Download[bytes] | None = downloads_in_progress().get(request)
        head, version = self._find_head(key, version)
        if head is not None and is_rereading.get():
            head = self._forget(key, head, start, stop)
        if head is not None and self._is_valid(head, version):
            data = self._read_cached(key, head, start, stop)
            if data is not None:
                return data
        traffic.get().cache_misses += 1
        read_miss = functools.partial(self._read_miss, key, head, start, stop, version)
        with waiting():
            return fetch_once(request, read_miss, download)

    def peek(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes | None:
        head, version = self._find_head(key, version)
        if head is None or not self._is_valid(head, version):
            return None
        return self._read_cached(key, head, start, stop)

    def stat(self, key: str) -> Version:
        head = self._source.find_head(key)
        if head is None or not self._source.is_trusted(head):
            stat_miss = functools.partial(self._stat_miss, key, head)
            with waiting():
                head = fetch_once((self._source.sharing_key, key), stat_miss)
        self._last_stat = (key, head)
        return head.version

    def _list_as_told(self, prefix: str) -> Iterator[tuple[str, Version | None]]:
        """A listing that tells versions also revalidates the entries of its keys."""
        source = self._source
        stamp = source.stamp
        for key, version in super()._list_as_told(prefix):
            head = None if version is None else source.find_head(key, with_data=False)
            if version is not None and head is not None:
                is_due = head.can_revalidate and head.stamp not in source.trusted_stamps
                if is_due and self.backend.is_listed_as(head.version, version):
                    source.set_stamp(key, head, stamp)
            yield key, version

    def _find_head(self, key: str, version: Version | None) -> tuple[Head | None, Version | None]:
        """The key's head, and the wanted version as that head spells it."""
        last_stat = self._last_stat
        if version is not None and last_stat is not None:
            last_key, last_head = last_stat
            if key == last_key and version == last_head.version:
                return last_head, version
        head = self._source.find_head(key)
        if head is None or version is None:
            return head, version
        # A version from a listing lacks the time of change, which the head's has.
        if not version.changed and self.backend.is_listed_as(head.version, version):
            return head, head.version
        return head, version

    def _forget(self, key: str, head: Head, start: int, stop: int | None) -> Head | None:
        """Drop what is cached of a range, and give the head if that stays."""
        if head.data is not None:
            self._source.discard(key, head)
            return None
        start, stop, _ = slice(start, stop).indices(head.version.size)
        self._source.discard_range(key, start, stop)
        return head

    def _is_valid(self, head: Head, version: Version | None) -> bool:
        """Whether the head may serve a read of this version, or of the current one, as it is."""
        if version is None:
            return head.stamp in self._source.trusted_stamps
        if head.version != version:
            return False
        return head.can_revalidate or head.stamp in self._source.trusted_stamps

    def _read_cached(self, key: str, head: Head, start: int, stop: int | None) -> bytes | None:
        """The range from the head or its pieces. None unless all of it is cached."""
        if head.data is not None:
            traffic.get().cache_hits += 1
            return head.data[start:stop]
        cached = _CachedRange(self._source, key, head, start, stop)
        if not cached.is_complete():
            return None
        traffic.get().cache_hits += 1
        return cached.start_bytes.getvalue()  # which makes no copy

    def _read_miss(
        self, key: str, head: Head | None, start: int, stop: int | None, version: Version | None
    ) -> bytes:
        if head is not None and not self._is_valid(head, version):
            head = self._revalidate(key, head)
        if head is None and version is None and self._needs_head_first(start, stop):
            head = self._fetch_head(key)
        if head is not None and version in (None, head.version):
            try:
                return self._fill_gap(key, head, start, stop)
            except RangesIgnored:
                pass  # the whole object may still be had
            except ChangedError:
                if version is not None:
                    self._source.set_stamp(key, head, 0)  # so that the next worker revalidates
                    raise
                self._source.discard(key, head)
        return self._fetch(key, start, stop, version)

    def _stat_miss(self, key: str, head: Head | None) -> Head:
        current = self._revalidate(key, head)
        if current is None:
            return self._fetch_head(key)
        return current

    def _needs_head_first(self, start: int, stop: int | None) -> bool:
        """Whether a range can be cached only after a request for the object's size and version."""
        counts_from_end = start < 0 or (stop is not None and stop < 0)
        return counts_from_end or (self.backend.must_ask_version and not _is_whole(start, stop))

    def _revalidate(self, key: str, head: Head | None) -> Head | None:
        """The head if it is current, at the cost of a request unless its stamp is trusted."""
        if head is None or self._source.is_trusted(head):
            return head
        if head.can_revalidate:
            stamp = self._source.stamp
            traffic.get().requests += 1
            current = self._request(functools.partial(self.backend.confirm, key, head.version))
            if self._is_unchanged(key, head.version, current):
                self._source.set_stamp(key, head, stamp)
                return head._replace(stamp=stamp)
        self._source.discard(key, head)
        return None

    def _is_unchanged(self, key: str, cached: Version, current: Version) -> bool:
        if cached.size == current.size == 0:
            return True
        if self._is_disk:
            # A cached local file must match exactly, ctime included. Only an open file may
            # survive a new ctime, by comparing samples of its content.
            return cached == current
        return self.is_same(key, cached, current)

    def _fetch_head(self, key: str) -> Head:
        """Ask the source for the object's version, and store a head without data."""
        stamp = self._source.stamp
        asked_at = time.time()
        version = self._uncached.stat(key)
        head = Head.of(version, self._can_revalidate(key, version, asked_at), stamp)
        self._source.add_heads({key: head})
        # Another worker may have stored its head first. Pieces belong to a head, so use that one.
        stored = self._source.find_head(key)
        if stored is not None and stored.version == version and self._source.is_trusted(stored):
            return stored
        return head

    def _fill_gap(self, key: str, head: Head, start: int, stop: int | None) -> bytes:
        """The range, with all that lies between its cached start and end fetched in one request."""
        if head.data is not None:
            traffic.get().cache_hits += 1
            return head.data[start:stop]
        cached = _CachedRange(self._source, key, head, start, stop)
        if cached.is_complete():
            traffic.get().cache_hits += 1
            return cached.start_bytes.getvalue()
        cached.collect_end()
        if cached.is_complete():
            return cached.join(b"")
        return cached.join(self._fetch_range(key, head, cached.gap_start, cached.gap_stop))

    def _fetch_range(self, key: str, head: Head, start: int, stop: int) -> bytes:
        """Fetch and store a range of the head's version. A tiny range is widened first."""
        size = head.version.size
        first = start
        last = stop
        if stop - start < _SHORTEST_RANGE:
            first = start - start % _SHORTEST_RANGE
            last = min(math.ceil(stop / _SHORTEST_RANGE) * _SHORTEST_RANGE, size)
        # A server states its checksum only when it is asked for the whole object, with no range.
        is_whole = last - first == size
        data = self._uncached.read(key, first, None if is_whole else last, head.version)
        self._source.add_range(key, head, first, data)
        return data[start - first : stop - first]

    def _fetch(self, key: str, start: int, stop: int | None, version: Version | None) -> bytes:
        """Read from the source alone, and keep the bytes if their version is known."""
        stamp = self._source.stamp
        asked_at = time.time()
        if self.backend.must_ask_version and version is None:
            data, found = self._fetch_after_stat(key, start, stop)
        else:
            data, found, _ = self._uncached.read_part(key, start, stop, version)
        is_past_the_end = not data and not _is_whole(start, stop)
        if found is None or start < 0 or is_past_the_end:
            return data

        can_revalidate = self._can_revalidate(key, found, asked_at)
        if len(data) == found.size and found.size <= MAX_HEAD_DATA:
            self._source.add_object(key, Head.of(found, can_revalidate, stamp, data))
            return data
        head = Head.of(found, can_revalidate, stamp)
        if self._source.add_heads({key: head}):
            self._source.add_range(key, head, start, data)
        return data

    def _fetch_after_stat(
        self, key: str, start: int, stop: int | None
    ) -> tuple[bytes, Version | None]:
        """For a backend whose reads tell no version. Without a version the bytes are not cached."""
        if not _is_whole(start, stop) or not self._source.has_room():
            return self._uncached.read(key, start, stop), None
        try:
            before = self._uncached.stat(key)
        except OSError as error:
            if type(error) is not OSError:
                raise
            before = PAST_THE_END  # it has no known size, and may be readable all the same
        data = self._uncached.read(key)
        if len(data) != before.size or not before.tag:
            return data, Version(len(data), "")
        # If the object was replaced between the two requests, new bytes bear the old version. In
        # a head, that only makes the next job fetch them again. As pieces, they could be joined
        # with real old ones, so the version is asked for once more.
        if len(data) > MAX_HEAD_DATA and self._uncached.stat(key) != before:
            return data, None
        return data, before

    def _can_revalidate(self, key: str, version: Version, asked_at: float) -> bool:
        """False if the object could change and keep this version, as it can within a clock tick."""
        if self._is_disk:
            return not _was_changed_within_a_tick(version, asked_at)
        # The backend of a single file, whose key is "", waits for that tick to pass.
        return tells_content(version, asked_at) if key else bool(version.tag)


class _CachedRange:
    """One range: its cached start, its cached end after `collect_end`, and the gap between."""

    def __init__(
        self, source: CachedSource, key: str, head: Head, start: int, stop: int | None
    ) -> None:
        self._source = source
        self._key = key
        self._head = head
        self.gap_start, self.gap_stop, _ = slice(start, stop).indices(head.version.size)
        self._cell_sizes = _LOOKUP_ORDERS[cell_size_for(self.gap_stop - self.gap_start)]
        #: For each size of cell: the start and the pieces of the last cell that was looked up.
        self._last_cells: dict[int, tuple[int, list[Piece]]] = {}
        self.start_bytes = io.BytesIO()
        self._end_parts: list[memoryview] = []  # the last comes first

        while self.gap_start < self.gap_stop:
            found = self._load_piece_at(self.gap_start)
            if found is None:
                break
            piece_start, data = found
            part = data[self.gap_start - piece_start : self.gap_stop - piece_start]
            self.gap_start += self.start_bytes.write(part)

    def is_complete(self) -> bool:
        return self.gap_start >= self.gap_stop

    def collect_end(self) -> None:
        while self.gap_start < self.gap_stop:
            found = self._load_piece_at(self.gap_stop - 1)
            if found is None:
                return
            piece_start, data = found
            part = data[max(self.gap_start - piece_start, 0) : self.gap_stop - piece_start]
            self._end_parts.append(part)
            self.gap_stop -= len(part)

    def join(self, gap: bytes) -> bytes:
        """The whole range, given the bytes of the gap."""
        if self.start_bytes.tell() == 0 and not self._end_parts:
            return gap
        self.start_bytes.writelines([gap, *reversed(self._end_parts)])
        return self.start_bytes.getvalue()

    def _load_piece_at(self, position: int) -> tuple[int, memoryview] | None:
        """The start and the bytes of a piece that holds `position`."""
        for size in self._cell_sizes:
            cell_start = position - position % size
            last_start, pieces = self._last_cells.get(size, (-1, []))
            if last_start != cell_start:
                pieces = self._source.find_pieces(self._key, size, cell_start) or []
                self._last_cells[size] = (cell_start, pieces)
            for piece in pieces:
                if piece.start <= position < piece.stop:
                    data = self._source.load_piece(self._key, self._head, piece)
                    if data:
                        return piece.start, data
        return None


def _is_whole(start: int, stop: int | None) -> bool:
    return start == 0 and stop is None


def tells_content(version: Version, asked_at: float) -> bool:
    """False if a server's object could still change, and keep the version that it had then."""
    second = _second_in_tag(version)
    if second is not None:
        return not second - _CLOCK_SKEW_SECONDS < asked_at < second + 1
    return bool(version.tag)


def _second_in_tag(version: Version) -> int | None:
    """The time of change, if the tag is only that time in whole seconds.

    So it is when a server sends no ETag but Last-Modified, and in nginx's ETag, "TIME-SIZE" in hex.
    """
    is_date = version.tag == version.changed
    if not is_date and "-" not in version.tag:
        return None
    date = parse_date(version.changed)
    if date is None:
        return None
    second = int(date)
    return second if is_date or f"{second:x}-" in version.tag else None


def _was_changed_within_a_tick(version: Version, asked_at: float) -> bool:
    """Whether the disk's clock may not have ticked between a file's last change and the request."""
    nanoseconds = int(version.changed.split()[0])
    # A file system whose times are whole seconds may count in twos, as FAT does.
    tick = _TICK_SECONDS if nanoseconds % 10**9 else 2
    return abs(asked_at - nanoseconds / 1e9) < tick


class DiskBackend(Backend):
    """A path that is cached.

    `cp -p` and `tar` may give new content the old size, modification time and inode. So a version's
    `changed` starts with the ctime, which no program can set.
    """

    is_on_disk = True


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
            raise changed_error(self.name + key)
        return Part(data, found._replace(changed=before))

    def _change_time(self, key: str) -> str:
        try:
            return str(files.stat(self._root + key).st_ctime_ns)
        except OSError:  # the read then raises a better error
            return ""


class DiskFile(DiskBackend):
    def __init__(self, url: str) -> None:
        self.name = local_path(url)
        self.identity = os.path.realpath(self.name)
        with on_its_disk(self.name):
            self.inode = os.stat(self.name).st_ino
        self._file = ReopenableFile(functools.partial(LocalFile.at, self.name))

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        opened = self._file.get()  # the file stays open while this variable refers to it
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
