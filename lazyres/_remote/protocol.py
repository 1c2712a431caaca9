"""What a client and a server agree on besides the codec: the handshake, and how errors travel.

The handshake makes a `Channel` of a socket:

    both, in the clear:  a hello, which is "lazyres", the version and a nonce
    both:                the handshake of TLS 1.3, except on a Unix socket
    client:              its proof of the key
    server:              its verdict, and if it accepts: its limit on requests, and its own proof

A proof is an HMAC of its side's name, both hellos and the hash of the server's certificate. So it
cannot be replayed or reflected. A proxy that ends the TLS session itself must show a certificate of
its own, and then the client's proof is not the one that the server expects. The client proves
first, so that connecting to a server yields nothing to guess the key from.
"""

from __future__ import annotations

import hashlib
import hmac
import io
import os
import struct
import traceback
from collections.abc import Callable
from typing import NamedTuple

from lazyres._remote.sockets import (
    DeadlineSocket,
    PlainStream,
    ServerIdentity,
    TlsStream,
    client_context,
    read_exactly,
)
from lazyres._stored import public, stored

#: No message is larger, in either direction. A server sets its own, lower limit on requests.
MAX_MESSAGE_BYTES = 2**32
#: What precedes each request: the id of a connection, and the number of the call on it, from 1.
CALL_ID = struct.Struct("<32sQ")

_MAGIC = b"lazyres"
_VERSION = 2
_NONCE_BYTES = 32
_PROOF_BYTES = 32
_REQUEST_LIMIT = struct.Struct("<Q")

# The server's verdicts.
_ACCEPTED = b"Y"
_WRONG_KEY = b"K"
_FULL = b"B"

# An exception may quote a huge argument. Its message and its traceback are cut to this length.
_MAX_TEXT_LENGTH = 20_000


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow. Trying again will not help."""


class WrongKey(Exception):
    """The two sides' keys differ. It is not a `PermissionError`, which a firewall raises too."""


class ServerFull(ConnectionError):
    """Every connection that the server allows has a call in progress."""


class Channel:
    """A connection after its handshake, for one thread at a time."""

    def __init__(
        self, sock: DeadlineSocket, stream: TlsStream | PlainStream, server_hello: bytes
    ) -> None:
        self.socket = sock
        self.reader = io.BufferedReader(stream)
        self.send = stream.send
        self.close = sock.close
        #: The server's nonce, by which both sides know this connection.
        self.id = server_hello[-_NONCE_BYTES:]
        #: For the client: the largest request that the server takes.
        self.max_request_bytes = 0
        self._calls = 0

    def new_call_id(self) -> bytes:
        self._calls += 1
        return CALL_ID.pack(self.id, self._calls)


def resolve_key(authkey: str | bytes | None) -> bytes:
    """The bytes of `authkey`, or of `LAZYRES_AUTHKEY` if that is None."""
    if authkey is None:
        authkey = os.environ.get("LAZYRES_AUTHKEY", "")
    if not isinstance(authkey, str | bytes):
        raise TypeError(f"authkey must be str or bytes, not {type(authkey).__name__}.")
    if not authkey:
        raise ValueError(
            "Remote objects need a key. Pass authkey or set LAZYRES_AUTHKEY, to the same secret on "
            'both sides. To make one: python -c "import secrets; print(secrets.token_hex(32))"'
        )
    if isinstance(authkey, str):
        return authkey.encode("utf-8", "surrogateescape")
    return authkey


def greet_server(sock: DeadlineSocket, key: bytes) -> Channel:
    """Run the client's side of the handshake."""
    client_hello = _new_hello()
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
    if verdict == _FULL:
        raise ServerFull("the server is full; raise its max_connections")
    if verdict != _ACCEPTED:
        raise WrongKey("refused the key")
    limit = read_exactly(channel.reader, _REQUEST_LIMIT.size)
    if not _receives_proof(channel, _proof(key, b"server", session + limit)):
        raise WrongKey("could not prove that it has the key")
    (channel.max_request_bytes,) = _REQUEST_LIMIT.unpack(limit)
    return channel


def greet_client(
    sock: DeadlineSocket,
    key: bytes,
    identity: ServerIdentity,
    max_request_bytes: int,
    admit: Callable[[Channel], bool],
) -> Channel:
    """Run the server's side. Once the client has proved the key, `admit` says if there is room."""
    server_hello = _new_hello()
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
    if not _receives_proof(channel, _proof(key, b"client", session)):
        channel.send([_WRONG_KEY])
        raise WrongKey("a wrong key, or a proxy on the way that decrypts TLS")
    if not admit(channel):
        channel.send([_FULL])
        raise ConnectionError("every connection is in use")
    limit = _REQUEST_LIMIT.pack(max_request_bytes)
    channel.send([_ACCEPTED + limit + _proof(key, b"server", session + limit)])
    return channel


