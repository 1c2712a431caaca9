"""Turn-taking: many samples in flight, and one at a time in user code.

Each sample in flight has a thread. Exactly one party holds the turn: a sample, or the caller of
`finish`. Only the holder changes the scheduler. A sample queues for the turn when its wait ends.
While every sample waits, the turn is free, and the first to be READY takes it.
"""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from types import FrameType
from typing import Any, Literal, Protocol, TypeVar

from lazyres._os import gevent
from lazyres._os.processes import wake_without_preempting
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import (
    DONE,
    NEW,
    READY,
    RUNNING,
    WAITING,
    Batch,
    Sample,
    TurnSettings,
    context_sample,
    traffic,
)
from lazyres._runtime.scopes import end_thread
from lazyres._runtime.watchdog import Watchdog
from lazyres._runtime.window import FixedWindow, ReadAheadMemory, Window

T = TypeVar("T")

_SMALL_BATCH = 16

#: The threads that have lent the turn to some scheduler's samples, and wait to get it back.
lenders: set[int] = set()


class RngState(Protocol):
    """Global state that goes with the turn: the random generators."""

    def draw(self, count: int) -> list[Any]: ...
    def refresh(self, is_frequent: bool = False) -> None: ...
    def notice(self, built: Any) -> None: ...
    def after_build(self) -> None: ...
    def start(self, seed: Any) -> None: ...
    def enter(self, part: Any) -> None: ...
    def save(self) -> Any: ...
    def restore(self, state: Any) -> None: ...


class Isolation(Protocol):
    """The dataset's state that goes with the turn: what a sample has set on it."""

    def begin_batch(self) -> None: ...
    def end_batch(self) -> None: ...
    def run(self, sample: Sample, read: Callable[[Any], T], index: Any) -> T: ...


