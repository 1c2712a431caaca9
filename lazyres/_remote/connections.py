"""What a server keeps for its connections, within bounds: the sockets, and their latest replies."""

import collections
import math
import threading
import time

from lazyres._remote.sockets import Buffer, DeadlineSocket

# Each has a thread, so strangers must not be able to open any number of them.
MAX_UNAUTHENTICATED = 256
# A new client is not evicted for this long, so that its first request can cross an ocean.
_CLIENT_GRACE_SECONDS = 0.5
# The same for a handshake, which may also wait for 255 others, at a few milliseconds each.
_HANDSHAKE_GRACE_SECONDS = 2.0

# A client asks again within seconds, so these need only cover the replies of a short outage.
MAX_KEPT_BYTES = 2**28
MAX_CLOSED_CONNECTIONS = 8192


class Admission:
    """Bounds the number of a server's connections.

    Those that have not proved the key yet are counted apart from clients, so that no number of them
    takes a client's place. When either kind is at its bound, the one that has been idle longest is
    evicted to make room.
    """

    def __init__(self, max_clients: int) -> None:
        self._max_clients = max_clients
        self._lock = threading.Lock()
        self._is_closed = False
        # Each socket, with the time from which it may be evicted.
        self._unauthenticated: dict[DeadlineSocket, float] = {}
        self._clients: dict[DeadlineSocket, float] = {}

    def add_unauthenticated(self, sock: DeadlineSocket) -> None:
        """Wait for room. Meanwhile newer connections stay in the kernel's backlog, at no cost."""
        while True:
            with self._lock:
                if self._is_closed:
                    raise ConnectionError("the server is closing")
                if _make_room(self._unauthenticated, MAX_UNAUTHENTICATED):
                    self._unauthenticated[sock] = time.monotonic() + _HANDSHAKE_GRACE_SECONDS
                    return
            time.sleep(0.01)

    def admit(self, sock: DeadlineSocket) -> bool:
        """Count a connection as a client. Returns False if it was evicted, or there is no room."""
        with self._lock:
            if sock not in self._unauthenticated:
                return False
            if not _make_room(self._clients, self._max_clients):
                return False
            del self._unauthenticated[sock]
            self._clients[sock] = time.monotonic() + _CLIENT_GRACE_SECONDS
            return True

    def set_busy(self, sock: DeadlineSocket, is_busy: bool) -> bool:
        """A busy client is never evicted. Returns False if this one was evicted already."""
        with self._lock:
            if sock not in self._clients:
                return False
            self._clients[sock] = math.inf if is_busy else time.monotonic()
            return True

    def remove(self, sock: DeadlineSocket) -> None:
        """Forget a connection, and close it."""
        with self._lock:
            self._unauthenticated.pop(sock, None)
            self._clients.pop(sock, None)
        # If it were closed first, another thread might evict it, and shut down a reused descriptor.
        sock.close()

    def sockets(self) -> list[DeadlineSocket]:
        return [*self._unauthenticated, *self._clients]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for sock in self.sockets():
                sock.interrupt()
            self._unauthenticated.clear()
            self._clients.clear()


def _make_room(evictable_from: dict[DeadlineSocket, float], limit: int) -> bool:
    """Evict a connection if there are `limit` of them. Returns whether there is room now."""
    if len(evictable_from) < limit:
        return True
    longest_idle = min(evictable_from, key=evictable_from.__getitem__)
    if evictable_from[longest_idle] > time.monotonic():
        return False
    del evictable_from[longest_idle]
    longest_idle.interrupt()  # its client reconnects at its next call
    return True


class CallLog:
    """The progress of the calls that were first sent on one connection."""

    def __init__(self) -> None:
        #: Held while one of the calls waits or runs, so that its repeat waits for the reply.
        self.lock = threading.Lock()
        #: The number of the latest call that has started.
        self.last_started = 0


class KeptReplies:
    """The latest reply of each connection, kept for a client that lost it and asks again.

    A call is known by the connection that it was first sent on, and by its number there. A client
    sends a connection's next request only after it has the last reply, so one reply each is enough.
    Past `MAX_KEPT_BYTES` or `MAX_CLOSED_CONNECTIONS`, the oldest is forgotten.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._logs: dict[bytes, CallLog] = {}
        self._closed_ids: collections.deque[bytes] = collections.deque()
        self._replies: collections.OrderedDict[CallLog, Buffer] = collections.OrderedDict()
        self._kept_bytes = 0

    def connection_opened(self, connection_id: bytes) -> None:
        self._logs[connection_id] = CallLog()

    def connection_closed(self, connection_id: bytes) -> None:
        with self._lock:
            self._closed_ids.append(connection_id)
            if len(self._closed_ids) > MAX_CLOSED_CONNECTIONS:
                oldest = self._closed_ids.popleft()
                self._drop_reply(self._logs.pop(oldest))

    def log_of(self, connection_id: bytes) -> CallLog | None:
        """None for a connection that is forgotten, or was to the server before a restart."""
        return self._logs.get(connection_id)

    def call_started(self, log: CallLog, number: int) -> None:
        with self._lock:
            log.last_started = number
            self._drop_reply(log)

    def keep(self, log: CallLog, reply: Buffer) -> None:
        if len(reply) > MAX_KEPT_BYTES:
            return
        with self._lock:
            self._replies[log] = reply
            self._kept_bytes += len(reply)
            while self._kept_bytes > MAX_KEPT_BYTES:
                oldest = next(iter(self._replies))
                self._drop_reply(oldest)

    def reply_to(self, log: CallLog, number: int) -> Buffer | None:
        return self._replies.get(log) if number == log.last_started else None

    def clear(self) -> None:
        with self._lock:
            self._replies.clear()
            self._kept_bytes = 0

    def _drop_reply(self, log: CallLog) -> None:
        self._kept_bytes -= len(self._replies.pop(log, b""))
