"""Running a few reads side by side, from inside a sample or outside any.

What code inside a sample calls: to give up the turn, to keep it, and to sleep.

How long to wait before a retry.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import queue
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from lazyres._os.files import descriptor_limit
from lazyres._os.private.data_libraries import holds_global_lock
from lazyres._runtime.sample import NO_YIELD, RUNNING, Cancelled, context_sample, current_sample
from lazyres._runtime.scopes import current_process
from lazyres._stored import public

# Not the global generator: a fault would then change the draws of another sample.
_jitter = random.SystemRandom()


def backoff_delay(failures: int, first: float, longest: float) -> float:
    """Seconds that double with each earlier failure, less a random share of up to a half."""
    return min(first * 2.0 ** min(failures, 32), longest) * _jitter.uniform(0.5, 1)


#: The random state of a seeded sample that runs without `Concurrent`, and so without a scheduler.
unscheduled_rng: ContextVar[Any] = ContextVar("lazyres_unscheduled_rng", default=None)


@public
class waiting:
    """Mark a blocking call, so that the other samples of a concurrent batch run meanwhile.

    Code in the block runs in parallel with them. It must be thread-safe, and use no generator.
    Outside a concurrent batch it does nothing.

        with lazyres.waiting():
            response = session.get(url)
    """

    __slots__ = ("_sample", "_saved")

    def __enter__(self) -> None:
        sample = current_sample()
        # h5py calls a file object's `read` under its global lock, which the next sample would need.
        if sample is None or not sample.may_yield or sample.cancel_delivered or holds_global_lock():
            self._sample = None
            return
        if sample.scheduler.closed:
            sample.raise_cancelled()
        self._sample = sample
        if sample.scheduler._may_give_up_turn(sample, sys._getframe(1)):
            self._saved = sample.scheduler._give_up_turn(sample)
        else:
            sample.state = NO_YIELD  # the block may take a lock, and then wait again

    def __exit__(self, *_: object) -> None:
        sample = self._sample
        if sample is None:
            return
        if sample.state is NO_YIELD:
            sample.state = RUNNING
        else:
            sample.scheduler._take_turn(sample, self._saved)


def as_wait(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, with each call inside `waiting()`."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with waiting():
            return method(*args, **kwargs)

    return call


def after_batch(chore: Callable[[], None]) -> bool:
    """Have `chore` run once before the next batch is handed over. False outside a batch."""
    if (sample := current_sample()) is None or sample.scheduler.closed:
        return False
    sample.scheduler.chores.add(chore)
    return True


@contextlib.contextmanager
def no_yield() -> Iterator[None]:
    """Make `waiting` do nothing, for a block that holds a lock which other samples need.

    Which sample runs such a block depends on the concurrency, so its random draws are undone.
    """
    sample, rng = current_sample(), _current_rng()
    if rng is None or (sample and not sample.may_yield):
        yield
        return
    saved = rng.save()
    if sample:
        sample.state = NO_YIELD
    try:
        yield
    finally:
        if sample:
            sample.state = RUNNING
        if not (sample and sample.scheduler.closed):
            rng.after_build()  # a field's factory may have made a generator
            rng.restore(saved)


def notice_built(value: Any) -> None:
    if rng := _current_rng():
        rng.notice(value)
    sample = current_sample()
    if sample is not None and sample.observer is not None:
        sample.observer.after_build(value)


def notice_part(part: Any) -> None:
    """A sample is about to read from this part of a `ConcatDataset`."""
    sample = current_sample()
    if sample is not None and sample.state not in (RUNNING, NO_YIELD):
        return  # only the holder of the turn may change the generators
    if rng := _current_rng():
        rng.enter(part)
    if sample is not None and sample.observer is not None:
        sample.observer.enter(part)


def _current_rng() -> Any:
    sample = current_sample()
    return sample.scheduler.rng if sample else unscheduled_rng.get()


def cancellable_sleep(seconds: float) -> None:
    """Sleep before a retry. Raises `Cancelled` if the sample that this is for is cancelled."""
    sample, deadline = context_sample.get(), time.monotonic() + seconds
    while True:
        if sample is not None and sample.cancelled:
            if sample is not current_sample():  # a thread of `gather`: each of them must stop
                raise Cancelled
            if not sample.cancel_delivered:
                sample.raise_cancelled()
        if (left := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.05) if sample else left)


T = TypeVar("T")

# With the 32 samples of a default batch, which read on their own threads, that is 256 reads.
_MAX_THREADS = 224
_IDLE_SECONDS = 2.0


def gather(reads: Sequence[Callable[[], T]], width: int = 32) -> list[T]:
    """The results of `reads` in order, with up to `width` running at once. It counts as one wait.

    After a failure no further read starts. The error of the earliest failed read is raised once
    the running ones have ended, but Ctrl-C does not wait for them.
    """
    with waiting():
        if len(reads) < 2:
            return [read() for read in reads]
        shared = current_process().shared
        threads = shared.get(_Threads) or shared.setdefault(_Threads, _Threads())
        work = _Work(reads)
        try:
            for _ in range(min(width, len(reads)) - 1):
                threads.offer(functools.partial(contextvars.copy_context().run, work.run))
            work.run(Exception)  # so the work goes on even when every other thread is busy
            return work.results()
        finally:
            work.stop()


class _Work:
    """The reads of one `gather`. Any number of threads may `run` it."""

    def __init__(self, reads: Sequence[Callable[[], Any]]) -> None:
        self._left = list(enumerate(reads))[::-1]
        self._results: list[Any] = [None] * len(reads)
        self._errors: dict[int, BaseException] = {}
        self._running = 0
        self._changed = threading.Condition()

    def run(self, caught: type[BaseException] = BaseException) -> None:
        while True:
            with self._changed:
                if not self._left:
                    return
                position, read = self._left.pop()
                self._running += 1
            try:
                self._results[position] = read()
            except caught as error:
                self._errors[position] = error
                self.stop()
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._left.clear()

    def results(self) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        if self._errors:
            raise self._errors.pop(min(self._errors))
        return self._results


class _Threads:
    """One process's helpers. They are daemons, because Python's exit waits for an executor's."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []
        # Each read holds a connection, and so a descriptor.
        self._room = threading.Semaphore(min(_MAX_THREADS, descriptor_limit() // 4))

    def offer(self, task: Callable[[], None]) -> None:
        """Run `task` on another thread, if one is idle or may be started."""
        with contextlib.suppress(IndexError):
            return self._idle.pop().put(task)
        if self._room.acquire(blocking=False):
            inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            inbox.put(task)
            thread = threading.Thread(None, self._serve, "lazyres-gather", (inbox,), daemon=True)
            try:
                contextvars.Context().run(thread.start)  # or it may keep this sample for good
            except RuntimeError:  # the system has no more threads
                self._room.release()
        return None

    def _serve(self, inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
                self._idle.append(inbox)
            except queue.Empty:
                with contextlib.suppress(ValueError):  # `offer` has just picked this thread
                    self._idle.remove(inbox)
                    return self._room.release()
