"""How much memory the samples that are read ahead take, as far as can be told cheaply."""

import itertools
import sys
import weakref
from collections.abc import Collection
from typing import Any

from lazyres.scheduling.counts import traffic

_DEPTH, _ITEMS, _KEYS = 6, 16, 128
_RECENT = 16  # about how many samples an average follows
_FLAT = {bytes, str, int, float, bool, bytearray, type(None)}


class ReadAheadMemory:
    """A finished sample counts with its own size, and one in flight with that of recent ones."""

    def __init__(self, limit: int, waits_for_first: bool = True) -> None:
        """With `waits_for_first`, nothing is read ahead until the size of one sample is known."""
        self._limit = limit
        self._waits_for_first = waits_for_first
        self.held = self.expected = 0.0
        self._samples = self._bytes_seen = 0
        self._buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def begin_batch(self) -> None:
        if not self._samples:  # not in `__init__`, which may run outside the loader's counts
            self._bytes_seen = traffic.get().bytes

    def has_room(self) -> bool:
        """Whether another sample fits."""
        if not self._samples:
            return not self._waits_for_first
        return self.held + self.expected <= self._limit

    def measure(self, result: Any) -> int:
        try:
            size = self._size_of(result, _DEPTH)
        except Exception:  # from a property of the user's, or a sparse tensor
            size = 0
        total = traffic.get().bytes
        fetched, self._bytes_seen = max(total - self._bytes_seen, 0), total
        self._samples += 1
        # A sample holds both while it decodes.
        self.expected += (fetched + size - self.expected) / min(self._samples, _RECENT)
        return size

    def _size_of(self, value: Any, depth: int) -> int:
        """A long container is judged by its first items."""
        kind = type(value)
        if kind in _FLAT:
            return sys.getsizeof(value)
        items: Collection[Any]
        if issubclass(kind, tuple | list):
            items, count = value, _ITEMS
        elif issubclass(kind, dict):
            items, count = dict.values(value), _KEYS
        elif hasattr(kind, "nbytes"):
            return max(int(value.nbytes), self._kept_alive_by(value))
        elif hasattr(kind, "getbands"):  # PIL's image, which keeps its pixels out of sight
            return int(value.width * value.height * len(value.getbands()))
        elif hasattr(kind, "memory_usage"):  # a DataFrame
            return int(value.memory_usage().sum())
        else:
            items, count = vars(value).values() if kind.__dictoffset__ else (), _KEYS
        first = itertools.islice(items, count if depth else 0)
        sizes = [self._size_of(item, depth - 1) for item in first]
        return sum(sizes) * len(items) // len(sizes) if sizes else sys.getsizeof(value, 0)

    def _kept_alive_by(self, array: Any) -> int:
        """A crop keeps the whole volume alive. One that the dataset keeps counts only once."""
        if hasattr(array, "untyped_storage"):
            buffer = array.untyped_storage()
            size: int = buffer.nbytes()
        else:
            buffer = getattr(array, "base", None)
            if isinstance(buffer, bytes):
                return len(buffer)
            owns_data = getattr(getattr(buffer, "flags", None), "owndata", False)  # no memmap does
            size = buffer.nbytes if owns_data else 0  # type: ignore[union-attr]
        if size <= array.nbytes or id(buffer) in self._buffers:
            return 0
        self._buffers[id(buffer)] = buffer
        return size
