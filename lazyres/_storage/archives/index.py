"""The file that keeps an archive's `Tree`. docs/archives.md has the format.

Every process maps it, so there is one copy in memory. A file that is damaged counts as missing.
"""

import json
import mmap
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from lazyres._os.files import open_descriptor
from lazyres._os.memory import map_file
from lazyres._storage.cache_folder import atomic_write
from lazyres._storage.tree import Tree, TreePage, first_path, make_pages

#: The subfolder of the indexes. Its number is the format's version.
FOLDER = "archives-1"
_FOOTER = struct.Struct("<QQ")  # where the table starts, and the checksum of all before the footer


class IndexTree(Tree):
    """A tree whose pages lie in a mapped file, and so cannot be pickled."""


class Index(NamedTuple):
    tree: Tree
    #: Whether the archive is a compressed tar. The entries then describe its unpacked content.
    is_compressed: bool


def write_index(path: Path, records: Iterable[str], is_compressed: bool) -> None:
    """`records` must be sorted."""
    checksum = xxh3_64()
    first_paths = []
    offsets = [0]
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        for page in make_pages(records):
            data = "".join(page).encode(errors="surrogatepass")
            checksum.update(data)
            first_paths.append(first_path(page))
            offsets.append(offsets[-1] + file.write(data))
        table = {"compressed": is_compressed, "first_paths": first_paths, "offsets": offsets}
        data = json.dumps(table).encode()
        checksum.update(data)
        file.write(data)
        file.write(_FOOTER.pack(offsets[-1], checksum.intdigest()))


def read_index(path: Path) -> Index | None:
    try:
        descriptor = open_descriptor(path)
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(descriptor)
        if status.st_size < _FOOTER.size:
            return None
        memory = _map(descriptor, status.st_size)
    finally:
        os.close(descriptor)

    content = memory[: -_FOOTER.size]
    table_start, checksum = _FOOTER.unpack(memory[-_FOOTER.size :])
    if xxh3_64_intdigest(content) != checksum:
        return None
    try:
        table = json.loads(bytes(content[table_start:]))
    except ValueError:  # the checksum leaves out where the table starts
        return None
    pages = _MappedPages(content, table["offsets"])
    return Index(IndexTree(pages, table["first_paths"], status.st_mtime_ns), table["compressed"])


def _map(descriptor: int, size: int) -> memoryview:
    if sys.platform == "win32":
        return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))
    # There may be thousands of shards, so the map must not keep a descriptor.
    return memoryview(map_file(descriptor, size, mmap.MAP_PRIVATE)).cast("B")


class _MappedPages:
    def __init__(self, memory: memoryview, offsets: list[int]) -> None:
        self._memory = memory
        self._offsets = offsets

    def __getitem__(self, number: int) -> TreePage:
        data = self._memory[self._offsets[number] : self._offsets[number + 1]]
        page = str(data, "utf-8", "surrogatepass")
        text_start = page.index("\0")
        return page[:text_start], page[text_start:]
