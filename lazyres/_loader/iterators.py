"""The iterators of `lazyres.DataLoader`: their base, and those with threads and with no workers.

Each takes the worker's report off a batch before the training loop gets it. The one with no workers
is otherwise torch's own. Under gevent the threads are greenlets.
"""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from lazyres._loader.failures import raise_too_many
from lazyres._loader.report import TimedRequest, WorkerReport
from lazyres._loader.rng import GlobalRngState, in_these_modes
from lazyres._loader.runner import end_this_threads_epochs
from lazyres._loader.stats import EpochRecord
from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._os.private.torch import (
    CustomIterator,
    Fetcher,
    IteratorMixin,
    StockInlineIterator,
)
from lazyres._runtime.clock import WorkerClock
from lazyres._runtime.errors import add_note
from lazyres._runtime.sample import Traffic, traffic
from lazyres._runtime.scopes import process_local, thread_worker
from lazyres._runtime.threads import join_busy_threads

# Ctrl-C does not interrupt a wait on Windows, so the training loop waits in steps of this length.
_POLL_SECONDS = 0.1
_SAMPLER_ENDED = object()

_OVERLAP_HINT = (
    "This dataset reads remote data, and each worker waits for one request at a time. Give "
    'lazyres.DataLoader concurrency="auto" to overlap them.'
)
_hinted_loaders: weakref.WeakSet[object] = weakref.WeakSet()


class RecordingIterator(IteratorMixin):
    """Mixed into an iterator whose batches come with a `WorkerReport`."""

    #: Set by a loader with a seed. It is told each report's `taken`, and None at the epoch's end.
    on_batch: Callable[[int | None], None] | None = None

    def __init__(self, proxy: Any, loader: object, record: EpochRecord, max_failures: int) -> None:
        """torch's iterator reads its settings from `proxy`, which stands for `loader`."""
        self._record = record
        self._loader = weakref.ref(loader)
        self._max_failures = max_failures
        self._failed_keys: set[Hashable] = set()
        self._latest_reports: dict[tuple[int, int], WorkerReport] = {}
        super().__init__(proxy)

    def begin_epoch(self, record: EpochRecord) -> None:
        """With persistent workers, one iterator serves every epoch."""
        self._record = record
        self._failed_keys.clear()
        record.add_wait(since=record.started)

    def wrap_request(self, indices: Any) -> Any:
        return TimedRequest(indices) if self._record.settings.uses_processes else indices

    def __next__(self) -> Any:
        record = self._record
        started = time.perf_counter()
        try:
            batch, report = super().__next__()
        except StopIteration:
            if self.on_batch is not None:
                self.on_batch(None)
            raise
        finally:
            record.add_wait(since=started)

        record.add_batch(report, self._latest_reports.get(report.worker))
        self._latest_reports[report.worker] = report
        # Each worker knows only its own failures, so the limit for all of them is kept here.
        for failure in report.failures:
            self._failed_keys.add(failure.key)
            if 0 < self._max_failures < len(self._failed_keys):
                raise_too_many(failure, self._max_failures)
        if record.reads_without_overlap():
            self._hint_at_concurrency()
        if self.on_batch is not None:
            self.on_batch(report.taken)
        return batch

    def _hint_at_concurrency(self) -> None:
        loader = self._loader()
        if loader is not None and loader not in _hinted_loaders:
            _hinted_loaders.add(loader)
            warnings.warn(_OVERLAP_HINT, stacklevel=3)


class InlineIterator(RecordingIterator, StockInlineIterator):
    def __init__(self, proxy: Any, loader: object, record: EpochRecord, max_failures: int) -> None:
        super().__init__(proxy, loader, record, max_failures)
        #: Counts of its own, so that the training loop's reads are not taken for this loader's.
        self._traffic = Traffic()

    def __next__(self) -> Any:
        token = traffic.set(self._traffic)
        self._traffic.clock.begin_batch()
        try:
            return super().__next__()
        finally:
            traffic.reset(token)


class _FetchTask(NamedTuple):
    epoch: int
    #: Of the batch in its epoch.
    position: int
    indices: Any


class _FetchResult(NamedTuple):
    epoch: int
    position: int
    batch: Any
    error: BaseException | None


