"""Memory that workers share: files without a name, which end with the last process that has them.

Each file costs descriptors, and a forkserver passes at most 256 to a worker. So only what is large
gets a file of its own, and the rest is packed into common ones. Nothing in a file is ever
overwritten, because a worker may still read what its parent has dropped.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import uuid
import weakref
from collections.abc import Iterable
from typing import IO, Any

from lazyres.core.worker import current_process
from lazyres.system.files import pwrite
from lazyres.system.private.multiprocessing import descriptor_for_worker

# "Large" is this many bytes, or this part of all that is shared. 100 GB then take some 130 files.
_LARGE_BYTES, _LARGE_PART = 4 << 20, 16

_segments: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()
# A worker can take each descriptor only once, so it keeps them for later pickles.
_received: list[Segment] = []


class Segment:
    """One such file, mapped read-only. It can be pickled only for a worker that is starting."""

    def __init__(self, file: IO[bytes], token: str) -> None:
        self.file, self._token = file, token
        weakref.finalize(self, file.close)
        self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        #: How much of it is filled.
        self.end = 0
        _segments[token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._token, descriptor_for_worker(self.file.fileno()))


def _receive(token: str, descriptor: Any) -> Segment:
    if (segment := _segments.get(token)) is None:
        number = descriptor.detach()
        os.set_inheritable(number, False)
        _received.append(segment := Segment(os.fdopen(number, "rb", buffering=0), token))
    return segment


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # memory that does not count against the size of /dev/shm
        return open(os.memfd_create("lazyres.share"), "r+b")
    return tempfile.TemporaryFile()


def store(chunks: Iterable[bytes | bytearray | memoryview]) -> tuple[Segment, int]:
    """Put these bytes into shared memory, and return where they start."""
    shared = sum(segment.end for ref in _segments.valuerefs() if (segment := ref()))
    large = max(_LARGE_BYTES, shared // _LARGE_PART)
    chunks, head = iter(chunks), bytearray()
    for chunk in chunks:
        head += chunk
        if len(head) >= large:
            break
    else:
        return _pack(head, 4 * large)
    file = _nameless_file()
    try:
        file.write(head)
        del head
        file.writelines(chunks)
        file.flush()
    except BaseException:
        file.close()
        raise
    segment = Segment(file, uuid.uuid4().hex)
    segment.end = len(segment.memory)
    return segment, 0


def _pack(data: bytearray, capacity: int) -> tuple[Segment, int]:
    process = current_process()  # a forked child must not fill its parent's file
    with process.lock:
        segment = process.shared[Segment]() if Segment in process.shared else None
        if segment is None or segment.end + len(data) > len(segment.memory):
            file = _nameless_file()
            file.truncate(capacity)  # it takes memory only where it is written
            segment = Segment(file, uuid.uuid4().hex)
            process.shared[Segment] = weakref.ref(segment)
        start, written = segment.end, 0
        segment.end += len(data) + -len(data) % 8
        # By position: workers share the file's offset, and on Windows they move it as they map it.
        while piece := bytes(data[written : written + _LARGE_BYTES]):
            written += pwrite(segment.file.fileno(), piece, start + written)
    return segment, start
