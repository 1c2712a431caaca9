"""Undoing a `Content-Encoding`, up to a limit: three megabytes of gzip can hold three gigabytes."""

import gzip
import io
import zlib
from collections.abc import Iterator, Mapping

from lazyres._storage.backend import unsized_limit

#: The values of `Content-Encoding` that stand for a compression, in lower case.
COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd")

# An object may unpack to this many bytes, or to this multiple of its packed size if that is more.
# Text shrinks about tenfold. Only near-constant data, such as an empty mask, shrinks a hundredfold.
_MAX_UNPACKED_BYTES = 1 << 30
_MAX_RATIO = 100
_UNPACKED_PIECE = 1 << 20
# Deflate expands about a thousandfold at most, so this much of it unpacks to 4 MB or less.
_PACKED_PIECE = 1 << 12


def content_encoding(headers: Mapping[str, str]) -> str:
    return headers.get("content-encoding", "").lower()


def decompress(data: bytes, encoding: str, name: str, most: int | None = None) -> bytes:
    """Return a body without its `Content-Encoding`, or raise an `OSError` that has `name`.

    A server may keep an object compressed, and send it so although nobody asked for that. `most`
    replaces the limit that holds for objects.
    """
    encoding = encoding.lower()
    if encoding not in COMPRESSIONS or not data:
        return data
    if encoding in ("br", "zstd"):
        raise OSError(
            f"{name} is compressed as {encoding}. For fsspec to unpack it, pass client_kwargs={{}}."
        )
    if most is None:
        most = min(max(_MAX_UNPACKED_BYTES, _MAX_RATIO * len(data)), unsized_limit())

    pieces = _deflate_pieces(data) if encoding == "deflate" else _gzip_pieces(data)
    with io.BytesIO() as unpacked:  # closed, or a traceback would keep its memory
        try:
            for piece in pieces:
                if unpacked.tell() + len(piece) > most:
                    raise OSError(
                        f"{name} unpacks to more than {most:,} bytes. "
                        "Serve it without a Content-Encoding."
                    )
                unpacked.write(piece)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise OSError(f"{name} is sent as {encoding}, but is damaged: {error}") from None
        return unpacked.getvalue()


def _gzip_pieces(data: bytes) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while piece := file.read(_UNPACKED_PIECE):
            yield piece


def _deflate_pieces(data: bytes) -> Iterator[bytes]:
    has_zlib_header = data[0] & 15 == 8  # some servers leave it out
    unpacker = zlib.decompressobj(zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS)
    for start in range(0, len(data), _PACKED_PIECE):
        yield unpacker.decompress(data[start : start + _PACKED_PIECE])
        if unpacker.eof:
            return
    raise EOFError("it is cut off")
