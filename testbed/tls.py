"""A throwaway certificate authority, and a certificate from it for 127.0.0.1."""

from __future__ import annotations

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa


class _Party(NamedTuple):
    name: str
    key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def write_certificates(folder: Path, like_s3: bool = False) -> Path:
    """Write `ca.crt`, `public.crt` and `private.key`, the names that MinIO looks for.

    With `like_s3` a client has as much to parse and verify as with S3: the server also sends an
    intermediate certificate, and the root's as signed by an older root, both with RSA keys. Its own
    key is elliptic all the same, since signing with RSA would take the clients' cores.
    """
    server = _Party("127.0.0.1", ec.generate_private_key(ec.SECP256R1()))
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    authority = x509.BasicConstraints(ca=True, path_length=None)
    if like_s3:
        root, older_root, intermediate = (
            _Party(f"lazyres test {name}", rsa.generate_private_key(65537, 2048))
            for name in ("CA", "older CA", "intermediate")
        )
        chain = _issue(server, intermediate, loopback)
        chain += _issue(intermediate, root, authority)
        chain += _issue(root, older_root, authority)
    else:
        root = _Party("lazyres test CA", ec.generate_private_key(ec.SECP256R1()))
        chain = _issue(server, root, loopback)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ca.crt").write_bytes(_issue(root, root, authority))
    (folder / "public.crt").write_bytes(chain)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "private.key").write_bytes(
        server.key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    )
    return folder


def _issue(owner: _Party, issuer: _Party, extension: x509.ExtensionType) -> bytes:
    now = datetime.datetime.now(datetime.timezone.utc)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={issuer.name}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={owner.name}"),
        public_key=owner.key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - day,
        not_valid_after=now + day,
    )
    is_authority = isinstance(extension, x509.BasicConstraints)
    # From Python 3.13 on, a certificate without these is refused.
    for required in (
        x509.SubjectKeyIdentifier.from_public_key(owner.key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.key.public_key()),
        x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False),
    ):
        builder = builder.add_extension(required, critical=False)
    signed = builder.add_extension(extension, critical=True).sign(issuer.key, hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM)