def _new_hello() -> bytes:
    return _MAGIC + bytes([_VERSION]) + os.urandom(_NONCE_BYTES)


def _read_hello(sock: DeadlineSocket, peer: str) -> bytes:
    """Read the hello and not one byte more, since what follows belongs to TLS."""
    hello = b""
    size = len(_MAGIC) + 1 + _NONCE_BYTES
    while len(hello) < size:
        piece = bytearray(size - len(hello))
        count = sock.receive_into(piece)
        if not count:
            raise ConnectionError("the connection was closed")
        hello += piece[:count]
        # Another service may send a few bytes and then wait, so each piece is checked at once.
        if not _MAGIC.startswith(hello[: len(_MAGIC)]):
            raise ProtocolError("something other than the lazyres protocol")
        if len(hello) > len(_MAGIC):
            _check_version(hello[len(_MAGIC)], peer)
    return hello


def _check_version(version: int, peer: str) -> None:
    if version != _VERSION:
        older = f"the {peer}" if version < _VERSION else "this side"
        raise ProtocolError(
            f"version {version} of the protocol, and this side speaks version {_VERSION}. "
            f"Upgrade lazyres on {older}"
        )


def _session_id(server_hello: bytes, client_hello: bytes, certificate: bytes) -> bytes:
    return server_hello + client_hello + hashlib.sha256(certificate).digest()


def _proof(key: bytes, side: bytes, session: bytes) -> bytes:
    return hmac.digest(key, side + session, "sha256")


def _receives_proof(channel: Channel, expected: bytes) -> bool:
    return hmac.compare_digest(read_exactly(channel.reader, _PROOF_BYTES), expected)


@public
class RemoteError(Exception):
    """A remote object's method raised. `remote_type` and `remote_traceback` say what and where.

        try:
            row = self.table.lookup(key)
        except lazyres.RemoteError as error:
            print(error.remote_traceback)

    A `KeyError`, `IndexError`, `ValueError` or `TypeError` is also caught as that builtin.
    """

    remote_type = ""
    remote_traceback = ""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's would quote the message and escape its lines


@stored
class RemoteKeyError(RemoteError, KeyError):
    pass


@stored
class RemoteIndexError(RemoteError, IndexError):
    pass


@stored
class RemoteValueError(RemoteError, ValueError):
    pass


@stored
class RemoteTypeError(RemoteError, TypeError):
    pass


# By the name of the builtin that each is also caught as.
_REMOTE_CLASSES: dict[str, type[RemoteError]] = {
    "KeyError": RemoteKeyError,
    "IndexError": RemoteIndexError,
    "ValueError": RemoteValueError,
    "TypeError": RemoteTypeError,
}


class RemoteFailure(NamedTuple):
    """A served object's exception as plain data. It is sent as a tuple of these four."""

    type_name: str
    message: str
    traceback: str
    #: The name of the builtin that the caller can catch it as, or "".
    builtin_name: str

    @classmethod
    def from_error(cls, error: BaseException) -> RemoteFailure:
        try:
            message = str(error)
        except Exception:
            message = "<its __str__ failed>"
        trace = "".join(traceback.format_exception(error))
        kind = type(error)
        return cls(kind.__name__, _shorten(message), _shorten(trace), builtin_to_catch(kind))

    def to_error(self, method: str, peer: str) -> RemoteError:
        kind = _REMOTE_CLASSES.get(self.builtin_name, RemoteError)
        error = kind(
            f"{self.type_name}: {self.message}\n\n"
            f"Raised by {method}() at {peer}:\n{self.traceback.rstrip()}"
        )
        error.remote_type = self.type_name
        error.remote_traceback = self.traceback
        return error


def builtin_to_catch(kind: type) -> str:
    """The name of the builtin that a remote exception of this class is also caught as, or ""."""
    for builtin in (KeyError, IndexError, ValueError, TypeError):
        if issubclass(kind, builtin):
            return builtin.__name__
    return ""


def _shorten(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    half = _MAX_TEXT_LENGTH // 2
    return f"{text[:half]}\n[...]\n{text[-half:]}"
