"""A connection on which nothing can take longer than a deadline, and the addresses it goes to."""

from __future__ import annotations

import contextlib
import io
import os
import socket
import sys
import time
from collections.abc import Callable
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
_MAX_PARTS = 512  # of one `sendmsg`; the kernel takes 1,024
# Changing a socket's timeout is a system call. So it stays at this step, and a wait is repeated,
# until the deadline is nearer than that. On Windows, Ctrl-C and `shutdown` end no wait early.
_STEP_SECONDS = 0.5 if sys.platform == "win32" else 4.0
# Of one system call. macOS refuses 2 GB, and Windows copies all that it is given into the kernel.
_MAX_BYTES = 1 << 24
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


class _Socket(io.RawIOBase):
    """A socket's own timeout starts anew with every byte, so a trickle would last for ever."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock, self.deadline, self.timeout = sock, 0.0, _STEP_SECONDS
        sock.settimeout(self.timeout)  # which also makes its descriptor non-blocking
        #: Each byte received postpones the deadline by this much, up to `max_credit` from now.
        self.credit_per_byte = self.max_credit = 0.0
        self.is_interrupted = False

    def readable(self) -> bool:
        return True

    def attempt(self, operation: Callable[[Any], int], argument: Any) -> int:
        while True:
            left = self.deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError("timed out")
            if left < _STEP_SECONDS or self.timeout != _STEP_SECONDS:
                self.timeout = min(left, _STEP_SECONDS)
                self.sock.settimeout(self.timeout)
            try:
                return operation(argument)
            except TimeoutError as error:
                if error.errno is not None:  # the kernel has given up on the peer
                    raise
                if self.is_interrupted:
                    raise ConnectionError("the connection was closed") from None

    def send_some(self, parts: list[Any]) -> int:
        if sys.platform != "linux":
            return self.attempt(self.sock.send, memoryview(parts[0])[:_MAX_BYTES])
        try:
            # There is nearly always room, and `sendmsg` would spend a system call on asking.
            return os.writev(self.sock.fileno(), parts)
        except BlockingIOError:
            return self.attempt(self.sock.sendmsg, parts)

    def readinto(self, buffer: Any) -> int:
        count = self.attempt(self.sock.recv_into, buffer[:_MAX_BYTES])
        if self.credit_per_byte:
            earned = self.deadline + count * self.credit_per_byte
            self.deadline = min(earned, time.monotonic() + self.max_credit)
        return count

    def close(self) -> None:
        super().close()
        self.sock.close()


class Channel:
    """One connection, for one thread at a time. Only `interrupt` may come from another."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._pid = _Socket(sock), os.getpid()
        self.reader = io.BufferedReader(self._socket)
        #: The largest request that the server takes, as it said in the handshake.
        self.max_request_bytes = 0
        if sock.family != UNIX:
            with contextlib.suppress(OSError):  # reset already; the first read will say so
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _TCP_OPTIONS.items():
                    if hasattr(socket, name):
                        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def set_deadline(self, deadline: float) -> None:
        self._socket.deadline, self._socket.credit_per_byte = deadline, 0.0

    def set_pace(self, bytes_per_second: float, grace: float) -> None:
        """In place of a deadline: what is read may fall `grace` seconds behind this rate."""
        own = self._socket
        own.deadline, own.max_credit = time.monotonic() + grace, grace
        own.credit_per_byte = 1 / bytes_per_second

    def send(self, *parts: Any) -> None:
        """Send flat byte buffers without joining them."""
        pending, first = list(parts), 0
        while first < len(pending):
            sent = self._socket.send_some(pending[first : first + _MAX_PARTS])
            while first < len(pending) and sent >= len(pending[first]):
                sent -= len(pending[first])
                first += 1
            if sent:
                pending[first] = memoryview(pending[first])[sent:]

    def has_peer_left(self) -> bool:
        own = self._socket
        own.timeout = 0.0
        own.sock.settimeout(0.0)
        try:
            return not own.sock.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def drain(self, max_bytes: int) -> None:
        """Send no more, and discard what the peer is still sending.

        Closing at once would reset the connection, and the peer would never read our last message.
        """
        with contextlib.suppress(OSError):
            self._socket.sock.shutdown(socket.SHUT_WR)
            while max_bytes > 0 and (data := self.reader.read1(1 << 16)):
                max_bytes -= len(data)

    def interrupt(self) -> None:
        """End the connection for the peer, and for a thread that is blocked on it."""
        # `close` would do neither while a forked child has a copy of the descriptor. And in that
        # child, `shutdown` would end the parent's connection.
        if self._pid == os.getpid():
            self._socket.is_interrupted = True
            with contextlib.suppress(OSError):
                self._socket.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self._socket.close()


def connect(endpoint: Endpoint, deadline: float) -> Channel:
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
            return Channel(sock)
        except OSError:
            if not candidates:
                raise
