"""What a worker tells the training process with each batch, for `stats()` and the position."""

import copy
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from lazyres._os.processes import times_blocked
from lazyres._runtime.sample import traffic

Collate = Callable[[Any], Any]


class WorkerReport:
    """A worker's totals up to one batch. It is no tuple, which torch would take apart to pin it."""

    def __init__(self, samples: int, taken: int | None = None) -> None:
        #: How many this batch has.
        self.samples = samples
        #: With a seed: the samples that this rank has then received, for `Position.taken`.
        self.taken = taken
        counts = traffic.get()
        #: Tells workers apart, whether they are processes or threads.
        self.worker = (os.getpid(), id(counts))
        self.traffic = copy.copy(counts)
        counts.failures = []  # each is reported once
        self.cpu_seconds = time.process_time()
        self.times_blocked = times_blocked()


def collate_and_report(
    collate: Collate, is_batched: bool, samples: Any
) -> tuple[Any, WorkerReport]:
    count = _count_samples(samples) if is_batched else 1
    batch = collate(samples)
    return batch, WorkerReport(count)


def _count_samples(samples: Any) -> int:
    if isinstance(samples, Mapping):  # columns, from a dataset's own `__getitems__`
        samples = next(iter(samples.values()), ())
    try:
        return len(samples)
    except TypeError:
        return 1
