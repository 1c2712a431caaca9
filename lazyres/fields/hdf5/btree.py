"""Fetching a remote chunk index level by level, where HDF5 would ask for one node at a time.

The default file format keeps the index in a B-tree whose nodes are scattered among the chunks, so
reading ahead would fetch the whole file. HDF5 still does the parsing: a mistake here costs time,
and cannot change a result.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from lazyres.fields.hdf5.ranges import read_ranges
from lazyres.fields.hdf5.stream import Stream

if TYPE_CHECKING:
    import h5py

# A node: this signature, its level (1 byte), its number of children (2), its siblings' addresses,
# and then keys and children's addresses in turn.
_CHUNK_NODE = b"TREE\x01"


def prefetch_tree(dataset: h5py.Dataset, stream: Stream) -> None:
    """Put the nodes of the dataset's chunk tree, if it has one, in `stream.prefetched`."""
    with stream.logging() as log:
        dataset.id.chunk_iter(lambda chunk: True)  # stops at the first chunk, by way of the root
    root = next((node for node in log.values() if node.startswith(_CHUNK_NODE)), b"")
    base = dataset.file.userblock_size
    address_size = dataset.file.id.get_create_plist().get_sizes()[0]
    key_size = 8 + 8 * (dataset.ndim + 1)
    nodes = [root]
    while nodes:
        children = (child for node in nodes for child in _children(node, address_size, key_size))
        starts = sorted({base + child for child in children} - stream.prefetched.keys())
        ranges = [(s, s + len(root)) for s in starts if s + len(root) <= stream.source.size]
        nodes = [bytes(node) for node in read_ranges(stream.source, ranges)]
        stream.prefetched.update(zip((start for start, _ in ranges), nodes, strict=True))


def _children(node: bytes, address_size: int, key_size: int) -> list[int]:
    if not node.startswith(_CHUNK_NODE) or node[5] == 0:  # a leaf's children are the chunks
        return []
    starts = range(8 + 2 * address_size + key_size, len(node), key_size + address_size)
    count = int.from_bytes(node[6:8], "little")
    return [int.from_bytes(node[s : s + address_size], "little") for s in starts[:count]]
