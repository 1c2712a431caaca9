"""Zips and tars with known members, also such as the standard library does not write."""

import bz2
import contextlib
import dataclasses
import gzip
import io
import itertools
import lzma
import os
import random
import stat
import struct
import tarfile
import warnings
import zipfile
import zlib
from pathlib import Path

import pytest

import lazyres
from tests.support import files as portable
from tests.support.servers import owner_of

BLOCK = tarfile.BLOCKSIZE
END_OF_TAR = bytes(2 * BLOCK)
COMPRESSORS = {
    "tar.gz": lambda data: gzip.compress(data, 1, mtime=0),
    "tar.bz2": lambda data: bz2.compress(data, 1),
    "tar.xz": lambda data: lzma.compress(data, preset=0),
}
_times = itertools.count(1)


def members(count, size=1000, seed=0):
    """Files whose names and sizes are alike, so that only the content tells them apart."""
    return {f"{i:03}.bin": random.Random(f"{seed} {i}").randbytes(size) for i in range(count)}


def below(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def _pairs(files):
    return files.items() if isinstance(files, dict) else files


def zip_of(files, compression=zipfile.ZIP_STORED):
    """`files` is a dict of bytes by name, or a list of such pairs."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Duplicate name")
        for name, data in _pairs(files):
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


@dataclasses.dataclass
class Link:
    target: str
    kind: bytes = tarfile.SYMTYPE


def tar_blocks(name, data=b"", tar_format=tarfile.GNU_FORMAT, **attributes):
    """One member. `data` may be a `Link`, and a name that ends in a slash is a folder."""
    info = tarfile.TarInfo(name)
    if isinstance(data, Link):
        info.type = data.kind
        info.linkname = data.target
        data = b""
    elif name.endswith("/"):
        info.type = tarfile.DIRTYPE
    info.size = len(data)
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info.tobuf(tar_format, "utf-8") + padded(data)


def padded(data):
    return data + bytes(-len(data) % BLOCK)


def tar_of(files, tar_format=tarfile.GNU_FORMAT):
    blocks = [tar_blocks(name, data, tar_format) for name, data in _pairs(files)]
    return b"".join([*blocks, END_OF_TAR])


def edited_header(blocks, edits):
    """Write each of `edits` at its offset in a tar header, and correct the checksum."""
    header = bytearray(blocks[:BLOCK])
    for offset, value in edits.items():
        header[offset : offset + len(value)] = value
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header) + blocks[BLOCK:]


def archive_of(kind, files):
    """`kind` is a suffix, such as "zip" or "tar.gz"."""
    if kind == "zip":
        return zip_of(files)
    if kind == "tar":
        return tar_of(files)
    return COMPRESSORS[kind](tar_of(files))


@dataclasses.dataclass
class ZipEntry:
    """A member for `raw_zip`, with each field that writers fill in differently."""

    name: bytes
    data: bytes = b""
    method: int = zipfile.ZIP_STORED
    #: The bytes in the file, if they are not `data`.
    packed: bytes | None = None
    #: The size to state, if it is not that of `data`.
    size: int | None = None
    flags: int = 0
    mode: int = stat.S_IFREG | 0o644
    local_extra: bytes = b""
    extra: bytes = b""
    comment: bytes = b""
    #: What starts a data descriptor. With one, the local header has no sizes.
    descriptor: bytes | None = None
    is_zip64: bool = False

    def records(self, offset):
        """The local record with the data, and the record in the directory."""
        packed = self.data if self.packed is None else self.packed
        crc = zlib.crc32(self.data)
        size = len(self.data) if self.size is None else self.size
        sums = (crc, len(packed), size)
        local_sums = sums
        flags = self.flags
        local_extra = self.local_extra
        extra = self.extra
        after = b""
        if self.descriptor is not None:
            flags |= 8
            after = self.descriptor + struct.pack("<3I", *sums)
            local_sums = (0, 0, 0)
        if self.is_zip64:
            local_extra += extra_field(1, struct.pack("<2Q", size, len(packed)))
            extra += extra_field(1, struct.pack("<3Q", size, len(packed), offset))
            offset = 0xFFFFFFFF
            sums = local_sums = (crc, 0xFFFFFFFF, 0xFFFFFFFF)

        common = struct.pack("<5H", 45, flags, self.method, 0, 0x21)
        local = b"PK\3\4" + common + struct.pack("<3I", *local_sums)
        local += struct.pack("<2H", len(self.name), len(local_extra))
        central = b"PK\1\2\x2d\3" + common + struct.pack("<3I", *sums)
        central += struct.pack("<3H", len(self.name), len(extra), len(self.comment))
        central += struct.pack("<2H2I", 0, 0, self.mode << 16, offset)
        return (
            local + self.name + local_extra + packed + after,
            central + self.name + extra + self.comment,
        )


def extra_field(kind, data):
    return struct.pack("<2H", kind, len(data)) + data


def deflated(data):
    compressor = zlib.compressobj(1, wbits=-15)
    return compressor.compress(data) + compressor.flush()


def raw_zip(entries, comment=b"", stub=b"", is_zip64=False, count=None):
    """The offsets count the `stub`, as after `zip -A`. `count` is what the end states."""
    body = bytearray(stub)
    directory = bytearray()
    for entry in entries:
        local, central = entry.records(len(body))
        body += local
        directory += central
    count = len(entries) if count is None else count
    totals = (count, count, len(directory), len(body))
    end = b""
    if is_zip64:
        end += b"PK\6\6" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, *totals)
        end += b"PK\6\7" + struct.pack("<IQI", 0, len(body) + len(directory), 1)
        totals = (0xFFFF, 0xFFFF, 0xFFFFFFFF, 0xFFFFFFFF)
    end += b"PK\5\6" + struct.pack("<4H2IH", 0, 0, *totals, len(comment))
    return bytes(body + directory + end + comment)


def by_zipfile(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
        files = [member for member in archive if not member.isdir()]
        return {member.name: archive.extractfile(member).read() for member in files}


def files_below(root):
    """The bytes of each file in a real or a mounted folder."""
    paths = [Path(folder, name) for folder, _, names in os.walk(root) for name in names]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


@dataclasses.dataclass
class Place:
    """A folder, and the URL and the options that reach it."""

    folder: Path
    url: str
    options: dict

    def write(self, name, data):
        """Make or replace a file. `slow_s3` lists only those that precede its first listing."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.folder / "unfinished"
        unfinished.write_bytes(data)
        seconds = next(_times)
        os.utime(unfinished, (seconds, seconds))
        portable.replace(unfinished, path)

    def url_of(self, name):
        return f"{self.url}/{name}" if name else self.url

    @contextlib.contextmanager
    def store(self, name="", **options):
        owner = owner_of(lazyres.object_store(self.url_of(name), **self.options, **options))
        try:
            yield owner.value
        finally:
            lazyres.close(owner)

    def mount(self, name="", **options):
        return lazyres.mount(self.url_of(name), **self.options, **options)

    def stored(self, name="", **options):
        """All that a new store shows."""
        with self.store(name, **options) as store:
            return dict(store)

    def mounted(self, name="", **options):
        """All that a new mount shows."""
        return files_below(self.mount(name, **options))

    def shown(self, name="", **options):
        """All that a store shows, which a mount must show too."""
        files = self.stored(name, **options)
        assert self.mounted(name, **options) == files
        return files


def on(*kinds):
    """Run a test with a `place` of each kind, rather than only on the disk."""
    return pytest.mark.parametrize("place", kinds, indirect=True)


everywhere = on("disk", "s3", "http")


@contextlib.contextmanager
def traffic(server):
    """Gives a dict that holds the server's counts for the block, once that has ended."""
    before = server.stats()
    counts = {}
    yield counts
    after = server.stats()
    counts.update({name: after[name] - before[name] for name in ("requests", "bytes")})