class _ThreadDispatcher(CustomIterator):
    """Deals batches to threads in rotation, at most `prefetch_factor` ahead for each."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor < 1:
            raise ValueError("prefetch_factor must be at least 1 with workers.")
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        # Threads share one dataset object, and get no `get_worker_info()` to split a stream by.
        thread_count = 1 if self._is_stream else loader.num_workers
        self._batches_ahead = loader.prefetch_factor * thread_count
        self._keeps_order = getattr(loader, "in_order", True)  # from torch 2.6
        self._timeout_seconds = loader.timeout
        self._is_persistent = loader.persistent_workers
        self._threads = _WorkerThreads(thread_count, self.fetcher_factory())
        self._stop_threads = weakref.finalize(self, self._threads.stop)
        if loader.worker_init_fn is None:
            self._threads.start(init=None)
        else:
            self._start_with_init(loader.worker_init_fn)
        self.reset(loader, first_iter=True)

    def _start_with_init(self, init: Callable[[int], None]) -> None:
        """Start the threads, and wait until each has run `init`."""
        rng = GlobalRngState()
        state_before = rng.save()
        self._threads.start(init)
        results = [self._receive(self._new_deadline()) for _ in self._threads.inboxes]
        if not rng.unchanged_since(state_before):
            rng.restore(state_before)
            warnings.warn(
                "worker_init_fn used the global random generators, which thread workers share with "
                "the training loop. That was undone, or every epoch would draw the same numbers.",
                stacklevel=2,
            )
        for result in results:
            if result.error is not None:
                self._stop_threads()
                note = "worker_init_fn ran on a thread, where get_worker_info() is None"
                add_note(result.error, note)
                raise result.error

    def start_epoch(self, indices: Iterator[Any]) -> None:
        self._indices = indices
        self._epoch = self._threads.next_epoch()
        self._sent = 0
        self._delivered = 0
        #: The results that have arrived, by the position at which they will be delivered.
        self._arrived: dict[int, _FetchResult] = {}
        for _ in range(self._batches_ahead):
            self._send_task()

    def next_batch(self) -> Any:
        if self._delivered == self._sent:
            self._end_epoch()
            raise StopIteration
        self._await_due_result()
        _, _, batch, error = self._arrived.pop(self._delivered)
        self._delivered += 1

        if isinstance(error, StopIteration):
            if not self._is_stream:
                message = "A sample raised StopIteration, which would end the epoch."
                raise RuntimeError(message) from error
            self._delivered = self._sent
            self._end_epoch()
            raise StopIteration
        self._send_task()
        if error is None:
            return batch
        try:
            raise error
        finally:
            del error  # its traceback holds this frame, and that cycle would keep the threads alive

    def _send_task(self) -> None:
        indices = next(self._indices, _SAMPLER_ENDED)
        if indices is _SAMPLER_ENDED:
            return
        inboxes = self._threads.inboxes
        inboxes[self._sent % len(inboxes)].put(_FetchTask(self._epoch, self._sent, indices))
        self._sent += 1

    def _await_due_result(self) -> None:
        deadline = self._new_deadline()
        while self._delivered not in self._arrived:
            result = self._receive(deadline)
            if result.epoch == self._epoch:
                position = result.position if self._keeps_order else self._delivered
                self._arrived[position] = result

    def _new_deadline(self) -> float | None:
        return time.monotonic() + self._timeout_seconds if self._timeout_seconds else None

    def _receive(self, deadline: float | None) -> _FetchResult:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._threads.results.get(timeout=_POLL_SECONDS)
            if deadline is not None and time.monotonic() > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout_seconds} seconds")

    def _end_epoch(self) -> None:
        if self._is_persistent:
            return
        self._stop_threads()
        for thread in self._threads.started:
            thread.join()  # so that their fields are closed by the time that the loop ends


class ThreadIterator(RecordingIterator, _ThreadDispatcher):
    pass


class _WorkerThreads:
    """The threads of one iterator. They hold no reference to it, so dropping it can end them."""

    def __init__(self, count: int, new_fetcher: Callable[[], Fetcher]) -> None:
        self._new_fetcher = new_fetcher
        #: Tasks of any other epoch are skipped. None once the threads are to end.
        self._epoch: int | None = 0
        #: One for each thread. None tells it to end.
        self.inboxes: list[queue.SimpleQueue[_FetchTask | None]] = [
            queue.SimpleQueue() for _ in range(count)
        ]
        self.results: queue.SimpleQueue[_FetchResult] = queue.SimpleQueue()
        self.started: list[threading.Thread] = []

    def start(self, init: Callable[[int], None] | None) -> None:
        """With `init`, each thread first puts that call's outcome in `results`."""
        for worker_id in range(len(self.inboxes)):
            thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=(in_these_modes(self._work), worker_id, init),
                name=f"lazyres-worker-{worker_id}",
                daemon=True,
            )
            self.started.append(thread)
            thread.start()
        _threads_to_join_at_exit().add(self)

    def next_epoch(self) -> int:
        self._epoch = (self._epoch or 0) + 1
        return self._epoch

    def stop(self) -> None:
        self._epoch = None
        for inbox in self.inboxes:
            inbox.put(None)

    def _work(self, worker_id: int, init: Callable[[int], None] | None) -> None:
        # A stream's fetcher holds its iterator, so each epoch needs a new one.
        fetcher_by_epoch: dict[int, Fetcher] = {}

        def fetch(task: _FetchTask) -> Any:
            traffic.get().clock.begin_batch()
            if task.epoch not in fetcher_by_epoch:
                fetcher_by_epoch.clear()
                fetcher_by_epoch[task.epoch] = self._new_fetcher()
            return fetcher_by_epoch[task.epoch].fetch(task.indices)

        traffic.set(Traffic(clock=WorkerClock(is_thread_worker=True)))
        with thread_worker(worker_id):
            if init is not None:
                self._answer(_FetchTask(0, 0, None), lambda _: init(worker_id), worker_id)
            for task in iter(self.inboxes[worker_id].get, None):
                if task.epoch == self._epoch:
                    self._answer(task, fetch, worker_id)
            end_this_threads_epochs()

    def _answer(self, task: _FetchTask, run: Callable[[_FetchTask], Any], worker_id: int) -> None:
        try:
            self.results.put(_FetchResult(task.epoch, task.position, run(task), None))
        except BaseException as error:  # SystemExit too, or the training loop would wait for ever
            add_note(error, f"in DataLoader worker thread {worker_id}")
            self.results.put(_FetchResult(task.epoch, task.position, None, error))


@process_local
def _threads_to_join_at_exit() -> weakref.WeakSet[_WorkerThreads]:
    call_at_exit(_end_worker_threads, priority=2)  # before the fields are released
    return weakref.WeakSet()


def _end_worker_threads() -> None:
    threads = []
    for workers in list(_threads_to_join_at_exit()):
        workers.stop()
        threads += workers.started
    join_busy_threads(threads)
