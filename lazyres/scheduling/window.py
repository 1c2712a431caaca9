"""How many samples to keep in flight.

By Little's law, `rate * latency` of them keep up a rate. The window is a few times that, for the
rate that it measures and the *lowest* latency that it has seen. While latency is what limits the
rate, each round therefore multiplies the window. Once the CPU, the link or the server is the limit,
more samples only queue: the rate stays, and so does the window.
"""

import math

from lazyres.core.worker import current_process
from lazyres.scheduling.counts import traffic
from lazyres.system.limits import descriptor_limit

LARGEST = 256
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
        self._largest = max(min(LARGEST, descriptor_limit() // shares), 1)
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
