"""Unpacking a zip's member or a whole compressed tar, with a bound on the memory at each step."""

import bz2
import contextlib
import dataclasses
import errno
import functools
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator

from lazyres._storage.archives.entries import damaged
from lazyres._storage.archives.scanner import Scanner
from lazyres._storage.backend import ChangedError, Version
from lazyres._storage.cache_folder import CacheSettings
from lazyres._storage.copies import local_copy
from lazyres._storage.file import File, LocalFile, ReopenableFile
from lazyres._storage.progress import Progress

_STEP_BYTES = 1 << 20
# LZMA's largest preset needs 65 MB, and 7-Zip's 256 MB. A damaged header may ask for 4 GB.
_LZMA_MEMORY = 1 << 30


@dataclasses.dataclass
class Unpacked:
    """The content of compressed data, as `local_copy` takes it."""

    name: str
    identity: str
    version: Version
    cache: CacheSettings | None
    size: int | None
    pieces: Callable[[], Iterator[bytes]]


class UnpackedFile(File):
    """Compressed data cannot seek, so this reads a copy of its content on the local disk."""

    is_remote = True  # no library can open it by its name
    is_on_disk = True

    def __init__(
        self,
        packed: File,
        pieces: Callable[[], Iterator[bytes]],
        size: int | None,
        cache_only: bool,
    ) -> None:
        self.name = packed.name
        self.identity = packed.identity
        self.version = packed.version
        self.cache = packed.cache
        # A copy of `packed` may be made from ranges of this one, so the two differ in identity.
        identity = f"{self.identity} unpacked"
        content = Unpacked(self.name, identity, self.version, self.cache, size, pieces)
        self._copy = ReopenableFile(functools.partial(_open_copy, content, cache_only))
        self.size = self._copy.get().value.size

    def is_version(self, version: Version) -> bool:
        return version == self.version

    def _read(self, start: int, stop: int) -> bytes:
        opened = self._copy.get()
        with contextlib.suppress(ChangedError):
            return opened.value.read(start, stop)
        self._copy.close()  # the cache has been cleared
        opened = self._copy.get()
        return opened.value.read(start, stop)


@contextlib.contextmanager
def _open_copy(content: Unpacked, cache_only: bool) -> Iterator[LocalFile]:
    with local_copy(content, cache_only=cache_only) as path, LocalFile.at(path) as file:
        yield file


def unpacked_tar(packed: File, progress: Progress) -> File:
    """The content of a file that `is_compressed`, which is unpacked once into the cache."""

    def pieces() -> Iterator[bytes]:
        for piece in _unpack_file(packed):
            progress.add(0)
            yield piece

    try:
        return UnpackedFile(packed, pieces, size=None, cache_only=True)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        state = "There is no `cache`" if packed.cache is None else "The `cache` or its disk is full"
        raise OSError(
            errno.ENOSPC,
            f"{packed.name} is a compressed tar, which has no random access, so it is unpacked "
            f'once into the cache. {state}. Give one with room for all of it, as in cache="200GB", '
            "or use a plain tar or a zip.",
        ) from None


class BadData(Exception):
    """Compressed bytes cannot be unpacked."""


def _inflate(packed: Iterable[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits=-zlib.MAX_WBITS)
    for piece in packed:
        while piece and not inflater.eof:
            try:
                yield inflater.decompress(piece, _STEP_BYTES)
            except zlib.error as error:
                raise BadData(error) from None
            piece = inflater.unconsumed_tail
    yield inflater.flush()


def _unpack_with(
    unpacker: bz2.BZ2Decompressor | lzma.LZMADecompressor, packed: Iterable[bytes]
) -> Iterator[bytes]:
    for piece in packed:
        while not unpacker.eof and (piece or not unpacker.needs_input):
            try:
                yield unpacker.decompress(piece, _STEP_BYTES)
            except (OSError, lzma.LZMAError) as error:
                raise BadData(error) from None
            piece = b""


def _unpack_bzip2(packed: Iterable[bytes]) -> Iterator[bytes]:
    return _unpack_with(bz2.BZ2Decompressor(), packed)


def _unpack_lzma(packed: Iterable[bytes]) -> Iterator[bytes]:
    def as_lzma_file() -> Iterator[bytes]:
        # A zip has 4 bytes of its own before LZMA's settings, and lacks the size after them.
        pieces = iter(packed)
        first = next(pieces, b"")
        yield first[4:9] + b"\xff" * 8 + first[9:]
        yield from pieces

    return _unpack_with(lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY), as_lzma_file())


#: By the number of a zip's method.
UNPACKERS: dict[int, Callable[[Iterable[bytes]], Iterator[bytes]]] = {
    8: _inflate,
    12: _unpack_bzip2,
    14: _unpack_lzma,
}

# By the first bytes of a file.
_FILE_OPENERS: dict[bytes, Callable[..., io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}


def is_compressed(first_bytes: bytes) -> bool:
    return first_bytes.startswith(tuple(_FILE_OPENERS))


def _unpack_file(file: File) -> Iterator[bytes]:
    scanner = _FileObject(file)
    first_bytes = scanner.read_at(0, 8)
    opener = next(each for start, each in _FILE_OPENERS.items() if first_bytes.startswith(start))
    with scanner.running(), opener(scanner) as unpacked:
        try:
            while piece := unpacked.read(_STEP_BYTES):
                yield piece
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if scanner.is_reading:  # so the error is the source's
                raise
            raise damaged(file, f"it cannot be unpacked ({error})") from None


class _FileObject(Scanner):
    is_reading = False

    def read(self, size: int, /) -> bytes:
        self.is_reading = True
        data = super().read(size)
        self.is_reading = False
        return data
