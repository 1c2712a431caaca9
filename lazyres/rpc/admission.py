"""Which connections a server keeps.

Those that have not proved the key yet are counted apart from clients, so that no number of them
takes a client's place. When either kind is at its bound, the one that has been idle longest is
evicted to make room.
"""

import math
import threading
import time

from lazyres.rpc.channel import Channel

MAX_UNAUTHENTICATED = 256
# Time for a handshake, or for the first request, to cross an ocean before it can be evicted.
_GRACE_SECONDS = 0.5


class Admission:
    def __init__(self, max_clients: int) -> None:
        self._max_clients = max_clients
        self._lock = threading.Lock()
        self._closed = False
        # Each with the time from which it may be evicted.
        self._unauthenticated: dict[Channel, float] = {}
        self._clients: dict[Channel, float] = {}

    def arrive(self, channel: Channel) -> None:
        """Waits for room. Meanwhile newcomers stay in the kernel's backlog, and cost nothing."""
        while True:
            with self._lock:
                if self._closed:
                    raise ConnectionError("the server is closing")
                has_room = len(self._unauthenticated) < MAX_UNAUTHENTICATED
                if has_room or self._evict(self._unauthenticated):
                    self._unauthenticated[channel] = time.monotonic() + _GRACE_SECONDS
                    return
            time.sleep(0.01)

    def admit(self, channel: Channel) -> bool:
        """Count a connection as a client. One that it evicts reconnects at its next call."""
        with self._lock:
            if channel not in self._unauthenticated:
                return False
            if len(self._clients) >= self._max_clients and not self._evict(self._clients):
                return False
            del self._unauthenticated[channel]
            self._clients[channel] = time.monotonic() + _GRACE_SECONDS
            return True

    def mark(self, channel: Channel, *, busy: bool) -> bool:
        """A busy client is never evicted. False if this one has been already."""
        with self._lock:
            if channel not in self._clients:
                return False
            self._clients[channel] = math.inf if busy else time.monotonic()
            return True

    def leave(self, channel: Channel) -> None:
        with self._lock:
            self._unauthenticated.pop(channel, None)
            self._clients.pop(channel, None)
        # Not earlier: another thread might evict it, and shut down a reused descriptor.
        channel.close()

    def channels(self) -> list[Channel]:
        return [*self._unauthenticated, *self._clients]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in self.channels():
                channel.interrupt()
            self._unauthenticated.clear()
            self._clients.clear()

    @staticmethod
    def _evict(channels: dict[Channel, float]) -> bool:
        stalest = min(channels, key=channels.__getitem__)
        if channels[stalest] > time.monotonic():
            return False
        del channels[stalest]
        stalest.interrupt()
        return True
