"""How many samples to keep in flight.

By Little's law, `rate * latency` of them keep up a rate. The window is a few times that, for the
rate that it measures and the *lowest* latency that it has seen. While latency is what limits the
rate, each round therefore multiplies the window. Once the CPU, the link or the server is the limit,
more samples only queue: the rate stays, and so does the window.

How much memory the samples that are read ahead take, as far as can be told cheaply.
"""

import itertools
import math
import sys
import weakref
from collections.abc import Collection
from typing import Any

from lazyres._os.files import descriptor_limit
from lazyres._runtime.sample import traffic
from lazyres._runtime.scopes import current_process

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


LARGEST_WINDOW = 256
_FIRST, _SMALLEST = 16, 8
# Above 1, or the window could not grow. The rest makes up for latencies that spread, and for a
# lowest latency that was a lucky one.
_GAIN = 2.5
_LEAST_CPU_SECONDS = 250e-6  # for a sample that waits: no use in starting them faster
# Seconds. A shorter round would take one time slice of another process for the network's latency.
_SHORTEST_ROUND = 0.02

# The server throttles if it asks for fewer requests this much more often than usual, in a step of
# so many waits. A server that fails one request in a hundred seldom does that.
_THROTTLES, _STEP = 3, 32
_CUT, _RECOVERY = 0.75, 0.01


class FixedWindow:
    """For a number as `concurrency`. It learns nothing."""

    is_started = True

    def __init__(self, size: int) -> None:
        self.size = size

    def start(self, turn: float) -> None:
        pass

    def record(self, waited: float, queued: float, in_flight: int) -> None:
        pass


class Window:
    """For "auto"."""

    def __init__(self) -> None:
        # A sample has a connection, and may have a hedge and an open file. Threads share the limit.
        shares = 4 * max(current_process().thread_workers, 1)
        self._largest = max(min(LARGEST_WINDOW, descriptor_limit() // shares), 1)
        self.size = min(_FIRST, self._largest)
        #: The size that latency and rate call for, and the size that the server allows.
        self._useful, self._allowed = float(self.size), math.inf
        self._lowest_latency, self.is_started = math.inf, False
        self._waits, self._throttles_seen = 0, traffic.get().throttles
        #: The throttles in a step that come whatever the load, and the steps since the last cut.
        self._usual, self._steps = 0.0, 0
        self._start_round()

    def start(self, turn: float) -> None:
        """Guess from the first sample and its last turn: on a distant server, rounds take long."""
        self.is_started = True
        latency = self._waited / max(self._count, 1)
        self._useful = max(self._useful, latency / max(turn, _LEAST_CPU_SECONDS))
        self._resize()

    def record(self, waited: float, queued: float, in_flight: int) -> None:
        """Count a wait: its seconds, those until the turn came, and the samples as it began."""
        self._waits += 1
        self._count += 1
        self._waited += waited
        self._queued += queued
        self._in_flight += in_flight
        if self._waits == _FIRST:  # the last chance to see a thin link before it is crowded
            self._lowest_latency = self._waited / _FIRST
        if self._waits % _STEP == 0:
            self._follow_server(in_flight)
        if self._count >= max(self.size, 2 * _SMALLEST):
            seconds = (self._waited + self._queued) * self._count / max(self._in_flight, 1)
            if seconds >= _SHORTEST_ROUND:
                self._end_round()

    def _start_round(self) -> None:
        self._count = self._in_flight = 0
        self._waited = self._queued = 1e-9  # a coarse clock may measure no time at all

    def _end_round(self) -> None:
        latency = self._waited / self._count
        # So few samples do not queue. If latency is high all the same, the network has changed.
        is_unloaded = self._useful <= _SMALLEST
        self._lowest_latency = latency if is_unloaded else min(latency, self._lowest_latency)
        seconds = self._waited + self._queued
        # Samples that queue for the turn show that the CPU is busy, and each one more costs some.
        gain = 1 + (_GAIN - 1) * self._waited / seconds
        self._useful = max(gain * self._in_flight / seconds * self._lowest_latency, _SMALLEST)
        self._resize()
        self._start_round()

    def _follow_server(self, in_flight: int) -> None:
        total = traffic.get().throttles
        throttles, self._throttles_seen = total - self._throttles_seen, total
        self._steps += 1
        if 1 < self._steps <= 8:  # just after a cut, the load cannot be what causes them
            self._usual += (min(throttles, 2 * _THROTTLES) - self._usual) / 8
        if throttles >= _THROTTLES + 2.5 * self._usual:
            # From the samples in flight, not from the window: those that are still there from
            # before the last cut must not cause another. And an outage costs half at most.
            admitted = max(_STEP / (_STEP + throttles), 0.5)
            self._allowed = max(min(self._allowed, _CUT * admitted * in_flight), 1)
            self._steps = 0
        else:  # ever faster, while nothing objects
            self._allowed *= 1 + _RECOVERY * max(self._steps / 16, 1)
        self._resize()

    def _resize(self) -> None:
        self.size = int(min(self._useful, self._allowed, self._largest))
