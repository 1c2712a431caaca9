"""Ranges of remote files: fetching many for the latency of one, and keeping them in memory."""

from __future__ import annotations

import bisect
import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from lazyres._runtime.scopes import process_local
from lazyres._runtime.waits import gather, waiting
from lazyres._storage.file import File

K = TypeVar("K", bound=Hashable)

#: The start and the stop of some bytes in a file.
Range: TypeAlias = tuple[int, int]
#: Bytes or a NumPy array. Only the owner of a cached chunk knows which.
Chunk: TypeAlias = Any

#: Metadata is fetched in aligned blocks of this size.
BLOCK_BYTES = 8 << 10
# What a process keeps of data, and again of metadata, for all its files. A row of 36 x 2048 floats
# in h5py's automatic chunks needs 21 MB.
_CACHE_BYTES = 64 << 20
# The memory that a cache's entry takes beside its data.
_ENTRY_BYTES = 512
_REQUESTS_AT_ONCE = 64
# Neighbours share a request up to this size. Beyond it, several connections are faster than one.
_LARGEST_REQUEST = 8 << 20
# Up to this size, `read_ranges` would take longer to plan a request than to receive it.
_UNPLANNED_BYTES = 1 << 20


class Blocks:
    """One file's ranges in memory, which all its samples and openings in a process share.

    Metadata is fetched in aligned blocks, as it comes in small reads that lie close together. Data
    is fetched by its exact range. With `may_wait=False` a fetch does not wait for another sample's
    request of the same range, but makes its own.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        self.owner = file.content_key

    def peek(self, start: int, stop: int) -> bytes | None:
        """The range, if it is in memory. This never blocks."""
        # HDF5 calls this for each of its reads, so it does without the list of `_covering`.
        cache = block_cache()
        size = self._file.size
        blocks = []
        for first in range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES):
            block = cache.peek(self.owner, (first, min(first + BLOCK_BYTES, size)))
            if block is None:
                exact: bytes | None = chunk_cache().peek(self.owner, (start, stop))
                return exact
            blocks.append(block)
        return _cut(blocks, start, stop)

    def fetch_exact(self, ranges: Sequence[Range], may_wait: bool) -> list[bytes]:
        return self._fetch(chunk_cache(), ranges, [], may_wait)

    def fetch_blocks(self, ranges: Sequence[Range], ahead: int, may_wait: bool) -> list[bytes]:
        """Fetch ranges of metadata. A request also brings `ahead` bytes from each range's start."""
        cache = block_cache()
        covers = [self._covering(start, stop) for start, stop in ranges]
        needed: list[Range] = []
        extra: list[Range] = []
        for (start, _), cover in zip(ranges, covers, strict=True):
            needed += cover
            _, end_of_cover = cover[-1]
            for span in self._covering(end_of_cover, min(start + ahead, self._file.size)):
                if cache.peek(self.owner, span):
                    break
                extra.append(span)

        fetched = iter(self._fetch(cache, needed, extra, may_wait))
        results = []
        for (start, stop), cover in zip(ranges, covers, strict=True):
            blocks = [next(fetched) for _ in cover]
            results.append(_cut(blocks, start, stop))
        return results

    def _covering(self, start: int, stop: int) -> list[Range]:
        """The aligned blocks that hold a range."""
        if start >= stop:
            return []
        starts = range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES)
        return [(first, min(first + BLOCK_BYTES, self._file.size)) for first in starts]

    def _fetch(
        self, cache: ChunkCache, needed: Sequence[Range], extra: list[Range], may_wait: bool
    ) -> list[bytes]:
        """Give the needed ranges. If any takes a request, the extra ones are cached too."""
        found: dict[Range, bytes] = {}
        not_in_memory: dict[Range, bytes] = {}
        absent = []
        for span in needed:
            data = cache.peek(self.owner, span)
            if data:
                found[span] = data
                continue
            data = self._file.peek(*span)  # a hit in the disk cache is no wait
            if data:
                not_in_memory[span] = data
            else:
                absent.append(span)

        if absent:
            absent = list(dict.fromkeys(absent + extra))  # each range once
            if may_wait:
                with waiting():
                    fetched = cache.get(self.owner, absent, self._load)
                found.update(zip(absent, fetched, strict=True))
            else:
                not_in_memory.update(zip(absent, self._load(absent), strict=True))
        cache.put(self.owner, not_in_memory)
        found |= not_in_memory
        return [found[span] for span in needed]

    def _load(self, ranges: list[Range]) -> list[bytes]:
        first, _ = ranges[0]
        _, last = ranges[-1]
        is_contiguous = all(stop == start for (_, stop), (start, _) in itertools.pairwise(ranges))
        if len(ranges) == 1 or (is_contiguous and last - first <= _UNPLANNED_BYTES):
            data = self._file.read(first, last)
            return [data[start - first : stop - first] for start, stop in ranges]
        # A view would keep all the bytes of its request in memory, so each range is copied.
        return [bytes(view) for view in read_ranges(self._file, ranges)]


