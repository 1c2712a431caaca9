"""Finishing a body that one response does not deliver: it has broken off, or it is large.

`get_of_version` is the rule for asking for more of an object. `Assembly` uses it to fill a buffer,
and the body of boto3's `get_object` uses it to go on streaming.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import sys
import threading
import time
from typing import Protocol, TypeVar

from lazyres._os.memory import prefer_huge_pages
from lazyres._runtime.sample import traffic
from lazyres._runtime.waits import cancellable_sleep, gather
from lazyres._storage.backend import (
    Backend,
    NoSuchObject,
    OpenPart,
    Part,
    Version,
    changed_error,
    ranges_ignored,
    require_memory,
)
from lazyres._storage.retry import Transient

PartT = TypeVar("PartT", bound=Part, covariant=True)

# At 90 MB/s a connection, this takes about three times as long as a request's latency.
_SMALLEST_RANGE = 8 << 20
# For all objects together, since many objects that are read at once fill the line already.
_MAX_RANGES = 16
# How long nothing is split, after a server has refused a range or kept it waiting.
_NO_SPLITTING_SECONDS = 60.0
# glibc keeps a freed block of up to 32 MiB for the thread that asked for it, so each sample's
# thread would hold on to an object's worth. A block that began larger goes back to the system.
_UNPOOLED_BYTES = 32 << 20 if sys.platform == "linux" else 0
# The fresh pages of such a block cost up to 0.5 ms a megabyte, which smaller objects are spared.
_SMALLEST_UNPOOLED_OBJECT = 8 << 20

# The assemblies that share `_MAX_RANGES` at this moment.
_in_progress: set[Assembly] = set()


class RangeSource(Protocol[PartT]):
    """The part of a `Backend`'s interface that `get_of_version` needs."""

    name: str

    def get(
        self, key: str, start: int, stop: int | None, version: Version, timeout: float | None
    ) -> PartT: ...

    def is_same(self, key: str, old: Version, new: Version) -> bool: ...


def get_of_version(
    source: RangeSource[PartT],
    key: str,
    start: int,
    stop: int | None,
    version: Version,
    timeout: float | None,
) -> PartT:
    """Make one attempt at bytes `[start:stop]` that can be joined to other bytes of `version`.

    Raise `ChangedError` if the object was replaced or deleted, and `RangesIgnored` if the server
    sends other bytes.
    """
    try:
        part = source.get(key, start, stop, version, timeout)
    except NoSuchObject as error:
        raise changed_error(source.name + key) from error.__cause__
    try:
        if part.version != version and not source.is_same(key, version, part.version):
            raise changed_error(source.name + key)
        if part.length != range_length(part.version, start, stop):
            raise ranges_ignored(source.name + key)
    except BaseException:
        part.close()
        raise
    return part


def range_length(version: Version, start: int, stop: int | None) -> int:
    """Return how many bytes `[start:stop]` has in this version of an object."""
    end = version.size if stop is None else min(stop, version.size)
    return max(end - start, 0)


class BrokenPart(OpenPart):
    """A body of `length` bytes that broke off. `data` is what arrived, and reading on fails."""

    may_split = False
    _length: int
    _failure: Transient

    def __new__(cls, received: Part, length: int, failure: Transient) -> BrokenPart:
        self = super().__new__(cls, *received)
        self._length = length
        self._failure = failure
        return self

    @property
    def length(self) -> int:
        return self._length

    def read_into(self, target: memoryview) -> int:
        raise self._failure


