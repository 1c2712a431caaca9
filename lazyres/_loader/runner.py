"""A worker's side: running the samples of a request, each with its seed.

A sample's seed has one of three sources, and recorded batches pin each of them:

    Loader with a seed       The request brings the seeds.
    Stock loader             They are drawn from the global generators when the batch is requested.
    Loader without a seed    They are drawn ahead of time, from copies of the global generators.

Samples that were read ahead are suspended in the middle of the user's code between two requests.
They are run to their end when the epoch breaks off, before a fork, and at exit. If an exception
were thrown into one instead, the user's code might catch it and cache a fallback. And a lock that
one holds would stay locked in a forked child.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

from lazyres._loader.failures import FailedSamples
from lazyres._loader.request import BatchRequest
from lazyres._loader.rng import GlobalRngState, Seed, in_these_modes
from lazyres._os.private.data_libraries import without_global_lock
from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._os.processes import times_blocked
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import Batch, context_sample, traffic
from lazyres._runtime.scheduler import Scheduler, lenders
from lazyres._runtime.scopes import (
    current_process,
    in_thread_worker,
    keep_worker_info,
    process_local,
    worker_info,
)
from lazyres._runtime.waits import unscheduled_rng

#: After a `break`, samples in flight are given up once none has had a turn for this long.
PATIENCE_SECONDS = 5.0
# torch kills a worker process that takes 5 s to end, and its fields must be released before that.
_EXIT_SECONDS = 3.0


class BatchRunner:
    """Runs requests on a scheduler. It starts the batches that one announces, and finishes one.

    Without `reads_ahead`, as under the stock loader, each request is like an epoch of one batch.
    """

    #: A runner that reads ahead has none until its first epoch starts.
    _draw_seeds: Callable[[int], list[Seed]] | None

    def __init__(self, new_scheduler: Callable[[], Scheduler], reads_ahead: bool) -> None:
        self._new_scheduler = new_scheduler
        self._reads_ahead = reads_ahead
        self._replace_scheduler()
        #: Each unfinished batch, with the reader that keeps its `Concurrent` alive.
        self._submitted: deque[tuple[Batch, DatasetReader]] = deque()
        #: Held by the thread that lets the samples run.
        self._lock = threading.Lock()
        self.is_in_thread_worker = in_thread_worker()
        #: The thread of the latest request.
        self.thread = threading.get_ident()

    def _replace_scheduler(self) -> None:
        self._scheduler = self._new_scheduler()
        self.rng = cast(GlobalRngState, self._scheduler.rng)
        self._draw_seeds = None if self._reads_ahead else self.rng.draw

    def run(self, request: BatchRequest, reader: DatasetReader) -> Any:
        """Return the request's samples, or what a dataset's own `__getitems__` gives for it."""
        self.thread = threading.get_ident()
        if self._reads_ahead and not self.is_in_thread_worker:
            _read_ahead_runners().end_abandoned()
        if request.starts_epoch:
            self._start_epoch()
        if self._draw_seeds is None or self._scheduler.closed:
            raise ResourceError(
                "This epoch was interrupted, or its dataset closed. Start a new one."
            )

        read = in_these_modes(reader.read)
        with self._lock:
            if request.starts_epoch:
                self._submit(request, reader, read)
            for later in request.prefetch:
                self._submit(later, reader, read)
            due, _ = self._submitted.popleft()
            if self._reads_ahead and request.seeds is None:
                # The real generators advance as under the stock loader, or epochs would repeat.
                self.rng.draw(len(due.results))
            results = self._scheduler.finish(due)
        return results[0] if reader.reads_whole_batches else results

    def _submit(self, batch: BatchRequest, reader: DatasetReader, read: Callable[..., Any]) -> None:
        spares = batch.spares or batch
        indices = [batch] if reader.reads_whole_batches else batch
        calls = [functools.partial(read, index, spares) for index in indices]
        if batch.seeds is None:
            assert self._draw_seeds is not None
            seeds = self._draw_seeds(len(calls))
        else:
            seeds = [batch.batch_seed] if reader.reads_whole_batches else batch.seeds
        self._submitted.append((self._scheduler.submit(calls, seeds), reader))

    def _start_epoch(self) -> None:
        self.end_epoch()
        if self._scheduler.closed:  # as by Ctrl-C
            self._replace_scheduler()
        if self._reads_ahead:
            _read_ahead_runners().add(self)
            # Drawing from the real generators would shift `collate_fn`'s numbers by how far ahead
            # the worker reads. In the main process, a second loader would go on to draw the very
            # seeds that the copies give, so there they must branch off.
            self._draw_seeds = self.rng.drawing_ahead(branch=worker_info() is None)

    def end_epoch(self, limit_seconds: float = math.inf) -> None:
        """Run the samples in flight to their end, and drop all that was read ahead."""
        if not self._submitted:
            return
        with self._lock:
            self._scheduler.finish_started(PATIENCE_SECONDS, limit_seconds)
            self._scheduler.drop_unstarted()
            self._submitted.clear()

    def abandon(self) -> None:
        """End the epoch and the threads, because the iterator is gone.

        The garbage collector may call this anywhere. If samples cannot run there, the next request
        to any runner does it.
        """
        if self._submitted and not self.may_run_samples_here():
            _read_ahead_runners().abandoned.append(self)
            return
        self.end_epoch()
        self.close()

    def close(self) -> None:
        self._scheduler.close()
        self._submitted.clear()

    def may_run_samples_here(self) -> bool:
        """Whether samples can run now without changing the global generators under other code."""
        here = threading.get_ident()
        if here in lenders or context_sample.get() is not None:
            return False
        return here == self.thread or self.is_in_thread_worker

    def pause(self) -> None:
        """Run the samples in flight to their end, and start no other until `resume`."""
        self._lock.acquire()
        try:
            self._scheduler.finish_started()
        except BaseException:
            self._lock.release()
            raise

    def resume(self) -> None:
        self._lock.release()


class _ReadAheadRunners:
    """The runners of one process that may have samples in flight between two requests."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[BatchRunner] = weakref.WeakSet()
        self.abandoned: list[BatchRunner] = []
        self._paused_by_thread: dict[int, list[BatchRunner]] = {}
        self._will_end_at_exit: Callable[[], bool] = lambda: False

    def add(self, runner: BatchRunner) -> None:
        with current_process().lock:
            self._all.add(runner)
            if not self._will_end_at_exit():
                # The priority puts this before the release of the fields, which samples still use.
                self._will_end_at_exit = call_at_exit(self._end_at_exit, priority=1)
                keep_worker_info()

    def runnable_here(self) -> list[BatchRunner]:
        with current_process().lock:
            return [runner for runner in self._all if runner.may_run_samples_here()]

    def end_abandoned(self) -> None:
        while self.abandoned:
            self.abandoned.pop().abandon()

    def _end_at_exit(self) -> None:
        for runner in self.runnable_here():
            if not runner.is_in_thread_worker:  # which calls `end_this_threads_epochs` itself
                runner.end_epoch(_EXIT_SECONDS)

    def pause_for_fork(self) -> None:
        paused: list[BatchRunner] = []
        self._paused_by_thread[threading.get_ident()] = paused
        # In a fixed order, so that two threads that fork cannot deadlock on the runners' locks.
        for runner in sorted(self.runnable_here(), key=id):
            # h5py's own hook may have taken its lock for this fork, and the samples may need it.
            with without_global_lock():
                runner.pause()
                paused.append(runner)

    def resume_after_fork(self) -> None:
        for runner in self._paused_by_thread.pop(threading.get_ident(), []):
            runner.resume()


