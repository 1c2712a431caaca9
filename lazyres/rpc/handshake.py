"""Both sides prove that they have the key, without sending it, before any request is read.

    server: MAGIC, version, nonce
    client: MAGIC, version, nonce, proof
    server: verdict, and if that is ACCEPTED: its limit on requests, proof

A proof is an HMAC of its side's name and of all that was said before it, so it cannot be replayed
or reflected. The client goes first: a peer without the key gets nothing to guess it from.
"""

import hmac
import os
import struct
from collections.abc import Callable

from lazyres.rpc.channel import Channel
from lazyres.rpc.codec import read_exactly
from lazyres.rpc.errors import ProtocolError

MAGIC = b"lazyres"
VERSION = 1
ACCEPTED, WRONG_KEY, FULL = b"Y", b"K", b"B"

_NONCE_BYTES = _PROOF_BYTES = 32
_LIMIT = struct.Struct("<Q")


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


def _hello() -> bytes:
    return MAGIC + bytes([VERSION]) + os.urandom(_NONCE_BYTES)


def _read_hello(channel: Channel) -> bytes:
    for expected in MAGIC:  # one by one, so that junk is refused however short it is
        if read_exactly(channel.reader, 1)[0] != expected:
            raise ProtocolError("something other than the lazyres protocol")
    version = read_exactly(channel.reader, 1)
    if version[0] != VERSION:
        raise ProtocolError(
            f"version {version[0]} of the protocol, and this side speaks version {VERSION}. "
            "Install the same lazyres on both"
        )
    return MAGIC + version + read_exactly(channel.reader, _NONCE_BYTES)


def _proof(key: bytes, side: bytes, said: bytes) -> bytes:
    return hmac.new(key, side + said, "sha256").digest()


def _verify(channel: Channel, expected: bytes) -> bool:
    return hmac.compare_digest(read_exactly(channel.reader, _PROOF_BYTES), expected)


def greet_server(channel: Channel, key: bytes) -> None:
    theirs, mine = _read_hello(channel), _hello()
    channel.send(mine + _proof(key, b"client", theirs + mine))
    verdict = read_exactly(channel.reader, 1)
    if verdict == FULL:
        raise ServerFull("the server is full; raise its max_connections")
    if verdict != ACCEPTED:
        raise WrongKey("refused the key")
    limit = read_exactly(channel.reader, _LIMIT.size)
    if not _verify(channel, _proof(key, b"server", theirs + mine + limit)):
        raise WrongKey("could not prove that it has the key")
    (channel.max_request_bytes,) = _LIMIT.unpack(limit)


def greet_client(
    channel: Channel, key: bytes, max_request_bytes: int, admit: Callable[[Channel], bool]
) -> None:
    """`admit` is asked only about a client that has the key."""
    mine = _hello()
    channel.send(mine)
    theirs = _read_hello(channel)
    if not _verify(channel, _proof(key, b"client", mine + theirs)):
        channel.send(WRONG_KEY)
        raise WrongKey("a wrong key")
    if not admit(channel):
        channel.send(FULL)
        raise ConnectionError("every connection is in use")
    limit = _LIMIT.pack(max_request_bytes)
    channel.send(ACCEPTED + limit + _proof(key, b"server", mine + theirs + limit))
