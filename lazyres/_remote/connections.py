"""The latest reply of each connection, kept for a client that lost it and asks again.

A call is known by the connection that it was first sent on, and by its number there. A client sends
a connection's next request only after it has the reply to the last, so one reply each is enough.

Which connections a server keeps.

Those that have not proved the key yet are counted apart from clients, so that no number of them
takes a client's place. When either kind is at its bound, the one that has been idle longest is
evicted to make room.
"""

import collections
import math
import struct
import threading
import time

from lazyres._remote.sockets import DeadlineSocket

MAX_UNAUTHENTICATED = 256
# Time for the first request to cross an ocean before its connection can be evicted.
_GRACE_SECONDS = 0.5
# The same for a handshake, which may also wait for 255 others, at a few milliseconds each.
_HANDSHAKE_GRACE_SECONDS = 2.0


class Admission:
    def __init__(self, max_clients: int) -> None:
        self._max_clients = max_clients
        self._lock = threading.Lock()
        self._closed = False
        # Each with the time from which it may be evicted.
        self._unauthenticated: dict[DeadlineSocket, float] = {}
        self._clients: dict[DeadlineSocket, float] = {}

    def arrive(self, sock: DeadlineSocket) -> None:
        """Waits for room. Meanwhile newcomers stay in the kernel's backlog, and cost nothing."""
        while True:
            with self._lock:
                if self._closed:
                    raise ConnectionError("the server is closing")
                has_room = len(self._unauthenticated) < MAX_UNAUTHENTICATED
                if has_room or self._evict(self._unauthenticated):
                    self._unauthenticated[sock] = time.monotonic() + _HANDSHAKE_GRACE_SECONDS
                    return
            time.sleep(0.01)

    def admit(self, sock: DeadlineSocket) -> bool:
        """Count a connection as a client. One that it evicts reconnects at its next call."""
        with self._lock:
            if sock not in self._unauthenticated:
                return False
            if len(self._clients) >= self._max_clients and not self._evict(self._clients):
                return False
            del self._unauthenticated[sock]
            self._clients[sock] = time.monotonic() + _GRACE_SECONDS
            return True

    def mark(self, sock: DeadlineSocket, *, busy: bool) -> bool:
        """A busy client is never evicted. False if this one has been already."""
        with self._lock:
            if sock not in self._clients:
                return False
            self._clients[sock] = math.inf if busy else time.monotonic()
            return True

    def leave(self, sock: DeadlineSocket) -> None:
        with self._lock:
            self._unauthenticated.pop(sock, None)
            self._clients.pop(sock, None)
        # Not earlier: another thread might evict it, and shut down a reused descriptor.
        sock.close()

    def sockets(self) -> list[DeadlineSocket]:
        return [*self._unauthenticated, *self._clients]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for sock in self.sockets():
                sock.interrupt()
            self._unauthenticated.clear()
            self._clients.clear()

    @staticmethod
    def _evict(sockets: dict[DeadlineSocket, float]) -> bool:
        stalest = min(sockets, key=sockets.__getitem__)
        if sockets[stalest] > time.monotonic():
            return False
        del sockets[stalest]
        stalest.interrupt()
        return True


#: What precedes each request: the id of a connection, and the number of the call on it, from 1.
CALL_ID = struct.Struct("<32sQ")

MAX_KEPT_BYTES = 2**28
MAX_CLOSED_CONNECTIONS = 8192


class CallLog:
    """The calls that were first sent on one connection."""

    def __init__(self) -> None:
        #: Held while one of them waits or runs, so that its repeat waits for the reply.
        self.lock = threading.Lock()
        self.last_started = 0


class KeptReplies:
    """Past either bound, the oldest is forgotten."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._logs: dict[bytes, CallLog] = {}
        self._closed: collections.deque[bytes] = collections.deque()
        self._replies: collections.OrderedDict[CallLog, bytes] = collections.OrderedDict()
        self._size = 0

    def connection_opened(self, connection: bytes) -> None:
        self._logs[connection] = CallLog()

    def connection_closed(self, connection: bytes) -> None:
        with self._lock:
            self._closed.append(connection)
            if len(self._closed) > MAX_CLOSED_CONNECTIONS:
                self._drop_reply(self._logs.pop(self._closed.popleft()))

    def log_of(self, connection: bytes) -> CallLog | None:
        """None if it is forgotten, or was a connection to the server before a restart."""
        return self._logs.get(connection)

    def reply_to(self, log: CallLog, number: int) -> bytes | None:
        if number != log.last_started:
            return None
        return self._replies.get(log)

    def call_started(self, log: CallLog, number: int) -> None:
        with self._lock:
            log.last_started = number
            self._drop_reply(log)

    def keep(self, log: CallLog, reply: bytes) -> None:
        if len(reply) > MAX_KEPT_BYTES:
            return
        with self._lock:
            self._replies[log] = reply
            self._size += len(reply)
            while self._size > MAX_KEPT_BYTES:
                self._drop_reply(next(iter(self._replies)))

    def clear(self) -> None:
        with self._lock:
            self._replies.clear()
            self._size = 0

    def _drop_reply(self, log: CallLog) -> None:
        self._size -= len(self._replies.pop(log, b""))
