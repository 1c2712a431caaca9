"""The latest reply of each connection, kept for a client that lost it and asks again.

A call is known by the connection that it was first sent on, and by its number there. A client sends
a connection's next request only after it has the reply to the last, so one reply each is enough.
"""

import collections
import struct
import threading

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