class Scheduler:
    """Runs up to `concurrency` samples at once, for one calling thread."""

    def __init__(
        self,
        concurrency: int | Literal["auto"],
        max_bytes: int,
        rng: RngState,
        settings: TurnSettings | None,
        isolation: Isolation | None = None,
    ) -> None:
        self.concurrency = concurrency
        self.rng = rng
        self.isolation = isolation
        self.window = Window() if concurrency == "auto" else FixedWindow(concurrency)
        self._memory = ReadAheadMemory(max_bytes, waits_for_first=concurrency == "auto")
        self.closed = False
        #: See `after_batch`. A sample may add one without the turn.
        self.chores: set[Callable[[], None]] = set()
        self._settings = settings
        self._new: deque[Sample] = deque()
        self._in_flight: set[Sample] = set()
        #: The samples that are READY, in the order that they will get the turn.
        self._queued: deque[Sample] = deque()
        # A thread is known by its wakeup queue. No queue is made at import, before gevent patches.
        self._threads: dict[queue.SimpleQueue[Any], threading.Thread] = {}
        self._idle: list[queue.SimpleQueue[Any]] = []
        self._caller: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        #: The batch that the caller waits for. None if it waits for the samples in flight.
        self._due: Batch | None = None
        self._holder: Sample | None = None
        self._turns = 0
        #: Keeps a sample from queueing just as the turn is set free, which would leave it there.
        self._lock = threading.Lock()
        self._turn_is_free = False
        self._ended_without_wait = False
        self._lent_at = self._turn_began = 0.0
        #: When the caller last got the turn, and the seconds for which it has held it in all.
        self._returned_at = time.perf_counter()
        self._callers_seconds = 0.0

    def submit(self, loads: Sequence[Callable[[], Any]], seeds: Sequence[Any]) -> Batch:
        """Queue samples behind all earlier ones. They advance only while `finish` runs."""
        batch = Batch(len(loads))
        for position, (load, seed) in enumerate(zip(loads, seeds, strict=True)):
            self._new.append(Sample(self, batch, position, load, seed))
        return batch

    def finish(self, batch: Batch) -> list[Any]:
        """Lend out the turn until `batch` is done. Later batches keep their waits in flight."""
        self._lend_turn(batch, math.inf, math.inf)
        try:
            if batch.error is not None:
                raise batch.error
            return batch.results
        finally:
            batch.error, batch.results = None, []  # the traceback must not keep itself alive

    def finish_started(self, patience: float = math.inf, limit: float = math.inf) -> None:
        """Run the samples in flight to their end, and start no other.

        The scheduler is closed after `patience` seconds without a turn, or `limit` seconds in all.
        """
        if self._in_flight and not self.closed:
            with contextlib.suppress(TimeoutError):
                self._lend_turn(None, patience, time.monotonic() + limit)

    def beside(self, sample: Sample | None) -> list[Sample]:
        """The other samples in flight. Each is freed when it ends."""
        return [other for other in self._in_flight.copy() if other is not sample]

    def drop_unstarted(self) -> None:
        self._new.clear()
        self._memory.held = 0

    def close(self) -> None:
        """Cancel every sample and end the threads. One that is waiting ends when its wait does."""
        if self.closed:
            return
        self.closed = True
        threads, idle = dict(self._threads), list(self._idle)
        for wakeup in threads:
            wakeup.put(None)
        deadline = time.monotonic() + 1
        for wakeup in idle:
            if threads[wakeup].ident != threading.get_ident():
                threads[wakeup].join(max(deadline - time.monotonic(), 0))

    def _choose_next(self) -> Sample | None:
        """Whose turn it is; None for the caller's. The order of turns is decided here alone.

        New samples go first, even before a finished batch is handed over: their waits then overlap
        with its collation. But a sample that ends without a wait, such as a cache hit, leaves room
        for the next. A run of those must not hold up the caller or the READY samples.
        """
        if self._may_start() and not self._ended_without_wait:
            return self._new.popleft()
        if not self._caller_waits():
            self._returned_at = time.perf_counter()
            return None
        if self._queued:
            self._ended_without_wait = False
            return self._queued.popleft()
        return self._new.popleft()

    def _may_start(self) -> bool:
        if not (self._due and self._new) or len(self._in_flight) >= self.window.size:
            return False
        return self._new[0].batch is self._due or self._memory.has_room()

    def _caller_waits(self) -> bool:
        return bool(self._due.unfinished if self._due else self._in_flight)

    def _lend_turn(self, due: Batch | None, patience: float, deadline: float) -> None:
        self._lent_at = time.perf_counter()
        self._callers_seconds += self._lent_at - self._returned_at
        self._memory.begin_batch()
        if due:
            self._memory.held -= due.bytes
        self._due = due
        self.rng.refresh(is_frequent=due is not None and len(due.results) < _SMALL_BATCH)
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
            for _ in range(len(self.chores)):
                self.chores.pop()()
        except BaseException:  # Ctrl-C above all: do not sit out the waits in flight
            self.close()
            raise
        finally:
            lenders.discard(threading.get_ident())
            self._due = None
            self.rng.restore(callers_rng)

    def _run_on_this_thread(self) -> None:
        """Nothing can overlap, so a handle that is bound to this thread may as well work."""
        while self._caller_waits():
            sample = self._new.popleft()
            sample.context.run(self._run, sample)

    def _pass_turn(self) -> None:
        self._turns += 1
        if self.closed:
            return
        if not self._queued and self._caller_waits() and not self._may_start():
            with self._lock:
                if not self._queued:
                    self._turn_is_free = True
                    self._holder = None
                    return
        sample = self._holder = self._choose_next()
        if sample is None:
            self._caller.put(None)
        elif sample.state is not NEW:
            sample.wakeup.put(None)
        else:
            try:
                sample.wakeup = self._idle.pop() if self._idle else self._start_thread()
            except RuntimeError as error:  # out of threads
                self._caller.put(error)
            else:
                self._in_flight.add(sample)
                sample.wakeup.put(sample)

    def _await_turn(self, patience: float, deadline: float) -> None:
        watchdog = Watchdog()
        turns = self._turns
        turn_seen_at = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                error = self._caller.get(timeout=Watchdog.POLL_SECONDS)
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
            elif holder is not None and self._queued:
                watchdog.poll(holder)
            if time.monotonic() > min(turn_seen_at + patience, deadline):
                raise TimeoutError

    def _start_thread(self) -> queue.SimpleQueue[Any]:
        wakeup: queue.SimpleQueue[Any] = queue.SimpleQueue()
        name = f"lazyres-sample-{len(self._threads)}"
        thread = threading.Thread(target=self._work, args=(wakeup,), name=name, daemon=True)
        self._threads[wakeup] = thread
        Context().run(thread.start)  # a thread may inherit the context, which holds the dataset
        return wakeup

    def _work(self, wakeup: queue.SimpleQueue[Any]) -> None:
        if not gevent.is_patched("threading"):  # a greenlet's thread is the training loop's
            wake_without_preempting()
        while not self.closed and (sample := wakeup.get()) is not None:
            sample.context.run(self._run, sample)
            self._in_flight.discard(sample)
            sample = self._holder = None  # an idle thread must not keep the dataset alive
            self._idle.append(wakeup)
            self._pass_turn()
        end_thread()

    def _run(self, sample: Sample) -> None:
        batch = sample.batch
        expected_bytes = self._memory.expected
        self._charge(batch, expected_bytes)
        sample.thread, sample.state = threading.get_ident(), RUNNING
        token = context_sample.set(sample)
        try:
            if not sample.cancelled:
                self.rng.start(sample.seed)
                if self._settings:
                    self._settings.begin_turn(None)
                batch.results[sample.position] = sample.load()
        except BaseException as error:
            if not sample.cancelled:
                batch.error, batch.failed_at = error, sample.position
        if self._settings and sample.settings and not self.closed:
            self._settings.end_sample(sample.settings)
        if not sample.cancelled:  # threads that a cancelled one has left behind must still see it
            sample.state = DONE
        context_sample.reset(token)
        batch.unfinished -= 1
        if not self.closed:
            measured_bytes = self._memory.measure(batch.results[sample.position])
            self._charge(batch, measured_bytes - expected_bytes)
            self._ended_without_wait = not sample.waited_from
            if sample.waited_from and not self.window.is_started:
                self.window.start(turn=time.perf_counter() - self._turn_began)

    def _charge(self, batch: Batch, size: float) -> None:
        """Count a sample's memory towards `max_bytes`, if it is being read ahead."""
        if batch is not self._due:
            batch.bytes += size
            self._memory.held += size

    def _may_give_up_turn(self, sample: Sample, caller: FrameType) -> bool:
        traffic.get().waits += 1
        if self.concurrency == 1:
            return False
        return sample.observer is None or sample.observer.before_wait(caller)

    def _give_up_turn(self, sample: Sample) -> Any:
        """Returns the sample's random state, for `_take_turn`."""
        saved = self.rng.save()
        if self._settings:
            sample.settings = self._settings.end_turn(sample.settings)
        sample.state = WAITING
        self._ended_without_wait = False
        sample.waited_from = time.perf_counter()
        sample.neighbours = len(self._in_flight)
        self._pass_turn()
        return saved

    def _take_turn(self, sample: Sample, saved: Any) -> None:
        sample.state = READY
        if not self.closed:
            self._queue_for_turn(sample)
        sample.state = RUNNING
        if self.closed:
            sample.raise_cancelled()
        self.rng.restore(saved)
        if self._settings:
            self._settings.begin_turn(sample.settings)
        if sample.observer:
            sample.observer.after_wait()

    def _queue_for_turn(self, sample: Sample) -> None:
        """Returns once the sample holds the turn, and tells the window how long all that took."""
        ready_at = time.perf_counter()
        callers_seconds = self._callers_seconds
        caller_has_turn = self._returned_at > self._lent_at
        queued_from = self._returned_at if caller_has_turn else ready_at
        with self._lock:
            is_free = self._turn_is_free
            self._turn_is_free = False
            if is_free:
                self._holder = sample
            else:
                self._queued.append(sample)
        if not is_free:
            sample.wakeup.get()
        self._turn_began = time.perf_counter()
        # Time in the training loop says nothing of how busy this worker is.
        queued = self._turn_began - queued_from - (self._callers_seconds - callers_seconds)
        self.window.record(ready_at - sample.waited_from, max(queued, 0), sample.neighbours)
