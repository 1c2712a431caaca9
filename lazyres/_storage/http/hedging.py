"""Sending a GET again when its answer is far later than those of its recent neighbours.

Only the time to the first byte counts, so a large body is no straggler. The thread that sent the
request waits on both connections.
"""

from __future__ import annotations

import collections
import contextlib
import math
import selectors
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from lazyres._runtime.sample import traffic
from lazyres._storage.retry import THROTTLING_STATUSES, TRANSIENT_STATUSES

if TYPE_CHECKING:
    from lazyres._storage.http.connections import Connection

# A request is late after 1.5 times the 90th percentile. That is true of 1.4% of requests with
# S3's spread of latencies, and a tenth of requests may straggle before the percentile moves.
_PERCENTILE, _FACTOR = 0.9, 1.5
_RECENT, _UPDATE_EVERY = 128, 16
# Seconds. A busy machine causes shorter delays by itself, and a second request cures none of them.
_SHORTEST_DELAY = 0.03
# Each request earns this share of a hedge, and only a few can be saved up.
_SHARE, _MOST_SAVED = 0.045, 8


class Hedging:
    """When the GETs to one server are late, and how many may be sent again. Thread-safe."""

    def __init__(self) -> None:
        #: Seconds after which a request is late, once `_UPDATE_EVERY` answers have come.
        self.delay = _SHORTEST_DELAY
        self.requests = self._answers = 0
        self._spent, self._lock = 0.0, threading.Lock()
        self._latencies: collections.deque[float] = collections.deque(maxlen=_RECENT)

    def record(self, seconds: float, status: int) -> None:
        if status in THROTTLING_STATUSES:
            self._spend()  # a server that asks for fewer requests gets fewer hedges
            return
        self._latencies.append(seconds)
        self._answers += 1
        if not self._answers % _UPDATE_EVERY:
            recent = sorted(self._latencies)
            delay = max(_FACTOR * recent[int(_PERCENTILE * len(recent))], _SHORTEST_DELAY)
            if not 0.8 < delay / self.delay < 1.2:  # each change costs every socket system calls
                self.delay = delay

    def first_answer(
        self,
        first: Connection,
        started: float,
        timeout: float | None,
        send_again: Callable[[float], Connection],
    ) -> tuple[Connection, int]:
        """Go on waiting for a late request. Returns who answered, and the bytes in its buffer.

        `send_again(seconds)` may take that long to connect. Every other connection is closed, or
        its next request would get this one's answer.
        """
        connections, wait, last_hedged = [first], 0.0, 0.0
        try:
            while not (answer := self._receive(connections, wait)):
                waited = time.monotonic() - started
                if (left := (timeout or math.inf) - waited) <= 0:
                    raise TimeoutError("timed out")
                due = max(self.delay, 2 * last_hedged)
                is_late = waited >= due and self._answers >= _UPDATE_EVERY
                if is_late and len(connections) == 1 and self._spend():
                    last_hedged, wait = waited, 0.0
                    with contextlib.suppress(OSError):
                        connections.append(send_again(min(waited, left)))
                        counts = traffic.get()
                        counts.hedges += 1
                        counts.requests += 1
                else:
                    # A new worker sends its first batch before any latency is known. So a request
                    # that cannot be hedged yet looks again, after a quarter of its time so far.
                    wait = min(due - waited if waited < due else waited / 4, left)
            connections.remove(answer[0])
            return answer
        finally:
            for connection in connections:
                connection.socket.close()

    def _receive(self, connections: list[Connection], wait: float) -> tuple[Connection, int] | None:
        """The answer that comes within `wait`. Of two connections, one that fails is removed."""
        if len(connections) == 1:
            filled = connections[0].receive_within(wait)
            return (connections[0], filled) if filled else None
        # A readable socket need not have an answer: TLS sends messages of its own.
        with selectors.DefaultSelector() as selector:
            for connection in connections:
                selector.register(connection.socket, selectors.EVENT_READ)
            selector.select(wait)
        for connection in connections:
            with contextlib.suppress(OSError):
                if not (filled := connection.receive_within(0)):
                    continue
                code = bytes(connection.buffer[:filled][9:12])
                status = int(code) if code.isdigit() else 0
                if status not in TRANSIENT_STATUSES:
                    return connection, filled
                if status in THROTTLING_STATUSES:
                    traffic.get().throttles += 1
                    self._spend()
            connections.remove(connection)
            connection.socket.close()
            break
        return None

    def _spend(self) -> bool:
        """Take one hedge from the budget, if it has one."""
        with self._lock:
            earned = _SHARE * self.requests
            spent = max(self._spent, earned - _MOST_SAVED) + 1
            if spent <= earned:
                self._spent = spent
            return spent <= earned