_read_ahead_runners = process_local(_ReadAheadRunners)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _read_ahead_runners().pause_for_fork(),
        after_in_parent=lambda: _read_ahead_runners().resume_after_fork(),
    )


def end_this_threads_epochs() -> None:
    """Finish the samples in flight of a thread worker that is about to end."""
    for runner in _read_ahead_runners().runnable_here():
        if runner.thread == threading.get_ident():
            runner.end_epoch()


def run_unscheduled(
    read: Callable[[Any], Any],
    indices: Sequence[Any],
    seeds: Sequence[Seed],
    rng: GlobalRngState,
    *,
    restores_rng: bool = True,
    covers_fields: bool = True,
) -> list[Any]:
    """Return `read(index)` for each index, with its seed, where nothing needs to overlap.

    With `restores_rng` the caller gets its generators back as they were. With `covers_fields`, a
    field that a sample builds is treated as under a scheduler: its factory's draws are undone, and
    the generators in its value are seeded.
    """
    callers_state = rng.save() if restores_rng else None
    token = unscheduled_rng.set(rng if covers_fields else None)
    try:
        results = []
        for index, seed in zip(indices, seeds, strict=True):
            rng.start(seed)
            results.append(read(index))
        return results
    finally:
        unscheduled_rng.reset(token)
        if restores_rng:
            rng.restore(callers_state)


