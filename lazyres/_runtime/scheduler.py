"""Taking turns: many samples are in flight, and one at a time runs the user's code.

Each sample in flight has a thread. At most one party holds the turn: a sample, or the *caller*,
which is the thread that calls `finish`. Only the holder changes the scheduler. A sample queues for
the turn when its wait ends. While every sample waits, the turn is free, and the first sample to be
READY takes it.
"""

from __future__ import annotations

import contextlib
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from types import FrameType
from typing import Any, Literal

from lazyres._os import gevent
from lazyres._os.processes import wake_without_preempting
from lazyres._runtime.errors import ResourceError, warn_once
from lazyres._runtime.sample import (
    DONE,
    NEW,
    NO_YIELD,
    READY,
    RUNNING,
    WAITING,
    Batch,
    DatasetIsolation,
    RngState,
    Sample,
    TurnScheduler,
    TurnSettings,
    context_sample,
    traffic,
)
from lazyres._runtime.scopes import end_thread
from lazyres._runtime.threads import ThreadAllowance, cancelled_threads
from lazyres._runtime.watchdog import Watchdog
from lazyres._runtime.window import FixedWindow, ReadAheadMemory, Window

# Below this size, a search for new generators before each batch would show in a sample's cost.
_SMALL_BATCH = 16
# How long `close` waits for idle threads, which release their own field values as they end.
_JOIN_SECONDS = 1.0

_THREADS_CURE = "Raise `ulimit -u` or the container's limit on processes, or lower `num_workers`."

#: The threads that have lent the turn to some scheduler's samples, and wait to get it back.
lenders: set[int] = set()


