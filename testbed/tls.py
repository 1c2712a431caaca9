"""A throwaway certificate authority, and a certificate from it for 127.0.0.1."""

from __future__ import annotations

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificates(folder: Path) -> Path:
    """Write `ca.crt`, `public.crt` and `private.key`, the names that MinIO looks for."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)

    def issue(name: str, owner: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=lazyres test CA"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=owner.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - day,
            not_valid_after=now + day,
        )
        # From Python 3.13 on, a certificate without these is refused.
        for required in (
            x509.SubjectKeyIdentifier.from_public_key(owner.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            x509.KeyUsage(True, False, False, False, False, owner is ca_key, False, False, False),
        ):
            builder = builder.add_extension(required, critical=False)
        signed = builder.add_extension(extension, critical=True).sign(ca_key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    authority = x509.BasicConstraints(ca=True, path_length=0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ca.crt").write_bytes(issue("lazyres test CA", ca_key, authority))
    (folder / "public.crt").write_bytes(issue("127.0.0.1", key, loopback))
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "private.key").write_bytes(
        key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    )
    return folder
