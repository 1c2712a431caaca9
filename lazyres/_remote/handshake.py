"""Makes a `Channel` of a socket: TLS, and in it both sides' proofs that they have the key.

    both, in the clear: MAGIC, version, nonce
    both: the handshake of TLS 1.3, except on a Unix socket
    client: proof
    server: verdict, and if that is ACCEPTED: its limit on requests, proof

A proof is an HMAC of its side's name, both nonces and the hash of the server's certificate. So it
cannot be replayed or reflected. A relay that ends the TLS session itself must show a certificate of
its own, and then the client's proof is not the one that the server expects.

The client goes first, so that connecting to a server yields nothing to guess the key from.

TLS 1.3 on top of a `DeadlineSocket`, and the throwaway certificate of a server.

No authority vouches for the certificate. Its hash is part of the key's proof: see `handshake.py`.

OpenSSL works on buffers in memory here, and never sees the socket. So one system call carries many
records, the socket's deadline and gevent apply as they are, and closing writes nothing.

Makes a fork wait for other threads that are setting up TLS.

OpenSSL takes process-wide locks there, and Python releases the GIL. A child that is forked at that
moment would wait for those locks for ever. The threads do not wait for each other: behind one lock,
the handshakes of a job's many workers would time out.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import hmac
import io
import os
import secrets
import ssl
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lazyres._remote.codec import read_exactly
from lazyres._remote.errors import ProtocolError
from lazyres._remote.sockets import DeadlineSocket, PlainStream

_entrance = threading.RLock()  # held during a fork
_threads_inside: set[int] = set()


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """For a block that only computes. It must not wait for the network."""
    thread = threading.get_ident()
    try:
        with _entrance:
            _threads_inside.add(thread)
        yield
    finally:
        _threads_inside.discard(thread)


def _before_fork() -> None:
    _entrance.acquire()
    # A signal handler may fork while its own thread is inside.
    while _threads_inside - {threading.get_ident()}:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_entrance.release, after_in_child=_entrance.release
    )


# Encrypted and sent, or received, at a time. Each step in Python costs as much as encrypting tens
# of kilobytes, so most messages should take one. A connection's buffers grow to about this size.
_CHUNK_BYTES = 1 << 19


class ServerIdentity(NamedTuple):
    context: ssl.SSLContext
    #: In DER, as a client receives it.
    certificate: bytes


def new_server_identity() -> ServerIdentity:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    pem = serialization.Encoding.PEM
    password = secrets.token_hex(32).encode()
    name = x509.Name.from_rfc4514_string("CN=lazyres")
    with no_fork(), tempfile.TemporaryDirectory(prefix="lazyres-tls-") as folder:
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
    """Takes any certificate. The key's proof then shows whether it is the server's."""
    with no_fork():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


class TlsStream(io.RawIOBase):
    def __init__(self, sock: DeadlineSocket, context: ssl.SSLContext) -> None:
        self._socket = sock
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        # Not a bytearray, which would write to its pages and so take memory for all of them.
        self._received = np.empty(_CHUNK_BYTES, np.uint8).data
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        with no_fork():
            self._session = context.wrap_bio(self._incoming, self._outgoing, is_server)

    def advance_handshake(self) -> bool:
        """Send what this side has to say so far. True if the handshake is complete."""
        try:
            with no_fork():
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

    def send(self, parts: Iterable[Any]) -> None:
        """Send flat byte buffers without joining them."""
        write = self._session.write
        for part in parts:
            whole = memoryview(part)
            for start in range(0, len(whole), _CHUNK_BYTES):
                if self._outgoing.pending >= _CHUNK_BYTES:
                    self._flush()
                rest = whole[start : start + _CHUNK_BYTES]
                while rest:  # a call may take only one record of 16 KB
                    rest = rest[write(rest) :]
        self._flush()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Waits for one record, and decrypts all that have arrived. 0 if the peer has hung up."""
        incoming = self._incoming
        session = self._session
        size = len(buffer)
        filled = 0
        # Asked first, because the exception below costs more than a small record does.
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
        count = self._socket.receive_into(self._received)
        self._incoming.write(self._received[:count])
        return count > 0

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._socket.send(self._outgoing.read())


MAGIC = b"lazyres"
VERSION = 2
ACCEPTED, WRONG_KEY, FULL = b"Y", b"K", b"B"

_NONCE_BYTES = _PROOF_BYTES = 32
_LIMIT = struct.Struct("<Q")


class Channel:
    """A connection, for one thread at a time."""

    def __init__(
        self, sock: DeadlineSocket, stream: TlsStream | PlainStream, server_hello: bytes
    ) -> None:
        self.socket = sock
        self.reader = io.BufferedReader(stream)
        self.send = stream.send
        #: The server's nonce, by which both sides know this connection.
        self.id = server_hello[-_NONCE_BYTES:]
        #: The largest request that the server takes, as it said in the handshake.
        self.max_request_bytes = 0
        self.requests_sent = 0

    def close(self) -> None:
        self.socket.close()


