"""A socket on which nothing can take longer than a deadline, and the addresses it goes to."""

from __future__ import annotations

import contextlib
import io
import os
import select
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

#: A host and a port, or the path of a Unix socket.
Endpoint: TypeAlias = tuple[str, int] | str
#: Windows has none, and only `torch_rref` uses them.
UNIX: int = getattr(socket, "AF_UNIX", -1)

# A peer that vanished without a word (a sleeping laptop, a NAT that forgot us) is noticed in 25 s.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,  # macOS's name for the same
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
}
# The same for a request that is never acknowledged, which keep-alive does not cover. Not for
# replies: a busy tunnel may hold those back for longer.
_UNHEARD_MS = 25_000
# Changing a socket's timeout is a system call. So it stays at this step, and a wait is repeated,
# until the deadline is nearer than that. On Windows, Ctrl-C and `shutdown` end no wait early.
_STEP_SECONDS = 0.5 if sys.platform == "win32" else 4.0
#: Seconds that stand in for "no timeout": 23 days, which every timer on the way still takes.
FOREVER = 2_000_000.0


def parse_address(address: object) -> tuple[str, int]:
    if isinstance(address, str):
        host, _, port = address.rpartition(":")
        if host and "/" not in host and port.isascii() and port.isdigit() and int(port) < 2**16:
            return host.removeprefix("[").removesuffix("]"), int(port)
    raise ValueError(f'An address is "host:port", as in "127.0.0.1:7000", not {address!r}.')


def format_address(endpoint: Any) -> str:
    if isinstance(endpoint, str):
        return endpoint
    host, port = endpoint[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class DeadlineSocket:
    """For one thread at a time. Only `interrupt` may come from another.

    A socket's own timeout starts anew with every byte, so a trickle would last for ever.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.is_unix = sock.family == UNIX
        self._pid = os.getpid()
        self._deadline = 0.0
        # Each byte received postpones the deadline by this much, up to `_max_credit` from now.
        self._credit_per_byte = 0.0
        self._max_credit = 0.0
        self._is_interrupted = False
        self._set_timeout(_STEP_SECONDS)
        if not self.is_unix:
            with contextlib.suppress(OSError):  # reset already; the first read will say so
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _TCP_OPTIONS.items():
                    if hasattr(socket, name):
                        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        self._credit_per_byte = 0.0

    def set_pace(self, bytes_per_second: float, grace: float) -> None:
        """In place of a deadline: what is read may fall `grace` seconds behind this rate."""
        self._deadline = time.monotonic() + grace
        self._max_credit = grace
        self._credit_per_byte = 1 / bytes_per_second

    def send(self, data: bytes) -> None:
        sent = 0
        if sys.platform == "linux" and self._pid == os.getpid():
            # There is nearly always room, and `socket.send` would spend a system call on asking.
            try:  # noqa: SIM105
                sent = os.write(self._socket.fileno(), data)
            except BlockingIOError:
                pass
        while sent < len(data):
            sent += self._attempt(self._socket.send, memoryview(data)[sent:])

    def receive_into(self, buffer: bytearray | memoryview) -> int:
        """At least one byte, or none if the peer has hung up."""
        count = self._attempt(self._socket.recv_into, buffer)
        if self._credit_per_byte:
            earned = self._deadline + count * self._credit_per_byte
            self._deadline = min(earned, time.monotonic() + self._max_credit)
        return count

    def has_peer_left(self) -> bool:
        """For a time when the peer has nothing to say, so that any input means the end."""
        if self._pid != os.getpid():
            return True
        if sys.platform == "win32":
            readable, _, _ = select.select([self._socket], [], [], 0)
            return bool(readable)
        poll = select.poll()  # `select` fails for a descriptor above 1,023
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def drain(self, max_bytes: int) -> None:
        """Send no more, and discard what the peer is still sending.

        Closing at once would reset the connection, and the peer would never read our last message.
        """
        discarded = bytearray(1 << 16)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            while max_bytes > 0:
                count = self.receive_into(discarded)
                if not count:
                    return
                max_bytes -= count

    def interrupt(self) -> None:
        """End the connection for the peer, and for a thread that is blocked on it."""
        # `close` would do neither while a forked child has a copy of the descriptor. And in that
        # child, `shutdown` would end the parent's connection.
        if self._pid == os.getpid():
            self._is_interrupted = True
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self._socket.close()

    def __del__(self) -> None:
        self._socket.close()  # as when a forked child drops its parent's connections

    def _set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        self._socket.settimeout(seconds)

    def _attempt(self, operation: Callable[[Any], int], argument: Any) -> int:
        while True:
            # Under gevent, a fork carries calls in progress into the child. If it sent a record
            # too, TLS would use one nonce twice.
            if self._pid != os.getpid():
                raise ConnectionError("the connection belongs to the parent process")
            left = self._deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError("timed out")
            timeout = min(left, _STEP_SECONDS)
            if timeout != self._timeout:
                self._set_timeout(timeout)
            try:
                return operation(argument)
            except TimeoutError as error:
                if error.errno is not None:  # the kernel has given up on the peer
                    raise
                if self._is_interrupted:
                    raise ConnectionError("the connection was closed") from None


class PlainStream(io.RawIOBase):
    """For the Unix socket of `torch_rref`. It lies in a private folder, and crosses no network."""

    def __init__(self, sock: DeadlineSocket) -> None:
        self._socket = sock

    def send(self, parts: Iterable[Any]) -> None:
        for part in parts:
            self._socket.send(part)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._socket.receive_into(buffer)


def connect(endpoint: Endpoint, deadline: float) -> DeadlineSocket:
    candidates: list[tuple[int, Any]] = [(UNIX, endpoint)]
    if not isinstance(endpoint, str):
        found = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
        candidates = [(family, address) for family, _, _, _, address in found]
    while True:
        family, address = candidates.pop(0)
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(family, socket.SOCK_STREAM))
                # An IPv6 address that leads nowhere must leave time for the IPv4 one.
                sock.settimeout(max(deadline - time.monotonic(), 0.001) / (len(candidates) + 1))
                if sys.platform == "linux":
                    with contextlib.suppress(OSError):  # for TCP only
                        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNHEARD_MS)
                sock.connect(address)
                on_failure.pop_all()
            return DeadlineSocket(sock)
        except OSError:
            if not candidates:
                raise
