"""Makes a `Channel` of a socket: TLS, and in it both sides' proofs that they have the key.

    both, in the clear: MAGIC, version, nonce
    both: the handshake of TLS 1.3, except on a Unix socket
    client: proof
    server: verdict, and if that is ACCEPTED: its limit on requests, proof

A proof is an HMAC of its side's name, both nonces and the hash of the server's certificate. So it
cannot be replayed or reflected. A relay that ends the TLS session itself must show a certificate of
its own, and then the client's proof is not the one that the server expects.

The client goes first, so that connecting to a server yields nothing to guess the key from.
"""

import hashlib
import hmac
import io
import os
import struct
from collections.abc import Callable

from lazyres.rpc.codec import read_exactly
from lazyres.rpc.errors import ProtocolError
from lazyres.rpc.sockets import DeadlineSocket, PlainStream
from lazyres.rpc.tls import ServerIdentity, TlsStream, client_context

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
