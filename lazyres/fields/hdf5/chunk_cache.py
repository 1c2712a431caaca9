"""Recently decoded chunks, so that the rows of one chunk do not each fetch and unpack it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any

from lazyres.core.worker import current_process

# For all arrays of a process. A row of 36 x 2048 floats in h5py's automatic chunks needs a third.
_BYTES = 64 << 20
# What an entry costs beside its data, above all its future.
_OVERHEAD = 2 << 10


class ChunkCache:
    """Holds futures, so that samples which want one chunk at the same time fetch it once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Future[Any], int]] = OrderedDict()
        self._bytes = 0

    def get(
        self,
        owner: Hashable,
        numbers: Sequence[int],
        size: int,
        load: Callable[[list[int]], list[Any]],
    ) -> list[Any]:
        """The owner's chunks of these numbers. `load` gets those that nobody has or is loading."""
        futures: list[Future[Any]] = []
        mine: dict[int, Future[Any]] = {}
        try:
            with self._lock:
                for number in numbers:
                    if (owner, number) not in self._entries:
                        mine[number] = Future()
                        self._entries[owner, number] = mine[number], size + _OVERHEAD
                        self._bytes += size + _OVERHEAD
                    self._entries.move_to_end((owner, number))
                    futures.append(self._entries[owner, number][0])
                while self._bytes > _BYTES and len(self._entries) > 1:
                    self._bytes -= self._entries.popitem(last=False)[1][1]
            for future, chunk in zip(mine.values(), load(list(mine)), strict=True):
                future.set_result(chunk)
        except BaseException:
            # The others load for themselves: this may be a cancellation, which is not theirs.
            with self._lock:
                for number in mine:
                    self._bytes -= self._entries.pop((owner, number), (None, 0))[1]
            for future in mine.values():
                if not future.done():
                    future.set_result(None)
            raise
        chunks = [future.result() for future in futures]
        return [load([n])[0] if c is None else c for n, c in zip(numbers, chunks, strict=True)]


def chunk_cache() -> ChunkCache:
    state = current_process().state
    cache: ChunkCache = state.get(ChunkCache) or state.setdefault(ChunkCache, ChunkCache())
    return cache
