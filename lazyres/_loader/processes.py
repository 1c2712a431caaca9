"""The iterator with worker processes. It is torch's own, but for how batches travel."""

from typing import Any

from lazyres._loader.buffers import Borrower
from lazyres._loader.iterators import RecordingIterator
from lazyres._loader.stats import EpochRecord
from lazyres._os.private.torch import StockProcessIterator


class ProcessIterator(RecordingIterator, StockProcessIterator):
    def __init__(self, proxy: Any, loader: object, record: EpochRecord, max_failures: int) -> None:
        self._borrower: Borrower = proxy.borrower
        super().__init__(proxy, loader, record, max_failures)

    def after_workers_ended(self) -> None:
        # An iterator that has run out is often still referred to, as by a progress bar.
        self._borrower.forget_buffers()
