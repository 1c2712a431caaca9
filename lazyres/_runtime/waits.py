"""What code inside a sample calls: to give up the turn or keep it, to sleep, and to gather reads.

Everything here also works outside a concurrent batch, where there are no turns.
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
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from lazyres._os.files import descriptor_limit
from lazyres._os.private.data_libraries import holds_global_lock
from lazyres._runtime.sample import (
    NO_YIELD,
    RUNNING,
    Cancelled,
    RngState,
    Sample,
    context_sample,
    current_sample,
    traffic,
)
from lazyres._runtime.scopes import process_local
from lazyres._runtime.threads import ThreadAllowance
from lazyres._stored import public

P = ParamSpec("P")
T = TypeVar("T")

# A sleeping sample looks this often whether it has been cancelled.
_CANCEL_POLL_SECONDS = 0.05
# The threads of `gather` in one process. Its callers read too, so 32 samples make 256 reads.
_MAX_THREADS = 224
# Long enough to keep those threads from one batch to the next.
_IDLE_SECONDS = 2.0

# Not the global generator: a retry would then change the draws of another sample.
_jitter = random.SystemRandom()

#: The generators of a seeded sample that runs without `Concurrent`, and so without a scheduler.
unscheduled_rng: ContextVar[RngState | None] = ContextVar("lazyres_unscheduled_rng", default=None)


@public
class waiting:
    """Mark a blocking call, so that the other samples of a concurrent batch run meanwhile.

    Code in the block runs in parallel with them. It must be thread-safe, and use no generator.
    Outside a concurrent batch it does nothing.

        with lazyres.waiting():
            response = session.get(url)
    """

    __slots__ = ("_began", "_cpu_before", "_sample")

    def __enter__(self) -> None:
        sample = current_sample()
        # h5py calls a file object's `read` under its global lock, which the next sample would need.
        if sample is None or not sample.may_yield or sample.cancel_delivered or holds_global_lock():
            self._sample = None
            return
        self._sample = sample
        self._began = time.perf_counter()
        sample.clock.turn_ended = self._began
        sample.scheduler.begin_wait(sample, sys._getframe(1))
        self._cpu_before = time.thread_time()

    def __exit__(self, *_: object) -> None:
        sample = self._sample
        if sample is not None:
            cpu = time.thread_time() - self._cpu_before
            ready_at = time.perf_counter()
            sample.scheduler.end_wait(sample)
            clock = sample.clock
            clock.cpu_in_waits += cpu
            clock.in_waits += ready_at - self._began
            if ready_at > clock.turn_ended:  # the turn was free until this wait ended
                clock.all_waiting += ready_at - clock.turn_ended


def as_wait(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function so that each call runs inside `waiting()`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with waiting():
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def no_yield() -> Iterator[None]:
    """Make `waiting` do nothing, for a block that holds a lock which other samples need.

    Which sample runs such a block depends on the concurrency, so its random draws are undone.
    """
    sample = current_sample()
    rng = _rng_of(sample)
    if rng is None or (sample is not None and not sample.may_yield):
        yield
        return
    saved = rng.save()
    if sample is not None:
        sample.state = NO_YIELD
    try:
        yield
    finally:
        if sample is not None:
            sample.state = RUNNING
        # Once a scheduler is closed, the generators are the training loop's again.
        if sample is None or not sample.scheduler.closed:
            rng.after_build()  # a field's factory may have made a generator
            rng.restore(saved)


def after_batch(chore: Callable[[], None]) -> bool:
    """Have `chore` run once before the next batch is handed over. Returns False outside a batch."""
    sample = current_sample()
    if sample is None or sample.scheduler.closed:
        return False
    sample.scheduler.chores.add(chore)
    return True


def notice_built(value: object) -> None:
    """Tell the running sample that a field has a new value, which may hold generators or files."""
    sample = current_sample()
    rng = _rng_of(sample)
    if rng is not None:
        rng.notice(value)
    if sample is not None and sample.observer is not None:
        sample.observer.after_build(value)


def notice_part(part: object) -> None:
    """Tell the running sample that it is about to read from this part of a `ConcatDataset`."""
    sample = current_sample()
    if sample is not None and sample.state not in (RUNNING, NO_YIELD):
        return  # only the holder of the turn may change the generators
    rng = _rng_of(sample)
    if rng is not None:
        rng.enter(part)
    if sample is not None and sample.observer is not None:
        sample.observer.enter(part)


def _rng_of(sample: Sample | None) -> RngState | None:
    return unscheduled_rng.get() if sample is None else sample.scheduler.rng


def backoff_delay(failures: int, first: float, longest: float) -> float:
    """Return seconds that double with each earlier failure, less a random share of up to a half."""
    doublings = min(failures, 32)  # or the float would overflow in a long outage
    return min(first * 2.0**doublings, longest) * _jitter.uniform(0.5, 1)


def cancellable_sleep(seconds: float) -> None:
    """Sleep before a retry. Raises `Cancelled` if the sample that this is for is cancelled."""
    sample = context_sample.get()
    deadline = time.monotonic() + seconds
    while True:
        if sample is not None and sample.cancelled:
            if sample is not current_sample():  # a thread of `gather`, each of which must stop
                raise Cancelled
            if not sample.cancel_delivered:
                sample.raise_cancelled()
        left = deadline - time.monotonic()
        if left <= 0:
            return
        time.sleep(left if sample is None else min(left, _CANCEL_POLL_SECONDS))


def gather(reads: Sequence[Callable[[], T]], width: int = 32) -> list[T]:
    """Return the results of `reads` in order, with up to `width` running at once, in one wait.

    After a failure no further read starts. The error of the earliest failed read is raised once
    the running ones have ended, but Ctrl-C does not wait for them.
    """
    with waiting():
        if len(reads) < 2:
            return [read() for read in reads]
        traffic.get().gathered += len(reads)
        threads = _gather_threads()
        work = _GatheredReads(reads)
        try:
            for _ in range(min(width, len(reads)) - 1):
                threads.offer(functools.partial(contextvars.copy_context().run, work.run))
            # This thread reads too, so that the work goes on when every other thread is busy.
            work.run(caught=Exception)
            return work.results()
        finally:
            work.stop()


class _GatheredReads:
    """The reads of one `gather`. Any number of threads may `run` them."""

    def __init__(self, reads: Sequence[Callable[[], Any]]) -> None:
        self._unstarted = deque(enumerate(reads))
        self._results: list[Any] = [None] * len(reads)
        self._errors: dict[int, BaseException] = {}
        self._running = 0
        self._changed = threading.Condition()

    def run(self, caught: type[BaseException] = BaseException) -> None:
        """Make reads until none is left. Errors of the class `caught` are kept for `results`."""
        while True:
            with self._changed:
                if not self._unstarted:
                    return
                position, read = self._unstarted.popleft()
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
            self._unstarted.clear()

    def results(self) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        if self._errors:
            raise self._errors.pop(min(self._errors))
        return self._results


class _GatherThreads:
    """A pool of daemon threads. Python's exit would wait for those of a `ThreadPoolExecutor`."""

    def __init__(self) -> None:
        #: An idle thread is known by its inbox.
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []
        # Each read holds a connection, and so a descriptor.
        self._most_threads = min(_MAX_THREADS, descriptor_limit() // 4)
        self._allowance = ThreadAllowance()
        self._threads = 0
        self._lock = threading.Lock()

    def offer(self, task: Callable[[], None]) -> None:
        """Run `task` on another thread if one is idle or may be started, and otherwise drop it."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            if self._take_room():
                self._start_thread(task)
        else:
            inbox.put(task)

    def _take_room(self) -> bool:
        with self._lock:
            if self._threads >= self._most_threads:
                return False
            if not self._allowance.allows_more_than(self._threads):
                self._most_threads = self._threads
                return False
            self._threads += 1
            return True

    def _give_room_back(self) -> None:
        with self._lock:
            self._threads -= 1

    def _start_thread(self, task: Callable[[], None]) -> None:
        inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        inbox.put(task)
        thread = threading.Thread(
            target=self._serve, args=(inbox,), name="lazyres-gather", daemon=True
        )
        try:
            # A thread may inherit the context, and would then keep this sample alive.
            contextvars.Context().run(thread.start)
        except RuntimeError:  # the system has no more threads
            self._give_room_back()

    def _serve(self, inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            try:
                task = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                try:
                    self._idle.remove(inbox)
                except ValueError:  # `offer` has just picked this thread
                    continue
                self._give_room_back()
                return
            task()
            del task  # an idle thread must not keep the sample or its results alive
            self._idle.append(inbox)


@process_local
def _gather_threads() -> _GatherThreads:
    return _GatherThreads()
