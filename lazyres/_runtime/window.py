"""The two limits on starting another sample: the window, and the memory of what is read ahead.

The *window* is the number of samples in flight. By Little's law, `rate * latency` of them keep up
a rate. Under "auto" the window is a few times that, for the measured rate and the *lowest* latency
seen. While latency is what limits the rate, each round of waits therefore multiplies the window.
Once the CPU, the link or the server is the limit, more samples only queue: the rate stays, and so
does the window. Nor does it go far beyond what one core can keep up with, since each further sample
costs a connection, and so a TLS handshake.
"""

import itertools
import math
import sys
import time
import weakref
from collections.abc import Collection
from typing import Any

from lazyres._os.files import descriptor_limit
from lazyres._runtime.sample import traffic
from lazyres._runtime.scopes import current_process

LARGEST_WINDOW = 256
_FIRST_WINDOW = 16
# Latency and rate never call for less. Only throttling or a lack of descriptors does.
_SMALLEST_WINDOW = 8
# Above 1, or the window could not grow. The rest makes up for latencies that spread, and for a
# lowest latency that was a lucky one.
_GAIN = 2.5
# The CPU time of a sample that only fetches a small object over TLS, with its share of handshakes.
# A higher measured time may be the training loop's, or that of waits which compute on other cores.
_FETCH_CPU_SECONDS = 400e-6
# Answers come unevenly, so keeping a core busy takes this many times the samples of Little's law.
_CPU_HEADROOM = 1.3
# A shorter round would take one time slice of another process for the network's latency.
_SHORTEST_ROUND_SECONDS = 0.02

# Throttles are counted in steps of this many waits.
_WAITS_IN_STEP = 32
# A step with this many more than usual means that the server is overloaded. One that fails a
# request in a hundred seldom reaches that.
_THROTTLES_FOR_CUT = 3
# For this many steps after a cut, the load cannot be the cause of throttles.
_STEPS_AFTER_CUT = 8
# The share of the admitted load that a cut keeps, and the least growth in a step without a cut.
_CUT = 0.75
_RECOVERY = 0.01

# A result is measured for each sample, so only this far down, and by its first items or entries.
_MAX_DEPTH = 6
_MAX_ITEMS = 16
_MAX_ENTRIES = 128
_FLAT_TYPES = {bytes, str, int, float, bool, bytearray, type(None)}
# About how many samples the expected size follows.
_RECENT_SAMPLES = 16


class FixedWindow:
    """The window for a number as `concurrency`. It ignores what it is told."""

    is_started = True

    def __init__(self, size: int) -> None:
        self.size = size

    def start(self, turn_seconds: float) -> None:
        pass

    def record(self, waited: float, queued: float, in_flight: int) -> None:
        pass


