"""The byte stream between a client and a server: a socket with a deadline, and TLS on top of it."""

from __future__ import annotations

import contextlib
import datetime
import functools
import io
import os
import secrets
import select
import socket
import ssl
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

#: A host and a port, or the path of a Unix socket.
Endpoint: TypeAlias = tuple[str, int] | str
Buffer: TypeAlias = bytes | bytearray | memoryview

#: Windows has no Unix sockets. Only `torch_rref` uses them.
AF_UNIX: int = getattr(socket, "AF_UNIX", -1)
#: Seconds that stand in for "no timeout": 23 days, which every timer on the way still takes.
FOREVER = 2_000_000.0

# A peer that vanished without a word (a sleeping laptop, a NAT that forgot us) is noticed in 25 s.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,  # macOS's name for the same
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
}
# Keep-alive does not cover data that is never acknowledged, so a request gets the same 25 s here.
# A reply does not, since a busy tunnel may hold it back for longer.
_UNACKNOWLEDGED_MS = 25_000
# Changing a socket's timeout is a system call. So it stays at this step, and a wait is repeated,
# until the deadline is nearer than that. On Windows, Ctrl-C and `shutdown` end no wait early.
_STEP_SECONDS = 0.5 if sys.platform == "win32" else 4.0
# TLS handles this much at a time, and a connection's buffers grow to about this size. Each step in
# Python costs as much as encrypting tens of kilobytes, so most messages should take only one.
_CHUNK_BYTES = 1 << 19


def parse_address(address: object) -> tuple[str, int]:
    if isinstance(address, str):
        host, _, port = address.rpartition(":")
        is_port = port.isascii() and port.isdigit() and int(port) < 2**16
        if is_port and host and "/" not in host:
            return host.removeprefix("[").removesuffix("]"), int(port)
    raise ValueError(f'An address is "host:port", as in "127.0.0.1:7000", not {address!r}.')


