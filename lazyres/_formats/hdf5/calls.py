"""Calling h5py on a remote file, so that its requests overlap with those of other samples.

h5py holds one global lock while it reads a file object, so nothing may wait there. Instead a read
that is not in memory raises, the bytes are fetched outside the lock, and the call is repeated.

Waiting for the network from inside HDF5, which calls `FileObject` under h5py's global lock.

That lock keeps other threads out, but not the other greenlets of this thread. They may enter HDF5
while one waits, and unless such calls nest like function calls the process crashes.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from lazyres._os import gevent
from lazyres._os.memory import collector_paused
from lazyres._os.private.data_libraries import holds_global_lock
from lazyres._runtime.held_locks import must_keep_turn
from lazyres._runtime.scopes import current_process
from lazyres._runtime.waits import no_yield
from lazyres._storage.blocks import Blocks, Range

#: Shared, since making one would show in the cost of each call.
NOTHING = contextlib.nullcontext()


def exclusive() -> contextlib.AbstractContextManager[object]:
    """A lock to take before calling h5py on a remote file. Greenlets respect this one."""
    if not gevent.is_patched("threading"):
        return NOTHING
    # Made at first use, so that gevent's patching applies.
    lock: threading.RLock = current_process().shared.setdefault(exclusive, threading.RLock())
    return lock


@contextlib.contextmanager
def waiting_inside_hdf5() -> Iterator[None]:
    """Around a read in place. The callers of low-level identifiers take no lock of ours."""
    waits: list[object] = current_process().shared.setdefault(waiting_inside_hdf5, [])
    waits.append(me := object())
    # fsspec reads on a thread of its own. A collection there may free an h5py object, which needs
    # the lock that this thread holds while it waits for that one.
    with collector_paused():
        try:
            yield
        finally:
            try:
                while waits[-1] is not me:  # a greenlet that entered later must leave first
                    time.sleep(0.001)
            finally:
                waits.remove(me)


T = TypeVar("T")

# Each attempt redoes the work of the last, which would be quadratic for a call with many misses.
# Once an attempt costs a good part of a request's time, the call reads the rest in place.
_COSTLY_SECONDS = 0.01
_FARTHEST_AHEAD = 1 << 20
# Enough for the levels of an index and the data below. More would be quadratic in their turn.
_REHEARSALS = 8
_MISSED: Any = object()

_current: ContextVar[Call | None] = ContextVar("lazyres_h5py_call", default=None)


class _Miss(BaseException):
    """Ends an attempt. h5py's `except Exception` must not stop it."""


def current_call(blocks: Blocks) -> Call | None:
    """The call that is making an attempt in this thread, if it is on an opening of this file."""
    call = _current.get()
    return call if call is not None and call.blocks.owner == blocks.owner else None


def turn_for_call() -> contextlib.AbstractContextManager[None]:
    """What becomes of the sample's turn during one call. Left alone, each fetch is a wait."""
    if must_keep_turn():
        return no_yield()
    return NOTHING


class Call:
    """One call of h5py, over all its attempts.

    `ahead` is how far to read ahead of a miss, in blocks, or None to fetch exact ranges.
    """

    def __init__(self, blocks: Blocks, ahead: int | None, in_place: bool = False) -> None:
        self.blocks, self.ahead, self._in_place = blocks, ahead, in_place
        #: What it has fetched. The process's cache may lose it before the next attempt.
        self.kept: dict[Range, bytes] = {}
        #: The nodes of B-trees that it has read.
        self.nodes: list[bytes] = []
        self._missed: Range | None = None
        self._error: BaseException | None = None
        self._last_window = range(0)

    def run(self, function: Callable[[], T], on_miss: Callable[[Call], None] | None = None) -> T:
        """The result of `function`, which may have no side effect. `on_miss` may fetch ahead."""
        result: T
        while True:
            started = time.thread_time()
            if (result := self.attempt(function)) is not _MISSED:
                return result
            missed, is_costly = self._missed, time.thread_time() - started > _COSTLY_SECONDS
            with turn_for_call():  # only here: it walks the stack, and most calls miss nothing
                if on_miss:
                    on_miss(self)
                if missed and missed not in self.kept:
                    self.fetch([missed])
            self._in_place = is_costly

    def rehearse(self, functions: Iterable[Callable[[], object]]) -> None:
        """Fetch what these miss first, side by side. Their results and errors are dropped."""
        for _ in range(_REHEARSALS):
            misses = {}
            for function in functions:
                with contextlib.suppress(Exception):
                    if self.attempt(function) is _MISSED and self._missed:
                        misses[function] = self._missed
            if not misses:
                return
            self.fetch(list(dict.fromkeys(misses.values())))
            functions = misses

    def attempt(self, function: Callable[[], T]) -> Any:
        # HDF5 takes some failed reads for "no such key" or for fill values. So what counts is
        # whether a read has failed, and not what comes out of h5py.
        self._missed, token = None, _current.set(self)
        try:
            with exclusive():
                # The caller may be a callback of h5py's, and cannot let go of the lock.
                self._in_place = self._in_place or holds_global_lock()
                result = function()
        except (Exception, _Miss) as error:
            if not self._missed and self._error in (None, error):
                self._error = None
                raise
        finally:
            _current.reset(token)
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None
        return _MISSED if self._missed else result

    def read(self, start: int, stop: int) -> bytes:
        """For the file object, under h5py's lock."""
        if self._missed or self._error:
            raise _Miss
        data = self.kept.get((start, stop)) or self.blocks.peek(start, stop)
        if data is None:
            if not self._in_place:
                self._missed = start, stop
                raise _Miss
            with waiting_inside_hdf5():
                (data,) = self._fetch([(start, stop)], may_wait=False)
        if data.startswith(b"TREE"):
            self.nodes.append(data)
        return data

    def fail(self, error: BaseException) -> None:
        """Note why a read has failed."""
        if not self._missed:
            self._error = self._error or error

    def fetch(self, ranges: Sequence[Range], *, exact: bool = False) -> None:
        pieces = self.blocks.fetch_exact(ranges, True) if exact else self._fetch(ranges, True)
        self.kept.update(zip(ranges, pieces, strict=True))

    def _fetch(self, ranges: Sequence[Range], may_wait: bool) -> list[bytes]:
        if (ahead := self.ahead) is None:
            return self.blocks.fetch_exact(ranges, may_wait)
        if len(ranges) == 1:
            # Only a run of misses without a gap earns more. Index nodes that lie between the
            # chunks would otherwise pull in the whole file.
            (start, stop), last = ranges[0], self._last_window
            if last.start <= start <= last.stop + len(last) // 2:
                ahead = max(ahead, min(2 * len(last), _FARTHEST_AHEAD))
            self._last_window = range(start, max(stop, start + ahead))
        return self.blocks.fetch_blocks(ranges, ahead, may_wait)
