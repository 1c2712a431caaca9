"""The members of a zip, from the directory at its end.

`zipfile` takes 8 s and 500 MB for a million members, so the directory is parsed here. The layouts
are those of PKWARE's APPNOTE, sections 4.3 to 4.6.
"""

import functools
import itertools
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from lazyres._runtime.waits import gather
from lazyres._storage.archives.entries import (
    MAX_MEMBERS,
    STORED,
    Entry,
    Link,
    Member,
    damaged,
    too_many_members,
    unusable,
)
from lazyres._storage.archives.member import LOCAL_SIGNATURE, MemberFile, name_crc
from lazyres._storage.file import File

_END_SIGNATURE = b"PK\5\6"
_END = struct.Struct("<4xH4xHIIH")  # the disk, the count, the directory's size and start, a comment
_END_64_SIGNATURE = b"PK\6\6"
_END_64 = struct.Struct("<16xI12xQQQ20x")  # the first four again, and the locator that follows
_HEADER_SIGNATURE = b"PK\1\2"
_HEADER = struct.Struct("<4sxB2xHH4xIIIHHH6xHI")
_LOCAL_SIZE = struct.Struct("<4s18xI")  # of the header before the data
_FIELD = struct.Struct("<HH")  # an extra field's kind and length
_ZIP64_FIELD = 1
_UINT64 = struct.Struct("<Q")
_UNICODE_NAME_FIELD = 0x7075
_UNICODE_NAME_START = struct.Struct("<BI")  # a version, and the CRC of the name that it replaces
#: A size or an offset of this value stands in the zip64 field.
_IN_ZIP64 = 0xFFFF_FFFF
_ENCRYPTED = 1
_UNIX = 3

_LONGEST_FIELD = 0xFFFF
# A header with the longest name, extra field and comment.
_LONGEST_HEADER = _HEADER.size + 3 * _LONGEST_FIELD
# Enough for the header and the descriptor of nearly every member.
_USUAL_OVERHEAD = 512
_LONGEST_LINK = 4096
# The directory is read in pieces of this size, each of which comes on several connections.
_PIECE_BYTES = 128 << 20

#: A name, size, method, offset, packed size, the name's CRC, the data's, and whether it is a link.
#: There may be millions, so it is a plain tuple.
_Header: TypeAlias = tuple[str, int, int, int, int, int, int, bool]


class _Directory(NamedTuple):
    start: int
    stop: int
    members: int
    #: What to add to each offset. A self-extracting zip has a program before its members.
    shift: int


def zip_members(archive: File) -> Iterator[Member]:
    """The files in the order of the directory, and then the links."""
    links: dict[str, Entry] = {}
    for name, entry, is_link in _entries(archive):
        if is_link and entry.size <= _LONGEST_LINK:
            links[name] = entry
        else:
            links.pop(name, None)
            yield name, entry

    targets = gather([functools.partial(_read_link, archive, *link) for link in links.items()])
    for name, target in zip(links, targets, strict=True):
        yield name, Link(target, is_hard=False)


def zip_member(archive: File, name: str, entry: Entry) -> MemberFile:
    """A member of a zip that has no index."""
    return MemberFile(archive, name, entry, archive.version._replace(size=entry.size))


def _read_link(archive: File, name: str, entry: Entry) -> str:
    return _decode(zip_member(archive, name, entry).read(0, entry.size))


def _entries(archive: File) -> Iterator[tuple[str, Entry, bool]]:
    """Each member that is no folder: its name, its entry, and whether it is a link."""
    directory = _find_directory(archive)
    after_last: _Header = ("", 0, STORED, directory.start, 0, 0, 0, False)
    headers = itertools.chain(_headers(archive, directory), [after_last])
    most_for_empty = 0
    for header, following in itertools.pairwise(headers):
        name, size, method, offset, packed_size, header_crc, crc, is_link = header
        is_folder = name.endswith("/")
        if (is_folder and size) or (crc and not size):
            raise damaged(archive, f"the size of {name!r} is wrong")
        if is_folder or ("__MACOSX/" in name and "/._" in name):  # which macOS hides too
            continue
        # The header before the data may be longer than the one in the directory. Where the next
        # member starts tells how much to fetch, so that one request will do.
        overhead = following[3] - offset - packed_size
        # An empty member is never read. If it takes more room than the others that are empty,
        # damage may have zeroed its size.
        if not size and overhead - len(name) > most_for_empty:
            _require_empty(archive, name, offset)
            most_for_empty = overhead - len(name)
        if not 0 < overhead < _LONGEST_HEADER:
            overhead = _USUAL_OVERHEAD
        yield name, Entry(size, method, offset, overhead, packed_size, header_crc, crc), is_link


def _require_empty(archive: File, name: str, offset: int) -> None:
    signature, size = _LOCAL_SIZE.unpack(archive.read(offset, offset + _LOCAL_SIZE.size))
    if signature != LOCAL_SIGNATURE or size not in (0, _IN_ZIP64):
        raise damaged(archive, f"the size of {name!r} is wrong")