class WrongKey(Exception):
    """Not a `PermissionError`, which a firewall raises too."""


class ServerFull(ConnectionError):
    pass


def resolve_key(authkey: str | bytes | None) -> bytes:
    if authkey is None:
        authkey = os.environ.get("LAZYRES_AUTHKEY", "")
    if not isinstance(authkey, str | bytes):
        raise TypeError(f"authkey must be str or bytes, not {type(authkey).__name__}.")
    if not authkey:
        raise ValueError(
            "Remote objects need a key. Pass authkey or set LAZYRES_AUTHKEY, to the same secret on "
            'both sides. To make one: python -c "import secrets; print(secrets.token_hex(32))"'
        )
    return authkey.encode("utf-8", "surrogateescape") if isinstance(authkey, str) else authkey


def greet_server(sock: DeadlineSocket, key: bytes) -> Channel:
    client_hello = _hello()
    sock.send(client_hello)
    stream: TlsStream | PlainStream
    if sock.is_unix:
        stream = PlainStream(sock)
        server_hello = _read_hello(sock, "server")
        certificate = b""
    else:
        stream = TlsStream(sock, client_context())
        stream.advance_handshake()  # waiting for the server's hello first would cost a round trip
        server_hello = _read_hello(sock, "server")
        stream.finish_handshake()
        certificate = stream.peer_certificate()

    channel = Channel(sock, stream, server_hello)
    session = _session_id(server_hello, client_hello, certificate)
    channel.send([_proof(key, b"client", session)])
    verdict = read_exactly(channel.reader, 1)
    if verdict == FULL:
        raise ServerFull("the server is full; raise its max_connections")
    if verdict != ACCEPTED:
        raise WrongKey("refused the key")
    limit = read_exactly(channel.reader, _LIMIT.size)
    if not _verify(channel, _proof(key, b"server", session + limit)):
        raise WrongKey("could not prove that it has the key")
    (channel.max_request_bytes,) = _LIMIT.unpack(limit)
    return channel


def greet_client(
    sock: DeadlineSocket,
    key: bytes,
    identity: ServerIdentity,
    max_request_bytes: int,
    admit: Callable[[Channel], bool],
) -> Channel:
    """`admit` is asked only about a client that has the key."""
    server_hello = _hello()
    sock.send(server_hello)
    client_hello = _read_hello(sock, "client")
    stream: TlsStream | PlainStream
    if sock.is_unix:
        stream = PlainStream(sock)
        certificate = b""
    else:
        stream = TlsStream(sock, identity.context)
        stream.finish_handshake()
        certificate = identity.certificate

    channel = Channel(sock, stream, server_hello)
    session = _session_id(server_hello, client_hello, certificate)
    if not _verify(channel, _proof(key, b"client", session)):
        channel.send([WRONG_KEY])
        raise WrongKey("a wrong key, or a proxy on the way that decrypts TLS")
    if not admit(channel):
        channel.send([FULL])
        raise ConnectionError("every connection is in use")
    limit = _LIMIT.pack(max_request_bytes)
    channel.send([ACCEPTED + limit + _proof(key, b"server", session + limit)])
    return channel


def _hello() -> bytes:
    return MAGIC + bytes([VERSION]) + os.urandom(_NONCE_BYTES)


def _read_hello(sock: DeadlineSocket, peer: str) -> bytes:
    """Reads not one byte more, since what follows belongs to TLS."""
    hello = b""
    size = len(MAGIC) + 1 + _NONCE_BYTES
    while len(hello) < size:
        piece = bytearray(size - len(hello))
        count = sock.receive_into(piece)
        if not count:
            raise ConnectionError("the connection was closed")
        hello += piece[:count]
        # After each piece, so that junk is refused however short it is.
        if not MAGIC.startswith(hello[: len(MAGIC)]):
            raise ProtocolError("something other than the lazyres protocol")
        if len(hello) > len(MAGIC):
            _check_version(hello[len(MAGIC)], peer)
    return hello


def _check_version(version: int, peer: str) -> None:
    if version != VERSION:
        older = f"the {peer}" if version < VERSION else "this side"
        raise ProtocolError(
            f"version {version} of the protocol, and this side speaks version {VERSION}. "
            f"Upgrade lazyres on {older}"
        )


def _session_id(server_hello: bytes, client_hello: bytes, certificate: bytes) -> bytes:
    return server_hello + client_hello + hashlib.sha256(certificate).digest()


def _proof(key: bytes, side: bytes, session: bytes) -> bytes:
    return hmac.digest(key, side + session, "sha256")


def _verify(channel: Channel, expected: bytes) -> bool:
    return hmac.compare_digest(read_exactly(channel.reader, _PROOF_BYTES), expected)
