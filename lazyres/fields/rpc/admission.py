"""Which connections a server keeps.

Strangers, who have not proved the key yet, are counted apart from clients, so that no number of
them takes a client's place. When either kind is at its bound, the stalest makes room.
"""

from __future__ import annotations

import math
import threading
import time

from lazyres.fields.rpc.channel import Channel

MAX_STRANGERS = 256
# Time for a handshake, or for the first request, to cross an ocean before it can be pushed out.
_GRACE_SECONDS = 0.5


class Admission:
    def __init__(self, max_clients: int) -> None:
        self._max_clients = max_clients
        self._lock = threading.Lock()
        self._closed = False
        # Each with the time from which it may be pushed out.
        self._strangers: dict[Channel, float] = {}
        self._clients: dict[Channel, float] = {}

    def arrive(self, channel: Channel) -> None:
        """Waits for room. Meanwhile newcomers stay in the kernel's backlog, and cost nothing."""
        while True:
            with self._lock:
                if self._closed:
                    raise ConnectionError("the server is closing")
                if len(self._strangers) < MAX_STRANGERS or self._push_out(self._strangers):
                    self._strangers[channel] = time.monotonic() + _GRACE_SECONDS
                    return
            time.sleep(0.01)

    def admit(self, channel: Channel) -> bool:
        """Make a stranger a client. The client that it pushes out reconnects at its next call."""
        with self._lock:
            if channel not in self._strangers:
                return False
            if len(self._clients) >= self._max_clients and not self._push_out(self._clients):
                return False
            del self._strangers[channel]
            self._clients[channel] = time.monotonic() + _GRACE_SECONDS
            return True

    def mark(self, channel: Channel, *, busy: bool) -> bool:
        """A busy client is never pushed out. False if this one has been already."""
        with self._lock:
            if channel not in self._clients:
                return False
            self._clients[channel] = math.inf if busy else time.monotonic()
            return True

    def leave(self, channel: Channel) -> None:
        with self._lock:
            self._strangers.pop(channel, None)
            self._clients.pop(channel, None)
        # Only now can nobody interrupt it, which could hit a descriptor that has been reused.
        channel.close()

    def channels(self) -> list[Channel]:
        return [*self._strangers, *self._clients]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in self.channels():
                channel.interrupt()
            self._strangers.clear()
            self._clients.clear()

    @staticmethod
    def _push_out(channels: dict[Channel, float]) -> bool:
        stalest = min(channels, key=channels.__getitem__)
        if channels[stalest] > time.monotonic():
            return False
        del channels[stalest]
        stalest.interrupt()
        return True
