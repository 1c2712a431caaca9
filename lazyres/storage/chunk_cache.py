"""Recently used pieces of files, so that the samples which need one do not each fetch it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from lazyres.core.worker import current_process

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
