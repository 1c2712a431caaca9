"""Calling h5py on a remote file, so that its requests overlap with those of other samples.

h5py holds one global lock while it reads a file object, so a request made there would stop every
other sample. Instead, a read that is not in memory (a *miss*) aborts the call. Its bytes are
fetched outside the lock, and the call is attempted again.

Where a call cannot be repeated, it reads *in place*: it makes its requests while it holds the lock.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from lazyres._os import gevent
from lazyres._os.memory import collector_paused
from lazyres._os.private.data_libraries import holds_global_lock
from lazyres._runtime.held_locks import must_keep_turn
from lazyres._runtime.scopes import process_local
from lazyres._runtime.waits import no_yield
from lazyres._storage.blocks import Blocks, Range

T = TypeVar("T")

#: One instance for all calls, since making one would show in the cost of a small read.
NULL_CONTEXT = contextlib.nullcontext()
#: How the nodes of HDF5's B-trees begin.
TREE_SIGNATURE = b"TREE"

# Each attempt redoes the work of the last, so a call with many misses would take quadratic time.
# Once an attempt costs a good part of a request's time, the call reads the rest in place.
_COSTLY_SECONDS = 0.01
# The read-ahead doubles with each consecutive miss. At this size a request's latency counts little.
_MAX_READ_AHEAD = 1 << 20
# Each round of a prefetch gets one more level of the chunk index, and the last gets the data. It
# also repeats the pending reads, so rounds are capped.
_MAX_PREFETCH_ROUNDS = 8

_current_call: ContextVar[H5pyCall | None] = ContextVar("lazyres_h5py_call", default=None)


class _Abort(BaseException):
    """Ends an attempt from inside h5py, whose `except Exception` must not catch it."""


class _Miss(Exception):
    """An attempt needed this range, which was not in memory."""

    def __init__(self, span: Range) -> None:
        self.span = span


class H5pyCall:
    """One call of h5py, over all its attempts.

    A miss fetches whole blocks, up to `read_ahead` bytes from its start, which suits metadata. With
    None it fetches its exact range, which suits data.
    """

    def __init__(self, blocks: Blocks, read_ahead: int | None, in_place: bool = False) -> None:
        self.blocks = blocks
        self.read_ahead = read_ahead
        #: What this call has fetched. The process's cache may evict it before the next attempt.
        self.fetched: dict[Range, bytes] = {}
        #: The B-tree nodes that HDF5 has read, from which a prefetch can find their children.
        self.tree_nodes: list[bytes] = []
        self._in_place = in_place
        self._last_fetch = range(0)
        # How the first unsuccessful read of this attempt ended. At most one of them is set.
        self._missed: Range | None = None
        self._read_error: BaseException | None = None

    def run(
        self, function: Callable[[], T], on_miss: Callable[[H5pyCall], None] | None = None
    ) -> T:
        """Repeat `function`, which may have no side effect, until it misses nothing.

        `on_miss` is called after each miss, and may prefetch what later attempts will need.
        """
        while True:
            started = time.thread_time()
            try:
                return self.attempt(function)
            except _Miss as miss:
                missed = miss.span
            is_costly = time.thread_time() - started > _COSTLY_SECONDS
            # Looking for a lock walks the stack, so only a call that has missed pays for it.
            with no_yield_if_locked():
                if on_miss is not None:
                    on_miss(self)
                if missed not in self.fetched:
                    self.fetch([missed])
            self._in_place = is_costly

    def attempt(self, function: Callable[[], T]) -> T:
        """Call `function` once.

        HDF5 takes some failed reads for "no such key", or gives fill values for them. So if a read
        has missed or failed, that is raised, whatever h5py has returned or raised.
        """
        self._missed = None
        token = _current_call.set(self)
        try:
            with _excluding_other_greenlets():
                if holds_global_lock():
                    # The caller is a callback of h5py's, so a fetch could not release the lock.
                    self._in_place = True
                result = function()
        except (Exception, _Abort) as error:
            if self._missed is None and self._read_error in (None, error):
                self._read_error = None
                raise
        finally:
            _current_call.reset(token)

        if self._read_error is not None:
            try:
                raise self._read_error
            finally:
                self._read_error = None  # its traceback refers to `self`, which would be a cycle
        if self._missed is not None:
            raise _Miss(self._missed)
        return result

    def prefetch(self, functions: Iterable[Callable[[], object]]) -> None:
        """Attempt each function, fetch all their misses side by side, and repeat.

        Their results and errors are dropped: the real call follows, and meets any error itself.
        """
        for _ in range(_MAX_PREFETCH_ROUNDS):
            misses = {}
            for function in functions:
                try:
                    self.attempt(function)
                except _Miss as miss:
                    misses[function] = miss.span
                except Exception:
                    pass
            if not misses:
                return
            self.fetch(list(dict.fromkeys(misses.values())))
            functions = misses.keys()

    def read(self, start: int, stop: int) -> bytes:
        """Answer a read that HDF5 makes during an attempt, while h5py's lock is held."""
        if self._missed is not None or self._read_error is not None:
            raise _Abort  # HDF5 has gone on after a failed read, but the attempt is lost
        data = self.fetched.get((start, stop)) or self.blocks.peek(start, stop)
        if data is None:
            if not self._in_place:
                self._missed = (start, stop)
                raise _Abort
            with _waiting_inside_hdf5():
                (data,) = self._request([(start, stop)], may_wait=False)
        if data.startswith(TREE_SIGNATURE):
            self.tree_nodes.append(data)
        return data

    def note_read_error(self, error: BaseException) -> None:
        """Keep the error for `attempt` to raise, unless an earlier read has missed or failed."""
        if self._missed is None and self._read_error is None:
            self._read_error = error

    def fetch(self, ranges: Sequence[Range], *, exact: bool = False) -> None:
        """Fetch the ranges side by side, and keep them for the later attempts."""
        if exact:
            pieces = self.blocks.fetch_exact(ranges, may_wait=True)
        else:
            pieces = self._request(ranges, may_wait=True)
        self.fetched.update(zip(ranges, pieces, strict=True))

    def _request(self, ranges: Sequence[Range], may_wait: bool) -> list[bytes]:
        read_ahead = self.read_ahead
        if read_ahead is None:
            return self.blocks.fetch_exact(ranges, may_wait)
        if len(ranges) == 1:
            # The read-ahead grows only if a miss closely follows the last fetch. If it grew with
            # every miss, index nodes that lie between the chunks would pull in the whole file.
            start, stop = ranges[0]
            last = self._last_fetch
            if last.start <= start <= last.stop + len(last) // 2:
                doubled = min(2 * len(last), _MAX_READ_AHEAD)
                read_ahead = max(read_ahead, doubled)
            self._last_fetch = range(start, max(stop, start + read_ahead))
        return self.blocks.fetch_blocks(ranges, read_ahead, may_wait)


