"""The scheduler of `Concurrent(dataset, "auto")`: turns in order of readiness, within a window."""

import threading
import time

from lazyres.scheduling.memory import ReadAheadMemory
from lazyres.scheduling.sample import Batch, Sample
from lazyres.scheduling.scheduler import RngState, Scheduler
from lazyres.scheduling.settings import Settings
from lazyres.scheduling.window import Window


class AutoScheduler(Scheduler):
    """A sample queues for the turn when its wait ends, and not when it begins.

    While every sample waits, the turn is free, and the first to be READY takes it.
    """

    order_is_fixed = False

    def __init__(self, max_bytes: int, rng: RngState, settings: Settings | None) -> None:
        super().__init__("auto", rng, settings)
        self.window = Window()
        self._memory = ReadAheadMemory(max_bytes)
        #: Keeps a sample from queueing just as the turn is set free, which would leave it there.
        self._lock = threading.Lock()
        self._turn_is_free = False
        self._ended_without_wait = False
        self._lent_at = self._turn_began = 0.0
        #: The seconds for which the caller has held the turn in all, and when it last got it.
        self._callers_seconds, self._returned_at = 0.0, time.perf_counter()

    def drop_unstarted(self) -> None:
        super().drop_unstarted()
        self._memory.held = 0

    def _choose_next(self) -> Sample | None:
        """A finished batch is handed over at once. Until then, new samples go first.

        A sample that ends without a wait, such as a cache hit, leaves the window as it was. A run
        of those must not keep the samples that are READY from their turns.
        """
        if not self._caller_waits():
            self._returned_at = time.perf_counter()
            return None
        if self._queued and (self._ended_without_wait or not self._may_start()):
            self._ended_without_wait = False
            return self._queued.popleft()
        return self._new.popleft()

    def _may_start(self) -> bool:
        if not (self._due and self._new) or len(self._in_flight) >= self.window.size:
            return False
        return self._new[0].batch is self._due or self._memory.has_room()

    def _lend_turn(self, due: Batch | None, patience: float, deadline: float) -> None:
        self._lent_at = time.perf_counter()
        self._callers_seconds += self._lent_at - self._returned_at
        self._memory.begin_batch()
        if due:
            self._memory.held -= due.bytes
        super()._lend_turn(due, patience, deadline)

    def _pass_turn(self) -> None:
        if not self._queued and self._caller_waits() and not self._may_start():
            with self._lock:
                if not self._queued:
                    self._turns += 1
                    self._turn_is_free, self._holder = True, None
                    return
        super()._pass_turn()

    def _run(self, sample: Sample) -> None:
        batch, expected = sample.batch, self._memory.expected
        self._charge(batch, expected)
        super()._run(sample)
        if not self.closed:
            self._charge(batch, self._memory.measure(batch.results[sample.position]) - expected)
            self._ended_without_wait = not sample.waited_from
            if sample.waited_from and not self.window.is_started:
                self.window.start(turn=time.perf_counter() - self._turn_began)

    def _charge(self, batch: Batch, size: float) -> None:
        if batch is not self._due:
            batch.bytes += size
            self._memory.held += size

    def _wait_begins(self, sample: Sample) -> None:
        self._ended_without_wait = False
        sample.waited_from, sample.neighbours = time.perf_counter(), len(self._in_flight)

    def _wait_ends(self, sample: Sample) -> None:
        ready_at, callers_seconds = time.perf_counter(), self._callers_seconds
        lent_at, returned_at = self._lent_at, self._returned_at
        with self._lock:
            is_free, self._turn_is_free = self._turn_is_free, False
            if is_free:
                self._holder = sample
            else:
                self._queued.append(sample)
        if not is_free:
            sample.wakeup.get()
        now = self._turn_began = time.perf_counter()
        # Time in the training loop says nothing of how busy this worker is.
        start = returned_at if returned_at > lent_at else ready_at
        queued = now - start - (self._callers_seconds - callers_seconds)
        self.window.record(ready_at - sample.waited_from, max(queued, 0), sample.neighbours)
