"""Ranges of a remote file, kept in memory for all its samples and openings in a process.

Reading many ranges of a remote file for the latency of one.

Recently used pieces of files, so that the samples which need one do not each fetch it.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from lazyres._runtime.scopes import current_process
from lazyres._runtime.waits import gather, waiting
from lazyres._storage.file import File

K = TypeVar("K", bound=Hashable)

#: The bytes that a process keeps of each kind, for all its files. They are apart so that data does
#: not push out metadata. A row of 36 x 2048 floats in h5py's automatic chunks needs 21 MB.
LIMITS = {"chunks": 64 << 20, "blocks": 64 << 20}
# What an entry costs beside its data.
_OVERHEAD = 512


class ChunkCache:
    """Holds bytes or arrays. Samples that want one of them at the same time load it once."""

    def __init__(self, limit: int) -> None:
        self._limit, self._bytes = limit, 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._loading: dict[Hashable, Future[dict[Any, Any]]] = {}

    def peek(self, owner: Hashable, key: Hashable) -> Any:
        """The piece, or None. It never blocks."""
        try:
            self._entries.move_to_end((owner, key))
        except KeyError:
            return None
        return self._entries.get((owner, key))

    def get(
        self, owner: Hashable, keys: Sequence[K], load: Callable[[list[K]], Sequence[Any]]
    ) -> list[Any]:
        """The owner's pieces. `load` gets the keys of those that nobody has or is loading."""
        mine: Future[dict[K, Any]] = Future()
        found: dict[K, Any] = {}
        loaders = {}
        try:
            for key in keys:
                loaders[key] = self._loading.setdefault((owner, key), mine)
                if (piece := self.peek(owner, key)) is not None:
                    found[key] = piece
            if absent := [key for key in loaders if loaders[key] is mine and key not in found]:
                self.put(owner, loaded := dict(zip(absent, load(absent), strict=True)))
                found |= loaded
        finally:
            for key in loaders:
                if loaders[key] is mine:
                    del self._loading[owner, key]
            # Never the error: it may be a cancellation, which is not the others'.
            mine.set_result(dict(found))
        # Only after its own load, so that two samples cannot wait for each other.
        for key in loaders.keys() - found.keys():
            if key in (theirs := loaders[key].result()):
                found[key] = theirs[key]
        if failed := [key for key in loaders if key not in found]:
            found.update(zip(failed, load(failed), strict=True))
        return [found[key] for key in keys]

    def put(self, owner: Hashable, pieces: dict[K, Any]) -> None:
        # The caller may hold h5py's lock, which the garbage collector may need while it has
        # interrupted the holder of this one.
        if pieces and self._lock.acquire(timeout=1):
            try:
                for key, piece in pieces.items():
                    if (cost := _cost(piece)) <= self._limit and (owner, key) not in self._entries:
                        self._entries[owner, key] = piece
                        self._bytes += cost
                while self._bytes > self._limit:
                    self._bytes -= _cost(self._entries.popitem(last=False)[1])
            finally:
                self._lock.release()


def _cost(piece: Any) -> int:
    return _OVERHEAD + (len(piece) if type(piece) is bytes else int(piece.nbytes))


def chunk_cache(kind: str = "chunks") -> ChunkCache:
    state, key = current_process().shared, (ChunkCache, kind)
    cache: ChunkCache = state.get(key) or state.setdefault(key, ChunkCache(LIMITS[kind]))
    return cache


_AT_ONCE = 64
# Neighbours share a request up to this size. Beyond it, several connections are faster than one.
_LARGEST_REQUEST = 8 << 20


