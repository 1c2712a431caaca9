"""A DataLoader iterator whose workers are threads, or greenlets under gevent."""

from __future__ import annotations

import contextvars
import queue
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import _utils
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from lazyres.core.errors import add_note
from lazyres.core.worker import thread_worker
from lazyres.loading.grad_mode import in_this_grad_mode
from lazyres.loading.streams import GlobalStreams

_END = object()  # a stream has no more batches


class _Workers:
    """The threads. They hold no reference to the iterator, so that dropping it can end them."""

    def __init__(self, count: int, make_fetcher: Callable[[], Any]) -> None:
        self.make_fetcher = make_fetcher
        #: Tasks of any other epoch are skipped. None once the workers are to end.
        self.epoch: int | None = 0
        self.inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(count)]
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []

    def start(self, init: Callable[[int], None] | None) -> None:
        for number in range(len(self.inboxes)):
            thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=(in_this_grad_mode(self._work), number, init),
                name=f"lazyres-worker-{number}",
                daemon=True,
            )
            self.threads.append(thread)
            thread.start()

    def stop(self) -> None:
        self.epoch = None
        for inbox in self.inboxes:
            inbox.put(None)

    def _work(self, number: int, init: Callable[[int], None] | None) -> None:
        with thread_worker(number):
            if init is not None:
                self._report(0, number, number, init, number)
            fetchers: dict[int, Any] = {}

            def fetch(epoch: int, index: Any) -> Any:
                if epoch not in fetchers:
                    fetchers.clear()
                    fetchers[epoch] = self.make_fetcher()
                return fetchers[epoch].fetch(index)

            while (task := self.inboxes[number].get()) is not None:
                epoch, position, index = task
                if epoch == self.epoch:
                    self._report(epoch, position, number, fetch, epoch, index)

    def _report(
        self, epoch: int, position: int, number: int, call: Callable[..., Any], *args: Any
    ) -> None:
        try:
            self.results.put((epoch, position, call(*args), None))
        except BaseException as error:  # SystemExit too, or the loop would wait for ever
            add_note(error, f"in DataLoader worker thread {number}")
            self.results.put((epoch, position, None, error))


class ThreadIterator(_BaseDataLoaderIter):
    """Deals batches to threads in rotation, at most `prefetch_factor` ahead for each."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor < 1:
            raise ValueError("prefetch_factor must be at least 1 with workers.")
        self._is_stream = self._dataset_kind == _DatasetKind.Iterable
        # Threads share one dataset object and get no `get_worker_info()` to split a stream by.
        count = 1 if self._is_stream else self._num_workers
        self._ahead = loader.prefetch_factor * count
        self._in_order = getattr(loader, "in_order", True)
        kind, dataset, collate = self._dataset_kind, self._dataset, self._collate_fn
        settings = kind, dataset, self._auto_collation, collate, self._drop_last
        create_fetcher: Callable[..., Any] = _DatasetKind.create_fetcher
        self._workers = _Workers(count, lambda: create_fetcher(*settings))
        self._stop = weakref.finalize(self, self._workers.stop)
        self._start(loader.worker_init_fn)
        self._reset(loader, first_iter=True)

    def _start(self, init: Callable[[int], None] | None) -> None:
        if init is None:
            self._workers.start(None)
            return
        streams = GlobalStreams()
        before = streams.save()
        self._workers.start(init)
        errors = [self._receive()[3] for _ in self._workers.threads]
        if not streams.still(before):
            streams.restore(before)
            warnings.warn(
                "worker_init_fn used the global random generators, which thread workers share with "
                "the training loop. That was undone, or every epoch would draw the same numbers.",
                stacklevel=2,
            )
        if error := next(filter(None, errors), None):
            self._stop()
            add_note(error, "worker_init_fn ran on a thread, where get_worker_info() is None")
            raise error

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)  # type: ignore[no-untyped-call, unused-ignore]
        self._workers.epoch = self._epoch = (self._workers.epoch or 0) + 1
        self._sent = self._received = 0
        self._ready: dict[int, tuple[Any, BaseException | None]] = {}
        for _ in range(self._ahead):
            self._send()

    def _send(self) -> None:
        if (index := next(self._sampler_iter, _END)) is not _END:
            inboxes = self._workers.inboxes
            inboxes[self._sent % len(inboxes)].put((self._epoch, self._sent, index))
            self._sent += 1

    def _receive(self, deadline: float | None = None) -> Any:
        if self._timeout and deadline is None:
            deadline = time.monotonic() + self._timeout
        try:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            return self._workers.results.get(timeout=left)
        except queue.Empty:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds") from None

    def _next_data(self) -> Any:  # type: ignore[override, unused-ignore]
        if self._received == self._sent:
            self._finish()
        deadline = time.monotonic() + self._timeout if self._timeout else None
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
        if self._pin_memory:
            pin: Callable[..., Any] = _utils.pin_memory.pin_memory
            data = pin(data, self._pin_memory_device)
        return data

    def _finish(self) -> None:
        if not self._persistent_workers:
            self._stop()
            for thread in self._workers.threads:
                thread.join()  # their fields are closed by the time that the loop ends
        raise StopIteration