class _Gap:
    """The bytes `[start:stop]` of the buffer, which are missing. `start` rises as they arrive."""

    def __init__(self, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        #: The response that acquires this lock fills the gap.
        self.claim = threading.Lock()
        self.error: Exception | None = None


class Assembly:
    """Puts an object's bytes `[start:stop]` together in one buffer. `first` has their beginning.

    The first response reads on from the start, while further requests ask for the ranges after it.
    A range belongs to the response that reaches it first. So if the server refuses ranges, or
    serves one connection at a time, the first response simply reads to the end.
    """

    def __init__(
        self, backend: Backend, key: str, start: int, stop: int | None, first: OpenPart
    ) -> None:
        self._backend = backend
        self._key = key
        self._offset = start
        self.version = first.version
        self._checksum = first.checksum
        self._size = range_length(first.version, start, stop)
        try:
            if first.length != self._size:
                raise ranges_ignored(backend.name + key)
            require_memory(backend.name + key, self._size)
            self._buffer = _new_buffer(self._size)
        except BaseException:
            first.close()
            raise
        self._buffer.write(first.data)
        self._gaps = [_Gap(len(first.data), self._size)]
        #: The first response, until the first attempt takes it.
        self._first: OpenPart | None = first
        self._is_interrupted = False

    @property
    def received(self) -> int:
        return self._size - self._missing

    def complete(self, timeout: float | None) -> Part:
        """Make one attempt at all that is missing. After a `Transient`, what arrived is kept."""
        first = self._first
        self._first = None
        _count_bytes(self._missing)  # ahead of their arrival, like the bytes of any other body
        try:
            _in_progress.add(self)
            self._gaps = self._plan_gaps(first)
            reads = [functools.partial(self._fetch, gap, timeout) for gap in self._gaps]
            if first is not None:
                reads[0] = functools.partial(self._read_first, first)
            gather(reads, _MAX_RANGES)
        except BaseException:
            self._is_interrupted = True  # after Ctrl-C the other threads are still receiving
            raise
        finally:
            _in_progress.discard(self)
            _count_bytes(-self._missing)
            # If the first gap is unclaimed, `_read_first` never began, and so will not close it.
            if first is not None and self._gaps[0].claim.acquire(blocking=False):
                first.close()
        self._raise_if_incomplete()
        return Part(self._buffer.getvalue(), self.version, self._checksum)

    def close(self) -> None:
        """Free the memory at once, since the traceback of a failed attempt may keep this object."""
        with contextlib.suppress(BufferError):
            self._buffer.close()

    @property
    def _missing(self) -> int:
        return sum(gap.stop - gap.start for gap in self._gaps)

    def _plan_gaps(self, first: OpenPart | None) -> list[_Gap]:
        """Return the unclaimed gaps for one attempt. Only the first attempt splits the object."""
        if first is None:
            return [_Gap(gap.start, gap.stop) for gap in self._gaps if gap.start < gap.stop]
        if not first.may_split or time.monotonic() < self._backend.no_splitting_until:
            return self._gaps
        fair_share = _MAX_RANGES // len(_in_progress)
        count = max(min(self._size // _SMALLEST_RANGE, fair_share), 1)
        bounds = [self._size * number // count for number in range(count + 1)]
        return [_Gap(start, stop) for start, stop in itertools.pairwise(bounds)]

    def _read_first(self, first: OpenPart) -> None:
        """Read the first response up to a gap that another response has claimed."""
        with contextlib.closing(first):
            for gap in self._gaps:
                if not gap.claim.acquire(blocking=False):
                    return
                try:
                    self._receive(gap, first)
                except Transient as failure:
                    gap.error = failure
                    return

    def _fetch(self, gap: _Gap, timeout: float | None) -> None:
        """Request one gap, and fill it unless the first response gets there before."""
        if gap.claim.locked():
            return
        if gap is not self._gaps[0]:  # the attempt itself has been counted as one request
            traffic.get().requests += 1
        start = self._offset + gap.start
        stop = self._offset + gap.stop
        try:
            part = get_of_version(self._backend, self._key, start, stop, self.version, timeout)
            with contextlib.closing(part):
                if gap.claim.acquire(blocking=False):
                    self._store(gap, part.data)
                    if isinstance(part, OpenPart):
                        self._receive(gap, part)
        except Exception as error:
            gap.error = error
            may_be_chance = isinstance(error, Transient) and not error.timed_out
            if len(self._gaps) > 1 and not may_be_chance:
                self._backend.no_splitting_until = time.monotonic() + _NO_SPLITTING_SECONDS

    def _store(self, gap: _Gap, data: bytes) -> None:
        with self._buffer.getbuffer() as view:
            view[gap.start : gap.start + len(data)] = data
        gap.start += len(data)
        if self._backend.counts_bytes:
            _count_bytes(-len(data))  # both the backend and `complete` have counted them

    def _receive(self, gap: _Gap, part: OpenPart) -> None:
        # While any view of the buffer exists, `getvalue` makes a copy. So each is released at once.
        with self._buffer.getbuffer() as view:
            while gap.start < gap.stop:
                cancellable_sleep(0)  # raises if the sample has been cancelled
                if self._is_interrupted:
                    raise InterruptedError
                with view[gap.start : gap.stop] as rest:
                    gap.start += part.read_into(rest)

    def _raise_if_incomplete(self) -> None:
        """Raise why bytes are missing, if any are. A lasting error goes before a transient one."""
        errors = [gap.error for gap in self._gaps if gap.error and gap.start < gap.stop]
        errors.sort(key=lambda error: isinstance(error, Transient))
        # `RetryState` will count the error that is raised, but never sees the others.
        unseen = [gap.error for gap in self._gaps if gap.error not in errors[:1]]
        for error in unseen:
            if isinstance(error, Transient) and error.throttled:
                traffic.get().throttles += 1
        if self._missing:
            raise errors[0]


def _new_buffer(size: int) -> io.BytesIO:
    """Return a buffer that can be written in place, and then becomes `bytes` with no copy.

    A BytesIO takes its initial `bytes` over, lends them out by `getbuffer`, and gives them back.
    """
    reserved = size if size < _SMALLEST_UNPOOLED_OBJECT else max(size, _UNPOOLED_BYTES)
    buffer = io.BytesIO(bytes(reserved))
    buffer.truncate(size)
    if size >= _SMALLEST_UNPOOLED_OBJECT:
        with buffer.getbuffer() as view:
            prefer_huge_pages(view)
    return buffer


def _count_bytes(count: int) -> None:
    traffic.get().bytes += count