def read_ranges(file: File, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
    """The bytes of each (start, stop). Ranges that touch or overlap share a request."""
    # Each range is looked up by itself: its neighbour in this batch may not be cached.
    hits = [file.peek(start, stop) for start, stop in ranges]
    missing = [span for span, hit in zip(ranges, hits, strict=True) if hit is None]
    fetched = iter(_fetch(file, missing) if missing else ())
    return [next(fetched) if hit is None else memoryview(hit) for hit in hits]


def _fetch(file: File, ranges: list[tuple[int, int]]) -> list[memoryview]:
    requests: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if requests and start <= requests[-1][1] and stop - requests[-1][0] <= _LARGEST_REQUEST:
            first, last = requests.pop()
            start, stop = first, max(last, stop)
        requests.append((start, stop))
    starts = [start for start, _ in requests]
    results = gather([functools.partial(file.read, *request) for request in requests], _AT_ONCE)
    parts = []
    for start, stop in ranges:
        position = bisect.bisect_right(starts, start) - 1
        while requests[position][1] < stop:  # overlapping ranges that were too large to merge
            position -= 1
        offset = starts[position]
        parts.append(memoryview(results[position])[start - offset : stop - offset])
    return parts


Range = tuple[int, int]

BLOCK_BYTES = 8 << 10
# Up to this size, `read_ranges` would take longer to plan a request than to receive it.
_SMALL = 1 << 20


class Blocks:
    """Metadata is fetched in aligned blocks, as it comes in small reads that lie close together.

    Data is fetched by its exact range. With `may_wait=False` a fetch shares no other's request.
    """

    def __init__(self, file: File) -> None:
        self._file, self.owner = file, file.content_key

    def peek(self, start: int, stop: int) -> bytes | None:
        """The range, if it is in memory. This never blocks."""
        cache, blocks, size = chunk_cache("blocks"), [], self._file.size
        for first in range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES):
            if (block := cache.peek(self.owner, (first, min(first + BLOCK_BYTES, size)))) is None:
                exact: bytes | None = chunk_cache().peek(self.owner, (start, stop))
                return exact
            blocks.append(block)
        return _cut(blocks, start, stop)

    def fetch_exact(self, ranges: Sequence[Range], may_wait: bool) -> list[bytes]:
        return self._fetch(chunk_cache(), ranges, [], may_wait)

    def fetch_blocks(self, ranges: Sequence[Range], ahead: int, may_wait: bool) -> list[bytes]:
        """If it takes a request, the blocks within `ahead` bytes of each start come along."""
        cache, covers = chunk_cache("blocks"), [self._covering(*span) for span in ranges]
        extra: list[Range] = []
        for (start, _), cover in zip(ranges, covers, strict=True):
            following = self._covering(cover[-1][1], min(start + ahead, self._file.size))
            extra += itertools.takewhile(lambda s: not cache.peek(self.owner, s), following)
        blocks = iter(self._fetch(cache, [*itertools.chain(*covers)], extra, may_wait))
        return [
            _cut([next(blocks) for _ in cover], *span)
            for span, cover in zip(ranges, covers, strict=True)
        ]

    def _covering(self, start: int, stop: int) -> list[Range]:
        starts = range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES) if start < stop else ()
        return [(first, min(first + BLOCK_BYTES, self._file.size)) for first in starts]

    def _fetch(
        self, cache: ChunkCache, needed: Sequence[Range], extra: list[Range], may_wait: bool
    ) -> list[bytes]:
        found = {span: piece for span in needed if (piece := cache.peek(self.owner, span))}
        # A hit in the disk cache is no wait.
        new = {s: piece for s in needed if s not in found and (piece := self._file.peek(*s))}
        if absent := [span for span in needed if span not in found and span not in new]:
            absent = list(dict.fromkeys(absent + extra))
            if may_wait:
                with waiting():
                    pieces = cache.get(self.owner, absent, self._load)
                found.update(zip(absent, pieces, strict=True))
            else:
                new.update(zip(absent, self._load(absent), strict=True))
        cache.put(self.owner, new)
        found |= new
        return [found[span] for span in needed]

    def _load(self, ranges: list[Range]) -> list[bytes]:
        first, last = ranges[0][0], ranges[-1][1]
        is_one_run = all(one[1] == other[0] for one, other in itertools.pairwise(ranges))
        if len(ranges) == 1 or (is_one_run and last - first <= _SMALL):
            data = self._file.read(first, last)
            return [data[start - first : stop - first] for start, stop in ranges]
        # Copies, since a view would keep all that shared its request.
        return [*map(bytes, read_ranges(self._file, ranges))]


def _cut(blocks: list[bytes], start: int, stop: int) -> bytes:
    first = start % BLOCK_BYTES
    return b"".join(blocks)[first : first + stop - start]
