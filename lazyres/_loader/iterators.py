"""The iterators of `lazyres.DataLoader`. They take each worker's report off its batch.

A DataLoader iterator whose workers are threads, or greenlets under gevent.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import queue
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from lazyres._loader.request import end_thread_workers_epoch
from lazyres._loader.rng import GlobalRngState, in_these_modes
from lazyres._loader.runner import raise_too_many
from lazyres._loader.stats import EpochRecord, Report
from lazyres._os.private import torch as private
from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._os.private.torch import LoaderIterator
from lazyres._os.processes import times_blocked
from lazyres._runtime.errors import add_note
from lazyres._runtime.sample import ReplacedSample, Traffic, traffic
from lazyres._runtime.scopes import Process, current_process, thread_worker

_END = object()  # the sampler has no more indices


class _Workers:
    """The threads. They hold no reference to the iterator, so that dropping it can end them."""

    def __init__(self, count: int, make_fetcher: Callable[[], Any]) -> None:
        self.make_fetcher = make_fetcher
        #: Requests of any other epoch are skipped. None once the workers are to end.
        self.epoch: int | None = 0
        self.inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(count)]
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []

    def start(self, init: Callable[[int], None] | None) -> None:
        for number in range(len(self.inboxes)):
            thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=(in_these_modes(self._work), number, init),
                name=f"lazyres-worker-{number}",
                daemon=True,
            )
            self.threads.append(thread)
            thread.start()
        _started.add(self)
        _join_at_exit(current_process())

    def stop(self) -> None:
        self.epoch = None
        for inbox in self.inboxes:
            inbox.put(None)

    def _work(self, number: int, init: Callable[[int], None] | None) -> None:
        traffic.set(Traffic())
        with thread_worker(number):
            if init is not None:
                self._report(0, number, number, init, number)
            fetchers: dict[int, Any] = {}

            def fetch(epoch: int, index: Any) -> Any:
                if epoch not in fetchers:
                    fetchers.clear()
                    fetchers[epoch] = self.make_fetcher()
                return fetchers[epoch].fetch(index)

            while (request := self.inboxes[number].get()) is not None:
                epoch, position, index = request
                if epoch == self.epoch:
                    self._report(epoch, position, number, fetch, epoch, index)
            end_thread_workers_epoch()

    def _report(
        self, epoch: int, position: int, number: int, call: Callable[..., Any], *args: Any
    ) -> None:
        try:
            self.results.put((epoch, position, call(*args), None))
        except BaseException as error:  # SystemExit too, or the loop would wait for ever
            add_note(error, f"in DataLoader worker thread {number}")
            self.results.put((epoch, position, None, error))


_started: weakref.WeakSet[_Workers] = weakref.WeakSet()


@functools.cache
def _join_at_exit(process: Process) -> None:
    call_at_exit(_join_all, priority=2)  # before the fields are released


def _join_all() -> None:
    """Python ends a daemon thread at exit by unwinding it, which aborts inside torch's C++.

    So threads that compute are waited for. Those that only wait, perhaps for good, are not.
    """
    for workers in list(_started):
        workers.stop()
    for thread in [thread for workers in list(_started) for thread in workers.threads]:
        while thread.is_alive():
            cpu = time.process_time()
            thread.join(1)
            if thread.is_alive() and time.process_time() - cpu < 0.02:
                return


class ThreadIterator(LoaderIterator):
    """Deals batches to threads in rotation, at most `prefetch_factor` ahead for each."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor < 1:
            raise ValueError("prefetch_factor must be at least 1 with workers.")
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        # Threads share one dataset object and get no `get_worker_info()` to split a stream by.
        count = 1 if self._is_stream else loader.num_workers
        self._ahead = loader.prefetch_factor * count
        self._in_order = getattr(loader, "in_order", True)
        self._seconds, self._persistent = loader.timeout, loader.persistent_workers
        self._workers = _Workers(count, self.fetcher_factory())
        self._stop = weakref.finalize(self, self._workers.stop)
        self._start(loader.worker_init_fn)
        self.reset(loader, first_iter=True)

    def _start(self, init: Callable[[int], None] | None) -> None:
        if init is None:
            self._workers.start(None)
            return
        rng = GlobalRngState()
        before = rng.save()
        self._workers.start(init)
        errors = [self._receive()[3] for _ in self._workers.threads]
        if not rng.unchanged_since(before):
            rng.restore(before)
            warnings.warn(
                "worker_init_fn used the global random generators, which thread workers share with "
                "the training loop. That was undone, or every epoch would draw the same numbers.",
                stacklevel=2,
            )
        if error := next(filter(None, errors), None):
            self._stop()
            add_note(error, "worker_init_fn ran on a thread, where get_worker_info() is None")
            raise error

    def start_epoch(self, indices: Iterator[Any]) -> None:
        self._indices = indices
        self._workers.epoch = self._epoch = (self._workers.epoch or 0) + 1
        self._sent = self._received = 0
        self._ready: dict[int, tuple[Any, BaseException | None]] = {}
        for _ in range(self._ahead):
            self._send()

    def _send(self) -> None:
        if (index := next(self._indices, _END)) is not _END:
            inboxes = self._workers.inboxes
            inboxes[self._sent % len(inboxes)].put((self._epoch, self._sent, index))
            self._sent += 1

    def _receive(self, deadline: float | None = None) -> Any:
        if self._seconds and deadline is None:
            deadline = time.monotonic() + self._seconds
        while True:  # in steps, since Ctrl-C does not interrupt a wait on Windows
            with contextlib.suppress(queue.Empty):
                return self._workers.results.get(timeout=0.1)
            if deadline is not None and time.monotonic() > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._seconds} seconds")

    def next_batch(self) -> Any:
        if self._received == self._sent:
            self._finish()
        deadline = time.monotonic() + self._seconds if self._seconds else None
        while self._received not in self._ready:
            epoch, position, *outcome = self._receive(deadline)
            if epoch == self._epoch:
                self._ready[position if self._in_order else self._received] = outcome[0], outcome[1]
        data, error = self._ready.pop(self._received)
        self._received += 1
        if isinstance(error, StopIteration):
            if self._is_stream:
                self._received = self._sent
                self._finish()
            raise RuntimeError(
                "A sample raised StopIteration, which would end the epoch."
            ) from error
        self._send()
        if error is not None:
            try:
                raise error
            finally:
                error = outcome = None  # or the traceback would keep the threads alive
        return data

    def _finish(self) -> None:
        if not self._persistent:
            self._stop()
            for thread in self._workers.threads:
                thread.join()  # their fields are closed by the time that the loop ends
        raise StopIteration


