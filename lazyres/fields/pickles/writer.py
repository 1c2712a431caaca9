"""Writing a dict as a cache file."""

from __future__ import annotations

import array
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import numpy as np

from lazyres.fields.pickles import keys, layout, values
from lazyres.fields.pickles.formats import Unusable
from lazyres.fields.pickles.layout import BLOCK, ENTRY, LABEL, LABEL_SIZE, checksum, sealed
from lazyres.fields.pickles.progress import Progress

# Most lookups then end at their first bucket, for 12 bytes a key.
_BUCKETS_PER_KEY = 3


def write_table(path: Path, data: Mapping[Any, Any], stamp: bytes, progress: Progress) -> None:
    entries, stored_keys = bytearray(), bytearray()
    modulus = (len(data) * _BUCKETS_PER_KEY) | 1
    buckets = array.array("Q", [0]) * (modulus + 1)
    position, end, all_named = 0, layout.HEADER_SIZE, True
    progress.start("writing", len(data))
    with path.open("r+b", buffering=1 << 20) as file:
        file.seek(end)
        for key, value in data.items():
            stored, name, is_named, record = _dump(key, value)
            start, end, digest = end, end + LABEL_SIZE + len(record), crc32(name)
            file.write(sealed(LABEL.pack(end, digest, checksum(record), position)))
            file.write(record)
            entries += ENTRY.pack(start, len(stored_keys), crc32(stored, position))
            stored_keys += stored
            if name:
                _place(buckets, digest % modulus, start)
            all_named &= is_named
            position += 1
            if not position % 256:
                progress.reach(position)
        entries += ENTRY.pack(end, len(stored_keys), 0)

        end += file.write(bytes(-end % BLOCK))
        index = np.frombuffer(buckets, "Q").astype(layout.bucket_type(end)).data.cast("B")
        checks = [crc32(index[at : at + BLOCK]) for at in range(0, len(index), BLOCK)]
        parts = [index, array.array("I", checks), entries, stored_keys]
        starts = [_append(file, part) for part in parts]
        header = layout.Header._make(
            [not all_named, stamp, position, modulus, *starts, file.tell()]
        )
        file.seek(0)
        file.write(header.pack())


def _dump(key: Any, value: Any) -> tuple[bytes, bytes, bool, bytes]:
    try:
        stored, name, is_named = keys.dump(key)
        return stored, name, is_named, values.dump(value) + name
    except MemoryError:
        raise
    except Exception as error:
        raise Unusable(
            f"the entry {reprlib.repr(key)} cannot be pickled on its own: {error!r}"
        ) from error


def _place(buckets: array.array[int], bucket: int, start: int) -> None:
    while buckets[bucket]:
        bucket += 1
    buckets[bucket] = start
    if buckets[-1]:  # a search never wraps around: it ends at an empty bucket, if only the last
        buckets.append(0)


def _append(file: BinaryIO, part: Any) -> int:
    start = file.tell()
    file.write(part)
    return start
