"""The iterators of `lazyres.DataLoader`. They take each worker's report off its batch."""

import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from lazyres.loading.failures import raise_too_many
from lazyres.loading.reports import Report
from lazyres.loading.stats import EpochRecord
from lazyres.loading.threads import ThreadIterator
from lazyres.scheduling.counts import Failure, Traffic, traffic
from lazyres.system.private import torch as private
from lazyres.system.processes import times_blocked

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

    def _count(self, failure: Failure) -> None:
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
