"""The iterator with worker processes: torch's own, with lazyres's workers and transport."""

import functools
import multiprocessing
from typing import Any

from lazyres._loader.buffers import Borrower
from lazyres._loader.iterators import RecordingIterator
from lazyres._loader.stats import EpochRecord
from lazyres._loader.transport import collate_and_send, init_sending
from lazyres._loader.workers import WorkerContext
from lazyres._os.private.torch import StockProcessIterator


class ProcessIterator(RecordingIterator, StockProcessIterator):
    def __init__(self, proxy: Any, loader: object, record: EpochRecord, max_failures: int) -> None:
        self._borrower = Borrower()
        proxy.worker_init_fn = functools.partial(init_sending, proxy.worker_init_fn)
        proxy.collate_fn = functools.partial(collate_and_send, proxy.collate_fn, self._borrower.id)
        context = proxy.multiprocessing_context or multiprocessing
        proxy.multiprocessing_context = WorkerContext(context, proxy.num_workers, proxy.timeout)
        super().__init__(proxy, loader, record, max_failures)

    def after_workers_ended(self) -> None:
        # An iterator that has run out is often still referred to, as by a progress bar.
        self._borrower.forget_buffers()
