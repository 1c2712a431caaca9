"""The members of a tar, which has no directory: `tarfile` goes from header to header.

That may take an hour, so what has been found is written to a journal. After a kill, the next
process goes on from there.
"""

import contextlib
import json
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from lazyres._os.files import open_descriptor
from lazyres._storage.archives.entries import IN_TAR, SPARSE, Entry, Link, Member, damaged, unusable
from lazyres._storage.archives.scanner import Scanner
from lazyres._storage.file import File

BLOCK = tarfile.BLOCKSIZE
# Writers fill the last record with zeros. Besides the usual size, these are in use for tapes.
_RECORD_SIZES = [126 * BLOCK, *(BLOCK << power for power in range(5, 12))]
# `tarfile` reads a long name or a pax header whole, whatever length it states.
_LONGEST_HEADER = 16 << 20
_MAGIC_AT = 257
_PREFIX_AT = 345
_GNU_MAGIC = b"ustar  \0"
_APPLE_DOUBLE = b"\0\5\x16\7"


def is_tar(name: str, first_block: bytes) -> bool:
    if first_block == bytes(BLOCK):  # an empty tar, or any file that was never filled
        return not name.lower().endswith(".zip")
    if first_block.startswith(b"ustar", _MAGIC_AT):
        return True
    try:  # the oldest format has only its checksum to go by
        tarfile.TarInfo.frombuf(first_block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def tar_members(archive: File, journal_path: Path) -> Iterator[Member]:
    """The files and links, in the archive's order."""
    position = 0
    with open(journal_path, "a+", encoding="latin-1", opener=open_descriptor) as journal:
        for start, stop, member in _read_journal(journal):
            # Where the disk has no locks, several processes write their lines in any order.
            if start == position:
                position = stop
                if member is not None:
                    yield member

        journal.write("\n")  # the last line may be unfinished
        scanner = _HeaderScanner(archive)
        scanner.before_fetch = journal.flush
        with scanner.running():
            for stop, member in _scan(archive, scanner, position):
                journal.write(json.dumps([position, stop, member]) + "\n")
                position = stop
                if member is not None:
                    yield member
            _require_end(archive, scanner, position)


def _read_journal(journal: TextIO) -> Iterator[tuple[int, int, Member | None]]:
    journal.seek(0)
    for line in journal:
        with contextlib.suppress(ValueError, TypeError):
            start, stop, member = json.loads(line)
            if member is not None:
                name, values = member
                member = (name, Link(*values) if len(values) == 2 else Entry(*values))
            yield start, stop, member


class _HeaderScanner(Scanner):
    def read(self, size: int, /) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header states a length of {size:,} bytes")
        return super().read(size)


def _scan(archive: File, scanner: Scanner, start: int) -> Iterator[tuple[int, Member | None]]:
    """Give where each member from `start` on ends, and the member if it is to be shown."""
    scanner.seek(start)
    try:
        tar = tarfile.TarFile(fileobj=cast(IO[bytes], scanner), encoding="utf-8")
        # It has read the first header. After an invalid one, `next` would go on with the second.
        if tar.firstmember is None:  # type: ignore[attr-defined]
            return
        while (info := tar.next()) is not None:
            # It would keep an object for each member.
            tar.members.clear()  # type: ignore[attr-defined]
            if info.size < 0 or tar.offset <= start:
                raise tarfile.ReadError("a size is negative")
            if info.offset_data + _packed_size(info) > tar.offset:
                raise tarfile.ReadError("a sparse file has more pieces than data")
            start = tar.offset
            yield start, _member_of(info, scanner)
    except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        raise damaged(archive, f"it cannot be read after byte {start:,} ({error})") from None


def _member_of(info: tarfile.TarInfo, scanner: Scanner) -> Member | None:
    offset = info.offset_data - BLOCK
    header = scanner.read_at(offset, BLOCK)
    name = info.name
    if header.startswith(_GNU_MAGIC, _MAGIC_AT) and header[_PREFIX_AT]:
        # An incremental archive has a time where other formats have the start of the name.
        name = name.removeprefix(header[_PREFIX_AT:].partition(b"\0")[0].decode("latin-1") + "/")
    if info.issym() or info.islnk():
        return name, Link(info.linkname, is_hard=info.islnk())
    if not info.isreg():
        return None

    header_crc = zlib.crc32(header)
    is_hidden = name.rpartition("/")[2].startswith("._")
    if is_hidden and scanner.read_at(info.offset_data, 4) == _APPLE_DOUBLE:
        return None  # macOS keeps another file's attributes there, and hides it too
    if info.sparse is None:
        return name, Entry(info.size, IN_TAR, offset, BLOCK, info.size, header_crc)

    pieces = _sparse_pieces(info)
    if any(start < 0 or length < 0 or start + length > info.size for start, length in pieces):
        raise tarfile.ReadError("a sparse file has a piece outside it")
    text = ",".join(f"{start}+{length}" for start, length in pieces if length)
    return name, Entry(info.size, SPARSE, offset, BLOCK, _packed_size(info), header_crc, 0, text)


def _sparse_pieces(info: tarfile.TarInfo) -> list[tuple[int, int]]:
    """The start and the length of each. The type stubs take them for bytes."""
    return cast("list[tuple[int, int]]", info.sparse or [])


def _packed_size(info: tarfile.TarInfo) -> int:
    return sum(length for _, length in _sparse_pieces(info))


def _require_end(archive: File, scanner: Scanner, end: int) -> None:
    """`tarfile` takes a cut or damaged header for the end, which really is a block of zeros."""
    if scanner.read_at(end, BLOCK) != bytes(BLOCK):
        raise damaged(archive, f"it has neither a header nor its end at byte {end:,}")
    records = [size for size in _RECORD_SIZES if archive.size % size == 0]
    most_padding = 2 * BLOCK + max(records, default=tarfile.RECORDSIZE)
    # More zeros than that are what a download has reserved, and never filled.
    if archive.size - end > most_padding or scanner.read_at(end, most_padding).strip(b"\0"):
        raise unusable(
            archive,
            f"it ends at byte {end:,}, and then goes on. Download it again if it is damaged or "
            "unfinished, and join tars with `tar -A` instead of `cat`",
        )