class Window:
    """The window for "auto"."""

    def __init__(self) -> None:
        # A sample has a connection, and may have a hedge and an open file. So it gets four
        # descriptors, from a limit that the thread workers of a process share.
        workers = max(current_process().thread_workers, 1)
        self._largest = max(min(LARGEST_WINDOW, descriptor_limit() // (4 * workers)), 1)
        self.size = min(_FIRST_WINDOW, self._largest)
        self.is_started = False
        self._waits = 0
        self._cpu_at_start = time.process_time()

        #: The size that latency and rate call for.
        self._useful = float(self.size)
        self._lowest_latency = math.inf
        self._start_round()

        #: The size that the server allows.
        self._allowed = math.inf
        self._throttles_seen = traffic.get().throttles
        #: The throttles in a step that come whatever the load.
        self._usual_throttles = 0.0
        self._steps_since_cut = 0

    def start(self, turn_seconds: float) -> None:
        """Guess a size from the last turn of the first sample that has waited and ended.

        With a distant server, growing from round to round would take long.
        """
        self.is_started = True
        latency = self._round_waited / max(self._round_waits, 1)
        # The first waits include connecting, so they overstate the latency about twice.
        self._useful = max(self._useful, latency / max(turn_seconds, 2 * _FETCH_CPU_SECONDS))
        self._resize()

    def record(self, waited: float, queued: float, in_flight: int) -> None:
        """Count a wait: its seconds, the seconds until the turn came, and the samples in flight."""
        self._waits += 1
        self._round_waits += 1
        self._round_waited += waited
        self._round_queued += queued
        self._round_in_flight += in_flight
        if self._waits == _FIRST_WINDOW:  # the last chance to see a thin link before it is crowded
            self._lowest_latency = self._round_waited / _FIRST_WINDOW
        if self._waits % _WAITS_IN_STEP == 0:
            self._end_step(in_flight)
        if self._round_waits >= max(self.size, 2 * _SMALLEST_WINDOW):
            mean_in_flight = max(self._round_in_flight, 1) / self._round_waits
            elapsed = (self._round_waited + self._round_queued) / mean_in_flight
            if elapsed >= _SHORTEST_ROUND_SECONDS:
                self._end_round()

    def _start_round(self) -> None:
        """Reset the sums over a round's waits. A coarse clock may add no time to them at all."""
        self._round_waits = 0
        self._round_in_flight = 0
        self._round_waited = 1e-9
        self._round_queued = 1e-9

    def _end_round(self) -> None:
        latency = self._round_waited / self._round_waits
        if self._useful <= _SMALLEST_WINDOW:
            # So few samples do not queue. If latency is high all the same, the network has changed.
            self._lowest_latency = latency
        else:
            self._lowest_latency = min(latency, self._lowest_latency)
        seconds = self._round_waited + self._round_queued
        rate = self._round_in_flight / seconds
        # Samples that queue for the turn show that the CPU is busy, and each one more costs some.
        gain = 1 + (_GAIN - 1) * self._round_waited / seconds
        cpu_per_wait = (time.process_time() - self._cpu_at_start + 1e-9) / self._waits
        wanted_rate = min(gain * rate, _CPU_HEADROOM / min(cpu_per_wait, _FETCH_CPU_SECONDS))
        self._useful = max(wanted_rate * self._lowest_latency, _SMALLEST_WINDOW)
        self._resize()
        self._start_round()

    def _end_step(self, in_flight: int) -> None:
        """Cut the allowed size if the server has throttled, and otherwise let it recover."""
        total = traffic.get().throttles
        throttles = total - self._throttles_seen
        self._throttles_seen = total
        self._steps_since_cut += 1
        # The first step after a cut still has answers to the requests from before it.
        if 1 < self._steps_since_cut <= _STEPS_AFTER_CUT:
            counted = min(throttles, 2 * _THROTTLES_FOR_CUT)
            self._usual_throttles += (counted - self._usual_throttles) / _STEPS_AFTER_CUT
        if throttles >= _THROTTLES_FOR_CUT + 2.5 * self._usual_throttles:
            # An outage refuses every request, and must not count for more than half.
            admitted_share = max(_WAITS_IN_STEP / (_WAITS_IN_STEP + throttles), 0.5)
            # The cut starts from the samples in flight, and not from the window. Otherwise those
            # that are still there from before the last cut would cause another.
            self._allowed = max(min(self._allowed, _CUT * admitted_share * in_flight), 1)
            self._steps_since_cut = 0
        else:  # the longer the server has not objected, the faster the size grows
            self._allowed *= 1 + _RECOVERY * max(self._steps_since_cut / 16, 1)
        self._resize()

    def _resize(self) -> None:
        self.size = int(min(self._useful, self._allowed, self._largest))


class ReadAheadMemory:
    """Estimates the memory of the samples that are read ahead, for `max_bytes`.

    A finished sample counts with its own size, and one in flight with that of recent samples.
    """

    def __init__(self, limit: int, waits_for_first: bool = True) -> None:
        """With `waits_for_first`, nothing is read ahead until the size of one sample is known."""
        self._limit = limit
        self._waits_for_first = waits_for_first
        #: The bytes of all samples that are read ahead. The scheduler keeps this sum.
        self.held = 0.0
        #: The bytes that a sample in flight counts with.
        self.expected = 0.0
        self._samples_measured = 0
        self._traffic_seen = 0
        #: The buffers that have been counted for an earlier view of them, by their ids.
        self._counted_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def begin_batch(self) -> None:
        # `__init__` cannot do this, since it may run where `traffic` is not yet the loader's.
        if not self._samples_measured:
            self._traffic_seen = traffic.get().bytes

    def has_room(self) -> bool:
        """Whether another sample fits."""
        if not self._samples_measured:
            return not self._waits_for_first
        return self.held + self.expected <= self._limit

    def measure(self, result: object) -> int:
        """Return the size of a finished sample's result, and update `expected`."""
        try:
            size = self._size_of(result, _MAX_DEPTH)
        except Exception:  # from a property of the user's, or a sparse tensor
            size = 0
        total = traffic.get().bytes
        fetched = max(total - self._traffic_seen, 0)
        self._traffic_seen = total
        self._samples_measured += 1
        peak = fetched + size  # a sample holds both while it decodes
        self.expected += (peak - self.expected) / min(self._samples_measured, _RECENT_SAMPLES)
        return size

    def _size_of(self, value: Any, depth: int) -> int:
        kind = type(value)
        if kind in _FLAT_TYPES:
            return sys.getsizeof(value)
        items: Collection[Any]
        most = _MAX_ENTRIES
        if issubclass(kind, tuple | list):
            items = value
            most = _MAX_ITEMS
        elif issubclass(kind, dict):
            items = dict.values(value)
        elif hasattr(kind, "nbytes"):
            return max(int(value.nbytes), self._size_kept_alive_by(value))
        elif hasattr(kind, "getbands"):  # a PIL image, whose pixels `getsizeof` does not see
            return int(value.width * value.height * len(value.getbands()))
        elif hasattr(kind, "memory_usage"):  # a DataFrame
            return int(value.memory_usage().sum())
        else:
            items = vars(value).values() if kind.__dictoffset__ else ()
        first_items = itertools.islice(items, most if depth else 0)
        sizes = [self._size_of(item, depth - 1) for item in first_items]
        if not sizes:
            return sys.getsizeof(value, 0)
        return sum(sizes) * len(items) // len(sizes)

    def _size_kept_alive_by(self, array: Any) -> int:
        """Return the size of the larger buffer that an array or tensor is a view of, or else 0.

        A crop keeps its whole volume alive. A volume that the dataset keeps counts only once.
        """
        if hasattr(array, "untyped_storage"):
            buffer = array.untyped_storage()
            size: int = buffer.nbytes()
        else:
            buffer = getattr(array, "base", None)
            if isinstance(buffer, bytes):
                return len(buffer)
            flags = getattr(buffer, "flags", None)
            if not getattr(flags, "owndata", False):  # as for a memmap, which takes no memory
                return 0
            size = array.base.nbytes
        if size <= array.nbytes or id(buffer) in self._counted_buffers:
            return 0
        self._counted_buffers[id(buffer)] = buffer
        return size
