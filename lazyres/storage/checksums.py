"""The checksums that servers state in their response headers."""

import binascii
import functools
import hashlib
import re
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lazyres.core.log import warn_once

_ALGORITHMS = ("crc64nvme", "crc32", "crc32c", "sha256", "sha1", "md5", "sha512")
_SINGLE = {f"x-amz-checksum-{name}": name for name in _ALGORITHMS} | {"content-md5": "md5"}
_LISTS = ("x-goog-hash", "repr-digest", "content-digest", "digest")
_HEADERS = {*_SINGLE, *_LISTS}
_LISTED = re.compile(r"([\w-]+)=:?([\w+/]+=+)")
_CRCS = {"crc32": ("CRC32", 4), "crc32c": ("CRC32C", 4), "crc64nvme": ("CRC64-NVME", 8)}


class Checksum(NamedTuple):
    algorithm: str
    #: In base64.
    value: str

    def matches(self, data: bytes) -> bool:
        digest = _digester(self.algorithm)
        return digest is None or binascii.b2a_base64(digest(data)) == f"{self.value}\n".encode()


def stated_checksum(headers: Mapping[str, str]) -> Checksum | None:
    """One of the checksums in a response's headers, whose names are in lower case."""
    if headers.get("x-goog-stored-content-encoding") == "gzip":
        return None  # Google unpacks such an object on the way, and states the stored one's
    for header in _HEADERS.intersection(headers):
        value = headers[header]
        if header in _LISTS:
            for name, listed in _LISTED.findall(value):
                if (algorithm := name.lower().replace("-", "")) in _ALGORITHMS:
                    return Checksum(algorithm, listed)
        # The base64 of each ends in padding. A value such as "AAAAAA==-3" is made of the checksums
        # of an upload's three parts, and cannot be computed without their sizes.
        elif value[-1:] == "=":
            return Checksum(_SINGLE[header], value)
    return None


@functools.cache
def _digester(algorithm: str) -> Callable[[bytes], bytes] | None:
    if algorithm not in _CRCS:
        return lambda data: hashlib.new(algorithm, data, usedforsecurity=False).digest()
    model, size = _CRCS[algorithm]
    try:
        import anycrc

        crc = anycrc.Model(model).calc
    except ModuleNotFoundError:
        if algorithm != "crc32":
            warn_once(f"{model} checksums are not verified. To verify them: pip install anycrc")
            return None
        crc = zlib.crc32
    return lambda data: int.to_bytes(crc(data), size, "big")
