"""Writing a dict as a cache file.

A conversion's progress: counted in the process that converts, drawn by the one that asked.
"""

from __future__ import annotations

import array
import contextlib
import io
import mmap
import os
import reprlib
import struct
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import numpy as np

from lazyres._formats.dicts import keys, values
from lazyres._formats.dicts import table as layout
from lazyres._formats.dicts.child import on_deep_stack
from lazyres._formats.dicts.table import BLOCK, ENTRY, RECORD_HEADER, checksum, with_crc
from lazyres._formats.dicts.trust import Unusable
from lazyres._os.files import shortage

_STATE = struct.Struct("=16sQQ")
_REDRAW_SECONDS = 0.1


class Progress:
    """One line on standard error, if that is a terminal."""

    def __init__(self, name: str) -> None:
        # Kept short, since a wrapped line cannot be redrawn.
        self._title = f"Converting {os.path.basename(name)[-40:]}"
        self._shared = mmap.mmap(-1, _STATE.size)
        self._stage, self._total = b"", 0
        self._pid, self._drawn_at, self._width = os.getpid(), 0.0, 0

    def start(self, stage: str, total: int) -> None:
        self._stage, self._total = stage.encode(), total
        self.reach(0)

    def reach(self, done: int) -> None:
        self._shared[:] = _STATE.pack(self._stage, done, self._total)
        self.draw()

    def draw(self) -> None:
        if os.getpid() == self._pid and time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._drawn_at = time.monotonic()
            stage, done, total = _STATE.unpack(self._shared[:])
            self._show(f"{stage.strip(bytes(1)).decode()} {min(done / (total or 1), 1):.0%}")

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._stage:
            self._show("stopped" if failure else "done", end="\n")

    def _show(self, state: str, end: str = "") -> None:
        line = f"{self._title}: {state}".ljust(self._width)
        self._width = len(line)
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be gone or closed
            if sys.stderr.isatty():
                sys.stderr.write(f"\r{line}{end}")
                sys.stderr.flush()


class Counted(io.RawIOBase):
    """A binary file whose reads move the progress along."""

    def __init__(self, file: Any, progress: Progress) -> None:
        self._file, self._progress = file, progress

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self._progress.reach(self._file.tell())
        return count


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
