"""Ranges of a remote file, kept in memory for all its samples and openings in a process."""

import itertools
from collections.abc import Sequence

from lazyres.scheduling.waits import waiting
from lazyres.storage.chunk_cache import ChunkCache, chunk_cache
from lazyres.storage.file import File
from lazyres.storage.ranges import read_ranges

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
