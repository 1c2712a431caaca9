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
from lazyres.fields.pickles.in_process import on_deep_stack
from lazyres.fields.pickles.layout import BLOCK, ENTRY, RECORD_HEADER, checksum, with_crc
from lazyres.fields.pickles.progress import Progress
from lazyres.fields.pickles.refusals import Unusable
from lazyres.system.limits import shortage

# Most lookups then end at their first bucket, for 12 bytes a key.
_BUCKETS_PER_KEY = 3


def write_table(
    path: Path, data: Mapping[Any, Any], source_digest: bytes, progress: Progress
) -> None:
    entries, stored_keys = bytearray(), bytearray()
    modulus = (len(data) * _BUCKETS_PER_KEY) | 1
    buckets = array.array("Q", [0]) * (modulus + 1)
    position, end, all_canonical = 0, layout.HEADER_SIZE, True
    progress.start("writing", len(data))
    with path.open("r+b", buffering=1 << 20) as file:
        file.seek(end)
        for key, value in data.items():
            stored, index_key, is_canonical, record = _dump(key, value)
            start, key_crc = end, crc32(index_key)
            end += layout.RECORD_HEADER_SIZE + len(record)
            file.write(with_crc(RECORD_HEADER.pack(end, key_crc, checksum(record), position)))
            file.write(record)
            entries += ENTRY.pack(start, len(stored_keys), crc32(stored, position))
            stored_keys += stored
            if index_key:
                _insert(buckets, key_crc % modulus, start)
            all_canonical &= is_canonical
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
            [not all_canonical, source_digest, position, modulus, *starts, file.tell()]
        )
        file.seek(0)
        file.write(header.pack())


def _dump(key: Any, value: Any) -> tuple[bytes, bytes, bool, bytes]:
    try:
        stored, index_key, is_canonical = keys.dump(key)
        try:
            dumped = values.dump(value)
        except RecursionError:
            dumped = on_deep_stack(lambda: values.dump(value))
        return stored, index_key, is_canonical, dumped + index_key
    except Exception as error:
        if shortage(error):
            raise
        raise Unusable(
            f"the entry {reprlib.repr(key)} cannot be pickled on its own: {error!r}. Save the dict "
            "without it, or with plain data in its place"
        ) from error


def _insert(buckets: array.array[int], bucket: int, start: int) -> None:
    while buckets[bucket]:
        bucket += 1
    buckets[bucket] = start
    if buckets[-1]:  # a search never wraps around, so the last bucket must be empty to end it
        buckets.append(0)


def _append(file: BinaryIO, part: Any) -> int:
    start = file.tell()
    file.write(part)
    return start