_OVERLAP_HINT = (
    "This dataset reads remote data, and each worker waits for one request at a time. Give "
    'lazyres.DataLoader concurrency="auto" to overlap them.'
)
_hinted: weakref.WeakSet[object] = weakref.WeakSet()


class Recording(private.BaseIterator):
    record: EpochRecord
    #: With a seed: is told each batch's `taken`, and None at the end.
    on_batch: Callable[[int | None], None] | None = None

    def __init__(self, loader: Any) -> None:
        self.record = loader._lazyres_record
        self._reports: dict[Any, Report] = {}
        self._failed: set[Any] = set()
        self._max_failures: int = loader.failure_limit
        self._users_loader = weakref.ref(loader.users_loader)
        super().__init__(loader)

    def begin(self, record: EpochRecord) -> None:
        self.record = record
        self._failed.clear()
        record.add_wait(record.started)

    def __next__(self) -> Any:
        record, since = self.record, time.perf_counter()
        cpu, blocked = time.process_time(), times_blocked()
        try:
            batch, report = super().__next__()
        except StopIteration:
            if self.on_batch:
                self.on_batch(None)
            raise
        finally:
            record.add_wait(since)
        if not record.settings.uses_processes:
            record.add_work(time.process_time() - cpu, times_blocked() - blocked)
        record.add(report, self._reports.get(report.worker))
        self._reports[report.worker] = report
        for failure in report.traffic.failures:
            self._count(failure)
        if record.reads_without_overlap():
            self._hint_once()
        if self.on_batch:
            self.on_batch(report.taken)
        return batch

    def _hint_once(self) -> None:
        loader = self._users_loader()
        if loader is not None and loader not in _hinted:
            _hinted.add(loader)
            warnings.warn(_OVERLAP_HINT, stacklevel=3)

    def _count(self, failure: ReplacedSample) -> None:
        """Each worker knows only its own failures, so the limit for all is kept here."""
        self._failed.add(failure.key)
        if 0 < self._max_failures < len(self._failed):
            raise_too_many(failure, self._max_failures)


class Processes(Recording, private.ProcessIterator):
    pass


class Threads(Recording, ThreadIterator):
    pass


class Inline(Recording, private.InlineIterator):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._traffic = Traffic()  # the training loop's own reads are not this loader's

    def __next__(self) -> Any:
        token = traffic.set(self._traffic)
        try:
            return super().__next__()
        finally:
            traffic.reset(token)