def current_call(blocks: Blocks) -> H5pyCall | None:
    """The call that is making an attempt in this thread, if it reads the same file as `blocks`."""
    call = _current_call.get()
    if call is not None and call.blocks.owner == blocks.owner:
        return call
    return None


def no_yield_if_locked() -> contextlib.AbstractContextManager[None]:
    """Keep the sample's turn during the block, if giving it up could deadlock.

    Code that was written for plain h5py may hold a lock around a call, and the next sample would
    block on that lock. Under gevent the watchdog could not even see that, so the turn always stays.
    """
    if must_keep_turn():
        return no_yield()
    return NULL_CONTEXT


# h5py's lock keeps other threads out of HDF5, but not the other greenlets of this thread. Those can
# enter HDF5 while one of them waits in place, and unless they leave in reverse order, it crashes.


def _excluding_other_greenlets() -> contextlib.AbstractContextManager[object]:
    if gevent.is_patched("threading"):
        return _greenlet_lock()
    return NULL_CONTEXT


@process_local
def _greenlet_lock() -> contextlib.AbstractContextManager[object]:
    return threading.RLock()  # made at first use, so that gevent's patching applies


@process_local
def _waiters_inside_hdf5() -> list[object]:
    return []


@contextlib.contextmanager
def _waiting_inside_hdf5() -> Iterator[None]:
    """Wait for a request while holding h5py's lock.

    A greenlet that uses a low-level identifier takes no `_greenlet_lock`, and so may enter HDF5
    meanwhile. The block then ends only after that greenlet's own.
    """
    waiters = _waiters_inside_hdf5()
    this_waiter = object()
    waiters.append(this_waiter)
    # fsspec reads on a thread of its own. If a garbage collection there freed an h5py object, that
    # thread would wait for h5py's lock, which this thread holds until the read ends.
    with collector_paused():
        try:
            yield
        finally:
            try:
                while waiters[-1] is not this_waiter:
                    time.sleep(0.001)
            finally:
                waiters.remove(this_waiter)