class Scheduler(TurnScheduler):
    """Runs up to `concurrency` samples at once, for one calling thread."""

    def __init__(
        self,
        concurrency: int | Literal["auto"],
        max_bytes: int,
        rng: RngState,
        settings: TurnSettings | None,
        isolation: DatasetIsolation | None = None,
    ) -> None:
        self.concurrency = concurrency
        self.rng = rng
        self.isolation = isolation
        self.closed = False
        self.chores = set()
        self.window = Window() if concurrency == "auto" else FixedWindow(concurrency)
        self._memory = ReadAheadMemory(max_bytes, waits_for_first=concurrency == "auto")
        self._settings = settings

        self._unstarted: deque[Sample] = deque()
        self._in_flight: set[Sample] = set()
        #: The samples that are READY, in the order in which they will get the turn.
        self._ready: deque[Sample] = deque()
        #: The batch that the caller waits for. None if it waits for the samples in flight.
        self._due: Batch | None = None

        #: A thread is known by its wakeup queue. That brings it a new sample, or None if its own
        #: sample has the turn again or the scheduler is closed.
        self._threads: dict[queue.SimpleQueue[Sample | None], threading.Thread] = {}
        self._idle_threads: list[queue.SimpleQueue[Sample | None]] = []
        self._allowance = ThreadAllowance()
        #: It is lowered when the system runs short of threads.
        self._most_threads = sys.maxsize
        self._callers_wakeup: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        self._holder: Sample | None = None
        self._turns = 0
        self._turn_is_free = False
        #: Keeps a sample from queueing just as the turn is set free, which would strand it.
        self._lock = threading.Lock()
        #: Whether the last turn was that of a sample that ran from start to end without a wait.
        self._ended_without_wait = False

        # Times for the window, by `perf_counter`.
        self._turn_began = 0.0
        self._lent_at = 0.0
        self._returned_at = time.perf_counter()
        #: For how long the caller has held the turn, in all.
        self._callers_seconds = 0.0

    # What the caller does.

    def submit(self, loads: Sequence[Callable[[], Any]], seeds: Sequence[Any]) -> Batch:
        """Queue samples behind all earlier ones. They advance only while `finish` runs."""
        batch = Batch(len(loads))
        for position, (load, seed) in enumerate(zip(loads, seeds, strict=True)):
            self._unstarted.append(Sample(self, batch, position, load, seed))
        return batch

    def finish(self, batch: Batch) -> list[Any]:
        """Lend out the turn until `batch` is done. Later batches keep their waits in flight."""
        self._lend_turn(batch, math.inf, math.inf)
        try:
            if batch.error is not None:
                raise batch.error
            return batch.results
        finally:
            batch.error = None  # its traceback holds this frame, which would be a cycle
            batch.results = []

    def finish_started(self, patience: float = math.inf, limit: float = math.inf) -> None:
        """Run the samples in flight to their end, and start no other.

        The scheduler is closed after `patience` seconds without a turn, or `limit` seconds in all.
        """
        if self._in_flight and not self.closed:
            with contextlib.suppress(TimeoutError):
                self._lend_turn(None, patience, time.monotonic() + limit)

    def drop_unstarted(self) -> None:
        self._unstarted.clear()
        self._memory.held = 0

    def close(self) -> None:
        """Cancel every sample and end the threads. A thread in a wait ends when its wait does."""
        if self.closed:
            return
        self.closed = True
        threads = dict(self._threads)
        idle = list(self._idle_threads)
        if threads and not gevent.is_patched("threading"):  # Python does not unwind a greenlet
            cancelled_threads().add(threads.values())
        for wakeup in threads:
            wakeup.put(None)
        deadline = time.monotonic() + _JOIN_SECONDS
        for wakeup in idle:
            thread = threads[wakeup]
            if thread.ident != threading.get_ident():  # the garbage collector runs on any thread
                thread.join(max(deadline - time.monotonic(), 0))

    def _lend_turn(self, due: Batch | None, patience: float, deadline: float) -> None:
        self._lent_at = time.perf_counter()
        self._callers_seconds += self._lent_at - self._returned_at
        self._memory.begin_batch()
        if due is not None:
            self._memory.held -= due.bytes
        self._due = due
        self.rng.refresh(batches_are_small=due is not None and len(due.results) < _SMALL_BATCH)
        if self.isolation is not None:
            self.isolation.begin_batch()
        callers_rng = self.rng.save()
        lenders.add(threading.get_ident())
        try:
            if self.concurrency == 1:
                self._run_on_this_thread()
            else:
                self._pass_turn()
                self._await_turn(patience, deadline)
            if self.isolation is not None:
                self.isolation.end_batch()
            for _ in range(len(self.chores)):  # a sample in a wait may add more meanwhile
                chore = self.chores.pop()
                chore()
        except BaseException:  # above all Ctrl-C, which must not sit out the waits in flight
            self.close()
            raise
        finally:
            lenders.discard(threading.get_ident())
            self._due = None
            self.rng.restore(callers_rng)

    def _run_on_this_thread(self) -> None:
        """Run one sample at a time, so that handles which are bound to the caller's thread work."""
        while self._caller_waits():
            sample = self._unstarted.popleft()
            sample.context.run(self._run, sample)

    def _await_turn(self, patience: float, deadline: float) -> None:
        """Block the caller until the turn comes back, and watch for a stall meanwhile."""
        watchdog = Watchdog()
        turns = self._turns
        turn_seen_at = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                error = self._callers_wakeup.get(timeout=Watchdog.POLL_SECONDS)
                if error is not None:
                    raise error
                return
            if self.closed:
                raise ResourceError("The dataset was closed in the middle of a concurrent batch.")
            holder = self._holder
            if turns != self._turns:
                watchdog = Watchdog()
                turns = self._turns
                turn_seen_at = time.monotonic()
            elif holder is not None and self._ready:
                watchdog.poll(holder)
            if time.monotonic() > min(turn_seen_at + patience, deadline):
                raise TimeoutError

    # What the holder of the turn does to pass it on.

    def _pass_turn(self) -> None:
        self._turns += 1
        if self.closed:
            return
        if not self._ready and self._caller_waits() and not self._may_start():
            with self._lock:
                if not self._ready:
                    self._turn_is_free = True
                    self._holder = None
                    return
        sample = self._choose_next()
        self._holder = sample
        if sample is None:
            self._callers_wakeup.put(None)
        elif sample.state is not NEW:
            sample.wakeup.put(None)
        else:
            try:
                wakeup = self._idle_threads.pop() if self._idle_threads else self._start_thread()
            except RuntimeError as error:  # the system has no more threads
                self._unstarted.appendleft(sample)
                self._go_on_with_fewer_threads(error)
            else:
                self._in_flight.add(sample)
                sample.wakeup = wakeup
                wakeup.put(sample)

    def _go_on_with_fewer_threads(self, error: RuntimeError) -> None:
        """Give half of the threads back as their samples end, since others need some too."""
        if not self._threads:
            failure = ResourceError(f"No thread could be started for a sample. {_THREADS_CURE}")
            failure.__cause__ = error
            self._callers_wakeup.put(failure)
            return
        warn_once(f"Threads have run out, so fewer samples overlap. {_THREADS_CURE}")
        self._most_threads = max(len(self._threads) // 2, 1)
        self._pass_turn()

    def _choose_next(self) -> Sample | None:
        """Return whose turn it is, or None for the caller's. This alone decides the order.

        New samples go first, even before a finished batch is handed over: their waits then overlap
        with its collation. But a sample that ends without a wait, such as a cache hit, leaves room
        for the next. A run of those must not hold up the caller or the READY samples.
        """
        if self._may_start() and not self._ended_without_wait:
            return self._unstarted.popleft()
        if not self._caller_waits():
            self._returned_at = time.perf_counter()
            return None
        if self._ready:
            self._ended_without_wait = False
            return self._ready.popleft()
        return self._unstarted.popleft()

    def _may_start(self) -> bool:
        if self._due is None or not self._unstarted:
            return False
        in_flight = len(self._in_flight)
        if in_flight >= self.window.size or in_flight >= self._most_threads:
            return False
        return self._unstarted[0].batch is self._due or self._memory.has_room()

    def _caller_waits(self) -> bool:
        if self._due is None:
            return bool(self._in_flight)
        return self._due.unfinished > 0

    def _start_thread(self) -> queue.SimpleQueue[Sample | None]:
        wakeup: queue.SimpleQueue[Sample | None] = queue.SimpleQueue()
        name = f"lazyres-sample-{len(self._threads)}"
        thread = threading.Thread(target=self._work, args=(wakeup,), name=name, daemon=True)
        self._threads[wakeup] = thread
        try:
            Context().run(thread.start)  # a thread may inherit the context, which holds the dataset
        except RuntimeError:
            del self._threads[wakeup]
            raise
        if self.concurrency == "auto" and not self._allowance.allows_more_than(len(self._threads)):
            self._most_threads = len(self._threads)
        return wakeup

    # What a sample's thread does.

    def _work(self, wakeup: queue.SimpleQueue[Sample | None]) -> None:
        if not gevent.is_patched("threading"):  # a greenlet's thread is the training loop's
            wake_without_preempting()
        while not self.closed:
            sample = wakeup.get()
            if sample is None:
                break
            sample.context.run(self._run, sample)
            self._in_flight.discard(sample)
            sample = self._holder = None  # an idle thread must not keep the dataset alive
            if len(self._threads) > self._most_threads and not self.closed:
                end_thread()
                del self._threads[wakeup]
                self._pass_turn()
                return
            self._idle_threads.append(wakeup)
            self._pass_turn()
        end_thread()

    def _run(self, sample: Sample) -> None:
        batch = sample.batch
        expected_bytes = self._memory.expected
        self._count_memory(batch, expected_bytes)
        sample.thread = threading.get_ident()
        sample.state = RUNNING
        token = context_sample.set(sample)
        try:
            if not sample.cancelled:
                self.rng.start(sample.seed)
                if self._settings is not None:
                    self._settings.begin_turn(None)
                batch.results[sample.position] = sample.load()
        except BaseException as error:
            if not sample.cancelled:
                batch.error = error
                batch.failed_at = sample.position
        if self._settings is not None and sample.settings is not None and not self.closed:
            self._settings.end_sample(sample.settings)
        # A cancelled sample is never DONE, so that the threads which it leaves behind stop too.
        if not sample.cancelled:
            sample.state = DONE
        context_sample.reset(token)
        batch.unfinished -= 1
        if self.closed:
            return
        measured_bytes = self._memory.measure(batch.results[sample.position])
        self._count_memory(batch, measured_bytes - expected_bytes)
        self._ended_without_wait = not sample.wait_began
        if sample.wait_began and not self.window.is_started:
            self.window.start(turn_seconds=time.perf_counter() - self._turn_began)

    def _count_memory(self, batch: Batch, size: float) -> None:
        """Count a sample's memory towards `max_bytes`, if its batch is being read ahead."""
        if batch is not self._due:
            batch.bytes += size
            self._memory.held += size

    def beside(self, sample: Sample) -> list[Sample]:
        return [other for other in self._in_flight.copy() if other is not sample]

    def begin_wait(self, sample: Sample, caller: FrameType) -> None:
        if self.closed:
            sample.raise_cancelled()
        traffic.get().waits += 1
        observer = sample.observer
        if self.concurrency == 1 or (observer is not None and not observer.before_wait(caller)):
            sample.state = NO_YIELD  # the block may take a lock, and then wait again
            return
        sample.rng_state = self.rng.save()
        if self._settings is not None:
            sample.settings = self._settings.end_turn(sample.settings)
        sample.state = WAITING
        sample.wait_began = time.perf_counter()
        sample.in_flight_at_wait = len(self._in_flight)
        self._ended_without_wait = False
        self._pass_turn()

    def end_wait(self, sample: Sample) -> None:
        if sample.state is NO_YIELD:  # it has kept the turn
            sample.state = RUNNING
            return
        sample.state = READY
        if not self.closed:
            self._queue_for_turn(sample)
        sample.state = RUNNING
        if self.closed:
            cancelled_threads().resume()
            sample.raise_cancelled()
        self.rng.restore(sample.rng_state)
        if self._settings is not None:
            self._settings.begin_turn(sample.settings)
        if sample.observer is not None:
            sample.observer.after_wait()

    def _queue_for_turn(self, sample: Sample) -> None:
        """Block until the sample holds the turn. Tell the window how long it waited and queued."""
        ready_at = time.perf_counter()
        callers_seconds_before = self._callers_seconds
        caller_has_turn = self._returned_at > self._lent_at
        counted_from = self._returned_at if caller_has_turn else ready_at
        with self._lock:
            was_free = self._turn_is_free
            self._turn_is_free = False
            if was_free:
                self._holder = sample
            else:
                self._ready.append(sample)
        if not was_free:
            sample.wakeup.get()
        self._turn_began = time.perf_counter()
        # Time in the training loop says nothing of how busy this worker is, so the caller's turns
        # are taken off. They count whole, which is why the count starts where such a turn did.
        callers_seconds = self._callers_seconds - callers_seconds_before
        queued = max(self._turn_began - counted_from - callers_seconds, 0)
        self.window.record(ready_at - sample.wait_began, queued, sample.in_flight_at_wait)
