"""The iterators of `lazyres.DataLoader`. They take each worker's report off its batch."""

import time
from collections.abc import Callable
from typing import Any

from lazyres.loading.reports import Report
from lazyres.loading.stats import EpochRecord
from lazyres.loading.threads import ThreadIterator
from lazyres.scheduling.counts import Traffic, traffic
from lazyres.system.private import torch as private
from lazyres.system.processes import times_blocked


class Recording(private.BaseIterator):
    record: EpochRecord
    #: With a seed: is told each batch's `taken`, and None at the end.
    on_batch: Callable[[int | None], None] | None = None

    def __init__(self, loader: Any) -> None:
        self.record = loader._lazyres_record
        self._reports: dict[Any, Report] = {}
        super().__init__(loader)

    def begin(self, record: EpochRecord) -> None:
        self.record = record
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
        if self.on_batch:
            self.on_batch(report.taken)
        return batch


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