def format_address(endpoint: Endpoint) -> str:
    if isinstance(endpoint, str):
        return endpoint
    host, port = endpoint[:2]  # an IPv6 socket's own address has two more parts
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def read_exactly(file: io.BufferedIOBase, size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise ConnectionError("the connection was closed")
    return data


def connect(endpoint: Endpoint, deadline: float) -> DeadlineSocket:
    """Connect to the first of the endpoint's addresses that answers."""
    if isinstance(endpoint, str):
        return _connect_to(AF_UNIX, endpoint, deadline, addresses_left=1)
    *others, last = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
    for tried, (family, _, _, _, address) in enumerate(others):
        with contextlib.suppress(OSError):
            return _connect_to(family, address, deadline, addresses_left=len(others) + 1 - tried)
    family, _, _, _, address = last
    return _connect_to(family, address, deadline, addresses_left=1)


def _connect_to(
    family: int, address: str | tuple[object, ...], deadline: float, addresses_left: int
) -> DeadlineSocket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        # An IPv6 address that leads nowhere must leave time for the IPv4 one.
        time_left = max(deadline - time.monotonic(), 0.001)
        sock.settimeout(time_left / addresses_left)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # a Unix socket has no such option
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        sock.connect(address)
    except BaseException:
        sock.close()
        raise
    return DeadlineSocket(sock)


class DeadlineSocket:
    """A socket whose reads and writes raise `TimeoutError` once a deadline has passed.

    A socket's own timeout starts anew with every byte, so a trickle would last for ever.
    One thread at a time may use the socket. Only `interrupt` may be called from another.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.is_unix = sock.family == AF_UNIX
        self._pid = os.getpid()
        self._deadline = 0.0
        # Under `set_min_rate`, each byte received postpones the deadline by `_seconds_per_byte`,
        # but to no more than `_max_lag` from now.
        self._seconds_per_byte = 0.0
        self._max_lag = 0.0
        self._is_interrupted = False
        self._timeout = _STEP_SECONDS
        sock.settimeout(_STEP_SECONDS)
        if not self.is_unix:
            # The peer may have reset the connection already. The first read will report that.
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _TCP_OPTIONS.items():
                    if hasattr(socket, name):
                        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        self._seconds_per_byte = 0.0

    def set_min_rate(self, bytes_per_second: float, max_lag: float) -> None:
        """Have no fixed deadline, but time out if input falls `max_lag` seconds behind a rate."""
        self._deadline = time.monotonic() + max_lag
        self._seconds_per_byte = 1 / bytes_per_second
        self._max_lag = max_lag

    def send(self, data: Buffer) -> None:
        sent = 0
        if sys.platform == "linux" and self._pid == os.getpid():
            # There is nearly always room, and `socket.send` would spend a system call on asking.
            try:  # noqa: SIM105  (`suppress` is too slow for every message)
                sent = os.write(self._socket.fileno(), data)
            except BlockingIOError:
                pass
        while sent < len(data):
            sent += self._until_deadline(self._socket.send, memoryview(data)[sent:])

    def receive_into(self, buffer: bytearray | memoryview) -> int:
        """Wait for at least one byte, and return the count. It is 0 if the peer has hung up."""
        count = self._until_deadline(self._socket.recv_into, buffer)
        if self._seconds_per_byte:
            postponed = self._deadline + count * self._seconds_per_byte
            self._deadline = min(postponed, time.monotonic() + self._max_lag)
        return count

    def has_peer_left(self) -> bool:
        """Ask only while the peer has nothing to say, since any input is taken for its hang-up."""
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
        # Closing would do neither while a forked child has a copy of the descriptor. But in that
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

    def _until_deadline(
        self, operation: Callable[[bytearray | memoryview], int], buffer: bytearray | memoryview
    ) -> int:
        """Repeat a send or a receive until it succeeds, or the deadline has passed."""
        while True:
            # Under gevent, a fork carries calls in progress into the child. If the child sent a
            # record too, TLS would use one nonce twice.
            if self._pid != os.getpid():
                raise ConnectionError("the connection belongs to the parent process")
            time_left = self._deadline - time.monotonic()
            if time_left <= 0:
                raise TimeoutError("timed out")
            timeout = min(time_left, _STEP_SECONDS)
            if timeout != self._timeout:
                self._timeout = timeout
                self._socket.settimeout(timeout)
            try:
                return operation(buffer)
            except TimeoutError as error:
                if error.errno is not None:  # not our timeout: the kernel has given up on the peer
                    raise
                if self._is_interrupted:
                    raise ConnectionError("the connection was closed") from None


class PlainStream(io.RawIOBase):
    """The unencrypted stream of a Unix socket, which lies in a private folder."""

    def __init__(self, sock: DeadlineSocket) -> None:
        self._socket = sock

    def send(self, parts: Iterable[Buffer]) -> None:
        for part in parts:
            self._socket.send(part)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._socket.receive_into(buffer)


class TlsStream(io.RawIOBase):
    """TLS 1.3 on a `DeadlineSocket`.

    OpenSSL works on buffers in memory, and never sees the socket. So one system call carries many
    records, the socket's deadline and gevent apply as they are, and closing writes nothing.
    """

    def __init__(self, sock: DeadlineSocket, context: ssl.SSLContext) -> None:
        self._socket = sock
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        # Not a bytearray, which would write to its pages and so take memory for all of them.
        self._received = np.empty(_CHUNK_BYTES, np.uint8).data
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        with _no_fork():
            self._session = context.wrap_bio(self._incoming, self._outgoing, is_server)

    def advance_handshake(self) -> bool:
        """Send what this side has to say so far. Returns whether the handshake is complete."""
        try:
            with _no_fork():
                self._session.do_handshake()
        except ssl.SSLWantReadError:
            self._flush()
            return False
        except ssl.SSLError as error:
            raise ConnectionError(f"the TLS handshake failed ({error.reason})") from None
        self._flush()
        return True

    def finish_handshake(self) -> None:
        while not self.advance_handshake():
            if not self._receive():
                raise ConnectionError("the connection was closed")

    def peer_certificate(self) -> bytes:
        certificate = self._session.getpeercert(binary_form=True)
        if certificate is None:
            raise ConnectionError("the server has shown no certificate")
        return certificate

    def send(self, parts: Iterable[Buffer]) -> None:
        """Send flat byte buffers without joining them."""
        for part in parts:
            unsent = memoryview(part)
            while unsent:
                if self._outgoing.pending >= _CHUNK_BYTES:
                    self._flush()
                count = self._session.write(unsent[:_CHUNK_BYTES])
                unsent = unsent[count:]
        self._flush()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Wait for one record, and decrypt all that have come. 0 means that the peer hung up."""
        incoming = self._incoming
        session = self._session
        size = len(buffer)
        filled = 0
        # `read` would tell too, but its exception costs more than a small record does.
        needs_data = not incoming.pending and not session.pending()
        while not filled:
            if needs_data and not self._receive():
                return 0
            try:
                while filled < size:
                    # Given a buffer, `read` returns a count. Its stub says bytes.
                    count: int = session.read(_CHUNK_BYTES, buffer[filled:])  # type: ignore[assignment]
                    filled += count
                    if not count or not incoming.pending:
                        return filled
            except ssl.SSLWantReadError:
                needs_data = True  # the rest of a record is still on its way
            except ssl.SSLError as error:
                raise ConnectionError(f"data was changed on its way ({error.reason})") from None
        return filled

    def _receive(self) -> bool:
        """Pass the socket's next bytes to OpenSSL. Returns False if the peer has hung up."""
        count = self._socket.receive_into(self._received)
        self._incoming.write(self._received[:count])
        return count > 0

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._socket.send(self._outgoing.read())


class ServerIdentity(NamedTuple):
    context: ssl.SSLContext
    #: In DER, as a client receives it.
    certificate: bytes


def new_server_identity() -> ServerIdentity:
    """Make a self-signed certificate. The proofs of the key in `protocol.py` vouch for it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    pem = serialization.Encoding.PEM
    password = secrets.token_hex(32).encode()
    name = x509.Name.from_rfc4514_string("CN=lazyres")
    with _no_fork(), tempfile.TemporaryDirectory(prefix="lazyres-tls-") as folder:
        private_key = ec.generate_private_key(ec.SECP256R1())
        certificate = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=private_key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=datetime.datetime(2000, 1, 1),
            not_valid_after=datetime.datetime(9999, 12, 31),
        ).sign(private_key, hashes.SHA256())

        # `ssl` loads a private key only from a file, and a deleted file may stay on the disk.
        # So the key is written encrypted, with a password that never leaves memory.
        encrypted_key = private_key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
        )
        path = Path(folder, "server.pem")
        path.write_bytes(encrypted_key + certificate.public_bytes(pem))

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0  # clients resume no session
        context.load_cert_chain(path, password=password)
    return ServerIdentity(context, certificate.public_bytes(serialization.Encoding.DER))


@functools.cache
def client_context() -> ssl.SSLContext:
    """A context that takes any certificate. The key's proof shows whether it is the server's."""
    with _no_fork():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


_fork_lock = threading.RLock()  # held during a fork
_threads_in_openssl: set[int] = set()


@contextlib.contextmanager
def _no_fork() -> Iterator[None]:
    """Make a fork by another thread wait for the block, which must not wait for the network.

    While it sets up TLS, OpenSSL holds process-wide locks and Python releases the GIL. A child that
    is forked at that moment would wait for those locks for ever. Blocks do not wait for each other:
    behind one lock, the handshakes of a job's many workers would time out.
    """
    thread = threading.get_ident()
    try:
        with _fork_lock:
            _threads_in_openssl.add(thread)
        yield
    finally:
        _threads_in_openssl.discard(thread)


def _before_fork() -> None:
    _fork_lock.acquire()
    # A signal handler may fork while its own thread is in a block, so that thread is left out.
    while _threads_in_openssl - {threading.get_ident()}:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_fork_lock.release, after_in_child=_fork_lock.release
    )
