"""Writing a dict as a cache file."""

from __future__ import annotations

import array
import reprlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from lazyres.fields.pickles import keys, values
from lazyres.fields.pickles.formats import Unusable
from lazyres.fields.pickles.layout import BLOCK, ENTRY, HEADER_SIZE, KEY, WORD, Header, checksum
from lazyres.fields.pickles.progress import Progress

# Most lookups then end at their first bucket, for 12 bytes a key.
_BUCKETS_PER_KEY = 3


def write_table(path: Path, data: Mapping[Any, Any], stamp: bytes, progress: Progress) -> None:
    entries, key_entries, stored_keys = bytearray(), bytearray(), bytearray()
    modulus = (len(data) * _BUCKETS_PER_KEY) | 1
    buckets = array.array("I", bytes(WORD.size * (modulus + 1)))
    count, end, all_named = 0, HEADER_SIZE, True
    progress.start("writing", len(data))
    with path.open("r+b", buffering=1 << 20) as file:
        file.seek(HEADER_SIZE)
        for key, value in data.items():
            try:
                stored, name, is_named = keys.dump(key)
                record = values.dump(value) + (name or b"")
            except MemoryError:
                raise
            except Exception as error:
                raise Unusable(
                    f"the entry {reprlib.repr(key)} cannot be pickled on its own: {error!r}"
                ) from error
            digest = zlib.crc32(name or b"")
            entries += ENTRY.pack(end, digest, checksum(record))
            key_entries += KEY.pack(len(stored_keys), zlib.crc32(stored, count))
            stored_keys += stored
            end += file.write(record)
            count += 1
            all_named &= is_named
            if name:
                _place(buckets, digest % modulus, count)
            if not count % 256:
                progress.reach(count)
        entries += ENTRY.pack(end, 0, 0)
        key_entries += KEY.pack(len(stored_keys), 0)

        file.write(bytes(-end % BLOCK))
        index = memoryview(entries + buckets.tobytes())
        checks = [zlib.crc32(index[at : at + BLOCK]) for at in range(0, len(index), BLOCK)]
        parts = [entries, buckets, array.array("I", checks), key_entries, stored_keys]
        starts = [_append(file, part) for part in parts]
        header = Header._make([not all_named, stamp, count, modulus, *starts, file.tell()])
        file.seek(0)
        file.write(header.pack())


def _place(buckets: array.array[int], bucket: int, number: int) -> None:
    while buckets[bucket]:
        bucket += 1
    buckets[bucket] = number
    if buckets[-1]:  # a search never wraps around: it ends at an empty bucket, if only the last
        buckets.append(0)


def _append(file: BinaryIO, part: Any) -> int:
    start = file.tell()
    file.write(part)
    return start
