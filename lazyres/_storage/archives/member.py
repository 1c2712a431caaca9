"""`MemberFile`: one member of an archive, read through the archive's `File`."""

import contextlib
import struct
import zlib
from collections.abc import Iterator

from lazyres._runtime.waits import waiting
from lazyres._storage.archives.entries import BROKEN_LINK, IN_TAR, SPARSE, STORED, Entry
from lazyres._storage.archives.unpacking import UNPACKERS, BadData, UnpackedFile
from lazyres._storage.backend import Version, crc32, require_memory
from lazyres._storage.blocks import chunk_cache
from lazyres._storage.file import PIECE_BYTES, File
from lazyres._storage.reader import is_rereading

LOCAL_SIGNATURE = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the lengths of the name and of the extra field
# Ranges of a larger compressed member than this come from a copy on the disk.
_UNPACKED_IN_MEMORY = 16 << 20
# Deflate reaches 1,032 to 1 at most. A member that passes both limits is refused.
_MOST_EXPANSION = 2_000
_HARMLESS_SIZE = 1 << 30


def name_crc(raw_name: bytes) -> int:
    """Some tools turn the slashes in only one of a zip member's two names."""
    return zlib.crc32(raw_name.replace(b"\\", b"/"))


class _Damaged(OSError):
    """A member's bytes have failed a check."""


