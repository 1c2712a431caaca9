"""A worker's time: how long it was at work on batches, and how much of that went to the CPU."""

import threading
import time

from lazyres._os.limits import CoreTimes, core_times

# Asking for one thread's times takes 10 µs, so a few threads are asked now and then, in rotation.
_READING_INTERVAL_SECONDS = 0.05
_THREADS_IN_READING = 8


class WorkerClock:
    """Sums of seconds over a worker's life. The time between two batches is in none of them."""

    def __init__(self, is_thread_worker: bool = False) -> None:
        # A thread worker shares its process with the training step and the other workers. So only
        # the CPU time of its own thread counts, and its samples add that of theirs.
        self._cpu_time = time.thread_time if is_thread_worker else time.process_time
        self._thread = threading.get_native_id() if is_thread_worker else None
        #: When the first request came, by `perf_counter`, which all processes share.
        self.first_began = 0.0
        #: From each request until its batch is collated, and the worker's CPU time meanwhile.
        self.loading = 0.0
        self.cpu = 0.0
        #: The part of `loading` in which every sample in flight was inside `waiting()`.
        self.all_waiting = 0.0
        #: The samples' seconds inside `waiting()`, added up even where they overlap, and the CPU
        #: time of their threads there.
        self.in_waits = 0.0
        self.cpu_in_waits = 0.0
        #: When a sample, or the caller, last gave up the turn.
        self.turn_ended = 0.0
        #: From the collation until the batch is ready to leave.
        self.handing_over = 0.0
        #: For how long some of the worker's threads ran, and queued for a core. Only the ratio of
        #: the two means anything.
        self.ran = 0.0
        self.queued = 0.0

        self._marked_at = 0.0
        self._cpu_before = 0.0
        self._next_reading = 0.0
        self._unread_threads: list[int] = []
        self._last_readings: dict[int, CoreTimes] = {}

    def begin_batch(self) -> None:
        self._marked_at = time.perf_counter()
        self.turn_ended = self._marked_at
        if not self.first_began:
            self.first_began = self._marked_at
            # These may have run for hours, in training or for another loader.
            for thread in [*_sample_threads(), threading.get_native_id()]:
                self._last_readings[thread] = core_times(thread)
        self._cpu_before = self._cpu_time()

    def end_loading(self) -> None:
        if not self.first_began:  # a framework has called the `collate_fn` by itself
            return
        self.cpu += self._cpu_time() - self._cpu_before
        now = time.perf_counter()
        self.loading += now - self._marked_at
        self._marked_at = now
        if now > self._next_reading:
            self._next_reading = now + _READING_INTERVAL_SECONDS
            self._read_some_threads()

    def end_handover(self) -> None:
        self.handing_over += time.perf_counter() - self._marked_at

    def misses_this_thread(self) -> bool:
        """Whether `cpu` leaves out the calling thread's time, unless that thread adds it."""
        return self._thread is not None and self._thread != threading.get_native_id()

    def _read_some_threads(self) -> None:
        if not self._unread_threads:
            self._unread_threads = [*_sample_threads(), threading.get_native_id()]
        for thread in self._unread_threads[-_THREADS_IN_READING:]:
            before = self._last_readings.get(thread, CoreTimes())
            now = core_times(thread)
            if now.ran > before.ran:  # or else it was idle, or has ended
                self.ran += now.ran - before.ran
                self.queued += now.queued - before.queued
                self._last_readings[thread] = now
        del self._unread_threads[-_THREADS_IN_READING:]


def _sample_threads() -> list[int]:
    threads = [each for each in threading.enumerate() if each.name.startswith("lazyres-sample")]
    return [thread.native_id for thread in threads if thread.native_id is not None]
