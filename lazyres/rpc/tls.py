"""TLS 1.3 on top of a `DeadlineSocket`, and the throwaway certificate of a server.

No authority vouches for the certificate. Its hash is part of the key's proof: see `handshake.py`.

OpenSSL works on buffers in memory here, and never sees the socket. So one system call carries many
records, the socket's deadline and gevent apply as they are, and closing writes nothing.
"""

from __future__ import annotations

import datetime
import functools
import io
import secrets
import ssl
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lazyres.rpc.fork_guard import no_fork
from lazyres.rpc.sockets import DeadlineSocket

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