def _find_directory(archive: File) -> _Directory:
    tail_start = max(archive.size - _END_64.size - _END.size - _LONGEST_FIELD, 0)
    tail = archive.read(tail_start, archive.size)
    end = _find_end(tail)
    if end < 0:
        raise damaged(archive, "it is no tar, and has no end of a zip")
    disk, members, size, stated_start, _ = _END.unpack_from(tail, end)
    if end >= _END_64.size and tail.startswith(_END_64_SIGNATURE, end - _END_64.size):
        end -= _END_64.size
        disk, members, size, stated_start = _END_64.unpack_from(tail, end)
    if disk:
        raise unusable(archive, "it is one of several parts. Join them with `zip -s 0`")
    if members > MAX_MEMBERS:
        raise too_many_members(archive)

    stop = tail_start + end
    shift = stop - size - stated_start
    # A zip that is cut after a zip inside it would pass for that one, with a program before it.
    if shift < 0 or (shift and archive.read(0, len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE):
        raise damaged(archive, "its directory is not where it should be")
    return _Directory(stop - size, stop, members, shift)


def _find_end(tail: bytes) -> int:
    """Where the last record starts, or -1. Its comment may hold its signature again."""
    end = len(tail)
    padded = -1
    while (end := tail.rfind(_END_SIGNATURE, 0, end)) >= 0:
        if end + _END.size <= len(tail):
            comment_end = end + _END.size + _END.unpack_from(tail, end)[-1]
            if comment_end == len(tail):
                return end
            if comment_end < len(tail) and padded < 0:
                padded = end
    return padded


def _headers(archive: File, directory: _Directory) -> Iterator[_Header]:
    count = 0
    start = directory.start
    while start < directory.stop:
        stop = min(start + _PIECE_BYTES, directory.stop)
        piece = archive.read(start, stop)
        # A header that may go on in the next piece is left to that one.
        last = len(piece) if stop == directory.stop else len(piece) - _LONGEST_HEADER
        position = 0
        try:
            while position < last:
                header, position = _parse_header(archive, piece, position, directory.shift)
                count += 1
                yield header
        except (struct.error, ValueError):
            raise damaged(archive, f"its directory ends after {count:,} members") from None
        start += position

    # Some writers let the count overflow where they should use zip64.
    if start != directory.stop or (count - directory.members) % (_LONGEST_FIELD + 1):
        raise damaged(archive, f"it lists {count:,} of its {directory.members:,} members")


def _parse_header(archive: File, piece: bytes, start: int, shift: int) -> tuple[_Header, int]:
    """The header at `start`, and where the next one starts."""
    (
        signature,
        system,
        flags,
        method,
        crc,
        packed_size,
        size,
        name_length,
        extra_length,
        comment_length,
        mode,
        offset,
    ) = _HEADER.unpack_from(piece, start)
    if signature != _HEADER_SIGNATURE:
        raise ValueError
    if flags & _ENCRYPTED:
        raise unusable(archive, "it is encrypted. Unpack it, and pack it without a password")

    extra_start = start + _HEADER.size + name_length
    extra_stop = extra_start + extra_length
    raw_name = piece[start + _HEADER.size : extra_start]
    if raw_name.isascii():
        name = raw_name.decode()
    else:
        name = _unicode_name(raw_name, piece[extra_start:extra_stop])
    if _IN_ZIP64 in (offset, size, packed_size):
        field = _extra_field(piece[extra_start:extra_stop], _ZIP64_FIELD)
        size, packed_size, offset = _widen(field, size, packed_size, offset)

    name = name.replace("\\", "/")
    is_link = system == _UNIX and stat.S_ISLNK(mode)
    header = (name, size, method, offset + shift, packed_size, name_crc(raw_name), crc, is_link)
    return header, extra_stop + comment_length


def _widen(field: bytes, *numbers: int) -> list[int]:
    """The zip64 field has those of the numbers that did not fit, in this order."""
    widened = []
    position = 0
    for number in numbers:
        if number == _IN_ZIP64:
            (number,) = _UINT64.unpack_from(field, position)
            position += _UINT64.size
        widened.append(number)
    return widened


def _extra_field(extra: bytes, wanted: int) -> bytes:
    position = 0
    while position + _FIELD.size <= len(extra):
        kind, length = _FIELD.unpack_from(extra, position)
        position += _FIELD.size + length
        if kind == wanted:
            return extra[position - length : position]
    return b""


def _unicode_name(raw_name: bytes, extra: bytes) -> str:
    """Tools on Windows write a name in the local code page, and once more in UTF-8."""
    field = _extra_field(extra, _UNICODE_NAME_FIELD)
    start = _UNICODE_NAME_START.pack(1, zlib.crc32(raw_name))
    return _decode(field.removeprefix(start) if field.startswith(start) else raw_name)


def _decode(name: bytes) -> str:
    """A zip's own code page is 437. But macOS writes UTF-8, and does not set the flag for it."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("cp437")