class MemberFile(File):
    """A whole member is one read of the archive, and is checked against its header and its CRC.

    A range is checked against the CRC only if it ends a run of ranges from the start.
    """

    is_remote = True  # no library can open it by its name

    def __init__(self, archive: File, key: str, entry: Entry, version: Version) -> None:
        self._archive = archive
        self._entry = entry
        self.name = f"{archive.name}/{key}"
        self.identity = f"{archive.identity}/{key}"
        self.version = version
        self.size = entry.size
        self.cache = archive.cache
        self.is_on_disk = archive.is_on_disk
        #: Where its bytes start in the archive. In a zip only the header before them tells.
        self._data_start = entry.offset + entry.overhead if entry.method < STORED else None
        #: How far ranges have followed each other from the start, and their CRC.
        self._run = (0, 0)
        self._was_in_memory = False
        self._copy: File | None = None

    def is_version(self, version: Version) -> bool:
        return version == self.version

    def peek(self, start: int, stop: int) -> bytes | None:
        is_plain = self._entry.method in (STORED, IN_TAR)
        if not is_plain or self._data_start is None or not 0 < start < stop <= self.size:
            return None
        return self._archive.peek(self._data_start + start, self._data_start + stop)

    def pieces(self) -> Iterator[bytes]:
        return self._unpack() if self._entry.method > STORED else super().pieces()

    def check_header(self) -> None:
        self._read_packed(0, 0)

    def _read(self, start: int, stop: int) -> bytes:
        require_memory(self.name, stop - start)
        with contextlib.suppress(_Damaged):
            return self._read_once(start, stop)
        # A server states no checksum for a range, so the damage may have happened on the way.
        token = is_rereading.set(True)
        try:
            return self._read_once(start, stop)
        except _Damaged as error:
            raise OSError(*error.args) from None
        finally:
            is_rereading.reset(token)

    def _read_once(self, start: int, stop: int) -> bytes:
        method = self._entry.method
        if method == IN_TAR:
            return self._read_packed(start, stop)
        if method == STORED:
            return self._read_stored(start, stop)
        if method == SPARSE:
            return self._read_sparse(start, stop)
        if method == BROKEN_LINK:
            raise OSError(f"{self.name} is a link to something that is not in its archive.")
        if stop - start == self.size:
            return b"".join(self._unpack())
        return self._read_unpacked(start, stop)

    def _read_packed(self, start: int, stop: int) -> bytes:
        """A range of the bytes as they lie in the archive. One from 0 brings the header along."""
        entry = self._entry
        if start == 0:
            block_stop = min(entry.offset + entry.overhead + stop, self._archive.size)
            block = self._archive.read(entry.offset, block_stop)
            header_length = self._check_header(block)
            self._data_start = entry.offset + header_length
            if header_length + stop <= len(block):
                return block[header_length : header_length + stop]
        elif self._data_start is None:
            self.check_header()
        assert self._data_start is not None
        return self._archive.read(self._data_start + start, self._data_start + stop)

    def _check_header(self, block: bytes) -> int:
        """Give the length of the header with which `block` starts, if it is this member's."""
        entry = self._entry
        if entry.method < STORED:
            if zlib.crc32(block[: entry.overhead]) == entry.header_crc:
                return entry.overhead
        elif len(block) >= _LOCAL_HEADER.size:
            signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(block)
            name_stop = _LOCAL_HEADER.size + name_length
            if signature == LOCAL_SIGNATURE:
                if name_stop > len(block):
                    block = self._archive.read(entry.offset, entry.offset + name_stop)
                if name_crc(block[_LOCAL_HEADER.size : name_stop]) == entry.header_crc:
                    return int(name_stop + extra_length)
        raise self._damaged("its header is not the one that its archive lists")

    def _read_stored(self, start: int, stop: int) -> bytes:
        if self.size != self._entry.packed_size:
            raise self._damaged("its two sizes differ")
        data = self._read_packed(start, stop)
        run_stop, crc = self._run if start else (0, 0)
        if start == run_stop:
            crc = crc32(data, crc)
            if stop == self.size and crc != self._entry.crc:
                raise self._damaged("it does not match its CRC")
            self._run = (stop, crc)
        return data

    def _read_sparse(self, start: int, stop: int) -> bytes:
        # For each piece in the range: where it goes, where it lies among the others, its length.
        places = []
        packed_start = 0
        for piece in filter(None, self._entry.pieces.split(",")):
            piece_start, length = map(int, piece.split("+"))
            first = max(start, piece_start)
            last = min(stop, piece_start + length)
            if first < last:
                places.append((first - start, packed_start + first - piece_start, last - first))
            packed_start += length

        data = bytearray(stop - start)
        if places:
            _, first, _ = places[0]
            _, last, last_length = places[-1]
            packed = self._read_packed(first, last + last_length)
            for target, source, length in places:
                data[target : target + length] = packed[source - first : source - first + length]
        return bytes(data)

    def _unpack(self) -> Iterator[bytes]:
        entry = self._entry
        unpacker = UNPACKERS.get(entry.method)
        if unpacker is None:
            raise OSError(
                f"{self.name} is compressed with a zip's method {entry.method}, such as Deflate64 "
                "(9), which lazyres cannot unpack. Pack the archive again with `zip` or `tar`."
            )
        if self.size > max(_HARMLESS_SIZE, _MOST_EXPANSION * entry.packed_size):
            raise OSError(
                f"{self.name} would grow from {entry.packed_size:,} to {self.size:,} bytes, which "
                f"is more than {_MOST_EXPANSION:,} times. If that is right, unpack the archive."
            )

        packed = (
            self._read_packed(start, min(start + PIECE_BYTES, entry.packed_size))
            for start in range(0, entry.packed_size, PIECE_BYTES)
        )
        size = 0
        crc = 0
        try:
            for piece in unpacker(packed):
                size += len(piece)
                if size > self.size:
                    break
                crc = crc32(piece, crc)
                if piece:  # so that joining a single piece copies nothing
                    yield piece
        except BadData as error:
            raise self._damaged(f"it cannot be unpacked ({error})") from None
        if (size, crc) != (self.size, entry.crc):
            raise self._damaged("it does not match its size and its CRC")

    def _read_unpacked(self, start: int, stop: int) -> bytes:
        """Compressed data cannot seek, so a range comes from all of it, in memory or on disk."""
        key = (self.identity, self.version)
        data: bytes | None = chunk_cache().peek(key, None)
        if data is not None:
            return data[start:stop]
        # Rows from more members than the memory holds would otherwise unpack one each.
        is_needed_again = self._was_in_memory and start > 0
        if self._copy is None and (self.size > _UNPACKED_IN_MEMORY or is_needed_again):
            self._copy = UnpackedFile(self, self._unpack, self.size, cache_only=False)
        if self._copy is not None:
            return self._copy.read(start, stop)
        with waiting():
            (unpacked,) = chunk_cache().get(key, [None], lambda _: [self.read(0, self.size)])
        self._was_in_memory = True
        return bytes(unpacked[start:stop])

    def _damaged(self, problem: str) -> OSError:
        return _Damaged(f"{self.name} is damaged: {problem}. Copy or download its archive again.")
