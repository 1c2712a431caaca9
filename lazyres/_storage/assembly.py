"""An object that is put together in place: one that is large, or whose body has broken off.

The response that told the size reads on from the start, while further connections ask for the
ranges after it. A range belongs to whoever first has its bytes at hand. So if the server refuses
ranges, or serves one connection at a time, the first response simply reads to the end.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import sys
import threading
import time
from collections.abc import Callable

from lazyres._runtime.sample import traffic
from lazyres._runtime.waits import cancellable_sleep, gather
from lazyres._storage.backend import Backend, OpenPart, Part, ranges_ignored
from lazyres._storage.retry import Transient

# At 90 MB/s a connection, this takes about three times as long as a request's latency.
_SMALLEST_RANGE = 8 << 20
# For all objects together. Many that are read at once are side by side already.
_CONNECTIONS = 16
# Seconds without splitting, after a server has refused a range or kept it waiting.
_PAUSE = 60.0
# glibc keeps a freed block of up to 32 MiB for the thread that asked for it, so each sample's
# thread would hold on to an object's worth. A block that began larger goes back to the system.
# Its fresh pages cost about 0.5 ms a megabyte, which smaller objects are spared.
_LARGE, _OWN_PAGES = 8 << 20, 32 << 20 if sys.platform == "linux" else 0

_in_progress: set[Assembly] = set()


class _Range:
    """Bytes that are missing. `start` moves up as they arrive."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        #: Whoever acquires it fills the range.
        self.claim = threading.Lock()
        self.error: Exception | None = None


class Assembly:
    """The `size` bytes of an object from `offset` on, of which `first` has the beginning.

    `get(start, stop, timeout)` gives any more of them, in the version of `first`.
    """

    def __init__(
        self,
        backend: Backend,
        name: str,
        get: Callable[[int, int, float | None], Part],
        first: Part,
        offset: int,
        size: int,
    ) -> None:
        self._backend, self._name, self._get = backend, name, get
        self.version, self._checksum = first.version, first.checksum
        self._body = first if isinstance(first, OpenPart) else None
        self._offset, self._size, self._is_stopped = offset, size, False
        # Python has no writable `bytes`. But a BytesIO takes these over, lends them out for
        # writing, and gives them back, all with no copy.
        self._buffer = io.BytesIO(bytes(size if size < _LARGE else max(size, _OWN_PAGES)))
        self._buffer.truncate(size)
        self._ranges = [_Range(self._buffer.write(first.data), size)]

    @property
    def missing(self) -> int:
        return sum(each.stop - each.start for each in self._ranges)

    def complete(self, timeout: float | None) -> Part:
        """One attempt at all that is missing. After a `Transient`, what has arrived is kept."""
        body, self._body = self._body, None
        _count(self.missing)
        try:
            _in_progress.add(self)
            self._ranges = ranges = self._plan(body)
            reads = [functools.partial(self._fetch, each, timeout) for each in ranges]
            if body:
                reads[0] = functools.partial(self._read_on, body)
            gather(reads, _CONNECTIONS)
        except BaseException:
            self._is_stopped = True  # after Ctrl-C the other threads are still receiving
            raise
        finally:
            _in_progress.discard(self)
            _count(-self.missing)
            if body and self._ranges[0].claim.acquire(blocking=False):  # nobody is reading it
                body.close()
        self._raise_failure()
        return Part(self._buffer.getvalue(), self.version, self._checksum)

    def close(self) -> None:
        """Free the memory now, since the traceback of a failed attempt may keep this object."""
        with contextlib.suppress(BufferError):
            self._buffer.close()

    def _plan(self, body: OpenPart | None) -> list[_Range]:
        if body and body.may_split and time.monotonic() >= self._backend.no_splitting_until:
            count = min(self._size // _SMALLEST_RANGE, _CONNECTIONS // len(_in_progress)) or 1
            ends = [self._size * number // count for number in range(count + 1)]
            return [_Range(start, stop) for start, stop in itertools.pairwise(ends)]
        return [_Range(each.start, each.stop) for each in self._ranges if each.start < each.stop]

    def _read_on(self, body: OpenPart) -> None:
        """Read the first response up to a range that another connection has taken."""
        with contextlib.closing(body):
            for each in self._ranges:
                if not each.claim.acquire(blocking=False):
                    return
                try:
                    self._fill(each, body)
                except Transient as failure:
                    each.error = failure
                    return

    def _fetch(self, wanted: _Range, timeout: float | None) -> None:
        start, stop = wanted.start, wanted.stop
        if wanted.claim.locked():
            return
        traffic.get().requests += wanted is not self._ranges[0]  # which is counted as the attempt
        try:
            part = self._get(self._offset + start, self._offset + stop, timeout)
            with contextlib.closing(part):
                if part.length != stop - start:
                    raise ranges_ignored(self._name)
                if wanted.claim.acquire(blocking=False):
                    self._store(wanted, part.data)
                    if isinstance(part, OpenPart):
                        self._fill(wanted, part)
        except Exception as error:
            wanted.error = error
            is_passing = isinstance(error, Transient) and not error.timed_out
            if not is_passing and len(self._ranges) > 1:
                self._backend.no_splitting_until = time.monotonic() + _PAUSE
            received = error.received if isinstance(error, Transient) else None
            if received and wanted.claim.acquire(blocking=False):
                self._store(wanted, received.data[: stop - start])

    def _store(self, wanted: _Range, data: bytes) -> None:
        with self._buffer.getbuffer() as view:
            view[wanted.start : wanted.start + len(data)] = data
        wanted.start += len(data)
        _count(-len(data))  # `get` has counted them too

    def _fill(self, wanted: _Range, body: OpenPart) -> None:
        # Each view is released here and now: while one exists, `getvalue` would make a copy.
        with self._buffer.getbuffer() as view:
            while wanted.start < wanted.stop:
                cancellable_sleep(0)
                if self._is_stopped:
                    raise InterruptedError
                with view[wanted.start : wanted.stop] as rest:
                    wanted.start += body.read_into(rest)

    def _raise_failure(self) -> None:
        """Raise why bytes are missing, if any are. A lasting cause goes before a passing one."""
        errors = [each.error for each in self._ranges if each.error and each.start < each.stop]
        errors.sort(key=lambda error: isinstance(error, Transient))
        for each in self._ranges:  # the retries count the one that is raised
            if isinstance(each.error, Transient) and each.error not in errors[:1]:
                traffic.get().throttles += each.error.throttled
        if self.missing:
            raise errors[0]


def _count(size: int) -> None:
    traffic.get().bytes += size