@dataclasses.dataclass
class DatasetReader:
    """What a scheduled sample runs: the dataset's own code, with all that surrounds it."""

    #: The `Concurrent`. Were it freed, that would close the runner and cancel the samples.
    owner: object
    #: It takes an index, or with `reads_whole_batches` a batch of them.
    getitem: Callable[[Any], Any]
    reads_whole_batches: bool
    failed_samples: FailedSamples | None = None
    unmarked_waits: UnmarkedWaits | None = None

    def read(self, index: Any, spares: Sequence[Any]) -> Any:
        """Return the sample, or one of `spares` if it is bad. The caller holds the turn."""
        read: Callable[[Any], Any] = self._read_isolated
        if self.failed_samples is not None:
            sample = context_sample.get()
            assert sample is not None
            read = functools.partial(self.failed_samples.read_or_replace, read, spares, sample.seed)
        try:
            if self.unmarked_waits is not None and self.unmarked_waits.samples_left > 0:
                return self.unmarked_waits.time_sample(read, index)
            return read(index)
        except StopIteration as error:
            message = f"Sample {index!r} raised StopIteration, which would end the epoch early."
            raise RuntimeError(message) from error

    def _read_isolated(self, index: Any) -> Any:
        sample = context_sample.get()
        assert sample is not None
        isolation = sample.scheduler.isolation
        if isolation is None:
            return self.getitem(index)
        return isolation.run(sample, self.getitem, index)


class UnmarkedWaits:
    """Warns if a worker's first samples block in calls that are not marked as waits."""

    # Timing a sample takes four system calls, so only the first few are timed.
    _TIMED_SAMPLES = 64
    # One sample may block by chance, as when it opens a file.
    _BLOCKED_IN_A_ROW = 8
    # Overlapping a shorter wait would gain little.
    _SHORTEST_BLOCK_SECONDS = 0.001

    _CURE_FOR_OWN_CALL = (
        "If that call is safe in several threads at once, and uses no file, connection or decoder "
        "that samples share, put it inside `with lazyres.waiting():`. Otherwise read through a "
        "field such as lazyres.object_store, or raise num_workers."
    )
    _CURE_FOR_SHARED_FILE = (
        "It reads a remote file that all samples share, and such a read cannot be a wait. Open the "
        'file in a field with per="thread", or in a `with` block in __getitem__.'
    )

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.samples_left = self._TIMED_SAMPLES
        self._blocked_in_a_row = 0

    def time_sample(self, read: Callable[[Any], Any], index: Any) -> Any:
        """Return `read(index)`, and warn if too many samples in a row have blocked."""
        self.samples_left -= 1
        counts = traffic.get()
        marked_before = counts.waits + counts.cache_hits
        requests_before = counts.requests
        blocks_before = times_blocked()
        started = time.perf_counter()
        cpu_before = time.process_time()

        sample = read(index)

        cpu_seconds = time.process_time() - cpu_before
        idle_seconds = time.perf_counter() - started - cpu_seconds
        was_idle = idle_seconds > max(self._SHORTEST_BLOCK_SECONDS, cpu_seconds / 2)
        if counts.waits + counts.cache_hits > marked_before:
            self.samples_left = 0  # the dataset does mark its waits
        # Idle time alone may only mean that other processes had the cores.
        elif was_idle and times_blocked() != blocks_before:
            self._blocked_in_a_row += 1
        else:
            self._blocked_in_a_row = 0

        if self._blocked_in_a_row == self._BLOCKED_IN_A_ROW:
            made_requests = counts.requests > requests_before
            cure = self._CURE_FOR_SHARED_FILE if made_requests else self._CURE_FOR_OWN_CALL
            self._warn(
                f"Nothing overlaps: each sample blocks for about {idle_seconds * 1e3:.0f} ms in a "
                f"call that is not marked as a wait. {cure}"
            )
        return sample
