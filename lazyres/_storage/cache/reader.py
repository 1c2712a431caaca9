"""`CachedReader`: a `Reader` that keeps what it reads, and asks the source only what it must.

Backends for a path that is cached, such as one on a slow network disk.

`cp -p` and `tar` may give new content the old size, modification time and inode. So a version's
`changed` starts with the time of change, which no program can set.
"""

import functools
import io
import os
import time
from collections.abc import Iterator
from email.utils import mktime_tz, parsedate_tz
from typing import cast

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
    changed,
)
from lazyres._storage.cache.source import CELLS, Head, Piece, Source, cell_for
from lazyres._storage.file import ReopenableFile, is_same_file
from lazyres._storage.folder import FolderBackend, on_its_disk
from lazyres._storage.location import open_file
from lazyres._storage.reader import Reader
from lazyres._storage.urls import local_path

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


# A shorter range is widened to multiples of this. Each label of 8 bytes would otherwise cost a
# request, and several times its size on disk.
_SHORTEST = 256
_CLOCKS_DIFFER_SECONDS = 60


class CachedReader(Reader):
    """A hit is no wait, so the sample keeps its turn."""

    def __init__(self, backend: Backend, source: Source) -> None:
        super().__init__(backend)
        self._source, self._uncached = source, Reader(backend)
        self._is_disk = isinstance(backend, DiskBackend)
        self._must_ask = backend.must_ask_version
        #: The key and head of the last `stat`. A `File` reads that version again and again.
        self._last: tuple[str, Head] | None = None

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes:
        head, version = self._head(key, version)
        data = head and self._hit(key, head, start, stop, version)
        if data is not None:
            return data
        with waiting():
            return self._miss(key, head, start, stop, version)

    def peek(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes | None:
        head, version = self._head(key, version)
        return head and self._hit(key, head, start, stop, version)

    def stat(self, key: str) -> Version:
        head = self._confirmed(key, self._source.head(key)) or self._ask(key)
        self._last = key, head
        return head.version

    def list(self, prefix: str) -> Iterator[tuple[str, Version | None]]:
        """A listing that tells versions also confirms the entries of its keys."""
        source = self._source
        stamp = source.stamp()
        for key, version in self._uncached.list(prefix):
            if version and (head := source.head(key, with_data=False)):
                is_due = head.is_sure and head.stamp not in source.trusted
                if is_due and head.version[:2] == version[:2]:
                    source.restamp(key, head, stamp)
            yield key, version

    def _head(self, key: str, version: Version | None) -> tuple[Head | None, Version | None]:
        """The key's head, and the version as it has it: a listing's lacks the time of change."""
        if version and (last := self._last) and (key, version) == (last[0], last[1].version):
            return last[1], version
        head = self._source.head(key)
        if head and version and not version.changed and version[:2] == head.version[:2]:
            return head, head.version
        return head, version

    def _hit(
        self, key: str, head: Head, start: int, stop: int | None, version: Version | None
    ) -> bytes | None:
        if not self._may_use(head, version):
            return None
        return self._assemble(key, head, start, stop, may_fetch=False)

    def _may_use(self, head: Head, version: Version | None) -> bool:
        if version is None:
            return head.stamp in self._source.trusted
        return head.version == version and (head.is_sure or head.stamp in self._source.trusted)

    def _miss(
        self, key: str, head: Head | None, start: int, stop: int | None, version: Version | None
    ) -> bytes:
        if not (head and self._may_use(head, version)):
            head = self._confirmed(key, head)
        is_whole, needs_size = (start, stop) == (0, None), start < 0 or (stop or 0) < 0
        if not head and not version and (needs_size or (self._must_ask and not is_whole)):
            head = self._ask(key)
        if head and version in (None, head.version):
            try:
                return cast(bytes, self._assemble(key, head, start, stop, may_fetch=True))
            except RangesIgnored:
                pass  # the whole object may still be had
            except ChangedError:
                if version:
                    self._source.restamp(key, head, 0)  # so that the next worker asks anew
                    raise
                self._source.discard(key, head)
        return self._fetch(key, start, stop, version)

    def _confirmed(self, key: str, head: Head | None) -> Head | None:
        """The head if it is current, at the cost of a request if this job has not yet asked."""
        if head is None or self._source.is_trusted(head):
            return head
        if head.is_sure:
            stamp, old = self._source.stamp(), head.version
            traffic.get().requests += 1
            new = self._request(functools.partial(self.backend.confirm, key, old))
            # A file on a disk gets the benefit of the doubt only while it is open.
            is_same = old == new if self._is_disk else self.is_same(key, old, new)
            if is_same or old.size == new.size == 0:
                self._source.restamp(key, head, stamp)
                return head._replace(stamp=stamp)
        self._source.discard(key, head)
        return None

    def _ask(self, key: str) -> Head:
        stamp, asked = self._source.stamp(), time.time()
        version = self._uncached.stat(key)
        head = Head.of(version, self._is_sure(key, version, asked), stamp)
        self._source.add_head(key, head)
        kept = self._source.head(key)  # another worker's, perhaps, whose pieces all must share
        return kept if kept and kept.version == version and self._source.is_trusted(kept) else head

    def _fetch(self, key: str, start: int, stop: int | None, version: Version | None) -> bytes:
        """Read from the source alone, and keep the bytes if it is certain whose they are."""
        stamp, asked = self._source.stamp(), time.time()
        if self._must_ask and not version:
            data, found = self._fetch_asking(key, start, stop)
        else:
            data, found, _ = self._uncached.read_part(key, start, stop, version)
        if found and start >= 0 and (data or (start, stop) == (0, None)):
            whole = data if len(data) == found.size <= CELLS[-1] else None
            head = Head.of(found, self._is_sure(key, found, asked), stamp, whole)
            if whole is not None:
                self._source.add_object(key, head)
            elif self._source.add_head(key, head):
                self._source.add_range(key, head, start, data)
        return data

    def _fetch_asking(self, key: str, start: int, stop: int | None) -> tuple[bytes, Version | None]:
        if (start, stop) != (0, None) or not self._source.has_room():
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
        # If the object was replaced in between, new bytes bear the old version. That only makes
        # the next job fetch them again, unless they are pieces, which real old ones could join.
        is_mixed = len(data) > CELLS[-1] and self._uncached.stat(key) != before
        return data, None if is_mixed else before

    def _is_sure(self, key: str, version: Version, asked: float) -> bool:
        """False if the object could change, or has changed just now, and keep this version."""
        if self._is_disk:
            return not was_just_changed(version, asked)
        # Last-Modified counts whole seconds, and nginx makes its ETag of it. The backend of a
        # single file waits for that second to pass.
        may_be_time = key and (version.tag == version.changed or "-" in version.tag)
        if may_be_time and (date := parsedate_tz(version.changed)):
            second = mktime_tz(date)
            if version.tag == version.changed or f"{second:x}-" in version.tag:
                return not second - _CLOCKS_DIFFER_SECONDS < asked < second + 1
        return bool(version.tag)

    def _assemble(
        self, key: str, head: Head, start: int, stop: int | None, may_fetch: bool
    ) -> bytes | None:
        """The range from the head or its pieces. All that lies between those is one request."""
        if head.data is not None:
            traffic.get().cache_hits += 1
            return head.data[start:stop]
        start, stop, _ = slice(start, stop).indices(head.version.size)
        find, result = _Pieces(self._source, key, head, stop - start).find, io.BytesIO()
        while start < stop and (found := find(start)):
            start += result.write(found[1][start - found[0] : stop - found[0]])
        if start >= stop:
            traffic.get().cache_hits += 1
            return result.getvalue()  # which makes no copy
        if not may_fetch:
            return None
        end, ending = stop, []
        while start < end and (found := find(end - 1)):
            ending.append(found[1][max(start - found[0], 0) : end - found[0]])
            end -= len(ending[-1])
        missing = self._fetch_range(key, head, start, end) if start < end else b""
        if not result.tell() and not ending:
            return missing
        result.writelines([missing, *reversed(ending)])
        return result.getvalue()

    def _fetch_range(self, key: str, head: Head, start: int, stop: int) -> bytes:
        first, last, size = start, stop, head.version.size
        if stop - start < _SHORTEST:
            first, last = start - start % _SHORTEST, min(stop + -stop % _SHORTEST, size)
        is_whole = last - first == size  # only then does a server state its checksum
        data = self._uncached.read(key, first, None if is_whole else last, head.version)
        self._source.add_range(key, head, first, data)
        return data[start - first : stop - first]


class _Pieces:
    """Finds the pieces of one read, and looks into each cell once."""

    def __init__(self, source: Source, key: str, head: Head, length: int) -> None:
        self._source, self._key, self._head = source, key, head
        likeliest = cell_for(length)
        self._sizes = [likeliest, *(size for size in CELLS if size != likeliest)]
        self._cells: dict[int, tuple[int, list[Piece]]] = {}

    def find(self, position: int) -> tuple[int, memoryview] | None:
        """The start and the bytes of a piece that holds `position`."""
        for size in self._sizes:
            start, pieces = self._cells.get(size, (-1, []))
            if start != position - position % size:
                start = position - position % size
                pieces = self._source.pieces(self._key, size, start) or []
                self._cells[size] = start, pieces
            for piece in pieces:
                if piece.start <= position < piece.stop and (
                    data := self._source.load(self._key, self._head, piece)
                ):
                    return piece.start, data
        return None