def _cut(blocks: list[bytes], start: int, stop: int) -> bytes:
    """Take a range out of the blocks that cover it."""
    offset = start % BLOCK_BYTES
    return b"".join(blocks)[offset : offset + stop - start]


def read_ranges(file: File, ranges: Sequence[Range]) -> list[memoryview]:
    """Read the ranges side by side. Those that touch or overlap share a request."""
    # Each range is looked up by itself: its neighbour in this batch may not be cached.
    hits = [file.peek(start, stop) for start, stop in ranges]
    missing = [span for span, hit in zip(ranges, hits, strict=True) if hit is None]
    fetched = iter(_fetch_merged(file, missing) if missing else ())
    return [next(fetched) if hit is None else memoryview(hit) for hit in hits]


def _fetch_merged(file: File, ranges: list[Range]) -> list[memoryview]:
    # The bounds of the requests, sorted by their starts.
    starts: list[int] = []
    stops: list[int] = []
    for start, stop in sorted(ranges):
        if starts and start <= stops[-1] and stop - starts[-1] <= _LARGEST_REQUEST:
            stops[-1] = max(stops[-1], stop)
        else:
            starts.append(start)
            stops.append(stop)
    reads = [functools.partial(file.read, *request) for request in zip(starts, stops, strict=True)]
    bodies = gather(reads, _REQUESTS_AT_ONCE)

    views = []
    for start, stop in ranges:
        request = bisect.bisect_right(starts, start) - 1
        while stops[request] < stop:  # overlapping ranges that were too large to merge
            request -= 1
        offset = starts[request]
        views.append(memoryview(bodies[request])[start - offset : stop - offset])
    return views


class ChunkCache:
    """The most recently used chunks, up to `limit` bytes, each under its owner and a key.

    Samples that want the same chunk at the same time load it once.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._bytes = 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, Chunk] = OrderedDict()
        #: For each chunk that a `get` has claimed, the future of all chunks that this `get` finds.
        self._loading: dict[Hashable, Future[dict[Any, Chunk]]] = {}

    def peek(self, owner: Hashable, key: Hashable) -> Chunk | None:
        """The chunk, if it is in the cache. This never blocks."""
        try:
            self._entries.move_to_end((owner, key))
        except KeyError:
            return None
        return self._entries.get((owner, key))

    def get(
        self, owner: Hashable, keys: Sequence[K], load: Callable[[list[K]], Sequence[Chunk]]
    ) -> list[Chunk]:
        """Give the chunks. `load` gets the keys of those that nobody has or is loading."""
        my_load: Future[dict[K, Chunk]] = Future()
        load_of: dict[K, Future[dict[K, Chunk]]] = {}
        found: dict[K, Chunk] = {}
        try:
            for key in keys:
                load_of[key] = self._loading.setdefault((owner, key), my_load)
                chunk = self.peek(owner, key)
                if chunk is not None:
                    found[key] = chunk
            absent = [key for key in load_of if load_of[key] is my_load and key not in found]
            if absent:
                loaded = dict(zip(absent, load(absent), strict=True))
                self.put(owner, loaded)
                found |= loaded
        finally:
            for key in load_of:
                if load_of[key] is my_load:
                    del self._loading[owner, key]
            # An error may be this sample's cancellation, so the others are not given it.
            my_load.set_result(dict(found))

        # This sample waits only after its own load, so two samples cannot wait for each other.
        for key in load_of.keys() - found.keys():
            theirs = load_of[key].result()
            if key in theirs:
                found[key] = theirs[key]
        failed_elsewhere = [key for key in load_of if key not in found]
        if failed_elsewhere:
            found.update(zip(failed_elsewhere, load(failed_elsewhere), strict=True))
        return [found[key] for key in keys]

    def put(self, owner: Hashable, chunks: dict[K, Chunk]) -> None:
        # The caller may hold h5py's lock. If the garbage collector has interrupted the holder of
        # this cache's lock and needs h5py's, the two would deadlock. So the wait has a limit.
        if not chunks or not self._lock.acquire(timeout=1):
            return
        try:
            for key, chunk in chunks.items():
                size = _memory_of(chunk)
                if size <= self._limit and (owner, key) not in self._entries:
                    self._entries[owner, key] = chunk
                    self._bytes += size
            while self._bytes > self._limit:
                _, oldest = self._entries.popitem(last=False)
                self._bytes -= _memory_of(oldest)
        finally:
            self._lock.release()


def _memory_of(chunk: Chunk) -> int:
    data_bytes = len(chunk) if type(chunk) is bytes else int(chunk.nbytes)
    return _ENTRY_BYTES + data_bytes


@process_local
def chunk_cache() -> ChunkCache:
    """This process's cache of data."""
    return ChunkCache(_CACHE_BYTES)


@process_local
def block_cache() -> ChunkCache:
    """This process's cache of metadata, which is apart so that data cannot push it out."""
    return ChunkCache(_CACHE_BYTES)
